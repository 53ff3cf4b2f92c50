"""Times a new process from its start to a model's first result, imports included, beside ONNX Runtime."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import recurro
from harness.scoreboard import positive
from recurro.bench.agreement import Tolerance, compare

PEER = "ONNX Runtime"
#: Each leaves its `outputs`, given `path`, `plan` and `feeds`.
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
SCRIPT = """import os, sys, time, numpy as np
path, plan, inputs, answer = sys.argv[1:]
feeds = dict(np.load(inputs))
{}
print(time.time())
np.savez(answer, *outputs.values())
"""


def seconds_to_result(start: str, files: list[Path]) -> float:
    before = time.time()
    command = [sys.executable, "-W", "ignore", "-c", SCRIPT.format(STARTS[start]), *map(str, files)]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an ONNX file")
    parser.add_argument("inputs", type=Path, help="its feeds, as .npz")
    parser.add_argument("--rounds", type=positive, default=15)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(RECURRO_CACHE=scratch, ORT_DISABLE_TELEMETRY="1")
        plan, answer = Path(scratch, "model.rcr"), Path(scratch, "answer.npz")
        model = recurro.compile(arguments.model)
        model.prepare(dict(np.load(arguments.inputs)))
        model.save(plan)
        files, answers = [arguments.model, plan, arguments.inputs, answer], {}
        for start in STARTS:
            seconds_to_result(start, files)
            answers[start] = dict(np.load(answer))
            if not all(found.ok for found in compare(answers[start], answers[PEER], Tolerance())):
                raise SystemExit(f"the answer of the {start} differs from {PEER}'s")
        samples: dict[str, list[float]] = {start: [] for start in STARTS}
        for _ in range(arguments.rounds):
            for start in random.sample(list(STARTS), len(STARTS)):
                samples[start].append(seconds_to_result(start, files))
    print(f"| start | median, ms | of {PEER}'s time |\n| --- | --: | --: |")
    for start, seconds in samples.items():
        ratio = statistics.median(own / peer for own, peer in zip(seconds, samples[PEER], strict=True))
        print(f"| {start} | {statistics.median(seconds) * 1e3:.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
