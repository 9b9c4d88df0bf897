"""Keras's recurrences in a form that can be vectorised."""

from typing import Any

import tensorflow as tf

from unigrad.errors import Defeated
from unigrad_tensorflow import graphs

MAX_UNROLLED = 128  # Tracing takes time in proportion.


def unrolling(native: Any) -> Any:
    """The vectoriser fails on the gradient of Keras's loop. Unrolled, each step has taps of its own too."""

    def rnn(step: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        if graphs.is_vectorising() and not options.get("unroll"):
            steps = options.get("input_length")
            if not isinstance(steps, int) or steps > MAX_UNROLLED:
                raise Defeated(f"a recurrent layer is unrolled for at most {MAX_UNROLLED} steps, and has {steps}")
            # Unrolled, Keras would zero the reversed outputs by a mask that it has not reversed.
            if options.get("go_backwards") and options.get("mask") is not None:
                time = [0 if options.get("time_major") else 1]
                inputs, mask = tf.nest.map_structure(lambda x: tf.reverse(x, time), (inputs, options["mask"]))
                options |= {"go_backwards": False, "mask": mask}
            options["unroll"] = True
        return native(step, inputs, *args, **options)

    return rnn
