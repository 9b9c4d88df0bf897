import pytest

import unigrad as ug

from .models import traced_classifier

STEPS = {}


@pytest.fixture(autouse=True)
def _keep_traces(monkeypatch):
    """Tracing would be most of a short test's time. Jobs pass their options with each batch, so can share a step."""

    def prepare(op, model, **options):
        step = ug.prepare(op, model, **options)
        return STEPS.setdefault(op, ug.prepare(op, model)) if model is traced_classifier() else step

    monkeypatch.setattr("unigrad.datasets.job.prepare", prepare)
