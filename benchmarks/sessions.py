"""Measures what one more `InferenceSession` of a file costs a server that opens one for each caller.

The models are the stream models in $RECURRO_SHARED/models.
"""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import recurro
from harness.command import announced, argument_parser, models_folder, publish, select
from harness.host import host_machine
from harness.page import NO_LOSSES, Comparison, Machine, Page, markdown_table, span
from problems.streams import Feeds, stream_problems
from recurro.bench.contestants import onnxruntime_session

SESSIONS, PEER_SESSIONS = 200, 20


class Cost(NamedTuple):
    """What one more session costs."""

    milliseconds: float
    kibibytes: float


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def cost(open_session: Callable[[], Any], feeds: Feeds, count: int, kept: list[Any]) -> Cost:
    """The sessions stay in `kept`, so that no later one reuses their memory."""
    seconds, sizes = [], []
    for _ in range(count):
        start = time.perf_counter()
        kept.append(open_session())
        seconds.append(time.perf_counter() - start)
        kept[-1].run(None, feeds)
        sizes.append(resident_bytes())
    half = count // 2
    return Cost(statistics.mean(seconds[-half:]) * 1e3, (sizes[-1] - sizes[-half - 1]) / half / 2**10)


def costs(path: Path, feeds: Feeds, kept: list[Any]) -> tuple[Cost, Cost]:
    options = recurro.SessionOptions(intra_op_num_threads=1)
    own = cost(lambda: recurro.InferenceSession(path, options), feeds, SESSIONS, kept)
    return own, cost(lambda: onnxruntime_session(path, 1), feeds, PEER_SESSIONS, kept)


def page(machine: Machine, models: Mapping[str, tuple[Cost, Cost]]) -> Page:
    ours, theirs = (span(x.milliseconds for x in side) for side in zip(*models.values(), strict=True))
    lost = ", ".join(name for name, (own, peer) in models.items() if own.milliseconds > peer.milliseconds)
    result = f"{ours} ms, against {theirs} ms"
    rows = [
        [name, *(cell for x in pair for cell in (f"{x.milliseconds:.2f}", f"{x.kibibytes:,.0f}"))]
        for name, pair in models.items()
    ]
    line = Comparison("opening one more", "ONNX Runtime", len(models), result, "", lost or NO_LOSSES, True)
    table = markdown_table(["model", "recurro, ms", "KiB", "ONNX Runtime, ms", "KiB"], rows)
    return Page(
        "sessions", machine, [line], {"sessions": SESSIONS, "peer_sessions": PEER_SESSIONS, "rows": table}
    )


def main() -> None:
    arguments = argument_parser(__doc__, "'silero*', which is the default", rounds=None).parse_args()
    problems, kept = stream_problems(models_folder()), list[Any]()
    chosen = select(problems, arguments.rows or ["silero*"])
    models = {name: costs(problems[name].path, problems[name].feeds, kept) for name in announced(chosen)}
    publish(page(host_machine(["onnxruntime"]), models), arguments.page)


if __name__ == "__main__":
    main()
