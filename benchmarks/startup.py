"""Times a new process from its start to a model's first result, imports included, beside ONNX Runtime."""

import compileall
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import recurro
from harness.command import argument_parser, models_folder, publish
from harness.host import host_machine
from harness.page import Comparison, Machine, Page, markdown_table, relative_cost
from recurro.bench.agreement import Tolerance, compare
from recurro.runtime.race import Race

PEER = "ONNX Runtime"
#: The ways to start. Each is given `path`, `plan` and `feeds`, and leaves its answer in `outputs`.
STARTS = {
    PEER: """import onnxruntime
session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
outputs = dict(zip([y.name for y in session.get_outputs()], session.run(None, feeds)))""",
    "trusted plan": "import recurro; outputs = recurro.load(plan, trusted=True, jit=False).run(feeds)",
    "warm cache": "import recurro; outputs = recurro.compile(path).run(feeds)",
    "untrusted plan, warm cache": "import recurro; outputs = recurro.load(plan).run(feeds)",
    "empty cache": """os.environ["RECURRO_CACHE"] += f"/{os.getpid()}"
import recurro; outputs = recurro.compile(path).run(feeds)""",
}
EMPTY_CACHE = "empty cache"
SCRIPT = """import os, sys, time, numpy as np
path, plan, inputs, answer = sys.argv[1:]
feeds = dict(np.load(inputs))
{}
print(time.time())
np.savez(answer, *outputs.values())
"""


def installed(folder: Path, has_bytecode: bool) -> dict[str, str]:
    """Copies recurro into `folder`, and returns an environment in which Python imports that copy."""
    package = Path(recurro.__file__).parent
    shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    if has_bytecode:
        compileall.compile_dir(folder, quiet=1)
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": "1"}


def race_starts(files: list[Path], environment: dict[str, str], rounds: int) -> Race:
    """A first run of each start is checked and not timed. It also fills the cache."""

    def seconds_to_result(start: str) -> float:
        command = [sys.executable, "-W", "ignore", "-c", SCRIPT.format(STARTS[start]), *map(str, files)]
        before = time.time()
        return float(subprocess.check_output(command, env=environment)) - before

    answers = {}
    for start in STARTS:
        seconds_to_result(start)
        answers[start] = dict(np.load(files[-1]))
        if not all(found.ok for found in compare(answers[start], answers[PEER], Tolerance())):
            raise SystemExit(f"the answer of the {start} differs from {PEER}'s")
    samples: dict[str, list[float]] = {start: [] for start in STARTS}
    for _ in range(rounds):
        for start in random.sample(list(STARTS), len(STARTS)):
            samples[start].append(seconds_to_result(start))
    return Race(samples)


def page(machine: Machine, model: str, with_bytecode: Race, without: Race) -> Page:
    races = (with_bytecode, without)
    shares = [{start: x.speedup(PEER, over=start) for start in STARTS if start != PEER} for x in races]
    rows = [[PEER, *(f"1.00 ({x.median(PEER) * 1e3:.0f} ms)" for x in races)]]
    for start in shares[0]:
        rows.append([start, *(f"{x[start]:.{1 if start == EMPTY_CACHE else 2}f}" for x in shares)])
    cold = f"{shares[0].pop(EMPTY_CACHE):.1f} times as long"
    lines = [
        relative_cost("from a plan or a warm cache", PEER, "as long", shares[0], is_headline=True),
        Comparison("with an empty cache", PEER, 1, cold, losses=EMPTY_CACHE, is_headline=True),
    ]
    table = markdown_table(["start", "with bytecode", "with no bytecode for recurro"], rows)
    return Page("startup", machine, lines, {"model": model, "rows": table})


def main() -> None:
    parser = argument_parser(__doc__, rounds=15)
    parser.add_argument("model", type=Path, nargs="?", help="an ONNX file; by default Silero VAD")
    parser.add_argument("inputs", type=Path, nargs="?", help="its feeds; by default inputs.npz beside it")
    arguments = parser.parse_args()
    path = arguments.model or models_folder() / "silero-vad" / "model.onnx"
    inputs = arguments.inputs or path.with_name("inputs.npz")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(RECURRO_CACHE=str(Path(scratch, "cache")), ORT_DISABLE_TELEMETRY="1")
        model = recurro.compile(path)
        model.prepare(dict(np.load(inputs)))
        model.save(plan := Path(scratch, "model.rcr"))
        files = [path, plan, inputs, Path(scratch, "answer.npz")]
        with_bytecode, without = (
            race_starts(files, installed(Path(scratch, name), name == "compiled"), arguments.rounds)
            for name in ("compiled", "source")
        )
    name = f"`{path.name}`" if arguments.model else "Silero VAD"
    publish(page(host_machine(["onnxruntime"]), name, with_bytecode, without), arguments.page)


if __name__ == "__main__":
    main()
