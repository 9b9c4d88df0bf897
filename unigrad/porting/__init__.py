"""`copy_weights` and `compare`: one neutral form of layers, and the pairing of two models in it."""
