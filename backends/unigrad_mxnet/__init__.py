"""The backend for MXNet and Gluon."""

from unigrad.registry import Plugin

plugin = Plugin(
    name="mxnet",
    framework="mxnet",
    packages=("mxnet",),
    backend="unigrad_mxnet.backend:MXNetBackend",
    kit="unigrad_mxnet.kit",
    inspector="unigrad_mxnet.describe_pass:MXNetInspector",
    install='pip install ".[mxnet]" in the unigrad checkout',
)
