"""The options that the benchmark commands share, and the last step of each: printing or writing its page."""

import argparse
import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from harness.page import PAGES, Page
from recurro.runtime.os import available_threads
from recurro.runtime.race import ROUNDS


def argument_parser(
    description: str | None, example: str | None = None, rounds: int | None = ROUNDS, threads: bool = False
) -> argparse.ArgumentParser:
    """Given an `example` of a pattern, the command takes patterns that choose its rows."""
    parser = argparse.ArgumentParser(description=description)
    if example:
        parser.add_argument("rows", nargs="*", help=f"patterns of the rows to run, such as {example}")
    if rounds:
        parser.add_argument("--rounds", type=positive, default=rounds, help=f"by default {rounds}")
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--page",
        nargs="?",
        const=PAGES,
        type=_folder,
        metavar="FOLDER",
        help="write the suite's page, by default into docs/performance",
    )
    if threads:
        either.add_argument("--threads", type=positive, default=1, help="--page runs on one, and then on all")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder; patterns of rows go before --page")
    return Path(text)


def thread_counts(arguments: argparse.Namespace) -> list[int]:
    return sorted({1, available_threads()}) if arguments.page else [arguments.threads]


def models_folder() -> Path:
    if not os.environ.get("RECURRO_SHARED"):
        raise SystemExit("set RECURRO_SHARED to the folder that holds models/; see benchmarks/README.md")
    return Path(os.environ["RECURRO_SHARED"], "models")


def optional_models(arguments: argparse.Namespace) -> Path | None:
    """The folder of models for a suite that can run without it, though its page needs all the rows."""
    return models_folder() if os.environ.get("RECURRO_SHARED") or arguments.page else None


def select(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """The names that match a pattern, or all if there is no pattern. Exits if a pattern matches none."""
    names = list(names)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise SystemExit(f"no row matches {pattern!r}; the rows are {' '.join(names)}")
    return [name for name in names if not patterns or any(fnmatchcase(name, p) for p in patterns)]


def announced(rows: Iterable[str]) -> Iterator[str]:
    """Names each row on standard error as it begins, for a suite that prints its tables only at the end."""
    for row in rows:
        print(f"measuring {row}", file=sys.stderr, flush=True)
        yield row


def publish(page: Page, folder: Path | None) -> None:
    """Writes the page into `folder`, with the running command on it. With no folder, prints it."""
    without_page = argparse.ArgumentParser(add_help=False)
    without_page.add_argument("--page", nargs="?")
    _, others = without_page.parse_known_args()
    command = shlex.join(["python", f"benchmarks/{Path(sys.argv[0]).name}", *others, "--page"])
    if folder is None:
        print(page.text(command), end="")
        return
    path = page.write(folder, command)
    print(f"Wrote {path}. benchmarks/overview.py brings the overview up to date.")
