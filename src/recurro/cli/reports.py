"""What each command reports, as a table for people or as JSON for programs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from recurro.api.inspection import Culprit
from recurro.bench.agreement import Arrays, Difference
from recurro.bench.contest import OWN, Outcome
from recurro.bench.floors import Floor
from recurro.cli.feeds import Feeds
from recurro.cli.terminal import array_type, json_number, say, say_json, say_table
from recurro.compiler.segments.report import Explanation, shortened
from recurro.printable import printable

if TYPE_CHECKING:
    from recurro.compiler.export.ahead_of_time import ObjectAndHeader

REASON_WIDTH = 300
STATISTICS: dict[str, Callable[[NDArray[Any]], Any]] = {"min": np.min, "max": np.max, "mean": np.mean}


def generated_lines(feeds: Feeds) -> list[str]:
    return [
        f"generated {name!r}: {array_type(feeds.arrays[name])}, {values}"
        for name, values in feeds.generated.items()
    ]


def report_outputs(feeds: Feeds, outputs: Arrays, as_json: bool) -> None:
    statistics = {name: _statistics(array) for name, array in outputs.items()}
    if as_json:
        entries = [
            _array_entry(name, array) | {key: json_number(value) for key, value in statistics[name].items()}
            for name, array in outputs.items()
        ]
        _say_document(feeds, {"outputs": entries})
        return
    rows = [
        [name, array_type(array), *("-" if v is None else f"{v:.6g}" for v in statistics[name].values())]
        for name, array in outputs.items()
    ]
    _say_generated(feeds)
    say_table(["output", "type", *STATISTICS], rows)


def report_verdict(
    feeds: Feeds,
    differences: Sequence[Difference],
    culprit: Culprit | None,
    device: str,
    against: str,
    as_json: bool,
) -> None:
    ok = all(difference.ok for difference in differences)
    if as_json:
        entries = [
            {"name": d.name, "ok": d.ok, "error": json_number(d.error), "limit": json_number(d.limit)}
            | {"mismatch": d.mismatch}
            for d in differences
        ]
        verdict = {"ok": ok, "device": device, "against": against, "outputs": entries}
        _say_document(feeds, verdict | {"first_node": culprit and asdict(culprit)})
        return
    rows = [
        [d.name, "-", "-", d.mismatch]
        if d.mismatch
        else [d.name, f"{d.error:.2g}", f"{d.limit:.2g}", "ok" if d.ok else "too far"]
        for d in differences
    ]
    _say_generated(feeds)
    say_table(["output", "difference", "limit", "verdict"], rows)
    say(f"{device} agrees with {against}" if ok else f"FAILED: {device} differs from {against}")
    if culprit:
        say(
            f"the first node that differs is {culprit.name!r} ({printable(culprit.op)}): {culprit.difference}"
        )


def report_race(feeds: Feeds, result: Outcome, device: str, threads: int, as_json: bool) -> None:
    race = result.race
    if as_json:
        entries = [
            {"name": name, "median_seconds": race.median(name), "best_seconds": min(samples)}
            | {"error": result.errors[name], "speedup": race.speedup(OWN, over=name)}
            for name, samples in race.samples.items()
        ]
        document = {"device": device, "threads": threads, "rounds": len(race.samples[OWN])}
        verdict = {"fastest_peer": result.fastest_peer, "speedup": result.speedup}
        _say_document(feeds, document | {"contestants": entries, "left_out": result.left_out} | verdict)
        return
    rows = [
        [
            f"{name} ({device if name == OWN else 'cpu'})",
            f"{race.median(name) * 1e6:,.2f}",
            f"{min(samples) * 1e6:,.2f}",
            f"{result.errors[name]:.2g}",
        ]
        for name, samples in race.samples.items()
    ]
    _say_generated(feeds)
    say_table(["runtime", "median, us", "best, us", "difference"], rows)
    for name, reason in result.left_out.items():
        say(f"{name} is left out: {printable(reason[:REASON_WIDTH])}")
    if result.fastest_peer:
        say(f"{OWN} is {result.speedup:.2f}x as fast as {result.fastest_peer}, on {threads} thread(s)")


def report_explanation(feeds: Feeds, explanation: Explanation, as_json: bool) -> None:
    if as_json:
        _say_document(feeds, explanation.to_dict())
        return
    _say_generated(feeds)
    say(str(explanation) if explanation.nodes else "no node was turned away")


def report_graphs(feeds: Feeds, graphs: Sequence[str], as_json: bool) -> None:
    if as_json:
        _say_document(feeds, {"graphs": graphs})
    else:
        say("\n".join(graphs).rstrip())


def report_profile(
    feeds: Feeds,
    explanation: Explanation,
    seconds: Sequence[float],
    floors: Sequence[Floor | None],
    as_json: bool,
) -> None:
    timed = sorted(zip(explanation.kernels, seconds, floors, strict=True), key=lambda entry: -entry[1])
    if as_json:
        kernels = [
            asdict(kernel)
            | {"seconds": time, "floor_seconds": floor and floor.seconds, "limit": floor and floor.limit}
            for kernel, time, floor in timed
        ]
        _say_document(feeds, {"kernels": kernels})
        return
    whole = sum(seconds)
    rows = [
        [
            *(kernel.name, kernel.engine, f"{time * 1e6:,.2f}", f"{time / (whole or 1):.1%}"),
            *((f"{floor.seconds * 1e6:,.2f}", floor.limit) if floor and time else ("", "")),
            shortened(kernel.nodes),
        ]
        for kernel, time, floor in timed
    ]
    _say_generated(feeds)
    say_table(["kernel", "engine", "median, us", "share", "floor, us", "limit", "nodes"], rows)
    least = sum(floor.seconds for _, time, floor in timed if floor and time)
    say(
        f"{len(rows)} kernels take {whole * 1e6:,.2f} us"
        + f"; the floors add up to {least * 1e6:,.2f}" * (least > 0)
    )


def report_plan(feeds: Feeds, path: Path, cpus: Sequence[str], as_json: bool) -> None:
    size = path.stat().st_size
    if as_json:
        _say_document(feeds, {"plan": str(path), "bytes": size, "cpus": list(cpus)})
        return
    _say_generated(feeds)
    say(f"wrote {printable(str(path))}: {size:,} bytes, for {', '.join(cpus) or 'this machine'}")


def report_object(feeds: Feeds, built: "ObjectAndHeader", files: Sequence[Path], as_json: bool) -> None:
    sizes = built.object
    rom, ram = sizes.rom_bytes, sizes.state_bytes + sizes.scratch_bytes
    if as_json:
        document = {"object": str(files[0]), "header": str(files[1]), "machine": built.machine}
        memory = {name: getattr(sizes, name) for name in ("weight_bytes", "state_bytes", "scratch_bytes")}
        _say_document(feeds, {**document, "fixed": built.fixed, "rom_bytes": rom, "ram_bytes": ram, **memory})
        return
    _say_generated(feeds)
    say(f"wrote {' and '.join(printable(str(file)) for file in files)}, for {built.machine}")
    say(built.declaration)
    if built.fixed:
        say(f"fixed in the code: {', '.join(map(repr, built.fixed))}")
    say(f"ROM: {rom:,} bytes, of which {sizes.weight_bytes:,} are weights")
    say(f"RAM: {ram:,} bytes: {sizes.state_bytes:,} of state and {sizes.scratch_bytes:,} of scratch")


def _say_generated(feeds: Feeds) -> None:
    if feeds.generated:
        say("\n".join([*generated_lines(feeds), ""]))


def _say_document(feeds: Feeds, document: Mapping[str, Any]) -> None:
    inputs = [
        _array_entry(n, array) | {"generated": n in feeds.generated} for n, array in feeds.arrays.items()
    ]
    say_json({"inputs": inputs, **document})


def _array_entry(name: str, array: NDArray[Any]) -> dict[str, Any]:
    return {"name": name, "dtype": str(array.dtype), "shape": list(array.shape)}


def _statistics(array: NDArray[Any]) -> dict[str, float | None]:
    if array.size == 0 or array.dtype.kind in "OSUc":
        return dict.fromkeys(STATISTICS)
    wide = array.astype(np.float64)
    with np.errstate(all="ignore"):
        return {name: float(statistic(wide)) for name, statistic in STATISTICS.items()}
