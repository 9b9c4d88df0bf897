"""Per-sample gradient norms of pretrained, unmodified `distilbert/distilgpt2` for 8 sequences of 32 tokens,
by a direct call. Its embedding and its head are tied."""

from dataclasses import replace

import unigrad as ug

from ..cell import Way
from ..targets import Target, speedup
from . import grid

TITLE = "A pretrained language model"
ORDER = 35
TARGETS = [Target("Speed of direct norms on distilgpt2 over the loop", speedup("direct", "eager"), at_least=2.5)]


def cells(backend):
    for cell in grid(backend, ways, ["per_sample_norm"], ["distilgpt2"], ["tiny", "large"] * (backend == "torch")):
        yield replace(cell, devices=("cpu",))


def ways(backend, call, model, size):
    import torch
    import transformers

    if size == "tiny":
        config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        gpt = transformers.GPT2LMHeadModel(config).eval()
    else:
        gpt = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokens = torch.randint(gpt.config.vocab_size, (8, 32), generator=torch.Generator().manual_seed(0))

    def loss(output, tokens):
        return torch.nn.functional.cross_entropy(output.logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    def norm(row):
        grads = torch.autograd.grad(loss(gpt(row), row), list(gpt.parameters()))
        return sum(torch.dot(grad.flatten(), grad.flatten()) for grad in grads).sqrt()

    return [
        Way("loop", "eager", lambda: torch.stack([norm(row) for row in tokens.split(1)])),
        Way("unigrad direct", "direct", lambda: ug.per_sample_norm(gpt, tokens, tokens, loss=loss)),
    ]
