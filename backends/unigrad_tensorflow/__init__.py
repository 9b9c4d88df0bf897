"""The backend for TensorFlow and Keras."""

from unigrad.registry import Plugin

plugin = Plugin(
    name="tensorflow",
    framework="tensorflow",
    packages=("tensorflow",),
    backend="unigrad_tensorflow.backend:TensorFlowBackend",
    kit="unigrad_tensorflow.kit",
    install='pip install ".[tensorflow]" in the unigrad checkout',
    guests={"keras": "unigrad_tensorflow.keras"},
)
