"""The pages of figures are as their commands write them, and the overview and its chart follow from them."""

import re
import shutil
from xml.etree import ElementTree

import pytest

import overview
from harness.page import PAGES, template

SUITE_PAGES = sorted(PAGES.glob("*.md"))


def labels(chart):
    return [text.text for text in ElementTree.parse(chart).iterfind(".//{*}text")]


def sections(text):
    return [" ".join(section.split()) for section in re.split(r"(?m)^(?=## (?!Means and losses))", text)]


def test_the_overview_is_what_the_pages_give():
    written = PAGES.with_suffix(".md").read_text(encoding="utf-8")
    assert written == overview.overview(overview.read_pages(PAGES)), "run benchmarks/overview.py"
    assert [page.name for page in SUITE_PAGES if f"(performance/{page.name})" not in written] == []


def test_the_readmes_chart_has_the_pages_means():
    bars, drawn = overview.bars(overview.read_pages(PAGES)), labels(PAGES.with_name("headlines.svg"))
    assert [label for label in drawn if label in bars] == list(bars)
    assert [label for label in drawn if label.endswith("x")] == [f"{ratio:.2f}x" for ratio in bars.values()]


def test_the_chart_is_refused_without_a_page_that_it_needs(tmp_path):
    shutil.copytree(PAGES, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("gpu-layers.*"))
    with pytest.raises(SystemExit, match=r"gpu-layers\.md"):
        overview.bars(overview.read_pages(tmp_path))


@pytest.mark.parametrize("page", SUITE_PAGES, ids=lambda page: page.stem)
def test_the_prose_of_a_page_is_its_templates(page):
    suite = next(suite for suite in overview.SUITES if page.stem.startswith(suite))
    forms = [".*".join(map(re.escape, re.split(r" ?\{.*?\} ?", x))) for x in sections(template(suite))]
    for section in sections(page.read_text(encoding="utf-8")):
        assert any(re.fullmatch(form, section) for form in forms), section[:80]
