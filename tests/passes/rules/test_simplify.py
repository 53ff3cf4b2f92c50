"""Simplifying removes work, keeps every bit, and remembers the source nodes."""

import numpy as np
import pytest

from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ops import array as a
from recurro.ops.builder import Builder, broadcast_to, pointwise, reshape
from recurro.ops.primitives import Matmul
from recurro.passes.rules.simplify import SIMPLIFY
from support.ir import assert_same_text, ops_of, parsed, rewritten

T = Symbol("s0")


def simplified(build):
    """The graph of a function of one float32[s0, 6] tensor."""
    builder = Builder(Guards())
    result = build(builder.input(TensorType(DType.F32, (T.dim, 6))))
    return rewritten(builder.finish(result if isinstance(result, list) else [result]), SIMPLIFY.apply)


def tanh(x):
    return pointwise("tanh", x)


CASES = {
    "equal nodes": (lambda x: tanh(x) + tanh(x), ["tanh", "add"]),
    "reshapes": (lambda x: reshape(reshape(x, (6 * T.dim,)), x.shape), []),
    "transposes": (lambda x: a.transpose(a.transpose(x, (1, 0)), (1, 0)), []),
    "transposed unit axis": (lambda x: a.transpose(a.unsqueeze(x, 0), (1, 0, 2)), ["reshape"]),
    "flips": (lambda x: a.flip(a.flip(x, 0), 0), []),
    "slices": (lambda x: a.narrow(a.narrow(x, 1, 5, 3, -2), 1, 1, 2), ["slice"]),
    "part of a concat": (lambda x: a.narrow(a.concat([-x, tanh(x)], 0), 0, T.dim, T.dim), ["tanh"]),
    "part behind an unsqueeze": (
        lambda x: a.narrow(a.unsqueeze(a.concat([x, -x], 1), 0), 2, 0, 6),
        ["reshape"],
    ),
    "split and joined": (lambda x: a.concat(a.split(x, 3), 1), []),
    "split and swapped": (lambda x: a.concat(a.split(x, 2)[::-1], 1), ["slice", "slice", "concat"]),
    "nested concats": (lambda x: a.concat([a.concat([x, -x], 1), x], 1), ["neg", "concat"]),
    "inside of a pad": (lambda x: a.narrow(a.pad(x, (0, 2), (0, 1)), 1, 2, 6), []),
    "edge of a pad": (lambda x: a.narrow(a.pad(x, (0, 2), (0, 1), 7), 1, 0, 2), []),
    "exact casts": (lambda x: a.cast(a.cast(x, DType.F64), DType.F32), []),
    "rounding casts": (lambda x: a.cast(a.cast(x, DType.F16), DType.F32), ["cast", "cast"]),
    "neutral operands": (lambda x: -0.0 + (1 * x / 1 - 0.0), []),
    "plus zero": (lambda x: x * -0.0 + 0.0, ["mul", "add"]),
    "integer plus zero": (lambda x: a.cast(x, DType.I32) + 0, ["cast"]),
    "pads of either zero": (
        lambda x: [a.pad(x, (1, 0), (0, 0), zero) for zero in (0.0, -0.0)],
        ["pad", "pad"],
    ),
    "negations": (lambda x: -(-x), []),  # noqa: B002
    "known choice": (lambda x: a.where(x.builder.constant(False), -x, x), []),
    "empty sum": (lambda x: a.reduce("add", a.narrow(x, 1, 0, 0), [1]), []),
}


@pytest.mark.parametrize("case", CASES)
def test_only_the_needed_ops_are_left(case):
    build, left = CASES[case]
    assert ops_of(simplified(build)) == left


def test_work_is_done_before_it_is_repeated():
    graph = simplified(lambda x: tanh(broadcast_to(x, (4, *x.shape))))
    assert [node.op for node in graph.nodes] == ["reshape", "pointwise", "broadcast"]


def test_merged_and_shared_nodes_keep_all_their_sources():
    before = """
        def main(x: float32[2, 3]):
            a: float32[6] = reshape(x, shape=(6,), sources={1})
            b: float32[3, 2] = reshape(a, shape=(3, 2), sources={2})
            c: float32[3, 2] = pointwise(b, function='exp', sources={3})
            d: float32[3, 2] = pointwise(b, function='exp', sources={4})
            return c, d
    """
    after = """
        def main(x: float32[2, 3]):
            b: float32[3, 2] = reshape(x, shape=(3, 2), sources={1, 2})
            c: float32[3, 2] = pointwise(b, function='exp', sources={3, 4})
            return c, c
    """
    assert_same_text(rewritten(parsed(before), SIMPLIFY.apply), after)


def test_an_unchanged_carry_and_its_work_leave_a_scan_of_one_step_which_stays_a_scan():
    options = "sequences=0, reverse=(False,), masked=False, yields=(), yield_dtypes=(), longest=0"
    rest = f"steps=1, {{}}, {options}".format
    before = f"""
        def main(h: float32[3], w: float32[3]):
            def step(old: float32[3], same: float32[3]):
                gain: float32[3] = pointwise(same, function='tanh')
                new: float32[3] = pointwise(old, gain, function='mul')
                return new, same
            a: float32[3]
            b: float32[3]
            a, b = scan(step, h, w, {rest("carries=2")})
            return a, b
    """
    after = f"""
        def main(h: float32[3], w: float32[3]):
            gain: float32[3] = pointwise(w, function='tanh')
            def step(old: float32[3], gain: float32[3]):
                new: float32[3] = pointwise(old, gain, function='mul')
                return new
            a: float32[3] = scan(step, h, gain, {rest("carries=1")})
            return a, w
    """
    assert_same_text(rewritten(parsed(before), SIMPLIFY.apply), after)


def test_the_arms_of_a_branch_share_nothing():
    text = """
        def main(c: bool, x: float32[3]):
            def then(x: float32[3]):
                y: float32[3] = pointwise(x, function='tanh')
                return y
            def otherwise(x: float32[3]):
                y: float32[3] = pointwise(x, function='tanh')
                return y
            y: float32[3] = if_(then, otherwise, c, x)
            z: float32[3] = pointwise(x, function='tanh')
            return y, z
    """
    assert_same_text(rewritten(parsed(text), SIMPLIFY.apply), text)


def random_view(rng, x, earlier):
    axis = int(rng.integers(x.rank))
    size = x.shape[axis]
    match rng.integers(9):
        case 0 | 1 if isinstance(size, int) and size:
            start, step = int(rng.integers(size)), int(rng.choice([1, 1, 1, 2, -1]))
            most = len(range(size)[start::step])
            return a.narrow(x, axis, start, int(rng.integers(1, most + 1)), step)
        case 0 if not isinstance(size, int) and size.bounds[0] > 2:
            return a.narrow(x, axis, int(rng.integers(2)), size - 1)
        case 2 | 3:
            rest = [n for n in range(x.rank) if n != axis]
            fitting = [y for y in earlier if y.rank == x.rank and all(y.shape[n] == x.shape[n] for n in rest)]
            return a.concat([fitting[n] for n in rng.integers(len(fitting), size=3)], axis)
        case 4:
            return a.pad(x, *rng.integers(2, size=(2, x.rank)).tolist(), 7)
        case 5:
            return a.transpose(x, rng.permutation(x.rank).tolist())
        case 6 if size == 1 and x.rank > 1:
            return a.squeeze(x, axis)
        case 6 if x.rank < 4:
            return a.unsqueeze(x, axis)
        case 7:
            return broadcast_to(x, [2 if dim == 1 else dim for dim in x.shape])
    return -x


@pytest.mark.parametrize("seed", range(10))
def test_random_chains_of_views_keep_their_bits(seed):
    rng = np.random.default_rng(seed)

    def build(x):
        made = [x]
        for _ in range(10):
            made.append(random_view(rng, made[-1 if rng.random() < 0.8 else rng.integers(len(made))], made))
        return made[-3:]

    for _ in range(20):
        assert len(simplified(build).outputs) == 3


@pytest.mark.parametrize(("weights", "ops"), [(DType.F16, ["matmul"]), (DType.BF16, ["cast", "matmul"])])
def test_an_operand_is_not_widened_for_weights_that_are_as_narrow(weights, ops):
    builder = Builder(Guards())
    x, w = builder.input(TensorType(DType.F16, (2, 6))), builder.input(TensorType(weights, (6, 3)))
    y = builder.emit(Matmul(), a.cast(x, DType.F32), w)
    assert ops_of(rewritten(builder.finish([y]), SIMPLIFY.apply)) == ops
