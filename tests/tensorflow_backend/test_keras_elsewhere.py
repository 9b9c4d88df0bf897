"""Keras fixes its backend at import, so the other two get a process each."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

RUN = """
import sys, pytest
sys.modules["tensorflow"] = None
sys.exit(pytest.main(["-q", "--noconftest", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""


QUICK = "names_are_given or frozen or statistics_move or per_sample_gradients or keeps_its_mask"


@pytest.mark.parametrize("selection", [QUICK, pytest.param("", marks=pytest.mark.slow)], ids=["some", "all"])
@pytest.mark.parametrize("name", ["torch", "jax"])
def test_the_adapter_without_tensorflow(name, selection):
    tests = Path(__file__).with_name("test_keras.py")
    environment = os.environ | {"KERAS_BACKEND": name}
    done = subprocess.run(
        [sys.executable, "-c", RUN, tests, "-k", selection], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
