"""The command `quantize`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from recurro.bench.agreement import Arrays
from recurro.cli import flags
from recurro.cli.archives import check_destination, read_arrays
from recurro.cli.compiling import named_states
from recurro.cli.feeds import assignments, make_feeds
from recurro.cli.terminal import say, say_json
from recurro.errors import InputError
from recurro.ir.source import TensorInfo
from recurro.plan.atomic import replacing
from recurro.quantization import DEFAULT_MAX_ERROR


def quantize_command(
    path: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")],
    output: Annotated[Path | None, flags.output_option("FILE.onnx", "By default, MODEL.int8.onnx.")] = None,
    inputs: Annotated[
        list[Path] | None,
        Option(
            "--inputs",
            "--calibration",
            metavar="FILE.npz",
            help="One feed, or a recording with a leading axis of feeds. Repeatable.",
        ),
    ] = None,
    value: flags.Values = None,
    state: flags.States = None,
    context: Annotated[
        list[str] | None, Option(metavar="NAME=64", help="How much of each frame goes before the next.")
    ] = None,
    precision: Annotated[str, Option(help="Only int8.")] = "int8",
    max_error: Annotated[
        float, Option(min=0, help="The relative RMS error that an output may have.")
    ] = DEFAULT_MAX_ERROR,
    weights_only: Annotated[bool, Option("--weights-only", help="Leave activations in float.")] = False,
    threads: flags.Threads = None,
    as_json: flags.Json = False,
) -> None:
    """Write an int8 ONNX model, and report its error, size and speed.

    Without --inputs, only the weights are quantized.
    """
    from recurro.frontends.onnx import import_model
    from recurro.frontends.onnx.files import load, serialized
    from recurro.quantization.quantizer import quantized

    if flags.is_plan(path):
        raise InputError("quantize needs the ONNX model, and not a plan")
    if not inputs and (value or state or context):
        raise InputError("--value, --state and --context go with --inputs, the data to calibrate on")
    output = output or Path(f"{path.stem}.int8.onnx")
    check_destination(output, path, *inputs or ())
    source = import_model(model := load(path))
    recordings = [_recording(file, source.inputs, value or ()) for file in inputs] if inputs else None
    pairs = named_states(state, [y.name for y in source.outputs]) if state else None
    counts = {name: _count(name, text) for name, text in assignments("--context", context or ()).items()}
    result, report = quantized(
        model, recordings, precision, max_error, weights_only, pairs, counts or None, threads, measured=True
    )
    if (data := serialized(result)) is None:
        raise InputError(f"cannot write {output}: the model is still over protobuf's limit of 2 GiB")
    with replacing(output) as file:
        file.write(data)
    if as_json:
        say_json({"file": str(output), **report.to_dict()})
    else:
        say(f"{report}\n\nwrote {output}")


def _recording(file: Path, inputs: Sequence[TensorInfo], values: Sequence[str]) -> list[Arrays]:
    """An array with one axis more than its input has holds a feed for each index. The others are shared."""
    arrays, ranks = read_arrays(file), {x.name: len(x.shape) for x in inputs if x.shape is not None}
    given = {*arrays, *assignments("--value", values)}
    if unknown := given - {x.name for x in inputs}:
        where = file if min(unknown) in arrays else "--value"
        raise InputError(f"{where} names {min(unknown)!r}, but the inputs are {[x.name for x in inputs]}")
    counts = {name: len(x) for name, x in arrays.items() if x.ndim - 1 == ranks.get(name)}
    if len(set(counts.values())) > 1:
        raise InputError(f"{file}: expected as many feeds for each input, got {counts}")
    if not arrays or 0 in counts.values():
        raise InputError(f"{file} is empty: it has no feed for the inputs {list(counts or ranks)}")
    named = [x for x in inputs if x.name in given]
    return [
        make_feeds(
            named, {k: x[n, ...] if k in counts else x for k, x in arrays.items()}, (), values, 0
        ).arrays
        for n in range(max(counts.values(), default=1))
    ]


def _count(name: str, text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise InputError(f"--context of {name!r} must be a count such as 64; got {text!r}")
    return int(text)
