"""A recurrence with no weights keeps its state in registers, and takes chunks of time if it is linear."""

import ml_dtypes
import numpy as np
import pytest

from recurro.engines.cuda import CudaEngine
from recurro.engines.cuda.context import LOWERING_OPTIONS
from recurro.engines.cuda.recurrence import jobs
from recurro.engines.cuda.recurrence.registers.form import register_scan
from recurro.engines.reference import ReferenceEngine
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.ir.signature import Port, Signature
from recurro.lower.program import lower
from recurro.ops import array as a
from recurro.ops.control import scan
from recurro.passes.dead_code import remove_dead_code
from support import wide_cells
from support.random_graphs import Draft
from support.schedules import force_scan
from support.wide_cells import column, row, sigmoid, tanh

STEPS = Symbol("T", 2)
IN_REGISTERS = "state in registers"


def gated(draft, batch, width=40):
    def step(state, current):
        h = tanh(current[0]) * state[0] + current[1]
        return [h], [h]

    return step, [(batch, width)], [(batch, width)] * 2


def rotating(draft, batch, width=12):
    """An LRU, whose complex numbers are pairs of neighbours."""
    cos, sin = (tanh(draft.input(width, 1)) * 0.7 for _ in range(2))

    def step(state, current):
        real, imaginary = a.split(state[0], 2)
        h = a.concat([cos * real - sin * imaginary, sin * real + cos * imaginary], 2) + current[0]
        return [h], [h]

    return step, [(batch, width, 2)], [(batch, width, 2)]


def projected(draft, batch, width=24):
    """A minGRU, with the product of its input."""
    weights = draft.weights(5, 2 * width)

    def step(state, current):
        z, new = a.split(current[0] @ weights, 2)
        return [h := state[0] + sigmoid(z) * (new - state[0])], [h]

    return step, [(batch, width)], [(batch, 5)]


def squashed(draft, batch, keys=33, values=10):
    """A nonlinear matrix state, whose columns are independent."""

    def step(state, current):
        k, v = current
        memory = tanh(
            state[0] + column(k) * row(v - a.reduce("add", column(k) * state[0], [1], keep=False)) * 0.1
        )
        return [memory], [a.reduce("max", memory, [1], keep=False)]

    return step, [(batch, keys, values)], [(batch, keys), (batch, values)]


def balanced(draft, batch, keys=20, values=48):
    """A matrix state that is mixed along both axes."""

    def step(state, current):
        down, across = (a.reduce("add", state[0], [n]) for n in (1, 2))
        return [tanh(down * across * 0.01 + column(current[0]))], [across]

    return step, [(batch, keys, values)], [(batch, keys)]


def check(cell, steps=21, batch=3, lengths=None, reverse=False):
    """Compares the forward pass with NumPy's, and gives the note of its recurrence."""
    draft = Draft(sizes={STEPS: steps})
    step, states, sequences = cell(draft, batch)
    first, sequences = [draft.input(*x) for x in states], [draft.input(STEPS.dim, *x) for x in sequences]
    if lengths is not None:
        lengths = a.bounded(draft.input(batch, values=np.array(lengths)), 0, STEPS.dim, "lengths")
    last, stacks = scan(draft.builder, step, first, sequences, STEPS.dim, reverse=[reverse], lengths=lengths)
    kernels = draft.check([*last, *stacks], CudaEngine()).kernels
    (note,) = (x.note for x in kernels if x.kind == "recurrence")
    return note


def on(device, *values):
    return pytest.param(device, *values, marks=[pytest.mark.gpu] * (device == "real"))


CHUNKS = [{"parts": 1, "batch": 4}, {"parts": 4, "batch": 2}, {"parts": 4, "batch": 1, "chunks": 4}]


@pytest.mark.parametrize(
    ("gpu", "cell", "wanted", "reverse"),
    [
        on("emulated", rotating, CHUNKS[2], True),
        *(
            on("real", cell, wanted, reverse)
            for cell in (gated, rotating, projected, wide_cells.mamba)
            for wanted in CHUNKS
            for reverse in (False, True)
        ),
    ],
    indirect=["gpu"],
)
def test_a_linear_scan_is_right_in_chunks_of_time(gpu, cell, wanted, reverse, monkeypatch):
    force_scan(monkeypatch, **wanted)
    note = check(cell, lengths=[21, 0, 10], reverse=reverse)
    assert IN_REGISTERS in note and ("chunks" in note) == (wanted["parts"] > 1)


def test_chunks_take_gates_of_zero_one_and_less_and_products_that_overflow(gpu, monkeypatch):
    force_scan(monkeypatch, parts=4, batch=4)
    draft = Draft()
    gates = draft.rng.choice([0, 1, -1, -0.5, np.exp(-80)], (37, 1, 32)).astype(np.float32)
    values, first = draft.numbers(gates.shape), draft.numbers((1, 32))
    gates[:8, 0, :2], values[:8, 0, :2], first[0, :2] = np.exp(80), 0, 0
    gates[3, 0, 1] = 0

    def step(state, current):
        return [h := current[0] * state[0] + current[1]], [h]

    state, *sequences = (draft.input(*x.shape, values=x) for x in (first, gates, values))
    last, stacks = scan(draft.builder, step, [state], sequences, 37)
    draft.check([*last, *stacks], CudaEngine(), tolerance=1e-6)


@pytest.mark.parametrize(
    ("gpu", "cell", "team"),
    [
        on("emulated", squashed, 32),
        on("emulated", balanced, 128),
        *(on("real", cell, team) for cell, team in [(squashed, 32), (balanced, 64), (balanced, 256)]),
    ],
    indirect=["gpu"],
)
def test_a_nonlinear_matrix_state_is_folded_by_the_threads_that_hold_it(gpu, cell, team, monkeypatch):
    force_scan(monkeypatch, team=team, batch=2)
    note = check(cell, steps=5)
    assert IN_REGISTERS in note and "chunks" not in note


def assert_gradients_match(problem):
    for got, want in zip(*map(problem.gradients, (CudaEngine(), ReferenceEngine())), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())


@pytest.mark.gpu
@pytest.mark.parametrize("cell", [gated, rotating, projected, wide_cells.mamba, squashed, balanced])
def test_the_backward_pass_gives_the_gradients_of_the_reference(cell):
    assert_gradients_match(wide_cells.problem(cell, steps=300, lengths=[300, 2, 299]))


@pytest.mark.gpu
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("wanted", CHUNKS, ids=str)
def test_packed_rows_each_take_their_own_steps(wanted, reverse, monkeypatch):
    force_scan(monkeypatch, **wanted)
    draft, spans = Draft(), np.array([[0, 3, 4], [3, 1, 19]])
    step, (state,), sequences = projected(draft, 1)
    first, sequences = draft.input(3, *state), [draft.input(23, *x) for x in sequences]
    spans = draft.input(2, 3, values=spans)
    last, stacks = scan(
        draft.builder, step, [first], sequences, 23, reverse=[reverse], lengths=spans, longest=19
    )
    assert IN_REGISTERS in str(draft.check([*last, *stacks], CudaEngine()).kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("wanted", CHUNKS, ids=str)
def test_two_directions_share_a_kernel(wanted, monkeypatch):
    force_scan(monkeypatch, **wanted)
    draft = Draft()
    step, _, _ = gated(draft, 3)
    first, sequences = draft.input(2, 3, 10), [draft.input(21, 2, 3, 10) for _ in range(2)]
    last, stacks = scan(draft.builder, step, [first], sequences, 21, reverse=[False, True])
    assert IN_REGISTERS in str(draft.check([*last, *stacks], CudaEngine()).kernels)


@pytest.mark.parametrize(
    ("gpu", "reverse"), [on("emulated", False), on("real", False), on("real", True)], indirect=["gpu"]
)
def test_a_backward_pass_reads_the_previous_states_where_they_lie(gpu, reverse):
    problem = wide_cells.problem(gated, steps=5, reverse=reverse)
    assert_gradients_match(problem)
    graph = remove_dead_code(problem.halves.backward(problem.guards, [1]), problem.guards)
    ports = (tuple(Port("", x.dtype, x.shape) for x in values) for values in (graph.inputs, graph.outputs))
    assert lower(graph, Signature(*ports), LOWERING_OPTIONS).steps[0].kind == "recurrence"


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [2, 255, 257, 40_001])
def test_sixteen_bits_at_an_odd_width_are_right_at_any_length(steps):
    draft = Draft(sizes={STEPS: steps})
    shape = (STEPS.dim, 2, 35)
    sequences = [
        draft.input(*shape, values=draft.numbers(shape).astype(ml_dtypes.bfloat16)) for _ in range(2)
    ]
    step, _, _ = gated(draft, 2)
    wide = [a.cast(x, DType.F32) for x in sequences]
    last, stacks = scan(draft.builder, step, [draft.input(2, 35)], wide, STEPS.dim)
    draft.check([*last, *stacks], CudaEngine())


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [3, 300])
def test_a_call_with_far_more_rows_than_were_expected_takes_no_chunks_of_its_own(batch, monkeypatch):
    force_scan(monkeypatch, **CHUNKS[2])
    draft = Draft(sizes={wide_cells.BATCH: batch})
    step, (state,), sequences = gated(draft, wide_cells.BATCH.dim, 4)
    last, stacks = scan(
        draft.builder, step, [draft.input(*state)], [draft.input(9, *x) for x in sequences], 9
    )
    draft.check([*last, *stacks], CudaEngine())


@pytest.mark.gpu
def test_a_projection_that_has_no_room_goes_in_windows(monkeypatch):
    monkeypatch.setattr(jobs, "SCRATCH_BYTES", 4000)
    assert IN_REGISTERS in check(projected, lengths=[21, 3, 10], reverse=True)


def test_a_state_whose_units_change_places_is_no_register_scan():
    draft = Draft()

    def step(state, current):
        return [a.flip(state[0], 1) + current[0]], []

    last, _ = scan(draft.builder, step, [draft.input(3, 40)], [draft.input(5, 3, 40)], 5)
    (kernel,) = lower(*draft.finish(last), LOWERING_OPTIONS).steps
    assert register_scan(kernel) is None


def test_a_scan_with_its_batch_first_stores_where_the_results_go():
    draft = Draft()
    step, _, _ = gated(draft, 3)
    sequences = [a.move_axis(draft.input(3, 5, 2, 8), 0, 1) for _ in range(2)]
    _, (stack,) = scan(draft.builder, step, [draft.input(3, 2, 8)], sequences, 5)
    steps = lower(*draft.finish([a.move_axis(stack, 0, 1)]), LOWERING_OPTIONS).steps
    assert [x.kind for x in steps][-1] == "recurrence"
