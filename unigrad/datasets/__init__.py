"""Per-sample calls over a whole data set, written to a folder."""
