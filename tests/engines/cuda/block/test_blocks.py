"""A block that takes one item of a `ChunkScan` gives what the float64 loop gives."""

from dataclasses import replace

import numpy as np
import pytest

from recurro.compiler.pipeline import Unit, run_passes
from recurro.engines.cuda import CudaEngine
from recurro.engines.cuda.block import jobs
from recurro.engines.cuda.block.steps import PartialFold
from recurro.engines.cuda.block.streaming import LARGEST_TILE
from recurro.engines.cuda.block.tasks import tasks_in
from recurro.ir.dtype import DType
from recurro.ir.guards import Guards
from support.chunked import STEPS, Training, chunked_graph, drawn, looped, signature_of, widths

TOLERANCES = {DType.BF16: 1e-2, DType.F16: 2e-3, DType.F32: 2e-5}
MAMBA, GLA = {"gate": "head", "logs": True}, {"gate": "channel", "logs": True}
GATED_DELTA = {**MAMBA, "delta": "head"}


@pytest.fixture
def schedules(monkeypatch):
    """The schedules of the blocks so far."""
    found, usual = [], jobs.choose_schedule
    monkeypatch.setattr(jobs, "choose_schedule", lambda *given: found.append(usual(*given)) or found[-1])
    return found


def pretend(monkeypatch, **fields):
    """Generates the blocks for a GPU with these facts."""

    def block_jobs(loop, outer, context):
        return jobs.block_jobs(loop, outer, replace(context, target=replace(context.target, **fields)))

    monkeypatch.setattr("recurro.engines.cuda.launches.block_jobs", block_jobs)


def multipliers(schedules):
    return {term.by for x in schedules for task in tasks_in(x.parts) for term in task.terms}


def error_of(sizes, size, dtype, *, steps=STEPS.dim, precision=None, items=(2,), gates=None):
    """The greater relative error of the last state and the outputs, over two chunks and a bit."""
    count = 2 * size + 5 if steps == STEPS.dim else steps
    guards = Guards({STEPS: count})
    graph = chunked_graph(guards, steps, items, sizes, size, dtype)
    code = run_passes(Unit(graph, signature_of(graph), guards), engine=lambda: CudaEngine(0, precision)).code
    first, x = drawn(count, items, sizes)
    x |= {} if gates is None else {"a": np.full_like(x["a"], gates)}
    first, x = first.astype(dtype.computed_as.numpy), {name: y.astype(dtype.numpy) for name, y in x.items()}
    got = code.executable.run([first, *x.values()], {STEPS: count}, [None, None], None)
    pairs = zip(got, looped(first, x), strict=True)
    return max(np.linalg.norm(a.astype(np.float64) - b) / np.linalg.norm(b) for a, b in pairs)


def test_groups_multiply_a_state_that_stays_in_registers(schedules, gpu):
    assert error_of(widths(64, 32, **MAMBA), 64, DType.BF16, items=(1,)) < TOLERANCES[DType.BF16]
    (cycle,) = (x for x in schedules if x.rings)
    assert multipliers(schedules) == {"groups"}
    assert any(x.dtype is DType.F32 and x.size == 64 * 16 for x in cycle.registers)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "values", "size", "dtype", "form"),
    [
        (64, 64, 64, DType.BF16, GATED_DELTA),
        (128, 32, 64, DType.BF16, {"gate": "head"}),
        (80, 100, 64, DType.BF16, GATED_DELTA),
        (33, 24, 32, DType.BF16, GLA),
        (32, 32, 32, DType.F16, {"gate": "channel"}),
        (33, 24, 64, DType.F32, {"gate": "head", "delta": "head"}),
        (9, 5, 16, DType.F32, {**GLA, "value_gate": True}),
        (12, 17, 8, DType.F32, {"delta": "channel"}),
    ],
    ids=str,
)
def test_both_passes_are_right_at_any_size(keys, values, size, dtype, form, gpu):
    training = Training(2 * size + 5, (2,), widths(keys, values, **form), size, dtype, for_gpu=True)
    training.check(CudaEngine(), TOLERANCES[dtype])


@pytest.mark.slow
def test_a_state_that_fills_shared_memory_passes_through_it_in_slices(schedules, gpu):
    Training(70, (1,), widths(256, 200, **MAMBA), 64, DType.BF16, for_gpu=True).check(CudaEngine(), 1e-2)
    assert all(
        size <= LARGEST_TILE for x in schedules for tile, size in x.sizes.items() if tile.dtype is DType.BF16
    )
    folds = (task for x in schedules for task in tasks_in(x.parts) if isinstance(task.kernel, PartialFold))
    assert any(task.spread.rounds for task in folds)


@pytest.mark.slow
def test_a_single_number_reaches_every_thread(gpu):
    """The gates' total is one thread's, and the state is so small that one warp takes it."""
    assert error_of(widths(5, 6, gate="head"), 64, DType.F32, steps=23, gates=1) < TOLERANCES[DType.F32]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "precision", "by", "least", "most"),
    [
        (DType.F64, None, "threads", 0, 1e-12),
        (DType.F32, "fp32", "threads", 0, 1e-6),
        (DType.F32, None, "warps", 0, 5e-6),
        (DType.F32, "tf32", "warps", 2e-5, 2e-3),
        (DType.F32, "bf16", "warps", 5e-4, 2e-2),
    ],
)
def test_the_precision_is_honoured(dtype, precision, by, least, most, schedules, gpu):
    assert least <= error_of(widths(24, 40, delta="head"), 32, dtype, precision=precision) < most
    assert multipliers(schedules) == {by}


@pytest.mark.slow
def test_a_gpu_without_groups_multiplies_by_warps(schedules, gpu, monkeypatch):
    pretend(monkeypatch, capability=80)
    assert error_of(widths(64, 64, **GATED_DELTA), 64, DType.BF16) < TOLERANCES[DType.BF16]
    assert multipliers(schedules) == {"warps"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [DType.BF16, DType.F32], ids=str)
def test_what_shared_memory_has_no_room_for_lies_in_global_memory(dtype, schedules, gpu, monkeypatch):
    """With so few processors, each block takes several items in turn."""
    pretend(monkeypatch, shared_bytes=12 << 10, processors=2)
    assert error_of(widths(64, 16, **GATED_DELTA), 64, dtype, items=(3,)) < TOLERANCES[dtype]
    assert all(x.spilled and x.shared_bytes <= 12 << 10 for x in schedules)
