"""The backend for PyTorch."""

from unigrad.registry import Plugin

plugin = Plugin(
    name="torch",
    framework="torch",
    packages=("torch",),
    backend="unigrad_torch.backend:TorchBackend",
    kit="unigrad_torch.kit",
    install='pip install ".[torch]" in the unigrad checkout',
)
