"""docs/support.md is current. Run this module to write it."""

from pathlib import Path

from tests.conftest import BACKENDS
from unigrad.conformance import checks, load_kit
from unigrad.conformance.gaps import GAPS, find_gap
from unigrad.conformance.support import support_page

PAGE = Path(__file__).parents[2] / "docs" / "support.md"


def test_the_support_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == support_page(BACKENDS), f"run: python -m {__name__}"


def test_ids_are_unique_and_every_gap_has_a_check(backend):
    ids = [check.id for check in checks(load_kit(backend), full=True)]
    assert len(ids) == len(set(ids))
    assert {find_gap(backend, id) for id in ids} - {None} == {gap for gap in GAPS if gap.backend == backend}


if __name__ == "__main__":
    PAGE.write_text(support_page(BACKENDS), encoding="utf-8")
