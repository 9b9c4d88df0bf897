"""The pullback: `torch.autograd.grad`, or `torch.func.vjp` inside a `torch.func` transform."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from unigrad.contract.backend import Arrays, Differentiable, Gradients, Pullback, pull_mapped
from unigrad.errors import UnsupportedError
from unigrad_torch import private
from unigrad_torch.repairs import repairs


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


class recording:
    """Gradient mode, with frozen variables thawed, so that no use of them goes unrecorded."""

    def __init__(self, variables: Arrays) -> None:
        self._frozen = [x for x in variables if not x.requires_grad and not x.is_inference()]

    def __enter__(self) -> None:
        self._enabled = torch.is_grad_enabled()
        self._set(True, True)

    def __exit__(self, *error: object) -> None:
        self._set(self._enabled, False)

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


def pull_stacked(pull: Callable[[Gradients], Gradients], cotangents: Gradients) -> Gradients:
    with private.quiet_vmap():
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
        with recording(variables), repairs():
            if in_place:
                self.outputs, self.aux = fn(primals, values, self._watch)
                return
            with (
                Substitution(variables, values) if variables else contextlib.nullcontext(),
                twice_differentiable(graph),
            ):
                self.outputs, self.aux = fn(primals, values, self._watch)
        if variables and escapes(self.outputs, variables, self._targets, self._since):
            raise UnsupportedError(
                "Every use of a parameter must count, but a custom Function or TorchScript got one through a "
                "closure, which torch cannot follow here. Read it from the model or from Functional's params."
            )

    def _watch(self, tensor: Any) -> Any:
        self._targets.append(tensor.view_as(tensor) if tensor.requires_grad else stand_in(tensor, False))
        return self._targets[-1]

    def pull(self, cotangents: Gradients) -> Gradients:
        pairs = [(y, v) for y, v in zip(self.outputs, cotangents, strict=True) if v is not None and y.requires_grad]
        if not pairs or not self._targets:
            return [None] * len(self._targets)
        outputs, vectors = zip(*pairs, strict=True)
        with recording(self._variables), self._second_order_checks(), twice_differentiable(self._graph):
            # The graph is retained because closures may share parts of it with the caller's.
            gradients = torch.autograd.grad(
                outputs, self._targets, vectors, retain_graph=True, create_graph=self._graph, allow_unused=True
            )
        return [g if g is None or g.layout == torch.strided else g.to_dense() for g in gradients]

    def pull_many(self, cotangents: Gradients) -> Gradients:
        with recording(self._variables):  # Thawing is refused under `vmap`.
            return pull_stacked(self.pull, cotangents)

    def _second_order_checks(self) -> Any:
        if not self._graph:
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        for node in nodes(self.outputs, self._since, self._targets):
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                stack.enter_context(node.register_prehook(_make_recorded))
                stack.enter_context(node.register_hook(_require_recorded(node.name())))
        return stack


def _make_recorded(cotangents: Sequence[Any]) -> tuple[Any, ...]:
    """So that a backward rule which is differentiable shows it in its results."""
    if private.transforms_active():
        return tuple(cotangents)
    return tuple(c if c is None or c.requires_grad else stand_in(c, False) for c in cotangents)


def _require_recorded(name: str) -> Callable[[Sequence[Any], Sequence[Any]], None]:
    """torch takes a backward rule that it could not record for a constant, and returns a wrong second derivative."""

    def check(results: Sequence[Any], cotangents: Sequence[Any]) -> None:
        present = [result for result in results if result is not None]
        lost = any(c is not None and c.requires_grad for c in cotangents) and not any(r.requires_grad for r in present)
        if present and (lost or any(type(result.grad_fn).__name__ == "Error" for result in present)):
            raise UnsupportedError(
                f"torch has no second derivative for {name}: its backward rule is not differentiable. "
                "Write that rule with torch operations, without once_differentiable."
            )

    return check


def twice_differentiable(needed: bool) -> Any:
    """The fused attention kernels have no second derivative."""
    return sdpa_kernel(SDPBackend.MATH) if needed else contextlib.nullcontext()


class FuncPullback(Pullback):
    def __init__(self, fn: Differentiable, primals: Arrays, variables: Arrays, watching: bool) -> None:
        self._reached: list[list[bool]] = []  # By output, then target.
        zeros: Arrays = []

        def note(tensor: Any) -> Any:
            zeros.append(torch.zeros_like(tensor))
            return tensor

        if watching:  # A first pass finds the shapes of the zeros to add at the watched points.
            with torch.random.fork_rng():
                fn(primals, variables, note)

        def run(primals: Arrays, values: Arrays, zeros: Arrays) -> tuple[Arrays, Arrays]:
            remaining = iter(zeros)
            with Substitution(variables, values), twice_differentiable(True), repairs():
                outputs, aux = fn(primals, values, lambda x: x + next(remaining))
            # `torch.func.vjp` gives zeros for what is not reached, so that is read from the graph.
            for output in outputs:
                found = {id(output), *(id(getattr(node, "variable", None)) for node in nodes([output]))}
                self._reached.append([id(target) in found for target in (*primals, *values, *zeros)])
            return outputs, aux

        with torch.enable_grad():
            # A view keeps a tensor that stands in two places from being taken for one.
            arguments = [[x.view_as(x) for x in group] for group in (primals, variables, zeros)]
            self.outputs, self._pull, self.aux = torch.func.vjp(run, *arguments, has_aux=True)

    def pull(self, cotangents: Gradients) -> Gradients:
        full = [torch.zeros_like(y) if v is None else v for y, v in zip(self.outputs, cotangents, strict=True)]
        gradients = [gradient for group in self._pull(full) for gradient in group]
        rows = [row for row, cotangent in zip(self._reached, cotangents, strict=True) if cotangent is not None]
        return [gradient if any(row[i] for row in rows) else None for i, gradient in enumerate(gradients)]

    def pull_many(self, cotangents: Gradients) -> Gradients:
        return pull_stacked(self.pull, cotangents)
