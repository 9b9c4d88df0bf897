"""Blocks of `torch.nn`, and torch's own gradient."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

from tests.fuzz.framework import CLASSES, TOKENS, Blocks, Framework, Trait, forward

BLOCKS = Blocks()
block = BLOCKS.add
BOTH = (False, True)


class Layer(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, h, ids):
        return self.function(self, h, ids)


def weight(*shape):
    return nn.Parameter(torch.zeros(shape))


def over_channels(layer):
    return Layer(lambda m, h, ids: m.layer(h.mT).mT, layer=layer)


@block(activation=("tanh", "relu", "gelu", "silu", "elu", "softplus", "mish", "logsigmoid"), bias=BOTH)
def dense(d, activation, bias):
    return Layer(lambda m, h, ids: getattr(F, activation)(m.fc(h)), fc=nn.Linear(d, d, bias))


PRODUCTS = {
    "matmul": lambda h, w: h @ w,
    "left": lambda h, w: (w @ h.mT).mT,
    "einsum": lambda h, w: torch.einsum("btd,ed->bte", h, w),
    "heads": lambda h, w: torch.einsum("btd,dhk->bthk", h, w.view(len(w), 2, -1)).flatten(2),
    "addmm": lambda h, w: torch.addmm(w[0], h.flatten(0, 1), w.T, beta=0.5, alpha=2).view_as(h),
    "bmm": lambda h, w: torch.bmm(h, w.expand(len(h), -1, -1)),
    "halves": lambda h, w: torch.cat([F.linear(h, half) for half in w.chunk(2)], -1),
    "square": lambda h, w: h @ (w @ w),
}


@block(form=tuple(PRODUCTS))
def product(d, form):
    return Layer(lambda m, h, ids: PRODUCTS[form](h, m.w).tanh(), w=weight(d, d))


@block(Trait.FIRST_ORDER, p=(1.0, 2.0, 3.0))
def distances(d, p):
    return Layer(lambda m, h, ids: torch.cdist(h, m.centres[None], p) / d, centres=weight(d, d))


@block(kernel=(1, 2, 3), dilation=(1, 2), groups=(1, 2), padding_mode=("zeros", "replicate"))
def conv1d(d, kernel, **options):
    return over_channels(nn.Conv1d(d, d, kernel, padding="same", **options))


@block(stride=(1, 2), groups=(1, 2), pool=("MaxPool2d", "AvgPool2d"), mode=("nearest", "bilinear", "bicubic"))
def conv2d(d, stride, groups, pool, mode):
    def function(m, h, ids):
        image = h.unflatten(2, (2, -1)).transpose(1, 2)
        resized = F.interpolate(m.pool(m.conv(image)), image.shape[2:], mode=mode)
        return resized.transpose(1, 2).flatten(2)

    return Layer(function, conv=nn.Conv2d(2, 2, 3, stride, 1, groups=groups), pool=getattr(nn, pool)(2, 1, 1))


@block(groups=(1, 2))
def transposed_conv(d, groups):
    return over_channels(nn.ConvTranspose1d(d, d, 3, padding=1, groups=groups))


@block(kind=("layer", "rms", "bias_only", "group", "instance", "unit"))
def norm(d, kind):
    if kind == "bias_only":
        return Layer(lambda m, h, ids: F.layer_norm(h, (d,), None, m.bias), bias=weight(d))
    if kind == "unit":
        return Layer(lambda m, h, ids: F.normalize(h, dim=-1))
    if kind == "group":
        return over_channels(nn.GroupNorm(1, d))
    if kind == "instance":
        layer = nn.InstanceNorm1d(1, affine=True)
        return Layer(lambda m, h, ids: m.layer(h.flatten(1)[:, None]).view_as(h), layer=layer)
    return Layer(lambda m, h, ids: m.layer(h), layer=nn.LayerNorm(d) if kind == "layer" else nn.RMSNorm(d, 1e-5))


@block(Trait.BATCH_STATISTICS)
def batch_norm(d):
    # Two features for each channel, since torch refuses the statistics of one number.
    return Layer(lambda m, h, ids: m.norm(h.reshape(len(h), -1, 2).mT).mT.reshape(h.shape), norm=nn.BatchNorm1d(2))


@block(Trait.DROPOUT)
def dropout(d):
    return Layer(lambda m, h, ids: m.drop(m.fc(h)), fc=nn.Linear(d, d), drop=nn.Dropout())


@block()
def weight_norm(d):
    return Layer(lambda m, h, ids: m.fc(h).tanh(), fc=parametrizations.weight_norm(nn.Linear(d, d)))


@block(lookup=("module", "index", "index_select"), masked=BOTH, tied=BOTH)
def embedding(d, lookup, masked, tied):
    def function(m, h, ids):
        table = m.embed.weight
        if lookup == "module":
            h = h + m.embed(ids)
        else:
            h = h + (table[ids] if lookup == "index" else table.index_select(0, ids.flatten()).view_as(h))
        h = h * (ids != 0)[..., None] if masked else h
        return F.linear(h, table).tanh() @ table if tied else h

    return Layer(function, embed=nn.Embedding(TOKENS, d))


@block(Trait.SURROGATE)
def padded_embedding(d, **options):
    return Layer(lambda m, h, ids: h * m.embed(ids), embed=nn.Embedding(TOKENS, d, padding_idx=0, **options))


@block(Trait.SURROGATE | Trait.LOOPS)
def frequency_embedding(d):
    return padded_embedding(d, scale_grad_by_freq=True)


@block(Trait.FIRST_ORDER, mode=("sum", "mean", "max"))
def embedding_bag(d, mode):
    return Layer(lambda m, h, ids: h * m.bag(ids)[:, None], bag=nn.EmbeddingBag(TOKENS, d, mode=mode, padding_idx=0))


def recurrent_layer(d, kind, bidirectional, layers=1):
    return getattr(nn, kind)(d, d // (1 + bidirectional), layers, batch_first=True, bidirectional=bidirectional)


@block(kind=("RNN", "GRU", "LSTM"), bidirectional=BOTH, layers=(1, 2))
def recurrent(d, **options):
    return Layer(lambda m, h, ids: m.rnn(h)[0], rnn=recurrent_layer(d, **options))


@block(Trait.LOOPS, kind=("GRU", "LSTM"), bidirectional=BOTH)
def packed_recurrent(d, **options):
    def function(m, h, ids):
        packed = rnn.pack_padded_sequence(h, (ids != 0).sum(1).cpu(), batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(m.rnn(packed)[0], batch_first=True, total_length=h.shape[1])[0]

    return Layer(function, rnn=recurrent_layer(d, **options))


@block(kind=("RNNCell", "GRUCell"))
def masked_cell(d, kind):
    def function(m, h, ids):
        states = [torch.zeros_like(h[:, 0])]
        for t in range(h.shape[1]):
            states.append(torch.where(ids[:, t, None] != 0, m.cell(h[:, t], states[-1]), states[-1]))
        return torch.stack(states[1:], 1)

    return Layer(function, cell=getattr(nn, kind)(d, d))


@block(masked=BOTH, need_weights=BOTH, add_bias_kv=BOTH)
def attention(d, masked, need_weights, add_bias_kv):
    def function(m, h, ids):
        return m.attend(h, h, h, key_padding_mask=ids == 0 if masked else None, need_weights=need_weights)[0]

    return Layer(function, attend=nn.MultiheadAttention(d, 2, batch_first=True, add_bias_kv=add_bias_kv))


@block(mask=(None, "causal", "padding"))
def fused_attention(d, mask):
    def function(m, h, ids):
        q, k, v = m.fc(h).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        padding = (ids != 0)[:, None, None] if mask == "padding" else None
        return F.scaled_dot_product_attention(q, k, v, padding, is_causal=mask == "causal").transpose(1, 2).flatten(2)

    return Layer(function, fc=nn.Linear(d, 3 * d))


@block(norm_first=BOTH, masked=BOTH)
def transformer(d, norm_first, masked):
    layer = nn.TransformerEncoderLayer(d, 2, d, dropout=0.0, batch_first=True, norm_first=norm_first)
    return Layer(lambda m, h, ids: m.layer(h, src_key_padding_mask=ids == 0 if masked else None), layer=layer)


@block(how=("twice", "shared", "transposed", "penalty"))
def tied(d, how):
    first, second = nn.Linear(d, d), nn.Linear(d, d)
    second.weight = first.weight
    uses = {
        "twice": lambda m, h: m.first(h),
        "shared": lambda m, h: m.second(h),
        "transposed": lambda m, h: h @ m.first.weight,
        "penalty": lambda m, h: h * m.first.weight.square().mean(),
    }
    return Layer(lambda m, h, ids: uses[how](m, m.first(h).tanh()), first=first, second=second)


@block(before=BOTH)
def forward_hook(d, before):
    fc = nn.Linear(d, d)
    if before:
        fc.register_forward_pre_hook(lambda module, args: args[0].sin())
    else:
        fc.register_forward_hook(lambda module, args, output: output.tanh() * module.bias + args[0])
    return Layer(lambda m, h, ids: m.fc(h), fc=fc)


@block(Trait.SURROGATE | Trait.LOOPS)
def tensor_hook(d):
    def function(m, h, ids):
        h = m.fc(h)
        if h.requires_grad:
            h.register_hook(lambda g: None if g is None else -0.5 * g)
        return h.tanh()

    return Layer(function, fc=nn.Linear(d, d))


@block(Trait.SURROGATE | Trait.LOOPS)
def backward_hook(d):
    activation = nn.Tanh()
    activation.register_full_backward_hook(lambda module, g, _: None if g[0] is None else (2 * g[0],))
    return Layer(lambda m, h, ids: m.activation(m.fc(h)), fc=nn.Linear(d, d), activation=activation)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()


class Reversal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return -g


@block(Trait.LOOPS)
def custom_function(d):
    return Layer(lambda m, h, ids: Sine.apply(m.fc(h)), fc=nn.Linear(d, d))


@block(Trait.SURROGATE, how=("reversal", "detach", "no_grad"))
def surrogate(d, how):
    def function(m, h, ids):
        z = m.fc(h)
        if how == "no_grad":
            with torch.no_grad():
                gate = m.fc(h.sin()).sigmoid()
            return z * gate
        return Reversal.apply(z).tanh() if how == "reversal" else z + (z.tanh() - z).detach()

    return Layer(function, fc=nn.Linear(d, d))


@block(Trait.WRITES | Trait.LOOPS, how=("data", "detach", "rebind"))
def clamped_weight(d, how):
    def function(m, h, ids):
        if how == "rebind":
            m.fc.weight.data = m.fc.weight.data.clamp(-0.1, 0.1)
        elif m.fc.weight.abs().max() > 0.11 or how == "data":  # torch refuses a second write to a saved weight.
            (m.fc.weight.data if how == "data" else m.fc.weight.detach()).clamp_(-0.1, 0.1)
        return m.fc(h)

    return Layer(function, fc=nn.Linear(d, d))


@block(Trait.WRITES | Trait.LOOPS)
def renormed_embedding(d):
    return Layer(lambda m, h, ids: h * m.embed(ids), embed=nn.Embedding(TOKENS, d, max_norm=0.5))


@block(Trait.WRITES | Trait.LOOPS)
def spectral_norm(d):
    return Layer(lambda m, h, ids: m.fc(h).tanh(), fc=parametrizations.spectral_norm(nn.Linear(d, d)))


@block(Trait.LOOPS, on=("value", "padding"))
def branch(d, on):
    def function(m, h, ids):
        taken = h[0, 0, -1] > h[0, 0, -2] if on == "value" else (ids == 0).any()
        return m.left(h).tanh() if taken else m.right(h).sin()

    return Layer(function, left=nn.Linear(d, d), right=nn.Linear(d, d))


@block(Trait.LOOPS, how=("tensor", "tolist", "numpy", "item", "slice", "mask"))
def through_python(d, how):
    def function(m, h, ids):
        h, sums = m.fc(h), ids.sum(1)
        if how == "item":
            return h / sums.max().item()
        if how == "slice":
            return h + h[:, : (ids != 0).sum(1).max()].mean(1, keepdim=True)
        if how == "mask":
            return h + h[ids != 0].mean(0)
        values = list(sums) if how == "tensor" else sums.tolist() if how == "tolist" else sums.cpu().numpy()
        return h / torch.tensor(values, device=h.device)[:, None, None]

    return Layer(function, fc=nn.Linear(d, d))


@block(Trait.LOOPS, reentrant=BOTH, inner=("dense", "fused_attention", "norm"))
def checkpointed(d, reentrant, inner):
    layer = {"dense": dense(d, "tanh", True), "fused_attention": fused_attention(d, None), "norm": norm(d, "layer")}

    def function(m, h, ids):
        return checkpoint(m.layer, m.fc(h), ids, use_reentrant=reentrant)

    return Layer(function, fc=nn.Linear(d, d), layer=layer[inner])


@block(how=("relu_", "add_", "setitem"))
def in_place(d, how):
    def function(m, h, ids):
        z = m.fc(h)
        if how == "setitem":
            z[..., 0] = h[..., 1].sin()
            return z
        return z.relu_() if how == "relu_" else z.add_(h)

    return Layer(function, fc=nn.Linear(d, d))


MIXERS = {
    "amax": lambda h: h + h.amax(1, keepdim=True),
    "cumsum": lambda h: h.cumsum(1),
    "sort": lambda h: h.sort(-1).values,
    "softmax": lambda h: h.softmax(-1),
    "logcumsumexp": lambda h: h.logcumsumexp(-1),
    "std": lambda h: h * h.std(-1, keepdim=True),
    "cumprod": lambda h: h.tanh().cumprod(1),
    "cummax": lambda h: h.cummax(-1).values,
    "median": lambda h: h * h.median(-1, keepdim=True).values,
    "top_k": lambda h: h.scatter(-1, h.topk(2).indices, 0.0),
    "gather": lambda h: h.gather(-1, h.argsort(-1)) * h,
    "glu": lambda h: F.glu(torch.cat([h, h.flip(-1)], -1)),
    "unfold": lambda h: F.pad(h, (1, 1), "circular").unfold(-1, 3, 1).prod(-1),
    "cosine": lambda h: h * F.cosine_similarity(h, h.roll(1, -1), -1)[..., None],
    "solve": lambda h: torch.linalg.solve(h.tanh() @ h.tanh().mT + torch.eye(h.shape[1]).to(h), h),
    "response_norm": lambda h: F.local_response_norm(h, 2, alpha=1.0),
    "fft": lambda h: torch.fft.irfft(torch.fft.rfft(h.tanh()) ** 2) / h.shape[-1],
}


@block(how=tuple(MIXERS))
def mixer(d, how):
    return Layer(lambda m, h, ids: MIXERS[how](m.fc(h)), fc=nn.Linear(d, d))


@block(kind=("prelu", "bilinear", "low_rank", "projected_lstm", "positions"))
def other_layer(d, kind):
    if kind == "prelu":
        return over_channels(nn.PReLU(d))
    if kind == "bilinear":
        return Layer(lambda m, h, ids: m.layer(h, h[..., :2].sin()).tanh(), layer=nn.Bilinear(d, 2, d))
    if kind == "low_rank":
        return Layer(lambda m, h, ids: F.linear(h, m.w + m.a @ m.b), w=weight(d, d), a=weight(d, 2), b=weight(2, d))
    if kind == "positions":
        return Layer(lambda m, h, ids: h * m.embed(torch.arange(h.shape[1], device=h.device)), embed=nn.Embedding(8, d))
    return Layer(lambda m, h, ids: m.rnn(h)[0], rnn=nn.LSTM(d, d + 1, batch_first=True, proj_size=d))


@block(Trait.LOOPS)
def experts(d):
    def function(m, h, ids):
        flat = h.flatten(0, 1)
        gates, chosen = m.router(flat).softmax(-1).max(-1)
        output = torch.zeros_like(flat)
        for i, expert in enumerate(m.experts):
            (rows,) = torch.where(chosen == i)
            output.index_add_(0, rows, expert(flat[rows]) * gates[rows, None])
        return output.view_as(h)

    return Layer(function, router=nn.Linear(d, 2), experts=nn.ModuleList([nn.Linear(d, d), nn.Linear(d, d)]))


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.blocks, self.head = case, nn.ModuleList(case.layers()), nn.Linear(case.width, CLASSES)
        self.entry = Layer(lambda m, h, ids: -h)

    def tower(self, h, ids):
        for layer in self.blocks:
            h = h + layer(h, ids) if self.case.residual else layer(h, ids)
        return self.head(h.mean(1))

    def forward(self, x, ids):
        return forward(self.case, self.tower, self.entry(x, ids), ids, torch.cat)


class Native(Framework):
    blocks = BLOCKS
    losses = {  # noqa: RUF012
        "soft_labels": nn.CrossEntropyLoss(),
        "binary": nn.BCEWithLogitsLoss(),
        "mse": F.mse_loss,
    }

    def __init__(self, device):
        super().__init__(device)
        if device != "cpu":
            torch.backends.cudnn.allow_tf32 = False  # The tolerance is that of float32.

    def build(self, case, dtype):
        return Model(case).to(self.device, getattr(torch, dtype)).eval()

    def variables(self, model):
        return list(model.parameters()), [buffer for buffer in model.buffers() if buffer.is_floating_point()]

    def assign(self, variable, value):
        with torch.no_grad():
            variable.copy_(self.array(value))

    def freeze(self, parameter):
        parameter.requires_grad_(False)
        return True

    def flags(self, model):
        return (
            [(p.requires_grad, p.grad is None, p.is_leaf) for p in model.parameters()],
            [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
            [buffer.tolist() for buffer in model.buffers() if not buffer.is_floating_point()],
        )

    def array(self, value):
        return torch.tensor(value, device=self.device)

    def numpy(self, array):
        return array.detach().cpu().numpy().copy()

    def vjp(self, model, x, ids, training):
        x = self.array(x).requires_grad_()
        leaves = [x, *model.train(training).parameters()]
        with torch.backends.cudnn.flags(enabled=False):  # Its recurrent layers have no gradient in inference mode.
            output = model(x, self.array(ids))

        def pull(cotangent):
            for leaf in leaves:
                leaf.grad = None
            output.backward(self.array(cotangent), retain_graph=True)  # Reentrant checkpoints refuse `grad`.
            return [None if leaf.grad is None else self.numpy(leaf.grad) for leaf in leaves]

        return self.numpy(output), pull

    def second_derivative(self, model, x, ids, training, cotangent, direction):
        x, cotangent = self.array(x).requires_grad_(), self.array(cotangent).requires_grad_()
        leaves = [x, *model.train(training).parameters()]
        with torch.backends.cudnn.flags(enabled=False), sdpa_kernel(SDPBackend.MATH):
            output = model(x, self.array(ids))
        try:
            grads = torch.autograd.grad(output, leaves, cotangent, create_graph=True, materialize_grads=True)
            slope = sum((g * self.array(own)).sum() for g, own in zip(grads, direction, strict=True))
            return [self.numpy(g) for g in torch.autograd.grad(slope, [*leaves, cotangent], materialize_grads=True)]
        except RuntimeError:
            return None
