"""Puts the repairs and the tape between a model and MXNet, for the length of a call and for its thread only."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from unigrad import cleanup
from unigrad_mxnet import private
from unigrad_mxnet.gluon import hybrid
from unigrad_mxnet.private import Array, NDArray, Patch, mx
from unigrad_mxnet.rules import repairs
from unigrad_mxnet.rules.lowering import WHERE_WRONG
from unigrad_mxnet.runtime.operators import cut, in_call, op, tape
from unigrad_mxnet.runtime.session import change, current, session, untraced
from unigrad_mxnet.runtime.tape import Tape, Trace
from unigrad_mxnet.runtime.variables import anchored
from unigrad_mxnet.runtime.writes import before_write

# Calls lend handles to arrays that other threads' calls would read, so they take turns.
_turn = cleanup.Lock()


class scope(cleanup.Block):
    def __enter__(self) -> None:
        super().__enter__()
        if in_call():
            cleanup.later(mx.autograd.set_recording, mx.autograd.is_recording())
            return
        _turn.hold()
        private.keep_thread_state()
        change(thread=threading.get_ident(), call=object(), lowering=WHERE_WRONG, anchors=[], allocated={})
        apply(_in_calls())


def apply(patches: list[Patch]) -> None:
    """Until the block ends."""
    for patch in patches:
        cleanup.patch(*patch)


@contextmanager
def tracing(*, abstract: bool = False, lowering: Mapping[str, Any] | None = None) -> Iterator[Trace]:
    """Fills the trace on leaving. `abstract` says that it will be replayed on other values."""
    on, trace = session.tape or Tape(), Trace()
    nodes, effects, opaque = len(on.nodes), len(on.effects), len(on.opaque)
    with cleanup.Block():
        apply([] if session.tape else _in_traces(on))
        change(tape=on, abstract=session.abstract + abstract, lowering={**session.lowering, **(lowering or {})})
        yield trace
    trace.nodes, trace.effects, trace.opaque = on.nodes[nodes:], on.effects[effects:], on.opaque[opaque:]


def _replacing(owner: Any, name: str, when: Callable[[], Any], replacement: Callable[..., Any]) -> Patch:
    native = getattr(owner, name)

    def either(*args: Any, **kwargs: Any) -> Any:
        return replacement(native, *args, **kwargs) if when() else native(*args, **kwargs)

    return owner, name, either


def _custom_function(native: Callable[..., Any], function: Any, *inputs: Array) -> Any:
    """MXNet stops copying a `Function`'s gradients at the first input that needs none, so all must need one."""
    inputs = (*map(anchored, inputs[:-1]), *inputs[-1:])
    if on := tape():
        on.opaque.append(f"the custom autograd.Function {type(function).__name__}")
    return native(function, *inputs)


def _view(key_of: Callable[..., Any], native: Callable[..., Any], array: Array, *args: Any, **kwargs: Any) -> Array:
    """The native view, listed as a slice and a reshape."""
    with untraced():
        result = native(array, *args, **kwargs)
    for axis, part in enumerate(part for part in key_of(*args) if part is not None):
        span = range(array.shape[axis])[part if isinstance(part, slice) else slice(int(part), int(part) + 1 or None)]
        if span.step != 1:
            whole, end = (None,) * axis, span.stop if span.stop >= 0 else None
            array = op("slice", array, begin=(*whole, span.start), end=(*whole, end), step=(*whole, span.step))
        elif len(span) < array.shape[axis]:  # `slice` takes five axes at most.
            array = op("slice_axis", array, axis=axis, begin=span.start, end=span.stop)
    assert session.tape
    session.tape.add("Reshape", [array], {"shape": result.shape}, [result], mx.autograd.is_recording())
    return result


def _noting(kind: str, what: str, native: Callable[..., Any], *args: Any) -> Any:
    getattr(session.tape, kind).append(what)
    return native(*args)


def _host_write(native: Callable[..., Any], array: Array, source: Any) -> None:
    before_write([array])
    if session.tape and id(*current([array])) in session.tape.seen:
        session.tape.effects.append("writes to an array in place")
    native(array, source)


def _allocate(native: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    handle = native(*args, **kwargs)
    session.allocated[id(handle)] = handle
    return handle


def _elsewhere(on: Tape, native: Callable[..., Any], handle: int, inputs: Any, *rest: Any) -> Any:
    """What another thread computes from a traced array would pass for a constant."""
    if not on.seen.isdisjoint(map(id, inputs)):
        on.effects.append("computes in another thread")
    return native(handle, inputs, *rest)


_AT, _SLICE = private.ROW_VIEWS
_VIEW_KEYS: dict[str, Callable[..., Any]] = {
    "reshape": lambda *_: (),
    _AT: lambda index: (index,),
    _SLICE: lambda start, stop: (slice(start, stop),),
    private.INDEXED_VIEW: lambda key: key,
}


def _in_calls() -> list[Patch]:
    """Made for each call, around whatever the user has put in these places."""
    return [
        private.operator_patch(in_call, repairs.run),
        _replacing(mx.gluon.HybridBlock, private.CALL_HYBRIDIZED, in_call, lambda _, *args: hybrid.call(*args)),
        _replacing(mx.autograd.Function, "__call__", in_call, _custom_function),
        _replacing(NDArray, private.HOST_WRITE, in_call, _host_write),
        *(_replacing(module, private.ALLOCATE, in_call, _allocate) for module in private.ALLOCATING),
    ]


def _in_traces(on: Tape) -> list[Patch]:
    return [
        _replacing(*private.INVOKE, lambda: not in_call(), functools.partial(_elsewhere, on)),
        _replacing(NDArray, "detach", tape, lambda _, array: cut(array)),
        *(_replacing(NDArray, name, tape, functools.partial(_view, key)) for name, key in _VIEW_KEYS.items()),
        *(
            _replacing(private.C_API, name, tape, functools.partial(_noting, "effects", "reads an array's values"))
            for name in private.READS
        ),
        *(
            _replacing(private.C_API, name, tape, functools.partial(_noting, "opaque", what))
            for name, what in private.OPAQUE.items()
        ),
    ]
