"""What a backend reports of one use of a parameter in a vectorised one-sample call.

`a` is the operation's other operand, `(B, *its shape in one sample)`, and `g` the cotangent of its output,
`(B, K, *its shape in one sample)`, for the K elements of the objective. Rules are for real dtypes only.
"""

import itertools
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

Array = Any


class Direct(NamedTuple):
    """The gradient itself, `(B, K, *shape)`: the general path, and the cheapest for scales and biases."""

    g: Array


class Contraction(NamedTuple):
    """`einsum(equation, a, weight)`, where `weight` is the parameter or a reshape of it.

    For a transposed parameter, order the weight's labels as the parameter stores them.
    """

    a: Array
    g: Array
    equation: str  # From `contraction_equation`.


class Lookup(NamedTuple):
    """`parameter[a]` along the first axis. Indices are in range; a row that gets no gradient has zeros in `g`."""

    a: Array
    g: Array


class Window(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]  # Zeros before and after each axis.
    groups: int
    # Images (N, *space, C) with a kernel (*kernel, C / groups, O), or (N, C, *space) with (O, C / groups, *kernel).
    channels_last: bool

    def slices(self, space: Sequence[int]) -> list[tuple[slice, ...]]:
        """For each place in the kernel, the part of a padded image of this size that it meets."""
        axes = zip(space, self.kernel, self.stride, self.dilation, strict=True)
        by_axis = [[slice(i * d, length - (k - 1 - i) * d, s) for i in range(k)] for length, k, s, d in axes]
        return list(itertools.product(*by_axis))


class Convolution(NamedTuple):
    """A convolution whose kernel is the parameter or a reshape of it."""

    a: Array
    g: Array
    window: Window


Tap = Direct | Contraction | Lookup | Convolution


class View(NamedTuple):
    """`parameter.reshape(shape).transpose(axes)`, as a backend follows it to an operation."""

    position: int  # Among the variables.
    parameter: Any  # Whatever has its shape and dtype.
    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @classmethod
    def whole(cls, position: int, parameter: Any) -> "View":
        return cls(position, parameter, (), ()).reshaped(parameter.shape)

    @property
    def in_order(self) -> bool:
        return self.axes == tuple(range(len(self.axes)))

    @property
    def as_stored(self) -> bool:
        """Then its rows are the parameter's."""
        return self.in_order and self.shape == tuple(self.parameter.shape)

    def reshaped(self, shape: Sequence[int]) -> "View":
        """Only for a view that is in order."""
        return self._replace(shape=tuple(shape), axes=tuple(range(len(shape))))

    def equation(self, equation: str, a: Sequence[int]) -> str | None:
        """`contraction_equation` for an einsum of an `a` of this shape with the view."""
        explicit = contraction_equation(equation, a, [self.shape[axis] for axis in self.axes])
        if explicit is None:
            return None
        left, labels, output = explicit.replace("->", ",").split(",")
        return f"{left},{''.join(labels[self.axes.index(axis)] for axis in range(len(labels)))}->{output}"


def matmul_equation(left: int, right: int, transposed: Sequence[bool] = (False, False)) -> str:
    """The einsum of a matrix product of these ranks. Leading axes broadcast, and a vector has no axis in the result."""
    lead = string.ascii_uppercase[: max(left, right, 2) - 2]
    operands = [
        "j" if rank == 1 else lead[len(lead) + 2 - rank :] + (labels[::-1] if flipped else labels)
        for rank, labels, flipped in zip((left, right), ("ij", "jk"), transposed, strict=True)
    ]
    return f"{','.join(operands)}->{lead}{'i' * (left > 1)}{'k' * (right > 1)}"


def contraction_equation(equation: str, a: Sequence[int], weight: Sequence[int]) -> str | None:
    """`"a,weight->output"` without its ellipsis, or `None` if a `Contraction` cannot stand for it."""
    operands, arrow, output = equation.replace(" ", "").partition("->")
    left, _, right = operands.partition(",")
    if not arrow or "." in right or "," in right:
        return None
    spare = string.ascii_letters.translate(dict.fromkeys(map(ord, equation)))
    leading = spare[: len(a) - len(left.replace("...", ""))] if "..." in left else ""
    left, output = left.replace("...", leading), output.replace("...", leading)
    if len(left) != len(a) or len(right) != len(weight) or len({*left}) < len(a) or len({*right}) < len(weight):
        return None
    sizes = dict(zip(left, a, strict=True))
    for label, size in zip(right, weight, strict=True):
        if sizes.get(label, size) != size or (label not in left and label not in output):
            return None
    return f"{left},{right}->{output}"
