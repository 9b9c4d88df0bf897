"""The contract's `vjp`, `vmap`, `tap` and `compile`, which MXNet lacks or gets wrong, built on the tape."""
