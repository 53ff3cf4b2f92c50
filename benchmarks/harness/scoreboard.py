"""Runs the rows of a suite that races recurro against peers, and prints each row's score as it ends."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import recurro
from harness.page import Comparison, markdown_row, markdown_table, mean_speedup, microseconds, times
from recurro.bench.contest import OWN, Outcome, WrongAnswerError, failure_reason

REASON_WIDTH = 240
#: The runtimes that the CPU suites race: each one's name on a page, by the name of its package.
CPU_PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "torch": "torch"}


@dataclass(frozen=True)
class Score:
    """The result of one row."""

    result: Outcome
    extras: Mapping[str, str] = field(default_factory=dict)  # the suite's own columns
    steps: int = 1  # times are given divided by this
    in_mean: bool = True

    def seconds(self, name: str = OWN) -> float:
        return self.result.race.median(name) / self.steps

    def speedup(self, peer: str | None = None) -> float:
        """The speed-up over `peer`, or else over the fastest peer."""
        if (peer := peer or self.result.fastest_peer) not in self.result.race.samples:
            raise SystemExit(f"a row lacks its peer: {dict(self.result.left_out)}")
        return self.result.race.speedup(OWN, over=str(peer))

    def against_fastest(self, note: str = "") -> list[str]:
        """Three cells of a table: recurro's time, the fastest peer's time and name, and the speed-up."""
        ratio, peer = self.speedup(), str(self.result.fastest_peer)
        return [
            microseconds(self.seconds()),
            f"{microseconds(self.seconds(peer))}, {peer}{note}",
            times(ratio),
        ]


Scores = dict[str, Score]
#: The scores of the same rows, by the number of threads. One thread comes first.
Runs = Mapping[int, Scores]


class Scoreboard:
    """Runs suites to their end even if recurro fails a row, and remembers that it did."""

    def __init__(self) -> None:
        self._has_failed = False

    def run(
        self,
        title: str,
        rows: Sequence[str],
        score: Callable[[str], Score],
        peers: Sequence[str],
        extras: Sequence[str] = (),
    ) -> Scores:
        if not rows:
            return {}
        columns, scores, notes = ["row", OWN, *peers, "speed-up", *extras, "error"], {}, []
        print(f"\n{title}\n", markdown_row(columns), markdown_row("---" for _ in columns), sep="\n")
        for row in rows:
            try:
                scores[row] = score(row)
            except (recurro.RecurroError, WrongAnswerError) as failure:
                cells, self._has_failed = {OWN: "failed"}, True
                notes.append(f"{row}: {OWN} failed: {failure_reason(failure)}")
            else:
                cells, left_out = _cells(scores[row]), scores[row].result.left_out
                notes += [f"{row}: {peer} left out: {why[:REASON_WIDTH]}" for peer, why in left_out.items()]
            print(markdown_row([row, *(cells.get(column, "-") for column in columns[1:])]), flush=True)
        if ratios := [x.speedup() for x in scores.values() if x.in_mean and x.result.speedup]:
            mean = statistics.geometric_mean(ratios)
            print(f"\nGeometric mean of {len(ratios)} rows: {times(mean)}. Lowest: {times(min(ratios))}.")
        print("".join(f"\n- {note}" for note in notes), flush=True)
        return scores

    def exit_if_failed(self) -> None:
        if self._has_failed:
            raise SystemExit(1)


def _cells(score: Score) -> dict[str, str]:
    cells = {name: microseconds(score.seconds(name)) for name in score.result.race.samples}
    cells |= {"speed-up": f"{score.speedup():.2f}"} if score.result.speedup else {}
    return cells | {"error": f"{score.result.errors[OWN]:.0e}", **score.extras}


def matching(scores: Scores, pattern: str) -> Scores:
    return {row: score for row, score in scores.items() if fnmatchcase(row, pattern)}


def speedups(scores: Scores, peer: str | None = None) -> dict[str, float]:
    return {row: score.speedup(peer) for row, score in scores.items()}


def raced_peers(*suites: Scores) -> list[str]:
    """The packages of the CPU peers that ran at least one row."""
    raced = {name for scores in suites for score in scores.values() for name in score.result.race.samples}
    return [peer for peer in CPU_PEERS if peer in raced]


def against_cpu_peers(measure: str, runs: Runs, *, is_headline: bool = True) -> list[Comparison]:
    """One comparison with the fastest peer for each number of threads. Only that on one can be a headline."""
    return [
        mean_speedup(
            measure if threads == 1 else f"{measure}, {threads} threads",
            ", ".join(CPU_PEERS[peer] for peer in raced_peers(scores)),
            speedups(scores),
            is_headline=is_headline and threads == 1,
        )
        for threads, scores in runs.items()
    ]


def cpu_table(runs: Runs, extras: Sequence[str]) -> str:
    """Each row against its fastest peer on one thread, then recurro's time and speed-up on more."""
    more = {threads: scores for threads, scores in runs.items() if threads > 1}
    columns = ["row", OWN, "fastest peer", "speed-up", *extras]
    columns += [name for threads in more for name in (f"{OWN}, {threads} threads", "speed-up")]
    rows = [
        [row, *score.against_fastest(), *(score.extras[name] for name in extras)]
        + [cell for x in more.values() for cell in (microseconds(x[row].seconds()), times(x[row].speedup()))]
        for row, score in runs[1].items()
    ]
    return markdown_table(columns, rows)
