"""Heads and matrix states fuse in both passes, however they are spelled."""

from dataclasses import replace

import numpy as np
import pytest

from recurro.engines.cpu import CpuEngine
from recurro.ir.signature import Port, Signature
from recurro.lower.kernels import Loop, Recurrence, stored
from recurro.lower.offsets import nominal
from recurro.lower.program import lower
from recurro.lower.scalar import extent
from recurro.lower.translate.block import LoweringOptions, RowSizes
from recurro.ops import array as a
from recurro.ops.builder import broadcast_to
from recurro.ops.control import scan
from support.random_graphs import Draft, engine_for
from support.wide_cells import (
    BATCH,
    check_gradients,
    delta_rule,
    heads,
    mamba,
    mamba_block,
    matrix_rnn,
    problem,
    projected_heads,
    tanh,
)


def programs(given, **sizes):
    """Those of the two passes."""
    halves, options = given.halves, LoweringOptions(row_sizes=RowSizes(**sizes))
    for graph in (halves.forward(given.guards), halves.backward(given.guards, list(given.seeds))):
        ports = (tuple(Port("x", x.dtype, x.shape) for x in xs) for xs in (graph.inputs, graph.outputs))
        yield lower(graph, Signature(*ports), options)


def recurrences(given, **sizes):
    """The recurrence with the largest state in each pass."""
    for steps in (program.steps for program in programs(given, **sizes)):
        assert not [step.reason for step in steps if isinstance(step, Loop)]
        found = (step for step in steps if isinstance(step, Recurrence))
        yield max(found, key=lambda x: nominal(extent(x.row) * x.carries[0].current.width))


@pytest.mark.parametrize(
    ("layout", "spelling", "batch"),
    [
        ("second", "bmm", 5),
        ("second", "row", BATCH.dim),
        ("first", "column", BATCH.dim),
        ("flat", "sum", BATCH.dim),
    ],
    ids=str,
)
def test_heads_are_groups_whose_rows_share_weights(layout, spelling, batch):
    for kernel in recurrences(problem(heads, layout, spelling, batch=batch)):
        assert (extent(kernel.group), extent(kernel.row)) == (3, batch)
        assert sum(len(stage.products) for stage in kernel.stages) == 1


@pytest.mark.parametrize(("spelling", "transposed"), [("row", False), ("column", False), ("sum", True)])
def test_the_columns_of_a_matrix_state_are_rows_and_in_the_backward_pass_tiles(spelling, transposed):
    forward, backward = recurrences(problem(delta_rule, spelling, transposed), most_bytes=1024)
    assert (extent(forward.row), forward.carries[0].current.width) == (3 * 2 * 32, 12)
    assert (extent(backward.row), backward.carries[0].current.width) == (3 * 2 * 2, 12 * 16)


def test_sums_over_the_channels_do_not_keep_them_in_one_row():
    for kernel in recurrences(problem(mamba, batch=BATCH.dim), most_bytes=1024, tiles=True):
        assert (extent(kernel.row), kernel.carries[0].current.width) == (3 * BATCH.dim, 16 * 16)


def test_projections_around_a_matrix_state_do_not_keep_its_channels_in_one_row():
    for kernel in recurrences(problem(mamba_block, lengths=[1, 5, 2]), most_bytes=1024, tiles=True):
        assert extent(kernel.row) == 3 * 2 and not any(stage.products for stage in kernel.stages)


def test_no_stack_of_matrices_is_made_but_the_saved_states():
    given = problem(delta_rule, "row", steps=7)
    for program in programs(given):
        scratch = (x for step in program.steps for x in stored(step) if x.role == "scratch")
        assert max(x.size for x in scratch) < 7 * given.graph.outputs[0].type.size / 4


def test_a_projection_after_the_heads_leaves_them_groups():
    assert [extent(kernel.group) for kernel in recurrences(problem(projected_heads))] == [3, 3]


@pytest.mark.parametrize(
    "given",
    [
        lambda: problem(projected_heads, batch=BATCH.dim, lengths=[5, 0, 3]),
        lambda: problem(mamba_block, lengths=[2, 5, 4], reverse=True),
        pytest.param(lambda: problem(delta_rule, "row", batch=BATCH.dim), marks=pytest.mark.slow),
        pytest.param(lambda: problem(matrix_rnn), marks=pytest.mark.slow),
    ],
    ids=["heads", "mamba", "delta", "matrix"],
)
def test_tiles_give_the_gradients_of_the_whole(given):
    engine = CpuEngine()
    engine.lowering = replace(engine.lowering, row_sizes=RowSizes(1024, tiles=True))
    check_gradients(given(), engine)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [(heads, "second", "bmm"), (mamba_block,), (delta_rule, "row"), (matrix_rnn,)],
    ids=lambda x: x[0].__name__,
)
def test_the_gpu_gives_the_same_gradients(case):
    check_gradients(problem(*case, lengths=[2, 5, 4]), engine_for("cuda"))


@pytest.mark.parametrize("in_tiles", [False, True], ids=["after the steps", "in tiles"])
def test_a_sum_across_rows_still_counts_those_that_have_ended(in_tiles):
    draft = Draft()

    def step(state, current):
        new = tanh(a.flip(a.flip(state[0], 1), 2) + current[0])
        total = a.reduce("add", new if in_tiles else tanh(a.reduce("add", new, [2])), [0])
        return [new], [broadcast_to(total, (3, *total.shape[1:]))]

    lengths = a.bounded(draft.input(3, values=np.array([1, 4, 2])), 0, 4, "lengths")
    last, stacks = scan(
        draft.builder, step, [draft.input(3, 64, 64)], [draft.input(4, 3, 1, 64)], 4, lengths=lengths
    )
    draft.check([*last, *stacks], CpuEngine())
