"""Per-sample work: splitting a batch, choosing a method, and the algebra of the factored path."""
