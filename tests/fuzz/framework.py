"""What a backend supplies to the fuzzer: blocks to build models from, and the native gradient."""

import enum
import importlib
from collections.abc import Callable
from typing import NamedTuple

import unigrad as ug

CLASSES = 3
TOKENS = 7  # Token 0 is padding.


class Trait(enum.Flag):
    """What a block means for the calls that are defined on it, and for the refusals that the manual allows."""

    NONE = 0
    LOOPS = enum.auto()  # Cannot be vectorised, so a named method may refuse.
    FIRST_ORDER = enum.auto()  # Has no second derivative, so `hvp` and forward mode may refuse.
    SURROGATE = enum.auto()  # Its gradient is by design not its derivative, so there is no Hessian.
    WRITES = enum.auto()  # Writes to its weights, so there is no Hessian in them.
    BATCH_STATISTICS = enum.auto()  # Mixes the samples in training mode, so per-sample calls must refuse.
    DROPOUT = enum.auto()  # Is random in training mode, where no two passes agree.


class Block(NamedTuple):
    """`build(width, **options)` gives a layer from `(h, ids)` to an array shaped like `h`: `(B, steps, width)`.

    Where the framework's own derivative is missing or wrong, `build` also takes `twin`. The twin computes the
    same function from plainer operators, and finite differences vouch for its gradient.
    """

    build: Callable
    traits: Trait
    choices: dict


class Blocks(dict):
    def add(self, traits=Trait.NONE, **choices):
        """Registers a block, with the values that each of its options may take."""

        def register(build):
            self[build.__name__] = Block(build, traits, choices)
            return build

        return register


class Framework:
    blocks: Blocks
    losses: dict  # Native loss objects, by the name of the formula in `losses.py` that each computes.
    compilers = (False,)  # The values of `Case.compiled`: ways in which the model itself is compiled.
    jits = (None,)  # Wrappers that compile a function, for calls inside the user's own compiled code.
    seeds_per_shape = 1

    def __init__(self, device):
        self.device = device

    def build(self, case, dtype):
        """The model in inference mode, called as `model(x, ids)`. Its first layer, `entry`, negates `x`."""
        raise NotImplementedError

    def variables(self, model):
        """The parameters and the floating state, as two lists in a fixed order."""
        raise NotImplementedError

    def assign(self, variable, value):
        raise NotImplementedError

    def freeze(self, parameter):
        """Returns whether the framework can: NNX has no frozen `Param`."""
        return False

    def flags(self, model):
        """All else that a call must leave alone, in a form that compares with `==`."""
        raise NotImplementedError

    def array(self, value):
        raise NotImplementedError

    def numpy(self, array):
        """A copy of an array or a variable."""
        raise NotImplementedError

    def vjp(self, model, x, ids, training):
        """The output, and a function from its cotangent to the gradients of `x` and then of each parameter.

        Takes and gives NumPy arrays, with `None` for a gradient that the framework does not give.
        """
        raise NotImplementedError

    def second_derivative(self, model, x, ids, training, cotangent, direction):
        """The derivatives of `vjp`'s gradients times `direction`: in `x`, each parameter and the cotangent, or `None`.

        Only their rounding errors are used, so where a framework lacks many of them, they are unigrad's.
        """
        parameters, ids, direction = self.variables(model)[0], self.array(ids), list(map(self.array, direction))

        def slope(net, x, cotangent):
            options = {"cotangent": cotangent, "training": training}
            grads = [ug.input_grad(net, (x, ids), wrt=0, **options), *in_order(net, (x, ids), **options)]
            return sum(ug.namespace(x).sum(g * own) for g, own in zip(grads, direction, strict=True))

        def in_order(net, inputs, **options):
            found = {id(p): g for g, p in ug.param_grad(net, inputs, params="*", **options).tree()}
            return [found[id(p)] for p in parameters]

        outer, inputs = ug.Functional(slope, model), (self.array(x), self.array(cotangent))
        try:
            of_x, of_cotangent = ug.input_grad(outer, inputs)
            return list(map(self.numpy, (of_x, *in_order(outer, inputs), of_cotangent)))
        except ug.UnsupportedError:
            return None

    def rounded_cotangent(self, case, output, targets):
        """That of the case's native loss in float32, if its kernel is right but rounds more than NumPy does."""
        return None


def load(backend, device="cpu"):
    return importlib.import_module(f"tests.fuzz.{backend}_models").Native(device)


def forward(case, tower, x, ids, concat):
    """The tower's output, or for pairs the difference between its two outputs, which a twin gives one after another."""
    if not case.pairs:
        return tower(x, ids)
    if case.pairs == "twice":
        both = concat([tower(x[:, 0], ids), tower(x[:, 1], ids)])
    else:
        both = tower(concat([x[:, 0], x[:, 1]]), concat([ids, ids]))
    return both if case.twin else both[: x.shape[0]] - both[x.shape[0] :]
