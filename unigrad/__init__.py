"""One gradient API over PyTorch, TensorFlow, MXNet/Gluon and JAX."""

from unigrad.arguments.inputs import batch_axis
from unigrad.arguments.models import Functional
from unigrad.calls.gradients import input_grad, layer_grad, param_grad
from unigrad.calls.gram import grad_gram
from unigrad.calls.jacobian import jacobian
from unigrad.calls.per_sample import clipped_grad, per_sample_grad, per_sample_norm
from unigrad.calls.prepare import prepare
from unigrad.calls.products import hvp, jvp
from unigrad.calls.projection import projected_grad
from unigrad.calls.weights import assign, namespace, parameters
from unigrad.datasets.mapping import map_dataset
from unigrad.diagnosis.check import check_grad
from unigrad.diagnosis.explain import explain
from unigrad.errors import DisconnectedError, UnigradError, UnsupportedError
from unigrad.grads import Grads, Value
from unigrad.porting.compare import compare
from unigrad.porting.copying import copy_weights
from unigrad.registry import load

__all__ = [
    "DisconnectedError",
    "Functional",
    "Grads",
    "UnigradError",
    "UnsupportedError",
    "Value",
    "assign",
    "batch_axis",
    "check_grad",
    "clipped_grad",
    "compare",
    "copy_weights",
    "explain",
    "grad_gram",
    "hvp",
    "input_grad",
    "jacobian",
    "jvp",
    "layer_grad",
    "load",
    "map_dataset",
    "namespace",
    "param_grad",
    "parameters",
    "per_sample_grad",
    "per_sample_norm",
    "prepare",
    "projected_grad",
]
