"""Seeded properties over shapes, nests and chunk sizes, against closed forms."""

import numpy as np
import optree
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import unigrad as ug
from unigrad.conformance import load_kit
from unigrad.conformance.case import direction
from unigrad.conformance.trial import Trial

# The fixture is a backend's name, so sharing it between examples is harmless.
quick = settings(
    max_examples=8,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
shapes = array_shapes(min_dims=1, max_dims=3, max_side=3)
chunks = st.none() | st.integers(1, 7)
nests = st.recursive(
    st.sampled_from([(2,), (1, 3)]).map(lambda shape: direction(*shape)),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from("zab"), inner, min_size=1)
    ),
    max_leaves=5,
)


def trial(backend):
    kit = load_kit(backend)
    return Trial(kit(kit.flavours[0]))


def weighted_sines(t, nest):
    """Each leaf has its own factor, so that two leaves cannot be swapped unnoticed."""
    leaves = optree.tree_leaves(nest)
    return sum(t.ops.sum(t.ops.reshape(k * t.ops.sin(x), (-1,))) for k, x in enumerate(leaves, 1))


def weighted_cosines(nest):
    leaves, structure = optree.tree_flatten(nest)
    return structure.unflatten([k * np.cos(x) for k, x in enumerate(leaves, 1)])


@quick
@given(nest=nests)
def test_input_grad_is_nested_as_its_input(backend, nest):
    t = trial(backend)
    t.expect((weighted_cosines(nest),), ug.input_grad, lambda x: weighted_sines(t, x), (t.arrays(nest),))


@quick
@given(nest=nests)
def test_parameters_in_any_nest_are_named_by_their_paths(backend, nest):
    t, params = trial(backend), {"net": nest}
    paths, slopes, _ = optree.tree_flatten_with_path(weighted_cosines(params))
    expected = {".".join(map(str, path)): slope for path, slope in zip(paths, slopes, strict=True)}
    model = ug.Functional(lambda p, x: x * weighted_sines(t, p), t.arrays(params))
    t.expect(expected, ug.param_grad, model, t.array([1]))


@quick
@given(shape=shapes, chunk_size=chunks, batched=st.booleans())
def test_jacobian_has_the_shapes_of_output_and_input(backend, shape, chunk_size, batched):
    t, x = trial(backend), direction(2, *shape)
    if batched:
        expected = np.stack([np.diag(np.cos(row).ravel()).reshape(shape * 2) for row in x])
    else:
        expected = np.diag(np.cos(x).ravel()).reshape(x.shape * 2)
    t.match(ug.jacobian(t.ops.sin, t.array(x), batched=batched, chunk_size=chunk_size), expected)


@quick
@given(shape=shapes, chunk_size=chunks, method=st.sampled_from(["auto", "factored", "vmap", "loop"]))
def test_per_sample_results_do_not_depend_on_method_or_chunks(backend, shape, chunk_size, method):
    t, x, w = trial(backend), direction(*shape, 3), direction(3, 2)
    rows = np.einsum("bti,bto->bio", x.reshape(len(x), -1, 3), np.cos(x @ w).reshape(len(x), -1, 2))
    model = ug.Functional(lambda p, x: t.ops.sin(t.ops.einsum(x, p["w"])), {"w": t.array(w)})
    options = {"chunk_size": chunk_size, "method": method}
    t.match(ug.per_sample_grad(model, t.array(x), **options), {"w": rows})
    t.match(ug.grad_gram(model, t.array(x), **options), np.einsum("aio,bio->ab", rows, rows))
