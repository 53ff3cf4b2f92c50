"""Measures what one more `InferenceSession` of a file costs a server that opens one for each caller.

The models are the stream models in $RECURRO_SHARED/models.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import recurro
from harness.page import write_part
from harness.scoreboard import markdown_table, select
from problems.streams import Feeds, stream_problems
from recurro.bench.contestants import onnxruntime_session

SESSIONS, PEER_SESSIONS = 200, 20
METHOD = f"""A server opens {SESSIONS} sessions of one file, keeps them all, and runs a frame on each. The
time is that of opening one, and the memory is the growth of the resident set for each, both over the last
half. ONNX Runtime opens {PEER_SESSIONS}."""


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def cost(open_session: Callable[[], Any], feeds: Feeds, count: int, kept: list[Any]) -> list[str]:
    """Sessions stay in `kept`, so that no later one reuses their memory."""
    seconds, sizes = [], []
    for _ in range(count):
        start = time.perf_counter()
        kept.append(open_session())
        seconds.append(time.perf_counter() - start)
        kept[-1].run(None, feeds)
        sizes.append(resident_bytes())
    half = count // 2
    return [
        f"{statistics.mean(seconds[-half:]) * 1e3:.2f}",
        f"{(sizes[-1] - sizes[-half - 1]) / half / 2**10:,.0f}",
    ]


def row(path: Path, feeds: Feeds, kept: list[Any]) -> list[str]:
    options = recurro.SessionOptions(intra_op_num_threads=1)
    own = cost(lambda: recurro.InferenceSession(path, options), feeds, SESSIONS, kept)
    return [*own, *cost(lambda: onnxruntime_session(path, 1), feeds, PEER_SESSIONS, kept)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["silero*"], help="patterns of the models")
    parser.add_argument("--page", type=Path, help="the performance page to write")
    arguments = parser.parse_args()
    if not os.environ.get("RECURRO_SHARED"):
        parser.error("set RECURRO_SHARED")
    problems, kept = stream_problems(Path(os.environ["RECURRO_SHARED"], "models")), list[Any]()
    rows = [[x, *row(problems[x].path, problems[x].feeds, kept)] for x in select(problems, arguments.rows)]
    print(table := markdown_table(["model", "opening, ms", "KiB", "ONNX Runtime, ms", "KiB"], rows))
    if arguments.page:
        command = "    python benchmarks/sessions.py --page docs/performance.md"
        write_part(arguments.page, "sessions", ["## Many sessions of one file", command, METHOD, table])


if __name__ == "__main__":
    main()
