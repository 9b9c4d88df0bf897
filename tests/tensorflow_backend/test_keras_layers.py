"""Every standard Keras layer, in both modes, against float64 finite differences."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import unigrad as ug

VECTOR, SEQUENCE, IMAGE, VOLUME = (4,), (4, 4), (4, 4, 3), (4, 4, 4, 2)
BY_RANK = {"1D": SEQUENCE, "2D": IMAGE, "3D": VOLUME}

# Name -> the layer's arguments, and the shape of one sample of each input.
LAYERS = {
    **{name: ((), [VECTOR]) for name in ("ELU", "LeakyReLU", "PReLU", "ReLU", "Softmax", "Identity")},
    **{name: ((), [SEQUENCE]) for name in ("Flatten", "Masking", "UnitNormalization")},
    **{f"{kind}Normalization": ((), [SEQUENCE]) for kind in ("Batch", "Layer", "RMS")},
    **{name: ((0.3,), [VECTOR]) for name in ("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise")},
    **{name: ((), [VECTOR] * 2) for name in ("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply")},
    **{name: ((3,), [SEQUENCE]) for name in ("Dense", "GRU", "LSTM", "SimpleRNN")},
    **{name: ((), [SEQUENCE] * 2) for name in ("Attention", "AdditiveAttention", "Subtract")},
    **{
        pattern.format(rank): (arguments, [shape])
        for rank, shape in BY_RANK.items()
        for pattern, arguments in {
            "Conv{}": (2, 2),
            "Conv{}Transpose": (2, 2, 2),
            "MaxPooling{}": (2,),
            "AveragePooling{}": (3, 2, "same"),
            "AdaptiveMaxPooling{}": (3,),
            "AdaptiveAveragePooling{}": (3,),
            "GlobalMaxPooling{}": (),
            "GlobalAveragePooling{}": (),
            "Cropping{}": (1,),
            "UpSampling{}": (),
            "ZeroPadding{}": (),
            "SpatialDropout{}": (0.3,),
        }.items()
    },
    **{f"ConvLSTM{rank}": ((2, 2), [(2, *shape)]) for rank, shape in BY_RANK.items()},
    **{f"DepthwiseConv{rank}": ((2,), [BY_RANK[rank]]) for rank in ("1D", "2D")},
    **{f"SeparableConv{rank}": ((2, 2), [BY_RANK[rank]]) for rank in ("1D", "2D")},
    **{
        f"Random{kind}": ((0.3,), [IMAGE])
        for kind in (
            *("Brightness", "ColorDegeneration", "Contrast", "Erasing", "GaussianBlur", "Grayscale", "Invert"),
            *("Perspective", "Rotation", "Sharpness", "Shear", "Zoom", "ElasticTransform", "Hue", "Saturation"),
        )
    },
    **{name: ((), [IMAGE]) for name in ("AutoContrast", "CutMix", "MixUp", "RandomFlip", "RandomColorJitter")},
    "RandomCrop": ((3, 2), [IMAGE]),
    "RandomTranslation": ((0.3, 0.3), [IMAGE]),
    "MelSpectrogram": ((8, 4, 8, "hann", 16000, 2), [(16,)]),
    "STFTSpectrogram": (("log", 4, 2, 4), [(8, 1)]),
    "Activation": (("gelu",), [VECTOR]),
    "ActivityRegularization": ((0.1,), [VECTOR]),
    "Bidirectional": (lambda: [layers.LSTM(2)], [SEQUENCE]),
    "CenterCrop": ((2, 2), [IMAGE]),
    "Dot": ((1,), [VECTOR] * 2),
    "EinsumDense": (("abc,cde->abde", (4, 2, 3), "tanh", "de"), [SEQUENCE]),
    "Embedding": ((5, 3), [None]),
    "GroupNormalization": ((2,), [SEQUENCE]),
    "GroupQueryAttention": ((2, 2, 1, 0.3), [SEQUENCE] * 2),
    "Lambda": ((keras.ops.sin,), [VECTOR]),
    "MultiHeadAttention": ((2, 3, 3, 0.3), [SEQUENCE] * 2),
    "Normalization": ((-1, 1.0, 4.0), [VECTOR]),
    "Permute": (((2, 1),), [SEQUENCE]),
    "RepeatVector": ((2,), [VECTOR]),
    "Rescaling": ((2.0,), [VECTOR]),
    "Reshape": (((2, 8),), [SEQUENCE]),
    "Resizing": ((6, 3), [IMAGE]),
    "ReversibleEmbedding": ((5, 3), [None]),
    "RNN": (lambda: [[layers.GRUCell(2), layers.LSTMCell(2), layers.SimpleRNNCell(2)]], [SEQUENCE]),
    "SpectralNormalization": (lambda: [layers.Dense(3), 200], [VECTOR]),
    "TimeDistributed": (lambda: [layers.Dense(3)], [SEQUENCE]),
}
QUICK = ("BatchNormalization", "Conv2D", "Dropout", "Embedding")
# TensorFlow or Keras computes these in float32 only.
SINGLE = ("AveragePooling3D", "MaxPooling3D", "AdaptiveAveragePooling3D", "AdaptiveMaxPooling3D", "Resizing")
SINGLE += ("MelSpectrogram", "RandomHue", "RandomRotation", "RandomShear", "RandomTranslation", "RandomZoom")


@pytest.fixture
def precision(name):
    dtype, before = "float32" if name in SINGLE else "float64", keras.config.dtype_policy()
    keras.config.set_dtype_policy(dtype)
    keras.config.set_floatx(dtype)
    yield dtype
    keras.config.set_dtype_policy(before)
    keras.config.set_floatx("float32")


def loss(output):
    return tf.reduce_sum(
        tf.sin(output + tf.reshape(tf.range(tf.size(output[0]), dtype=output.dtype), output.shape[1:]))
    )


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in LAYERS]
)
def test_layer(name, training, precision):
    arguments, shapes = LAYERS[name]
    keras.utils.set_random_seed(0)
    layer, random = (
        getattr(layers, name)(*(arguments() if callable(arguments) else arguments)),
        np.random.default_rng(0),
    )
    xs = [random.normal(size=(2, *s)).astype(precision) if s else np.int32([[1, 1], [4, 0]]) for s in shapes]
    if shapes == [IMAGE]:  # Pixels, as the augmentations clip to their range.
        xs = [np.abs(xs[0]) + 0.1]
    together = len(xs) > 1 and not name.endswith(("HeadAttention", "QueryAttention"))

    def plain(xs):
        given = [tf.constant(x) for x in xs]
        return layer(*([given] if together else given), training=training)

    plain(xs)
    for weight in layer.trainable_weights:
        weight.assign(random.normal(size=weight.shape) / 2)
    start = [variable.numpy() for variable in layer.variables]

    def from_start(function, *args, **options):
        """Every pass begins with the same seeds and statistics, and so draws the same masks."""
        try:
            return function(*args, **options)
        finally:
            for variable, value in zip(layer.variables, start, strict=True):
                variable.assign(value)

    step, tolerance = (1e-6, 1e-6) if precision == "float64" else (2e-3, 1e-2)

    def check(gradient, loss_after):
        direction = random.normal(size=gradient.shape).astype(precision)
        ahead, behind = (float(from_start(loss_after, sign * step * direction)) for sign in (1, -1))
        expected = (ahead - behind) / (2 * step)
        assert np.sum(gradient * direction) == pytest.approx(expected, rel=tolerance, abs=tolerance)

    inputs, options = tuple(xs), {"loss": loss, "training": training}
    if shapes[0]:
        for i, gradient in enumerate(from_start(ug.input_grad, layer, inputs, **options)):
            check(gradient, lambda move, i=i: loss(plain([x + move if j == i else x for j, x in enumerate(xs)])))
    if not layer.trainable_weights:
        return
    for gradient, weight in from_start(ug.param_grad, layer, inputs, **options).tree():

        def loss_after(move, weight=weight):
            if name == "SpectralNormalization" and training:  # As for a tape, it is the assigned kernel that moves.
                plain(xs)
                weight.assign_add(move)
                return loss(layer(tf.constant(xs[0]), training=False))
            weight.assign_add(move)
            return loss(plain(xs))

        check(gradient.numpy(), loss_after)
    if not training:
        rows = ug.per_sample_grad(layer, inputs, loss=loss, method="factored").flatten()
        for i in range(2):
            expected = ug.param_grad(layer, tuple(x[i : i + 1] for x in xs), loss=loss).flatten()
            np.testing.assert_allclose(rows[i], expected, atol=1e-9)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("fill_mode", ["constant", "nearest", "reflect", "wrap"])
def test_a_warp_has_its_true_jacobian(interpolation, fill_mode):
    def warp(images):
        transform = [0.8, 0.3, -1.2, -0.4, 1.3, 0.7, 0.01, 0.02]
        return keras.ops.image.affine_transform(images, tf.constant(transform), interpolation, fill_mode)

    columns = warp(tf.reshape(tf.eye(20), (20, 4, 5, 1)))  # It is linear in the image.
    jacobian = ug.jacobian(warp, tf.ones((1, 4, 5, 1)), mode="reverse")
    np.testing.assert_allclose(np.reshape(jacobian, (20, 20)).T, np.reshape(columns, (20, 20)), atol=1e-5)
