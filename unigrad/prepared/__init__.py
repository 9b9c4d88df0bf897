"""What lies behind `ug.prepare`: compiled functions, when they are stale, and the quickest way to call them."""
