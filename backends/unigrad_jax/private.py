"""Every use of an API that JAX does not promise to keep. Each has a test in tests/jax_backend/test_private.py."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import config, mesh
from jax._src.core import ShardingTypeError as ShardingTypeError
from jax._src.core import trace_ctx
from jax._src.interpreters import batching
from jax.extend import core, linear_util
from jax.interpreters import ad

from unigrad import cleanup
from unigrad.contract.backend import Array

with jax.core.eval_context(), core.take_current_trace() as _top:
    _EVALUATION = _top


def current_trace() -> Any:
    return trace_ctx.trace


def is_transformed() -> bool:
    return current_trace() is not _EVALUATION


def untransformed() -> Any:
    """`jax.core.eval_context` is a generator, which would set a dead trace when it is collected after an interrupt."""
    return core.set_current_trace(_EVALUATION)


_MESHES = config if hasattr(config, "device_context") else mesh  # JAX 0.11 moved them.
_SETTINGS = (
    config.enable_x64,
    config.disable_jit,
    config.default_matmul_precision,
    _MESHES.abstract_mesh_context_manager,
    _MESHES.device_context,
)


def keep_thread_state() -> None:
    """Put the trace and the settings back as the block ends. JAX's `with` blocks lose them to an interrupt."""
    cleanup.later(_restore, trace_ctx.trace, trace_ctx.axis_env, [setting.get_local() for setting in _SETTINGS])


def _restore(trace: Any, axes: Any, values: Sequence[Any]) -> None:
    trace_ctx.set_trace(trace)
    trace_ctx.set_axis_env(axes)
    for setting, value in zip(_SETTINGS, values, strict=True):
        setting.set_local(value)


def disable_jit() -> None:
    """Until the block ends."""
    cleanup.later(config.disable_jit.set_local, config.disable_jit.get_local())
    config.disable_jit.set_local(True)


def copy_in_own_trace(array: Array) -> Array:
    """A copy that is valid wherever the array is, whatever trace is current."""
    with core.set_current_trace(array._trace if isinstance(array, jax.core.Tracer) else _EVALUATION):
        return jnp.array(array)


class Interceptor(jax.core.Trace):
    """Sees each operation while it is the current trace, and hands it on to the trace that was current before.

    JAX's public way to rewrite a function goes through a jaxpr, which forbids Python branches on values.
    """

    def __init__(self) -> None:
        super().__init__()
        self.parent_trace = current_trace()
        self.requires_low = False

    def operands(self, values: Sequence[Any]) -> list[Any]:
        """What an operation gets in place of these values."""
        return list(values)

    def result(self, value: Any) -> Any:
        """What the function gets in place of an operation's result."""
        return value

    def body(self, function: Callable[..., Any], operands: Sequence[Any]) -> Callable[..., Any]:
        """What runs in place of a custom derivative's or a `shard_map`'s function, which this trace does not see."""
        return function

    def active(self) -> Any:
        return core.set_current_trace(self)

    def activate(self) -> None:
        """Until the block ends. A generator must use this, as an interrupt may end it long after the call."""
        cleanup.later(trace_ctx.set_trace, trace_ctx.trace)
        trace_ctx.set_trace(self)

    def suspended(self) -> Any:
        return core.set_current_trace(self.parent_trace)

    def process_primitive(self, primitive: Any, values: Sequence[Any], params: dict[str, Any]) -> Any:
        values = self.operands(values)
        result = primitive.bind_with_trace(self.parent_trace, values, list(map(jax.typeof, values)), params)
        return self._leave(result) if primitive.multiple_results else self.result(result)

    def stage_value(self, value: Any) -> Any:
        return self.parent_trace.stage_value(*self.operands([value]))

    def cur_qdd(self, value: Any) -> Any:
        return self.parent_trace.cur_qdd(value)

    def process_call(self, primitive: Any, function: Any, values: Any, params: Any) -> Any:
        return self._leave(self.parent_trace.process_call(primitive, *self._enter([function], values), params))

    def process_custom_jvp_call(self, primitive: Any, function: Any, jvp: Any, values: Any, **params: Any) -> Any:
        entered = self._enter([function, jvp], values)
        return self._leave(self.parent_trace.process_custom_jvp_call(primitive, *entered, **params))

    def process_custom_vjp_call(self, primitive: Any, *arguments: Any, **params: Any) -> Any:
        *functions, values = arguments
        entered = self._enter(functions, values)
        return self._leave(self.parent_trace.process_custom_vjp_call(primitive, *entered, **params))

    def process_shard_map(self, primitive: Any, function: Any, values: Any, **params: Any) -> Any:
        return self.parent_trace.process_shard_map(
            primitive, self.body(function, values), self.operands(values), **params
        )

    def _enter(self, functions: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        bodies = [linear_util.wrap_init(self.body(f.call_wrapped, values), debug_info=f.debug_info) for f in functions]
        return [*bodies, self.operands(values)]

    def _leave(self, results: Sequence[Any]) -> list[Any]:
        return list(map(self.result, results))


def linear_part(pull: Any) -> tuple[Any, Sequence[bool]]:
    """The jaxpr that a `jax.vjp` transposes, and which outputs it leaves out as constant.

    The gradients alone show zeros for a cut and for a dead ReLU alike.
    """
    return pull.jaxpr, pull.fun.args[1]


def scan_layout(params: Any) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many after them are carried."""
    if "num_carry" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def no_cotangent(output: Array) -> Any:
    """A zero that is never multiplied, so that it cannot turn an unused output's infinity into NaN."""
    return ad.Zero(jax.typeof(output).to_ct_aval())


def has_tangent(output: Array) -> bool:
    """Inside `jax.jvp`: whether the output depends on its primals."""
    return type(current_trace().to_primal_tangent_pair(output)[1]) is not ad.Zero


def outside_vmap(function: Callable[..., Any], trees: Sequence[Any], base: Any) -> Any:
    """`function(*trees)` on whole batches, from inside any `jax.vmap` that began after the trace `base`.

    A hook cannot otherwise hand on the activation of a one-sample model.
    """
    trace = current_trace()
    if trace is base or not isinstance(trace, batching.BatchTrace):
        return function(*trees)

    def whole(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        value, axis = trace.to_batch_info(leaf)
        if axis is None:
            return jnp.broadcast_to(value, (trace.axis_data.size, *value.shape))
        return jnp.moveaxis(value, axis, 0)

    with core.set_current_trace(trace.parent_trace):
        result = outside_vmap(function, jax.tree.map(whole, trees), base)
    return jax.tree.map(lambda x: batching.BatchTracer(trace, x, 0) if isinstance(x, jax.Array) else x, result)


# Where a Variable keeps its array. Every way to read one goes through it.
NNX_VALUE, KERAS_VALUE = "_raw_value", "_value"

# What NNX keeps on each object beside the user's attributes.
NNX_BOOKKEEPING = ("_pytree__state", "_pytree__nodes")


def blank_nnx_copy(node: Any) -> Any:
    """A shallow copy that may be changed under the current trace. `nnx.clone` takes several times as long."""
    copy = object.__new__(type(node))
    vars(copy).update(vars(node), _pytree__state=type(node._pytree__state)())
    return copy


def intercept_linen(interceptor: Callable[..., Any]) -> None:
    """`linen.intercept_methods` until the block ends, whose own ending an interrupt can skip."""
    stack = sys.modules["flax.linen.module"]._global_interceptor_stack._storage
    cleanup.later(stack.__delitem__, slice(len(stack), None))
    stack.append(interceptor)


# The modules that define Equinox's wrappers (bound methods, `filter_vmap`), and the fields that hold the wrapped model.
EQUINOX_INTERNALS = "equinox._"
EQUINOX_WRAPPED = ("__self__", "_fun")


def is_filter_jit(node: Any) -> bool:
    return type(node).__module__ == "equinox._jit"
