"""The program, and its commands `run`, `verify`, `bench` and `explain`."""

import enum
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import recurro
from recurro.api import inspection
from recurro.bench.agreement import Arrays, Tolerance, compare, flattened
from recurro.bench.contest import WrongAnswerError, contest, failure_reason
from recurro.bench.contestants import enter_onnxruntime, enter_recurro, onnx_peers, onnxruntime_inner_values
from recurro.bench.profile import profile
from recurro.cli import reports
from recurro.cli.archives import check_destination, write_arrays, write_text
from recurro.cli.compiling import compile_command
from recurro.cli.flags import Json, ModelFlags, is_plan, output_option, refuse, with_model_flags
from recurro.cli.graphviz import dot_graph
from recurro.cli.quantizing import quantize_command
from recurro.cli.terminal import complain
from recurro.cli.web_page import web_page
from recurro.compiler.segments.placement import write_rules
from recurro.runtime.race import ROUNDS

FAILED_VERIFICATION, BAD_INPUT = 1, 2

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


class Authority(enum.StrEnum):
    REFERENCE = "reference"
    ONNXRUNTIME = "onnxruntime"


Seed = Annotated[int, Option(min=0, help="The seed of the inputs that are generated.")]
Atol = Annotated[float | None, Option(min=0, help="The absolute difference allowed.")]
Rtol = Annotated[float | None, Option(min=0, help="Allowed on top, as a share of an output's largest value.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print("recurro", recurro.__version__)
        raise typer.Exit


@app.callback()
def recurro_command(
    _: Annotated[bool, Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Compile recurrent neural networks to native code, and run, check, time or explain them."""


@app.command()
@with_model_flags
def run(
    flags: ModelFlags,
    seed: Seed = 0,
    output: Annotated[Path | None, output_option("FILE.npz", "Save the outputs.")] = None,
    as_json: Json = False,
) -> None:
    """Run a model once, and summarise its outputs."""
    if output:
        check_destination(output, flags.path, flags.inputs, flags.placement)
    model = flags.open()
    with flags.feeding(model, seed) as feeds:
        outputs = flattened(model.run(feeds.arrays))
    if output:
        write_arrays(output, outputs)
    reports.of_outputs(outputs).show(feeds, as_json)


@app.command()
@with_model_flags
def verify(
    flags: ModelFlags,
    seed: Seed = 0,
    against: Annotated[Authority, Option(help="Whose answer is taken as right.")] = Authority.REFERENCE,
    bisect: Annotated[bool, Option("--bisect", help="Name the first node that differs.")] = False,
    atol: Atol = None,
    rtol: Rtol = None,
    as_json: Json = False,
) -> None:
    """Compare an engine's outputs with the reference engine's or ONNX Runtime's."""
    model = flags.open()
    with flags.feeding(model, seed) as feeds:
        got = model.run(feeds.arrays)
        want = _right_answer(against, model, flags.path, feeds.arrays)
    device, precision = inspection.device_and_precision(model)
    tolerance = Tolerance(atol, rtol, precision)
    differences = compare(got, want, tolerance)
    agrees = all(difference.ok for difference in differences)
    culprit = _bisect(model, flags.path, feeds.arrays, against, tolerance) if bisect and not agrees else None
    reports.of_verdict(differences, culprit, device, against).show(feeds, as_json)
    if not agrees:
        raise typer.Exit(FAILED_VERIFICATION)


@app.command()
@with_model_flags
def bench(
    flags: ModelFlags,
    seed: Seed = 0,
    threads: Annotated[int, Option(min=1, help="CPU threads, for every runtime.")] = 1,
    rounds: Annotated[int, Option(min=1, help="How many turns each runtime gets.")] = ROUNDS,
    by_kernel: Annotated[bool, Option("--profile", help="Time each kernel, in place of the race.")] = False,
    atol: Atol = None,
    rtol: Rtol = None,
    as_json: Json = False,
) -> None:
    """Check a model's answer, then race it against the installed peers."""
    model = flags.open()
    with flags.feeding(model, seed) as feeds:
        model.prepare(feeds.arrays)
        if by_kernel:
            return reports.of_profile(profile(model, feeds.arrays, rounds)).show(feeds, as_json)
        want = _right_answer(Authority.REFERENCE, model, flags.path, feeds.arrays)
    device, precision = inspection.device_and_precision(model)
    try:
        result = contest(
            enter_recurro(model, feeds.arrays),
            {} if is_plan(flags.path) else onnx_peers(flags.path, feeds.arrays, threads),
            lambda got: compare(got, want, Tolerance(atol, rtol, precision)),
            rounds=rounds,
            threads=threads,
        )
    except WrongAnswerError as wrong:
        complain(f"FAILED: {device} differs from reference, so it is not timed: {wrong}")
        raise typer.Exit(FAILED_VERIFICATION) from None
    return reports.of_race(result, device, threads).show(feeds, as_json)


@app.command()
@with_model_flags
def explain(
    flags: ModelFlags,
    full: Annotated[bool, Option("--all", help="List every kernel and node, even folded ones.")] = False,
    unsupported: Annotated[bool, Option("--unsupported", help="List only the nodes turned away.")] = False,
    save_placement: Annotated[
        Path | None, Option(metavar="FILE.json", help="Write a placement to edit.")
    ] = None,
    passes: Annotated[
        str | None, Option(metavar="A,B", help="Run only these passes, and print the IR.")
    ] = None,
    output: Annotated[
        Path | None, output_option("FILE", "A .dot graph for Graphviz, or an .html page with times.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what a model becomes: its engines, whether its recurrences are fused, and its kernels."""
    if passes is not None:
        others = {
            "--all": full,
            "--unsupported": unsupported,
            "--save-placement": save_placement,
            "-o": output,
        }
        refuse("does not go with --passes, which prints the IR", others)
    if save_placement:
        check_destination(save_placement, flags.path, flags.inputs)
    if output:
        if output.suffix.lower() not in (".dot", ".html", ".htm"):
            raise recurro.InputError(f"-o: expected a name that ends in .html or .dot, got {output}")
        check_destination(output, flags.path, flags.inputs, flags.placement)
    model = flags.open()
    with flags.feeding(model) as feeds:
        if passes is not None:
            names = [name.strip() for name in passes.split(",") if name.strip()]
            return reports.of_graphs(inspection.graphs_after(model, feeds.arrays, names)).show(feeds, as_json)
        model.prepare(feeds.arrays)
        if output and output.suffix.lower() == ".dot":
            write_text(output, dot_graph(inspection.flow(model)))
        elif output:
            timed = profile(model, feeds.arrays, ROUNDS)
            write_text(output, web_page(flags.path.name, timed, reports.generated_lines(feeds)))
    explanation = model.explain()
    if save_placement:
        write_text(save_placement, json.dumps(write_rules(explanation.to_dict()["nodes"]), indent=2) + "\n")
    return reports.of_explanation(explanation, full, unsupported).show(feeds, as_json)


app.command("compile")(compile_command)
app.command("quantize")(quantize_command)


def _right_answer(authority: Authority, model: recurro.Model, path: Path, feeds: Arrays) -> Arrays:
    if authority is Authority.REFERENCE:
        return inspection.twin_of(model, **inspection.ON_REFERENCE, fallback=True).run(feeds)
    if is_plan(path):
        raise recurro.InputError("--against onnxruntime needs the ONNX model, and not a plan")
    with _asking_onnxruntime(path):
        return enter_onnxruntime(path, feeds, threads=1).answer()


def _bisect(
    model: recurro.Model, path: Path, feeds: Arrays, authority: Authority, tolerance: Tolerance
) -> inspection.Culprit | None:
    def difference(names: Sequence[str]) -> str | None:
        if authority is Authority.REFERENCE:
            want = inspection.inner_values(model, feeds, names, **inspection.ON_REFERENCE)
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
