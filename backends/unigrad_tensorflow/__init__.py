"""The backend for TensorFlow and Keras."""

import importlib
import sys
from typing import Any

from unigrad.registry import Plugin


def _shield(op: Any) -> Any:
    """Loading the backend keeps AutoGraph out of unigrad, and a first call may come inside `tf.function`."""
    if "unigrad_tensorflow.backend" not in sys.modules:
        inside_function = getattr(sys.modules.get("tensorflow"), "inside_function", None)
        if inside_function and inside_function():
            importlib.import_module("unigrad_tensorflow.backend")
    return op


plugin = Plugin(
    name="tensorflow",
    framework="tensorflow",
    packages=("tensorflow",),
    backend="unigrad_tensorflow.backend:TensorFlowBackend",
    kit="unigrad_tensorflow.kit",
    inspector="unigrad_tensorflow.describe_pass:TensorFlowInspector",
    install='pip install ".[tensorflow]" in the unigrad checkout',
    guests={"keras": "unigrad_tensorflow.keras", "tf_keras": "unigrad_tensorflow.keras2"},
    shield=_shield,
)
