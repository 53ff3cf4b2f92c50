"""Measures memory on the CPU: the peak with a plan, a large layer after seven shapes, and scratch."""

import os
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import recurro
from harness.command import argument_parser, optional_models, publish
from harness.host import host_machine
from harness.page import Comparison, Machine, Page, markdown_table, relative_cost
from problems.layers import CELLS, LayerProblem
from problems.real_models import float_entries, model_feeds, model_path

#: A name, and the two sizes in bytes that are compared.
Row = tuple[str, int, int]

# (batch, hidden)
SCRATCH_SHAPES = [(1, 64), (1, 256), (8, 128), (64, 512)]
#: (cell, hidden), and the (steps, batch) of the calls that each meets.
LARGE_LAYERS = [("lstm", 4096), ("gru", 2048)]
SEVEN_SHAPES = [(4, 1), (30, 1), (1, 1), (4, 2), (1, 64), (2, 200), (9, 17)]
_STARTS = {
    "recurro": "import recurro; run = recurro.load(path, trusted=True, jit=False, threads=1).run",
    "compile": "import recurro; run = recurro.compile(path, threads=1).run",
    "onnxruntime": """import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
run = lambda feeds: session.run(None, feeds)""",
}
# getrusage would count the memory of the process that forked this one.
_SCRIPT = """import sys, numpy as np
field, path, *calls = sys.argv[1:]
{}
for file in calls: run(dict(np.load(file)))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith(field)))
"""


class Sharing(NamedTuple):
    """The sizes in bytes, after seven shapes, of the processes that ran a layer and of recurro's cache."""

    name: str
    weights: int
    first: int
    second: int
    peer: int
    cache: int


def scratch_bytes(problem: LayerProblem) -> int:
    """The memory that a first call keeps, besides its outputs."""
    model = recurro.compile(problem.onnx_model(), threads=1)
    feeds = problem.arrays()
    model.prepare(feeds)
    tracemalloc.start()
    model.run(feeds)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return kept


def process_bytes(field: str, start: str, path: Path, calls: Sequence[Path], cache: Path | str) -> int:
    """A field of /proc/self/status, in a new process that has run the model on each file of feeds."""
    command = [sys.executable, "-c", _SCRIPT.format(_STARTS[start]), field, *map(str, (path, *calls))]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "RECURRO_CACHE": str(cache)}
    return 1024 * int(subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment).stdout)


def peak_bytes(start: str, path: Path, inputs: Path) -> int:
    return process_bytes("VmHWM", start, path, [inputs] * 3, path.with_name("cache"))


def seven_shapes(cell: str, hidden: int) -> Sharing:
    with tempfile.TemporaryDirectory() as scratch:
        path, cache = Path(scratch, "model.onnx"), Path(scratch, "cache")
        proto = onnx.load_from_string(LayerProblem(cell, 1, 1, hidden).onnx_model())
        for port in (*proto.graph.input, *proto.graph.output):
            for dim in port.type.tensor_type.shape.dim:
                dim.Clear()
        onnx.save(proto, path)
        del proto
        calls = [Path(scratch, f"{steps}x{batch}.npz") for steps, batch in SEVEN_SHAPES]
        for file, shape in zip(calls, SEVEN_SHAPES, strict=True):
            np.savez(file, **LayerProblem(cell, *shape, hidden).arrays())
        starts = ("compile", "compile", "onnxruntime")
        first, second, peer = (process_bytes("VmRSS", start, path, calls, cache) for start in starts)
        cached = sum(file.stat().st_size for file in cache.rglob("*"))
        return Sharing(f"{cell}-{hidden}", path.stat().st_size, first, second, peer, cached)


def scratch_rows() -> Iterator[Row]:
    """Each layer's scratch memory with 200 steps, and with 2,000."""
    for cell in CELLS:
        for batch, hidden in SCRATCH_SHAPES:
            short, long = (scratch_bytes(LayerProblem(cell, steps, batch, hidden)) for steps in (200, 2000))
            yield f"{cell}-Tx{batch}x{hidden}", short, long


def peak_rows(folder: Path) -> Iterator[Row]:
    """Each model's peak memory with recurro, and with ONNX Runtime."""
    for entry in float_entries(folder):
        path, inputs = model_path(folder, entry), folder / entry["name"] / "inputs.npz"
        model = recurro.compile(path, threads=1)
        model.prepare(model_feeds(folder, entry))
        with tempfile.TemporaryDirectory() as scratch:
            model.save(plan := Path(scratch, "model.rcr"))
            yield entry["name"], peak_bytes("recurro", plan, inputs), peak_bytes("onnxruntime", path, inputs)


def page(machine: Machine, scratch: Sequence[Row], peaks: Sequence[Row], large: Sequence[Sharing]) -> Page:
    growth = f"at most {max(long / short for _, short, long in scratch):.1f} times the memory"
    shares = {name: own / peer for name, own, peer in peaks}
    held = {x.name: x.first / x.peer for x in large}
    lines = [
        relative_cost("a process that runs a plan", "ONNX Runtime", "the memory", shares, is_headline=True),
        relative_cost(
            "a large layer after seven shapes", "ONNX Runtime", "the memory", held, is_headline=True
        ),
        Comparison("a layer's scratch at 2,000 steps", "recurro at 200 steps", len(scratch), growth),
    ]
    peak_cells = [
        [x, f"{own / 2**20:.0f}", f"{peer / 2**20:.0f}", f"{shares[x]:.2f}"] for x, own, peer in peaks
    ]
    scratch_cells = [[x, f"{short / 2**10:.0f}", f"{long / 2**10:.0f}"] for x, short, long in scratch]
    large_cells = [[name, *(f"{size / 2**20:.0f}" for size in sizes)] for name, *sizes in large]
    large_columns = ["row", "weights", "first process", "second process", "ONNX Runtime", "disk cache"]
    tables = {
        "large": markdown_table(large_columns, large_cells),
        "peaks": markdown_table(["model", "recurro, MiB", "ONNX Runtime, MiB", "ratio"], peak_cells),
        "scratch": markdown_table(["row", "KiB at T = 200", "KiB at T = 2,000"], scratch_cells),
    }
    return Page("memory", machine, lines, tables)


def main() -> None:
    arguments = argument_parser(__doc__, rounds=None).parse_args()
    folder = optional_models(arguments)
    peaks = list(peak_rows(folder)) if folder else []
    large = [seven_shapes(*layer) for layer in LARGE_LAYERS]
    publish(page(host_machine(["onnxruntime"]), list(scratch_rows()), peaks, large), arguments.page)


if __name__ == "__main__":
    main()
