"""What the backend knows about each operator, as tables by the operator's name."""
