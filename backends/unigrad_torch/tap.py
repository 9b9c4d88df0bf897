"""Taps: a function mode that follows each parameter to the operations that use it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from unigrad.contract.backend import Arrays, Gradients, OneSample
from unigrad.contract.taps import Direct, Tap, View
from unigrad.errors import Defeated
from unigrad_torch import higher_order, private, rules
from unigrad_torch.autograd import Recording, escapes, nodes, pull_stacked, stand_in, substituted
from unigrad_torch.unfused import UNFUSED
from unigrad_torch.vectorise import Vectorised

_Tensor = torch.Tensor
_TRANSPOSES = {
    *(getattr(owner, name) for owner in (torch, _Tensor) for name in ("t", "transpose", "permute", "swapaxes")),
    _Tensor.T.__get__,
    _Tensor.mT.__get__,
}
_RESHAPES = {
    *(getattr(owner, name) for owner in (torch, _Tensor) for name in ("reshape", "flatten", "squeeze", "unsqueeze")),
    _Tensor.view,
}
_WITHOUT_GRADIENT = {_Tensor.detach, _Tensor.data.__get__, _Tensor.requires_grad.__get__, _Tensor.is_leaf.__get__}
_CASTS = {_Tensor.to, _Tensor.contiguous, _Tensor.float, _Tensor.double, _Tensor.type_as}


def _as_viewed(view: View, tensor: Any) -> Any:
    tensor = tensor if tensor.shape == view.shape else tensor.reshape(view.shape)
    return tensor if view.in_order else tensor.permute(view.axes)


class _Site(NamedTuple):
    """Where a cotangent is wanted, and the taps that it makes."""

    edge: Any
    shape: tuple[int, ...]
    operand: Any
    version: int
    uses: list[tuple[int, Callable[[Any, Any], Tap]]]


class Tapping(Vectorised):
    def __init__(self, variables: Arrays, values: Arrays, use_rules: bool) -> None:
        super().__init__()
        self._values, self._use_rules = values, use_rules
        self._views = {id(x): View.whole(i, x) for i, x in enumerate(variables)}
        self._kept: Arrays = []  # So that no view's id is used again.
        self._copies: dict[int, Any] = {}
        self.copied: dict[int, Any] = {}  # The copies that something was computed from.
        self.sites: list[_Site] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, views = kwargs or {}, []
        substituted((args, kwargs), lambda x: views.append(self._views[id(x)]) if id(x) in self._views else None)
        if not views or func in UNFUSED:
            return self.apply(func, args, kwargs)
        if func == _Tensor.data.__set__:
            raise Defeated("the model gives a parameter new data")
        if not torch.is_grad_enabled() or func in _WITHOUT_GRADIENT:
            return func(*args, **kwargs)
        # An inner transform's backward pass uses the weight again, out of sight.
        if self._use_rules and self.at_top():
            if (
                args
                and (view := self.view(args[0]))
                and (result := self._followed(view, func, args, kwargs)) is not None
            ):
                return result
            if func in rules.RULES and (result := rules.RULES[func](self, func, *args, **kwargs)) is not None:
                return result
        args, kwargs = substituted((args, kwargs), self.per_sample)
        result = self.apply(func, args, kwargs)
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            self.copied |= {view.position: self._copies[view.position] for view in views}
        return result

    def view(self, value: Any) -> View | None:
        return self._views.get(id(value))

    def again(self, func: Any, *args: Any) -> Any:
        """An operation within a rule, followed like one of the model's."""
        return self.__torch_function__(func, (), args)

    def shared(self, value: Any) -> Any:
        """A parameter as all samples share it. Its gradient is never asked for."""
        view = self.view(value)
        return _as_viewed(view, self._values[view.position]) if view else value

    def per_sample(self, value: Any) -> Any:
        """A parameter as each sample's own, for the general path."""
        view = self.view(value)
        if not view:
            return value
        if view.position not in self._copies:
            own = self._values[view.position]
            self._copies[view.position] = own.expand(self.size, *own.shape)
        return _as_viewed(view, private.batched(self._copies[view.position], self.level))

    def record(self, output: Any, operand: Any, uses: list[tuple[View | None, Any]], shape: Any = None) -> Any:
        """Note that `output`, which holds all samples, came from `operand`. Returns it as one sample's."""
        base = private.view_base(output)
        # A later in-place write to a view would reroute the gradient past the view's own node.
        if base is not None and not (
            base.numel() == output.numel() and base.is_contiguous() and output.is_contiguous()
        ):
            output, base = output.clone(), None
        edge = get_gradient_edge(output if base is None else base)
        own = [(view.position, make) for view, make in uses if view]
        self.sites.append(_Site(edge, tuple(shape or output.shape), operand, private.version(operand), own))
        return private.batched(output.view(shape) if shape else output, self.level)

    def _followed(self, view: View, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operation that only rearranges a parameter, or `None`."""
        if func in _CASTS:
            return args[0] if func(*args, **kwargs) is args[0] else None
        if func in _TRANSPOSES:
            sizes = func(torch.empty([axis + 2 for axis in view.axes], device="meta"), *args[1:], **kwargs).shape
            result, view = func(*args, **kwargs), view._replace(axes=tuple(size - 2 for size in sizes))
        elif func in _RESHAPES and view.in_order:
            result = func(*args, **kwargs)
            view = view.reshaped(result.shape)
        else:
            return None
        self._views[id(result)] = view
        self._kept.append(result)
        return result


def tap(
    fn: OneSample, batch: Arrays, variables: Arrays, use_rules: bool, graph: bool, afford: Callable[[int], None]
) -> tuple[list[list[Tap]], Any, Arrays]:
    if private.transforms_active():
        raise Defeated("taps do not work inside a torch.func transform")
    with torch.enable_grad():
        values = [stand_in(x, graph) for x in variables]
    mode = Tapping(variables, values, use_rules and not any(x.is_complex() for x in variables))
    since = private.next_node_number()
    with Recording(variables, graph):
        objective, aux = mode.run(lambda row: _forward(mode, fn, row, variables), batch)
        if escapes([objective], variables, values, since if graph else 0):
            raise Defeated("a parameter is used where operations cannot be seen, as in TorchScript")
        for position in mode.copied:
            afford(position)
        targets = [*mode.copied.values(), *(site.edge for site in mode.sites)]
        with higher_order.checked(nodes([objective], since) if graph else ()), private.without_autocast():
            cotangents = _pull(objective, targets, graph, since)

    taps: list[list[Tap]] = [[] for _ in variables]
    for position, g in zip(mode.copied, cotangents, strict=False):
        if g is not None:
            taps[position].append(Direct(g.transpose(0, 1)))
    for site, g in zip(mode.sites, cotangents[len(mode.copied) :], strict=True):
        if g is None:
            continue
        if private.version(site.operand) != site.version:
            raise Defeated("the model writes to an operand after using it")
        g = g.reshape(len(g), *site.shape).transpose(0, 1)
        for position, make in site.uses:
            taps[position].append(make(site.operand if graph else site.operand.detach(), g))
    return taps, objective, aux


def _forward(mode: Tapping, fn: OneSample, row: Arrays, variables: Arrays) -> tuple[Any, Arrays]:
    objective, aux = fn(row, variables)
    return objective * 1 if mode.view(objective) else objective, aux  # The output may be a parameter itself.


def _pull(objective: Any, targets: list[Any], graph: bool, since: int) -> Gradients:
    """Each target's cotangents, `(K, B, ...)`."""
    if not objective.requires_grad or not targets:
        return [None] * len(targets)

    def pull(cotangents: Gradients) -> Gradients:
        # Unless it is needed again, the graph is freed as it is passed: `escapes` showed it to be this call's own.
        keep = graph or outputs > 1
        return list(torch.autograd.grad(objective, targets, cotangents, keep, graph, allow_unused=True))

    size, outputs = objective.shape
    if outputs == 1:
        return [None if g is None else g.unsqueeze(0) for g in pull([torch.ones_like(objective)])]
    basis = torch.eye(outputs, dtype=objective.dtype, device=objective.device)
    return pull_stacked(pull, [basis.unsqueeze(1).expand(outputs, size, outputs)], nodes([objective], since))
