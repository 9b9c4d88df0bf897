"""The backend for PyTorch."""

import sys
from typing import Any

from unigrad.registry import Plugin


def _outside_dynamo(call: Any) -> Any:
    if "torch._dynamo" not in sys.modules:  # Until that is imported, nothing can be compiling.
        return call
    from unigrad_torch.private import outside_dynamo

    return outside_dynamo(call)


plugin = Plugin(
    name="torch",
    framework="torch",
    packages=("torch",),
    backend="unigrad_torch.backend:TorchBackend",
    shield=_outside_dynamo,
    kit="unigrad_torch.kit",
    inspector="unigrad_torch.describe_pass:TorchInspector",
    install='pip install ".[torch]" in the unigrad checkout',
)
