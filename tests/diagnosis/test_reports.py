import json
from collections import OrderedDict
from html.parser import HTMLParser

import numpy as np
import pytest
from torch import nn

import unigrad as ug

NAME = '<img src=x onerror="f()">[bold]&amp;\x1b[2J'
X = np.ones((2, 3), np.float32)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(params=["explain", "check_grad", "compare"])
def make(request):
    model = nn.Sequential(OrderedDict({NAME: nn.Linear(3, 2)}))
    return lambda x: getattr(ug, request.param)(*[model] * (1 + (request.param == "compare")), x)


def test_names_stay_text(make, tmp_path):
    report, shown = make(X), NAME.replace("\x1b", "\\x1b")
    assert report.ok
    assert shown in str(report)
    report.save(tmp_path / "report.html")
    for text in ((tmp_path / "report.html").read_text(encoding="utf-8"), report._repr_html_()):
        page = Page(text)
        assert shown in page.text
        assert {"svg", "table", "circle"} <= page.tags
        assert not page.tags & {"img", "script", "link"}
        assert not page.attributes & {"src", "href", "onerror"}


def test_json_is_valid_with_nan(make, tmp_path):
    report = make(X * np.nan)
    report.save(str(tmp_path / "report.json"))
    report.save(tmp_path / "report.html")
    saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert saved == report.to_dict()
    assert saved["ok"] is False
    assert not report


@pytest.mark.parametrize("name", ["report.pdf", "missing/report.html"])
def test_a_wrong_destination_is_refused(make, tmp_path, name):
    with pytest.raises(ug.UnigradError, match="A report is saved as"):
        make(X).save(tmp_path / name)
    assert not list(tmp_path.iterdir())
