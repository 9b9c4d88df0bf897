"""What everything else stands on: the state of a call, running one operator, and the tape that lists them."""
