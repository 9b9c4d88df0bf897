"""Removes from a trace the work that a compiled function need not repeat."""

from unigrad.contract.backend import Arrays
from unigrad_mxnet import private
from unigrad_mxnet.runtime.operators import dtype_of, misreads_views, permutation
from unigrad_mxnet.runtime.tape import Node, Trace


def simplified(nodes: list[Node], outputs: Arrays) -> tuple[list[Node], Arrays]:
    """Without constants and copies. A node stays `recorded` only if a backward pass goes through it."""
    differentiated = set[int]().union(*backward_paths(nodes))
    # These have to stay arrays of their own.
    own = {id(x) for node in nodes if node.op == "backward" for x in node.inputs[: node.attrs["heads"]]}
    own |= {id(node.inputs[0]) for node in nodes if misreads_views(node.op, node.attrs)}
    constants: set[int] = set()
    same: dict[int, private.Array] = {}
    makers: dict[int, Node] = {}
    kept = []
    for traced in nodes:
        inputs = [same.get(id(x), x) for x in traced.inputs]
        node, y = Node(traced.op, inputs, traced.attrs, traced.outputs, id(traced) in differentiated), traced.outputs[0]
        if not node.random and node.op not in ("mark", "backward") and constants.issuperset(map(id, inputs)):
            constants.update(map(id, node.outputs))
            continue
        if node.op == "Reshape":
            earlier = makers.get(id(inputs[0]))
            if earlier and earlier.op == "Reshape" and earlier.recorded == node.recorded:
                node.inputs = earlier.inputs
            node.attrs = {"shape": y.shape}
        if _copies(node) and id(y) not in own and (node.recorded or id(node.inputs[0]) not in differentiated):
            same[id(y)] = node.inputs[0]
            continue
        if node.op in ("dot", "batch_dot") and not node.recorded:
            kept += _absorb_transposes(node, makers)
        makers[id(y)] = node
        kept.append(node)
    outputs = [same.get(id(y), y) for y in outputs]
    return Trace(kept).replayable(outputs), outputs


def _copies(node: Node) -> bool:
    if node.op not in ("_copy", "BlockGrad", "Cast", "Reshape"):
        return False
    (x,), (y,) = node.inputs, node.outputs
    return x.shape == y.shape and dtype_of(x) == dtype_of(y)


def _absorb_transposes(product: Node, makers: dict[int, Node]) -> list[Node]:
    """BLAS reads a matrix either way round. Returns the reshapes that the changed product needs."""
    reshapes = []
    for position, flag in enumerate(("transpose_a", "transpose_b")):
        shape, maker = product.inputs[position].shape, makers.get(id(product.inputs[position]))
        if maker and maker.op == "Reshape":
            maker = makers.get(id(maker.inputs[0]))
        if not maker or maker.op != "transpose" or maker.outputs[0].shape[-2:] != shape[-2:]:
            continue
        rank = maker.inputs[0].ndim
        if permutation(maker) == [*range(rank - 2), rank - 1, rank - 2] and (product.op != "dot" or len(shape) == 2):
            matrices = private.view(maker.inputs[0], (*shape[:-2], shape[-1], shape[-2]))
            reshapes.append(Node("Reshape", maker.inputs, {"shape": matrices.shape}, [matrices], False))
            product.inputs[position], product.attrs = matrices, product.attrs | {flag: not product.get(flag, False)}
    return reshapes


def backward_paths(nodes: list[Node]) -> list[set[int]]:
    """For each backward pass: its variables, and the nodes that it goes through with their outputs."""
    return [_path(nodes, node) for node in nodes if node.op == "backward"]


def _path(nodes: list[Node], pull: Node) -> set[int]:
    count = pull.attrs["heads"]
    live, candidates = set(map(id, pull.inputs[2 * count :])), []
    path = set(live)
    for node in nodes:
        if node.recorded and not live.isdisjoint(map(id, node.inputs)):
            live.update(map(id, node.outputs))
            candidates.append(node)
    needed = set(map(id, pull.inputs[:count]))
    for node in reversed(candidates):
        if not needed.isdisjoint(map(id, node.outputs)):
            needed.update(map(id, node.inputs))
            path.update([id(node), *map(id, node.outputs)])
    return path
