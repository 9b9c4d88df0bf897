"""A seeded search for inputs that break the clipping bound, or cost norms and Gram matrices their digits.

Each net is linear in its weights and takes its cotangent as an input, so each gradient is a known sum of products.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import unigrad as ug

from ..case import Case, floats, ids
from ..check import scenario
from ..kit import Kit
from ..nets import Conv, Dense, Embedding, Net
from ..trial import Subject, Trial, require
from .composition import compilers
from .layers import SCALED

SIZE, LENGTH, WIDTH, TOKENS = 3, 4, 12, 20
_HALVES = ("lookup.factored.float16", "dense.factored.bfloat16", "dense.loop.bfloat16")
_STEPS = floats(SIZE, LENGTH, WIDTH)


def _convolved(m: Any, a: Any, g: Any) -> Any:
    return m.mul(m.from_image(m.fc(m.to_image(a, 3)), 3), g)


def _tied(m: Any, a: Any, g: Any, tokens: Any) -> Any:
    rows = m.sum(m.mul(m.fc(tokens), a))
    return m.add(rows, m.sum(m.mul(m.einsum(a, m.transpose(m.table("fc"), (1, 0))), g)))


_CASES = {
    "dense": Case("sum", Net(lambda m, a, g: m.mul(m.fc(a), g), fc=Dense(WIDTH, WIDTH, False)), (_STEPS, _STEPS), None),
    "conv": Case("conv_sum", Net(_convolved, fc=Conv(WIDTH, WIDTH, (1,))), (_STEPS, _STEPS), None),
    "lookup": Case(
        "lookup_sum",
        Net(lambda m, a, g, tokens: m.mul(m.fc(tokens), g), fc=Embedding(TOKENS, WIDTH)),
        (_STEPS, _STEPS, ids(SIZE, LENGTH, below=TOKENS)),
        None,
    ),
    "tied": Case(
        "tied_sum",
        Net(_tied, fc=Embedding(TOKENS, WIDTH)),
        (_STEPS, floats(SIZE, LENGTH, TOKENS), ids(SIZE, LENGTH, below=TOKENS)),
        None,
    ),
}


def _gradients(name: str, a: np.ndarray, g: np.ndarray, *tokens: np.ndarray) -> np.ndarray:
    if name == "lookup":
        return np.einsum("btv,btw->bvw", np.eye(TOKENS)[tokens[0]], g).reshape(len(a), -1)
    if name == "tied":
        return np.einsum("btv,btw->bvw", g + np.eye(TOKENS)[tokens[0]], a).reshape(len(a), -1)
    kernel = np.einsum("bti,bto->bio", a, g).reshape(len(a), -1)
    return np.concatenate([kernel, g.sum(1)], 1) if name == "conv" else kernel


def _draw(rng: np.random.Generator, name: str, dtype: str) -> list[np.ndarray]:
    """Each sample has terms that nearly cancel, or one huge feature, or neither, and a scale of its own."""
    digits, exponent = {"float32": (7, 14), "float64": (16, 70), "float16": (3, 0.5), "bfloat16": (2, 14)}[dtype]
    a, g = rng.normal(size=(SIZE, LENGTH, WIDTH)), rng.normal(size=(SIZE, LENGTH, TOKENS if name == "tied" else WIDTH))
    tokens = rng.integers(3, size=(SIZE, LENGTH))
    for i, kind in enumerate(rng.integers(5, size=SIZE)):
        gap = 10 ** -rng.uniform(0, digits)
        if kind == 0:  # A siamese pair.
            a[i, 1::2], g[i, 1::2], tokens[i] = a[i, ::2] + gap * a[i, 1::2], gap * g[i, 1::2] - g[i, ::2], 0
        elif kind == 1:
            a[i], g[i] = a[i] * gap, g[i] - g[i].mean(0)
            a[i, :, 0] = 1
        elif kind == 2:  # A head that undoes the embedding's gradient.
            g[i] = gap * g[i] - (np.eye(TOKENS)[tokens[i]] if name == "tied" else 0)
        if rng.random() < 0.5:
            a[i] *= 10 ** rng.uniform(-exponent, exponent)
            g[i] *= 1 if name == "tied" else 10 ** rng.uniform(-exponent, exponent) * (rng.random() < 0.9)
    return [a, g, tokens][: len(_CASES[name].inputs)]


def _batches(t: Trial, name: str, dtype: str, count: int) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """Native inputs, their exact gradients, and the error that forming each gradient may have."""
    rng, epsilon = np.random.default_rng(0), {"float64": 2e-16, "float32": 1e-7, "float16": 1e-3, "bfloat16": 8e-3}
    for _ in range(count):
        inputs = t.arrays(tuple(_draw(rng, name, dtype)), dtype)
        a, g, *tokens = map(t.kit.numpy, inputs)
        a, g = a.astype(np.longdouble), g.astype(np.longdouble)
        unsigned = _norms(_gradients(name, np.abs(a), np.abs(g), *tokens))
        yield inputs, _gradients(name, a, g, *tokens), 16 * epsilon[dtype] * unsigned


def _norms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(rows.astype(np.longdouble)).sum(-1))


def _variants(kit: type[Kit]) -> list[str]:
    plain = [f"{name}.{method}.float32" for name in _CASES for method in ("factored", "vmap", "loop")]
    halves = [variant for variant in _HALVES if variant.rpartition(".")[2] in kit.dtypes]
    compiled = [f"{name}.factored.float32.{compiler}" for name in _CASES for compiler in compilers(kit)]
    return [*plain, "dense.factored.float64", *halves, *compiled]


def _bind(s: Subject, op: Any, method: str, compiler: list[str], **options: Any) -> Callable[[Any], Any]:
    call = s.trial.bind(op, s.model, method=method, **options)

    def arrays(inputs: Any) -> Any:
        result = call(inputs)
        return (result.flatten(), result.sample_norms) if op is ug.clipped_grad else result

    return s.trial.kit.transforms[compiler[0]](arrays) if compiler else arrays


@scenario("bound", each=_variants, prepared=True, quick=("dense.factored.float32",))
def ill_conditioned(t: Trial, variant: str) -> None:
    name, method, dtype, *compiler = variant.split(".")
    with t.kit.precision(dtype):
        s, numpy = t.build(replace(_CASES[name], dtype=dtype)), t.kit.numpy
        in_order = t.build(_CASES[name]).flat  # Half-precision weights are too coarse to show their own places.
        wide = np.finfo(dtype if dtype == "float64" else "float32")
        bounds = (1.0, float(wide.tiny) ** 0.8)
        norm, gram = (_bind(s, op, method, compiler) for op in (ug.per_sample_norm, ug.grad_gram))
        clips = [_bind(s, ug.clipped_grad, method, compiler, max_norm=bound) for bound in bounds]
        for draw, (inputs, rows, errors) in enumerate(_batches(t, name, dtype, 12)):
            norms = _norms(rows)
            require(np.all(abs(numpy(norm(inputs)) - norms) <= errors), f"a norm of batch {draw} is inaccurate")
            exact, got = rows @ rows.T, numpy(gram(inputs))
            allowed = np.outer(errors, norms) + np.outer(norms, errors) + np.outer(errors, errors) + wide.tiny * 1e3
            overflows = (abs(exact) + allowed > wide.max) & ~np.isfinite(got)
            require(np.all(overflows | (abs(got - exact) <= allowed)), f"the Gram matrix {draw} is inaccurate")
            bound, clip = bounds[draw % 2], clips[draw % 2]
            weights = bound / np.maximum(norms, bound)
            error = _norms(numpy(clip(inputs)[0]) - in_order(weights @ rows))
            require(error <= 2 * weights @ errors, f"the clipped sum of batch {draw} is inaccurate")
            for i in range(SIZE):
                share = _norms(numpy(clip(tuple(x[i : i + 1] for x in inputs))[0])) / bound
                require(share <= 1.001, f"sample {i} of batch {draw} adds {share:.4g} times the bound")


@scenario("bound", each=("factored", "vmap", "loop"), prepared=True, quick=("factored",))
def overflow_is_never_quiet(t: Trial, method: str) -> None:
    """Every element is finite, and their norm is not."""
    model, x = t.build(SCALED).model, t.array([[3e38, 3e38], [3, 4]])
    t.match(t.kit.numpy(t.bind(ug.per_sample_norm, model, method=method)(x)), np.array([np.inf, 5]), numpy=True)
    t.refuses(ValueError, "0 inf", ug.clipped_grad, model, x, max_norm=1.0, method=method)


@scenario("bound", each=("1e-30", "1e30"))
def norm_of_grads(t: Trial, scale: str) -> None:
    grads = ug.param_grad(t.build(SCALED).model, t.array(np.array([[3.0, 4]]) * float(scale)))
    t.match(grads.norm(), np.array(5 * float(scale)))


@scenario("bound", each=("factored", "loop"), quick=())
def wide_rows(t: Trial, method: str) -> None:
    """A kernel that adds term by term stalls on millions of equal ones."""
    size = 1 << 23
    model = ug.Functional(lambda w, x: t.ops.mul(w, x), t.array(np.ones((1, size))))
    grads = ug.clipped_grad(model, t.array(np.full((1, size), 0.1)), max_norm=1.0, method=method)
    t.match(grads.sample_norms, np.array([0.1 * size**0.5]))
    t.match(grads["params"], np.full((1, size), size**-0.5))
