"""What a backend reports of one use of a parameter in a vectorised one-sample call.

`a` is the operation's other operand, `(B, *its shape in one sample)`, and `g` the cotangent of its output,
`(B, K, *its shape in one sample)`, for the K elements of the objective. Rules are for real dtypes only.
"""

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


class Convolution(NamedTuple):
    """A convolution whose kernel is the parameter or a reshape of it."""

    a: Array
    g: Array
    window: Window


Tap = Direct | Contraction | Lookup | Convolution


def contraction_equation(equation: str, a: Sequence[int], weight: Sequence[int]) -> str | None:
    """`"a,weight->output"` without its ellipsis, or `None` if a `Contraction` cannot stand for it."""
    operands, arrow, output = equation.replace(" ", "").partition("->")
    left, _, right = operands.partition(",")
    if not arrow or "." in right or "," in right:
        return None
    spare = "".join(label for label in string.ascii_letters if label not in equation)
    leading = spare[: len(a) - len(left.replace("...", ""))] if "..." in left else ""
    left, output = left.replace("...", leading), output.replace("...", leading)
    if len(left) != len(a) or len(right) != len(weight) or len({*left}) < len(a) or len({*right}) < len(weight):
        return None
    sizes = dict(zip(left, a, strict=True))
    for label, size in zip(right, weight, strict=True):
        if sizes.get(label, size) != size or (label not in left and label not in output):
            return None
    return f"{left},{right}->{output}"
