"""Every private MXNet API that the backend uses. MXNet is archived, so 1.9.1 is the only version to follow."""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from unigrad import cleanup
from unigrad_mxnet.loading import import_mxnet

mx = import_mxnet()
NDArray = mx.nd.NDArray
DENSE = (NDArray, mx.np.ndarray)
Array = Any
Patch = tuple[Any, str, Any]  # An object, one of its attributes, and the replacement.

_LIB, _check = mx.base._LIB, mx.base.check_call
SCATTER_ADD = "_backward_gather_nd"  # The public `scatter_nd` keeps one of the values at a repeated index.
_register = mx.ndarray.register
_invoke = _register._imperative_invoke
INVOKE = _register, "_imperative_invoke"


# Operators by name. The generated Python functions cannot be observed, or be called from a symbol's description.


@functools.cache
def _handle(op: str) -> int:
    handle = ctypes.c_void_p()
    _check(_LIB.NNGetOpHandle(op.encode(), ctypes.byref(handle)))
    return handle.value or 0


@functools.cache
def _describe(handle: int) -> tuple[str, str]:
    """The operator's registered name, and the attribute that counts its inputs."""
    name, counter, text = ctypes.c_char_p(), ctypes.c_char_p(), ctypes.c_char_p()
    lists = [ctypes.POINTER(ctypes.c_char_p)() for _ in range(3)]
    fields: list[Any] = [name, text, ctypes.c_uint(), *lists, counter, ctypes.c_char_p()]
    _check(_LIB.MXSymbolGetAtomicSymbolInfo(ctypes.c_void_p(handle), *map(ctypes.byref, fields)))
    return (name.value or b"").decode(), (counter.value or b"").decode()


def invoke(op: str, inputs: Sequence[Array], attrs: dict[str, Any], out: Any = None) -> list[Array]:
    numpy = isinstance(inputs[0], mx.np.ndarray) if inputs else mx.util.is_np_array()
    result = _invoke(_handle(op), inputs, list(attrs), attrs.values(), out, numpy, True)
    return [result] if isinstance(result, NDArray) else list(result)


def symbol(op: str, inputs: list[Any], attrs: dict[str, Any], name: str) -> Any:
    if counter := _describe(_handle(op))[1]:
        attrs = {counter: len(inputs), **attrs}
    create = mx.symbol._internal._symbol_creator
    return create(_handle(op), inputs, None, list(attrs), list(attrs.values()), name, False, False)


def operator_patch(active: Callable[[], bool], run: Callable[..., list[Array]]) -> Patch:
    """Send each `nd` operator to `run(op, inputs, attrs, out)`."""
    native = _register._imperative_invoke

    def dispatch(handle: int, inputs: Any, keys: Any, values: Any, out: Any, numpy: bool, many: bool) -> Any:
        if not active():
            return native(handle, inputs, keys, values, out, numpy, many)
        results = run(_describe(handle)[0], inputs, dict(zip(keys, values, strict=True)), out)
        if out is not None:
            return out
        if numpy is not isinstance(results[0], mx.np.ndarray):
            results = [r.as_np_ndarray() if numpy else r.as_nd_ndarray() for r in results]
        return results if many or len(results) > 1 else results[0]

    return *INVOKE, dispatch


_SCOPES = (mx.context.Context._default_ctx, mx.name.NameManager._current, mx.gluon.block._BlockScope._current)


def keep_thread_state() -> None:
    """Put the modes and the scopes back as the block ends. MXNet's `with` blocks lose them to an interrupt."""
    scopes = [dict(vars(scope)) for scope in _SCOPES]
    cleanup.later(_restore, mx.autograd.is_recording(), mx.autograd.is_training(), mx.util.is_np_shape(), scopes)


def _restore(recording: bool, training: bool, numpy_shapes: bool, scopes: list[dict[str, Any]]) -> None:
    mx.autograd.set_recording(recording)
    mx.autograd.set_training(training)
    if mx.util.is_np_shape() != numpy_shapes:
        mx.util.set_np_shape(numpy_shapes)
    for scope, kept in zip(_SCOPES, scopes, strict=True):
        vars(scope).clear()
        vars(scope).update(kept)


# What goes straight to the C API, and so past `operator_patch`.

READS = (
    *["MXNDArraySyncCopyToCPU", "MXNDArrayToDLPack", "MXNDArraySaveRawBytes", "MXNDArraySave"],
    *["MXNDArraySyncCopyFromNDArray", "MXNDArrayGetDataNDArray", "MXNDArrayGetAuxNDArray"],
)
OPAQUE = {
    "MXAutogradBackwardEx": "a native backward pass",
    "MXAutogradMarkVariables": "attach_grad",
    "MXInvokeCachedOpEx": "a CachedOp",
    "MXExecutorForward": "a bound Executor",
    "MXShallowCopyNDArray": "an mx.np array",
}
ROW_VIEWS = ("_at", "_slice")
INDEXED_VIEW = "_get_nd_basic_indexing"
HOST_WRITE = "_sync_copyfrom"
ALLOCATE, ALLOCATING = "_new_alloc_handle", (mx.ndarray.ndarray, mx.np.multiarray)
C_API = _LIB
detach = NDArray.detach


def view(array: Array, shape: tuple[int, ...]) -> Array:
    """`array.reshape(shape)` at a fraction of its Python time."""
    handle, sizes = mx.base.NDArrayHandle(), (ctypes.c_int64 * len(shape))(*shape)
    _check(_LIB.MXNDArrayReshape64(array.handle, len(shape), sizes, False, ctypes.byref(handle)))
    return type(array)(handle, array.writable)


# Arrays


def lend(array: Array, handle: Any) -> None:
    """Make `array` refer to another's values and history wherever it is held."""
    array.handle = handle


def handle_of(array: Array) -> Any:
    return array.handle


def alias(handle: Any) -> Array:
    """The same memory, without history."""
    new = mx.base.NDArrayHandle()
    _check(_LIB.MXNDArrayDetach(handle, ctypes.byref(new)))
    return NDArray(new)


def label_fresh(arrays: Sequence[Array], call: object) -> None:
    """Note that this call allocated them. `writable` is the one field that an array hands on to its views."""
    for array in arrays:
        array.writable = [call, array.handle]


def is_whole(array: Array) -> bool:
    """Whether it is known not to be a view."""
    return type(array.writable) is list and array.writable[1] is array.handle


def is_fresh(array: Array, call: object) -> bool:
    return type(array.writable) is list and array.writable[0] is call


def claim_fresh(array: Array, call: object) -> bool:
    """True once for each allocation that was labelled in this call."""
    if not is_fresh(array, call):
        return False
    array.writable[0] = None
    return True


# Gluon has no public attribute paths, output-replacing hooks or access to a hybridized block's graph.


def children(block: Any) -> dict[str, Any]:
    return block._children


def holders(block: Any) -> tuple[dict[str, Any], ...]:
    return block._children, block._reg_params


def own_parameters(block: Any) -> dict[str, Any]:
    """By attribute, or else by the name within the block."""
    found, prefix = block._reg_params, block._params._prefix
    declared = block._params._params
    if len(declared) == len(found) and all(p.name in declared for p in found.values()):
        return found
    known = set(map(id, found.values()))
    # A block that was made with `params=` also lists what only its children use.
    known.update(id(p) for child in children(block).values() for p in child.collect_params().values())
    return found | {n.removeprefix(prefix): p for n, p in declared.items() if id(p) not in known}


def copies(parameter: Any) -> list[Array]:
    """The arrays on each context; none before initialisation."""
    return parameter._data or []


def keep_arrays(parameters: Sequence[Any]) -> None:
    """As the block ends, take back the arrays that `cast`, `reset_ctx` or `initialize` gave these parameters."""
    cleanup.later(_put_back, [(vars(parameter), dict(vars(parameter))) for parameter in parameters])


def _put_back(pairs: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    for own, before in pairs:
        if own["_data"] is not before["_data"]:
            own.update(before)


def is_deferred(parameter: Any) -> bool:
    return parameter._data is None and bool(parameter._deferred_init)


def is_differentiable(parameter: Any) -> bool:
    return parameter._differentiable


def mark_gradient_fresh(array: Array) -> None:
    """`Trainer.step` refuses a gradient that no backward pass has written."""
    array._fresh_grad = True


CALL_HYBRIDIZED = "_call_cached_op"


def hybridized_graph(block: Any, args: tuple[Any, ...]) -> tuple[Any, dict[str, Any], Callable[..., Any]] | None:
    """The symbol that a call would run, its inputs by name, and how to nest its outputs. No cache is filled.

    `None` if the cached symbol takes other arguments.
    """
    gluon = mx.gluon.block
    flat, layout = gluon._flatten(args, "input")
    kept = {name: vars(block)[name] for name in ("_cached_graph", "_in_format", "_out_format")}
    with cleanup.Block():
        cleanup.later(vars(block).update, kept)
        data, graph = block._get_graph(*args)
        expected, nesting = block._in_format, block._out_format
    if [part for part in layout if part != -1] != [part for part in expected if part != -1]:
        return None
    inputs = dict(block.collect_params().items())
    inputs |= {p.name: p for is_argument, p in block._cached_op_args if not is_argument}
    inputs |= zip((d.name for d in data), (a for a in flat if a is not None), strict=True)
    return graph, inputs, lambda outputs: gluon._regroup(outputs, nesting)


def unhybridize(block: Any) -> None:
    """Until the `cleanup.Block` ends."""
    cleanup.patch(block, "_active", False)


_SMOOTH_LOSSES = {"SigmoidBinaryCrossEntropyLoss", "LogisticLoss", "HuberLoss"}


def arguments_of_smooth_loss() -> dict[str, Any] | None:
    """If the running operator was called by one of these losses. A patch of each would slow every call."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "hybrid_forward":
        frame = frame.f_back
    if frame and frame.f_globals is vars(mx.gluon.loss):
        return frame.f_locals if frame.f_code.co_qualname.partition(".")[0] in _SMOOTH_LOSSES else None
    return None


def layer_options(layer: Any) -> dict[str, Any]:
    """A built-in layer's constructor arguments, which Gluon keeps in private attributes."""
    own = {name.removeprefix("_"): value for name, value in vars(layer).items() if name.startswith("_")}
    return own | own.get("kwargs", {})
