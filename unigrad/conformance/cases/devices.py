"""Placement, where the machine gives the framework a second device."""

from __future__ import annotations

import unigrad as ug

from ..calls import CALLS, run_call
from ..check import every, mutable, scenario
from ..kit import Kit
from ..trial import Trial
from .layers import MLP


def _elsewhere(kit: Kit) -> Kit:
    return type(kit)(kit.flavour, next(device for device in kit.devices() if device != kit.device))


@scenario(
    "device",
    each=lambda kit: [call for call in CALLS if "." not in call and len(kit.devices()) > 1],
    flavours=every,
    prepared=True,
)
def stays_on_its_device(t: Trial, call: str) -> None:
    run_call(Trial(_elsewhere(t.kit), t.prepared), MLP, CALLS[call])


@scenario("device", flavours=lambda kit: mutable(kit) if len(kit.devices()) > 1 else (), prepared=True)
def devices_differ(t: Trial) -> None:
    """Some frameworks copy between devices by themselves. Then the value must be right."""
    s = t.build(MLP)
    x = _elsewhere(t.kit).array(s.oracle.inputs[0], "float32")
    with t.unchanged(s.model, x):
        try:
            result = t.bind(ug.input_grad, s.model, loss=MLP.loss)(x, s.y)
        except ug.UnigradError as error:
            with t.raises((ValueError, TypeError), "device"):
                raise error
        else:
            t.match(t.kit.numpy(result), s.oracle.input_grad, numpy=True)
