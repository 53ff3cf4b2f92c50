"""Installs the committed tree in empty environments, as users would, and tries each outside the checkout."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
#: The oldest torch has an environment of its own, and the linters are no part of the product.
_NOT_PINNED = ("torch", "dev")
_TORCH_TESTS = ["tests/pytorch", "tests/frontends/torch"]
#: The environments in which tests run, and those tests. The extra `torch` installs the newest torch.
_TESTS = {
    "oldest": ["tests"],
    "torch": _TORCH_TESTS,
    "oldest-torch": _TORCH_TESTS,
    "free-threaded": [
        "tests/api/test_threads.py",
        "tests/api/test_interrupts.py",
        "tests/runtime/test_locks.py",
    ],
}
#: Without these, the tests of exporting and of the examples would skip.
_FOR_TORCH_TESTS = ["onnxruntime", "onnxscript", "matplotlib"]
_CONDA_CREATE = ("micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge")

_FIRST_USE = """
import importlib.resources, subprocess, sys, numpy as np, onnx, recurro
assert recurro.__file__.startswith(sys.prefix), recurro.__file__
for name in ("py.typed", "plan/schema/plan.fbs", "runtime/cuda/include/exchange.cuh"):
    assert importlib.resources.files("recurro").joinpath(name).is_file(), name
graph = "g (float[T, 1, 4] x, float[1, 24, 4] w, float[1, 24, 8] r) => (float[] y) { y = GRU(x, w, r) }"
onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}'), "net.onnx")
for command in ("verify net.onnx", "compile net.onnx", "run net.rcr --trusted", "explain net.onnx -o g.html"):
    subprocess.run([f"{sys.prefix}/bin/recurro", *command.split()], check=True, stdout=subprocess.DEVNULL)
"""
#: What each extra is for.
_USES = {
    "bench": "import matplotlib, recurro.cli; recurro.cli.main('bench net.onnx --rounds 1'.split())",
    "cuda": "from recurro.runtime.cuda import arrays, blas, executable, nvrtc",
    "demo": "import onnxruntime, soundfile, soxr",
    "dask": "import recurro.dask",
    "examples": "import matplotlib, soundfile, soxr, websockets",
    "dev": "import importlinter, mypy, pytest, ruff, xdist",
    "torch": "import recurro.torch, torch; recurro.torch.GRU(4, 8)(torch.ones(3, 1, 4))[0].sum().backward()",
}


def oldest_requirements() -> list[str]:
    extras = (x for name, listed in EXTRAS.items() if name not in _NOT_PINNED for x in listed)
    return list(map(_oldest, (*PROJECT["dependencies"], *extras)))


def _oldest(requirement: str) -> str:
    return re.sub(r">=([^,]+).*", r"==\1", requirement)


def check(name: str, wheel: Path, folder: Path, pytest_arguments: list[str]) -> None:
    python = folder / "environment/bin/python"
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment |= {"RECURRO_CACHE": str(folder / "cache"), "ORT_DISABLE_TELEMETRY": "1"}

    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=folder, env=environment, check=True)

    def install(*wanted: str) -> None:
        run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", *wanted)

    special = {
        "wheel": [str(wheel)],
        "git": [f"git+{ROOT.as_uri()}"],
        "oldest": [str(wheel), *oldest_requirements()],
        "oldest-torch": [str(wheel), *map(_oldest, EXTRAS["torch"])],
        "free-threaded": [str(wheel)],
    }
    if name == "free-threaded":
        run(*_CONDA_CREATE, "--prefix", python.parents[1], "python-freethreading=3.14")
    else:
        run(sys.executable, "-m", "venv", "--without-pip", python.parents[1])
    install(*special.get(name, [f"{wheel}[{name}]"]))
    run(python, "-c", _FIRST_USE + (_USES[name] if name in EXTRAS else ""))
    if name in _TESTS:
        install("pytest", *(_FOR_TORCH_TESTS if "torch" in name else []))
        run(python, "-m", "pytest", "-q", *(pytest_arguments or [str(ROOT / path) for path in _TESTS[name]]))


def main() -> None:
    names = ["wheel", "git", *EXTRAS, "oldest", "oldest-torch", "free-threaded"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=names, help=f"among {', '.join(names)}")
    parser.add_argument(
        "--tests", nargs="+", default=[], help=f"those to run in {', '.join(_TESTS)}, in place of their own"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as dist:
        build = ["wheel", "--quiet", "--no-deps", "--wheel-dir", dist, f"git+{ROOT.as_uri()}"]
        subprocess.run([sys.executable, "-m", "pip", *build], check=True)
        for name in arguments.names:
            with tempfile.TemporaryDirectory() as folder:
                tests = [str(Path(test).absolute()) for test in arguments.tests]
                check(name, next(Path(dist).glob("*.whl")), Path(folder), tests)
            print(f"{name}: works", flush=True)


if __name__ == "__main__":
    main()
