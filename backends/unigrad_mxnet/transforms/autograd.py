"""Pullbacks through MXNet's own backward pass."""

from collections.abc import Hashable

from unigrad import cleanup
from unigrad.contract.backend import Arrays, Differentiable, Gradients, Pullback
from unigrad.errors import Defeated
from unigrad_mxnet import private
from unigrad_mxnet.intercept import scope
from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.rules.missing import MISSING, require_derivatives
from unigrad_mxnet.runtime.operators import full_like, op, tape
from unigrad_mxnet.runtime.session import change, current, session, stand_in, start_recording, untraced
from unigrad_mxnet.runtime.tape import draws
from unigrad_mxnet.runtime.variables import mark, watch
from unigrad_mxnet.transforms.taped import TapedPullback

# With these operators, native passes one after another beat a vectorised one up to this many cotangents.
_WINDOWED, _FEW_ROWS = {"Convolution", "Deconvolution", "Pooling"}, 64


def record(fn: Differentiable, primals: Arrays, variables: Arrays, graph: bool) -> Pullback:
    return TapedPullback(fn, primals, variables, graph=True) if graph else NativePullback(fn, primals, variables)


def _gradients(outputs: Arrays, cotangents: Gradients, variables: Arrays) -> Gradients:
    """`autograd.grad`, with `None` for a missing cotangent and for a variable that is not reached."""
    heads: dict[int, tuple[Array, Array]] = {}
    for output, cotangent in zip(outputs, cotangents, strict=True):
        if cotangent is not None:
            if id(output) in heads:  # MXNet would keep only the last.
                cotangent = op("elemwise_add", cotangent, heads[id(output)][1])
            heads[id(output)] = output, cotangent
    pairs, reached = list(heads.values()), variables
    with untraced():
        try:
            found = backward(pairs, reached)
        except mx.MXNetError as error:
            if "unreachable" not in str(error) and "not in a computational graph" not in str(error):
                raise
            pairs, reached = _connected(pairs, variables)
            found = backward(pairs, reached)
    private.label_fresh(found, session.call)
    if found and (on := tape()):
        inputs = [*(output for output, _ in pairs), *(cotangent for _, cotangent in pairs), *reached]
        on.add("backward", inputs, {"heads": len(pairs)}, found, False)
    by_variable = dict(zip(map(id, reached), found, strict=False))
    return [by_variable.get(id(variable)) for variable in variables]


def backward(pairs: list[tuple[Array, Array]], variables: Arrays) -> Arrays:
    if not pairs or not variables:
        return []
    outputs, cotangents = zip(*pairs, strict=True)
    # The graph is retained since it may hold the history of arrays that the caller still needs.
    found = mx.autograd.grad(outputs, variables, cotangents, retain_graph=True, train_mode=True)
    found = [g if type(g) is private.NDArray else g.tostype("default") for g in found]
    return [g.as_np_ndarray() if isinstance(v, mx.np.ndarray) else g for g, v in zip(found, variables, strict=True)]


def _connected(pairs: list[tuple[Array, Array]], variables: Arrays) -> tuple[list[tuple[Array, Array]], Arrays]:
    """Those outputs and variables that have a path between them. Each marked variable has a name of its own."""
    names = [_sources(variable).pop() for variable in variables]
    sources = [_sources(output).intersection(names) for output, _ in pairs]
    reached = set().union(*sources)
    return (
        [pair for pair, found in zip(pairs, sources, strict=True) if found],
        [variable for variable, name in zip(variables, names, strict=True) if name in reached],
    )


def _sources(array: Array) -> set[str]:
    try:
        return set(mx.autograd.get_symbol(array).list_inputs())
    except mx.MXNetError:  # It has no history.
        return set()


def _differentiate(variables: Arrays) -> tuple[Arrays, set[str]]:
    """Record for these marked variables until the block ends. Returns the anchors and the operators' names, to come."""
    anchors, operators = list[Array](), set[str]()
    cleanup.later(session.operators.update, operators)
    change(marked=set(map(id, variables)), anchors=anchors, operators=operators)
    start_recording()
    return anchors, operators


class NativePullback(Pullback):
    """First order. The variables are marked aliases, so the caller's buffers, `grad_req` and history stay."""

    def __init__(self, fn: Differentiable, primals: Arrays, variables: Arrays) -> None:
        self._arguments = fn, primals, variables
        self._taped: TapedPullback | None = None
        self._zeros: dict[Hashable, Array] = {}  # Watched arrays of one kind share their memory.
        self._wanted = mark([*primals, *variables])
        primals, aliases = self._wanted[: len(primals)], self._wanted[len(primals) :]
        with cleanup.Block():
            stand_in(variables, aliases)
            self._anchors, self._operators = _differentiate(self._wanted)
            outputs, aux = fn(primals, variables, self._watch)
            self.outputs, self.aux = current(outputs), current(aux)

    def _watch(self, array: Array) -> Array:
        kind = array.shape, array.dtype, array.ctx
        if kind not in self._zeros:
            self._zeros[kind] = full_like(array, 0)
        array, variable = watch(array, self._zeros[kind])
        self._wanted.append(variable)
        return array

    def pull(self, cotangents: Gradients) -> Gradients:
        with scope():
            if not self._operators.isdisjoint(MISSING):
                heads = (output for output, g in zip(self.outputs, cotangents, strict=True) if g is not None)
                require_derivatives(heads, set().union(*map(_sources, self._wanted)))
            return _gradients(self.outputs, cotangents, self._wanted + self._anchors)[: len(self._wanted)]

    def pull_many(self, cotangents: Gradients) -> Gradients:
        """MXNet's backward pass cannot be vectorised, but that of a second, taped forward pass can."""
        rows = next(c for c in cotangents if c is not None).shape[0]
        if rows == 1 or (rows < _FEW_ROWS and self._operators & _WINDOWED):
            raise Defeated("native backward passes are faster here")
        if any(map(draws, self._operators)):
            raise Defeated("a second forward pass would draw other random numbers")
        with scope():
            self._taped = self._taped or TapedPullback(*self._arguments, graph=False)
            return self._taped.pull_many(cotangents)
