"""Misuse that takes two frameworks, so that no one backend's suite can hold it."""

import pytest

import unigrad as ug
from tests.conftest import BACKENDS
from unigrad.conformance import load_kit
from unigrad.conformance.cases.layers import MLP
from unigrad.conformance.trial import Trial


def subject(backend):
    kit = load_kit(backend)
    return Trial(kit(kit.flavours[0])).build(MLP)


@pytest.mark.parametrize("stranger", ["inputs", "targets", "backend"])
@pytest.mark.parametrize("index", range(len(BACKENDS)))
def test_a_model_refuses_another_frameworks_arrays(index, stranger):
    own, other = BACKENDS[index], BACKENDS[index - 1]
    s, foreign = subject(own), subject(other)
    x, y = foreign.x if stranger == "inputs" else s.x, foreign.y if stranger == "targets" else s.y
    options = {"backend": other} if stranger == "backend" else {}
    with s.trial.unchanged(s.model), s.trial.raises((TypeError, ValueError), own, other):
        ug.param_grad(s.model, x, y, loss=MLP.loss, **options)
