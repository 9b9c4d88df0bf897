"""Puts the layers that read a flattened feature map into one order of features: channels last."""

from __future__ import annotations

import numpy as np

from unigrad.contract.backend import Array, Backend
from unigrad.diagnosis.recording import Recorder
from unigrad.diagnosis.subject import Subject
from unigrad.porting import form
from unigrad.porting.form import Layer
from unigrad.porting.side import Side


def unify_flattening(side: Side, subject: Subject | None) -> None:
    """With a `subject` to run, the order is measured: a port may permute its axes before it flattens them."""
    starts = [i for i, layer in enumerate(side.layers) if layer.channel_axis is not None]
    for start, stop in zip(starts, [*starts[1:], len(side.layers)], strict=False):
        convolution, *after = side.layers[start:stop]
        channels = convolution.channels[1]
        readers = [layer for layer in after if _reads_features(layer) and layer.shape[0] >= 2 * channels > 2]
        if not readers:
            continue
        touched = _touched(side, subject, convolution, after[: after.index(readers[0])]) if subject else {}
        first_dense = next((layer for layer in after if layer.kind == "dense"), None)
        for reader in readers:
            features, found = reader.shape[0], touched.get(reader)
            if found is not None and 0 < len(found) < features:
                channels_first = len(found) > 1 and bool(np.all(np.diff(found) == 1))
                offset, positions = int(found[0]), len(found)
            else:  # Unseen, or mixed on the way: the map is taken to be flattened as it lies.
                early = first_dense is not None and after.index(reader) <= after.index(first_dense)
                flat = all(visit.input is None or visit.input.ndim <= 2 for visit in side.visits_of(reader))
                channels_first = early and flat and convolution.channel_axis != -1 and features % channels == 0
                offset, positions = 0, features // channels
            if channels_first and offset + channels * positions <= features:
                order = np.arange(features)
                stretch = slice(offset, offset + channels * positions)
                order[stretch] = order[stretch].reshape(channels, positions).T.ravel()
                _reorder(reader, order)


def _reads_features(layer: Layer) -> bool:
    return layer.kind == "dense" or layer.kind.endswith("norm")


def _touched(side: Side, subject: Subject, convolution: Layer, between: list[Layer]) -> dict[Layer, np.ndarray]:
    """The features of each layer's input that move when the map's first channel does."""
    maps = [visit for layer in (convolution, *between) for visit in side.visits_of(layer) if visit.outputs]
    if not maps:
        return {}
    last = [visit for visit in maps if visit.outputs[0].shape == maps[0].outputs[0].shape][-1]
    push = np.zeros(last.outputs[0].shape)
    np.moveaxis(push, convolution.channel_axis or -1, 0)[0] = 100 * (1 + np.abs(np.nan_to_num(last.outputs[0])).max())

    def change(backend: Backend, output: Array) -> Array:
        return output + backend.from_numpy(push, backend.dtype(output), output)

    moved = subject.within(lambda call: Recorder(call, changes={(last.name, last.turn): change}, unfuse=True).forward())
    after = {(visit.name, visit.turn): visit for visit in moved.visits}
    touched = {}
    for layer in side.layers:
        for visit in side.visits_of(layer)[:1]:
            other = after.get((visit.name, visit.turn))
            if layer.input and visit.input is not None and other and other.input.shape == visit.input.shape:
                differs = layer.input(~np.isclose(other.input, visit.input, rtol=1e-4, atol=1e-7))
                if differs.shape[-1] == layer.shape[0]:
                    touched[layer] = np.flatnonzero(differs.reshape(-1, differs.shape[-1]).any(axis=0))
    return touched


def _reorder(layer: Layer, order: np.ndarray) -> None:
    def features(array: np.ndarray) -> np.ndarray:
        return array[..., order] if array.shape[-1] == len(order) else array

    for role, pieces in layer.tensors.items():
        if layer.kind != "dense" or role == "weight":
            pieces[:] = [piece._replace(view=form.then(piece.view, lambda rows: rows[order])) for piece in pieces]
    layer.input = layer.input and form.then(layer.input, features)
    if layer.kind != "dense":
        layer.output = layer.output and form.then(layer.output, features)
