"""What a backend supplies: `backend` (arrays and autograd), `module` (models) and `taps` (the factored path)."""
