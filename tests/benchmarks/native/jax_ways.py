"""Hand-written JAX. Compiled ways take the weights as a flat list, which is the cheapest to pass."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from optax import softmax_cross_entropy_with_integer_labels

from ..cell import Way
from .jax_models import BUILDERS
from .wrappers import wrapper_ways

array = jnp.asarray
wait = jax.block_until_ready


def use_gpu():
    """Returns its name. JAX chooses it by itself."""
    return jax.devices("gpu")[0].device_kind


def peak_gpu_memory(run):
    """The allocator's peak cannot be reset, so there is no figure."""


def cross_entropy(logits, y):
    return softmax_cross_entropy_with_integer_labels(logits, y).mean()


def tiny_function(fn, x):
    grad = jax.grad(lambda x: fn(x).sum())
    return [
        Way("grad", "eager", lambda: grad(x)),
        Way("jit(grad)", "compiled", functools.partial(jax.jit(grad), x)),
    ]


def squared_norms(rows):
    return sum((row.reshape(len(row), -1) ** 2).sum(1) for row in rows)


class Workload:
    def __init__(self, spec):
        self.spec = spec
        self.model = BUILDERS[spec.kind](spec, nnx.Rngs(0))
        x, y = spec.data()
        x = x.transpose(0, 2, 3, 1) if x.ndim == 4 else x
        self.x, self.y, self.tangent = array(x), array(y), array(x[..., ::-1])
        self.weights, self.structure = jax.tree.flatten(self.model)
        self.param_grad = functools.cache(self.param_grad)  # three groups share its compiled form

    def rebuild(self, weights):
        # An eager call on the model's own weights needs no new module.
        return self.model if weights is self.weights else self.structure.unflatten(weights)

    def loss(self, weights, x, y):
        return cross_entropy(self.rebuild(weights)(x), y)

    def compiled(self, name, fn, other=None):
        """`fn(weights, x, other)` under `jit`; `other` is the labels unless given."""
        jitted, other = jax.jit(fn), self.y if other is None else other
        return Way(f"jit({name})", "compiled", lambda: jitted(self.weights, self.x, other))

    def looped(self, name, fn):
        # On a CPU, XLA's convolutions are many times slower inside a loop.
        return replace(self.compiled(name, fn), thorough_only=self.spec.kind == "cnn")

    def both(self, name, fn, other=None, role="eager"):
        other = self.y if other is None else other
        return [Way(name, role, lambda: fn(self.weights, self.x, other)), self.compiled(name, fn, other)]

    def input_grad(self):
        wrappers = wrapper_ways(lambda x: self.loss(self.weights, x, self.y), self.x)
        return [*self.both("grad", jax.grad(self.loss, 1)), *wrappers]

    def param_grad(self):
        return self.both("grad", jax.grad(self.loss))

    def layer_grad(self):
        def split(weights, x, y):
            model = self.rebuild(weights)
            activation = model.stem(x)
            return activation, jax.grad(lambda a: cross_entropy(model.rest(a), y))(activation)

        return self.both("grad", split)

    def jvp(self):
        return self.both("jvp", lambda w, x, t: jax.jvp(self.rebuild(w), (x,), (t,))[1], self.tangent)

    def hvp(self):
        def product(weights, x, other):
            y, vector = other
            return jax.jvp(lambda w: jax.grad(self.loss)(w, x, y), (weights,), (vector,))[1]

        return self.both("jvp(grad)", product, (self.y, self.weights))

    def jacobian(self):
        def looped(weights, x, _):
            output, pull = jax.vjp(self.rebuild(weights), x)
            return jax.lax.map(pull, jnp.eye(output.size)[:, None])

        return [
            *self.both("jacrev", lambda w, x, _: jax.jacobian(self.rebuild(w))(x), role="standard"),
            *self.both("jacfwd", lambda w, x, _: jax.jacfwd(self.rebuild(w))(x)),
            self.looped("lax.map", looped),
        ]

    def batched_jacobian(self):
        def vmapped(weights, x, _):
            return jax.vmap(jax.jacobian(self.rebuild(weights)))(x[:, None])

        def summed(weights, x, _):  # samples do not interact, so the batch's sum has all the blocks
            return jax.jacobian(lambda x: self.rebuild(weights)(x).sum(0))(x).swapaxes(0, 1)

        def looped(weights, x, _):
            output, pull = jax.vjp(lambda x: self.rebuild(weights)(x).sum(0), x)
            return jax.lax.map(pull, jnp.eye(output.size))[0].swapaxes(0, 1)

        return [
            *self.both("vmap(jacrev)", vmapped, role="standard"),
            Way("jacrev", "eager", lambda: summed(self.weights, self.x, None)),
            self.looped("lax.map", looped),
        ]

    def per_sample_grad(self, then=list):
        """The ways to `then(per-sample gradients)`."""

        def vmapped(weights, x, y):
            return then(jax.vmap(jax.grad(self.loss), (None, 0, 0))(weights, x[:, None], y[:, None]))

        def mapped(weights, x, y):
            return jax.lax.map(lambda sample: jax.grad(self.loss)(weights, *sample), (x[:, None], y[:, None]))

        ways = self.both("vmap(grad)", vmapped)
        return [*ways, self.looped("lax.map", mapped)] if then is list else ways

    def per_sample_norm(self):
        return self.per_sample_grad(lambda rows: jnp.sqrt(squared_norms(rows)))

    def grad_gram(self):
        def gram(rows):
            return sum(flat @ flat.T for flat in (row.reshape(len(row), -1) for row in rows))

        return self.per_sample_grad(gram)

    def clipped_grad(self, max_norm):
        def clip(rows):
            scales = jnp.minimum(1, max_norm * jax.lax.rsqrt(squared_norms(rows)))
            return [jnp.tensordot(scales, row, 1) for row in rows]

        def scanned(weights, x, y):
            def add(totals, sample):
                grads = jax.grad(self.loss)(weights, *sample)
                scale = jnp.minimum(1, max_norm * jax.lax.rsqrt(sum((grad**2).sum() for grad in grads)))
                return [total + scale * grad for total, grad in zip(totals, grads, strict=True)], None

            return jax.lax.scan(add, [jnp.zeros_like(w) for w in weights], (x[:, None], y[:, None]))[0]

        return [*self.per_sample_grad(clip), self.looped("lax.scan", scanned)]
