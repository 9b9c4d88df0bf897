"""Hand-written Gluon, imperative and hybridized.

Every way records in training mode: these models are the same in both modes, and MXNet's max pooling has a
wrong gradient in the other one.
"""

import functools

import unigrad as ug

from ..cell import Way, lazy
from ..specs import CLASSES
from .mxnet_models import BUILDERS

mx = ug.load("mxnet")
nd, autograd = mx.nd, mx.autograd


def array(values):
    return nd.array(values, dtype="float32" if values.dtype.kind == "f" else "int32")


def wait(result):
    nd.waitall()
    return result


def cross_entropy(logits, y):
    return -nd.pick(nd.log_softmax(logits), y).mean()


def gradient(objective, x, cotangent=None):
    x = x.detach()
    x.attach_grad()
    with autograd.record():
        value = objective(x)
    value.backward(cotangent)
    return x.grad


def tiny_function(fn, x):
    return [Way("backward", "eager", lambda: gradient(fn, x))]


def squared_norm(grads):
    return nd.multi_sum_sq(*grads, num_arrays=len(grads)).sum()


class Workload:
    def __init__(self, spec):
        self.spec = spec
        self.x, self.y = map(array, spec.data())
        self.tangent = nd.flip(self.x, self.x.ndim - 1)
        self.model = BUILDERS[spec.kind](spec)
        mx.random.seed(0)
        self.model.initialize(mx.init.Xavier())
        self.model(self.x[:1])

    def twin(self, hybridized, grad_req):
        """A copy for one way alone, so that its static buffers keep their shapes."""
        net = BUILDERS[self.spec.kind](self.spec)
        net.initialize(mx.init.Zero())
        with autograd.train_mode():  # inference reorders a kernel for oneDNN, and `set_data` can then fail
            net(self.x[:1])
        for copy, param in zip(net.collect_params().values(), self.model.collect_params().values(), strict=True):
            copy.set_data(param.data())
            copy.grad_req = grad_req
        net.hybridize(hybridized, static_alloc=True, static_shape=True)
        return net

    def both(self, name, fn, grad_req="null", role="eager"):
        """`fn(net)` on an imperative and on a hybridized block."""

        def way(name, role, hybridized):
            return Way(name, role, lazy(lambda: functools.partial(fn, self.twin(hybridized, grad_req))))

        return [way(name, role, False), way(f"hybridized {name}", "compiled", True)]

    def grads(self, net, x, y):
        with autograd.record():
            loss = cross_entropy(net(x), y)
        loss.backward()
        return [param.grad() for param in net.collect_params().values()]

    def input_grad(self):
        return self.both("backward", lambda net: gradient(lambda x: cross_entropy(net(x), self.y), self.x))

    def param_grad(self):
        def allocating(net):  # `backward` writes into buffers that are already there, which hides their memory
            with autograd.record():
                loss = cross_entropy(net(self.x), self.y)
            return autograd.grad(loss, [param.data() for param in net.collect_params().values()])

        return [
            self.both("autograd.grad", allocating, "write")[0],
            *self.both("backward", lambda net: self.grads(net, self.x, self.y), "write"),
        ]

    def layer_grad(self):
        def split(net):
            activation = net.stem(self.x)
            return activation, gradient(lambda a: cross_entropy(net.rest(a), self.y), activation)

        return self.both("backward", split)

    def _looped(self, net):
        x = self.x.detach()
        x.attach_grad()
        with autograd.record():
            output = net(x)
        rows = []
        for row in nd.eye(output.shape[1]):
            output.backward(row.expand_dims(0).broadcast_like(output), retain_graph=True)
            rows.append(x.grad.copy())
        return nd.stack(*rows, axis=1)

    def _replicated(self, net):
        count = self.spec.widths[-1] if self.spec.kind == "mlp" else CLASSES
        rows = gradient(net, nd.repeat(self.x, count, axis=0), nd.tile(nd.eye(count), (len(self.x), 1)))
        return rows.reshape(len(self.x), count, *self.x.shape[1:])

    def jacobian(self):
        return [*self.both("loop", self._looped, role="standard"), *self.both("replicated", self._replicated)]

    batched_jacobian = jacobian

    def jvp(self):
        def contracted(net):
            return nd.batch_dot(self._looped(net).reshape(0, 0, -1), self.tangent.reshape(0, -1, 1))

        return self.both("loop", contracted)

    def _each_sample(self, net):
        return (self.grads(net, self.x[i : i + 1], self.y[i : i + 1]) for i in range(len(self.x)))

    def _stacked(self, net):
        rows = [nd.empty((len(self.x), *param.shape)) for param in net.collect_params().values()]
        for i, grads in enumerate(self._each_sample(net)):
            for row, grad in zip(rows, grads, strict=True):
                grad.copyto(row[i])
        return rows

    def per_sample_grad(self):
        return self.both("loop", self._stacked, "write")

    def per_sample_norm(self):
        def norms(net):
            return nd.concat(*map(squared_norm, self._each_sample(net)), dim=0).sqrt()

        return self.both("loop", norms, "write")

    def grad_gram(self):
        def gram(net):
            return nd.add_n(*(nd.dot(row.flatten(), row.flatten(), transpose_b=True) for row in self._stacked(net)))

        return self.both("loop", gram, "write")

    def clipped_grad(self, max_norm):
        def total(net):
            totals = [nd.zeros(param.shape) for param in net.collect_params().values()]
            for grads in self._each_sample(net):
                scale = min(1.0, max_norm / float(squared_norm(grads).asscalar()) ** 0.5)
                for total, grad in zip(totals, grads, strict=True):
                    nd.sgd_update(total, grad, lr=-scale, out=total)  # total += scale * grad, in one pass
            return totals

        return self.both("loop", total, "write")
