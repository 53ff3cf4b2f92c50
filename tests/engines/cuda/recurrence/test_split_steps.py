"""A persistent kernel keeps float32's accuracy on tensor cores, whatever its data is like."""

import numpy as np
import pytest

import recurro
from support.compare import assert_outputs_match
from support.graphs import parse_model
from support.layers import Layer
from support.scan_layers import ScanLayer
from support.schedules import force

ROWS = 7
on_gpu = pytest.mark.gpu


def three_gates(hidden, **options):
    """A function that gives `h @ w` as three gates of the first step, and the state after some more."""
    state, gates = f"float[{ROWS}, {hidden}]", f"float[T, {ROWS}, {hidden}]"
    graph = f"""g ({state} first, {gates} xs, float[{hidden}, {3 * hidden}] w)
            => ({state} last, {gates} all_a, {gates} all_b, {gates} all_c) {{
        last, all_a, all_b, all_c = Scan<num_scan_inputs = 1, body = step ({state} h, {state} x)
                => ({state} next, {state} a, {state} b, {state} c) {{
            product = MatMul(h, w)
            a, b, c = Split<axis = 1>(product)
            ab = Add(a, b)
            abc = Add(ab, c)
            next = Add(abc, x)
        }}>(first, xs)
    }}"""
    model = recurro.compile(parse_model(graph), device="cuda", fallback=False, **options)

    def multiply(h, w, steps=2):
        got = model.run({"first": h, "w": w, "xs": np.zeros((steps, ROWS, hidden), np.float32)})
        assert ("in parts on tensor cores" in str(model.explain())) == (not options)
        return np.concatenate([got[f"all_{gate}"][0] for gate in "abc"], 1), got["last"]

    return multiply


def multiply_adds(h, w):
    """In float32, as four lanes that take turns along the depth and then add up their sums."""
    sums = np.zeros((4, len(h), w.shape[1]), np.float32)
    with np.errstate(all="ignore"):
        for k, (a, b) in enumerate(zip(h.T.astype(np.float64), w.astype(np.float64), strict=True)):
            sums[k % 4] = sums[k % 4] + np.outer(a, b)
        return (sums[0] + sums[1]) + (sums[2] + sums[3])


def hard_factors(hidden):
    rng = np.random.default_rng(0)
    h, w = rng.standard_normal((ROWS, hidden)), rng.standard_normal((hidden, 3 * hidden))

    def decades(most, *shape):
        return 10.0 ** rng.uniform(-most, most, shape)

    depth, first_half = decades(15, hidden), np.arange(hidden) < hidden // 2
    cases = {
        "normal": (h, w),
        "positive": (abs(h), abs(w)),
        "rows and columns": (h * decades(17, ROWS, 1), w * decades(17, 3 * hidden)),
        "elements of the state": (h * decades(15, *h.shape), w),
        "elements of both": (h * decades(8, *h.shape), w * decades(8, *w.shape)),
        "against each other": (h * depth, w / depth[:, None]),
        "a little against each other": (h * depth**0.3, w / depth[:, None] ** 0.3),
        "huge states that nothing reads": (h * np.where(first_half, 1e25, 1), w * ~first_half[:, None]),
        "huge weights that meet zeros": (h * ~first_half, w * np.where(first_half, 1e25, 1)[:, None]),
        "cancellation": (1000 + h, w - w.mean(0)),
        "sparse": (np.maximum(h, 0), w * (rng.random(w.shape) < 0.2)),
        "tiny state": (h * 1e-30, w),
        "denormal state": (h * 1e-41, w * 1e30),
        "denormal weights": (h * 1e30, w * 1e-41),
        "denormal sums": (h * 1e-30, w * 1e-11),
        "huge state": (h * 5e37, w * 1e-30),
        "huge sums": (h * 1e18, w * 1e18),
    }
    return {name: (np.float32(a), np.float32(b)) for name, (a, b) in cases.items()}


def error(got, h, w):
    """The root mean square of each sum's error, as a share of its terms, so that large sums hide nothing."""
    h, w = h.astype(np.float64), w.astype(np.float64)
    return np.sqrt(np.mean((got - h @ w) ** 2 / (h**2 @ w**2 + 1e-300)))


@pytest.mark.parametrize(
    ("hidden", "wanted"),
    [
        (50, {"exchange": "grid", "rows": 8, "parts": 1}),
        pytest.param(64, {"exchange": "block", "rows": 4}, marks=on_gpu),
        pytest.param(333, {"exchange": "cluster", "rows": 4, "parts": 2, "gathers": True}, marks=on_gpu),
        pytest.param(512, {"exchange": "cluster", "rows": 4, "tiles": 2}, marks=on_gpu),
        pytest.param(1024, {"exchange": "grid", "rows": 8}, marks=on_gpu),
        pytest.param(700, {"has_couriers": True}, marks=on_gpu),
    ],
    ids=str,
)
def test_the_error_is_at_most_twice_that_of_multiply_adds_and_infinities_are_theirs(
    hidden, wanted, gpu, monkeypatch
):
    if gpu == "emulated" and hidden > 64:
        pytest.skip("too large for the emulator")
    force(monkeypatch, is_split=True, **wanted)
    multiply, cases = three_gates(hidden), hard_factors(hidden)
    for name, (h, w) in cases.items():
        assert error(multiply(h, w)[0], h, w) <= 2 * error(multiply_adds(h, w), h, w), name

    h, w = cases["normal"]
    before = multiply(h, w)[0]
    h[0, 0], h[1, 1], h[2, -1], h[3], h[4] = np.inf, np.nan, -np.inf, 0, 3e38
    np.testing.assert_array_equal(multiply(h, w)[0][5:], before[5:])
    h[4], w[:, 9] = 1e30, 1e30
    w[0, 1], w[0, 2], w[3, 3], w[4, 4], w[:, 5], w[1:, 6] = 0, -1e-44, np.inf, np.nan, 0, 0
    np.testing.assert_allclose(multiply(h, w)[0], multiply_adds(h, w), rtol=1e-4, atol=1e26)

    h, w = (np.rint(8 * x) for x in hard_factors(hidden)["normal"])
    np.testing.assert_array_equal(multiply(h, w)[0], h @ w)


@on_gpu
@pytest.mark.parametrize(("hidden", "rows"), [(96, 4), (256, 8)])
def test_a_state_that_lasts_does_not_shrink(hidden, rows, monkeypatch):
    rng, steps = np.random.default_rng(0), 400
    w = np.zeros((hidden, 3 * hidden), np.float32)
    w[:, :hidden] = np.linalg.qr(rng.standard_normal((hidden, hidden)))[0]
    h = rng.standard_normal((ROWS, hidden), np.float32)
    want = h @ np.linalg.matrix_power(w[:, :hidden].astype(np.float64), steps)
    plain = three_gates(hidden, precision="fp32")(h, w, steps)[1]
    force(monkeypatch, is_split=True, rows=rows)
    assert np.linalg.norm(three_gates(hidden)(h, w, steps)[1] - want) <= 2 * np.linalg.norm(plain - want)


@on_gpu
@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
@pytest.mark.parametrize("wanted", [{"sections": 8, "exchange": "cluster"}, {"sections": 1}], ids=str)
def test_gradients_of_any_size_are_as_exact_as_with_multiply_adds(scale, wanted, monkeypatch):
    layer = ScanLayer("lstm_backward", 6, 128)
    feeds = layer.feeds(20, 16)
    feeds |= {name: x * np.float32(scale) for name, x in feeds.items() if name.startswith("d")}
    want = layer.expected(feeds)["y_all"].astype(np.float64)

    def distance(**options):
        got = recurro.compile(layer.model(), device="cuda", fallback=False, **options).run(feeds)
        return np.linalg.norm(got["y_all"] - want)

    plain = distance(precision="fp32")
    force(monkeypatch, is_split=True, **wanted)
    assert distance() <= 2 * plain


@on_gpu
@pytest.mark.parametrize(
    "layer",
    [Layer("GRU", 8, 202, fed=("W", "R")), ScanLayer("layer_norm_lstm", 6, 130)],
    ids=["classic_gru", "layer_norm_lstm"],
)
@pytest.mark.parametrize("tiles", [1, 2, 3])
@pytest.mark.parametrize("exchange", ["cluster", "grid"])
def test_steps_of_several_stages_are_split_in_any_number_of_tiles(layer, tiles, exchange, monkeypatch):
    force(monkeypatch, is_split=True, exchange=exchange, tiles=tiles, parts=2)
    feeds = layer.feeds(21, 43)
    shapes = {name: x.shape for name, x in feeds.items()}
    model = recurro.compile(layer.model(), device="cuda", fallback=False, shapes=shapes)
    assert_outputs_match(model.run(feeds), layer.expected(feeds))
