"""`torch.nn` layers in the neutral form."""

from typing import Any

import numpy as np
import torch
from torch import nn

from unigrad.porting import form
from unigrad.porting.form import Layer, Piece
from unigrad_torch import private

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = {
    private.BatchNorm: "batch",
    nn.LayerNorm: "layer",
    nn.RMSNorm: "rms",
    **dict.fromkeys((nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d), "group"),
}
_RECURRENT = {nn.LSTM: "lstm", nn.GRU: "gru", nn.RNN: "rnn"}
_CELLS = {nn.LSTMCell: "lstm", nn.GRUCell: "gru", nn.RNNCell: "rnn"}
_PACKED = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def describe(layer: Any) -> list[Layer]:
    # A scripted layer keeps its class's name and its settings. A traced one keeps no settings.
    scripted = isinstance(layer, torch.jit.RecursiveScriptModule)
    native = getattr(nn, layer.original_name, type(layer)) if scripted else type(layer)

    if issubclass(native, nn.Linear):
        return [form.dense(Piece("weight", np.transpose), "bias")]
    if type(layer).__name__ == "Conv1D" and hasattr(layer, "nf"):  # Hugging Face's dense layer.
        return [form.dense(Piece("weight"), "bias")]
    if issubclass(native, _CONVOLUTIONS):
        weight, rank = Piece("weight", form.kernel_last), len(layer.kernel_size)
        window = {name: getattr(layer, name) for name in ("stride", "dilation", "padding", "groups", "transposed")}
        convolution = form.convolution(weight, "bias", rank, False, **window)
        convolution.settings["padding mode"] = layer.padding_mode
        return [convolution]
    if issubclass(native, nn.Embedding | nn.EmbeddingBag):
        return [form.embedding("weight")]
    if issubclass(native, nn.MultiheadAttention):
        return _attention(layer)
    if kind := form.kind_of(native, _NORMS):
        return [form.normalisation(kind, layer.eps, "weight", "bias", "running_mean", "running_var")]
    if kind := form.kind_of(native, _CELLS):
        return [form.packed_recurrent(kind, _PACKED, input=None, output=None)]
    if (kind := form.kind_of(native, _RECURRENT)) and not layer.proj_size:
        return form.stacked_recurrent(kind, layer.num_layers, 1 + layer.bidirectional, _level_names)
    return []


def _level_names(level: int, direction: int) -> list[str]:
    return [f"{name}_l{level}{'_reverse' * direction}" for name in _PACKED]


def _attention(layer: Any) -> list[Layer]:
    layers = []
    for index, part in enumerate(("query", "key", "value")):
        third = form.block(index, 3)
        if layer.in_proj_weight is None:
            weight = Piece(f"{part[0]}_proj_weight", np.transpose)
        else:
            weight = Piece("in_proj_weight", form.then(np.transpose, third))
        given = None if index else form.same
        layers.append(form.dense(weight, Piece("in_proj_bias", third), part=part, input=given, output=None))
    details = {"part": "out_proj", "input": None, "settings": {"number of heads": layer.num_heads}}
    return [*layers, form.dense(Piece("out_proj.weight", np.transpose), "out_proj.bias", **details)]
