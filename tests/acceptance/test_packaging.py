"""What a wheel holds and needs. `make installs` tries real installs, which take minutes."""

import fnmatch
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src/recurro"
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def test_every_file_of_the_package_goes_into_the_wheel():
    patterns = ["*.py", "*.pyc", *SETTINGS["tool"]["setuptools"]["package-data"]["*"]]
    names = {path.name for path in PACKAGE.rglob("*") if path.is_file()}
    assert {name for name in names if not any(fnmatch.fnmatch(name, x) for x in patterns)} == set()


def test_what_the_package_imports_is_declared_and_each_dependency_is_imported():
    def modules(requirements):
        return {re.match(r"[a-z_]+", requirement)[0] for requirement in requirements}

    imported = {"ml_dtypes"}  # It is imported by name, when a dtype needs it.
    for path in PACKAGE.rglob("*.py"):
        for line in re.findall(
            r"(?m)^ *(?:import [\w.]+(?: as \w+)?$|from [\w.]+ import )", path.read_text("utf-8")
        ):
            imported.add(line.split()[1].partition(".")[0])
    required = modules(SETTINGS["project"]["dependencies"])
    optional = modules(x for extra in SETTINGS["project"]["optional-dependencies"].values() for x in extra)
    # protobuf comes with onnx, and OpenVINO is raced only where it is present.
    assert imported - sys.stdlib_module_names - optional - {"recurro", "google", "openvino"} == required
