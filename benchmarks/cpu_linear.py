"""Races linear recurrences with matrix states on the CPU.

ONNX's LinearAttention races ONNX Runtime's kernel. Cells that are written as one step train against their
chunked forms in plain torch, and those that have no chunked form race their loops.
"""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import recurro
from cpu_layers import EXTRAS
from draws.racing import cpu_time
from harness.command import announced, argument_parser, publish, select, thread_counts
from harness.host import host_machine
from harness.page import Machine, Page, markdown_table, mean_speedup, relative_cost
from harness.scoreboard import Runs, Score, Scoreboard, Scores, cpu_table, speedups
from problems.linear_attention import AttentionProblem
from problems.matrix_cells import CELLS, MatrixProblem
from problems.training import Step
from problems.wide_cells import WideProblem
from recurro.bench import ceilings
from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import OWN, Contestant, Outcome, contest
from recurro.bench.contestants import enter_onnxruntime, enter_recurro
from recurro.runtime.race import Timer, wall_time

#: (batch, steps, heads, head size)
ATTENTION_SHAPES = [(1, 1, 16, 128), (1, 512, 16, 128), (3, 200, 6, 48)]
TRAINING_SHAPES = [(4, 512, 4, 128), (4, 1024, 4, 64)]
ODD_ATTENTION_SHAPES = [(2, 9, 4, 64), (1, 77, 3, 100), (5, 333, 2, 20), (1, 1001, 1, 250)]
ODD_TRAINING_SHAPES = [(3, 333, 5, 40), (1, 1001, 2, 100), (8, 50, 8, 24)]
LONG_SHAPE = (4, 8192, 4, 64)
#: Cells that are taken step by step. Mamba's heads are its channels.
STEP_ROWS = [("scan", 8, 1024, 4, 64), ("lstm", 16, 256, 24, 32), ("mamba", 8, 256, 512, 16)]
ODD_STEP_ROWS = [("scan", 3, 333, 5, 20), ("lstm", 5, 77, 3, 40), ("mamba", 3, 333, 100, 12)]
RULES = [
    ("delta", ""),
    *((rule, decay) for rule in ("gated", "gated_delta") for decay in ("head", "channel")),
]
CHUNKS = {f"chunks of {size}": size for size in (32, 64)}
LOOP = "loop in torch"

Problem = AttentionProblem | MatrixProblem | WideProblem
#: The bytes that recurro and its peer need, for each row.
Memory = dict[str, tuple[int, int]]


def problems_of(odd: bool) -> dict[str, Problem]:
    attention, training = (
        (ODD_ATTENTION_SHAPES, ODD_TRAINING_SHAPES) if odd else (ATTENTION_SHAPES, TRAINING_SHAPES)
    )
    found: list[Problem] = [AttentionProblem(*rule, *shape) for shape in attention for rule in RULES]
    found += [MatrixProblem(cell, *shape) for shape in training for cell in CELLS]
    rows = ODD_STEP_ROWS if odd else STEP_ROWS
    found += [WideProblem(*row, trains, "cpu") for row in rows for trains in (False, True)]
    return {x.name: x for x in found} | {f"memory-{x}": MatrixProblem(x, *LONG_SHAPE) for x in CELLS}


def attention_outcome(problem: AttentionProblem, threads: int, rounds: int, timer: Timer) -> Outcome:
    feeds, judge = problem.feeds(), partial(compare, want=problem.answer(), tolerance=Tolerance())
    own = enter_recurro(recurro.compile(problem.source(""), threads=threads, fallback=False), feeds)
    peers = {"onnxruntime": partial(enter_onnxruntime, problem.source("com.microsoft"), feeds, threads)}
    return contest(own, peers, judge, rounds=rounds, threads=threads, timer=timer)


def entered(step: Step) -> Contestant:
    return Contestant(step, lambda: {name: x.float().numpy() for name, x in step().items()})


def steps_outcome(problem: WideProblem, threads: int, rounds: int, timer: Timer) -> Outcome:
    torch.set_num_threads(threads)
    judge = partial(compare, want=entered(problem.loop("float64")).answer(), tolerance=Tolerance())
    peers = {LOOP: partial(entered, problem.loop())}
    return contest(entered(problem.own()), peers, judge, rounds=rounds, threads=threads, timer=timer)


def training_outcome(problem: MatrixProblem, threads: int, rounds: int, timer: Timer) -> Outcome:
    torch.set_num_threads(threads)
    judge = partial(compare, want=entered(problem.peer(64, torch.float64)).answer(), tolerance=Tolerance())
    peers = {name: partial(entered, problem.peer(size)) for name, size in CHUNKS.items()}
    return contest(entered(problem.own()), peers, judge, rounds=rounds, threads=threads, timer=timer)


def score(problem: Problem, threads: int, rounds: int, timer: Timer, peak: float) -> Score:
    if isinstance(problem, WideProblem):
        return Score(steps_outcome(problem, threads, rounds, timer), {})
    if isinstance(problem, AttentionProblem):
        result = attention_outcome(problem, threads, rounds, timer)
    else:
        result = training_outcome(problem, threads, rounds, timer)
    floor = problem.flops / (peak * threads)
    return Score(result, {"floor": f"{floor * 1e6:.0f}", "reached": f"{floor / result.race.median(OWN):.0%}"})


def peak_growth(problem: MatrixProblem, is_own: bool) -> int:
    """How far both passes raise the resident memory of a process, in which a short call has compiled them."""

    def resident(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    torch.set_num_threads(1)
    short, long = (x.own() if is_own else x.peer(64) for x in (replace(problem, steps=256), problem))
    short()
    Path("/proc/self/clear_refs").write_text("5")  # This starts a new peak.
    before = resident("VmRSS")
    long()
    return resident("VmHWM") - before


def memory_of(problem: MatrixProblem) -> tuple[int, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        own, peer = pool.map(partial(peak_growth, problem), (True, False))
    return own, peer


def memory_table(memory: Memory) -> str:
    rows = [
        [row, str(own >> 20), str(peer >> 20), f"{own / peer:.2f}"] for row, (own, peer) in memory.items()
    ]
    return markdown_table(["row", f"{OWN}, MiB", "chunks of 64, MiB", "ratio"], rows)


def page(machine: Machine, attention: Runs, training: Runs, steps: Runs, memory: Memory) -> Page:
    suites = [("`LinearAttention`", "ONNX Runtime", attention), ("training", "chunks in torch", training)]
    lines = [
        mean_speedup(measure + f", {n} threads" * (n > 1), peer, speedups(scores), is_headline=n == 1)
        for measure, peer, runs in suites
        for n, scores in runs.items()
    ]
    ratios = {row: own / peer for row, (own, peer) in memory.items()}
    lines.append(relative_cost("training on 8,192 steps", "chunks in torch", "the memory", ratios))
    tables = {"attention": cpu_table(attention, EXTRAS), "training": cpu_table(training, EXTRAS)}
    return Page(
        "cpu-linear",
        machine,
        lines,
        {**tables, "steps": cpu_table(steps, ()), "memory": memory_table(memory)},
    )


def main() -> None:
    parser = argument_parser(__doc__, "'gated*' or 'memory-*'", threads=True)
    parser.add_argument("--odd", action="store_true", help="sizes that fill no vector or chunk evenly")
    parser.add_argument("--cpu-time", action="store_true", help="count one thread's time, on a busy machine")
    arguments, board = parser.parse_args(), Scoreboard()
    problems, timer = problems_of(arguments.odd), cpu_time if arguments.cpu_time else wall_time
    if arguments.cpu_time and thread_counts(arguments) != [1]:
        parser.error("--cpu-time counts only one thread")
    peak = ceilings.fma_rate()
    chosen = {row: problems[row] for row in select(problems, arguments.rows)}
    long = {row: x for row, x in chosen.items() if isinstance(x, MatrixProblem) and row != x.name}

    def run(kind: type[Problem], what: str, peers: list[str], threads: int) -> Scores:
        return board.run(
            f"batch x steps x heads x head size, {threads} thread(s): microseconds {what}",
            [row for row, x in chosen.items() if isinstance(x, kind) and row not in long],
            lambda row: score(chosen[row], threads, arguments.rounds, timer, peak),
            peers,
            () if kind is WideProblem else EXTRAS,
        )

    attention = {n: run(AttentionProblem, "a call", ["onnxruntime"], n) for n in thread_counts(arguments)}
    training = {n: run(MatrixProblem, "for both passes", [*CHUNKS], n) for n in thread_counts(arguments)}
    steps = {n: run(WideProblem, "a call", [LOOP], n) for n in thread_counts(arguments)}
    if memory := {row: memory_of(long[row]) for row in announced(long)}:
        print(memory_table(memory))
    board.exit_if_failed()
    if arguments.page:
        machine = host_machine(["onnxruntime", "torch"], peak)
        publish(page(machine, attention, training, steps, memory), arguments.page)


if __name__ == "__main__":
    main()
