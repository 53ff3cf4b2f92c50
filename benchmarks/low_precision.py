"""Races fp16, bf16 and int8 on the CPU against recurro's float32, and int8 against ONNX Runtime's.

The rows are wide layers, small and odd ones, and with RECURRO_SHARED set, the real models.
"""

import logging
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

import recurro
from cpu_layers import SHAPES, layer_problems
from harness.command import announced, argument_parser, optional_models, publish, select
from harness.host import host_machine
from harness.page import Comparison, Machine, Page, markdown_table, mean_speedup, microseconds, times
from problems import speech_and_text as tasks
from problems.layers import LayerProblem
from problems.real_models import model_feeds, model_path
from recurro.bench.agreement import Arrays
from recurro.bench.contest import Contestant
from recurro.bench.contestants import enter_onnxruntime, enter_recurro
from recurro.engines.cpu.machine.target import host_target
from recurro.runtime.race import Race, race

PEER = "onnxruntime int8"
PRECISIONS = ("fp16", "bf16", "int8")
#: The relative RMS error that a layer may have.
BOUNDS = {"float32": 1e-5, "fp16": 1e-3, "bf16": 1e-2, "int8": 3e-2, PEER: math.inf}
WIDE = layer_problems([shape for shape in SHAPES if shape[2] >= 256])
SMALL = layer_problems([(1, 1, 64), (1, 33, 16), (100, 1, 32), (100, 1, 64), (100, 3, 100), (100, 7, 33)])
LAYERS = WIDE | SMALL
MODELS = ("silero-vad", "dtln-1", "dtln-2", "nakdimon", "ppocr-v2-rec", "ddddocr", "ddddocr-int8")


class LayerResult(NamedTuple):
    """The times and the relative errors of a layer, in each precision."""

    race: Race
    errors: Mapping[str, float]


class ModelResult(NamedTuple):
    """The times of a real model, the contestant to compare them with, and how well int8 does the task."""

    race: Race
    rival: str
    quality: str


def relative_error(got: Any, want: Any) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def own(model: Any, feeds: Arrays, precision: str | None = None) -> Contestant:
    return enter_recurro(recurro.compile(model, threads=1, precision=precision, fallback=False), feeds)


def dynamically_quantized(source: bytes) -> bytes:
    """Quantizes a model with ONNX Runtime's own tool, which has a form for LSTM and none for GRU."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(onnx.load_from_string(source), path := Path(folder, "model.onnx"))
        return path.read_bytes()


def layer_race(problem: LayerProblem, rounds: int) -> LayerResult:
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
    return LayerResult(race({name: x.call for name, x in entered.items()}, rounds=rounds), errors)


def calibration(folder: Path, name: str) -> list[Mapping[str, Any]]:
    """The feeds to calibrate with. Speech models get another speaker than the one they are judged on."""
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


def model_race(folder: Path, name: str, rounds: int) -> ModelResult:
    entry = tasks.entry_of(folder, name)
    path, feeds = model_path(folder, entry), model_feeds(folder, entry)
    small: Path | onnx.ModelProto
    if name.endswith("int8"):
        small, rival, entered = path, PEER, {PEER: enter_onnxruntime(path, feeds, 1)}
    else:
        small, rival = recurro.quantize(path, calibration(folder, name), threads=1, verbose=False), "float32"
        entered = {rival: own(path, feeds)} | {x: own(path, feeds, x) for x in ("fp16", "bf16")}
    result = race({k: x.call for k, x in (entered | {"int8": own(small, feeds)}).items()}, rounds=rounds)
    return ModelResult(result, rival, quality(folder, name, small))


def comparisons(layers: Mapping[str, Race], models: Mapping[str, Race], has_vnni: bool) -> list[Comparison]:
    def line(measure: str, races: Mapping[str, Race], name: str, over: str, headline: bool) -> Comparison:
        ratios = {row: x.speedup(name, over) for row, x in races.items() if {name, over} <= x.samples.keys()}
        peer = "ONNX Runtime in int8" if over == PEER else "recurro in float32"
        return mean_speedup(measure, peer, ratios, is_headline=headline)

    wide, small = ({row: x for row, x in layers.items() if row in rows} for rows in (WIDE, SMALL))
    batches = {
        "batch 1": {row: x for row, x in wide.items() if WIDE[row].batch == 1},
        "batch 8 and up": {row: x for row, x in wide.items() if WIDE[row].batch > 1},
    }
    # Without VNNI, an exact product takes twice the instructions of the peer's, which shows at large batches.
    against_peer = {"int8 LSTM": wide} if has_vnni else {f"int8 LSTM, {k}": x for k, x in batches.items()}
    return [
        *(line(measure, races, "int8", PEER, True) for measure, races in against_peer.items()),
        *(
            line(f"{name} layers, {batch}", races, name, "float32", False)
            for batch, races in (batches | {"small": small}).items()
            for name in PRECISIONS
        ),
        *(line(f"{name} models", models, name, "float32", name == "int8") for name in PRECISIONS),
    ]


def gain(result: Race, name: str, over: str) -> str:
    return times(result.speedup(name, over)) if {name, over} <= result.samples.keys() else "-"


def page(
    machine: Machine, has_vnni: bool, layers: Mapping[str, LayerResult], models: Mapping[str, ModelResult]
) -> Page:
    layer_rows, model_rows = [], []
    for row, (result, errors) in layers.items():
        gains = [gain(result, name, "float32") for name in PRECISIONS]
        ours, theirs = (f"{errors[name]:.3f}" if name in errors else "-" for name in ("int8", PEER))
        time = microseconds(result.median("float32"))
        layer_rows.append([row, time, *gains, ours, gain(result, "int8", PEER), theirs])
    for row, (result, rival, judged) in models.items():
        gains = [gain(result, name, rival) for name in PRECISIONS]
        model_rows.append([row, f"{microseconds(result.median(rival))}, {rival}", *gains, judged])
    columns = ["row", "float32", *PRECISIONS, "int8's error", "int8 against ONNX Runtime's", "its error"]
    fields = {
        "vnni": " and VNNI" * has_vnni,
        "layers": markdown_table(columns, layer_rows),
        "models": markdown_table(["model", "against", *PRECISIONS, "int8's quality"], model_rows),
    }
    lines = comparisons(
        {k: x.race for k, x in layers.items()}, {k: x.race for k, x in models.items()}, has_vnni
    )
    return Page("low-precision", machine, lines, fields)


def main() -> None:
    arguments = argument_parser(__doc__, "'lstm-*' or 'dtln-*'").parse_args()
    logging.disable(logging.WARNING)  # ONNX Runtime's tool gives advice for each model.
    folder = optional_models(arguments)
    layers, models, target = {}, {}, host_target()
    for row in announced(select([*LAYERS, *(MODELS if folder else ())], arguments.rows)):
        if row in LAYERS:
            layers[row] = layer_race(LAYERS[row], arguments.rounds)
        elif folder and model_path(folder, tasks.entry_of(folder, row)).exists():
            models[row] = model_race(folder, row, arguments.rounds)
        else:
            print(f"{row} is skipped: models.py --fetch downloads it")
    has_vnni = target.isa.multiplies_pairs and bool(target.dotted_bytes)
    publish(page(host_machine(["onnxruntime"]), has_vnni, layers, models), arguments.page)


if __name__ == "__main__":
    main()
