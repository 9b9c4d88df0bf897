"""`input_grad`, `param_grad` and `layer_grad`: one pass forward and one back."""

from collections.abc import Sequence
from typing import Any, Unpack

from unigrad import arrays, nests
from unigrad.arguments.layers import LayerCapture
from unigrad.arguments.selection import Wanted, select_inputs, select_params
from unigrad.arguments.vectors import match_nest
from unigrad.call import Call, Seen
from unigrad.calls.public import Options, public
from unigrad.contract.backend import Arrays, Gradients, Watch
from unigrad.derivatives import Function
from unigrad.errors import ArgumentError, disconnected
from unigrad.point import Point


@public
def input_grad(
    model: Any,
    inputs: Any,
    targets: Any = None,
    *,
    loss: Any = None,
    wrt: Any = None,
    cotangent: Any = None,
    output: str | None = None,
    **options: Unpack[Options],
) -> Any:
    """The gradient of the loss with respect to the inputs, shaped like them.

    `wrt` picks inputs by position or key. `cotangent` takes the place of a loss, and `output`, a layer's name,
    that of the model's output.
    """
    _check_objective(loss, cotangent)
    with Call(model, inputs, targets, loss=loss, vector=cotangent, output=output, **options) as call:
        return _gradient(call, select_inputs(call.data, wrt), cotangent is not None)


@public
def param_grad(
    model: Any,
    inputs: Any,
    targets: Any = None,
    *,
    loss: Any = None,
    params: Any = None,
    cotangent: Any = None,
    **options: Unpack[Options],
) -> Any:
    """The gradient of the loss with respect to the parameters, as a `Grads`.

    `params` picks them by name, glob, object or predicate; the default is every trainable one.
    """
    _check_objective(loss, cotangent)
    with Call(model, inputs, targets, loss=loss, vector=cotangent, **options) as call:
        return _gradient(call, select_params(call.models, params), cotangent is not None)


@public
def layer_grad(
    model: Any,
    inputs: Any,
    targets: Any = None,
    *,
    loss: Any = None,
    layers: str | Sequence[str],
    **options: Unpack[Options],
) -> Any:
    """For each named layer, `(activation, grad)`: its output, and the loss's gradient with respect to that."""
    names = tuple(layers) if isinstance(layers, list | tuple) else (layers,)
    with Call(model, inputs, targets, loss=loss, **options) as call:
        pairs, seen = call.staged(_pull_to_layers, call.point, names)
        return call.finish(dict(zip(names, nests.map_arrays(call.backend, call.deliver, pairs), strict=True)), seen)


def _check_objective(loss: Any, cotangent: Any) -> None:
    if loss is not None and cotangent is not None:
        raise ArgumentError("cotangent takes the place of a loss, but both were given. Leave one out.")


def _gradient(call: Call, wanted: Wanted, has_cotangent: bool) -> Any:
    gradients, seen = call.staged(_pull, call.point, wanted, has_cotangent)
    return call.finish(call.shaped(wanted, gradients), seen)


def _pull(call: Call, point: Point, wanted: Wanted, has_cotangent: bool) -> tuple[Gradients, Seen]:
    function = Function(call, call.output_pass if has_cotangent else call.loss_pass, point, wanted)
    pullback = function.record()
    seen = function.seen(pullback.aux)
    if seen.layout:
        given = call.data.vector.nest(point.leaves)
        cotangents = match_nest(call.data, "cotangent", given, seen.layout.nest(pullback.outputs))
    else:
        cotangents = [call.backend.xp.ones_like(pullback.outputs[0])]
    gradients = pullback.pull(cotangents)
    function.require([gradient is not None for gradient in gradients], pullback)
    return gradients, seen


def _pull_to_layers(call: Call, point: Point, names: tuple[str, ...]) -> tuple[list[tuple[Any, Any]], Seen]:
    backend, packer = call.backend, nests.Packer(call.backend)

    def forward(primals: Arrays, values: Arrays, watch: Watch) -> tuple[Arrays, Arrays]:
        capture = LayerCapture(call.models, names, watch)
        loss, seen = call.loss_pass(point, capture)
        return loss, packer.pack((list(capture.activations().items()), seen))

    pullback = backend.vjp(forward, [], [], graph=call.graph, watching=True)
    caught, seen = packer.unpack(pullback.aux)
    gradients = pullback.pull([backend.xp.ones_like(pullback.outputs[0])])
    if all(gradient is None for gradient in gradients) and not any(pullback.reaches() or ()):
        raise disconnected(f"the output of {', '.join(map(repr, names))}")

    remaining, pairs = iter(gradients), {}
    for name, activation in caught:
        leaves, structure = nests.flatten(activation, backend)
        own: Gradients = []
        for leaf in leaves:
            gradient = next(remaining) if arrays.is_inexact(backend, leaf) else None
            own.append(
                backend.xp.zeros_like(leaf) if gradient is None and arrays.is_inexact(backend, leaf) else gradient
            )
        pairs[name] = (activation, structure.unflatten(own))
    return [pairs[name] for name in names], seen
