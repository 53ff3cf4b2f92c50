"""Races the work that a CPU's dot-product and matrix instructions speed up, on one thread.

A row's name starts with its kind: bf16, autocast, int8, float32, split or loaded. A peer that is missing is
left out.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

import cpu_training
import recurro
from cpu_layers import SHAPES, enter_torch, layer_problems
from draws.racing import cpu_time
from harness.command import argument_parser, publish, select
from harness.host import host_machine
from harness.page import Machine, Page, markdown_table, mean_speedup
from harness.scoreboard import CPU_PEERS, Score, Scoreboard, Scores, raced_peers, speedups
from low_precision import dynamically_quantized, own
from problems.layers import LayerProblem
from recurro.bench.agreement import QUANTIZED, Tolerance, compare
from recurro.bench.contest import OWN, Contestant, Outcome, contest
from recurro.bench.contestants import enter_onnxruntime, enter_openvino, onnx_peers
from recurro.engines.cpu.machine.target import host_target
from recurro.runtime.race import Call, Timer, wall_time

BATCHED = layer_problems(
    [(steps, batch, hidden) for steps, batch, hidden in SHAPES if steps > 1 and batch >= 8]
)
WIDE = [row for row, problem in BATCHED.items() if problem.batch >= 32]
AUTOCAST, PLAIN, SPLIT = "torch's autocast", "recurro's multiply-adds", "fp32-split"
PEER_NAMES = CPU_PEERS | {AUTOCAST: AUTOCAST, PLAIN: PLAIN}
HAS_MATRIX_UNIT = bool(host_target().matrix_products)
#: A processor may slow its matrix unit down after less work than this.
LOAD_SECONDS = 1.0
#: The first of these features that the CPU has gives the page its name.
UNITS = {"amx-bf16": "AMX", "avx512bf16": "AVX-512 BF16", "bf16": "NEON BF16"}


class Kind(NamedTuple):
    """A kind of rows: its line in the summary, and what races one row for so many rounds."""

    measure: str
    rows: list[str]
    peers: list[str]
    race: Callable[[str, int, Timer], Outcome]


def enter_torch_in_bfloat16(problem: LayerProblem, *, autocast: bool) -> Contestant:
    """Without `autocast` the module and its inputs are already bfloat16, and its outputs stay so."""
    dtype = torch.float32 if autocast else torch.bfloat16
    module, feeds = problem.module(dtype=dtype), [x.to(dtype) for x in problem.feeds().values()]
    call = torch.autocast("cpu", enabled=autocast)(lambda: problem.call(module, *feeds))
    return Contestant(call, lambda: problem.named(y.float().numpy() for y in call()))


def race_layer(precision: str | None, row: str, rounds: int, timer: Timer) -> Outcome:
    problem = BATCHED[row]
    source, feeds = problem.onnx_model(), problem.arrays()
    want = {name: y.float().numpy() for name, y in problem.expected(problem.feeds()).items()}
    peers = onnx_peers(source, feeds, 1) | {"torch": partial(enter_torch, problem, feeds)}
    if precision == QUANTIZED:
        small = recurro.quantize(source, [feeds], max_error=math.inf, state={}, threads=1, verbose=False)
        ours = own(small, feeds)
        peers = {"onnxruntime": lambda: enter_onnxruntime(dynamically_quantized(source), feeds, 1)}
    else:
        ours = own(source, feeds, precision)
    if precision == "bf16":
        peers["openvino"] = partial(enter_openvino, source, feeds, 1, exact=False)
        peers["torch"] = partial(enter_torch_in_bfloat16, problem, autocast=False)
        peers[AUTOCAST] = partial(enter_torch_in_bfloat16, problem, autocast=True)
    judge = partial(compare, want=want, tolerance=Tolerance(precision=precision))
    with torch.inference_mode():
        return contest(ours, peers, judge, rounds=rounds, timer=timer)


def race_training(row: str, rounds: int, timer: Timer) -> Outcome:
    return cpu_training.outcome(row, 1, rounds, timer, autocast=True)


def race_under_load(row: str, rounds: int, timer: Timer) -> Outcome:
    """Races split products against multiply-adds, each after it has run for a while."""
    source, feeds = BATCHED[row].onnx_model(), BATCHED[row].arrays()
    ours, plain = own(source, feeds, SPLIT), own(source, feeds, None)

    def after_a_while(call: Call, count: int) -> float:
        start = time.perf_counter()
        while (
            time.perf_counter() < start + LOAD_SECONDS / 2
        ):  # A turn times two bursts, and counts the second.
            call()
        return timer(call, count)

    judge = partial(compare, want=plain.answer(), tolerance=Tolerance())
    return contest(ours, {PLAIN: lambda: plain}, judge, rounds=min(rounds, 3), timer=after_a_while)


KINDS = {
    "bf16": Kind("batched layers, bf16", list(BATCHED), [*CPU_PEERS, AUTOCAST], partial(race_layer, "bf16")),
    "autocast": Kind("training under autocast", cpu_training.ROWS, ["torch"], race_training),
    "int8": Kind(
        "batched LSTM, int8",
        [row for row, problem in BATCHED.items() if problem.cell == "lstm"],
        ["onnxruntime"],
        partial(race_layer, QUANTIZED),
    ),
    "float32": Kind(
        "float32 layers, batch 32 and up",
        WIDE,
        list(CPU_PEERS),
        partial(race_layer, None),
    ),
    "split": Kind("the same, split", WIDE * HAS_MATRIX_UNIT, list(CPU_PEERS), partial(race_layer, SPLIT)),
    "loaded": Kind("the same, split, under load", WIDE[:1] * HAS_MATRIX_UNIT, [PLAIN], race_under_load),
}


def page(machine: Machine, scores: Mapping[str, Scores]) -> Page:
    lines, fields = [], {}
    for name, kind in KINDS.items():
        raced = {peer for score in scores[name].values() for peer in score.result.race.samples}
        peers = ", ".join(PEER_NAMES[peer] for peer in kind.peers if peer in raced)
        lines.append(mean_speedup(kind.measure, peers, speedups(scores[name]), is_headline=name == "bf16"))
        rows = [[row, *score.against_fastest()] for row, score in scores[name].items()]
        fields[name] = markdown_table(["row", OWN, "fastest peer", "speed-up"], rows)
    results = (score.result for rows in scores.values() for score in rows.values())
    reasons = sorted({f"{PEER_NAMES[peer]}: {why}" for x in results for peer, why in x.left_out.items()})
    fields["left_out"] = "".join(f"- Left out of some rows or all is {reason}.\n" for reason in reasons)
    return Page("matrix-units", machine, lines, fields)


def main() -> None:
    parser = argument_parser(__doc__, "'bf16-*' or '*-lstm-50x64x512'")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a busy machine")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # ONNX Runtime's tool gives advice for each model.
    torch.set_num_threads(1)
    rows = {f"{name}-{row}": (name, row) for name, kind in KINDS.items() for row in kind.rows}
    chosen, board = select(rows, arguments.rows), Scoreboard()

    def score(row: str) -> Score:
        name, own_name = rows[row]
        return Score(
            KINDS[name].race(own_name, arguments.rounds, cpu_time if arguments.cpu_time else wall_time)
        )

    scores = {
        name: board.run(
            f"{kind.measure}: microseconds a call",
            [x for x in chosen if rows[x][0] == name],
            score,
            kind.peers,
        )
        for name, kind in KINDS.items()
    }
    board.exit_if_failed()
    if arguments.page:
        machine = host_machine(raced_peers(*scores.values()))
        units = (name for feature, name in UNITS.items() if feature in host_target().features)
        publish(page(replace(machine, vectors=next(units, machine.vectors)), scores), arguments.page)


if __name__ == "__main__":
    main()
