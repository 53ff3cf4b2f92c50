"""Every example in the manual runs as it stands, and every link leads somewhere."""

import os
import re
import subprocess
import sys

import pytest

from support.doc_files import write_files
from support.pages import PAGES, ROOT, blocks, is_present

#: Its code is for a changed tree, in which `test_adding_an_op.py` runs it.
RUN_ELSEWHERE = "adding-an-op.md"


def run_page(page, folder):
    write_files(folder)
    script = "__import__('support.pages').pages.run(__import__('pathlib').Path(__import__('sys').argv.pop()))"
    paths = os.pathsep.join(map(str, [ROOT / "tests", *filter(os.path.isabs, sys.path)]))
    environment = os.environ | {"PYTHONPATH": paths, "RECURRO_CACHE": str(folder / "cache")}
    command = [sys.executable, "-c", script, page]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page.name != RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page_run(page, tmp_path):
    found = blocks(page)
    if any(re.search(r"import (recurro\.)?torch", x.code) and not x.needs for x in found):
        pytest.importorskip("torch")
    if not any(all(map(is_present, block.needs)) for block in found):
        pytest.skip(f"it needs {', '.join(sorted(found[0].needs))}")
    done = run_page(page, tmp_path)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("<!-- given: n = 2 -->\n```python\nassert n == 3\n```\n", 'page.md", line 5'),
        ("    recurro run missing.onnx\n", "recurro run missing.onnx"),
    ],
)
def test_an_example_that_fails_is_found(tmp_path, text, words):
    (tmp_path / "page.md").write_text(f"# A page\n\n{text}")
    done = run_page(tmp_path / "page.md", tmp_path)
    assert done.returncode == 1 and words in done.stderr


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


every_page = pytest.mark.parametrize(
    "page",
    sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "benchmarks/README.md"]),
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)


@every_page
def test_the_files_that_a_page_names_exist(page):
    text = page.read_text(encoding="utf-8")
    named = re.findall(r"(?<![\w/.])(?:src|tests|tools|benchmarks|examples)/[\w./-]*\w", text)
    to_create = re.findall(r"Create\s+`(\S+)`", text)
    assert [name for name in named if name not in to_create and not (ROOT / name).exists()] == []


@every_page
def test_the_links_of_a_page_lead_to_files_and_headings(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == []
