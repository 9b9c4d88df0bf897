"""What the arguments of a call mean: models, inputs, selections and losses."""
