"""Adapters for the model libraries. Each is imported only once the user has imported its library."""
