"""The pullback: `torch.autograd.grad`, or `torch.func.vjp` inside a `torch.func` transform."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from unigrad import cleanup
from unigrad.contract.backend import Arrays, Differentiable, Gradients, Pullback, pull_mapped
from unigrad.errors import Defeated, UnsupportedError
from unigrad_torch import higher_order, private, settings
from unigrad_torch.repairs import Repairs


def substituted(value: Any, replace: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)([substituted(item, replace) for item in value])
    if type(value) is dict:
        return {key: substituted(item, replace) for key, item in value.items()}
    return replace(value)


class Substitution(TorchFunctionMode):
    """Gives operations a variable's stand-in, however the code came by the variable."""

    def __init__(self, variables: Arrays, values: Arrays) -> None:
        super().__init__()
        self._values = {id(variable): value for variable, value in zip(variables, values, strict=True)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = substituted((args, kwargs or {}), lambda value: self._values.get(id(value), value))
        return func(*args, **kwargs)


def stand_in(tensor: Any, graph: bool) -> Any:
    """A tensor with the same values and a gradient of its own."""
    if graph and tensor.requires_grad:
        return tensor.view_as(tensor)
    return (tensor.clone() if tensor.is_inference() else tensor).detach().requires_grad_()


class Recording(Repairs):
    """Gradient mode, with frozen variables thawed, so that no use of them goes unrecorded."""

    def __init__(self, variables: Arrays, graph: bool) -> None:
        self._frozen = [x for x in variables if not x.requires_grad and not x.is_inference()]
        self._graph = graph

    def __enter__(self) -> None:
        super().__enter__()
        cleanup.later(self._set, torch.is_grad_enabled(), False)
        self._set(True, True)
        if self._graph:
            higher_order.twice_differentiable()

    def _set(self, enabled: bool, thawed: bool) -> None:
        torch.set_grad_enabled(enabled)
        torch.clear_autocast_cache()  # A cast that was cached without gradients has no history.
        for variable in self._frozen:
            variable.requires_grad_(thawed)


def nodes(outputs: Arrays, since: int = 0, stop: Sequence[Any] = ()) -> Iterator[Any]:
    """The nodes behind `outputs`, up to the `stop` tensors and to those made before node number `since`."""
    seen = {None, *(tensor.grad_fn for tensor in stop)}
    pending = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            if private.node_number(node) >= since:
                pending += [following for following, _ in node.next_functions]


def escapes(outputs: Arrays, variables: Arrays, values: Arrays, since: int = 0) -> bool:
    """Whether a variable was used past its stand-in, as TorchScript and custom functions can."""
    leaves = {id(x) for x in variables if x.is_leaf}
    return any(id(getattr(node, "variable", None)) in leaves for node in nodes(outputs, since, values))


def pull_stacked(pull: Callable[[Gradients], Gradients], cotangents: Gradients, passed: Iterator[Any]) -> Gradients:
    """`passed` are the nodes on the way."""
    if any(node.name().startswith("CdistBackward") for node in passed):
        raise Defeated("torch vectorises the backward pass of cdist wrongly")
    with cleanup.Block():
        settings.quiet_vmap()
        return pull_mapped(lambda fn, batch: torch.func.vmap(fn, randomness="same")(batch), pull, cotangents)


class GraphPullback(Pullback):
    def __init__(self, fn: Differentiable, primals: Arrays, variables: Arrays, graph: bool) -> None:
        self._graph, self._variables = graph, variables
        # A leaf can be differentiated in place, unless the inputs may depend on it or its hooks would interfere.
        in_place = not graph and all(
            x.is_leaf and not x.is_inference() and not private.has_backward_hooks(x) for x in variables
        )
        with torch.enable_grad():
            primals = [stand_in(x, graph) for x in primals]
            values = variables if in_place else [stand_in(x, graph) for x in variables]
        self._targets, self._since = [*primals, *values], private.next_node_number()
        with Recording(variables, graph):
            if in_place:
                self.outputs, self.aux = fn(primals, values, self._watch)
                return
            with Substitution(variables, values) if variables else contextlib.nullcontext():
                self.outputs, self.aux = fn(primals, values, self._watch)
        if variables and escapes(self.outputs, variables, self._targets, self._since):
            raise UnsupportedError(
                "Every use of a parameter must count, but a custom Function or TorchScript got one through a "
                "closure, or the model wrote to one between two uses, which torch cannot follow here. Read it from "
                "the model or from Functional's params, and write to it before its first use."
            )

    def _watch(self, tensor: Any) -> Any:
        self._targets.append(tensor.view_as(tensor) if tensor.requires_grad else stand_in(tensor, False))
        return self._targets[-1]

    def pull(self, cotangents: Gradients) -> Gradients:
        checks = higher_order.checked(self._nodes()) if self._graph else contextlib.nullcontext()
        with checks, Recording(self._variables, self._graph):
            return _gradients(self.outputs, self._targets, cotangents, self._graph)

    def pull_many(self, cotangents: Gradients) -> Gradients:
        with Recording(self._variables, False):  # Thawing is refused under `vmap`.
            return pull_stacked(self.pull, cotangents, self._nodes())

    def _nodes(self) -> Iterator[Any]:
        return nodes(self.outputs, self._since, self._targets)


class FuncPullback(Pullback):
    """Recorded at the level of a `torch.func.vjp`, since the tensors of outer transforms show no gradients."""

    def __init__(self, fn: Differentiable, primals: Arrays, variables: Arrays) -> None:
        self._targets: Arrays = []
        self._outputs: Arrays = []

        def run(primals: Arrays, values: Arrays, anchor: Any) -> tuple[Arrays, Arrays]:
            def watch(tensor: Any) -> Any:
                self._targets.append(tensor + anchor.to(tensor.dtype))
                return self._targets[-1]

            self._targets += [*primals, *values]
            with Recording([], True), Substitution(variables, values):
                self._outputs, aux = fn(primals, values, watch)
            return self._outputs, aux

        with torch.enable_grad():
            # A view keeps a tensor that stands in two places from being taken for one.
            arguments = [[x.view_as(x) for x in group] for group in (primals, variables)]
            self.outputs, _, self.aux = torch.func.vjp(run, *arguments, torch.zeros((), device="cpu"), has_aux=True)

    def pull(self, cotangents: Gradients) -> Gradients:
        with Recording([], True):
            return _gradients(self._outputs, self._targets, cotangents, True)

    def pull_many(self, cotangents: Gradients) -> Gradients:
        return pull_stacked(self.pull, cotangents, nodes(self._outputs))


def _gradients(outputs: Arrays, targets: Arrays, cotangents: Gradients, graph: bool) -> Gradients:
    pairs = [(y, v) for y, v in zip(outputs, cotangents, strict=True) if v is not None and y.requires_grad]
    if not pairs or not targets:
        return [None] * len(targets)
    reached, vectors = zip(*pairs, strict=True)
    # Autocast is meant for the forward pass. The graph is retained as closures may share parts with the caller's.
    with private.without_autocast():
        gradients = torch.autograd.grad(reached, targets, vectors, True, graph, allow_unused=True)
    return [g if g is None or g.layout == torch.strided else g.to_dense() for g in gradients]
