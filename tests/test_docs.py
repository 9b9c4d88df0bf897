"""Run the ```python blocks of the README and the manual. A ```py block is a fragment, and is not run."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())]


def run_page(page, namespace):
    text = page.read_text()
    for block in BLOCK.finditer(text):
        source = re.sub(rf"(?m)^{block[1]}", "", block[2])
        # Blank lines in front make a traceback point at the page's own line.
        exec(compile("\n" * text.count("\n", 0, block.start(2)) + source, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")  # a real module, since dataclasses look their own up
    monkeypatch.setitem(sys.modules, "page", module)
    run_page(page, vars(module))


def test_blocks_share_a_namespace_and_fail_at_their_own_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n```py\nnot code\n```\n- item\n  ```python\n  1 / x\n  ```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run_page(page, {})
    assert caught.traceback[-1].lineno + 1 == 9
