"""What `autograd.grad` can be asked about."""

import functools

from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.runtime.operators import cut, full_like, op, tape
from unigrad_mxnet.runtime.session import current, recording, session, untraced


@functools.cache
def _no_buffer() -> Array:
    """Marking asks for a gradient buffer, which `autograd.grad` never writes to."""
    return mx.nd.empty((1,), mx.cpu())


def mark(arrays: list[Array]) -> list[Array]:
    """Aliases without history that `autograd.grad` accepts as variables."""
    with untraced():
        aliases = [cut(array) for array in arrays]
        mx.autograd.mark_variables(aliases, [_no_buffer()] * len(aliases))
    if on := tape():
        for array, alias in zip(arrays, aliases, strict=True):
            on.add("mark", [array], {}, [alias], False)
    return aliases


def watch(array: Array, zeros: Array) -> tuple[Array, Array]:
    """The array again, and a variable whose gradient is the array's: MXNet gives no gradient for other nodes."""
    (zeros,) = mark([zeros])
    # The faster sum crashes on a gradient that is zero by construction, and only `nd` operators are repaired of those.
    add = "broadcast_add" if isinstance(array, mx.np.ndarray) else "elemwise_add"
    with recording(True):
        return op(add, array, zeros), zeros


def anchored(array: Array) -> Array:
    """The array again, whose gradient the backward pass now computes whether or not anyone wants it."""
    if session.keeps_history or not mx.autograd.is_recording():
        return array
    array, zeros = watch(array, full_like(array, 0))
    session.anchors.append(zeros)
    return array


def surely_wanted(array: Array) -> bool:
    return id(*current([array])) in session.marked


def surely_unwanted(array: Array) -> bool:
    """A result that keeps its history may meet a backward pass for anything."""
    return id(*current([array])) in session.leaves and not surely_wanted(array) and not session.keeps_history
