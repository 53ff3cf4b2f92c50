"""Measures memory on the CPU: a layer's scratch at two lengths, and the peak of a process with a plan."""

import argparse
import os
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import recurro
from problems.layers import CELLS, LayerProblem
from problems.real_models import float_entries, model_feeds, model_path

SCRATCH_SHAPES = [(1, 64), (1, 256), (8, 128), (64, 512)]
_STARTS = {
    "recurro": "import recurro; run = recurro.load(path, trusted=True, jit=False, threads=1).run",
    "onnxruntime": """import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
run = lambda feeds: session.run(None, feeds)""",
}
# getrusage would count the memory of the process that forked this one.
_SCRIPT = """import sys, numpy as np
path, feeds = sys.argv[1], dict(np.load(sys.argv[2]))
{}
for _ in range(3): run(feeds)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def scratch_bytes(problem: LayerProblem) -> int:
    """What a first call keeps, besides its outputs."""
    model = recurro.compile(problem.onnx_model(), threads=1)
    feeds = problem.arrays()
    model.prepare(feeds)
    tracemalloc.start()
    model.run(feeds)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return kept


def peak_bytes(runtime: str, path: Path, inputs: Path) -> int:
    command = [sys.executable, "-c", _SCRIPT.format(_STARTS[runtime]), str(path), str(inputs)]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    return 1024 * int(subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment).stdout)


def scratch_rows() -> Iterator[tuple[str, int, int]]:
    """With 200 steps, and with 2,000."""
    for cell in CELLS:
        for batch, hidden in SCRATCH_SHAPES:
            short, long = (scratch_bytes(LayerProblem(cell, steps, batch, hidden)) for steps in (200, 2000))
            yield f"{cell}-Tx{batch}x{hidden}", short, long


def peak_rows(folder: Path) -> Iterator[tuple[str, int, int]]:
    """recurro's, and ONNX Runtime's."""
    for entry in float_entries(folder):
        path, inputs = model_path(folder, entry), folder / entry["name"] / "inputs.npz"
        model = recurro.compile(path, threads=1)
        model.prepare(model_feeds(folder, entry))
        with tempfile.TemporaryDirectory() as scratch:
            model.save(plan := Path(scratch, "model.rcr"))
            yield entry["name"], peak_bytes("recurro", plan, inputs), peak_bytes("onnxruntime", path, inputs)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| scratch, KiB | T = 200 | T = 2,000 |\n| --- | --: | --: |")
    for name, short, long in scratch_rows():
        print(f"| {name} | {short / 2**10:.0f} | {long / 2**10:.0f} |", flush=True)
    if shared := os.environ.get("RECURRO_SHARED"):
        print("\n| peak, MiB | recurro | onnxruntime | ratio |\n| --- | --: | --: | --: |")
        for name, own, peer in peak_rows(Path(shared, "models")):
            print(f"| {name} | {own / 2**20:.0f} | {peer / 2**20:.0f} | {own / peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
