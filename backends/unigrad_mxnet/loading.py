"""Import MXNet 1.9 on a NumPy that has dropped names it reads."""

import importlib
import sys
from types import ModuleType

import numpy as np

from unigrad import cleanup

_DROPPED = {
    "PZERO": 0.0,
    "NZERO": -0.0,
    "PINF": np.inf,
    "NINF": -np.inf,
    "Inf": np.inf,
    "NaN": np.nan,
    "NAN": np.nan,
    "bool": bool,
    "alltrue": np.all,
    "sometrue": np.any,
    "product": np.prod,
    "cumproduct": np.cumprod,
    "round_": np.round,
    # MXNet only re-exports these, so they need no value.
    **dict.fromkeys(["msort", "trapz", "in1d", "mirr", "npv", "pmt", "ppmt", "pv", "rate"]),
}


def import_mxnet() -> ModuleType:
    """Lend NumPy the dropped names for the length of the import."""
    if "mxnet" in sys.modules:
        return importlib.import_module("mxnet")
    with cleanup.Block():
        for name in _DROPPED.keys() - vars(np).keys():
            cleanup.patch(np, name, _DROPPED[name])
        return importlib.import_module("mxnet")
