"""Every check of the shipped suite. Those outside the quick run are marked slow."""

import pytest

from tests.conftest import BACKENDS
from unigrad.conformance import checks, load_kit, run_check


def pytest_generate_tests(metafunc):
    # Listing a backend's checks imports its framework, so `-k torch` lists only that one's.
    keyword = metafunc.config.option.keyword
    named = [name for name in BACKENDS if name in keyword and "not " not in keyword]
    quick_only = metafunc.config.option.markexpr == "not slow"
    metafunc.parametrize(
        ("kit", "check"),
        [
            pytest.param(kit, check, id=f"{kit.name}:{check.id}", marks=() if check.quick else pytest.mark.slow)
            for kit in map(load_kit, named or BACKENDS)
            for check in checks(kit, full=not quick_only)
        ],
    )


def test_check(kit, check):
    result = run_check(kit, check)
    if result.status == "fail":
        pytest.fail(result.traceback or result.detail, pytrace=False)
