"""`torch.nn.Module`, as slots and a guarded forward pass."""

import contextlib
import functools
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from unigrad import cleanup, errors
from unigrad.contract.module import Module, Run, Running, Slot
from unigrad_torch import compiling, private, weights
from unigrad_torch.namespace import DTYPE_NAMES

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def _unwrapped(module: Any) -> Any:
    """The model within wrappers that only change how it runs."""
    inner = module.module if isinstance(module, _PARALLEL) else private.compiled_original(module)
    return module if inner is None else _unwrapped(inner)


class TorchModule(Module):
    def __init__(self, model: Any) -> None:
        self._given, self._model = model, _unwrapped(model)
        self.slots = []
        self._places: list[tuple[Any, Any, str]] = []  # Each slot's module, dictionary and key.
        self._layers: list[tuple[str, Any]] = []
        self._walk("", self._model, ())
        self._stale: list[dict[str, Any]] = []  # The layers' attributes before a pass whose tensors must not stay.
        self._flagged: list[int] = []

    def _walk(self, path: str, module: Any, above: tuple[Any, ...]) -> None:
        self._layers.append((path[:-1], module))
        for holder, is_buffer in ((private.own_parameters(module), False), (private.own_buffers(module), True)):
            for key, tensor in holder.items():
                if nn.parameter.is_lazy(tensor):
                    self.unbuilt, self.unbuilt_dtype = True, DTYPE_NAMES[tensor.dtype]
                elif tensor is not None:
                    fixed = is_buffer or not (tensor.is_floating_point() or tensor.is_complex())
                    # A tensor that stands in for a parameter under `vmap` does not show that it needs a gradient.
                    frozen = not tensor.requires_grad and isinstance(tensor, nn.Parameter)
                    self.slots.append(Slot(path + key, "state" if fixed else "frozen" if frozen else "weight", tensor))
                    self._places.append((module, holder, key))
                    if isinstance(module, nn.RNNBase):
                        weights.never_share(tensor)
        for key, child in private.own_children(module).items():
            if child is not None and child not in above:
                self._walk(f"{path}{key}.", _unwrapped(child), (*above, module))

    def read(self) -> list[Any]:
        return [holder[key] for _, holder, key in self._places]

    def write(self, values: Mapping[int, Any]) -> Any:
        for position, value in values.items():
            _, holder, key = self._places[position]
            if holder[key].shape == value.shape:
                with torch.no_grad():
                    holder[key].copy_(value)
            elif isinstance(holder[key], nn.Parameter):
                holder[key].data = value
            else:  # A buffer that the pass replaced.
                holder[key] = value
        return self._given

    def layers(self) -> Mapping[str, Any]:
        return dict(self._layers[1:])

    def modes(self) -> Hashable:
        return *[module.training for _, module in self._layers], *[tensor.requires_grad for tensor in self.read()]

    def holders(self) -> Iterator[tuple[Any, Collection[Any]]]:
        for _, module in self._layers:
            for holder in (private.own_parameters(module), private.own_buffers(module), private.own_children(module)):
                yield holder, list(holder.keys())

    def attributes(self) -> list[dict[str, Any]]:
        return [vars(module) for _, module in self._layers]

    def flagged(self) -> list[int]:
        return self._flagged

    @contextlib.contextmanager
    def guard(self, training: bool | None) -> Iterator[None]:
        with cleanup.Block():
            # Passes leave their own copies of the buffers in place, as checkpointing runs layers again later.
            cleanup.later(self._put_back, self.read())
            cleanup.later(self._forget_tensors)
            if training is not None:
                cleanup.later(self._set_modes, [module.training for _, module in self._layers])
                self._model.train(training)
            yield

    def _set_modes(self, modes: list[bool]) -> None:
        self._model.train(modes[0])  # A model may do more in `train` than set the flags.
        for (_, module), mode in zip(self._layers, modes, strict=True):
            module.training = mode

    def _put_back(self, tensors: list[Any], weights_only: bool = False) -> None:
        for slot, (_, holder, key), tensor in zip(self.slots, self._places, tensors, strict=True):
            if not (weights_only and slot.role == "state"):
                holder[key] = tensor

    @contextlib.contextmanager
    def running(self, arrays: list[Any], run: Run) -> Iterator[Running]:
        self._forget_tensors()
        with cleanup.Block():
            attributes, swapped = [own.copy() for own in self.attributes()], self._place(arrays)
            if run.sample is not None:
                self._keep_samples_apart()
            if run.sample is not None or swapped or private.transforms_active() or compiling.is_tracing():
                self._stale = attributes
            if run.on_layer:
                for name, module in self._distinct_layers():
                    if run.hooks(name) and not isinstance(module, torch.jit.ScriptModule):
                        private.hook_forward(module, functools.partial(run.on_layer, name))
            placed = self.read()
            versions = {i: private.version(x) for i, x in self._state().items()}
            yield Running(self._model, self._state)
            now = self.read()
            changed = {i for i, version in versions.items() if private.version(placed[i]) != version}
            changed.update(i for i, tensor in enumerate(now) if tensor is not placed[i])
            self._flagged = self._beside_new_attributes(changed, attributes) if changed else []

    def _place(self, arrays: list[Any]) -> bool:
        """Returns whether a weight has a stand-in, until the block ends."""
        before, copies, swapped = self.read(), {}, False
        for slot, (module, holder, key), array, own in zip(self.slots, self._places, arrays, before, strict=True):
            if slot.role == "state":
                if id(array) not in copies:
                    copies[id(array)] = array.clone()
                holder[key] = copies[id(array)]
            # A recurrent layer would repack its weights; `Substitution` reaches those without this.
            elif array is not own and not isinstance(module, nn.RNNBase):
                if not swapped:
                    cleanup.later(self._put_back, before, weights_only=True)
                holder[key], swapped = array, True
        return swapped

    def _beside_new_attributes(self, positions: set[int], attributes: list[dict[str, Any]]) -> list[int]:
        before = {id(module): own for (_, module), own in zip(self._layers, attributes, strict=True)}

        def has_new(module: Any) -> bool:
            own = before[id(module)]
            return any(value is not own.get(key) and not torch.is_tensor(value) for key, value in vars(module).items())

        return [i for i in positions if has_new(self._places[i][0])]

    def _state(self) -> dict[int, Any]:
        places = enumerate(zip(self.slots, self._places, strict=True))
        return {i: holder[key] for i, (slot, (_, holder, key)) in places if slot.role == "state"}

    def _distinct_layers(self) -> list[tuple[str, Any]]:
        first: dict[int, tuple[str, Any]] = {}
        for name, module in self._layers:
            first.setdefault(id(module), (name, module))
        return list(first.values())

    def _keep_samples_apart(self) -> None:
        for name, module in self._layers:
            scripted = isinstance(module, torch.jit.ScriptModule)
            normalises = "BatchNorm" in module.original_name if scripted else isinstance(module, private.BatchNorm)
            if normalises and (module.training or getattr(module, "running_mean", True) is None):
                refuse = functools.partial(_refuse, name or type(module).__name__)
                private.hook_forward(module, refuse() if scripted else refuse, before=True)

    def _forget_tensors(self) -> None:
        """A tensor that a pass left in an attribute, for the loss to read, belongs to a transform that has ended.

        The layer's other attributes go back too, since one may say that the tensor is there.
        """
        for now, before in zip(self.attributes() if self._stale else (), self._stale, strict=True):
            if any(value is not before.get(key) and torch.is_tensor(value) for key, value in now.items()):
                now.update(before)
                for key in now.keys() - before.keys():
                    del now[key]
        self._stale = []


def _refuse(name: str, *hook_arguments: Any) -> Any:
    raise errors.batch_statistics(name)
