"""Runs a suite's rows, and prints them as a Markdown table with their geometric mean."""

import argparse
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import recurro
from recurro.bench.contest import OWN, Outcome, WrongAnswerError, failure_reason
from recurro.runtime.race import ROUNDS

REASON_WIDTH = 240


@dataclass(frozen=True)
class Score:
    result: Outcome
    extras: Mapping[str, str] = field(default_factory=dict)  # the suite's own columns
    steps: int = 1  # times are printed divided by this
    in_mean: bool = True


def speedup(score: Score) -> float:
    if score.result.speedup is None:
        raise SystemExit(f"no peer ran a row: {dict(score.result.left_out)}")
    return score.result.speedup


def argument_parser(description: str | None, example: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "rows", nargs="*", help=f"patterns of the rows to run, such as {example}; all if none"
    )
    parser.add_argument("--rounds", type=positive, default=ROUNDS)
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def select(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """The names that match a pattern. Exits if a pattern matches none."""
    names = list(names)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise SystemExit(f"no row matches {pattern!r}; the rows are {' '.join(names)}")
    return [name for name in names if not patterns or any(fnmatchcase(name, p) for p in patterns)]


def run_suite(
    title: str,
    rows: Sequence[str],
    score: Callable[[str], Score],
    peers: Sequence[str],
    extras: Sequence[str],
) -> bool:
    """Prints each row as it ends. True if recurro ran every row and was right."""
    if not rows:
        return True
    columns = ["row", OWN, *peers, "speed-up", *extras, "error"]
    print(f"\n{title}\n")
    _print_row(columns)
    _print_row(["---", *["--:"] * (len(columns) - 1)])
    speedups, notes, failures = [], [], 0
    for row in rows:
        try:
            scored = score(row)
        except (recurro.RecurroError, WrongAnswerError) as failure:
            _print_row([row, "failed", *[""] * (len(columns) - 2)])
            notes.append(f"{row}: {OWN} failed: {failure_reason(failure)}")
            failures += 1
            continue
        result = scored.result
        cells = {name: microseconds(result.race.median(name) / scored.steps) for name in result.race.samples}
        cells |= {"row": row, "error": f"{result.errors[OWN]:.0e}", **scored.extras}
        if result.speedup:
            cells["speed-up"] = f"{result.speedup:.2f}"
            speedups += [result.speedup] if scored.in_mean else []
        _print_row([cells.get(column, "-") for column in columns])
        notes += [f"{row}: {peer} left out: {why[:REASON_WIDTH]}" for peer, why in result.left_out.items()]
    if speedups:
        mean = statistics.geometric_mean(speedups)
        print(f"\nGeometric mean of {len(speedups)} rows: {mean:.2f}x. Lowest: {min(speedups):.2f}x.")
    print("".join(f"\n- {note}" for note in notes), flush=True)
    return not failures


def _print_row(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---", *["--:"] * (len(columns) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def microseconds(seconds: float) -> str:
    micro = seconds * 1e6
    return f"{micro:.0f}" if micro >= 100 else f"{micro:.1f}" if micro >= 10 else f"{micro:.2f}"
