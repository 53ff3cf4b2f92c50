"""Races fp16, bf16 and int8 on the CPU against recurro's float32, and int8 against ONNX Runtime's.

The rows are the layers with 256 units or more, and with RECURRO_SHARED set, the real models.
"""

import logging
import math
import os
import statistics
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import recurro
from cpu_layers import SHAPES, layer_problems
from harness.page import host_vectors, write_part
from harness.scoreboard import argument_parser, markdown_table, microseconds, select
from problems import speech_and_text as tasks
from problems.layers import LayerProblem
from problems.real_models import model_feeds, model_path
from recurro.bench.agreement import Arrays
from recurro.bench.contest import Contestant
from recurro.bench.contestants import enter_onnxruntime, enter_recurro
from recurro.engines.cpu.machine.target import host_target
from recurro.runtime.race import Race, race

PEER = "onnxruntime int8"
#: The relative RMS error that a layer may have.
BOUNDS = {"float32": 1e-5, "fp16": 1e-3, "bf16": 1e-2, "int8": 3e-2, PEER: math.inf}
LAYERS = layer_problems([shape for shape in SHAPES if shape[2] >= 256])
MODELS = ("silero-vad", "dtln-1", "dtln-2", "nakdimon", "ppocr-v2-rec", "ddddocr", "ddddocr-int8")


def relative_error(got: Any, want: Any) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def own(model: Any, feeds: Arrays, precision: str | None = None) -> Contestant:
    return enter_recurro(recurro.compile(model, threads=1, precision=precision, fallback=False), feeds)


def dynamically_quantized(source: bytes) -> bytes:
    """By ONNX Runtime's own tool, which has a form for LSTM and none for GRU."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(onnx.load_from_string(source), path := Path(folder, "model.onnx"))
        return path.read_bytes()


def layer_race(problem: LayerProblem, rounds: int) -> tuple[Race, dict[str, float]]:
    source, feeds = problem.onnx_model(), problem.arrays()
    small = recurro.quantize(source, [feeds], max_error=math.inf, state={}, threads=1, verbose=False)
    entered = {"float32": own(source, feeds), "int8": own(small, feeds)}
    entered |= {precision: own(source, feeds, precision) for precision in ("fp16", "bf16")}
    if problem.cell == "lstm":
        entered[PEER] = enter_onnxruntime(dynamically_quantized(source), feeds, 1)
    want = problem.expected(problem.feeds())["Y"].numpy()
    errors = {name: relative_error(x.answer()["Y"], want) for name, x in entered.items()}
    for name, error in errors.items():
        if not error <= BOUNDS[name]:
            raise SystemExit(f"{problem.name}: {name} has an error of {error:.2g}")
    return race({name: x.call for name, x in entered.items()}, rounds=rounds), errors


def layer_tables(rows: Iterable[str], rounds: int) -> list[str]:
    lines: list[list[str]] = []
    means: dict[str, list[float]] = {}
    for row in rows:
        problem = LAYERS[row]
        result, errors = layer_race(problem, rounds)
        gains = {name: result.speedup(name, over="float32") for name in ("fp16", "bf16", "int8")}
        batch = "batch 1" if problem.batch == 1 else "batch 8 and up"
        for name, gain in gains.items():
            means.setdefault(f"{name} against float32, {batch}", []).append(gain)
        cells = [row, microseconds(result.median("float32")), *(f"{x:.2f}x" for x in gains.values())]
        cells.append(f"{errors['int8']:.3f}")
        if PEER in errors:
            # Without VNNI, an exact product takes twice the instructions of the peer's saturating one.
            rows_apart = f", {batch}" * (host_target().dotted_bytes is None)
            gain = result.speedup("int8", over=PEER)
            means.setdefault(f"int8 LSTM against ONNX Runtime's{rows_apart}", []).append(gain)
            cells += [f"{gain:.2f}x", f"{errors[PEER]:.3f}"]
        lines.append([*cells, "-", "-"][:8])
        print(*lines[-1], flush=True)
    summary = [[name, str(len(x)), f"{statistics.geometric_mean(x):.2f}x"] for name, x in means.items()]
    columns = ["row", "float32", "fp16", "bf16", "int8", "its error", "against ONNX Runtime's", "its error"]
    return [markdown_table(["measure", "rows", "mean"], summary), markdown_table(columns, lines)] * bool(
        lines
    )


def calibration(folder: Path, name: str) -> list[Mapping[str, Any]]:
    """Speech models get another speaker than the one that they are judged on."""
    samples = tasks.clip(folder, "second-speaker")
    if name == "silero-vad":
        return [{"input": x, "sr": tasks.RATE} for x in tasks.silero_frames(samples)]
    entry = tasks.entry_of(folder, name)
    if name.startswith("dtln"):
        frames = tasks.dtln_frames(folder / "dtln-1/model.onnx", samples)[name == "dtln-2"]
        return [{entry["frame_input"]: x} for x in frames]
    return [model_feeds(folder, entry)]


def quality(folder: Path, name: str, small: Any) -> str:
    path, noisy = model_path(folder, entry := tasks.entry_of(folder, name)), tasks.clip(folder, "noisy")
    if name == "silero-vad":
        return f"{np.mean(tasks.speech(small, noisy) == tasks.speech(path, noisy)):.1%} of decisions agree"
    if name.startswith("dtln"):
        floats = {x: folder / x / "model.onnx" for x in ("dtln-1", "dtln-2")}
        pairs = (list(x.values()) for x in (floats | {name: small}, floats))
        after, before = (
            tasks.si_sdr(tasks.denoised(a, b, noisy), tasks.clip(folder, "clean")) for a, b in pairs
        )
        return f"SI-SDR {after - before:+.2f} dB"
    feeds = model_feeds(folder, entry)
    got, want = own(small, feeds).answer(), enter_onnxruntime(path, feeds, 1).answer()
    if "ocr" in name:
        return "the same text" if tasks.letters(dict(got)) == tasks.letters(dict(want)) else "OTHER TEXT"
    agreeing = np.mean([got[y].argmax(-1) == want[y].argmax(-1) for y in want])
    return f"{agreeing:.1%} of labels agree"


def model_table(folder: Path, rows: Iterable[str], rounds: int) -> list[str]:
    lines = []
    for name in rows:
        entry = tasks.entry_of(folder, name)
        path, feeds = model_path(folder, entry), model_feeds(folder, entry)
        small: Path | onnx.ModelProto
        if not path.exists():
            print(f"{name} is skipped: models.py --fetch downloads it")
            continue
        if name.endswith("int8"):
            small, rival, entered = path, PEER, {PEER: enter_onnxruntime(path, feeds, 1)}
        else:
            small, rival = (
                recurro.quantize(path, calibration(folder, name), threads=1, verbose=False),
                "float32",
            )
            entered = {rival: own(path, feeds), "fp16": own(path, feeds, "fp16")}
        result = race({k: x.call for k, x in (entered | {"int8": own(small, feeds)}).items()}, rounds=rounds)
        gains = [
            f"{result.speedup(x, over=rival):.2f}x" if x in result.samples else "-" for x in ("fp16", "int8")
        ]
        lines.append(
            [name, f"{microseconds(result.median(rival))}, {rival}", *gains, quality(folder, name, small)]
        )
        print(*lines[-1], flush=True)
    return [markdown_table(["model", "against", "fp16", "int8", "int8's quality"], lines)] * bool(lines)


def main() -> None:
    parser = argument_parser(__doc__, "'lstm-*' or 'dtln-*'")
    parser.add_argument("--page", type=Path, help="write the results into this Markdown page")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # ONNX Runtime's tool gives advice for each model.
    shared, target = os.environ.get("RECURRO_SHARED"), host_target()
    rows = select([*LAYERS, *(MODELS if shared else ())], arguments.rows)
    tables = layer_tables([row for row in rows if row in LAYERS], arguments.rounds)
    tables += model_table(Path(shared or "", "models"), [x for x in rows if x in MODELS], arguments.rounds)
    print("", *tables, sep="\n\n")
    if arguments.page:
        vectors, key = host_vectors()
        vectors += " and VNNI" * (target.isa.multiplies_pairs and bool(target.dotted_bytes))
        method = (
            f"`python benchmarks/low_precision.py`, on one thread of a {target.cpu}. Times are "
            "microseconds a call, and errors are relative RMS.\nModels are quantized with the defaults. "
            "The speech models are calibrated on one speaker, and judged on another in noise."
        )
        write_part(
            arguments.page, f"low-precision-{key}", [f"## Low precision, with {vectors}", method, *tables]
        )


if __name__ == "__main__":
    main()
