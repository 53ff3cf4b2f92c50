"""The source keeps the shape that CONTRIBUTING.md describes. import-linter checks the imports."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src/recurro"


def test_a_public_class_name_means_one_thing():
    homes = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(path.relative_to(PACKAGE).as_posix())
    # recurro.torch.RNN stands in for torch.nn.RNN, so it has to bear that name.
    assert {name: sorted(x) for name, x in homes.items() if len(x) > 1} == {
        "RNN": ["api/rnn/rnn.py", "torch/layers.py"]
    }


def test_the_folders_of_tests_mirror_those_of_the_source():
    folders = {path.parent.relative_to(ROOT / "tests").as_posix() for path in ROOT.glob("tests/**/test_*.py")}
    # A folder named torch would hide the package of that name.
    folders = {folder.replace("pytorch", "torch") for folder in folders}
    others = {folder.partition("/")[0] for folder in folders if not (PACKAGE / folder).is_dir()}
    assert others <= {"acceptance", "benchmarks", "docs", "examples", "stress"}
