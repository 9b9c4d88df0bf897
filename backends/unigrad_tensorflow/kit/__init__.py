"""The conformance suite's models and tools in TensorFlow and Keras."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from unigrad.conformance import nets
from unigrad.conformance.kit import Function, Kit
from unigrad.conformance.nets import EPSILON, LayerWeights, Net, Scope, Weights
from unigrad_tensorflow.kit.pitfalls import EXTRAS


@tf.custom_gradient
def _cube(x: Any) -> Any:
    return x**3, lambda cotangent: 3 * x**2 * cotangent


_SAME_NAME = "exp sqrt sin tanh abs sigmoid sign round floor maximum add matmul reshape transpose stop_gradient"
OPS = SimpleNamespace(
    **{name: getattr(tf, name) for name in _SAME_NAME.split()},
    **{name: getattr(tf.nn, name) for name in ("relu", "softplus", "softmax", "log_softmax")},
    log=tf.math.log,
    relu_in_place=tf.nn.relu,
    clip=tf.clip_by_value,
    mul=tf.multiply,
    div=tf.divide,
    where_positive=lambda test, a, b: tf.where(test > 0, a, b),
    sum=lambda x, axis=-1: tf.reduce_sum(x, axis),
    mean=lambda x, axis=-1: tf.reduce_mean(x, axis),
    max=partial(tf.reduce_max, axis=-1),
    prod=partial(tf.reduce_prod, axis=-1),
    norm=partial(tf.norm, axis=-1),
    einsum=lambda x, w: tf.einsum("...i,ijk->...jk" if len(w.shape) == 3 else "...i,ij->...j", x, w),
    concat=lambda *parts: tf.concat(parts, -1),
    split=lambda x: tf.split(x, 2, -1),
    positions=lambda count, like: tf.range(count),
    to_image=lambda x, rank=4: x,
    from_image=lambda x, rank=4: x,
    max_pool=lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID"),
    average_pool=lambda x: tf.nn.avg_pool2d(x, 2, 2, "VALID"),
    number=lambda x: float(tf.reduce_sum(x).numpy()),
    checkpoint=lambda function, x: tf.recompute_grad(function)(x),
    custom_cube=_cube,
    sine_loop=lambda x: tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, tf.sin(h)), (tf.constant(0), x))[1],
    without_grad=lambda function, x: tf.stop_gradient(function(x)),
    argmax=lambda x: tf.cast(tf.argmax(x, -1), x.dtype),
)


def _update_gate_first(array: np.ndarray) -> np.ndarray:
    reset, update, new = np.split(array, 3, -1)
    return np.concatenate([update, reset, new], -1)


def _layer(spec: nets.Layer, w: LayerWeights, dtype: str) -> tuple[Any, list[np.ndarray]]:
    """The layer, and its weights in the order of `set_weights`."""
    layers, values = keras.layers, list(w.values())
    match spec:
        case nets.Dense():
            layer = layers.Dense(spec.outputs, use_bias=spec.bias, dtype=dtype)
            layer.build((None, spec.inputs))  # the example may never reach it
            return layer, values
        case nets.Conv():
            padding = "same" if _pads_itself(spec) else "valid"
            options = {"dilation_rate": spec.dilation, "groups": spec.groups, "dtype": dtype}
            kind = getattr(layers, f"Conv{len(spec.window)}D")
            return kind(spec.outputs, spec.window, spec.stride, padding, **options), values
        case nets.LayerNorm():
            return layers.LayerNormalization(epsilon=EPSILON, center=spec.bias, dtype=dtype), values
        case nets.RMSNorm():
            return layers.RMSNormalization(epsilon=EPSILON, dtype=dtype), values
        case nets.GroupNorm():
            return layers.GroupNormalization(spec.groups, epsilon=EPSILON, dtype=dtype), values
        case nets.BatchNorm():
            return layers.BatchNormalization(epsilon=EPSILON, dtype=dtype), values
        case nets.Embedding():
            return layers.Embedding(spec.tokens, spec.size, dtype=dtype), values
        case nets.Attention():
            layer = layers.MultiHeadAttention(spec.heads, spec.size // spec.heads, dtype=dtype)
            return layer, [w[key] for part in "qkvo" for key in (part, f"{part}_bias")]
        case nets.Recurrent(cell="lstm"):
            return layers.LSTM(spec.size, return_sequences=True, dtype=dtype), values[:3]
        case nets.Recurrent():
            values = [_update_gate_first(value) for value in (*values[:2], np.stack(values[2:]))]
            return layers.GRU(spec.size, return_sequences=True, dtype=dtype), values
        case nets.Dropout():
            return layers.Dropout(spec.rate, dtype=dtype), []
    raise TypeError(f"the TensorFlow kit has no layer for {spec}")


def _pads_itself(spec: nets.Conv) -> bool:
    same = all((size - 1) * spec.dilation == 2 * spec.padding for size in spec.window)
    return same and spec.stride == 1 and spec.fill == "zeros"


def _pad(spec: nets.Conv, x: Any) -> Any:
    width, rank = spec.padding, len(spec.window)
    if spec.fill != "circular":
        mode = "REFLECT" if spec.fill == "reflect" else "CONSTANT"
        return tf.pad(x, [(0, 0), *[(width, width)] * rank, (0, 0)], mode)
    x = tf.concat([x[:, -width:], x, x[:, :width]], 1)
    return tf.concat([x[:, :, -width:], x, x[:, :, :width]], 2)


class Model(keras.Model):
    def __init__(self, net: Net, weights: Weights, example: tuple[Any, ...], dtype: str) -> None:
        super().__init__(dtype=dtype)
        self.net = net
        values = {}
        for name, spec in net.layers.items():
            if isinstance(spec, nets.Weight):
                layer = self.add_weight(shape=spec.shape, name=name)
                layer.assign(weights[name]["value"])
            elif isinstance(spec, nets.Same):
                layer = getattr(self, spec.layer)
            else:
                layer, values[name] = _layer(spec, weights[name], dtype)
            setattr(self, name, layer)
        self.built = True
        self(*example)
        for name, arrays in values.items():
            for variable, array in zip(getattr(self, name).weights, arrays, strict=True):
                variable.assign(array.reshape(variable.shape))

    def layer(self, name: str) -> Any:
        spec, layer = self.net.spec(name), getattr(self, name)
        match spec:
            case nets.Attention():
                return lambda x: layer(x, x, use_causal_mask=spec.causal)
            case nets.Conv() if spec.padding and not _pads_itself(spec):
                return lambda x: layer(_pad(spec, x))
            case nets.Embedding() if spec.padding_id is not None:
                return lambda x: layer(x) * tf.cast(x != spec.padding_id, layer.dtype)[..., None]
        return layer

    def call(self, *inputs: Any) -> Any:
        # A Keras model with several inputs gets them as one list.
        inputs = tuple(inputs[0]) if isinstance(inputs[0], list | tuple) else inputs
        scope = Scope(self.net, OPS, self.layer, lambda name: getattr(self, name).embeddings)
        return self.net.forward(scope, *inputs)


class Module(tf.Module):
    """Dense layers as plain variables, behind `tf.function` if asked."""

    def __init__(self, net: Net, weights: Weights, dtype: str, traced: bool) -> None:
        super().__init__()
        for name in net.layers:
            layer = tf.Module()
            layer.kernel, layer.bias = (tf.Variable(value, dtype=dtype) for value in weights[name].values())
            setattr(self, name, layer)

        def dense(name: str) -> Function:
            return lambda x: x @ getattr(self, name).kernel + getattr(self, name).bias

        def forward(x: Any) -> Any:
            return net.forward(Scope(net, OPS, dense, dense), x)

        self.forward = tf.function(forward) if traced else forward

    def __call__(self, x: Any) -> Any:
        return self.forward(x)


def _keras_graph(kind: str, weights: Weights, dtype: str) -> Any:
    """The suite's two-layer model, written in Keras's other two ways."""
    first, second = (keras.layers.Dense(len(w["bias"]), name=name, dtype=dtype) for name, w in weights.items())
    x, tanh = keras.Input(weights["fc1"]["kernel"].shape[:1], dtype=dtype), keras.layers.Activation("tanh")
    if kind == "sequential":
        model = keras.Sequential([x, first, tanh, second])
    else:
        model = keras.Model(x, second(tanh(first(x))))
    model.set_weights([value for w in weights.values() for value in w.values()])
    return model


def _tape(function: Function) -> Function:
    def gradient(x: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)

    return gradient


def _in_while_loop(function: Function) -> Function:
    def loop(x: Any) -> Any:
        return tf.while_loop(lambda i, total: i < 2, lambda i, total: (i + 1, total + function(x) / 2), (0, 0 * x))[1]

    return tf.function(loop)


def _short_name(device: str) -> str:
    return ":".join(device.lower().split(":")[-2:])


class TensorFlowKit(Kit):
    name = "tensorflow"
    flavours = ("keras",)
    wrappers = ("sequential", "functional", "module", "function")
    dtypes = ("float16", "bfloat16", "complex64")
    transforms: ClassVar = {"function": tf.function, "while_loop": _in_while_loop}
    differentiators: ClassVar = {"tape": _tape, "tape_in_function": lambda function: tf.function(_tape(function))}
    extras = EXTRAS
    lazy_dense = keras.layers.Dense
    quick_stride = 2
    ops = OPS

    @staticmethod
    def devices() -> list[str]:
        found = [_short_name(device.name) for device in tf.config.list_logical_devices()]
        return sorted(found, key=lambda name: not name.startswith("gpu"))

    @staticmethod
    def add_second_cpu() -> None:
        with suppress(RuntimeError):
            cpu = tf.config.list_physical_devices("CPU")[0]
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

    def array(self, values: np.ndarray, dtype: str | None = None) -> Any:
        with tf.device(self.device):
            return tf.identity(tf.constant(values.astype(tf.as_dtype(dtype or "int32").as_numpy_dtype)))

    def numpy(self, array: Any) -> np.ndarray:
        values = np.array(array)
        return values.astype(np.float32) if values.dtype.name == "bfloat16" else values

    def describe(self, array: Any) -> tuple[str, str] | None:
        return (array.dtype.name, _short_name(array.device)) if isinstance(array, tf.Tensor) else None

    def build(self, net: Net, weights: Weights, example: tuple[Any, ...], dtype: str) -> Any:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(f"Keras is running on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
        with tf.device(self.device):
            if self.flavour in ("module", "function"):
                return Module(net, weights, dtype, traced=self.flavour == "function")
            if self.flavour in ("sequential", "functional"):
                return _keras_graph(self.flavour, weights, dtype)
            return Model(net, weights, example, dtype)

    def state(self, model: Any) -> dict[str, Any]:
        state: dict[str, Any] = {"settings": (tf.config.functions_run_eagerly(), keras.config.floatx())}
        if isinstance(model, keras.Layer):
            for index, layer in enumerate(getattr(model, "layers", ())):
                state[f"layer {index}"] = layer.trainable, "call" in vars(layer) and id(layer.call)
        # `weights` leaves out the seeds, which may advance.
        for index, variable in enumerate(getattr(model, "weights", getattr(model, "variables", ()))):
            state[f"variable {index} ({variable.name})"] = self.numpy(variable)
            state[f"identity of variable {index}"] = id(variable), variable.trainable
        return state

    def weight(self, model: Any, name: str) -> Any:
        return getattr(model, name)

    def freeze(self, model: Any, layer: str) -> None:
        getattr(model, layer).trainable = False

    def descend(self, model: Any, tree: Any) -> Any:
        keras.optimizers.SGD(learning_rate=1.0).apply_gradients(tree)
        return model

    def native_grad(self, function: Function, x: Any) -> Any:
        with tf.device(self.device):
            return _tape(function)(x)


KIT = TensorFlowKit
