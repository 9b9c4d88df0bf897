"""Runs a hybridized block's symbol operator by operator, so that the repairs and the tape see inside it."""

import json
from typing import Any

import numpy as np

from unigrad import cleanup
from unigrad.errors import ArgumentError, UnsupportedError
from unigrad_mxnet import private
from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.rules import kinks, repairs
from unigrad_mxnet.runtime.session import session
from unigrad_mxnet.runtime.tape import attribute

_GRAPHS_KEPT = 16
_graphs: dict[int, tuple[Any, dict[str, Any]]] = {}  # Holding a symbol keeps its id from another.


def call(block: Any, *args: Any) -> Any:
    has_source = not isinstance(block, mx.gluon.SymbolBlock)
    # Layers only show when they run one by one.
    watched = has_source and any(forward.watches_layers for forward in session.passes)
    found = None if watched else private.hybridized_graph(block, args)
    if found:
        symbol, inputs, nest = found
        graph = _parse(symbol)
        deferred = [p for p in inputs.values() if isinstance(p, mx.gluon.Parameter) and private.is_deferred(p)]
        looping = next((node["op"] for node in graph["nodes"] if "subgraphs" in node), None)
        if not looping and not (deferred and has_source):
            return nest(_interpret(symbol, graph, inputs))
        if not has_source:
            raise UnsupportedError(
                f"A SymbolBlock must consist of plain operators, but this one holds {looping}. "
                "Load the parameters into the HybridBlock that it was exported from."
            )
    if not has_source:
        raise ArgumentError(
            f"A SymbolBlock takes the inputs that its graph was made with, but got {len(args)} that differ from them "
            "in number or nesting. Pass a tuple with one array for each of its input names."
        )
    with cleanup.Block():
        private.unhybridize(block)
        return mx.gluon.HybridBlock.forward(block, *args)


def _parse(symbol: Any) -> dict[str, Any]:
    if not (found := _graphs.pop(id(symbol), None)):
        found = symbol, json.loads(symbol.tojson(remove_amp_cast=False))
        kinks.smooth_losses(found[1]["nodes"])
    _graphs[id(symbol)] = found
    if len(_graphs) > _GRAPHS_KEPT:
        del _graphs[next(iter(_graphs))]
    return found[1]


def _interpret(symbol: Any, graph: dict[str, Any], inputs: dict[str, Any]) -> list[Array]:
    nodes, heads = graph["nodes"], graph["heads"]
    last_use = {source: position for position, node in enumerate(nodes) for source, *_ in node["inputs"]}
    last_use |= {source: len(nodes) for source, *_ in heads}
    values: dict[int, list[Array]] = {}
    for position, node in enumerate(nodes):
        if node["op"] == "null":
            values[position] = [_array(inputs[node["name"]])]
            continue
        attrs = {key: value for key, value in node.get("attrs", {}).items() if not key.startswith("__")}
        operands = [values[source][index] for source, index, *_ in node["inputs"]]
        if not operands:
            attrs["ctx"] = mx.current_context()
            if "shape" in attrs and 0 in np.ravel(attribute(attrs, "shape")):
                attrs["shape"] = _inferred_shape(symbol, node["name"], inputs)
        values[position] = repairs.run(node["op"], operands, attrs)
        for source, *_ in node["inputs"]:
            if last_use[source] == position:
                values.pop(source, None)
    outputs = [values[source][index] for source, index, *_ in heads]
    return [o.as_np_ndarray() for o in outputs] if mx.util.is_np_array() else outputs


def _array(value: Any) -> Array:
    return value.data() if isinstance(value, mx.gluon.Parameter) else value


def _inferred_shape(symbol: Any, name: str, inputs: dict[str, Any]) -> tuple[int, ...]:
    """A symbol may leave a size to inference, as a recurrent layer's first state does with the batch."""
    inner = symbol.get_internals()
    _, shapes, _ = inner.infer_shape(**{n: inputs[n].shape for n in inner.list_arguments()})
    return shapes[inner.list_outputs().index(f"{name}_output")]
