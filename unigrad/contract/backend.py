"""Arrays and autograd. Only `vjp` differentiates of necessity; the other transforms make calls fast."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from unigrad import memory
from unigrad.contract.taps import Convolution, Tap, Window
from unigrad.errors import Defeated, UnigradError, UnsupportedError

if TYPE_CHECKING:
    from unigrad.contract.module import Module
    from unigrad.grads import Grads

Array = Any
Arrays = list[Array]
Gradients = list[Array | None]
Watch = Callable[[Array], Array]

# `(primals, values, watch) -> (outputs, aux)`. `values` stand in for the variables; `aux` is not differentiated.
Differentiable = Callable[[Arrays, Arrays, Watch], tuple[Arrays, Arrays]]
# `(sample, values) -> (objective, aux)`. The objective is a vector: one loss, or K outputs for a Jacobian.
OneSample = Callable[[Arrays, Arrays], tuple[Array, Arrays]]
# `(arrays, values) -> arrays`
Stage = Callable[[Arrays, Arrays], Arrays]


class Pullback(ABC):
    """One recorded forward pass, which can be pulled through any number of times."""

    outputs: Arrays
    aux: Arrays

    @abstractmethod
    def pull(self, cotangents: Gradients) -> Gradients:
        """Gradients for the primals, the variables and the watched arrays, in that order.

        `None` is a zero among the cotangents, and "not reached" among the gradients, which are dense.
        Complex gradients follow the torch convention.
        """

    def pull_many(self, cotangents: Gradients) -> Gradients:
        """`pull`, vectorised over a leading axis of the cotangents."""
        raise Defeated("this backend cannot vectorise a backward pass")

    def check_linear(self) -> None:  # noqa: B027
        """Asked before `pull` is transposed. It raises if a user's rule makes `pull` no linear map."""

    def reaches(self) -> list[bool] | None:
        """A slower second opinion before `DisconnectedError`, for frameworks that report `round` as a cut."""
        return None


def pull_mapped(
    vmap: Callable[[Callable[[Arrays], Arrays], Arrays], Arrays],
    pull: Callable[[Gradients], Gradients],
    cotangents: Gradients,
) -> Gradients:
    """`pull_many`, from a vectoriser that takes no `None` in or out."""
    reached: list[bool] = []

    def pull_one(row: Arrays) -> Arrays:
        remaining = iter(row)
        gradients = pull([None if cotangent is None else next(remaining) for cotangent in cotangents])
        reached[:] = [gradient is not None for gradient in gradients]
        return [gradient for gradient in gradients if gradient is not None] or [row[0]]

    stacked = iter(vmap(pull_one, [cotangent for cotangent in cotangents if cotangent is not None]))
    return [next(stacked) if hit else None for hit in reached]


class Preserved(ABC):
    """Weights that can be put back as they were. That also happens when the `cleanup` block they were made in ends."""

    def watching(self) -> AbstractContextManager[Any]:
        """Held around each forward pass."""
        return nullcontext()

    @abstractmethod
    def changed(self) -> dict[int, Array]:
        """Copies of the new values, by position."""

    @abstractmethod
    def restore(self) -> None: ...


class Backend(ABC):
    """One framework. The core falls back from an optional method on any exception; `Defeated` says why."""

    name: str
    framework: ModuleType
    xp: Any  # The array API subset in docs/architecture.md.
    immutable = False  # Whether parameters are values in a nest, with no identity, as in JAX.
    fills_host_buffers = False  # Whether its kernels put huge results in a `host.buffer`, outside compiled code.

    # Arrays

    @abstractmethod
    def is_array(self, value: object) -> bool: ...

    @abstractmethod
    def dtype(self, array: Array) -> str:
        """The NumPy name, such as "float32", "bfloat16" or "int64"."""

    def shape(self, array: Array) -> tuple[int, ...]:
        return tuple(array.shape)

    @abstractmethod
    def device(self, array: Array) -> Hashable:
        """What `xp.zeros(device=...)` takes to put a new array beside this one."""

    @abstractmethod
    def cast(self, array: Array, dtype: str) -> Array:
        """Differentiable, and the array itself if it has that dtype."""

    @abstractmethod
    def from_numpy(self, array: np.ndarray, dtype: str, like: Array | None) -> Array:
        """On the device of `like`. It may share memory; `array` may be read-only or have any strides."""

    @abstractmethod
    def to_numpy(self, array: Array) -> np.ndarray:
        """It may share memory. bfloat16 becomes float32."""

    def part(self, array: Array, axis: int, start: int, stop: int) -> Array:
        """A slice of one axis, which may be spread over devices."""
        return array[(slice(None),) * axis + (slice(start, stop),)]

    def is_concrete(self, array: Array) -> bool:
        """Whether the values can be read now: false under `vmap`, `tap`, `compile` and native tracing."""
        return True

    def detach(self, array: Array) -> Array:
        """An input without the history that the caller recorded for it. It may share memory."""
        return array

    def protect(self, array: Array, graph: bool) -> Array:
        """A copy that a model may write to, with the original's history only if `graph`."""
        return array

    def release(self, arrays: Arrays, graph: bool) -> Arrays:
        """The arrays as a caller gets them: finished, sharing no memory, and with history only if `graph`."""
        return arrays

    def capacity(self, like: Array) -> int:
        """Bytes of memory on the device of `like`."""
        return memory.host_capacity()

    def open_nest(self, value: object) -> tuple[Sequence[str], list[Any], Any] | None:
        """The keys, children and a hashable `.unflatten(children)` of a container of the framework's own."""
        return None

    # Models

    @abstractmethod
    def adapt(self, value: object, like: Array | None) -> Module | None:
        """The adapter of a model, or of a parameter object that is no array. `like` is an input."""

    def adapt_function(self, function: Callable[..., Any]) -> Module | None:
        """An adapter without slots for layers that only show while `function` runs, as in Flax Linen."""
        return None

    def is_frozen(self, array: Array, name: str) -> bool:
        """Whether an array that stands bare in `Functional` is marked as not trainable."""
        return False

    def is_argument(self, parameter: Any) -> bool:
        """Whether the caller's own trace got this parameter as an argument, and will run with others in its place."""
        return False

    def write(self, array: Array, value: Array) -> Array:
        """Set a bare parameter and return it, or its replacement where it is immutable."""
        return value

    def snapshot(self, array: Array) -> Array:
        """A parameter's value, which later writes to the parameter leave alone."""
        return self.protect(array, False)

    def preserve(self, weights: Arrays, graph: bool) -> Preserved | None:
        """For frameworks in which a pass can write to a weight's memory. `graph` is as in `vjp`."""
        return None

    def store(self, parameter: Any, gradient: Array) -> None:
        """Put a copy of the gradient where a native optimiser reads it. `parameter` is a `Slot.origin`."""
        raise UnsupportedError(
            f".store() writes gradient buffers, and {self.name} has none. Pass .tree() to the optimiser."
        )

    def wrap_grads(self, grads: Grads) -> Grads:
        """The result in a form that the framework's compiled functions can return."""
        return grads

    def reduce(self, value: object) -> Any:
        """As `Pickler.reducer_override`, for parts of a model that would not reach a Ray worker by themselves."""
        return NotImplemented

    # Autograd

    def scope(self, double: bool) -> AbstractContextManager[Any]:
        """Held around a whole call, and re-entrant. `double` asks for float64 to be available."""
        return nullcontext()

    def beside(self, like: Array) -> AbstractContextManager[Any]:
        """Held around a call's work, for frameworks whose operations do not follow their inputs' device."""
        return nullcontext()

    def traceable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A user's function, as the compiler around this call would have rewritten it."""
        return function

    def transforming(self) -> bool:
        """Whether a native transform or tape around this call will differentiate its result."""
        return False

    def translate(self, error: Exception) -> UnigradError | None:
        """unigrad's error for a native one that means a trip through NumPy or a missing derivative."""
        return None

    @abstractmethod
    def vjp(
        self, fn: Differentiable, primals: Arrays, variables: Arrays, *, graph: bool, watching: bool = False
    ) -> Pullback:
        """Record `fn`, whatever the framework's gradient mode.

        A primal counts only through the stand-in that `fn` is given, which `fn` does not write to.
        A variable, frozen or not, counts wherever it is used, also through a closure; its stand-in may be itself.
        With `watching`, `fn` passes arrays through `watch` to get their gradients too, and may write to neither.
        With `graph`, the outputs and the gradients stay differentiable.
        """

    def jvp(
        self, fn: Differentiable, primals: Arrays, variables: Arrays, tangents: Gradients, *, many: bool
    ) -> tuple[Arrays, Arrays, Gradients]:
        """Outputs, aux and pushed tangents (`None`: not reached). `many` maps the tangents' leading axis.

        It must agree with `vjp`, in its random draws too. Without it the core transposes a pullback.
        """
        raise Defeated("this backend has no forward mode")

    def vmap(self, fn: Callable[[Arrays], Arrays], batch: Arrays) -> Arrays:
        """Map the leading axis, with separate random draws. `vjp` can differentiate the result."""
        raise Defeated("this backend has no vectoriser")

    def tap(
        self,
        fn: OneSample,
        batch: Arrays,
        variables: Arrays,
        *,
        rules: bool,
        graph: bool,
        afford: Callable[[int], None],
    ) -> tuple[list[list[Tap]], Array, Arrays]:
        """Vectorise `fn` over the leading axis of `batch`, and pull back each element of its objective.

        Returns, for each variable, taps whose sum is its gradient (none if it is not reached), then the stacked
        objectives and aux. A use that no rule covers, and every use if not `rules`, is a `Direct` tap:
        call `afford(position of the variable)` before spending the memory on it.
        """
        raise Defeated("this backend has no vectoriser")

    def prefers_loop(self, samples: int) -> bool:
        """Whether a direct call on so few samples is faster as a loop than through `tap` or `vmap`."""
        return False

    def compile(self, fn: Stage, arrays: Arrays, variables: Arrays) -> Stage:
        """A function of `(arrays, variables)` with these shapes that does what `fn` does, without its Python.

        Variables count as in `vjp`, and have their current values on each call. If this or the first call
        raises, the core runs `fn` directly from then on. A later call raises `Defeated` to have just itself run so.
        """
        raise Defeated("this backend has no compiler")

    def repeat_where(self, mask: Array, body: Callable[[Array, Arrays], Arrays], carry: Arrays) -> Arrays:
        """`carry = body(index, carry)` for each true entry of a vector, whose index is an int32 array of shape (1,).

        Where the mask cannot be read, this runs `body` for the false entries too. A compiled branch spares that.
        """
        xp, size, readable = self.xp, self.shape(mask)[0], self.is_concrete(mask)
        for i in np.flatnonzero(self.to_numpy(mask)).tolist() if readable else range(size):
            new = body(xp.arange(i, i + 1, dtype=xp.int32, device=self.device(mask)), carry)
            carry = new if readable else [xp.where(mask[i : i + 1], a, b) for a, b in zip(new, carry, strict=True)]
        return carry

    # Kernels of the losses and the factored path

    def full_precision(self) -> AbstractContextManager[Any]:
        """Within it, products keep all of their dtype's precision, whatever TF32 or mixed precision is on."""
        return nullcontext()

    @abstractmethod
    def log_softmax(self, array: Array) -> Array:
        """Over the last axis of a matrix."""

    def cross_entropies(self, logits: Array, labels: Array) -> Array:
        """`(N, C), (N,) -> (N,)`. A label out of range must not raise; its row's value is not used."""
        xp = self.xp
        places = xp.reshape(xp.clip(self.cast(labels, "int32"), 0, self.shape(logits)[1] - 1), (-1, 1))
        return -xp.reshape(xp.take_along_axis(self.log_softmax(logits), places, axis=1), (-1,))

    def squared_norms(self, matrix: Array) -> Array:
        """Of each row. Worth replacing if the framework can skip the temporary array."""
        if self.dtype(matrix).startswith("complex"):
            return self.xp.sum(self.xp.real(matrix * self.xp.conj(matrix)), axis=1)
        return self.xp.sum(matrix * matrix, axis=1)

    def outer_product(self, rows: Array, columns: Array) -> Array:
        """`(N, T, R), (N, T, C) -> (N, R, C)`, summed over T. Often huge: see `host.buffer`."""
        return self.xp.matmul(self.xp.matrix_transpose(rows), columns)

    def scatter_rows(self, indices: Array, rows: Array, size: int) -> Array:
        """`(N, T), (N, T, C) -> (N, size, C)`: each row added at its index. Needed for `Lookup` taps."""
        raise NotImplementedError

    def patches(self, images: Array, window: Window) -> Array:
        """What each position of a convolution sees. Needed for `Convolution` taps.

        `(N, *space, C) -> (N, positions, kernel * C)` if channels come last,
        else `(N, C, *space) -> (N, C * kernel, positions)`.
        """
        raise NotImplementedError

    def kernel_gradients(self, tap: Convolution) -> Array | None:
        """Each sample's whole kernel gradient, `(B, ...)`, where a native way beats patches. K is 1."""
        return None
