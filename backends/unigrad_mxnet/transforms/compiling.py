"""Compiles a function that differentiates: its operators become CachedOps, with the backward passes between them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from unigrad.contract.backend import Arrays, Stage
from unigrad.errors import Defeated
from unigrad_mxnet import private
from unigrad_mxnet.intercept import scope, tracing
from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.runtime.operators import cut
from unigrad_mxnet.runtime.session import current, recording, session
from unigrad_mxnet.runtime.tape import Node, Shape
from unigrad_mxnet.runtime.variables import mark
from unigrad_mxnet.transforms.autograd import backward
from unigrad_mxnet.transforms.simplify import backward_paths, simplified

# Their backward pass hands one array to several operands.
_SHARING = ("elemwise_add", "add_n")


class Step(NamedTuple):
    run: Callable[[Arrays], Arrays]
    inputs: list[int]
    outputs: list[int]


class Compiled:
    def __init__(self, fn: Stage, arrays: Arrays, variables: Arrays) -> None:
        if _nested():
            raise Defeated("a compiled function cannot be traced")
        self._training = mx.autograd.is_training()
        arrays = list(map(cut, arrays))
        with recording(False), tracing(abstract=True) as trace:
            outputs = current(fn(list(arrays), variables))
        given = [*arrays, *variables]
        nodes, outputs = simplified(trace.replayable(outputs), outputs)
        numbers = _Numbers()
        self._given, self._results = numbers.of(given), numbers.of(outputs)
        self._steps = _plan(nodes, outputs, numbers)
        # What the function closed over or made from constants. Holding the former reads its current values.
        made = {*self._given, *(number for step in self._steps for number in step.outputs)}
        self._held = [None if number in made else array for number, array in enumerate(numbers.arrays)]
        for array in self._held:
            if array is not None:
                private.claim_fresh(array, session.call)  # So that a caller gets only copies of it.
        last_use = {number: step for step, (_, inputs, _) in enumerate(self._steps) for number in inputs}
        self._done = [
            [number for number in step.inputs if last_use[number] == position and number not in self._results]
            for position, step in enumerate(self._steps)
        ]

    def __call__(self, arrays: Arrays, variables: Arrays) -> Arrays:
        with scope():
            if _nested() or mx.autograd.is_training() != self._training:
                raise Defeated("it was compiled in another mode, or is now inside a trace")
            values = list(self._held)
            for number, array in zip(self._given, (*arrays, *variables), strict=True):
                values[number] = array
            with mx.autograd.pause(train_mode=True):
                for (run, inputs, outputs), done in zip(self._steps, self._done, strict=True):
                    for number, array in zip(outputs, run([values[n] for n in inputs]), strict=True):
                        values[number] = array
                    for number in done:
                        values[number] = None
            return [values[number] for number in self._results]


def _nested() -> bool:
    return bool(session.tape or session.marked or session.lent)


class _Numbers:
    def __init__(self) -> None:
        self.arrays: Arrays = []
        self._numbers: dict[int, int] = {}

    def of(self, arrays: Arrays) -> list[int]:
        for array in arrays:
            if self._numbers.setdefault(id(array), len(self.arrays)) == len(self.arrays):
                self.arrays.append(array)
        return [self._numbers[id(array)] for array in arrays]


def _plan(nodes: list[Node], outputs: Arrays, numbers: _Numbers) -> list[Step]:
    groups: list[list[Node]] = []
    segment: list[Node] = []
    marks: list[Node] = []
    made: set[int] = set()
    for node in nodes:
        # A mark goes before the segment unless the segment makes its array.
        if node.op == "backward" or (node.op == "mark" and id(node.inputs[0]) in made):
            groups += [marks, segment]
            marks, segment, made = [], [], set()
        if node.op == "backward":
            groups.append([node])
        else:
            (marks if node.op == "mark" else segment).append(node)
            made.update(map(id, node.outputs))
    groups = [part for group in (*groups, marks, segment) for part in _views_apart(group) if part]

    paths = backward_paths(nodes)
    steps, needed = [], set(map(id, outputs))
    pulled: set[int] = set()  # What a later step differentiates through.
    for group in reversed(groups):
        inside = {id(y) for node in group for y in node.outputs}
        inputs = [x for node in group for x in node.inputs]
        results = [y for node in group for y in node.outputs]
        if group[0].op == "mark":
            run: Callable[[Arrays], Arrays] = mark
        elif all(map(_is_view, group)):
            run = functools.partial(_views, [node.outputs[0].shape for node in group])
        elif group[0].op == "backward":
            run = functools.partial(_backward, group[0].attrs["heads"])
            pulled.update(map(id, inputs[: group[0].attrs["heads"]]))
        else:
            inputs = list({id(x): x for x in inputs if id(x) not in inside}.values())
            results = [y for y in results if id(y) in needed]
            passes = sum(any(id(node) in path for node in group) for path in paths)
            run, inputs = _fuse(group, inputs, results, set().union(*paths), pulled, passes)
            pulled.update(id(x) for node in group if node.recorded for x in node.inputs)
        needed.update(map(id, inputs))
        steps.append(Step(run, numbers.of(inputs), numbers.of(results)))
    return steps[::-1]


def _is_view(node: Node) -> bool:
    return node.op in ("Reshape", "BlockGrad") and not node.recorded


def _views_apart(group: list[Node]) -> list[list[Node]]:
    """A CachedOp would copy the arrays to reshape its inputs and its outputs, so that is done around it."""
    before: list[list[Node]] = []
    made = {id(y) for node in group for y in node.outputs}
    while first := [node for node in group if _is_view(node) and id(node.inputs[0]) not in made]:
        before.append(first)
        group = [node for node in group if node not in first]
        made.difference_update(id(node.outputs[0]) for node in first)
    used = {id(x) for node in group for x in node.inputs}
    last = [node for node in group if _is_view(node) and id(node.outputs[0]) not in used]
    return [*before, [node for node in group if node not in last], last]


def _views(shapes: list[Shape], arrays: Arrays) -> Arrays:
    return list(map(private.view, arrays, shapes))


def _backward(count: int, arrays: Arrays) -> Arrays:
    found = backward(list(zip(arrays[:count], arrays[count : 2 * count], strict=True)), arrays[2 * count :])
    private.label_fresh(found, session.call)
    return found


def _flags(nodes: list[Node], live: set[int], passes: int) -> list[tuple[str, Any]]:
    if passes > 1:  # Recorded operator by operator: a graph's backward pass may overwrite what a second one needs.
        return [("inline_limit", 1 << 30)]
    # A static backward pass is silently wrong for some gradients that are shared or summed.
    uses = [id(x) for node in nodes if node.recorded for x in node.inputs if id(x) in live]
    if len(set(uses)) < len(uses) or any(node.recorded and node.op in _SHARING for node in nodes):
        return []
    return [("static_alloc", True), ("static_shape", True)]


def _fuse(
    nodes: list[Node], inputs: Arrays, outputs: Arrays, live: set[int], pulled: set[int], passes: int
) -> tuple[Callable[[Arrays], Arrays], Arrays]:
    """One CachedOp, and its inputs in its order. `live` holds the arrays that a backward pass goes through."""
    symbols = {id(x): mx.sym.var(f"in{position}") for position, x in enumerate(inputs)}
    blocked: dict[int, Any] = {}

    def without_gradient(array: Array) -> Any:
        if not passes or id(array) not in live:
            return symbols[id(array)]
        if id(array) not in blocked:
            blocked[id(array)] = mx.sym.BlockGrad(symbols[id(array)], name=f"cut{len(blocked)}")
        return blocked[id(array)]

    for position, node in enumerate(nodes):
        operands = [symbols[id(x)] if node.recorded else without_gradient(x) for x in node.inputs]
        attrs = {key: value for key, value in node.attrs.items() if key != "ctx"}
        result = private.symbol(node.op, operands, attrs, f"op{position}")
        symbols.update((id(y), result[index]) for index, y in enumerate(node.outputs))
    graph = mx.sym.Group([symbols[id(y)] if id(y) in pulled else without_gradient(y) for y in outputs])
    ordered = [inputs[int(name.removeprefix("in"))] for name in graph.list_inputs()]
    if not ordered or len({x.ctx for x in (*ordered, *outputs)}) > 1:
        raise Defeated("a CachedOp needs inputs, all on one context")
    cached = mx.nd.CachedOp(graph, _flags(nodes, live, passes))

    def run(arrays: Arrays) -> Arrays:
        with recording(passes > 0):
            results = cached(*arrays)
        results = results if isinstance(results, list) else [results]
        private.label_fresh(results, session.call)
        return results

    return run, ordered
