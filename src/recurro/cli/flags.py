"""The flags that several commands share, and the model and the feeds that they stand for."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import recurro
from recurro.api.inspection import linked_inputs
from recurro.cli.archives import read_arrays
from recurro.cli.feeds import Feeds, make_feeds
from recurro.cli.reports import generated_lines
from recurro.plan.container import MAGIC

Values = Annotated[
    list[str] | None, Option(metavar="NAME=16000", help="One value to fill an input, or all. Repeatable.")
]
States = Annotated[
    list[str] | None, Option(metavar="OUT=IN", help="An output that feeds an input. Repeatable.")
]
Threads = Annotated[int | None, Option(min=1, help="CPU threads. By default, as many as help.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]


@dataclass(frozen=True)
class ModelFlags:
    """The arguments that say which model to open and how, and what to feed it."""

    path: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file or a plan.")]
    inputs: Annotated[Path | None, Option(metavar="FILE.npz", help="Input arrays, by name.")] = None
    shape: Annotated[
        list[str] | None, Option(metavar="NAME=100,1,64", help="An input's shape. Repeatable.")
    ] = None
    value: Values = None
    device: Annotated[
        str | None, Option(help="cpu, cuda, cuda:N or reference. By default cpu, or a plan's own.")
    ] = None
    threads: Threads = None
    precision: Annotated[
        str | None,
        Option(help="fp32, fp32-split, tf32, tf32-conv, fp16 or bf16. By default, the model's own."),
    ] = None
    placement: Annotated[Path | None, Option(metavar="FILE.json", help="Sends nodes to other engines.")] = (
        None
    )
    fallback: Annotated[bool, Option(help="Run a node that no engine takes through onnx.reference.")] = True
    trusted: Annotated[bool, Option("--trusted", help="Run a plan's own machine code, and not new code.")] = (
        False
    )

    def open(self, shapes: Mapping[str, Sequence[int | str]] | None = None) -> recurro.Model:
        if not is_plan(self.path):
            return recurro.compile(
                self.path,
                device="cpu" if self.device is None else self.device,
                threads=self.threads,
                precision=self.precision,
                shapes=shapes,
                placement=self.placement,
                fallback=self.fallback,
            )
        settled = {
            "--precision": self.precision,
            "--placement": self.placement,
            "--no-fallback": not self.fallback,
        }
        refuse(
            "is for an ONNX model: a plan keeps what it was compiled with",
            settled | {"a name in --shape": shapes},
        )
        return recurro.load(self.path, device=self.device, threads=self.threads, trusted=self.trusted)

    @contextmanager
    def feeding(self, model: recurro.Model, seed: int = 0) -> Iterator[Feeds]:
        """Yields the feeds. If the model refuses them, the error says which the user did not choose."""
        given = read_arrays(self.inputs) if self.inputs else {}
        feeds = make_feeds(linked_inputs(model), given, self.shape or (), self.value or (), seed)
        try:
            yield feeds
        except (recurro.InputError, recurro.ModelError) as error:
            if feeds.generated:
                lines = [*generated_lines(feeds), "choose others with --shape, --value or --inputs"]
                error.add_note("\n".join(f"  {line}" for line in lines))
            raise


def output_option(metavar: str, help: str) -> Any:
    return Option("-o", "--output", metavar=metavar, help=help)


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of a command's first parameter, a `ModelFlags`, as parameters of the command.

    One of the command's own that has the same name replaces a field's default and help.
    """
    shared = inspect.signature(ModelFlags).parameters
    own = dict(list(inspect.signature(command).parameters.items())[1:])

    @functools.wraps(command)
    def spread(**values: Any) -> None:
        command(ModelFlags(**{name: values[name] for name in shared}), **{name: values[name] for name in own})

    spread.__signature__ = inspect.Signature([*{**shared, **own}.values()])  # type: ignore[attr-defined]
    return spread


def refuse(reason: str, flags: Mapping[str, object]) -> None:
    """Raises an InputError if any of these flags was given."""
    for flag in filter(flags.get, flags):
        raise recurro.InputError(f"{flag} {reason}")


def is_plan(path: Path) -> bool:
    """One whose first bytes are damaged is known by its suffix, and gets a plan's error."""
    if path.suffix == ".rcr" or not path.is_file():
        return path.suffix == ".rcr"
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
