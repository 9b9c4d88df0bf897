"""`clipped_grad` on Hugging Face's GPT-2, with 124 million random weights in float32, for 16 sequences of 256 tokens.
Dropout is off, so that the values can be compared. The peer is the loop over samples."""

from dataclasses import replace

import numpy as np

import unigrad as ug

from ..cell import Way
from ..targets import Target, speedup
from ..workload import native, ours
from . import grid

TITLE = "GPT-2"
ORDER = 36
TARGETS = [
    Target(f"Speed of {role} `clipped_grad` on GPT-2 over a batch gradient", speedup(role, "batch"), at_least=0.9)
    for role in ("direct", "prepared")
]


def cells(backend):
    for cell in grid(backend, ways, ["clipped_grad"], ["gpt2"], ["tiny", "large"] * (backend == "torch")):
        yield cell if cell.size == "tiny" else replace(cell, devices=("gpu",))


def ways(backend, call, model, size):
    import torch
    import transformers

    tiny = {"vocab_size": 50, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    config, shape = (tiny, (3, 5)) if size == "tiny" else ({}, (16, 256))
    config = transformers.GPT2Config(use_cache=False, **config)
    tokens = native(backend).array(np.random.default_rng(0).integers(config.vocab_size, size=shape))
    gpt = transformers.GPT2LMHeadModel(config).eval().to(tokens.device)

    def loss(output, tokens):
        return torch.nn.functional.cross_entropy(output.logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    def gradient(rows):
        return torch.autograd.grad(loss(gpt(rows), rows), list(gpt.parameters()))

    def loop():
        totals = [torch.zeros_like(weight) for weight in gpt.parameters()]
        for row in tokens.split(1):
            grads = gradient(row)
            scale = torch.nn.utils.get_total_norm(grads).clamp(min=1).reciprocal()
            for total, grad in zip(totals, grads, strict=True):
                total.addcmul_(grad, scale)
        return totals

    return [
        Way("loop", "eager", loop),
        *ours(ug.clipped_grad, gpt, tokens, tokens, loss=loss, max_norm=1.0),
        Way("batch gradient", "batch", lambda: gradient(tokens)),
    ]
