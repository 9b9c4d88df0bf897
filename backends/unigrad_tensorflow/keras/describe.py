"""Keras layers in the neutral form, on whichever backend Keras runs."""

import dataclasses
from typing import Any

import keras
import numpy as np

from unigrad.contract.inspector import Describer
from unigrad.porting import form
from unigrad.porting.form import Layer, Piece

_TRANSPOSED = ("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose")
_DEPTHWISE = ("DepthwiseConv1D", "DepthwiseConv2D")
_SEPARABLE = ("SeparableConv1D", "SeparableConv2D")
_CONVOLUTIONS = ("Conv1D", "Conv2D", "Conv3D", *_TRANSPOSED, *_DEPTHWISE, *_SEPARABLE)
_CELLS = {"LSTMCell": "lstm", "GRUCell": "gru", "SimpleRNNCell": "rnn"}


class KerasDescriber(Describer):
    def __init__(self, library: Any) -> None:
        """`library` is Keras 2 or 3."""
        self._library = library
        self._cells = {getattr(library.layers, name): kind for name, kind in _CELLS.items()}

    def _is(self, layer: Any, *names: str) -> bool:
        return any(isinstance(layer, getattr(self._library.layers, name, ())) for name in names)

    def describe(self, layer: Any, nest: Any) -> list[Layer]:
        def own(name: str) -> Any:
            return getattr(layer, name, None) if layer.built else None

        if self._is(layer, "Dense"):
            return [form.dense(Piece(own("kernel")), own("bias"))]
        if self._is(layer, "EinsumDense"):
            return _einsum(layer.equation, own("kernel"), own("bias"))
        if self._is(layer, *_SEPARABLE):
            return [
                _convolution(layer, Piece(own("depthwise_kernel"), _depthwise), None, part="depthwise", output=None),
                _convolution(layer, Piece(own("pointwise_kernel")), own("bias"), part="pointwise", input=None),
            ]
        if self._is(layer, *_CONVOLUTIONS):
            weight = Piece(own("kernel"), _depthwise if self._is(layer, *_DEPTHWISE) else form.same)
            return [_convolution(layer, weight, own("bias"), transposed=self._is(layer, *_TRANSPOSED))]
        if self._is(layer, "Embedding"):
            return [form.embedding(own("embeddings"))]
        if self._is(layer, "BatchNormalization"):
            tensors = map(own, ("gamma", "beta", "moving_mean", "moving_variance"))
            return [form.normalisation("batch", layer.epsilon, *tensors)]
        if self._is(layer, "LayerNormalization", "GroupNormalization"):
            kind = "layer" if self._is(layer, "LayerNormalization") else "group"
            return [form.normalisation(kind, layer.epsilon, own("gamma"), own("beta"))]
        if self._is(layer, "RMSNormalization"):
            return [form.normalisation("rms", layer.epsilon, own("scale"), None)]
        if self._is(layer, "RNN"):
            shown = None if layer.go_backwards else form.same
            return [dataclasses.replace(cell, input=shown, output=shown) for cell in _cell(layer.cell, self._cells)]
        return _cell(layer, self._cells)

    def fused_activation(self, layer: Any) -> tuple[Any, str] | None:
        fuses = self._is(layer, "Dense", "EinsumDense", *_CONVOLUTIONS)
        linear = (None, self._library.activations.linear)
        return (layer, "activation") if fuses and layer.activation not in linear else None

    def input_shape(self, model: Any) -> tuple[int | None, ...] | None:
        shape = getattr(model, "input_shape", None) or (model.get_build_config() or {}).get("input_shape")
        return tuple(shape) if shape and all(isinstance(size, int | None) for size in shape) else None


def _depthwise(kernel: np.ndarray) -> np.ndarray:
    return kernel.reshape(*kernel.shape[:-2], 1, -1)


def _convolution(layer: Any, weight: Piece, bias: Any, **details: Any) -> Layer:
    window = {"stride": layer.strides, "dilation": layer.dilation_rate, "padding": layer.padding}
    last, groups = layer.data_format == "channels_last", getattr(layer, "groups", 1)
    if weight.view is _depthwise and weight.source is not None:
        groups = weight.source.shape[-2]
    return form.convolution(weight, bias, len(layer.kernel_size), last, groups=groups, **window, **details)


def _einsum(equation: str, kernel: Any, bias: Any) -> list[Layer]:
    """Dense, if the kernel has the input's last axes and then the output's."""
    given, axes, result = equation.replace("->", ",").split(",")
    taken = sum(axis in given for axis in axes)
    if not (taken and given.endswith(axes[:taken]) and result == given[:-taken] + axes[taken:]):
        return []
    views = {"input": form.merged(taken), "output": form.merged(len(axes) - taken)}
    return [form.dense(Piece(kernel, form.matrix(taken)), bias, **views)]


def _cell(cell: Any, kinds: dict[type, str]) -> list[Layer]:
    kind = form.kind_of(type(cell), kinds)
    if not kind or not cell.built:
        return []
    order = "zrn" if kind == "gru" else form.GATES[kind]
    weights = form.gates(order, cell.kernel), form.gates(order, cell.recurrent_kernel)
    if kind == "gru" and cell.reset_after:
        biases = form.gates(order, cell.bias, lambda bias: bias[0]), form.gates(order, cell.bias, lambda bias: bias[1])
    else:
        kind, biases = "gru with the reset gate first" if kind == "gru" else kind, (form.gates(order, cell.bias), {})
    return [form.recurrent(kind, *weights, *biases, input=None, output=None)]


describer = KerasDescriber(keras)
