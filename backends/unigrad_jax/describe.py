"""The layers of Flax NNX, Flax Linen and Equinox in the neutral form. No library is imported for it."""

import sys
from typing import Any

import jax
import numpy as np

from unigrad.porting import form
from unigrad.porting.form import Layer, Piece

_NORMS = {"BatchNorm": "batch", "LayerNorm": "layer", "RMSNorm": "rms", "GroupNorm": "group", "InstanceNorm": "group"}
_CELLS = {"LSTMCell": "lstm", "OptimizedLSTMCell": "lstm", "GRUCell": "gru", "SimpleCell": "rnn"}
_HIDDEN: dict[str, Any] = {"input": None, "output": None}  # A cell shows single steps only.


def describe(layer: Any, nest: Any) -> list[Layer]:
    for base in type(layer).__mro__:
        if base.__module__.startswith(("flax.nnx", "flax.linen")):
            return _flax(base.__name__, layer, base.__module__.startswith("flax.linen"))
        if base.__module__.startswith("equinox.nn"):
            return _equinox(base.__name__, layer, nest)
    return []


def _flax(kind: str, layer: Any, linen: bool) -> list[Layer]:
    if kind in ("Linear", "Dense"):
        return [form.dense(Piece("kernel"), "bias")]
    if kind in ("LinearGeneral", "DenseGeneral") and not (layer.batch_dims if linen else layer.batch_axis):
        taken, made = np.size(layer.axis), np.size(layer.features if linen else layer.out_features)
        return [
            form.dense(Piece("kernel", form.matrix(taken)), "bias", input=form.merged(taken), output=form.merged(made))
        ]
    if kind in ("Conv", "ConvTranspose"):
        transposed = kind == "ConvTranspose"
        mirrored = transposed and not layer.transpose_kernel
        weight = Piece("kernel", (lambda kernel: form.flipped(kernel).swapaxes(-1, -2)) if mirrored else form.same)
        window = {"stride": layer.strides, "dilation": layer.kernel_dilation, "padding": layer.padding}
        window |= {"groups": getattr(layer, "feature_group_count", 1), "transposed": transposed}
        return [form.convolution(weight, "bias", np.size(layer.kernel_size), True, **window)]
    if kind == "Embed":
        return [form.embedding("embedding")]
    if kind in _NORMS:
        return [form.normalisation(_NORMS[kind], layer.epsilon, "scale", "bias", "mean", "var")]
    if kind == "RNN" and not linen:
        shown = None if layer.reverse else form.same
        return _flax_cell(type(layer.cell).__name__, "cell.", False, input=shown, output=shown)
    return _flax_cell(kind, "", linen, **_HIDDEN)


def _flax_cell(kind: str, prefix: str, linen: bool, **details: Any) -> list[Layer]:
    if kind not in _CELLS:
        return []
    neutral = _CELLS[kind]
    order = form.GATES[neutral]

    def pieces(side: str, array: str) -> dict[str, Piece]:
        if not linen and kind != "LSTMCell":
            return form.gates(order, f"{prefix}dense_{side}.{array}")
        names = {gate: side if neutral == "rnn" else side + gate for gate in order}
        return {g: Piece(f"{prefix}{'if_' if n == 'if' and not linen else n}.{array}") for g, n in names.items()}

    tensors = [pieces(side, array) for array in ("kernel", "bias") for side in "ih"]
    return [form.recurrent(neutral, *tensors, **details)]


def _equinox(kind: str, layer: Any, nest: Any) -> list[Layer]:
    if kind == "Linear":
        return [form.dense(Piece("weight", np.transpose), "bias")]
    if kind.startswith("Conv"):
        transposed = kind.startswith("ConvTranspose")

        def mirrored(kernel: np.ndarray) -> np.ndarray:
            by_group = kernel.reshape(layer.groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
            return form.flipped(form.kernel_last(by_group.reshape(-1, *by_group.shape[2:])))

        weight = Piece("weight", mirrored if transposed else form.kernel_last)
        window = {name: getattr(layer, name) for name in ("stride", "dilation", "padding", "groups")}
        return [form.convolution(weight, "bias", layer.num_spatial_dims, False, transposed=transposed, **window)]
    if kind == "Embedding":
        return [form.embedding("weight")]
    if kind in _NORMS:
        statistics = _statistics(layer, nest) if kind == "BatchNorm" else ()
        return [form.normalisation(_NORMS[kind], layer.eps, "weight", "bias", *statistics)]
    if kind in ("LSTMCell", "GRUCell"):
        neutral = _CELLS[kind]
        order = form.GATES[neutral]
        given, hidden = (form.gates(order, name, np.transpose) for name in ("weight_ih", "weight_hh"))
        return [form.recurrent(neutral, given, hidden, form.gates(order, "bias"), {"n": Piece("bias_n")}, **_HIDDEN)]
    return []


def _statistics(layer: Any, nest: Any) -> list[Piece]:
    """They lie in a `State`, which is in reach if it stands beside the model in a `Functional`."""
    kind = sys.modules["equinox"].nn.State
    for state in jax.tree.leaves(nest, is_leaf=lambda node: isinstance(node, kind)):
        if isinstance(state, kind):
            steps = 0 if layer.mode == "ema" else int(state.get(layer.batch_counter))
            factor = 1 / (1 - layer.momentum**steps) if steps else 1.0
            stored = state.get(layer.ema_state_index if layer.mode == "ema" else layer.batch_state_index)
            return [Piece(array, np.ravel, factor) for array in stored]
    return []
