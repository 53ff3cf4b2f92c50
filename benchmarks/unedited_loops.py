"""Races models that hold their own loops over time, through torch.compile(backend="recurro"), in training.

The peers are eager torch, and the same loop rewritten for Recurrent.
"""

import contextlib
from collections.abc import Mapping

from harness.command import argument_parser, positive, publish, select
from harness.gpu import gpu_machine
from harness.host import host_machine
from harness.loop_heats import EAGER, REWRITTEN, Heats, Result, Setting
from harness.page import Comparison, Machine, Page, markdown_table, mean_speedup, span, times
from harness.scoreboard import Score, Scoreboard
from problems.unedited_loops import PROBLEMS, TINY, Size
from recurro.bench.contest import OWN, Outcome
from recurro.runtime.race import Race

EXTRAS = (REWRITTEN, "against it", "first call, s", "beyond Dynamo, s")
Results = Mapping[str, Result]


def extras(result: Result) -> list[str]:
    race, rewrite = result.outcome.race, ["-", "-"]
    if REWRITTEN in race.samples:
        rewrite = [f"{race.median(REWRITTEN) * 1e6:.0f}", times(race.speedup(OWN, REWRITTEN))]
    return [*rewrite, f"{result.first:.1f}", f"{result.first - result.first_eager:.1f}"]


def score(result: Result) -> Score:
    """The speed-up is over eager torch, so the rewrite has columns of its own."""
    outcome = result.outcome
    race = Race({name: outcome.race.samples[name] for name in (OWN, EAGER)})
    return Score(
        Outcome(race, outcome.errors, outcome.left_out), dict(zip(EXTRAS, extras(result), strict=True))
    )


def comparisons(results: Results) -> list[Comparison]:
    def speedups(peer: str) -> dict[str, float]:
        races = {row: result.outcome.race for row, result in results.items()}
        return {row: race.speedup(OWN, peer) for row, race in races.items() if peer in race.samples}

    waits = [result.first - result.first_eager for result in results.values()]
    wait = f"{sum(waits) / max(len(waits), 1):.1f} s longer on average, {span(waits, '{:.1f}')} s"
    return [
        mean_speedup("unedited loops, training", "eager torch", speedups(EAGER), is_headline=True),
        mean_speedup("unedited loops, training", "recurro's `Recurrent`", speedups(REWRITTEN)),
        Comparison("the first call", '`backend="eager"`', len(waits), wait),
    ]


def page(machine: Machine, results: Results, setting: Setting) -> Page:
    def line(row: str, result: Result) -> list[str]:
        race, size = result.outcome.race, setting.size or PROBLEMS[row].size
        own, eager = (f"{race.median(name) * 1e6:.0f}" for name in (OWN, EAGER))
        return [row, "x".join(map(str, size)), own, eager, times(race.speedup(OWN, EAGER)), *extras(result)]

    columns = ["row", "size", "back end", "eager torch", "speed-up", *EXTRAS]
    table = markdown_table(columns, [line(row, result) for row, result in results.items()])
    suite = "cpu-unedited" if setting.device == "cpu" else "gpu-unedited"
    return Page(suite, machine, comparisons(results), {"rows": table, "threads": setting.threads})


def main() -> None:
    parser = argument_parser(__doc__, "'snntorch-*'", rounds=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--processes", type=positive, default=1, help="trace and compile in so many at once")
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument(
        "--size", type=positive, nargs=3, metavar=("STEPS", "BATCH", "WIDTH"), help="of all rows"
    )
    sizes.add_argument("--tiny", dest="size", action="store_const", const=TINY, help="the size of the tests")
    arguments = parser.parse_args()
    rows = select(PROBLEMS, arguments.rows)
    if missing := sorted({str(PROBLEMS[row].package) for row in rows if not PROBLEMS[row].is_installed}):
        raise SystemExit(f"these rows need {', '.join(missing)}: run `make loops`, or choose other rows")
    machine = gpu_machine() if arguments.device == "cuda" else host_machine(["torch"])
    size = Size(*arguments.size) if arguments.size else None
    setting = Setting(arguments.device, arguments.threads, arguments.rounds, size)
    board, results = Scoreboard(), dict[str, Result]()
    with contextlib.closing(Heats(rows, setting, arguments.processes)) as heats:
        board.run(
            f"float32 on {machine.hardware}: microseconds for both passes",
            rows,
            lambda row: score(results.setdefault(row, heats.result(row))),
            [EAGER],
            EXTRAS,
        )
    for line in comparisons(results)[1:]:
        if line.rows:
            print(f"Against {line.peer}: {line.result}.", f"Lowest: {line.lowest}." * bool(line.lowest))
    board.exit_if_failed()
    if arguments.page:
        publish(page(machine, results, setting), arguments.page)


if __name__ == "__main__":
    main()
