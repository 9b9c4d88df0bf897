"""Hand-written PyTorch, Opacus and BackPACK."""

import copy
import math
import warnings

import torch
from torch import func
from torch.nn.functional import cross_entropy

from unigrad_torch import fusing

from ..cell import Way, lazy
from .torch_models import BUILDERS
from .wrappers import wrapper_ways

warnings.filterwarnings("ignore", "Full backward hook is firing")
device = torch.device("cpu")


def use_gpu():
    """Returns its name."""
    global device
    device = torch.device("cuda")
    return torch.cuda.get_device_name()


def peak_gpu_memory(run):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def array(values):
    return torch.from_numpy(values).to(device)


def let_steps_compile(at_once):
    """Where the peers get `torch.compile`, a step is timed as it runs once it has tried that too."""
    fusing.SECONDS_BEFORE_COMPILING = 0 if at_once else math.inf


def wait(result):
    if device.type == "cuda":
        torch.cuda.synchronize()
    return result


def gradient(objective, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(objective(x), x)[0]


def tiny_function(fn, x):
    return [Way("autograd.grad", "eager", lambda: gradient(lambda x: fn(x).sum(), x))]


def squared_norms(rows):
    return sum(torch.linalg.vector_norm(row.flatten(1), dim=1) ** 2 for row in rows)


class Workload:
    def __init__(self, spec):
        torch.manual_seed(0)
        self.spec = spec
        self.model = BUILDERS[spec.kind](spec).to(device)
        self.x, self.y = map(array, spec.data())
        self.tangent = self.x.flip(-1)
        self.params = list(self.model.parameters())
        self.weights = {name: p.detach() for name, p in self.model.named_parameters()}
        # For the ways that need no weight gradients, and should not pay for their graph.
        self.frozen = copy.deepcopy(self.model).requires_grad_(False)

    def loss(self, weights, x, y):
        return cross_entropy(func.functional_call(self.model, weights, x), y)

    def compiled(self, name, fn):
        """`torch.compile` takes up to a minute for each graph, so by default only some groups have it."""

        def build():
            torch.compiler.reset()  # the cells share code objects, and would run into the recompile limit
            return torch.compile(fn, dynamic=False)

        return Way(f"compile({name})", "compiled", lazy(build), thorough_only=True)

    def both(self, name, fn):
        return [Way(name, "eager", fn), self.compiled(name, fn)]

    def input_grad(self):
        def objective(x):
            return cross_entropy(self.frozen(x), self.y)

        return [
            Way("autograd.grad", "eager", lambda: gradient(objective, self.x)),
            self.compiled("grad", lambda: func.grad(objective)(self.x)),
            *wrapper_ways(objective, self.x),
        ]

    def param_grad(self):
        def eager():
            return torch.autograd.grad(cross_entropy(self.model(self.x), self.y), self.params)

        return [
            Way("autograd.grad", "eager", eager),
            self.compiled("grad", lambda: func.grad(self.loss)(self.weights, self.x, self.y)),
        ]

    def layer_grad(self):
        def split():
            activation = self.frozen.stem(self.x)
            return activation, gradient(lambda a: cross_entropy(self.frozen.rest(a), self.y), activation)

        return [Way("autograd.grad", "eager", split)]

    def jvp(self):
        return self.both("func.jvp", lambda: func.jvp(self.frozen, (self.x,), (self.tangent,))[1])

    def hvp(self):
        def twice_backward():
            loss = cross_entropy(self.model(self.x), self.y)
            grads = torch.autograd.grad(loss, self.params, create_graph=True)
            return torch.autograd.grad(grads, self.params, list(self.weights.values()))

        def forward_over_reverse():
            grad = func.grad(lambda weights: self.loss(weights, self.x, self.y))
            return func.jvp(grad, (self.weights,), (self.weights,))[1]

        return [
            Way("double backward", "eager", twice_backward),
            *self.both("jvp(grad)", forward_over_reverse),
        ]

    def jacobian(self):
        return [
            Way(
                "functional.jacobian",
                "standard",
                lambda: torch.autograd.functional.jacobian(self.frozen, self.x),
            ),
            *self.both("jacrev", lambda: func.jacrev(self.frozen)(self.x)),
            *self.both("jacfwd", lambda: func.jacfwd(self.frozen)(self.x)),
        ]

    def batched_jacobian(self):
        def summed(x):  # samples do not interact, so the batch's sum has all the blocks
            return self.frozen(x).sum(0)

        def standard():
            return torch.autograd.functional.jacobian(summed, self.x).transpose(0, 1)

        return [
            Way("functional.jacobian", "standard", standard),
            *self.both("jacrev", lambda: func.jacrev(summed)(self.x).transpose(0, 1)),
            *self.both("vmap(jacrev)", lambda: func.vmap(func.jacrev(self.frozen))(self.x[:, None])),
        ]

    def per_sample_grad(self, then=list):
        """The ways to `then(per-sample gradients)`."""

        def vmapped():
            rows = func.vmap(func.grad(self.loss), (None, 0, 0))(self.weights, self.x[:, None], self.y[:, None])
            return then(list(rows.values()))

        def way(name, build):
            rows = lazy(build)
            return Way(name, "eager", lambda: then(rows()))

        ways = [
            *self.both("vmap(grad)", vmapped),
            way("Opacus hooks", lambda: self._opacus("hooks")),
            way("Opacus expanded weights", lambda: self._opacus("ew")),
        ]
        # BackPACK has no rule for layer normalisation.
        return [*ways, way("BackPACK", self._backpack)] if self.spec.kind in ("mlp", "cnn") else ways

    def per_sample_norm(self):
        return self.per_sample_grad(lambda rows: squared_norms(rows).sqrt())

    def grad_gram(self):
        return self.per_sample_grad(lambda rows: sum(row.flatten(1) @ row.flatten(1).T for row in rows))

    def clipped_grad(self, max_norm):
        def clip(rows):
            scales = (max_norm * squared_norms(rows).rsqrt()).clamp(max=1)
            return [torch.tensordot(scales, row, 1) for row in rows]

        return [
            *self.per_sample_grad(clip),
            Way("Opacus ghost", "ghost", lazy(lambda: self._ghost(max_norm))),
        ]

    def _opacus(self, mode):
        from opacus.grad_sample.utils import wrap_model

        model = wrap_model(copy.deepcopy(self.model), mode, loss_reduction="sum")

        def run():
            cross_entropy(model(self.x), self.y, reduction="sum").backward()
            rows = [p.grad_sample for p in model.parameters()]
            model.zero_grad(set_to_none=True)
            return rows

        return run

    def _ghost(self, max_norm):
        from opacus.grad_sample import GradSampleModuleFastGradientClipping

        model = GradSampleModuleFastGradientClipping(
            copy.deepcopy(self.model), loss_reduction="sum", max_grad_norm=max_norm
        )

        def run():  # the two passes of Opacus's own loss wrapper, without its optimiser and noise
            losses = cross_entropy(model(self.x), self.y, reduction="none")
            losses.sum().backward(retain_graph=True)
            model.zero_grad(set_to_none=True)
            model.disable_hooks()
            grads = torch.autograd.grad(losses @ model.get_clipping_coef(), list(model.parameters()))
            model.enable_hooks()
            return grads

        return run

    def _backpack(self):
        import backpack

        model = backpack.extend(copy.deepcopy(self.model))
        loss = backpack.extend(torch.nn.CrossEntropyLoss(reduction="sum"))

        def run():
            model.zero_grad()
            with backpack.backpack(backpack.extensions.BatchGrad()):
                loss(model(self.x), self.y).backward()
            return [vars(p).pop("grad_batch") for p in model.parameters()]

        return run
