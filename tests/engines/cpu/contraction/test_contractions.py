"""Products and convolutions on the CPU agree with NumPy in float64, whatever tiles they are cut into."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import recurro
from recurro.engines.cpu.contraction.rewrite.split_k import PartialProduct
from recurro.engines.cpu.contraction.weights import panels
from recurro.engines.cpu.machine.target import TARGETS, host_target
from support.compare import kernel_kinds
from support.graphs import parse_model


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def relative_error(got, want):
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def convolved(x, w, pad, dilation):
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    height, width = (x.shape[2 + n] - dilation * (w.shape[2 + n] - 1) for n in (0, 1))
    return sum(
        np.einsum("nchw,oc->nohw", x[..., i * dilation :, j * dilation :][..., :height, :width], w[..., i, j])
        for i, j in itertools.product(*map(range, w.shape[2:]))
    )


def convolution(w, pad, dilation=1):
    attributes = f"pads = [{pad}, {pad}, {pad}, {pad}], dilations = [{dilation}, {dilation}]"
    text = f"g (float[N, C, H, W] x) => (float[N, O, P, Q] y) {{ y = Conv <{attributes}> (x, w) }}"
    return recurro.compile(parse_model(text, {"w": w}), fallback=False)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("depth", "units"), [(2, 17), (3, 5), (37, 41), (130, 8), (700, 333)])
def test_a_product_is_right_for_any_number_of_rows(depth, units, threads):
    w = normal(0, depth, units)
    text = "g (float[M, K] x) => (float[M, N] y) { p = MatMul(x, w) y = Tanh(p) }"
    model = recurro.compile(parse_model(text, {"w": w / depth}), threads=threads, fallback=False)
    for rows in (61, 1, 2, 7, 13, 200):
        x = normal(rows, rows, depth)
        assert relative_error(model.run({"x": x})["y"], np.tanh(x.astype(np.float64) @ w / depth)) < 1e-6
    assert kernel_kinds(model) == ["contraction"]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("depth", "units", "precision"), [(512, 150, None), (777, 45, None), (600, 70, "fp16")]
)
def test_a_deep_panel_is_taken_in_pieces(depth, units, precision, threads, small_l2):
    w, b = (normal(0, depth, 2 * units) / 32).astype(np.float16).astype(np.float32), normal(1, 2 * units)
    text = """g (float[M, K] x) => (float[M, N] y) {
        p = Gemm(x, w, b) u, v = Split <axis = 1> (p) t = Tanh(v) y = Mul(u, t)
    }"""
    model = recurro.compile(
        parse_model(text, {"w": w, "b": b}, opset=17), threads=threads, precision=precision
    )
    for rows in (61, 2, 13, 200):
        x = normal(rows, rows, depth)
        u, v = np.split(x.astype(np.float64) @ w + b, 2, 1)
        assert relative_error(model.run({"x": x})["y"], u * np.tanh(v)) < 1e-6
        assert "a piece of the depth at a time" in str(model.explain())


def check_exact_product(dtype, depth, units, *, fed=False, rows=13):
    """Small integers have exact products and sums. Row 0 has an infinity that a last step meets again."""
    x, w = np.sign(normal(0, rows, depth)), np.sign(normal(1, depth, units))
    x[0, -2] = np.inf
    g = recurro.Graph(io_dtype=dtype, compute_dtype=dtype)
    feeds = {"x": x.astype(dtype), **({"w": w.T.astype(dtype)} if fed else {})}
    weights = g.transpose(g.tensor(2, w.T.shape, name="w")) if fed else g.constant(w.astype(dtype))
    g.output(g.matmul(g.tensor(1, x.shape, name="x"), weights), 3, name="y")
    model = recurro.compile(g)
    np.testing.assert_array_equal(model.run(feeds)["y"].astype(np.float32), x @ w)
    return str(model.explain())


@pytest.mark.parametrize(
    ("dtype", "depth", "units", "fed"),
    [
        ("float32", 1501, 2, False),
        ("float32", 51, 2, True),
        ("float16", 203, 3, True),
        ("float64", 77, 2, False),
    ],
)
def test_a_narrow_product_fills_its_vectors_along_the_depth(dtype, depth, units, fed):
    notes = check_exact_product(dtype, depth, units, fed=fed)
    assert ("along the depth" in notes) == (
        host_target().vector_bytes >= 2 * units * max(4, np.dtype(dtype).itemsize)
    )


@pytest.mark.parametrize("is_quick", [False, True])
@pytest.mark.parametrize(("depth", "fed", "rows"), [(37, False, 13), (64, True, 300), (70, True, 3)])
def test_bfloat16_is_multiplied_in_pairs_where_that_is_quick(depth, fed, rows, is_quick, set_costs):
    set_costs(has_quick_bfloat16=is_quick)
    notes = check_exact_product(ml_dtypes.bfloat16, depth, 40, fed=fed, rows=rows)
    assert ("pairs of bfloat16" in notes) == (is_quick and "avx512bf16" in host_target().features)


@pytest.mark.parametrize(("channels", "dilation"), [(9, 1), (3, 2), (1, 2)])
def test_a_convolution_in_bfloat16_takes_its_channels_in_pairs(channels, dilation, set_costs):
    set_costs(has_quick_bfloat16=True)
    x, w = np.sign(normal(0, 2, channels, 7, 6)), np.sign(normal(1, 20, channels, 3, 3))
    x[0, channels // 2 * 2 - 1, 3, 3] = np.inf
    g = recurro.Graph(io_dtype="bfloat16", compute_dtype="bfloat16")
    image, filters = g.tensor(1, x.shape, name="x"), g.constant(w.astype("bfloat16"))
    sides = {"pre_padding": (1, 1), "post_padding": (1, 1), "dilation": (dilation, dilation)}
    g.output(g.conv(image, filters, **sides), 2, name="y")
    model = recurro.compile(g)
    y = model.run({"x": x.astype("bfloat16")})["y"]
    np.testing.assert_array_equal(y.astype(np.float32), convolved(x, w, 1, dilation))
    can_pair = channels > 1 and "avx512bf16" in host_target().features
    assert ("pairs of bfloat16" in str(model.explain())) == can_pair


def test_a_transposed_operand_in_bfloat16_is_right_for_any_depth(set_costs):
    set_costs(has_quick_bfloat16=True)
    g = recurro.Graph(io_dtype="bfloat16", compute_dtype="bfloat16")
    a, b = g.tensor(1, ("K", 131), name="a"), g.tensor(2, ("K", 130), name="b")
    g.output(g.transpose(g.matmul(g.transpose(a), b)), 3, name="y")
    model = recurro.compile(g, shapes={"a": ("K", 131), "b": ("K", 130)})
    for depth in (514, 513, 97, 40):
        a, b = np.sign(normal(0, depth, 131)), np.sign(normal(1, depth, 130))
        model.run({"a": (a * np.nan).astype("bfloat16"), "b": (b * np.nan).astype("bfloat16")})
        y = model.run({"a": a[1:].astype("bfloat16"), "b": b[1:].astype("bfloat16")})["y"]
        np.testing.assert_array_equal(y.astype(np.float32), b[1:].T @ a[1:])
    assert "split_k" in kernel_kinds(model)


def test_pieces_follow_an_operand_whose_stride_is_known_only_at_run_time(small_l2):
    w, text = normal(0, 600, 40), "g (float[K, M] x) => (float[M, N] y) { y = Gemm <transA = 1> (x, w) }"
    model = recurro.compile(parse_model(text, {"w": w}))
    for x in (normal(rows, 600, rows) for rows in (30, 47)):
        assert relative_error(model.run({"x": x})["y"], x.astype(np.float64).T @ w) < 1e-6
        assert "of the depth at a time" in str(model.explain())


def test_a_deep_convolution_is_taken_a_few_taps_at_a_time(small_l2):
    x, w = normal(0, 2, 24, 13, 11), normal(1, 40, 24, 7, 4)
    model = convolution(w, 0)
    assert relative_error(model.run({"x": x})["y"], convolved(x, w, 0, 1)) < 1e-6
    assert "of the depth at a time" in str(model.explain())


def test_the_error_of_a_product_does_not_grow_with_its_depth():
    model = recurro.compile(
        parse_model("g (float[M, K] x, float[K, N] w) => (float[M, N] y) { y = MatMul(x, w) }")
    )
    for depth in (16_387, 256, 3, 5_000):
        x, w = normal(1, 12, depth), normal(2, depth, 32)
        assert relative_error(model.run({"x": x, "w": w})["y"], x.astype(np.float64) @ w) < 4e-7


def test_the_error_of_a_convolution_does_not_grow_with_its_taps():
    x, w = normal(3, 1, 48, 14, 14), normal(4, 16, 48, 11, 11)
    assert relative_error(convolution(w, 1).run({"x": x})["y"], convolved(x, w, 1, 1)) < 5e-7


@pytest.mark.parametrize(("pad", "dilation"), [(1, 1), (0, 1), (2, 2)])
def test_a_large_3x3_convolution_is_right_through_winograd(pad, dilation):
    w = normal(5, 72, 64, 3, 3)
    model = convolution(w, pad, dilation)
    for shape in [(1, 64, 61, 59), (2, 64, 18, 33), (2, 64, 5, 6), (3, 64, 41, 38)]:
        x = normal(6, *shape)
        assert relative_error(model.run({"x": x})["y"], convolved(x, w, pad, dilation)) < 3e-6
        assert kernel_kinds(model).count("map") >= 2, "the two transforms"


@pytest.mark.skipif(not host_target().isa.multiplies_pairs, reason="the CPU does not multiply 16-bit pairs")
@pytest.mark.parametrize(("channels", "height", "zero"), [(114, 20, 255), (115, 20, 0), (64, 2, 7)])
def test_winograd_is_exact_for_the_largest_bytes_whose_sums_fit(channels, height, zero, monkeypatch):
    monkeypatch.setattr("recurro.engines.cpu.engine.host_target", lambda: TARGETS["sse"])
    x = (255 * (normal(0, 1, channels, height, 400 // height) > 0)).astype(np.uint8)
    w = np.where(normal(1, 64, channels, 3, 3) > 0, 127, -128).astype(np.int8)
    x[..., :6], w[0] = 255 - zero, -128
    text = f"""g (uint8{list(x.shape)} x) => (int32[1, 64, H, W] y) {{
        y = ConvInteger <pads = [1, 1, 1, 1]> (x, w, zero) }}"""
    model = recurro.compile(parse_model(text, {"w": w, "zero": np.uint8(zero)}), threads=1)
    np.testing.assert_array_equal(model.run({"x": x})["y"], convolved(x.astype(int) - zero, w, 1, 1))
    assert ("batch=" in str(model.explain())) == (channels != 115), "a product for each of a tile's spots"


@pytest.mark.parametrize(("large", "transformed"), [(1 << 24, [True, True]), (1 << 20, [True, False])])
def test_a_large_model_transforms_only_the_filters_that_it_can_afford(monkeypatch, large, transformed):
    monkeypatch.setattr("recurro.lower.translate.products.winograd.LARGE_WEIGHT_BYTES", large)
    x, small, big = normal(0, 1, 64, 32, 32), normal(1, 64, 64, 3, 3), normal(2, 512, 64, 3, 3)
    g = recurro.Graph()
    image = g.tensor(1, x.shape, name="x")
    for uid, w in enumerate((small, big), 2):
        g.output(g.conv(image, w, pre_padding=(1, 1), post_padding=(1, 1)), uid, name=f"y{uid}")
    model = recurro.compile(g, threads=1)
    for y, w in zip(model.run({"x": x}).values(), (small, big), strict=True):
        assert relative_error(y, convolved(x, w, 1, 1)) < 3e-6
    (variant,) = model.core.runner.engine_segments()[0][0].cache.variants
    held = [array.nbytes for array in variant.compiled.image().program.weights]
    assert [4 * w.nbytes in held for w in (small, big)] == transformed


def test_channels_that_an_output_ignores_hide_no_padding_from_it():
    w, x = normal(0, 64, 64, 3, 3), normal(1, 1, 64, 32, 32)
    w[:32, 32:] = 0
    x[:, 32:] *= 1e6
    x[:, :32, :, 14:] = -1e6
    got = convolution(w, 1).run({"x": x})["y"]
    assert relative_error(got[:, :32, :, :13], convolved(x, w, 1, 1)[:, :32, :, :13]) < 3e-6


@pytest.mark.parametrize("transposed", [0, 1])
def test_fed_weights_are_packed_only_for_many_rows(transposed):
    text = (
        f"g (float[M, K] x, float[A, B] w) => (float[M, N] y) {{ y = Gemm <transB = {transposed}> (x, w) }}"
    )
    model, w = recurro.compile(parse_model(text), threads=2), normal(1, 270, 75)
    notes = []
    for rows in (7, 1, 2, 3, 21, 500):
        x = normal(0, rows, 270)
        y = model.run({"x": x, "w": w.T.copy() if transposed else w})["y"]
        assert relative_error(y, x.astype(np.float64) @ w) < 1e-6
        notes += [kernel["note"] for kernel in model.explain().to_dict()["kernels"]]
    assert notes[0].endswith("where they lie") and notes[-1].endswith("where they lie in short calls")


def test_a_shallow_product_is_turned_to_store_whole_vectors():
    text = """g (float[K, 130] a, float[K, 141] b) => (float[141, 130] y) {
        p = Gemm <transA = 1> (a, b) y = Transpose(p)
    }"""
    model, kinds = recurro.compile(parse_model(text)), []
    for depth in (5, 2, 512, 513):
        a, b = np.rint(4 * normal(0, depth, 130)), np.rint(4 * normal(1, depth, 141))
        np.testing.assert_array_equal(model.run({"a": a, "b": b})["y"], b.T @ a)
        kinds.append(kernel_kinds(model))
    assert kinds[0] == ["contraction"] and kinds[-1].count("by_depth") == 2


@pytest.mark.parametrize("threads", [1, 2])
def test_a_deep_product_with_a_transposed_operand_is_right_for_any_depth(threads):
    text = """g (float[2, K, 37] a, float[2, K, 50] b, float[50] c) => (float[2, 50, 37] y) {
        t = Transpose <perm = [0, 2, 1]> (a) p = MatMul(t, b) s = Add(p, c)
        y = Transpose <perm = [0, 2, 1]> (s)
    }"""
    model = recurro.compile(parse_model(text), threads=threads, fallback=False)
    for depth in (1100, 3, 256, 257, 512, 3073):
        a, b, c = normal(0, 2, depth, 37), normal(1, 2, depth, 50), normal(2, 50)
        want = b.astype(np.float64).swapaxes(1, 2) @ a + c[:, None]
        assert relative_error(model.run({"a": a, "b": b, "c": c})["y"], want) < 1e-6
    assert "split_k" in kernel_kinds(model)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("rows", "units"), [(32, 32), (33, 47), (101, 129), (48, 200), (259, 7)])
def test_split_k_adds_each_term_once_and_keeps_nothing_from_the_call_before(rows, units, threads, small_l2):
    text = f"""g (float[K, {rows}] a, float[K, {units}] b) => (float[{rows}, {units}] y) {{
        y = Gemm <transA = 1> (a, b)
    }}"""
    model = recurro.compile(parse_model(text), threads=threads, fallback=False)
    for depth in (700, 513, 1024):
        a, b = np.rint(4 * normal(0, depth, rows)), np.rint(4 * normal(1, depth, units))
        assert np.isnan(model.run({"a": a * np.nan, "b": b})["y"]).all()
        np.testing.assert_array_equal(model.run({"a": a, "b": b})["y"], a.T @ b)
    assert "split_k" in kernel_kinds(model)


@pytest.mark.parametrize(("user", "is_packed"), [("MatMul(g, w)", False), ("Slice(g, five, end, one)", True)])
def test_a_matrix_is_made_in_the_order_of_its_panels_if_its_other_users_can_follow(
    user, is_packed, monkeypatch
):
    text = f"""g (float[K, 40] a, float[K, 384] b) => (float[40, 384] y, float[K, N] z) {{
        g = Softmax(b) y = Gemm <transA = 1> (a, g) z = {user}
    }}"""
    w, packed = normal(0, 384, 70), panels.packed_panels
    packings = []
    monkeypatch.setattr(
        panels, "packed_panels", lambda kernel, *rest: packings.append(kernel) or packed(kernel, *rest)
    )
    model = recurro.compile(parse_model(text, {"w": w, "five": [5], "end": [384], "one": [1]}))
    for depth in (600, 1031):
        a, b = normal(1, depth, 40), normal(2, depth, 384)
        g = np.exp(b, dtype=np.float64) / np.exp(b, dtype=np.float64).sum(1, keepdims=True)
        got = model.run({"a": a, "b": b})
        assert relative_error(got["y"], a.T @ g) < 1e-6
        assert relative_error(got["z"], g[:, 5:] if is_packed else g @ w) < 1e-6
    assert any(isinstance(kernel, PartialProduct) for kernel in packings) == is_packed


@pytest.mark.parametrize(("rows", "depth", "units"), [(256, 5, 24), (512, 40, 13)])
def test_a_result_whose_units_would_share_cache_sets_is_transposed_by_a_map(rows, depth, units):
    text = (
        f"g (float[{rows}, {depth}] x) => (float[{units}, {rows}] y) {{ p = MatMul(x, w) y = Transpose(p) }}"
    )
    x, w = np.rint(4 * normal(0, rows, depth)), np.rint(4 * normal(1, depth, units))
    model = recurro.compile(parse_model(text, {"w": w}))
    np.testing.assert_array_equal(model.run({"x": x})["y"], (x @ w).T)
    assert kernel_kinds(model) == ["contraction", "map"]
