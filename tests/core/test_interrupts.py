"""Ctrl-C at any line, a fork during a call, and other threads' random numbers."""

import threading
import warnings
from functools import partial

import pytest
import torch

import unigrad as ug
from tests.interrupts import check_unchanged, evenly, forked_during
from unigrad import cleanup
from unigrad.call import is_nested
from unigrad.conformance import load_kit
from unigrad.conformance.cases.layers import NORMALISED
from unigrad.conformance.trial import Trial
from unigrad_torch import private

CALLS = {
    "param_grad": lambda s: ug.param_grad(s.model, s.x, training=True),
    "layer_grad": lambda s: ug.layer_grad(s.model, s.x, layers="fc", training=True),
    "clipped_grad": lambda s: ug.clipped_grad(s.model, s.x, max_norm=1.0, params="*", training=False),
    "hvp": lambda s: ug.hvp(s.model, s.x, vector=s.x, training=True),
    "prepared": lambda s: ug.prepare(ug.param_grad, s.model, training=True)(s.x),
    "explain": lambda s: ug.explain(s.model, s.x, training=True),
}


def process_state():
    attention = torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()
    patched = torch.group_norm, torch.manual_seed, "apply" in vars(torch.utils.checkpoint.CheckpointFunction)
    modes = private.mode_depths(), torch.autograd.is_multithreading_enabled(), torch.is_autocast_enabled("cpu")
    return is_nested(), attention, patched, modes, list(warnings.filters)


def check_interrupts(backend, name, tries):
    kit = load_kit(backend)
    t = Trial(kit(kit.flavours[0]))
    s = t.build(NORMALISED)
    call = partial(CALLS[name], s)
    before = t.kit.state(s.model)
    check_unchanged(call, lambda: (process_state(), t.changes(before, s.model)), evenly(tries))
    other = threading.Thread(target=call, daemon=True)
    other.start()
    other.join(60)
    assert not other.is_alive(), "a lock is still held"
    s.expect(s.oracle.input_grad, ug.input_grad)


@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_leaves_torch_as_it_was(name):
    check_interrupts("torch", name, 60)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_leaves_everything_as_it_was(backend, name):
    check_interrupts(backend, name, 3000 if backend == "torch" else 150)


def test_an_undoing_that_is_interrupted_runs_again_and_so_do_the_others():
    done, interrupts = [], [KeyboardInterrupt]

    def undo(name):
        if interrupts:
            raise interrupts.pop()
        done.append(name)

    with pytest.raises(KeyboardInterrupt), cleanup.Block():
        cleanup.later(undo, "first")
        cleanup.later(undo, "second")
    assert done == ["second", "first"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_that_is_forked_during_a_call_has_the_model_as_it_was():
    model, x = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Dropout()), torch.ones(1, 2)

    def child():
        assert model.training
        assert ug.param_grad(model, x, training=False)["0.bias"].item() == 1

    assert forked_during(lambda pause: ug.param_grad(model, x, loss=pause, training=False), child) == 0


@pytest.mark.parametrize("op", [ug.input_grad, partial(ug.layer_grad, layers="0")])
@pytest.mark.parametrize("transform", [False, True])
def test_no_call_rewinds_another_threads_random_stream(op, transform):
    draws = []

    def loss(output):
        thread = threading.Thread(target=lambda: draws.append(torch.rand((), dtype=torch.float64).item()))
        thread.start()
        thread.join()
        return output

    model = torch.nn.Sequential(torch.nn.Linear(2, 1))
    for _ in range(3):
        call = ug.prepare(getattr(op, "func", op), model, loss=loss, **getattr(op, "keywords", {}))
        (torch.vmap(call) if transform else call)(torch.ones(1, 2))
    assert len(set(draws)) == len(draws) == 3
