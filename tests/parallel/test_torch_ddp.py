import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import unigrad as ug

from .ddp_rank import RANKS, RATE, STEPS, linear, train
from .expected import WEIGHT, X, Y, assert_close, expected


def test_two_ranks_equal_one_process(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command, root = [sys.executable, "-m", "tests.parallel.ddp_rank"], Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, str(rank), tmp_path], cwd=root, env=environment) for rank in range(RANKS)]
    try:
        assert [process.wait(300) for process in ranks] == [0] * RANKS
    finally:
        for process in ranks:
            process.kill()

    weight = WEIGHT
    for _ in range(STEPS):
        weight = weight - RATE * expected(ug.clipped_grad, X, Y, weight).reshape(weight.shape)
    assert_close(train(linear(), torch.tensor(X), torch.tensor(Y)), weight.T)
    for rank in range(RANKS):
        found = np.load(tmp_path / f"{rank}.npz")
        assert_close(found["weight"], weight.T)
        # DDP's own averaging still works afterwards.
        assert_close(found["native"].T.ravel(), expected(ug.param_grad, X, Y, weight))
