"""Cases that only MXNet has."""

from typing import Any

import numpy as np

import unigrad as ug
from unigrad.conformance.trial import Mismatch, Trial

from .models import nn
from .ops import mx


def _pooling_in_inference_mode(t: Trial) -> None:
    """oneDNN's max pooling keeps its workspace only in training mode."""
    x = np.random.default_rng(0).permutation(384).reshape(2, 3, 8, 8) / 384
    maxima = x.reshape(2, 3, 4, 2, 4, 2).max((3, 5)).repeat(2, 2).repeat(2, 3)
    for hybridized in (False, True):
        layer = nn.MaxPool2D()
        layer.hybridize(hybridized)
        t.expect(1.0 * (x == maxima), ug.input_grad, layer, t.array(x))


def _asynchronous_failure(t: Trial) -> None:
    """The engine reports an operator's failure when its result is read, which may be long after."""

    def failing(x: Any) -> Any:
        return x * mx.nd.random.normal(0, -1, shape=x.shape, ctx=x.context)

    try:
        t.bind(ug.input_grad, failing)(t.array([1, 2]))
    except (mx.MXNetError, ValueError) as error:
        if "scale" not in str(error):
            raise
    else:
        raise Mismatch("the operator's failure did not come from the call that caused it")
    t.expect(np.array([2, 4]), ug.input_grad, lambda x: x * x, t.array([1, 2]))


def _smooth_losses_at_zero(t: Trial) -> None:
    """Gluon builds them from `relu` and `abs`. Each has its slopes at a logit of 0 for the labels 1 and 0."""
    losses, labels, zeros = mx.gluon.loss, t.array([[1], [0]]), t.array([[0], [0]])
    for hybridized in (False, True):
        sigmoid, weighted = losses.SigmoidBCELoss(), losses.SigmoidBCELoss()
        logistic, huber = losses.LogisticLoss(label_format="binary"), losses.HuberLoss(2)
        for loss in (sigmoid, weighted, logistic, huber):
            loss.hybridize(hybridized)
        for loss, slopes, curvatures in [
            (sigmoid, [-0.5, 0.5], [0.25, 0.25]),
            (logistic, [-0.5, 0.5], [0.25, 0.25]),
            (lambda x, y, loss=weighted: loss(x, y, None, t.array([[3]])), [-1.5, 0.5], [0.75, 0.25]),
            (huber, [-0.5, 0], [0.5, 0.5]),
        ]:
            head = ug.Functional(lambda p, x: mx.nd.broadcast_mul(x, p["w"]), {"w": t.array([[0]])})
            t.expect({"w": np.reshape(slopes, (2, 1, 1))}, ug.per_sample_grad, head, zeros + 1, labels, loss=loss)
            t.expect(np.reshape(slopes, (2, 1)), ug.input_grad, mx.nd.identity, zeros, labels, loss=loss)
            t.expect(np.reshape(curvatures, (2, 1)), ug.hvp, mx.nd.identity, zeros, labels, loss=loss, vector=zeros + 1)


EXTRAS = {
    "max_pooling": _pooling_in_inference_mode,
    "asynchronous_failure": _asynchronous_failure,
    "smooth_losses_at_zero": _smooth_losses_at_zero,
}
