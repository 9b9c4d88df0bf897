"""The backend for JAX, Flax and Equinox."""

from unigrad.registry import Plugin

plugin = Plugin(
    name="jax",
    framework="jax",
    packages=("jax", "jaxlib", "flax", "equinox"),
    backend="unigrad_jax.backend:JaxBackend",
    kit="unigrad_jax.kit",
    inspector="unigrad_jax.describe_pass:JaxInspector",
    install='pip install ".[jax]" in the unigrad checkout',
)
