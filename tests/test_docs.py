import re

import pytest
from cases import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIALS = sorted((ROOT / "tutorials").glob("*.md"))


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


# That of compare.md runs in diagnostics/test_manual.py.
EXAMPLES = [page for page in PAGES if examples(page) and page.stem != "compare"]


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.stem)
@pytest.mark.filterwarnings("error::RuntimeWarning:pyro_bnn")
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(examples(page)), names)
    assert "bnn" in names


def links(page):
    return re.findall(r"\]\(([^):#]*)(?:#([^)]+))?\)", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES + TUTORIALS, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    def leads(path, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not leads(*link)] == []


def test_the_readme_leads_to_every_page():
    readme, *pages = PAGES + TUTORIALS
    assert set(pages) <= {ROOT / path for path, _ in links(readme)}
