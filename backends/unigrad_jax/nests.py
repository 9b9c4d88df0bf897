"""JAX's pytrees as unigrad's nests, and `Grads` as a pytree."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
from jax import tree_util

from unigrad.grads import Grads


def key_name(key: Any) -> str:
    return tree_util.keystr((key,), simple=True)


def open_nest(value: object) -> tuple[Sequence[str], list[Any], Any] | None:
    """One level of a registered pytree, such as a `FrozenDict`, an `nnx.State` or a dataclass."""
    if not tree_util.is_tree_node(type(value)):
        return None
    # A rebuilt stream would repeat its draws on each call. Left whole, it raises when the model draws from it.
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(value, nnx.RngStream):
        return None
    children, structure = jax.tree.flatten_with_path(value, is_leaf=lambda node: node is not value)
    return [key_name(key) for (key,), _ in children], [child for _, child in children], structure


def _flatten_grads(grads: Grads) -> tuple[list[tuple[Any, Any]], Any]:
    children = [(tree_util.DictKey(name), gradient) for name, gradient in grads.items()]
    return [*children, (tree_util.GetAttrKey("sample_norms"), grads.sample_norms)], (tuple(grads), grads.source)


def _unflatten_grads(static: Any, children: Sequence[Any]) -> Grads:
    (names, source), (*gradients, sample_norms) = static, children
    return Grads(zip(names, gradients, strict=True), source, sample_norms)


tree_util.register_pytree_with_keys(Grads, _flatten_grads, _unflatten_grads)
