"""The flags that several commands share, and the model and the feeds that they stand for."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import recurro
from recurro.api.inspection import linked_inputs
from recurro.cli.archives import read_arrays
from recurro.cli.feeds import Feeds, make_feeds
from recurro.cli.reports import generated_lines
from recurro.plan.container import MAGIC

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file or a plan.")]
Inputs = Annotated[Path | None, Option(metavar="FILE.npz", help="Input arrays, by name.")]
Shapes = Annotated[list[str] | None, Option(metavar="NAME=100,1,64", help="An input's shape. Repeatable.")]
Values = Annotated[
    list[str] | None, Option(metavar="NAME=16000", help="One value to fill an input, or all. Repeatable.")
]
Device = Annotated[
    str | None, Option(help="cpu, cuda, cuda:N or reference. By default cpu, or a plan's own.")
]
Threads = Annotated[int | None, Option(min=1, help="CPU threads. By default, as many as help.")]
Precision = Annotated[str | None, Option(help="fp32, tf32, fp16 or bf16. By default, the model's own.")]
Placement = Annotated[Path | None, Option(metavar="FILE.json", help="Sends nodes to other engines.")]
Fallback = Annotated[bool, Option(help="Run a node that no engine takes through onnx.reference.")]
Trusted = Annotated[bool, Option("--trusted", help="Run a plan's own machine code, and not new code.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]


def is_plan(path: Path) -> bool:
    """One whose first bytes are damaged is known by its suffix, and gets a plan's error."""
    if path.suffix == ".rcr" or not path.is_file():
        return path.suffix == ".rcr"
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def open_model(
    path: Path,
    device: str | None,
    threads: int | None,
    precision: str | None,
    placement: Path | None,
    fallback: bool,
    trusted: bool,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
) -> recurro.Model:
    if not is_plan(path):
        return recurro.compile(
            path,
            device="cpu" if device is None else device,
            threads=threads,
            precision=precision,
            shapes=shapes,
            placement=placement,
            fallback=fallback,
        )
    settled = {"--precision": precision, "--placement": placement, "--no-fallback": not fallback}
    for flag, given in (settled | {"a name in --shape": shapes}).items():
        if given:
            raise recurro.InputError(f"{flag} is for an ONNX model: a plan keeps what it was compiled with")
    return recurro.load(path, device=device, threads=threads, trusted=trusted)


@contextmanager
def feeding(
    model: recurro.Model, inputs: Path | None, shapes: list[str] | None, values: list[str] | None, seed: int
) -> Iterator[Feeds]:
    """Yields the feeds. If the model refuses them, the error says which of them the user did not choose."""
    given = read_arrays(inputs) if inputs else {}
    feeds = make_feeds(linked_inputs(model), given, shapes or (), values or (), seed)
    try:
        yield feeds
    except (recurro.InputError, recurro.ModelError) as error:
        if feeds.generated:
            lines = [*generated_lines(feeds), "choose others with --shape, --value or --inputs"]
            error.add_note("\n".join(f"  {line}" for line in lines))
        raise
