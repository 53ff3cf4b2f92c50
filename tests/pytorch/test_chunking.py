"""The chunk pass finds a linear state however a cell spells it, and the result is that of torch's loop."""

# ruff: noqa: E402
import pytest

torch = pytest.importorskip("torch")
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map

from recurro.compiler.pipeline import Request, run_passes
from recurro.engines.reference import Interpreter
from recurro.frontends.torch.nests import flatten
from recurro.frontends.torch.sketch import dtype_of
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.ir.signature import Port
from recurro.ops import primitives as p
from recurro.passes.differentiate import differentiate
from recurro.passes.hoist.linear import ChunkTarget
from recurro.torch import Recurrent
from recurro.torch.cells.serving import serve
from support import linear_cells as cells
from support.linear_cells import CHUNKED, NOT_CHUNKED, drawn
from support.torch_cells import assert_all_close, doubles, loop, with_gradients

#: Each of these takes a way through the pass that no other quick test does.
QUICK = (
    cells.keys_that_heads_share,
    cells.heads_in_the_batch,
    cells.one_exp_for_both_sides,
    cells.householder,
    cells.rwkv6,
    cells.rwkv7,
    cells.two_deltas_at_once,
    cells.reads_both_sides,
    cells.grouped_queries,
    cells.two_states_with_a_softmax_between,
)


def name_of(cell):
    return getattr(cell, "__name__", None)


def as_tensor(array):
    return torch.from_numpy(array.copy())


def passed(cell, x, state, lengths=None, reverse=False, device="cpu"):
    """The cell's graph after the pass, with its length as a symbol, and the inputs of that graph."""
    given, tensors = (x, state, (), lengths), []
    service = serve(Recurrent(cell, reverse=reverse), given, flatten(given, tensors), tensors)
    steps, count = Symbol("steps", 2), len(x)
    ports = [
        Port(f"x{n}", dtype_of(y.dtype), (steps.dim, *y.shape[1:]) if n < count else tuple(y.shape))
        for n, y in enumerate(service.inputs)
    ]
    request = Request(service.entry.trace.source, ports, {steps: len(x["q"])})
    return run_passes(
        request, simplifying=("simplify", "dead-code"), chunks_for=ChunkTarget(device, True)
    ), service.inputs


def check(cell, x, state, lengths=None, reverse=False, device="cpu", gradients=False):
    (graph, _, guards, *_), inputs = passed(cell, x, state, lengths, reverse, device)
    assert any(node.op == p.ChunkScan.name for node in graph.nodes)
    feeds, expected = (
        [y.detach().numpy() for y in inputs],
        tree_leaves(loop(cell, x, state, lengths, (), reverse)),
    )
    if not gradients:
        assert_all_close(list(map(as_tensor, Interpreter(graph, guards.hints)(feeds))), expected)
        return
    wrt, seeds = [n for n, y in enumerate(inputs) if y.requires_grad], list(map(torch.randn_like, expected))
    halves = differentiate(graph, guards, wrt)
    results = Interpreter(halves.forward(guards), guards.hints)(feeds)
    backward = Interpreter(halves.backward(guards, range(len(seeds))), guards.hints)
    got = [*results[: len(seeds)], *backward([*feeds, *results, *(y.numpy() for y in seeds)])]
    expected += torch.autograd.grad(expected, [inputs[n] for n in wrt], seeds, materialize_grads=True)
    assert_all_close(list(map(as_tensor, got)), expected)


@pytest.mark.parametrize(
    "cell", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CHUNKED], ids=name_of
)
def test_a_linear_cell_is_chunked_and_gives_what_its_loop_gives(cell):
    check(cell, *drawn(cell))


@pytest.mark.slow
@pytest.mark.parametrize("cell", [cells.gates_on_both_sides, cells.delta_with_key_gates], ids=name_of)
def test_the_long_chunks_of_a_gpu_have_the_loops_gradients(cell):
    check(cell, *drawn(cell, steps=70, batch=1, heads=2), device="cuda", gradients=True)


@pytest.mark.parametrize(
    ("cell", "reverse"), [(cells.mlstm, True), (cells.norms_that_are_nan_at_zero, False)], ids=name_of
)
def test_the_padding_after_a_row_reaches_no_result_and_no_gradient(cell, reverse):
    x, state = drawn(cell, batch=3, heads=2)
    lengths = torch.tensor([21, 0, 17])
    check(cell, x, state, lengths, reverse, gradients=True)


@pytest.mark.parametrize(("cell", "words"), NOT_CHUNKED.items(), ids=name_of)
def test_the_verdict_says_what_stopped_a_cell(cell, words):
    (verdict,) = passed(cell, *drawn(cell))[0].verdicts.values()
    assert verdict.size == 0 and words in verdict.reason


def test_rows_that_meet_are_not_chunked_if_they_have_lengths():
    def cell(x, s):
        y, s = cells.gla(x, s)
        return y - y.mean(0), s

    (verdict,) = passed(cell, *drawn(cell), torch.tensor([21, 5]))[0].verdicts.values()
    assert "does not keep them apart" in verdict.reason


def test_a_step_that_a_mask_skips_may_hold_nan():
    x, state = drawn(cells.skips_steps)
    skipped = (x["beta"] > 0.7)[..., None]
    x |= {name: torch.where(skipped, torch.nan, x[name]) for name in "kv"}
    (graph, _, guards, *_), inputs = passed(cells.skips_steps, x, state)
    got = map(as_tensor, Interpreter(graph, guards.hints)([y.detach().numpy() for y in inputs]))
    for actual, expected in zip(got, loop(cells.skips_steps, x, state), strict=True):
        torch.testing.assert_close(actual, expected, equal_nan=True)


def test_what_only_rounds_or_scales_a_sequence_is_done_in_the_chunks():
    x, state = drawn(cells.gated_delta, dtype=torch.bfloat16)
    graph = passed(cells.gated_delta, x, state, device="cuda")[0].graph
    (node,) = (node for node in graph.nodes if node.op == p.ChunkScan.name)
    assert {y.dtype for y in (*node.operands[1:], *node.outputs[1:])} == {DType.BF16, DType.BOOL}


def test_a_nan_reaches_no_earlier_step_and_does_not_outlive_a_reset():
    x, state = drawn(cells.resets, steps=40, dtype=torch.float32)
    x["v"].data[20, 0, 1] = torch.nan
    layer, expected = Recurrent(cells.resets), loop(cells.resets, x, state)
    assert expected[0][20].isnan().any() and not expected[1].isnan().any()
    torch.testing.assert_close(layer(x, state), expected, equal_nan=True, atol=1e-4, rtol=1e-4)
    assert "chunked: Recurrent in chunks of 16 steps" in layer.explain().summary()


def test_packed_rows_are_chunked_without_padding():
    def cell(x, state):
        q, k, v, a = x.unflatten(1, (4, 2, 4)).unbind(1)
        return cells.gla({"q": q, "k": k, "v": v, "a": a.sigmoid()}, state)

    x, state, lengths = doubles(35, 3, 32), doubles(3, 2, 4, 4), torch.tensor([17, 35, 1])
    layer = Recurrent(cell, reverse=True)
    y, last = layer(pack_padded_sequence(x, lengths, enforce_sorted=False), state)
    assert layer._traces.program.key.startswith("packed") and layer.explain().recurrences[0].chunk
    expected = with_gradients(loop(cell, x, state, lengths, reverse=True), [x, state])
    assert_all_close(with_gradients((pad_packed_sequence(y)[0], last), [x, state]), expected)
    x.data[3, 0] = torch.nan
    y, _ = pad_packed_sequence(layer(pack_padded_sequence(x, lengths, enforce_sorted=False), state)[0])
    torch.testing.assert_close(y, loop(cell, x, state, lengths, reverse=True)[0], equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("cell", [*CHUNKED, *NOT_CHUNKED], ids=name_of)
def test_a_gpu_gives_the_outputs_and_the_gradients_of_the_loop(cell):
    number = [*CHUNKED, *NOT_CHUNKED].index(cell)
    x, state = drawn(cell, steps=150 if cell in CHUNKED else 9, keys=33, values=20)
    lengths, reverse = torch.tensor([len(x["q"]), 7]) if number % 3 == 0 else None, number % 2 == 1
    own = tree_map(lambda y: y.detach().float().cuda().requires_grad_(), (x, state))
    got = with_gradients(Recurrent(cell, reverse=reverse)(*own, lengths), own)
    assert_all_close(got, with_gradients(loop(cell, x, state, lengths, (), reverse), (x, state)), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("takes_logs", [False, True])
@pytest.mark.parametrize("cell", [cells.gated_delta, cells.head_gate, cells.gla], ids=name_of)
def test_a_gpu_takes_gates_of_zero_and_one_and_tiny_or_negative_ones(cell, takes_logs, dtype):
    def step(x, state):
        return cell(x | {name: x[name].exp() for name in "ag"} if takes_logs else x, state)

    x, state = drawn(cell, steps=203, keys=40, values=24)
    x |= {name: x[name].abs().log() for name in "ag"} if takes_logs else {}
    own = tree_map(lambda y: y.detach().to("cuda", dtype).requires_grad_(), (x, state))
    exact = tree_map(lambda y: y.detach().cpu().double().requires_grad_(), own)
    got, expected = with_gradients(Recurrent(step)(*own), own), with_gradients(loop(step, *exact), exact)
    errors = [float((a.to(b) - b).norm() / b.norm()) for a, b in zip(got, expected, strict=True) if b.any()]
    assert all(error <= (1e-5 if dtype is torch.float32 else 7e-3) for error in errors), errors
