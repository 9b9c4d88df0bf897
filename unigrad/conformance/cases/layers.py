"""The standard layers, and one small model through every call."""

from __future__ import annotations

from dataclasses import replace

from ..calls import CALLS
from ..case import Case, Draw, floats, ids, in_float64
from ..check import cases, plainest
from ..nets import (
    Attention,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Embedding,
    GroupNorm,
    Layer,
    LayerNorm,
    Net,
    Recurrent,
    RMSNorm,
    Weight,
)

VECTORS, SEQUENCES, IMAGES = floats(3, 4), floats(3, 5, 4), floats(3, 4, 4, 2)
TOKENS = ids(3, 5, below=6)


def single(name: str, layer: Layer, inputs: Draw = VECTORS) -> Case:
    return Case(name, Net(lambda m, x: m.tanh(m.unit(x)), unit=layer), (inputs,))


def on_images(name: str, layer: Layer, inputs: Draw = IMAGES, rank: int = 4) -> Case:
    net = Net(lambda m, x: m.tanh(m.from_image(m.unit(m.to_image(x, rank)), rank)), unit=layer)
    return Case(name, net, (inputs,))


def _pooled(name: str) -> Case:
    net = Net(
        lambda m, x: m.head(m.reshape(m.from_image(getattr(m, name)(m.relu(m.conv(m.to_image(x))))), (-1, 8))),
        conv=Conv(2, 2, (3, 3), padding=1),
        head=Dense(8, 3),
    )
    return Case(name, net, (IMAGES,), "cross_entropy")


def _training(case: Case) -> Case:
    return replace(case, name=f"{case.name}_training", training=True)


MLP = Case(
    "mlp",
    Net(lambda m, x: m.fc2(m.tanh(m.fc1(x))), fc1=Dense(4, 5), fc2=Dense(5, 2)),
    (VECTORS,),
    "cross_entropy",
    layer="fc1",
)
SCALED = Case("scaled", Net(lambda m, x: m.mul(x, m.w), w=Weight((2,))), (floats(3, 2),), None)
CNN = _pooled("max_pool")
NORMALISED = Case(
    "batch_norm", Net(lambda m, x: m.tanh(m.norm(m.fc(x))), fc=Dense(4, 3), norm=BatchNorm(3)), (VECTORS,)
)
IMAGE_NORMALISED = on_images("batch_norm_images", BatchNorm(2, images=True))
DROPOUT = Case("dropout", Net(lambda m, x: m.drop(m.fc(x)), fc=Dense(4, 4), drop=Dropout(0.5)), (VECTORS,))
LSTM = single("lstm", Recurrent("lstm", 4, 2), floats(3, 3, 4))
GRU = single("gru", Recurrent("gru", 4, 2), floats(3, 3, 4))
TWO_INPUTS = Case(
    "two_inputs",
    Net(lambda m, x, tokens: m.tanh(m.fc(x) + m.embed(tokens)), fc=Dense(4, 3), embed=Embedding(6, 3)),
    (SEQUENCES, TOKENS),
)
EMBEDDING = single("embedding", Embedding(6, 3), TOKENS)
LAYER_NORM = single("layer_norm", LayerNorm(4), SEQUENCES)
ATTENTION = single("attention", Attention(4, 2), SEQUENCES)

# Each of these has a factored rule.
FACTORED = [
    single("dense", Dense(4, 3)),
    CNN,
    _pooled("average_pool"),
    on_images("conv1d", Conv(4, 2, (2,)), SEQUENCES, rank=3),
    on_images("conv3d", Conv(2, 2, (2, 1, 2)), floats(3, 3, 2, 3, 2), rank=5),
    LAYER_NORM,
    single("rms_norm", RMSNorm(4), SEQUENCES),
    on_images("group_norm", GroupNorm(4, 2), floats(3, 2, 3, 4)),
    on_images("group_norm_per_channel", GroupNorm(2, 2)),
    NORMALISED,
    IMAGE_NORMALISED,
    ATTENTION,
    single("attention_causal", Attention(4, 2, causal=True), SEQUENCES),
    DROPOUT,
    TWO_INPUTS,
]

BATCH_CALLS = "input_grad param_grad jacobian jacobian.params jvp jvp.params"
SAMPLE_CALLS = "per_sample_grad per_sample_grad.loop per_sample_grad.vmap per_sample_norm clipped_grad grad_gram"
FACTORED_CALLS = "per_sample_grad.factored per_sample_norm.factored clipped_grad.factored grad_gram.factored"
GENERAL_CALLS = f"{BATCH_CALLS} {SAMPLE_CALLS} jacobian.batched jacobian.params.batched"
TOKEN_CALLS = f"param_grad jacobian.params jacobian.params.batched jvp.params {SAMPLE_CALLS} {FACTORED_CALLS}"

cases("call", [MLP], " ".join(CALLS), quick="*")
cases(
    "call",
    [replace(MLP, name="mlp_sum", loss=None)],
    " ".join(CALLS),
    quick=" ".join(f"{call}+prepared" for call in CALLS if "." not in call),
    flavours=plainest,
)
cases("call", [in_float64(MLP)], " ".join(CALLS), quick="input_grad param_grad per_sample_grad jacobian")
cases("layer", FACTORED, f"{GENERAL_CALLS} {FACTORED_CALLS}", quick="input_grad param_grad per_sample_grad.factored")
cases("layer", [EMBEDDING], TOKEN_CALLS, quick="param_grad per_sample_grad.factored")
cases("layer", [LSTM, GRU], GENERAL_CALLS, quick="input_grad per_sample_grad")
cases("layer", [_training(c) for c in (NORMALISED, IMAGE_NORMALISED)], BATCH_CALLS, quick="input_grad param_grad")
cases("layer", [_training(c) for c in (CNN, LSTM)], GENERAL_CALLS, quick="input_grad")
cases("layer", [in_float64(c) for c in (CNN, LAYER_NORM)], GENERAL_CALLS, quick="")
cases("second_order", [LAYER_NORM, ATTENTION, CNN, NORMALISED], "hvp hvp.params", quick="hvp")
