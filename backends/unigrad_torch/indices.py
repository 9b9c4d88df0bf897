"""Under `torch.compile`, an index out of range can end the process. This makes a graph report one instead."""

import copy
from typing import Any

import torch

from unigrad.errors import Defeated
from unigrad_torch import private

aten = torch.ops.aten
_INDEX_ARGUMENTS = ("index", "indices", "target")
# Their indices come from their own forward pass.
_TRUSTED = (aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward)
_ALONG_AN_AXIS = (
    *(aten.gather, aten.index_select, aten.index_add, aten.index_add_),
    *(aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_),
)
_LABELLED = (aten.nll_loss_forward, aten.nll_loss_backward)


def guarded(module: Any) -> Any:
    """A copy that reads row 0 for a bad index. A new first output says whether there was none."""
    graph, flags = copy.deepcopy(module.graph), []
    for node in list(graph.nodes):
        arguments = _arguments(node)
        name = next((name for name in _INDEX_ARGUMENTS if _holds_integers(arguments.get(name))), None)
        if name is None or _operator(node) in _TRUSTED:
            continue
        indices, size = arguments[name], _size(node, arguments)
        with graph.inserting_before(node):
            fine = graph.call_function(_in_range, (indices, size, arguments.get("ignore_index", 0)))
            node.replace_input_with(indices, graph.call_function(torch.where, (fine, indices, 0)))
            flags.append(graph.call_function(torch.all, (fine,)))
    output = graph.output_node()
    with graph.inserting_before(output):
        flag = graph.call_function(_all, (flags,)) if flags else True
    output.args = ([flag, *output.args[0]],)
    return torch.fx.GraphModule(module, graph)


def _in_range(indices: Any, size: int, ignored: int) -> Any:
    return ((indices >= 0) & (indices < size)) | (indices == ignored)


def _all(flags: list[Any]) -> Any:
    return torch.stack(flags).all()


def _operator(node: Any) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _arguments(node: Any) -> dict[str, Any]:
    names = [argument.name for argument in private.schema(node.target).arguments] if _operator(node) else []
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def _holds_integers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_integers, value))
    return isinstance(value, torch.fx.Node) and not value.meta["val"].is_floating_point()


def _size(node: Any, arguments: dict[str, Any]) -> int:
    operator = _operator(node)
    if operator is aten.embedding_dense_backward:
        return arguments["num_weights"]
    if operator is aten.embedding:
        return arguments["weight"].meta["val"].shape[0]
    if operator in _LABELLED or operator in _ALONG_AN_AXIS:
        return arguments["self"].meta["val"].shape[arguments.get("dim", -1)]
    raise Defeated(f"the indices of {node.target} cannot be checked")
