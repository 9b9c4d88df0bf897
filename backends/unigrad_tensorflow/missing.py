"""TensorFlow gives `None`, as for a cut, for many a derivative that it lacks. Here that becomes an error."""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from unigrad.errors import UnsupportedError
from unigrad_tensorflow import private

# Where `None` is right: cuts, results that are constant between jumps, and inputs that only steer or give a shape.
_NONE_IS_RIGHT = re.compile(
    "StopGradient|(Zeros|Ones|Relayout)Like|CopyToMeshGrad|Cast|(Floor|Truncate)Div|QuantizeAndDequantize.*|SparseAdd"
    "|StatelessRandom(Binomial|Poisson)|SampleDistortedBoundingBox.*|(Ref)?(Switch|Merge|Enter|Exit)"
    "|Resize.*Grad|ScaleAndTranslateGrad|FusedBatchNormGrad.*"
)


def require_all(op: Any, cotangents: Sequence[Any], gradients: Any, sources: Sequence[Any]) -> None:
    """Raise if a floating input that depends on the sources has no gradient."""
    skipped, gradients = private.skipped_inputs(op), gradients if isinstance(gradients, list | tuple) else [gradients]
    absent = [position for position, g in enumerate(gradients) if g is None and position not in skipped]
    # Some gradient functions hand a shape on as its own gradient.
    if not absent or _NONE_IS_RIGHT.fullmatch(op.type) or all(g is None or g.dtype.is_integer for g in cotangents):
        return
    for position, (name, dtype) in enumerate(private.declared_inputs(op)):
        if position in absent and _is_inexact(dtype) and _may_depend(op, position, sources):
            raise lacking(f"{op.type} has none for its input {name!r}.")


def lacking(detail: str) -> UnsupportedError:
    return UnsupportedError(
        f"Every operation on the way needs a derivative, but TensorFlow lacks one: {detail} "
        "Give it one with tf.custom_gradient, or cut the path there with tf.stop_gradient."
    )


def _is_inexact(dtype: Any) -> bool:
    return dtype.is_floating or dtype.is_complex


def _may_depend(op: Any, position: int, sources: Sequence[Any]) -> bool:
    """A tape has skipped what does not. An inner graph gets one backward pass, for all of its arguments."""
    if not isinstance(op, tf.Operation):
        return True
    own = {id(source) for source in sources if getattr(source, "graph", None) is op.graph}
    pending, seen = [op.inputs[position]], set()
    while pending:
        tensor = pending.pop()
        if id(tensor) in own or (not own and tensor.op.type == "Placeholder"):
            return True
        if tensor.op not in seen and tensor.op.type != "StopGradient":
            seen.add(tensor.op)
            pending += [x for x in tensor.op.inputs if _is_inexact(x.dtype) or x.dtype in (tf.resource, tf.variant)]
    return False
