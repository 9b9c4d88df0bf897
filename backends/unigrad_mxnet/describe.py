"""Gluon's layers in the neutral form."""

from typing import Any

import numpy as np

from unigrad.porting import form
from unigrad.porting.form import Layer, Piece
from unigrad_mxnet import private
from unigrad_mxnet.private import mx

nn, rnn = mx.gluon.nn, mx.gluon.rnn
_TRANSPOSED = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)
CONVOLUTIONS = (nn.Conv1D, nn.Conv2D, nn.Conv3D, *_TRANSPOSED)
_NORMS = {nn.BatchNorm: "batch", nn.LayerNorm: "layer", nn.GroupNorm: "group", nn.InstanceNorm: "group"}
_RECURRENT = {rnn.LSTM: "lstm", rnn.GRU: "gru", rnn.RNN: "rnn"}
_CELLS = {rnn.LSTMCell: "lstm", rnn.GRUCell: "gru", rnn.RNNCell: "rnn"}
_PACKED = ("i2h_weight", "h2h_weight", "i2h_bias", "h2h_bias")


def describe(layer: Any) -> list[Layer]:
    options = private.layer_options(layer)
    if isinstance(layer, nn.Dense):
        given = (lambda x: x.reshape(len(x), -1)) if options["flatten"] else form.same
        return [form.dense(Piece("weight", np.transpose), "bias", input=given)]
    if isinstance(layer, CONVOLUTIONS):
        last = options["layout"].endswith("C")
        weight = Piece("weight", (lambda kernel: np.moveaxis(kernel, 0, -1)) if last else form.kernel_last)
        window = {"stride": options["stride"], "dilation": options["dilate"], "padding": options["pad"]}
        window |= {"groups": options["num_group"], "transposed": isinstance(layer, _TRANSPOSED)}
        return [form.convolution(weight, "bias", len(options["kernel"]), last, **window)]
    if isinstance(layer, nn.Embedding):
        return [form.embedding("weight")]
    if kind := form.kind_of(type(layer), _NORMS):
        scale, spare = (None, ["gamma"]) if options.get("fix_gamma") else ("gamma", [])
        return [form.normalisation(kind, options["eps"], scale, "beta", "running_mean", "running_var", spare=spare)]
    if kind := form.kind_of(type(layer), _CELLS):
        return [form.packed_recurrent(kind, _PACKED, input=None, output=None)]
    if (kind := form.kind_of(type(layer), _RECURRENT)) and not options["projection_size"]:
        return form.stacked_recurrent(kind, options["num_layers"], options["dir"], _level_names)
    return []


def _level_names(level: int, direction: int) -> list[str]:
    return [f"{'lr'[direction]}{level}_{name}" for name in _PACKED]
