"""The results of `explain`, `check_grad` and `compare`, as text, HTML and JSON."""
