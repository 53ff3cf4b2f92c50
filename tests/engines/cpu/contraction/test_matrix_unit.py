"""Products on the matrix unit are exact in integers, and as accurate as multiply-adds in floats."""

import numpy as np
import pytest
from onnx import helper

import recurro
from recurro.compiler.pipeline import Request, run_passes
from recurro.engines.cpu import CpuEngine
from recurro.engines.cpu.contraction.rewrite import split_k
from recurro.engines.cpu.machine.target import TARGETS
from recurro.frontends.onnx import import_model
from recurro.ir.dtype import DType
from recurro.ir.signature import Port
from support.compare import assert_outputs_match, kernel_kinds
from support.graphs import parse_model
from support.layers import Layer
from support.quantized import LAYERS, extreme_bytes, integer_convolution, integer_products, model_of

SPLIT, HALVES = "on the matrix unit, float32 in parts", "on the matrix unit, bfloat16"
IN_PARTS = "fp32-split"
PRODUCT = "g (float[M, K] x) => (float[M, N] y) { y = MatMul(x, w) }"
FED_PRODUCT = "g (float[{0}, {1}] x, float[{2}, {1}] w) => (float[M, N] y) {{ y = Gemm <transB = 1> (x, w) }}"
either_precision = pytest.mark.parametrize(("precision", "note"), [(IN_PARTS, SPLIT), ("bf16", HALVES)])


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def whole(seed, *shape):
    """Numbers that bfloat16 holds, whose sums of products are exact."""
    return np.rint(4 * normal(seed, *shape))


def product_of(w, *, rows=None, precision=IN_PARTS):
    """A function that multiplies by `w`. Given the `rows`, it feeds the weights, which are split in use."""
    source = parse_model(FED_PRODUCT.format(rows, *w.shape)) if rows else parse_model(PRODUCT, {"w": w})
    model = recurro.compile(source, precision=precision)

    def multiply(x):
        y = model.run({"x": x, **({"w": w.T.copy()} if rows else {})})["y"]
        assert (SPLIT in str(model.explain())) == (precision == IN_PARTS)
        return y

    return multiply


@either_precision
@pytest.mark.parametrize(("depth", "units", "threads"), [(64, 48, 1), (75, 37, 2), (33, 9, 1)])
def test_a_product_is_right_for_any_number_of_rows(
    matrix_unit, depth, units, threads, precision, note, set_costs
):
    set_costs(cycles_per_thread=100)
    w, b = whole(0, depth, units), whole(1, units)
    text = "g (float[M, K] x) => (float[M, N] y) { p = Gemm(x, w, b) y = Relu(p) }"
    model = recurro.compile(parse_model(text, {"w": w, "b": b}), threads=threads, precision=precision)
    for rows in (70, 48, 1, 3, 7, 16, 17, 300):
        x = whole(rows, rows, depth)
        x[0, -2] = np.inf  # A last step that moves back meets it again.
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(model.run({"x": x})["y"], np.maximum(x @ w + b, 0))
        assert note in str(model.explain())


@either_precision
def test_a_convolution_is_padded_with_zeros(matrix_unit, precision, note):
    x, w = whole(0, 2, 9, 7, 6), whole(1, 20, 9, 3, 3)
    text = "g (float[2, 9, 7, 6] x) => (float[N, O, P, Q] y) { y = Conv <pads = [1, 1, 1, 1]> (x, w) }"
    model = recurro.compile(parse_model(text, {"w": w}), precision=precision)
    np.testing.assert_array_equal(model.run({"x": x})["y"], integer_convolution(x, w, 1, 1, 1))
    assert note in str(model.explain())


@either_precision
def test_a_transposed_operand_is_right_for_any_depth(matrix_unit, precision, note):
    text = "g (float[K, 37] a, float[K, 50] b) => (float[37, 50] y) { y = Gemm <transA = 1> (a, b) }"
    model = recurro.compile(parse_model(text), precision=precision)
    for depth in (1101, 1, 35, 1025):
        a, b = whole(0, depth + 1, 37), whole(1, depth + 1, 50)
        model.run({"a": a * np.nan, "b": b * np.nan})  # Whatever it leaves behind must not count.
        np.testing.assert_array_equal(model.run({"a": a[1:], "b": b[1:]})["y"], a[1:].T @ b[1:])
    assert note in str(model.explain()) and "split_k" in kernel_kinds(model)


def test_the_gradient_of_a_convolution_s_weights_transposes_its_windows(matrix_unit, monkeypatch):
    pytest.importorskip("torch")
    from problems.conv_cells import ConvProblem

    rewrites, rewrite = [], split_k._on_matrix_unit
    monkeypatch.setattr(split_k, "_on_matrix_unit", lambda *x: rewrites.append(rewrite(*x)) or rewrites[-1])
    problem = ConvProblem("lstm", True, "autocast", 1, 32, 8, (5, 7), steps=2, device="cpu")
    got, want = problem.own()(), problem.peer("float64")()
    assert all((got[name] - x).norm() < 1e-2 * x.norm() for name, x in want.items())
    assert rewrites and all(rewrites)


def test_fed_weights_are_packed_a_panel_at_a_time(matrix_unit, small_l2):
    x, w = whole(0, 20, 100), whole(1, 100, 150)
    model = recurro.compile(parse_model(FED_PRODUCT.format(20, 100, 150)), precision=IN_PARTS)
    x[3, 5] = 2.0**110
    np.testing.assert_array_equal(
        model.run({"x": x, "w": w.T.copy()})["y"], (x.astype(np.float64) @ w).astype("f")
    )
    assert f"{SPLIT}, weights packed a panel at a time" in str(model.explain())


def test_integer_products_are_exact(matrix_unit):
    source, feeds, want = integer_products()
    model = recurro.compile(source)
    assert_outputs_match(model.run(feeds), want)
    assert any("matrix unit, int8" in x["note"] for x in model.explain().to_dict()["kernels"])


@pytest.mark.parametrize(("dtype", "depth"), [("uint8", 131), ("int8", 64)])
def test_bytes_are_exact_for_any_number_of_rows(matrix_unit, dtype, depth):
    rng, node = np.random.default_rng(0), helper.make_node("MatMulInteger", ["x", "w"], ["y"])
    w, *feeds = (extreme_bytes(rng, (n, depth), dtype if n != 41 else "int8") for n in (41, 1, 5, 6, 70))
    source = model_of([node], {"x": feeds[0]}, {"y": "int32"}, {"w": w.T}, free=True)
    model = recurro.compile(source, shapes={"x": ("M", depth)})
    for x in feeds:
        np.testing.assert_array_equal(model.run({"x": x})["y"], x.astype(np.int32) @ w.T)
    assert "on the matrix unit, int8" in str(model.explain())


@pytest.mark.parametrize("batch", [5, 19])
def test_a_quantized_layer_rounds_as_it_says(matrix_unit, batch):
    layer = LAYERS["gru"]
    model, feeds = recurro.compile(layer.model()), layer.feeds(4, batch)
    y = model.run(feeds)["Y"]
    np.testing.assert_allclose(y, layer.expected(feeds, y), atol=1e-5)
    assert "on the matrix unit, int8" in str(model.explain())


@pytest.mark.parametrize(("optional", "fed"), [((), ("W", "R")), (("sequence_lens",), ())])
def test_a_layer_in_float32_is_right_for_any_batch(matrix_unit, optional, fed):
    layer = Layer("LSTM", 21, 35, {"direction": "bidirectional"}, ("B", "initial_h", *optional), fed=fed)
    model = recurro.compile(layer.model(), threads=2, precision=IN_PARTS)
    for steps, batch in [(3, 40), (4, 1), (2, 13), (5, 7)]:
        feeds = layer.feeds(steps, batch)
        assert_outputs_match(model.run(feeds), layer.expected(feeds))
        assert SPLIT in str(model.explain())


@pytest.mark.parametrize("batch", [5, 40])
def test_a_layer_in_bf16_rounds_both_factors(matrix_unit, batch, every_model_is_large):
    layer = Layer("GRU", 33, 150, {"linear_before_reset": 1})
    feeds = layer.feeds(3, batch)
    want = layer.expected_in_bf16(feeds)
    model = recurro.compile(layer.model(), precision="bf16")
    errors = np.abs(model.run(feeds)["Y"] - want["Y"])
    assert np.median(errors) < 1e-6 and errors.max() < 2e-3  # A state at a tie may round the other way.
    assert HALVES in str(model.explain())


def test_a_long_input_is_rounded_in_the_steps_that_multiply_it(matrix_unit, small_l2):
    layer = Layer("RNN", 70, 40, {"direction": "reverse"})
    feeds = layer.feeds(5, 18)
    want = layer.expected_in_bf16(feeds)
    model = recurro.compile(layer.model(), precision="bf16", threads=1, shapes={"X": feeds["X"].shape})
    errors = np.abs(model.run(feeds)["Y"] - want["Y"])
    assert np.median(errors) < 1e-6 and errors.max() < 5e-3
    assert kernel_kinds(model) == ["recurrence"]


def decades(seed, low, high, *shape):
    return (10 ** np.random.default_rng(seed).uniform(low, high, shape)).astype(np.float32)


@pytest.mark.parametrize(("depth", "fed"), [(96, False), (96, True), (2048, False)])
def test_the_error_of_a_split_product_is_at_most_twice_that_of_multiply_adds(matrix_unit, depth, fed):
    x, w, along = normal(0, 32, depth), normal(1, depth, 96), decades(2, -15, 15, depth)
    # Every kind of operand meets every kind of weights.
    w[:, 16:32], w[:, 32:48], w[:, 48:64] = (
        abs(w[:, 16:32]),
        w[:, 32:48] * 1e-33,
        w[:, 48:64] / along[:, None],
    )
    w[:, 64:80] *= decades(3, -8, 8, depth, 16)
    w[:, 80:] *= np.eye(depth, 16)
    split, plain = (product_of(w, rows=fed and 32, precision=precision) for precision in (IN_PARTS, None))
    kinds = [x, abs(x), x * along, x * decades(4, -8, 8, *x.shape), x * 1e-33, x * 1e22]
    for operand in kinds[: 6 if depth < 100 else 2]:
        want, scale = operand.astype(np.float64) @ w, abs(operand).astype(np.float64) @ abs(w)
        errors = [(abs(f(operand) - want) / scale).reshape(32, 6, 16) for f in (split, plain)]
        ours, theirs = (np.sqrt((e**2).mean((0, 2))) for e in errors)
        assert (ours <= 2 * theirs).all()


@pytest.mark.parametrize("fed", [False, True])
def test_a_split_product_treats_extreme_values_as_multiply_adds_do(matrix_unit, fed):
    info = np.finfo(np.float32)
    values = np.float32(
        [0, 1, -3, np.inf, -np.inf, np.nan, info.max, 2.0**104, 1.2345678 * info.tiny, 1e-30, 2**-20]
    )
    x, w = np.zeros((2 * len(values), 40), np.float32), np.zeros((40, 2 * len(values)), np.float32)
    x[::2, 7], x[1::2, 39], w[7, ::2], w[39, 1::2] = (values,) * 4
    for columns in (np.isfinite(w).all(0) & (abs(w).max(0) < 2), slice(None)):
        some = np.tile(w[:, columns], 2)
        got, want = (product_of(some, rows=fed and len(x), precision=p)(x) for p in (IN_PARTS, None))
        np.testing.assert_allclose(got, want, rtol=info.eps)


def test_a_row_that_is_not_finite_changes_no_bit_of_the_others(matrix_unit):
    multiply, x = product_of(normal(0, 70, 40)), normal(1, 40, 70)
    clean = multiply(x)
    x[9, 3] = np.nan
    spoiled = multiply(x)
    assert np.isnan(spoiled[9]).all()
    np.testing.assert_array_equal(np.delete(spoiled, 9, 0), np.delete(clean, 9, 0))


def test_weights_in_float16_are_split_exactly(matrix_unit):
    x, w = normal(0, 20, 50), (normal(1, 50, 20) * decades(2, -7, 3, 20)).astype(np.float16)
    text = (
        "g (float[20, 50] x, float16[50, 20] w) => (float[M, N] y) { v = Cast <to = 1> (w) y = MatMul(x, v) }"
    )
    model = recurro.compile(parse_model(text), precision=IN_PARTS)
    errors = abs(model.run({"x": x, "w": w})["y"] - x.astype(np.float64) @ w) / (abs(x) @ abs(w))
    assert errors.max() < 1e-7 and SPLIT in str(model.explain())


def test_the_level_with_amx_has_its_instructions_for_what_gains_by_them():
    def text_for(rows, precision):
        source = import_model(parse_model(PRODUCT, {"w": normal(0, 128, 128)}))
        compiler = CpuEngine(1, TARGETS["amx"], precision=precision)
        request = Request(source, [Port("x", DType.F32, (rows, 128))], {})
        unit = run_passes(request, precision=precision, engine=lambda: compiler, emits=False)
        (*_, report), image = compiler.cross_compile(unit.program, unit.signature)
        return report.note, b"".join(image.program.objects)

    tile_release = bytes.fromhex("c4e27849c0")
    for rows, precision, gains in [
        (64, IN_PARTS, True),
        (4, IN_PARTS, False),
        (64, None, False),
        (8, "bf16", True),
    ]:
        note, code = text_for(rows, precision)
        assert ("matrix unit" in note) == (tile_release in code) == gains, (rows, precision, note)
