"""The commands `run`, `verify`, `bench` and `explain`, and their flags."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import recurro
from recurro.bench.agreement import Arrays, Tolerance, compare
from recurro.bench.contest import WrongAnswerError, contest, failure_reason
from recurro.bench.contestants import enter_onnxruntime, enter_recurro, onnx_peers
from recurro.bench.race import ROUNDS
from recurro.cli import reports
from recurro.cli.archives import check_destination, read_arrays, write_arrays
from recurro.cli.feeds import Feeds, make_feeds
from recurro.cli.terminal import complain

FAILED_VERIFICATION, BAD_INPUT = 1, 2

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


class Authority(enum.StrEnum):
    REFERENCE = "reference"
    ONNXRUNTIME = "onnxruntime"


ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")]
Inputs = Annotated[Path | None, Option(metavar="FILE.npz", help="Input arrays, by name.")]
Shapes = Annotated[list[str] | None, Option(metavar="NAME=100,1,64", help="An input's shape. Repeatable.")]
Values = Annotated[
    list[str] | None, Option(metavar="NAME=16000", help="One value to fill an input, or all. Repeatable.")
]
Seed = Annotated[int, Option(min=0, help="The seed of the inputs that are generated.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:N or reference.")]
Threads = Annotated[int | None, Option(min=1, help="CPU threads. By default, as many as help.")]
Precision = Annotated[str | None, Option(help="fp32, tf32, fp16 or bf16. By default, the model's own.")]
Atol = Annotated[float | None, Option(min=0, help="The absolute difference allowed.")]
Rtol = Annotated[float | None, Option(min=0, help="Allowed on top, as a share of an output's largest value.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print("recurro", version("recurro"))
        raise typer.Exit


@app.callback()
def recurro_command(
    _: Annotated[bool, Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Compile recurrent neural networks to native code, and run, check, time or explain them."""


@app.command()
def run(
    path: ModelPath,
    inputs: Inputs = None,
    shape: Shapes = None,
    value: Values = None,
    seed: Seed = 0,
    device: Device = "cpu",
    threads: Threads = None,
    precision: Precision = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE.npz", help="Save the outputs.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a model once, and summarise its outputs."""
    if output:
        check_destination(output)
    model = recurro.compile(path, device=device, threads=threads, precision=precision)
    with _feeding(model, inputs, shape, value, seed) as feeds:
        outputs = model.run(feeds.arrays)
    if output:
        write_arrays(output, outputs)
    reports.report_outputs(feeds, outputs, as_json)


@app.command()
def verify(
    path: ModelPath,
    inputs: Inputs = None,
    shape: Shapes = None,
    value: Values = None,
    seed: Seed = 0,
    device: Device = "cpu",
    threads: Threads = None,
    precision: Precision = None,
    against: Annotated[Authority, Option(help="Whose answer is taken as right.")] = Authority.REFERENCE,
    atol: Atol = None,
    rtol: Rtol = None,
    as_json: Json = False,
) -> None:
    """Compare an engine's outputs with the reference engine's or ONNX Runtime's."""
    model = recurro.compile(path, device=device, threads=threads, precision=precision)
    with _feeding(model, inputs, shape, value, seed) as feeds:
        got = model.run(feeds.arrays)
        want = _right_answer(against, path, feeds.arrays)
    differences = compare(got, want, Tolerance(atol, rtol, precision))
    reports.report_verdict(feeds, differences, device, against, as_json)
    if not all(difference.ok for difference in differences):
        raise typer.Exit(FAILED_VERIFICATION)


@app.command()
def bench(
    path: ModelPath,
    inputs: Inputs = None,
    shape: Shapes = None,
    value: Values = None,
    seed: Seed = 0,
    device: Device = "cpu",
    threads: Annotated[int, Option(min=1, help="CPU threads, for every runtime.")] = 1,
    precision: Precision = None,
    rounds: Annotated[int, Option(min=1, help="How many turns each runtime gets.")] = ROUNDS,
    atol: Atol = None,
    rtol: Rtol = None,
    as_json: Json = False,
) -> None:
    """Check a model's answer, then race it against the installed peers."""
    model = recurro.compile(path, device=device, threads=threads, precision=precision)
    with _feeding(model, inputs, shape, value, seed) as feeds:
        model.prepare(feeds.arrays)
        want = _right_answer(Authority.REFERENCE, path, feeds.arrays)
    try:
        result = contest(
            enter_recurro(model, feeds.arrays),
            onnx_peers(path, feeds.arrays, threads),
            lambda got: compare(got, want, Tolerance(atol, rtol, precision)),
            rounds=rounds,
            threads=threads,
        )
    except WrongAnswerError as wrong:
        complain(f"FAILED: {device} differs from reference, so it is not timed: {wrong}")
        raise typer.Exit(FAILED_VERIFICATION) from None
    reports.report_race(feeds, result, device, threads, as_json)


@app.command()
def explain(
    path: ModelPath,
    inputs: Inputs = None,
    shape: Shapes = None,
    value: Values = None,
    device: Device = "cpu",
    threads: Threads = None,
    precision: Precision = None,
    as_json: Json = False,
) -> None:
    """Show the kernels that a model becomes, and where each of its nodes went."""
    model = recurro.compile(path, device=device, threads=threads, precision=precision)
    with _feeding(model, inputs, shape, value, seed=0) as feeds:
        model.prepare(feeds.arrays)
    reports.report_explanation(feeds, model.explain(), as_json)


@contextmanager
def _feeding(
    model: Any, inputs: Path | None, shapes: list[str] | None, values: list[str] | None, seed: int
) -> Iterator[Feeds]:
    """Yields the feeds. If the model refuses them, the error says which of them the user did not choose."""
    feeds = make_feeds(model.inputs, read_arrays(inputs) if inputs else {}, shapes or (), values or (), seed)
    try:
        yield feeds
    except (recurro.InputError, recurro.ModelError) as error:
        if feeds.generated:
            lines = [*reports.generated_lines(feeds), "choose others with --shape, --value or --inputs"]
            error.add_note("\n".join(f"  {line}" for line in lines))
        raise


def _right_answer(authority: Authority, path: Path, feeds: Arrays) -> Arrays:
    if authority is Authority.REFERENCE:
        return recurro.compile(path, device="reference").run(feeds)
    try:
        return enter_onnxruntime(path, feeds, threads=1).answer()
    except Exception as failure:  # ONNX Runtime's errors share no base class
        raise recurro.UnsupportedError(
            f"ONNX Runtime cannot run {path}: {failure_reason(failure)}"
        ) from failure
