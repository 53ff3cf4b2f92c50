"""Reads the examples in a page of the manual, and runs them in the current folder.

A comment just before a block adds to it. `<!-- given: CODE -->` is Python that makes what a reader would have
already, and `<!-- needs: gpu, dask -->` names a GPU or modules without which the block is left out.
"""

import importlib.util
import json
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(
    r"(?P<comments>(?:^<!-- (?:given|needs):(?:(?!-->).)*-->\n+)*)"
    r"(?:^```(?P<language>\w*)\n(?P<fenced>.*?)^```$|(?<=\n\n)(?P<indented>(?: {4}[^\n]*\n)+))",
    re.DOTALL | re.MULTILINE,
)


class Block(NamedTuple):
    line: int
    language: str
    code: str
    given: str
    needs: frozenset[str]

    def commands(self):
        """Those that need nothing but recurro, a C compiler, and a device that is here."""
        lines = self.code.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        own = (shlex.split(x, comments=True) for x in lines if x.lstrip().startswith(("recurro ", "cc ")))
        return [words for words in own if "cuda" not in words or is_present("gpu")]


def blocks(page):
    text, found = page.read_text(encoding="utf-8"), []
    for match in _BLOCK.finditer(text):
        notes = re.findall(r"<!-- (\w+):(.*?)-->", match["comments"], re.DOTALL)
        given = "\n".join(textwrap.dedent(note).strip() for kind, note in notes if kind == "given")
        needs = {name for kind, note in notes if kind == "needs" for name in re.findall(r"\w+", note)}
        part, language = ("indented", "sh") if match["indented"] else ("fenced", match["language"] or "text")
        found.append(
            Block(text.count("\n", 0, match.start(part)), language, match[part], given, frozenset(needs))
        )
    return [x for x in found if x.language != "text" and (x.language != "sh" or x.commands())]


def is_present(need):
    return Path("/dev/nvidiactl").exists() if need == "gpu" else importlib.util.find_spec(need) is not None


def run(page):
    scope = vars(sys.modules["__main__"])  # As in a reader's script, so that what a block defines pickles.
    found = [block for block in blocks(page) if all(map(is_present, block.needs))]
    program = [block.code for block in found if block.language == "c"]
    Path("main.c").write_text("".join(program) + "int main(void) { return 0; }\n")
    for block in found:
        if block.given:
            exec(f"import numpy as np, recurro\n{block.given}", scope)
        match block.language:
            case "python":
                exec(compile("\n" * block.line + block.code, str(page), "exec"), scope)
            case "json":
                json.loads(block.code)
            case "sh":
                for command in block.commands():
                    assert _status(command) == 0, (
                        f"{page.name}, after line {block.line}: {shlex.join(command)}"
                    )
            case other:
                assert other == "c", f"{page.name}, line {block.line}: nothing runs a block of {other}"


def _status(command):
    from recurro.cli import main

    if command[0] == "cc":
        return subprocess.call(command)
    try:
        return main(command[1:])
    except SystemExit as exit:
        return exit.code
