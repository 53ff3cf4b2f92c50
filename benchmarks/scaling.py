"""Measures what must grow no faster than the job: compiling, long sequences, memory in use, and starting.

With RECURRO_SHARED it also times each real model's first call, and how long that stops another thread.
"""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import recurro
from harness.command import announced, argument_parser, optional_models, publish, select
from harness.host import host_machine
from harness.page import Comparison, Machine, Page, markdown_table, span
from problems.layers import LayerProblem
from problems.real_models import model_feeds, model_path
from recurro.passes.reroll import choice
from recurro.runtime.race import wall_time

WIDTH = 16
#: The nodes that are repeated. `x` is the last block's result, `first` the model's input, and `w` and `b` are
#: weights of the block's own.
BLOCKS = {
    "pointwise": ["a = Mul(x, b)", "y = Tanh(a)"],
    "dense": ["a = MatMul(x, w)", "c = Add(a, b)", "d = Relu(c)", "y = Add(d, x)"],
    "views": ["a = Transpose(x)", "s = Shape(x)", "c = Reshape(a, s)", "y = Add(c, first)"],
    "fan": ["a = Mul(first, b)", "c = Softmax(a)", "y = Add(x, c)"],
}
#: What is measured, its first and second value, and the change between them.
Row = tuple[str, str, str, str]


def repeated(block: list[str], count: int, seed: int = 0) -> bytes:
    """A model of about `count` nodes."""
    rng, nodes, stored, last = np.random.default_rng(seed), [], [], "first"
    shapes, templates = {"w": (WIDTH, WIDTH), "b": (WIDTH,)}, list(map(onnx.parser.parse_node, block))
    for n in range(count // len(block)):
        for node in templates:
            names = [{"x": last, "first": "first"}.get(x, f"{x}{n}") for x in node.input]
            nodes.append(helper.make_node(node.op_type, names, [f"{node.output[0]}{n}"]))
            for name in shapes.keys() & node.input:
                weights = rng.normal(size=shapes[name]).astype(np.float32) / (WIDTH * count)
                stored.append(numpy_helper.from_array(weights, f"{name}{n}"))
        last = f"y{n}"
    first, result = (
        helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, (4, WIDTH)) for x in ("first", last)
    )
    graph = helper.make_graph(nodes, "g", [first], [result], stored)
    return bytes(helper.make_model(graph).SerializeToString())


def memory(field: str = "VmRSS") -> float:
    """A size from the process's status, in MiB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def first_call(model: bytes) -> None:
    recurro.compile(model, threads=1).run({"first": np.ones((4, WIDTH), np.float32)})


def compiling(block: list[str], count: int) -> tuple[float, float]:
    """Returns the processor's seconds for compiling, and the MiB by which the peak rose."""
    choice.LEAST_STEPS = count  # The blocks would else become one scan, which hardly grows.
    first_call(repeated(block, 8))
    model, before, start = repeated(block, count), memory(), time.process_time()
    first_call(model)
    return time.process_time() - start, memory("VmHWM") - before


def first_call_of(path: Path, feeds: dict[str, Any], ticks: bool) -> tuple[float, float, float]:
    """The seconds from opening a file to its first result, with an empty cache and after the imports.

    Then come those of all its threads' processor time. Last is the most by which another thread's sleep of a
    millisecond is lengthened, if one `ticks`.
    """
    first_call(repeated(BLOCKS["pointwise"], 2))
    pauses = [0.0]

    def tick() -> None:
        while True:
            pauses.append(wall_time(partial(time.sleep, 1e-3), 1) - 1e-3)

    with tempfile.TemporaryDirectory() as os.environ["RECURRO_CACHE"]:
        if ticks:
            threading.Thread(target=tick, daemon=True).start()
        start, spent = time.perf_counter(), time.process_time()
        model = recurro.compile(path, threads=1)
        model.run(feeds)
        seconds, spent = time.perf_counter() - start, time.process_time() - spent
        time.sleep(0.01)  # The other thread notes its last pause.
        return seconds, spent, max(pauses)


def growth_over_calls() -> float:
    problem = LayerProblem("lstm", 1, 1, 8)
    model, feeds = recurro.compile(problem.onnx_model(), threads=1), problem.arrays()
    model.run(feeds)
    before = memory()
    for _ in range(1_000_000):
        model.run(feeds)
    return memory() - before


def growth_over_models() -> float:
    def use(number: int) -> None:
        problem = LayerProblem(("lstm", "gru")[number % 2], 5, 1 + number % 3, 8 + number)
        recurro.compile(problem.onnx_model()).run(problem.arrays())

    use(300)
    before = memory()
    for number in range(300):
        use(number)
    return memory() - before


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def compile_rows(name: str) -> Iterator[Row]:
    small, large = (alone(compiling, BLOCKS[name], count) for count in (2000, 20_000))
    for unit, few, many in zip(("s", "MiB"), small, large, strict=True):
        yield (
            f"compiling 2,000 and 20,000 nodes ({name}), {unit}",
            f"{few:.1f}",
            f"{many:.1f}",
            f"{many / few:.1f}x",
        )


def first_call_rows(name: str, path: Path, feeds: dict[str, Any]) -> Iterator[Row]:
    (seconds, spent, _), (*_, pause) = (alone(first_call_of, path, feeds, ticks) for ticks in (False, True))
    yield (
        f"{name}: the first call, s, and another thread's longest pause, ms",
        f"{seconds:.2f}",
        f"{pause * 1e3:.0f}",
        f"{spent:.2f} s of processor time",
    )


def length_rows() -> Iterator[Row]:
    seconds = []
    for steps in (10_000, 1_000_000):
        problem = LayerProblem("lstm", steps, 1, 32)
        model, feeds = recurro.compile(problem.onnx_model(), threads=1), problem.arrays()
        seconds.append(min(wall_time(partial(model.run, feeds), 1) for _ in range(4)) / steps * 1e9)
    yield (
        "an LSTM of 10,000 and of 1,000,000 steps, ns a step",
        f"{seconds[0]:.0f}",
        f"{seconds[1]:.0f}",
        f"{seconds[1] / seconds[0]:.2f}x",
    )


def growth_rows() -> Iterator[Row]:
    yield "resident memory after a million calls, MiB", "", "", f"{alone(growth_over_calls):+.1f}"
    yield "resident memory after 300 models, MiB", "", "", f"{alone(growth_over_models):+.1f}"


def import_rows() -> Iterator[Row]:
    commands = [[sys.executable, "-c", f"import {name}"] for name in ("numpy", "recurro")]
    rounds = [
        [wall_time(partial(subprocess.check_call, command), 1) for command in commands] for _ in range(15)
    ]
    numpy, own = (statistics.median(side) for side in zip(*rounds, strict=True))
    yield "importing numpy and recurro, s", f"{numpy:.3f}", f"{own:.3f}", f"{own - numpy:+.3f}"


def real_models(folder: Path | None, other: Path | None) -> Iterator[tuple[str, Path, dict[str, Any]]]:
    """The name, file and feeds of each model that is at hand."""
    for entry in json.loads((folder / "manifest.json").read_text()) if folder else ():
        if folder and (path := model_path(folder, entry)).exists():
            yield entry["name"], path, model_feeds(folder, entry)
    if other:
        yield other.stem, other, dict(np.load(other.with_name("inputs.npz")))


def page(machine: Machine, rows: Sequence[Row]) -> Page:
    def growth(unit: str, cost: str) -> Comparison:
        ratios = [float(row[-1].removesuffix("x")) for row in rows if row[0].endswith(f"), {unit}")]
        result = f"{span(ratios, '{:.1f}')} times {cost}"
        peer = "recurro on 2,000 nodes"
        return Comparison("compiling 20,000 nodes", peer, len(ratios), result, is_headline=unit == "s")

    fields = {"width": WIDTH, "rows": markdown_table(["measure", "first", "second", "change"], rows)}
    return Page("scaling", machine, [growth("s", "as long"), growth("MiB", "the memory")], fields)


def main() -> None:
    suites = {f"compile-{name}": compile_rows(name) for name in BLOCKS}
    suites |= {"length": length_rows(), "growth": growth_rows(), "import": import_rows()}
    parser = argument_parser(__doc__, ", ".join([*suites, "'first-*'"]), rounds=None)
    parser.add_argument("--model", type=Path, help="one more ONNX file, with inputs.npz beside it")
    arguments = parser.parse_args()
    for name, path, feeds in real_models(optional_models(arguments), arguments.model):
        suites[f"first-{name}"] = first_call_rows(name, path, feeds)
    os.environ["RECURRO_CACHE"] = os.devnull
    rows = [row for name in announced(select(suites, arguments.rows)) for row in suites[name]]
    publish(page(host_machine(), rows), arguments.page)


if __name__ == "__main__":
    main()
