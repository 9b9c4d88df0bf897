"""Hand-written TensorFlow: eager, as a graph, and as a graph under XLA."""

import functools

import keras
import tensorflow as tf

from ..cell import Way, lazy
from .tensorflow_models import BUILDERS
from .wrappers import wrapper_ways

tf.get_logger().setLevel("ERROR")
array = tf.constant


def wait(result):
    return result


def peak_memory(run):
    """TensorFlow keeps what it frees in a pool, so the resident set would show nothing."""
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    run()
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] - before


def cross_entropy(logits, y):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))


def gradient(objective, x):
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        value = objective(x)
    return tape.gradient(value, x)


def graphs(name, fn, *args, xla=True):
    """`fn` as a concrete function, which is the cheapest to call, without XLA and with it."""

    def way(label, jit):
        def build():
            concrete = tf.function(fn, jit_compile=jit, autograph=False).get_concrete_function(*args)
            return lambda: concrete(*args)

        return Way(f"{label}({name})", "compiled", lazy(build), thorough_only=jit and not xla)

    return [way("function", False), way("XLA", True)]


def tiny_function(fn, x):
    return [Way("tape", "eager", lambda: gradient(fn, x)), *graphs("tape", lambda x: gradient(fn, x), x)]


def flat(row):
    return tf.reshape(row, (row.shape[0], -1))


def squared_norms(rows):
    return tf.add_n([tf.reduce_sum(tf.square(flat(row)), 1) for row in rows])


class Workload:
    def __init__(self, spec):
        keras.utils.set_random_seed(0)
        self.spec = spec
        self.model = BUILDERS[spec.kind](spec)
        x, y = spec.data()
        x = x.transpose(0, 2, 3, 1) if x.ndim == 4 else x
        self.x, self.y, self.tangent = array(x), array(y), array(x[..., ::-1])
        self.model(self.x[:1])
        self.weights = [variable.value for variable in self.model.trainable_variables]
        self.param_grad = functools.cache(self.param_grad)  # three groups share its compiled forms

    def loss(self, x, y):
        return cross_entropy(self.model(x), y)

    def grads(self, x, y):
        with tf.GradientTape() as tape:
            loss = self.loss(x, y)
        # An embedding's gradient comes as slices; every other contender returns it dense.
        return [tf.convert_to_tensor(grad) for grad in tape.gradient(loss, self.weights)]

    def all_three(self, name, fn, *args, role="eager", xla=True):
        return [Way(name, role, lambda: fn(*args)), *graphs(name, fn, *args, xla=xla)]

    def input_grad(self):
        ways = self.all_three("tape", lambda x, y: gradient(lambda x: self.loss(x, y), x), self.x, self.y)
        return [*ways, *wrapper_ways(lambda x: self.loss(x, self.y), self.x)]

    def param_grad(self):
        return self.all_three("tape", self.grads, self.x, self.y)

    def layer_grad(self):
        def split(x, y):
            activation = self.model.stem(x)
            return activation, gradient(lambda a: cross_entropy(self.model.rest(a), y), activation)

        return self.all_three("tape", split, self.x, self.y)

    def jvp(self):
        def forward(x, tangent):
            with tf.autodiff.ForwardAccumulator(x, tangent) as accumulator:
                output = self.model(x)
            return accumulator.jvp(output)

        def transposed(x, tangent):  # a pullback is linear, so its own pullback is the pushforward
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(x)
                output = self.model(x)
            return gradient(lambda cotangent: tape.gradient(output, x, cotangent) * tangent, tf.zeros_like(output))

        args = self.x, self.tangent
        return [
            *self.all_three("two tapes", transposed, *args),
            *self.all_three("accumulator", forward, *args, xla=False),
        ]

    def hvp(self):
        def product(x, y, vector):
            with tf.GradientTape() as tape:
                grads = self.grads(x, y)
            return [tf.convert_to_tensor(grad) for grad in tape.gradient(grads, self.weights, vector)]

        return self.all_three("two tapes", product, self.x, self.y, [tf.identity(w) for w in self.weights])

    def _taped(self, x):
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(x)
            return tape, self.model(x)

    def jacobian(self):
        def reverse(x):
            tape, output = self._taped(x)
            return tape.jacobian(output, x)

        def replicated(x):  # one copy of the point for each output
            count = self.spec.widths[-1]
            copies = tf.repeat(x, count, 0)
            tape, output = self._taped(copies)
            return tape.gradient(output, copies, tf.eye(count))

        def forward(x):
            copies = tf.repeat(x, x.shape[1], 0)
            with tf.autodiff.ForwardAccumulator(copies, tf.eye(x.shape[1])) as accumulator:
                output = self.model(copies)
            return tf.transpose(accumulator.jvp(output))

        tall = self.spec.widths[-1] > self.x.shape[1]
        return [
            *self.all_three("tape.jacobian", reverse, self.x, role="standard"),
            *self.all_three("forward" if tall else "replicated", forward if tall else replicated, self.x),
        ]

    def batched_jacobian(self):
        def standard(x):
            tape, output = self._taped(x)
            return tape.batch_jacobian(output, x)

        def looped(x):
            tape, output = self._taped(x)
            rows = [tf.broadcast_to(row, output.shape) for row in tf.unstack(tf.eye(output.shape[1]))]
            return tf.stack([tape.gradient(output, x, row) for row in rows], 1)

        return [
            *self.all_three("batch_jacobian", standard, self.x, role="standard", xla=False),
            *self.all_three("loop", looped, self.x, xla=self.spec.kind == "mlp"),
        ]

    def per_sample_grad(self, then=list):
        """The ways to `then(per-sample gradients)`."""

        def vectorised(x, y):
            return then(tf.vectorized_map(lambda sample: self.grads(*sample), (x[:, None], y[:, None])))

        def looped():
            rows = [self.grads(self.x[i : i + 1], self.y[i : i + 1]) for i in range(len(self.x))]
            return then([tf.stack(column) for column in zip(*rows, strict=True)])

        xla = self.spec.kind != "cnn"  # there it is several times slower than the plain graph
        return [Way("loop", "eager", looped), *self.all_three("vectorized_map", vectorised, self.x, self.y, xla=xla)]

    def per_sample_norm(self):
        return self.per_sample_grad(lambda rows: tf.sqrt(squared_norms(rows)))

    def grad_gram(self):
        def gram(rows):
            return tf.add_n([tf.matmul(flat(row), flat(row), transpose_b=True) for row in rows])

        return self.per_sample_grad(gram)

    def clipped_grad(self, max_norm):
        def clip(rows):
            scales = tf.minimum(1.0, max_norm * tf.math.rsqrt(squared_norms(rows)))
            return [tf.tensordot(scales, row, 1) for row in rows]

        return self.per_sample_grad(clip)
