"""Records the operators of one real run as a graph, and keeps its values from the code that is run.

That code gets tensors without memory. So a value can reach Python, or a kernel that goes past the dispatcher, only
through the tracer, which refuses it. The graph therefore holds for any values.
"""

import contextlib
import operator
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import torch

from unigrad.contract.backend import Arrays
from unigrad.errors import Defeated
from unigrad_torch import private, settings
from unigrad_torch.autograd import substituted
from unigrad_torch.simplify import simplify

aten = torch.ops.aten
current: ContextVar["Tracer | None"] = ContextVar("tracer", default=None)

# They answer in Python values, from shapes and settings alone.
_QUESTIONS = {"is_same_size", "_fused_sdp_choice", "_has_same_storage_numel", "_debug_has_internal_overlap"}
_PRODUCTS = (aten.mm.default, aten.bmm.default)


class Traced(private.Shell):
    def __init__(self, value: Any) -> None:
        self.value = value

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For one that outlives its trace in a graph that the model keeps."""
        args, kwargs = substituted((args, kwargs or {}), _value)
        return func(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.value)


def _value(argument: Any) -> Any:
    return argument.value if type(argument) is Traced else argument


def _tensors(nest: Any) -> Arrays:
    found: Arrays = []
    substituted(nest, lambda leaf: found.append(leaf) if isinstance(leaf, torch.Tensor) else None)
    return found


class Tracer(private.DispatchMode):
    def __init__(self, arrays: Arrays, variables: Arrays) -> None:
        super().__init__()
        self._graph = torch.fx.Graph()
        self._attributes: dict[str, Any] = {}
        self._nodes: dict[int, Any] = {}  # Of traced tensors, by id.
        self._made: list[weakref.ref[Any]] = []
        self._plain: dict[int, tuple[Any, Any]] = {}  # The others are held too, so that no id is used again.
        self._constants: set[Any] = set()  # Storages that are the same in every run.
        self._variables = set(map(private.storage_id, variables)) - {None}
        self._refusal: str | None = None
        self._devices = {torch.device("cpu"), *(x.device for x in (*arrays, *variables) if not x.is_meta)}
        self._random_state, self._drew = self._read_random_state(), False
        self._reduced = settings.reduced_matmuls()
        self.arrays = [self._traced(x, self._graph.placeholder(f"array{i}")) for i, x in enumerate(arrays)]
        for i, variable in enumerate(variables):  # They stay as they are, since closures hold them too.
            self._note(variable, self._graph.placeholder(f"variable{i}"))

    def refuse(self, reason: str) -> NoReturn:
        self._refusal = reason  # The model may catch the error.
        raise Defeated(reason)

    def read(self, tensor: Any) -> Any:
        """The plain tensor, for Python to read."""
        if not self._is_constant(_value(tensor)):
            self.refuse("a value that leaves torch would be fixed at the trace")
        return _value(tensor)

    def finish(self, results: Arrays) -> tuple[Any, Arrays]:
        """The graph, and the values of this run."""
        if self._refusal:
            raise Defeated(self._refusal)
        if self._drew:
            self._require_same_stream(self._read_random_state())
        self._graph.output(list(map(self._node, results)))
        simplify(self._graph)
        return torch.fx.GraphModule(self._attributes, self._graph), [_value(result).detach() for result in results]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (args, kwargs or {})
        args, kwargs = substituted(given, _value)
        if func.namespace == "profiler" or func.overloadpacket.__name__ in _QUESTIONS:
            return func(*args, **kwargs)
        operands = _tensors(given)
        written = private.written_arguments(func, args, kwargs)
        if not self._variables.isdisjoint(map(private.storage_id, written)):
            self.refuse("the model writes to a weight")
        random = torch.Tag.nondeterministic_seeded in func.tags
        constant = func is aten.lift_fresh.default or (
            not random and all(self._is_constant(_value(x)) for x in operands)
        )
        if not constant and _shape_depends_on_values(func, args):
            self.refuse(f"the shape of {func} depends on values")
        if func is aten.lift_fresh.default:
            func = aten.lift_fresh_copy.default  # A later write must not reach the graph's own tensor.
        result = self._draw(func, args, kwargs) if random else func(*args, **kwargs)
        outputs = _tensors(result)
        if result is not None and not outputs and not isinstance(result, list | tuple):
            return result if constant else self.refuse(f"the result of {func} would be fixed at the trace")
        for tensor in (*outputs, *written):
            if tensor.layout is torch.strided:
                (self._constants.add if constant else self._constants.discard)(tensor.untyped_storage())
        node = self._graph.call_function(self._precise(func), *substituted(given, self._node))
        changed = {id(_value(x)): x for x in operands if any(_value(x) is own for own in written)}
        return self._outputs(result, node, changed)

    def _precise(self, func: Any) -> Any:
        """A product that is made in full precision, against the settings around the trace, stays so."""
        return _precise_product if self._reduced and func in _PRODUCTS and not settings.reduced_matmuls() else func

    def _outputs(self, result: Any, node: Any, changed: dict[int, Any]) -> Any:
        if type(result) in (tuple, list):
            items = [self._graph.call_function(operator.getitem, (node, i)) for i in range(len(result))]
            return type(result)(self._outputs(*pair, changed) for pair in zip(result, items, strict=True))
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) not in changed:
            return self._traced(result, node)
        tensor = self._note(changed[id(result)], node)
        if tensor is not result and _geometry(tensor) != _geometry(result):
            with private.no_dispatch_modes():
                tensor.as_strided_(*_geometry(result))
        return tensor

    def _traced(self, value: Any, node: Any) -> Any:
        if value.layout is torch.strided:
            self._made.append(weakref.ref(value := Traced(value)))
        return self._note(value, node)

    def release(self) -> None:
        """Turn what the model has kept, as in a cache, into plain tensors."""
        while self._made:
            if (tensor := self._made.pop()()) is not None and not tensor.requires_grad:
                with contextlib.suppress(RuntimeError):  # A graph holds it too.
                    torch.utils.swap_tensors(tensor, tensor.value.detach())

    def _note(self, tensor: Any, node: Any) -> Any:
        value = _value(tensor)
        strides = value.stride() if value.layout is torch.strided else (0,) * value.ndim
        node.meta["val"] = torch.empty_strided(value.shape, strides, dtype=value.dtype, device="meta")
        if tensor is value:
            self._plain[id(tensor)] = tensor, node
        else:
            self._nodes[id(tensor)] = node
        return tensor

    def _node(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        if type(argument) is Traced and id(argument) in self._nodes:
            return self._nodes[id(argument)]
        tensor = _value(argument)
        if id(tensor) not in self._plain:  # From outside, so each run reads it anew.
            name = f"tensor{len(self._attributes)}"
            self._attributes[name] = tensor
            self._note(tensor, self._graph.get_attr(name))
        return self._plain[id(tensor)][1]

    def _is_constant(self, tensor: Any) -> bool:
        return tensor.layout is torch.strided and tensor.untyped_storage() in self._constants

    def _draw(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            self.refuse("the model draws from a generator of its own")
        before, result = self._read_random_state(), func(*args, **kwargs)
        after = self._read_random_state()
        if after != before:
            self._require_same_stream(before)
            self._random_state, self._drew = after, True
        return result

    def _require_same_stream(self, state: list[bytes]) -> None:
        if state != self._random_state:
            self.refuse("the random state is set between draws, as checkpointing does to repeat a dropout mask")

    def _read_random_state(self) -> list[bytes]:
        with private.no_function_modes(), private.no_transforms():
            states = [
                torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
                for device in self._devices
            ]
            return [state.numpy().tobytes() for state in states]


def _geometry(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _shape_depends_on_values(func: Any, args: Any) -> bool:
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in func.tags


def _precise_product(a: Any, b: Any) -> Any:
    with settings.FullPrecision():
        return a @ b
