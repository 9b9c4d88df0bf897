"""The call forms. Each draws its options, and says what its result is in terms of the reference."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import unigrad as ug
from tests.fuzz.cases import INPUT, OTHERS, pick
from tests.fuzz.framework import CLASSES, Trait
from tests.fuzz.reference import stacked

MAX_COLUMNS = 128  # Forward mode takes a pass for each, at worst.
JACOBIAN_SAMPLES = 2  # For a Jacobian that is not batched, whose reference takes a pass for each output.


class Call(NamedTuple):
    op: Callable
    options: dict
    expected: Callable  # Reference -> the result: an array, or a dict by parameter
    samples: range
    per_sample: bool = False
    sample_norms: Callable | None = None  # Reference -> those of a clipped sum


class Draw:
    """Draws the arguments that several calls share."""

    def __init__(self, subject, exact, rng):
        self.subject, self.exact, self.rng, self.case = subject, exact, rng, subject.case
        self.convert = pick(rng, (subject.framework.array,) * 4 + (np.asarray,))
        self.size = self.case.size

    def pick(self, *choices):
        return pick(self.rng, choices)

    def params(self, default=True):
        """Keys, and the option that selects them. The head is among them, so that something is always reached."""
        subject = self.subject
        if default and self.pick(True, True, False):
            return subject.trainable, {}
        share = self.pick(0.2, 0.6, 1)
        keys = [key for key in range(len(subject.names)) if key == subject.head or self.rng.random() < share]
        return keys, {"params": [subject.names[key] for key in keys]}

    def wanted(self, params=True):
        """The input, or some parameters."""
        return self.params(default=False) if params and self.pick(False, True) else ([INPUT], {"wrt": 0})

    def per_sample(self):
        keys, options = self.params()
        method = self.pick("auto", "auto", "factored", "factored", "vmap", "loop")
        return keys, options | {"loss": self.subject.loss, "method": method, "chunk_size": self.chunk_size()}

    def chunk_size(self):
        return self.pick(None, None, None, 1, 2) if self.size < 24 else self.pick(None, None, 7)

    def direction(self, keys):
        """As large as the values that it moves."""
        values = self.exact.point.values
        primals = {key: values[key][: self.size] if key == INPUT else values[key] for key in keys}
        return {key: np.float32(self.rng.normal(size=x.shape) * np.abs(x).mean()) for key, x in primals.items()}

    def given(self, direction):
        arrays = {name: self.convert(own) for name, own in self.subject.named(direction).items()}
        return arrays.get(INPUT, arrays)

    def max_norm(self, keys):
        """From a bound that clips nearly nothing to one far below every norm."""
        typical = np.median(_norms(self.exact.rows(0, self.size), keys))
        return float(max(typical * self.pick(2, 1, 0.3, 1e-3, 1e-6), 1e-30))


def _select(arrays, keys):
    return arrays[INPUT] if keys == [INPUT] else {key: arrays[key] for key in keys}


def _matrix(rows, keys):
    return np.concatenate([rows[key].reshape(len(rows[key]), -1) for key in keys], axis=1)


def _norms(rows, keys):
    return np.linalg.norm(_matrix(rows, keys), axis=1)


def _gradient(draw, op, keys, options):
    size = draw.size
    if draw.pick(True, True, True, False):
        options |= {"loss": draw.subject.loss}
        return Call(op, options, lambda ref: _select(ref.gradient(0, size).grads, keys), range(size))
    cotangent = draw.rng.standard_normal((size, CLASSES), "float32")
    options |= {"cotangent": draw.convert(cotangent)}
    return Call(op, options, lambda ref: _select(ref.vjp(0, size)[1](cotangent), keys), range(size))


def input_grad(draw):
    return _gradient(draw, ug.input_grad, [INPUT], {"wrt": 0})


def param_grad(draw):
    return _gradient(draw, ug.param_grad, *draw.params())


def layer_grad(draw):
    def expected(ref):
        return {"activation": -ref.point.values[INPUT][: draw.size], "grad": -ref.gradient(0, draw.size).grads[INPUT]}

    return Call(ug.layer_grad, {"loss": draw.subject.loss, "layers": ["entry"]}, expected, range(draw.size))


def per_sample_grad(draw):
    keys, options = draw.per_sample()
    return Call(ug.per_sample_grad, options, lambda ref: _select(ref.rows(0, draw.size), keys), range(draw.size), True)


def per_sample_norm(draw):
    (keys, options), per_param = draw.per_sample(), draw.pick(False, True)

    def expected(ref):
        rows = ref.rows(0, draw.size)
        return {key: _norms(rows, [key]) for key in keys} if per_param else _norms(rows, keys)

    return Call(ug.per_sample_norm, options | {"per_param": per_param}, expected, range(draw.size), True)


def clipped_grad(draw, samples=None):
    (keys, options), samples = draw.per_sample(), samples or range(draw.size)
    max_norm = draw.max_norm(keys)

    def norms(ref):
        return _norms(ref.rows(samples.start, samples.stop), keys)

    def expected(ref):
        rows, weights = ref.rows(samples.start, samples.stop), max_norm / np.maximum(norms(ref), max_norm)
        return {key: np.tensordot(weights, rows[key], 1) for key in keys}

    return Call(ug.clipped_grad, options | {"max_norm": max_norm}, expected, samples, True, norms)


def clipped_sample(draw):
    """Alone in its batch, a sample's share shows, and the runner holds it to the bound."""
    sample = draw.pick(*range(draw.size))
    return clipped_grad(draw, range(sample, sample + 1))


def grad_gram(draw):
    (keys, options), size = draw.per_sample(), draw.size
    others = draw.pick((0, size), (size, size + OTHERS))
    if others[0]:
        options["other"] = draw.subject.data(draw.exact.point, *others, draw.convert)

    def expected(ref):
        return _matrix(ref.rows(0, size), keys) @ _matrix(ref.rows(*others), keys).T

    return Call(ug.grad_gram, options, expected, range(size), True)


def projected_grad(draw):
    (keys, options), subject = draw.per_sample(), draw.subject
    projection = {"dim": draw.pick(5, 64), "seed": draw.pick(0, 1)}

    def linear(weights, rows):
        return [weights[name] * rows[name][0] for name in weights]

    def expected(ref):
        """Only names and shapes fix the projection. So project a model whose gradients are the native rows."""
        rows = subject.named(_select(ref.rows(0, draw.size), keys))
        rows = {name: np.float32(own) for name, own in rows.items()}
        model = ug.Functional(linear, {name: subject.framework.array(own[0]) for name, own in rows.items()})
        return ug.projected_grad(model, (rows,), method="loop", **projection)

    return Call(ug.projected_grad, options | projection, expected, range(draw.size), True)


def jacobian(draw):
    (keys, options), batched = draw.wanted(), draw.pick(False, True)
    size = draw.size if batched else min(draw.size, JACOBIAN_SAMPLES)
    values = draw.exact.point.values
    columns = sum((values[key][: 1 if batched else size] if key == INPUT else values[key]).size for key in keys)
    forward = ("forward",) * 2 if columns * (size if batched else 1) <= MAX_COLUMNS else ()
    options |= {"batched": batched, "mode": draw.pick("auto", "reverse", *forward), "chunk_size": draw.chunk_size()}

    def expected(ref):
        if not batched:
            return _select(ref.jacobian(0, size), keys)
        blocks = stacked([ref.jacobian(i, i + 1) for i in range(size)])
        return _select({key: own[:, 0, :, 0] if key == INPUT else own[:, 0] for key, own in blocks.items()}, keys)

    return Call(ug.jacobian, options, expected, range(size), batched)


def jvp(draw):
    draw.size = size = min(draw.size, JACOBIAN_SAMPLES)
    keys, options = draw.wanted()
    tangent = draw.direction(keys)

    def expected(ref):
        return sum(np.tensordot(ref.jacobian(0, size)[key], own, own.ndim) for key, own in tangent.items())

    return Call(ug.jvp, options | {"tangent": draw.given(tangent)}, expected, range(size))


def hvp(draw):
    keys, options = draw.wanted(params=not draw.case.has(Trait.WRITES))
    vector = draw.direction(keys)
    options |= {"loss": draw.subject.loss, "vector": draw.given(vector)}
    return Call(ug.hvp, options, lambda ref: _select(ref.hvp(draw.size, vector), keys), range(draw.size))


FORMS = (
    input_grad, param_grad, per_sample_grad, per_sample_grad, per_sample_norm, clipped_grad, clipped_sample,
    grad_gram, projected_grad, jacobian, jacobian, jvp, hvp, layer_grad,
)  # fmt: skip


def unpacked(call, result):
    """A call's result as plain dicts of arrays, which a compiled function can return."""
    parts = {}
    if call.options["with_value"]:
        value, result = result
        parts["value"] = {"output": value.output}
    if call.op is ug.clipped_grad:
        parts["norms"] = {"sample_norms": result.sample_norms}
    if call.op is ug.layer_grad:
        return parts | {"result": dict(zip(("activation", "grad"), result["entry"], strict=True))}
    return parts | {"result": dict(result) if isinstance(result, ug.Grads) else {"result": result}}


def draw_forms(case, count, rng):
    defined = [form for form in FORMS if form is not hvp or not case.has(Trait.SURROGATE)]
    return [defined[i] for i in rng.choice(len(defined), count, replace=False)]
