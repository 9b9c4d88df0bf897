import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")

BACKENDS = ("torch", "tensorflow", "mxnet", "jax")


def pytest_configure(config):
    # TensorFlow's devices are fixed at its first operation. A run narrowed to another backend is spared the import.
    chosen = " ".join([config.option.keyword, *config.args])
    if "tensorflow" in chosen or "not " in chosen or not any(name in chosen for name in BACKENDS):
        import tensorflow as tf

        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param
