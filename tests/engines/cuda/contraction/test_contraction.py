"""Each of the three ways of doing a contraction gives NumPy's result."""

import numpy as np
import pytest

from recurro.engines.cuda import CudaEngine
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.ops.array import cast, split, transpose
from recurro.ops.builder import pointwise
from recurro.runtime.cuda.commands import Multiply, all_commands
from support.random_graphs import Draft


def notes(compiled):
    return " ".join(kernel.note for kernel in compiled.kernels if kernel.kind == "contraction")


@pytest.mark.parametrize(
    ("rows", "depth", "units", "way"),
    [(2, 300, 18, "threads for each element"), (1001, 21, 38, "tiles"), (515, 131, 262, "cuBLASLt")],
)
def test_gates_of_two_products_are_right(rows, depth, units, way, gpu):
    draft = Draft()
    x, h = draft.input(rows, depth), draft.input(rows, 9)
    a, b = split(
        x @ draft.weights(depth, units, scale=0.1) + h @ draft.input(9, units) + draft.weights(units), 2
    )
    assert way in notes(draft.check([pointwise("tanh", a) * b], CudaEngine()))


def test_a_batch_of_products_with_free_sizes_goes_straight_to_its_output(gpu):
    n = Symbol("n")
    draft = Draft(sizes={n: 37})
    y = draft.input(3, n.dim, 400) @ transpose(draft.input(3, 260, 400), (0, 2, 1))
    assert notes(draft.check([y], CudaEngine())) == "cuBLASLt"


def halves(draft, *shape):
    return draft.input(*shape, values=draft.rng.integers(-2, 3, shape).astype(np.float16))


@pytest.mark.parametrize("flipped", ["operand", "weights", "result", "operand weights result"])
def test_transposed_matrices_are_multiplied_where_they_lie(flipped, gpu):
    draft = Draft()
    x, w = (
        transpose(halves(draft, *shape[::-1]), (1, 0)) if name in flipped else halves(draft, *shape)
        for name, shape in (("operand", (136, 200)), ("weights", (200, 96)))
    )
    compiled = draft.check([transpose(x @ w, (1, 0)) if "result" in flipped else x @ w], CudaEngine())
    assert notes(compiled) == "cuBLASLt"
    assert not compiled.code


def test_the_sum_of_two_large_products_may_be_stored_transposed(gpu):
    draft = Draft()
    first, second = (halves(draft, 2, 203, depth) @ halves(draft, 2, depth, 152) for depth in (264, 40))
    y = transpose(first + second + draft.weights(152), (0, 2, 1))
    assert "cuBLASLt" in notes(draft.check([y], CudaEngine()))


@pytest.mark.parametrize(("rows", "units"), [(100, 104), (104, 50), (99, 51)])
def test_a_deep_product_of_odd_sizes_is_right(rows, units, gpu):
    draft = Draft()
    y = transpose(halves(draft, 3401, rows), (1, 0)) @ halves(draft, 3401, units)
    assert "cuBLASLt" in notes(draft.check([y], CudaEngine()))


def multiplies(compiled):
    return [x for x in all_commands(compiled.executable._launches.commands) if isinstance(x, Multiply)]


@pytest.mark.parametrize(
    ("depth", "is_transposed"), [(4096, True), (4160, True), (4500, True), (4500, False)]
)
def test_a_deep_product_of_few_results_is_split_and_keeps_its_rest(depth, is_transposed, gpu):
    n = Symbol("n", likely=4096)
    draft = Draft(sizes={n: depth})
    x = transpose(draft.input(2, n.dim, 40), (0, 2, 1)) if is_transposed else draft.input(2, 40, n.dim)
    compiled = draft.check(
        [x @ (draft.input(2, n.dim, 24, values=draft.rng.random((2, depth, 24), "f") / 64))], CudaEngine()
    )
    assert 32 in [x.batch for x in multiplies(compiled)]


def test_a_deep_product_of_any_number_of_rows_is_not_split(gpu):
    n = Symbol("n")
    draft = Draft(sizes={n: 3})
    x, w = (
        draft.input(*s, values=np.ones((k, s[1]), "f")) for s, k in (((n.dim, 5000), 3), ((5000, 64), 5000))
    )
    assert [call.batch for call in multiplies(draft.check([x @ w], CudaEngine()))] == [1]


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_large_product_of_odd_sizes_reaches_tensor_cores_in_aligned_rows(is_transposed, gpu):
    draft = Draft()
    x, w = (
        draft.input(*shape, values=draft.rng.integers(-2, 3, shape).astype(np.float32))
        for shape in ((521, 130) if is_transposed else (130, 521), (521, 259))
    )
    y = transpose(transpose(x, (1, 0)) @ w, (1, 0)) if is_transposed else x @ w
    (call,) = multiplies(draft.check([y], CudaEngine(precision="tf32")))
    runs = [call.rows if is_transposed else call.depth, call.columns]
    assert all(size % 4 == 0 for size in [*runs, call.operand.pitch, call.weights.pitch, call.result.pitch])


def test_the_gates_of_fed_weights_are_multiplied_where_they_lie(gpu):
    draft = Draft()
    a, b, c = split(draft.input(128, 256) * 0.1 @ transpose(draft.input(768, 256), (1, 0)), 3)
    compiled = draft.check([pointwise("tanh", c) * a + b], CudaEngine())
    (call,) = multiplies(compiled)
    assert compiled.executable._launches.homes[call.weights.place] == 1


@pytest.mark.parametrize("dtype", [DType.I32, DType.I64, DType.F64], ids=str)
def test_tiles_multiply_other_types(dtype, gpu):
    draft = Draft()
    x, w = (cast(draft.input(*shape) * 20, dtype) for shape in ((700, 19), (19, 33)))
    assert "tiles" in notes(draft.check([x @ w], CudaEngine()))
