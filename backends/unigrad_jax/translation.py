"""unigrad's errors for those of JAX and Flax that it can name a fix for."""

import sys

import jax

from unigrad.errors import ArgumentError, UnigradError, UnsupportedError, disconnected
from unigrad_jax import autograd, private


def translate(error: Exception) -> UnigradError | None:
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return disconnected("what was asked for", "the function turns a traced array into a NumPy one")
    # Under the caller's own jit, `float` fails whether or not a gradient passes through it.
    if type(error) is jax.errors.ConcretizationTypeError and "`float`" in str(error) and not private.is_transformed():
        return disconnected("what was asked for", "the function turns a traced array into a Python float")
    if isinstance(error, ValueError) and autograd.NO_REVERSE_LOOP in str(error):
        return UnsupportedError(
            "Reverse mode needs a known number of steps, but under jit or vmap a lax.while_loop has none. "
            'Use lax.scan, or forward mode (ug.jvp, or mode="forward").'
        )
    if isinstance(error, ValueError) and str(error).startswith("Received incompatible devices"):
        found = str(error).partition("Got ")[2].partition("\n")[0]
        return ArgumentError(
            f"The model and the data must be on the same devices, got {found}. Move one with jax.device_put."
        )
    if (flax := sys.modules.get("flax.errors")) and isinstance(error, flax.TraceContextError):
        return UnsupportedError(
            "An NNX module or nnx.Rngs can change (dropout, batch statistics) only as part of the model, but this "
            "one is in a closure or among the inputs. Pass it in: ug.Functional(lambda p, x: p[0](x, rngs=p[1]), "
            "(net, rngs)). Around the call, use nnx.jit with it as an argument."
        )
    return None
