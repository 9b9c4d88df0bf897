"""Takes out of a traced graph what small models spend their time on: chains of views, and slow ways to call."""

import operator
from typing import Any

import torch

from unigrad_torch import private

aten = torch.ops.aten
_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims}
_VIEWS = {*_RESHAPES, aten.expand.default, aten.permute.default, aten.transpose.int, aten.t.default}
_FRESH = {
    *(aten.mm.default, aten.addmm.default, aten.add.Tensor),
    *(aten.convolution.default, aten.convolution_backward.default, aten.max_pool2d_with_indices_backward.default),
}
# Tensor methods that take their operator's arguments, and are called in half the time.
_METHODS = {
    *_VIEWS - {aten._unsafe_view.default},
    *(getattr(aten, name).Tensor for name in ("add", "sub", "mul", "div")),
    *(getattr(aten, name).default for name in ("mm", "bmm", "addmm", "relu", "tanh", "sqrt", "neg", "abs", "reshape")),
    *(getattr(aten, name).default for name in ("clone", "clamp", "reciprocal")),
    aten.sum.dim_IntList,
    aten.pow.Tensor_Scalar,
}
_FUNCTIONS = {aten.stack.default: torch.stack, aten.linalg_vector_norm.default: torch.linalg.vector_norm}


def simplify(graph: Any) -> None:
    # Which nodes share memory matters only to a write, or to a later look at strides.
    sturdy = not any(map(_is_fragile, graph.nodes))
    for node in graph.nodes:
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
        elif sturdy:
            _shorten(node)
    graph.eliminate_dead_code(_has_effect)
    for node in graph.nodes if sturdy else ():
        _reuse_memory(node)
    for node in graph.nodes:
        if node.target in _METHODS and isinstance(node.args[0], torch.fx.Node) and node.args[1:2] != (None,):
            node.op, node.target = "call_method", node.target.overloadpacket.__name__
        node.target = _FUNCTIONS.get(node.target, node.target)


def _has_effect(node: Any) -> bool:
    """An operator without a result is a check."""
    schema = private.schema(node.target)
    return node.is_impure() or (schema is not None and not schema.returns)


def _is_fragile(node: Any) -> bool:
    if node.target is aten.index_add_.default:  # The factored path's own, into new zeros.
        return len(node.args[0].users) > 1 or node.args[0].target is not aten.new_zeros.default
    schema = private.schema(node.target)
    return schema is not None and (schema.is_mutable or "as_strided" in schema.name)


def _shorten(node: Any) -> None:
    if node.target not in (*_VIEWS, aten.clone.default):
        return
    source = node.args[0]
    while True:
        if _alike(node, source) and (node.target is not aten.clone.default or not _leaves(node)):
            node.replace_all_uses_with(source)
            return
        if not (_only_reshapes(node) and _only_reshapes(source)):
            break
        source = source.args[0]
    if source is not node.args[0]:
        node.target, node.args = aten.reshape.default, (source, list(node.meta["val"].shape))


def _reuse_memory(node: Any) -> None:
    """A ReLU writes over an operand that nothing else reads: on a CPU, fresh memory costs more than its arithmetic."""
    if node.target not in (aten.relu.default, aten.threshold_backward.default):
        return
    source = node.args[0]
    while len(source.users) == 1 and (_only_reshapes(source) or source.target is operator.getitem):
        source = source.args[0]
    if len(source.users) == 1 and source.target in _FRESH:
        if node.target is aten.relu.default:
            node.target = aten.relu_.default
        elif node.meta["val"].stride() == node.args[0].meta["val"].stride():
            node.target, node.kwargs = aten.threshold_backward.grad_input, {"grad_input": node.args[0]}


def _alike(node: Any, source: Any) -> bool:
    a, b = node.meta.get("val"), source.meta.get("val")
    same_order = node.target is aten.clone.default or _only_reshapes(node)
    return a is not None and b is not None and same_order and a.shape == b.shape and a.stride() == b.stride()


def _only_reshapes(node: Any) -> bool:
    """Whether the node is a view with its input's elements in the same order."""
    if node.target in _RESHAPES or node.target is aten.reshape.default:
        return True
    if node.target not in _VIEWS or "val" not in node.args[0].meta:
        return False
    result, source = node.meta["val"], node.args[0].meta["val"]
    return result.numel() == source.numel() and result.is_contiguous() and source.is_contiguous()


def _leaves(node: Any) -> bool:
    """Whether the caller gets the node's memory, which must then be its own."""
    return any(user.op == "output" or (_is_view(user) and _leaves(user)) for user in node.users)


def _is_view(node: Any) -> bool:
    return getattr(node.target, "is_view", False) or node.target in _RESHAPES or node.target is operator.getitem
