"""The Keras adapter. `test_keras_elsewhere.py` runs this file again on Keras's torch and JAX backends."""

import functools
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers, ops

import unigrad as ug

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
METHODS = ["loop", "vmap", "factored"]


def value(array):
    return np.array(ops.convert_to_numpy(array))


def close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def sequential(*parts):
    return keras.Sequential([keras.Input((3,)), *parts])


class Blocks(keras.Model):
    def __init__(self):
        super().__init__()
        self.stem = layers.Dense(3)
        self.blocks = [layers.Dense(3, use_bias=False), layers.Dense(3, use_bias=False, name="named")]
        self.again = self.stem
        self.scale = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        return self.scale * self.again(self.blocks[1](self.blocks[0](self.stem(x))))


def test_names_are_given_names_or_attribute_paths():
    grads = ug.param_grad(Blocks(), X)
    assert list(grads) == ["scale", "stem.kernel", "stem.bias", "blocks.0.kernel", "named.kernel"]


def test_names_in_a_sequential_do_not_depend_on_earlier_models():
    for _ in range(2):
        model = sequential(layers.Dense(2, use_bias=False), layers.ReLU(), layers.Dense(1, name="dense"))
        assert list(ug.param_grad(model, X)) == ["0.kernel", "dense.kernel", "dense.bias"]


def test_a_frozen_layer_is_left_out_until_selected():
    model = sequential(layers.Dense(2, name="a", trainable=False), layers.Dense(1, name="b"))
    assert list(ug.param_grad(model, X)) == ["b.kernel", "b.bias"]
    expected = np.outer(X.sum(0), value(model.layers[1].kernel))
    close(ug.param_grad(model, X, params="a")["a.kernel"], expected)


def test_a_bare_variable():
    weight = keras.Variable(np.float32([1, 2, 3]))
    close(
        ug.param_grad(ug.Functional(lambda p, x: p["w"] ** 2 * x, {"w": weight}), X)["w"],
        [2, 4, 6] * X.sum(0),
    )


@pytest.mark.parametrize("by_name", [False, True])
def test_several_inputs(by_name):
    a, b = keras.Input((3,), name="a"), keras.Input((3,), name="b")
    model = keras.Model({"a": a, "b": b} if by_name else [a, b], a * b)
    close(
        ug.input_grad(model, {"a": X, "b": X + 1} if by_name else (X, X + 1), wrt="a" if by_name else 0),
        X + 1,
    )


@pytest.mark.parametrize("loss", [keras.losses.MeanAbsolutePercentageError(), keras.losses.get("mape")])
def test_a_keras_loss_gets_the_targets_first(loss):
    count = X.size if isinstance(loss, keras.Loss) else X.shape[1]
    close(ug.input_grad(layers.Identity(), X, X * 0 + 10, loss=loss), np.full(X.shape, -10 / count))


def test_the_loss_can_add_the_models_own_losses():
    model = sequential(layers.Dense(1, kernel_regularizer=keras.regularizers.L2(1), activity_regularizer="l2"))
    kernel = value(model.layers[0].kernel)
    grads = ug.param_grad(model, X, loss=lambda output: sum(model.losses))
    close(grads["0.kernel"], 2 * kernel + 0.02 * X.T @ X @ kernel / len(X))
    assert len(model.losses) == 1


def test_statistics_move_only_when_asked_even_while_building():
    norm = layers.BatchNormalization(momentum=0.5)
    ug.input_grad(ug.Functional(lambda layer, x: layer(x, training=True), norm), X)
    ug.input_grad(norm, X, training=True)
    close(value(norm.moving_mean), 0)
    ug.input_grad(norm, X, training=True, update_state=True)
    close(value(norm.moving_mean), X.mean(0) / 2)


def test_a_stateful_recurrence_keeps_its_state_only_when_asked():
    layer, x = layers.SimpleRNN(2, stateful=True), X[None]
    ug.input_grad(layer, x)
    close(value(layer.states[0]), 0)
    seen, _ = ug.input_grad(layer, x, update_state=True, with_value=True)
    close(value(layer.states[0]), seen.output)


def test_training_reaches_the_models_passed_and_no_others():
    first, second, hidden = (layers.BatchNormalization(momentum=0.5) for _ in range(3))
    hidden.build(X.shape)
    model = ug.Functional(lambda p, x: p[0](x) + hidden(x) + p[1](x), [first, second])
    ug.input_grad(model, X, training=True, update_state=True)
    close([value(norm.moving_mean) for norm in (first, second, hidden)], [X.mean(0) / 2] * 2 + [np.zeros(3)])
    assert "_get_call_context" not in vars(first)


@pytest.mark.parametrize("method", METHODS)
def test_batch_statistics_are_refused_per_sample(method):
    model = sequential(layers.BatchNormalization(name="norm"))
    with pytest.raises(ug.UnigradError, match="'norm' is using batch statistics"):
        ug.per_sample_grad(model, X, training=True, method=method)


@pytest.mark.parametrize("method", METHODS)
def test_per_sample_gradients(method):
    model = sequential(layers.Dense(1))
    close(ug.per_sample_grad(model, X, method=method)["0.kernel"][..., 0], X)


@pytest.mark.parametrize("prepared", [False, True])
def test_dropout_draws_for_each_sample_and_call(prepared):
    model = keras.Sequential([keras.Input((64,)), layers.Dropout(0.5), layers.Dense(1)])
    step = ug.prepare(ug.per_sample_grad, model, training=True)
    ones = np.ones((3, 64), "float32")
    calls = [step(ones) if prepared else ug.per_sample_grad(model, ones, training=True) for _ in range(2)]
    masks = np.concatenate([grads["1.kernel"][..., 0] for grads in calls])
    assert set(masks.ravel()) == {0, 2}
    assert len(np.unique(masks, axis=0)) == 6


def test_a_call_draws_the_mask_of_a_plain_call():
    ours, plain = layers.Dropout(0.5, seed=1), layers.Dropout(0.5, seed=1)
    for _ in range(2):
        close(ug.input_grad(ours, X, training=True), value(plain(np.ones_like(X), training=True)))


def test_a_hook_keeps_the_mask():
    model = keras.Sequential([layers.Embedding(3, 2, mask_zero=True, name="e"), layers.GlobalAveragePooling1D()])
    _, grad = ug.layer_grad(model, np.int32([[1, 2, 0]]), layers="e")["e"]
    close(grad[0, :, 0], [0.5, 0.5, 0])


def test_a_prepared_call_sees_new_weights_and_a_new_freeze():
    model = sequential(layers.Dense(1), layers.Dense(1))
    step = ug.prepare(ug.param_grad, model)
    step(X)
    model.layers[1].kernel.assign([[5.0]])
    close(step(X)["0.bias"], 5 * len(X))
    model.layers[1].trainable = False
    assert list(step(X)) == ["0.kernel", "0.bias"]


def test_threads_share_a_model_in_different_modes():
    model = sequential(layers.BatchNormalization(epsilon=1e-9))

    def gradient(index):
        return ug.input_grad(model, X, training=bool(index % 2))

    with ThreadPoolExecutor(4) as pool:
        for index, got in enumerate(pool.map(gradient, range(16))):
            close(got, 0 if index % 2 else 1)


def test_an_input_keeps_its_mask_in_every_call():
    embed = layers.Embedding(3, 2, mask_zero=True)
    dense, pool = layers.Dense(1, use_bias=False), layers.GlobalAveragePooling1D()
    dense.build((2, 4, 2))
    model = ug.Functional(lambda parts, x: parts[1](parts[0](x)), [dense, pool])
    weight = value(dense.kernel)[:, 0]
    calls = (ug.input_grad, ug.per_sample_grad)
    steps = [ug.prepare(call, model) for call in calls]
    plain = ops.ones((2, 4, 2))
    for _ in range(2):  # A step that is being replayed has to notice the mask too.
        close(value(steps[0](plain)), np.ones((2, 4, 1)) * weight / 4)
    for tokens in np.array([[[1, 2, 0, 0], [2, 0, 0, 0]], [[1, 2, 2, 0], [2, 1, 1, 1]], [[1, 0, 0, 0], [2, 1, 0, 0]]]):
        x, shares = embed(tokens), ((tokens > 0) / (tokens > 0).sum(1, keepdims=True))[..., None]
        for input_grad, per_sample_grad in (steps, [functools.partial(call, model) for call in calls]):
            close(value(input_grad(x)), shares * weight)
            close(value(per_sample_grad(x)["0.kernel"])[..., 0], (shares * value(x)).sum(1))


def test_a_variable_among_the_inputs():
    weight = keras.Variable([1.0, 2, 3])
    for bind in (functools.partial, ug.prepare):
        call = bind(ug.input_grad, lambda k, x: k * k * x)
        for scale in (1, 2):
            weight.assign([scale, 2 * scale, 3 * scale])
            close(value(call((weight, X))[0]), 2 * value(weight) * X.sum(0))


class Clipped(layers.Layer):
    """Reads its weight before and after it clips it."""

    def __init__(self):
        super().__init__()
        self.w = self.add_weight(shape=(3,), initializer=keras.initializers.Constant(2), name="w")
        self.last = self.add_weight(shape=(3,), initializer="zeros", trainable=False)

    def call(self, x):
        before = self.w * x
        self.w.assign(ops.clip(self.w, -0.5, 0.5))
        self.last.assign(ops.square(self.w))
        return before + x * ops.square(self.w) + self.last


@pytest.mark.parametrize("bind", [functools.partial, ug.prepare])
def test_an_assignment_has_no_gradient_and_is_put_back(bind):
    layer = Clipped()
    close(bind(ug.param_grad, layer)(X)["w"], 2 * X.sum(0))
    close(bind(ug.hvp, layer, params="w", vector=np.ones(3, "float32"))(X)["w"], 2 * X.sum(0))
    for method in METHODS:
        close(bind(ug.per_sample_grad, layer, method=method)(X)["w"], 2 * X)
    close(value(layer.w), 2)


def test_spectral_normalization_differentiates_the_kernel_that_it_leaves():
    model = sequential(layers.SpectralNormalization(layers.Dense(2)))
    before = model.get_weights()
    close(ug.param_grad(model, X, training=True)["0.kernel"], np.outer(X.sum(0), [1, 1]))
    for now, then in zip(model.get_weights(), before, strict=True):
        close(now, then)


class Recomputed(layers.Layer):
    def __init__(self):
        super().__init__()
        self.drop = layers.Dropout(0.5)
        self.function = keras.remat(self.drop)

    def call(self, x):
        return self.function(x)


@pytest.mark.parametrize("bind", [functools.partial, ug.prepare])
@pytest.mark.parametrize("way", ["scope", "function"])
def test_recomputed_dropout_keeps_its_mask(way, bind):
    with keras.RematScope(mode="full" if way == "scope" else None):
        model = layers.Dropout(0.5) if way == "scope" else Recomputed()
    call, ones = bind(ug.input_grad, model, training=True, with_value=True), np.ones((1, 64), "float32")
    (first, gradient), (second, _) = call(ones), call(ones)
    close(gradient, first.output)
    assert set(gradient.ravel()) == {0, 2} and (first.output != second.output).any()


def test_a_call_does_not_rewind_a_seed_that_another_thread_moved():
    layer = layers.Dropout(0.5, seed=1)

    def loss(output):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: [layer(X, training=True) for _ in range(5)]).result()
        return output

    ug.input_grad(layer, X, loss=loss, training=True)
    assert value(layer.seed_generator.state)[1] >= 5


def test_a_users_own_patches_survive():
    layer, calls = layers.Dense(2, name="dense"), []
    model, native = sequential(layer), layer.call

    def patched(x, training=None):
        calls.append("call")
        return native(x)

    def patching(output):
        layer.call = patched
        return output

    ug.layer_grad(ug.Functional(lambda model, x: patching(model(x)), model), X, layers="dense", training=True)
    assert layer.call is patched
    ug.layer_grad(model, X, layers="dense", training=True)
    assert layer.call is patched and calls


class Centring(layers.Layer):
    """Sets its shift from the first batch, and notes that in an attribute or in a variable."""

    def __init__(self, note):
        super().__init__()
        self.note, self.ready = note, False

    def build(self, shape):
        self.shift = self.add_weight(shape=shape[1:], initializer="zeros", name="shift")
        self.done = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        if self.note == "variable":
            self.shift.assign(ops.where(self.done > 0, self.shift.value, ops.mean(x, 0)))
            self.done.assign(1)
        elif self.note == "branch":
            ops.cond(self.done > 0, lambda: 0, lambda: self.initialise(x))
        elif not self.ready:
            self.shift.assign(ops.mean(x, 0))
            self.ready = True
        return ops.square(self.shift - x)

    def initialise(self, x):
        self.shift.assign(ops.mean(x, 0))
        self.done.assign(1)
        return 0


WAYS = [(note, method) for note in ("attribute", "variable") for method in ("loop", "factored", "prepared")]
WAYS += [("branch", "prepared")] * (keras.backend.backend() == "tensorflow")  # On JAX a branch cannot assign.


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(("note", "method"), WAYS)
def test_a_layer_that_initialises_itself_is_lazy(method, note, built):
    layer = Centring(note)
    if built:
        layer.build(X.shape)
    call = functools.partial(ug.per_sample_grad, layer, method=method)
    call = ug.prepare(ug.per_sample_grad, layer) if method == "prepared" else call
    for x in (X, X + 1):
        close(call(x)["shift"], 2 * (X.mean(0) - x))
        close(value(layer.shift), X.mean(0))
