"""The HTML page: whole in itself, and with the user's text as text."""

import base64
import re
from html.parser import HTMLParser

import pytest
from matplotlib.colors import to_hex

import pyro_bnn as bnn
from pyro_bnn.diagnostics import plots

NAME = '<b onclick="x">{{ 7 * 7 }} {} $a$ & co</b>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def having(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


@pytest.fixture
def report(linear, monkeypatch):
    monkeypatch.setattr(plots, "PLOTS", {"calibration": plots.PLOTS["calibration"]})
    posteriors = {NAME: linear.guide(), "far": linear.guide(4), "nuts": linear.nuts()}
    names = {"input_names": ["<i>x</i>", "z"], "target_name": "<u>y</u>"}
    return bnn.compare(posteriors, test=linear.test, draws=100, anneal=False, seed=0, **names)


def test_the_page_holds_everything_and_the_users_text_stays_text(report, tmp_path):
    *_, path = report.save(tmp_path, title="</title><s>t</s>", notes=["<script>n</script>"])
    html = path.read_text(encoding="utf-8")
    page = Page(html)
    for text in (NAME, "<i>x</i>", "<u>y</u>", "<script>n</script>", "</title><s>t</s>"):
        assert text in page.text
    assert not {"i", "u", "s", "script"} & {tag for tag, _ in page.tags}
    assert not page.having("onclick")
    assert all(link.startswith("data:") for link in page.having("src") + page.having("href"))
    (picture,) = page.having("src")
    assert base64.b64decode(picture.split(",")[1]) == (tmp_path / "calibration.png").read_bytes()
    value, error = report.table.loc["far", ["rmse", "rmse_se"]]
    assert f"{value:.3f} ± {error:.3f}" in page.text
    reasons = {reason for row in report.notes.values() for reason in row.values()}
    assert "annealing was turned off" in reasons
    assert all(reason in page.text for reason in reasons)


def test_a_fit_has_one_colour_in_the_text_the_table_and_the_plots(report):
    html, lines = report._repr_html_(), report.plot("calibration").axes[0].lines
    for name, line in zip(["far", "nuts"], lines[1:], strict=False):
        found = re.findall(rf'(#\w{{6}})">(?:</span>)?<bdi>{name}<', html)
        assert len(found) > 3
        assert set(found) == {to_hex(line.get_color())}


def test_a_notebook_gets_one_element_whose_styles_reach_no_further(report):
    html = report._repr_html_()
    assert Page(html).tags[0][1]["class"].startswith("bnn-report")
    assert not {"html", "body", "title"} & {tag for tag, _ in Page(html).tags}
    css = re.sub(
        r"/\*.*?\*/|:is\(.*?\)", "", re.search("<style>(.*)</style>", html, re.S)[1], flags=re.S
    )
    selectors = [
        each.strip() for rule in re.findall(r"([^{}]+)\{", css) for each in rule.split(",")
    ]
    assert len(selectors) > 20
    assert all(selector.startswith((".bnn-report", "@container")) for selector in selectors)
