"""unigrad on models that were written for other purposes."""
