"""Hold every call against a native loop and against finite differences, whatever the framework."""

from abc import ABC, abstractmethod

import numpy as np
from scipy.special import log_softmax, softmax

import unigrad as ug

CLASSES = 3


class Native(ABC):
    """A classifier with its framework's own autograd. `inputs` is a tuple whose first array is floating."""

    model: object  # what unigrad is given
    step = 1e-9  # for finite differences; small, so that few units cross a kink

    @abstractmethod
    def array(self, values): ...

    @abstractmethod
    def pullback(self, inputs, cotangent):
        """NumPy gradients of the first input, then of each parameter, for `cotangent(logits)`."""

    @abstractmethod
    def in_order(self, grads):
        """The entries of a `Grads`, in the order of `pullback`."""

    @abstractmethod
    def logits64(self, inputs, shifts):
        """The logits in float64, with `shifts` added to the parameters."""


def to_numpy(array):
    return array.asnumpy() if hasattr(array, "asnumpy") else np.asarray(array)


def norm(arrays):
    return np.sqrt(sum(np.square(array, dtype=float).sum() for array in arrays))


def assert_close(got, wanted, tolerance=1e-3):
    """Each array in the L2 norm. One that is zero but for rounding is judged against the size of them all."""
    scale = norm(wanted)
    assert 0 < scale < np.inf
    for index, (a, b) in enumerate(zip(map(to_numpy, got), wanted, strict=True)):
        assert a.shape == b.shape, index
        error = norm([a - b]) / (norm([b]) + 1e-3 * scale)
        assert error < tolerance, f"array {index} of shape {a.shape} is off by {error:.1e}"


def check_every_call(native, *inputs):
    count = len(inputs[0])
    labels = np.arange(count, dtype=np.int32) % CLASSES
    one_hot = np.eye(CLASSES, dtype=np.float32)
    samples = [tuple(array[i : i + 1] for array in inputs) for i in range(count)]
    rows = [
        native.pullback(sample, lambda logits, label=label: softmax(logits, -1) - one_hot[label])
        for sample, label in zip(samples, labels, strict=True)
    ]
    input_rows, *param_rows = map(np.stack, zip(*rows, strict=True))
    call = (native.model, tuple(map(native.array, inputs)), native.array(labels))

    input_grad = to_numpy(ug.input_grad(*call, loss="cross_entropy", wrt=0))
    assert_close([input_grad], [input_rows[:, 0] / count])
    param_grads = [to_numpy(grad) for grad in native.in_order(ug.param_grad(*call, loss="cross_entropy"))]
    assert_close(param_grads, [row.mean(0) for row in param_rows])
    assert_close(native.in_order(ug.per_sample_grad(*call, loss="cross_entropy")), param_rows)
    norms = np.array([norm(row[1:]) for row in rows])
    assert_close([ug.per_sample_norm(*call, loss="cross_entropy")], [norms])
    blocks = [[native.pullback(sample, lambda _, e=e: e[None])[0][0] for e in one_hot] for sample in samples]
    assert_close([ug.jacobian(*call[:2], wrt=0, batched=True)], [np.array(blocks)])

    # The framework's own gradient can be wrong too. Along a standard normal direction, an error in the
    # gradient shows at about its L2 size.
    rng = np.random.default_rng(0)
    along_input, *along_params = (rng.standard_normal(grad.shape) for grad in [input_grad, *param_grads])

    def loss(input_step, param_step):
        moved = (inputs[0] + input_step * along_input, *inputs[1:])
        logits = native.logits64(moved, [param_step * direction for direction in along_params])
        return -log_softmax(logits, -1)[np.arange(count), labels].mean()

    step = native.step
    slope = (loss(step, 0) - loss(-step, 0)) / (2 * step)
    assert abs(slope - np.vdot(input_grad, along_input)) < 1e-2 * norm([input_grad])
    slope = (loss(0, step) - loss(0, -step)) / (2 * step)
    assert abs(slope - sum(map(np.vdot, param_grads, along_params))) < 1e-2 * norm(param_grads)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def by_parameter(grads, parameters):
    """The gradients of these native parameters, from the pairs of `Grads.tree()`."""
    found = {id(parameter): grad for grad, parameter in grads.tree()}
    assert len(found) == len(parameters)
    return [found[id(parameter)] for parameter in parameters]
