"""What each command reports, as a table for people or as JSON for programs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from recurro.api.inspection import Culprit
from recurro.bench.agreement import Arrays, Difference
from recurro.bench.contest import OWN, Outcome
from recurro.bench.profile import Profile, TimedKernel
from recurro.cli.feeds import Feeds
from recurro.cli.terminal import array_type, say, say_json
from recurro.compiler.segments.report import Explanation
from recurro.printable import printable
from recurro.tables import counted, shortened, table, wrapped

if TYPE_CHECKING:
    from recurro.compiler.export.ahead_of_time import ObjectAndHeader

REASON_WIDTH = 300
TIMING_HEADER = ["median, us", "share", "floor, us", "limit"]
STATISTICS: dict[str, Callable[[NDArray[Any]], Any]] = {"min": np.min, "max": np.max, "mean": np.mean}


@dataclass(frozen=True)
class Printout:
    """A printout is what a command found, both as a `document` for programs and as `lines` for people."""

    document: Mapping[str, Any]
    lines: Sequence[str]

    def show(self, feeds: Feeds, as_json: bool) -> None:
        """Prints one of the two forms. Either way it says which inputs were generated."""
        if as_json:
            inputs = [
                _array_entry(n, x) | {"generated": n in feeds.generated} for n, x in feeds.arrays.items()
            ]
            say_json({"inputs": inputs, **self.document})
        else:
            say(
                "\n".join([*self.lines, *[""] * bool(feeds.generated), *map(wrapped, generated_lines(feeds))])
            )


def generated_lines(feeds: Feeds) -> list[str]:
    return [
        f"generated {name!r}: {array_type(feeds.arrays[name])}, {values}"
        for name, values in feeds.generated.items()
    ]


def of_outputs(outputs: Arrays) -> Printout:
    statistics = {name: _statistics(array) for name, array in outputs.items()}
    entries = [_array_entry(name, array) | statistics[name] for name, array in outputs.items()]
    rows = [
        [name, array_type(array), *("-" if v is None else f"{v:.6g}" for v in statistics[name].values())]
        for name, array in outputs.items()
    ]
    return Printout({"outputs": entries}, [table(["output", "type", *STATISTICS], rows)])


def of_verdict(
    differences: Sequence[Difference], culprit: Culprit | None, device: str, against: str
) -> Printout:
    ok = all(difference.ok for difference in differences)
    document = {"ok": ok, "device": device, "against": against, "first_node": culprit and asdict(culprit)}
    document["outputs"] = [asdict(d) | {"ok": d.ok} for d in differences]
    rows = [
        [d.name, "-", "-", d.mismatch]
        if d.mismatch
        else [d.name, f"{d.error:.2g}", f"{d.limit:.2g}", "ok" if d.ok else "too far"]
        for d in differences
    ]
    lines = [f"{device} agrees with {against}" if ok else f"FAILED: {device} differs from {against}"]
    if culprit:
        lines.append(
            f"the first node that differs is {culprit.name!r} ({printable(culprit.op)}): {culprit.difference}"
        )
    return Printout(document, [table(["output", "difference", "limit", "verdict"], rows), *lines])


def of_race(result: Outcome, device: str, threads: int) -> Printout:
    race, entries, rows = result.race, [], []
    for name, samples in race.samples.items():
        median, best, error = race.median(name), min(samples), result.errors[name]
        entry = {"name": name, "median_seconds": median, "best_seconds": best, "error": error}
        entries.append(entry | {"speedup": race.speedup(OWN, over=name)})
        rows.append([f"{name} ({device if name == OWN else 'cpu'})", _us(median), _us(best), f"{error:.2g}"])
    document = {
        "device": device,
        "threads": threads,
        "rounds": len(race.samples[OWN]),
        "contestants": entries,
    }
    document |= {"left_out": result.left_out, "fastest_peer": result.fastest_peer, "speedup": result.speedup}
    lines = [f"{name} is left out: {printable(why[:REASON_WIDTH])}" for name, why in result.left_out.items()]
    if result.fastest_peer:
        on = counted(threads, "thread")
        lines.append(f"{OWN} is {result.speedup:.2f}x as fast as {result.fastest_peer}, on {on}")
    return Printout(document, [table(["runtime", "median, us", "best, us", "difference"], rows), *lines])


def of_explanation(explanation: Explanation, full: bool, unsupported: bool) -> Printout:
    shown = explanation.turned_away() if unsupported else explanation
    text = "no node was turned away" if unsupported and not shown.nodes else shown.text(full)
    return Printout(shown.to_dict(), [text])


def of_graphs(graphs: Sequence[str]) -> Printout:
    return Printout({"graphs": graphs}, ["\n".join(graphs).rstrip()])


def of_profile(profile: Profile) -> Printout:
    entries, rows = [], []
    for timed in sorted(profile.kernels, key=lambda x: -x.seconds):
        kernel, floor = timed.kernel, timed.floor
        least = {"floor_seconds": floor and floor.seconds, "limit": floor and floor.limit}
        entries.append(asdict(kernel) | {"seconds": timed.seconds} | least)
        rows.append([kernel.name, kernel.engine, *timing_cells(timed, profile), shortened(kernel.nodes, 34)])
    document = {"call_seconds": profile.call_seconds, "kernels": entries}
    kernels = table(["kernel", "engine", *TIMING_HEADER, "nodes"], rows)
    return Printout(document, [kernels, wrapped(profile_totals(profile))])


def timing_cells(timed: TimedKernel, profile: Profile) -> list[str]:
    """The cells under `TIMING_HEADER`. The share is of the whole call."""
    floor = [_us(timed.floor.seconds), timed.floor.limit] if timed.floor else ["", ""]
    return [_us(timed.seconds), f"{timed.seconds / profile.call_seconds:.1%}", *floor]


def profile_totals(profile: Profile) -> str:
    """A sentence that accounts for the whole time of a call."""
    rest, threads = profile.call_seconds - profile.kernel_seconds, counted(profile.threads, "thread")
    floors = [x.floor for x in profile.kernels if x.floor]
    return (
        f"a call takes {_us(profile.call_seconds)} us; timed one by one, the kernels take "
        + f"{_us(profile.kernel_seconds)}, which "
        + (f"leaves {_us(rest)} for Python and copies" if rest >= 0 else f"is {_us(-rest)} more")
        + f"; the floors for {threads} add up to {_us(sum(x.seconds for x in floors))}" * bool(floors)
    )


def of_plan(path: Path, cpus: Sequence[str]) -> Printout:
    size = path.stat().st_size
    text = f"wrote {printable(str(path))}: {size:,} bytes, for {', '.join(cpus) or 'this machine'}"
    return Printout({"plan": str(path), "bytes": size, "cpus": list(cpus)}, [text])


def of_object(built: "ObjectAndHeader", files: Sequence[Path]) -> Printout:
    sizes = built.object
    rom, ram = sizes.rom_bytes, sizes.state_bytes + sizes.scratch_bytes
    document = {"object": str(files[0]), "header": str(files[1]), "machine": built.machine}
    memory = {name: getattr(sizes, name) for name in ("weight_bytes", "state_bytes", "scratch_bytes")}
    lines = [
        f"wrote {' and '.join(printable(str(file)) for file in files)}, for {built.machine}",
        built.declaration,
        *[f"fixed in the code: {', '.join(map(repr, built.fixed))}"] * bool(built.fixed),
        f"ROM: {rom:,} bytes, of which {sizes.weight_bytes:,} are weights",
        f"RAM: {ram:,} bytes: {sizes.state_bytes:,} of state and {sizes.scratch_bytes:,} of scratch",
    ]
    return Printout({**document, "fixed": built.fixed, "rom_bytes": rom, "ram_bytes": ram, **memory}, lines)


def _us(seconds: float) -> str:
    return f"{seconds * 1e6:,.2f}"


def _array_entry(name: str, array: NDArray[Any]) -> dict[str, Any]:
    return {"name": name, "dtype": str(array.dtype), "shape": list(array.shape)}


def _statistics(array: NDArray[Any]) -> dict[str, float | None]:
    if array.size == 0 or array.dtype.kind in "OSUc":
        return dict.fromkeys(STATISTICS)
    wide = array.astype(np.float64)
    with np.errstate(all="ignore"):
        return {name: float(statistic(wide)) for name, statistic in STATISTICS.items()}
