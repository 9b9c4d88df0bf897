"""`torch.nn.Module`, as slots and a guarded forward pass."""

import contextlib
import functools
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from unigrad import errors
from unigrad.contract.module import Module, Run, Running, Slot
from unigrad_torch import compiling, private, weight_writes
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

    @contextlib.contextmanager
    def guard(self, training: bool | None) -> Iterator[None]:
        modes = [module.training for _, module in self._layers]
        with contextlib.ExitStack() as stack:
            # Passes leave their own copies of the buffers in place, as checkpointing runs layers again later.
            stack.callback(self._put_back, self.read())
            if training is not None:
                stack.callback(self._set_modes, modes)
                self._model.train(training)
            for _, module in self._layers:
                if weight_writes.may_write(module):
                    weight_writes.keep(module, stack)
                if type(module) in (nn.RNN, nn.GRU, nn.LSTM) and not module.training and module.weight_ih_l0.is_cuda:
                    # cuDNN keeps what the backward pass needs only in training mode.
                    stack.callback(vars(module).update, training=False, dropout=module.dropout)
                    vars(module).update(training=True, dropout=0.0)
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
        with contextlib.ExitStack() as stack:
            before, copies, swapped = self.read(), {}, False
            for slot, (module, holder, key), array, own in zip(self.slots, self._places, arrays, before, strict=True):
                if slot.role == "state":
                    if id(array) not in copies:
                        copies[id(array)] = array.clone()
                    holder[key] = copies[id(array)]
                # A recurrent layer would repack its weights; `Substitution` reaches those without this.
                elif array is not own and not isinstance(module, nn.RNNBase):
                    if not swapped:
                        stack.callback(self._put_back, before, weights_only=True)
                    holder[key], swapped = array, True
            if compiling.is_tracing() and any(weight_writes.may_write(module) for _, module in self._layers):
                raise errors.Defeated("a trace would repeat the model's writes to its weights, unguarded")
            if run.sample is not None:
                self._keep_samples_apart(stack)
            if run.sample is not None or swapped or private.transforms_active():
                stack.callback(self._forget_tensors, [dict(vars(module)) for _, module in self._layers])
            if run.on_layer:
                for name, module in self._distinct_layers():
                    if run.hooks(name) and not isinstance(module, torch.jit.ScriptModule):
                        stack.enter_context(module.register_forward_hook(functools.partial(run.on_layer, name)))
            yield Running(self._model, self._state)

    def _state(self) -> dict[int, Any]:
        places = enumerate(zip(self.slots, self._places, strict=True))
        return {i: holder[key] for i, (slot, (_, holder, key)) in places if slot.role == "state"}

    def _distinct_layers(self) -> list[tuple[str, Any]]:
        first: dict[int, tuple[str, Any]] = {}
        for name, module in self._layers:
            first.setdefault(id(module), (name, module))
        return list(first.values())

    def _keep_samples_apart(self, stack: contextlib.ExitStack) -> None:
        for name, module in self._layers:
            scripted = isinstance(module, torch.jit.ScriptModule)
            if not scripted and private.has_backward_hooks(module) and private.transforms_active():
                raise errors.Defeated(f"{name or 'the model'} has backward hooks, which vmap would skip")
            normalises = "BatchNorm" in module.original_name if scripted else isinstance(module, private.BatchNorm)
            if normalises and (module.training or getattr(module, "running_mean", True) is None):
                refuse = functools.partial(_refuse, name or type(module).__name__)
                stack.enter_context(refuse() if scripted else module.register_forward_pre_hook(refuse))

    def _forget_tensors(self, attributes: list[dict[str, Any]]) -> None:
        """A tensor that the pass left in an attribute, as weight norm does, belongs to a transform that has ended."""
        for (_, module), before in zip(self._layers, attributes, strict=True):
            now = vars(module)
            for key in [key for key, value in now.items() if value is not before.get(key) and torch.is_tensor(value)]:
                if key in before:
                    now[key] = before[key]
                else:
                    del now[key]


def _refuse(name: str, *hook_arguments: Any) -> Any:
    raise errors.batch_statistics(name)
