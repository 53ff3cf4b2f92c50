"""The commands `run`, `verify`, `bench` and `explain`, and their flags."""

import enum
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import recurro
from recurro.api import inspection
from recurro.bench.agreement import Arrays, Tolerance, compare, flattened
from recurro.bench.contest import WrongAnswerError, contest, failure_reason
from recurro.bench.contestants import enter_onnxruntime, enter_recurro, onnx_peers, onnxruntime_inner_values
from recurro.bench.race import ROUNDS
from recurro.cli import reports
from recurro.cli.archives import check_destination, read_arrays, write_arrays, write_json
from recurro.cli.feeds import Feeds, make_feeds
from recurro.cli.terminal import complain
from recurro.compiler.placement import write_rules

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
Placement = Annotated[Path | None, Option(metavar="FILE.json", help="Sends nodes to other engines.")]
Fallback = Annotated[bool, Option(help="Run a node that no engine takes through onnx.reference.")]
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
    placement: Placement = None,
    fallback: Fallback = True,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE.npz", help="Save the outputs.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a model once, and summarise its outputs."""
    if output:
        check_destination(output)
    model = recurro.compile(
        path, device=device, threads=threads, precision=precision, placement=placement, fallback=fallback
    )
    with _feeding(model, inputs, shape, value, seed) as feeds:
        outputs = flattened(model.run(feeds.arrays))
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
    placement: Placement = None,
    fallback: Fallback = True,
    against: Annotated[Authority, Option(help="Whose answer is taken as right.")] = Authority.REFERENCE,
    bisect: Annotated[bool, Option("--bisect", help="Name the first node that differs.")] = False,
    atol: Atol = None,
    rtol: Rtol = None,
    as_json: Json = False,
) -> None:
    """Compare an engine's outputs with the reference engine's or ONNX Runtime's."""
    model = recurro.compile(
        path, device=device, threads=threads, precision=precision, placement=placement, fallback=fallback
    )
    with _feeding(model, inputs, shape, value, seed) as feeds:
        got = model.run(feeds.arrays)
        want = _right_answer(against, path, feeds.arrays)
    tolerance = Tolerance(atol, rtol, precision)
    differences = compare(got, want, tolerance)
    agrees = all(difference.ok for difference in differences)
    culprit = _bisect(model, path, feeds.arrays, against, tolerance) if bisect and not agrees else None
    reports.report_verdict(feeds, differences, culprit, device, against, as_json)
    if not agrees:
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
    placement: Placement = None,
    fallback: Fallback = True,
    rounds: Annotated[int, Option(min=1, help="How many turns each runtime gets.")] = ROUNDS,
    profile: Annotated[bool, Option("--profile", help="Time each kernel, in place of the race.")] = False,
    atol: Atol = None,
    rtol: Rtol = None,
    as_json: Json = False,
) -> None:
    """Check a model's answer, then race it against the installed peers."""
    model = recurro.compile(
        path, device=device, threads=threads, precision=precision, placement=placement, fallback=fallback
    )
    with _feeding(model, inputs, shape, value, seed) as feeds:
        model.prepare(feeds.arrays)
        if profile:
            return reports.report_profile(feeds, *inspection.profile(model, feeds.arrays, rounds), as_json)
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
    return reports.report_race(feeds, result, device, threads, as_json)


@app.command()
def explain(
    path: ModelPath,
    inputs: Inputs = None,
    shape: Shapes = None,
    value: Values = None,
    device: Device = "cpu",
    threads: Threads = None,
    precision: Precision = None,
    placement: Placement = None,
    fallback: Fallback = True,
    unsupported: Annotated[bool, Option("--unsupported", help="List only the nodes turned away.")] = False,
    save_placement: Annotated[
        Path | None, Option(metavar="FILE.json", help="Write a placement to edit.")
    ] = None,
    passes: Annotated[
        str | None, Option(metavar="A,B", help="Run only these passes, and print the IR.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the kernels that a model becomes, and where each of its nodes went."""
    if passes is not None and (unsupported or save_placement):
        raise recurro.InputError("--passes prints the IR, so it takes no --unsupported or --save-placement")
    if save_placement:
        check_destination(save_placement)
    model = recurro.compile(
        path, device=device, threads=threads, precision=precision, placement=placement, fallback=fallback
    )
    with _feeding(model, inputs, shape, value, seed=0) as feeds:
        if passes is not None:
            names = [name.strip() for name in passes.split(",") if name.strip()]
            return reports.report_graphs(feeds, inspection.graphs_after(model, feeds.arrays, names), as_json)
        model.prepare(feeds.arrays)
    explanation = model.explain()
    if save_placement:
        write_json(save_placement, write_rules(explanation.to_dict()["nodes"]))
    return reports.report_explanation(
        feeds, explanation.turned_away() if unsupported else explanation, as_json
    )


@contextmanager
def _feeding(
    model: recurro.Model, inputs: Path | None, shapes: list[str] | None, values: list[str] | None, seed: int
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
        with warnings.catch_warnings(action="ignore"):  # The model under test has given them.
            return recurro.compile(path, device="reference").run(feeds)
    with _asking_onnxruntime(path):
        return enter_onnxruntime(path, feeds, threads=1).answer()


def _bisect(
    model: recurro.Model, path: Path, feeds: Arrays, authority: Authority, tolerance: Tolerance
) -> inspection.Culprit | None:
    def difference(names: Sequence[str]) -> str | None:
        if authority is Authority.REFERENCE:
            want = inspection.inner_values(model, feeds, names, on_reference=True)
        else:
            with _asking_onnxruntime(path):
                want = onnxruntime_inner_values(path, feeds, names)
        got = inspection.inner_values(model, feeds, list(want)) if want else {}
        return next((str(found) for found in compare(got, want, tolerance) if not found.ok), None)

    return inspection.first_differing_node(model, difference)


@contextmanager
def _asking_onnxruntime(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as failure:  # ONNX Runtime's errors share no base class
        raise recurro.UnsupportedError(
            f"ONNX Runtime cannot run {path}: {failure_reason(failure)}"
        ) from failure
