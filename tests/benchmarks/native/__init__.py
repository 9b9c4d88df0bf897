"""The benchmark models in each framework, and the hand-written ways to their gradients."""
