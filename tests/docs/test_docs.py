"""Runs the programs in the README and the manual, and follows their links."""

import re

import pytest

from tests.helpers import ROOT

PAGES = [*sorted(ROOT.glob("[CR]*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("ignore:torch.*quantiz.* deprecated")
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks(page):
        if "import faiss" in block:  # tests/frameworks has Faiss, and runs this block.
            continue
        # The README's dense baselines are for the benchmark, and would take seconds at full size.
        block = block.replace("1_000_000", "1_000") if page.name == "README.md" else block
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("docs/*/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
