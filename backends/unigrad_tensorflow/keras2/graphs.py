"""Keras 2 in unigrad's own graphs, as `keras_graphs.py` has it for Keras 3."""

from unigrad_tensorflow import graphs, recurrences
from unigrad_tensorflow.keras2 import private

TRACING = [private.logits_wrap(graphs.hiding_the_activation)]
VECTORISING = [private.rnn_wrap(recurrences.unrolling)]
