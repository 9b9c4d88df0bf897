"""What the factored path and the vectorisers get wrong when they are careless.

The answer is the definition: the reference run on one sample at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import unigrad as ug

from ..case import Case, Draw, floats, ids
from ..check import cases, every, scenario
from ..nets import Attention, Conv, Dense, Embedding, Layer, LayerNorm, Net, RMSNorm, Same, Weight
from ..oracle import oracle
from ..trial import Trial
from .layers import FACTORED_CALLS, SAMPLE_CALLS, SEQUENCES, TOKEN_CALLS, TOKENS, VECTORS, on_images, single

SQUARE = floats(3, 3, 4)  # as long as the batch is large, so that no shape tells the two axes apart


def _case(name: str, inputs: Draw, forward: Callable[..., Any], **layers: Layer) -> Case:
    return Case(name, Net(forward, **layers), (inputs,))


USED_TWICE = _case("used_twice", VECTORS, lambda m, x: m.fc(m.tanh(m.fc(x))), fc=Dense(4, 4))
TIED = _case("tied", SEQUENCES, lambda m, x: m.again(m.tanh(m.fc(x))), fc=Dense(4, 4), again=Same("fc"))
RELU_IN_PLACE = _case("relu_in_place", VECTORS, lambda m, x: m.b(m.relu_in_place(m.a(x))), a=Dense(4, 5), b=Dense(5, 2))
RULES = [
    single("dense_4d", Dense(4, 3), floats(3, 2, 3, 4)),
    single("dense_without_bias", Dense(4, 3, bias=False), SEQUENCES),
    single("layer_norm_without_bias", LayerNorm(4, bias=False), SEQUENCES),
    on_images("conv_stride", Conv(2, 3, (2, 3), stride=2, padding=1), floats(3, 5, 4, 2)),
    on_images("conv_dilation", Conv(2, 2, (2, 2), dilation=2)),
    on_images("conv_groups", Conv(4, 6, (2, 2), groups=2), floats(3, 3, 3, 4)),
    on_images("conv_depthwise", Conv(2, 4, (3, 3), groups=2, padding=1)),
    on_images("conv_reflect", Conv(2, 2, (3, 3), padding=1, fill="reflect")),
    on_images("conv_circular", Conv(2, 2, (3, 3), padding=1, fill="circular")),
    _case("einsum", SEQUENCES, lambda m, x: m.tanh(m.einsum(x, m.w)), w=Weight((4, 2, 3))),
    _case("scale_and_bias", SEQUENCES, lambda m, x: m.tanh(m.add(m.mul(x, m.a), m.b)), a=Weight((4,)), b=Weight((4,))),
    USED_TWICE,
    TIED,
    _case("positions", SQUARE, lambda m, x: m.fc(m.tanh(m.add(x, m.where))), where=Weight((3, 4)), fc=Dense(4, 2)),
    _case(
        "sequence_first",
        SQUARE,
        lambda m, x: m.transpose(m.tanh(m.fc(m.transpose(x, (1, 0, 2)))), (1, 0, 2)),
        fc=Dense(4, 2),
    ),
    _case("folded", SQUARE, lambda m, x: m.reshape(m.tanh(m.fc(m.reshape(x, (-1, 4)))), (-1, 3, 2)), fc=Dense(4, 2)),
    _case(
        "folded_sequence_first",
        SQUARE,
        lambda m, x: m.sum(m.reshape(m.tanh(m.fc(m.reshape(m.transpose(x, (1, 0, 2)), (-1, 4)))), (3, -1, 2)), 0),
        fc=Dense(4, 2),
    ),
    RELU_IN_PLACE,
    _case(
        "partly_covered", VECTORS, lambda m, x: m.fc(m.tanh(m.mul(x, m.sin(m.w * m.w)))), w=Weight((4,)), fc=Dense(4, 2)
    ),
    _case("covered_and_not", VECTORS, lambda m, x: m.add(m.tanh(m.mul(x, m.w)), m.exp(m.w)), w=Weight((4,))),
]
TOKEN_RULES = [
    single("padding_id", Embedding(6, 3, padding_id=0), TOKENS),
    single("sparse_embedding", Embedding(6, 3, sparse=True), TOKENS),
    _case(
        "tied_head",
        TOKENS,
        lambda m, x: m.einsum(m.tanh(m.embed(x)), m.transpose(m.table("embed"), (1, 0))),
        embed=Embedding(6, 3),
    ),
    _case(
        "position_embedding",
        ids(3, 3, below=6),
        lambda m, x: m.tanh(m.add(m.embed(x), m.where(m.positions(3, x)))),
        embed=Embedding(6, 2),
        where=Embedding(4, 2),
    ),
]
# One batched pass would be wrong here: alone, a sample is its own mean.
MIXING = _case(
    "samples_interact",
    VECTORS,
    lambda m, x: m.b(m.mul(m.tanh(m.a(x)), m.reshape(m.mean(m.a(x), 0), (1, 3)))),
    a=Dense(4, 3),
    b=Dense(3, 2),
)


def random_case(seed: int) -> Case:
    """A small sequence model: a few random layers, some of them residual or used twice."""
    rng = np.random.default_rng(seed)
    batch, length = (int(size) for size in rng.integers(2, 5, 2))
    kinds: list[Layer] = [
        Dense(4, 4),
        Dense(4, 4, bias=False),
        LayerNorm(4),
        RMSNorm(4),
        Weight((4,)),
        Attention(4, 2, causal=bool(rng.integers(2))),
        Conv(4, 4, (3,), padding=1, groups=int(rng.integers(1, 3))),
    ]
    layers = {f"layer{index}": kinds[kind] for index, kind in enumerate(rng.integers(len(kinds), size=3))}
    order = [*layers, *rng.choice(list(layers), rng.integers(2))]
    steps = [(str(name), rng.choice(["tanh", "sin", "softplus"]), rng.integers(2)) for name in order]

    def forward(m: Any, x: Any) -> Any:
        for name, activation, residual in steps:
            layer = getattr(m, name)
            if isinstance(layers[name], Weight):
                y = m.mul(x, layer)
            elif isinstance(layers[name], Conv):
                y = m.from_image(layer(m.to_image(x, 3)), 3)
            else:
                y = layer(x)
            y = getattr(m, activation)(y)
            x = x + y if residual else y
        return m.head(m.mean(x, 1))

    net = Net(forward, **layers, head=Dense(4, 3))
    return Case(f"random_{seed}", net, (floats(batch, length, 4),), "cross_entropy")


CALLS = f"input_grad param_grad jacobian.params.batched {SAMPLE_CALLS} {FACTORED_CALLS}"
cases("factored", RULES, CALLS, quick="per_sample_grad.factored clipped_grad.factored")
cases("factored", TOKEN_RULES, TOKEN_CALLS, quick="param_grad per_sample_grad.factored clipped_grad.factored")
cases("factored", [MIXING], f"{SAMPLE_CALLS} jacobian.batched", quick="per_sample_grad clipped_grad jacobian.batched")
RANDOM_CALLS = f"per_sample_grad.loop {FACTORED_CALLS}"
cases("factored", map(random_case, range(2)), RANDOM_CALLS, quick="per_sample_grad.factored grad_gram.factored")
cases("factored", map(random_case, range(2, 10)), RANDOM_CALLS, quick="")


def _crowded(m: Any, x: Any) -> Any:
    """Samples interact only where the input is large, as when an expert's capacity runs out."""
    hidden = m.tanh(m.a(x))
    return m.b(hidden + m.mul(m.relu(x - 2), m.reshape(m.mean(hidden, 0), (1, 4))))


@scenario("factored", flavours=every, prepared=True)
def samples_interact_in_a_later_batch(t: Trial) -> None:
    calm = _case("crowded", VECTORS, _crowded, a=Dense(4, 4), b=Dense(4, 2))
    s, later = t.build(calm), oracle(replace(calm, inputs=(floats(3, 4, low=1, high=4),)))
    step = t.bind(ug.clipped_grad, s.model, loss="mse", max_norm=0.1)
    for o in (s.oracle, later):
        shares = np.minimum(1, 0.1 / np.linalg.norm(o.per_sample_grad, axis=1))
        t.match(step(*t.arrays((o.inputs[0], o.targets))), s.named(shares @ o.per_sample_grad))
