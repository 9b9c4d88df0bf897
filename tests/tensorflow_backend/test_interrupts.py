"""Ctrl-C at any line, and a fork during a call, for each kind of model."""

import functools
import threading
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras.src.backend.common import global_state
from tensorflow.python.eager import context, record

import unigrad as ug
from tests.interrupts import check_unchanged, forked_during
from unigrad_tensorflow import patches

X = np.float32([[1, 2], [3, 5]])


class Counting(tf.Module):
    def __init__(self):
        self.weight, self.calls = tf.Variable([2.0, 3.0]), tf.Variable(0, trainable=False)

    def __call__(self, x, training=False):
        if training:
            self.calls.assign_add(1)
        return x * self.weight


class Outer(tf.Module):
    def __init__(self):
        self.part = Counting()

    def __call__(self, x):
        return self.part(x)


def normalised(library):
    part = library.layers.Dense(2, name="part", dtype="mixed_bfloat16")
    return library.Sequential([library.Input((2,)), part, library.layers.BatchNormalization()])


MODELS = {"keras": lambda: normalised(keras), "keras2": lambda: normalised(tf_keras), "module": Outer}
CALLS = {
    "layer_grad": lambda model: ug.layer_grad(model, X, layers="part", training=True),
    "vectorised": lambda model: ug.per_sample_grad(model, X, method="factored", training=False),
    "prepared": lambda model: ug.prepare(ug.param_grad, model, training=True)(X),
    "explain": lambda model: ug.explain(model, X, training=True),
}


def state(model):
    parts = getattr(model, "layers", None) or [model.part]
    eager, graph = context.context(), tf.compat.v1.get_default_graph()
    scopes = ("stateless_scope", "autocast_scope", "current_call_ctx", "name_scope_stack")
    return (
        [variable.numpy().tolist() for variable in model.variables],
        [(type(part), sorted(vars(part))) for part in (model, *parts)],
        (tf.executing_eagerly(), tf.config.functions_run_eagerly(), record.could_possibly_record()),
        (eager.device_name, eager.scope_name, list(eager.op_callbacks), list(graph._variable_creator_stack)),
        [global_state.get_global_attribute(name) or None for name in scopes],
        (list(patches._patches), list(tf.get_logger().filters), list(warnings.filters)),
    )


def some_visits(lines):
    """The first two visits to each line, and the last."""
    visits = {}
    for index, line in enumerate(lines):
        visits.setdefault(line, []).append(index)
    return [index for own in visits.values() for index in sorted({*own[:2], own[-1]})]


def check_interrupts(kind, name, stride):
    model = MODELS[kind]()
    expected = ug.param_grad(model, X).flatten()
    call = functools.partial(CALLS[name], model)
    check_unchanged(call, lambda: state(model), lambda lines: some_visits(lines)[::stride], "unigrad_tensorflow")
    results = []
    other = threading.Thread(target=lambda: results.append(ug.param_grad(model, X).flatten()), daemon=True)
    other.start()
    other.join(60)
    np.testing.assert_array_equal(results, [expected])


@pytest.mark.parametrize("kind", MODELS)
def test_some_interrupts(kind):
    check_interrupts(kind, "layer_grad", 7)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("kind", MODELS)
def test_every_interrupt(kind, name):
    check_interrupts(kind, name, 1)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["keras", "module"])
def test_a_process_that_is_forked_during_a_pass_has_the_model_as_it_was(kind):
    model = MODELS[kind]()
    ug.input_grad(model, X, training=True)
    before = state(model)

    def call(pause):
        ug.input_grad(ug.Functional(lambda model, x: pause(model(x)), model), X, training=True)

    def child():
        assert state(model) == before
        ug.input_grad(model, X, training=True)

    assert forked_during(call, child) == 0
