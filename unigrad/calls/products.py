"""`jvp` and `hvp`: products with a Jacobian or a Hessian that is never formed."""

from typing import Any, Unpack

from unigrad import arrays, sweeps
from unigrad.arguments.selection import Wanted, select
from unigrad.arguments.vectors import match_wanted
from unigrad.call import Call, Seen
from unigrad.calls.public import Options, public
from unigrad.contract.backend import Arrays, Gradients, Watch
from unigrad.derivatives import Function, Pushforward
from unigrad.errors import UnsupportedError, log
from unigrad.point import Point

MAX_REVERSE_ROWS = 1_000_000


@public
def jvp(
    model: Any, inputs: Any, tangent: Any, *, wrt: Any = None, params: Any = None, **options: Unpack[Options]
) -> Any:
    """The Jacobian times `tangent`, shaped like the output. With `params`, the Jacobian is the parameters'."""
    with Call(model, inputs, vector=tangent, **options) as call:
        wanted = select(call.data, call.models, wrt, params)
        pushed, seen = call.staged(_push, call.point, wanted)
        return call.finish(seen.layout.nest(call.deliver(pushed)), seen)


@public
def hvp(
    model: Any,
    inputs: Any,
    targets: Any = None,
    *,
    vector: Any,
    loss: Any = None,
    wrt: Any = None,
    params: Any = None,
    **options: Unpack[Options],
) -> Any:
    """The loss's Hessian times `vector`, shaped like the inputs, or with `params` as a `Grads`."""
    with Call(model, inputs, targets, loss=loss, vector=vector, **options) as call:
        wanted = select(call.data, call.models, wrt, params)
        products, seen = call.staged(_curve, call.point, wanted)
        return call.finish(call.shaped(wanted, products), seen)


def _vector(call: Call, point: Point, wanted: Wanted, argument: str) -> Gradients:
    given = call.data.vector.nest(point.leaves)
    return match_wanted(call.data, call.models, argument, given, wanted, point.take(wanted))


def _push(call: Call, point: Point, wanted: Wanted) -> tuple[Arrays, Seen]:
    xp, function = call.backend.xp, Function(call, call.output_pass, point, wanted)
    tangents = _vector(call, point, wanted, "tangent")
    forward = Pushforward(function)
    try:
        pushed, outputs, aux = forward.push(tangents), forward.outputs, forward.aux
    except Exception as error:  # An error of the model's own comes again below.
        log.debug("taking a jvp row by row: %r", error)
        pushed = None
    if pushed is None:
        pushed, outputs, aux = _push_by_rows(function, tangents)
    seen = function.seen(aux)
    if len(wanted.required) > 1 or all(tangent is None for tangent in pushed):
        pullback = function.record()  # Only a backward pass tells which inputs are reached.
        gradients = pullback.pull([xp.ones_like(output) for output in pullback.outputs])
        function.require([gradient is not None for gradient in gradients], pullback)
    return [xp.zeros_like(x) if t is None else t for t, x in zip(pushed, outputs, strict=True)], seen


def _push_by_rows(function: Function, tangents: Gradients) -> tuple[Gradients, Arrays, Arrays]:
    """For a model with neither a forward mode nor a second derivative."""
    backend, xp, pullback = function.backend, function.backend.xp, function.record()
    outputs, inputs = pullback.outputs, function.primals + function.variables
    rows = sum(arrays.size(backend, output) for output in outputs)
    if rows > MAX_REVERSE_ROWS or any(arrays.is_complex(backend, x) for x in (*outputs, *inputs)):
        raise UnsupportedError(
            f"{backend.name} has no forward mode for this model, so jvp takes a backward pass for each output. "
            f"That needs at most {MAX_REVERSE_ROWS:,} real outputs, got {rows:,}. Use fewer."
        )
    pieces: list[Arrays] = [[] for _ in outputs]
    chunk = sweeps.automatic_chunk(backend, outputs, inputs)
    for position, gradients in sweeps.sweep(backend, pullback.pull, pullback.pull_many, outputs, (), chunk):
        products = [
            backend.cast(xp.sum(xp.reshape(g * t, (backend.shape(g)[0], -1)), axis=1), backend.dtype(outputs[position]))
            for g, t in zip(gradients, tangents, strict=True)
            if g is not None and t is not None
        ]
        pieces[position] += [sum(products[1:], products[0])] if products else []
    pushed = [
        xp.reshape(arrays.joined(backend, own), backend.shape(output)) if own else None
        for own, output in zip(pieces, outputs, strict=True)
    ]
    return pushed, outputs, pullback.aux


def _curve(call: Call, point: Point, wanted: Wanted) -> tuple[Gradients, Seen]:
    backend, function = call.backend, Function(call, call.loss_pass, point, wanted)
    vector = _vector(call, point, wanted, "vector")
    reached: list[int] = []

    def gradient(primals: Arrays, values: Arrays, watch: Watch) -> tuple[Arrays, Arrays]:
        pullback = backend.vjp(function, primals, values, graph=True)
        gradients = pullback.pull([backend.xp.ones_like(pullback.outputs[0])])
        function.require([gradient is not None for gradient in gradients], pullback)
        reached[:] = [i for i, gradient in enumerate(gradients) if gradient is not None]
        return [gradients[i] for i in reached], pullback.aux

    try:
        _, aux, pushed = backend.jvp(gradient, function.primals, function.variables, vector, many=False)
        products = dict(zip(reached, pushed, strict=True))
    except Exception:  # No forward mode. An error of the model's own comes again below.
        products = None
    if products is None:
        # The Hessian is symmetric, so pulling the vector back gives the same product.
        pullback = backend.vjp(gradient, function.primals, function.variables, graph=call.graph)
        own, aux = [vector[i] for i in reached], pullback.aux
        products = dict(enumerate(pullback.pull(own))) if any(v is not None for v in own) else {}
    results = [products.get(i) for i in range(len(vector))]
    for i, primal in enumerate(point.take(wanted)):
        if results[i] is None and i in reached:  # Reached, and linear.
            results[i] = backend.xp.zeros_like(primal)
    return results, function.seen(aux)
