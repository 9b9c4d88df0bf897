"""One rank of a DDP loop on clipped gradients: `python -m tests.parallel.ddp_rank RANK FOLDER`."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import distributed

import unigrad as ug

from .expected import LOSS, MAX_NORM, WEIGHT, X, Y

RANKS, STEPS, RATE = 2, 3, 0.1


def linear():
    model = torch.nn.Linear(6, 4, bias=False)
    return ug.assign(model, {"weight": WEIGHT.T})


def train(model, x, y, reduce=lambda gradient: None):
    optimiser = torch.optim.SGD(model.parameters(), RATE)
    options = {"loss": LOSS, "max_norm": MAX_NORM}
    prepared = ug.prepare(ug.clipped_grad, model, **options)
    for step in range(STEPS):
        grads = prepared(x, y) if step else ug.clipped_grad(model, x, y, **options)
        assert grads.method == "factored"
        for gradient in grads.values():
            reduce(gradient)
        grads.store()
        optimiser.step()
    return ug.parameters(model).numpy()["weight"]


def main(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    model = torch.nn.parallel.DistributedDataParallel(linear())
    x, y = torch.tensor(X[rank::RANKS]), torch.tensor(Y[rank::RANKS]).long()
    weight = train(model, x, y, distributed.all_reduce)
    model.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    np.savez(folder / f"{rank}.npz", weight=weight, native=model.module.weight.grad)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
