"""`explain` and `check_grad`, and the recorded pass that `compare` shares with them."""
