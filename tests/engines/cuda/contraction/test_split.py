"""Large float32 products keep float32's accuracy on tensor cores, whatever their data is like."""

import math
from dataclasses import replace

import numpy as np
import pytest

import recurro
from recurro.engines.cuda import gpus
from recurro.engines.cuda.implicit.schedule import candidates
from support.graphs import parse_model
from support.schedules import force, force_bulk

ROWS, COLUMNS = 70, 40
on_gpu = pytest.mark.gpu


@pytest.fixture
def way(request, monkeypatch):
    """Splits small products too: as tf32 in the smallest tiles of that many warps, or in such bulk tiles."""

    def choose(product, target, may_cut):
        offered = (x for x in candidates(product, target) if x.down == request.param and x.parts == 1)
        return min(offered, key=lambda x: x.tile_units)

    thresholds = ["large_product", "split_product", "split_weights", "split_rows", "packed_split_rows"]
    if isinstance(request.param, dict):
        thresholds.append("bulk_product")
        monkeypatch.setattr("recurro.engines.cuda.contraction.large.least_cycles", lambda *_: -math.inf)
        force_bulk(monkeypatch, **request.param)
    monkeypatch.setitem(gpus._FITTED, 90, replace(gpus.GpuCosts(), **dict.fromkeys(thresholds, 1)))
    monkeypatch.setattr("recurro.engines.cuda.implicit.jobs.choose_blocking", choose)
    return request.param


def product(depth):
    graph = f"""g (float[{ROWS}, {depth}] x, float[{depth}, {COLUMNS}] w) => (float[{ROWS}, {COLUMNS}] y) {{
        y = MatMul(x, w)
    }}"""
    model = recurro.compile(parse_model(graph), device="cuda")

    def multiply(x, w):
        y = model.run({"x": x, "w": w})["y"]
        assert "float32 in parts" in model.explain().text(full=True)
        return y

    return multiply


def in_order(x, w):
    """Multiply-adds in float32."""
    total = np.zeros((ROWS, COLUMNS), np.float32)
    with np.errstate(all="ignore"):
        for a, b in zip(x.T.astype(np.float64), w.astype(np.float64), strict=True):
            total = (total + np.outer(a, b)).astype(np.float32)
    return total


@pytest.mark.parametrize(
    ("way", "depth"),
    [
        (8, 67),
        ({"rows": 128}, 67),
        *(pytest.param(*x, marks=on_gpu) for x in ((4, 64), (4, 67), (8, 2048))),
        *(pytest.param(*x, marks=on_gpu) for x in (({"rows": 64}, 64), ({"parts": 2}, 1000), ({}, 4100))),
    ],
    indirect=["way"],
)
def test_the_error_is_at_most_twice_that_of_multiply_adds_and_infinities_are_theirs(way, depth, gpu):
    rng, multiply = np.random.default_rng(0), product(depth)
    x, w = rng.standard_normal((ROWS, depth), np.float32), rng.standard_normal((depth, COLUMNS), np.float32)
    scales = np.float32(10.0 ** rng.uniform(-15, 15, depth))
    cases = {
        "normal": (x, w),
        "positive": (abs(x), abs(w)),
        "badly scaled": (x * scales, w / scales[:, None]),
        "tiny operand": (x * np.float32(1e-36), w * np.float32(1e30)),
        "tiny weights": (x * np.float32(1e30), w * np.float32(1e-35)),
        "huge": (x * np.float32(1e36), w),
    }
    for name, (a, b) in cases.items():
        want = a.astype(np.float64) @ b
        ours, plain = (np.linalg.norm(y - want) for y in (multiply(a, b), in_order(a, b)))
        assert ours <= 2 * plain, name

    x[0, 0], x[1, 1], x[2, -1], w[0, 1], w[3, 2] = np.inf, np.nan, -np.inf, 0, np.inf
    np.testing.assert_allclose(multiply(x, w), in_order(x, w), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("way", [4, *(pytest.param(x, marks=on_gpu) for x in (8, {}))], indirect=True)
def test_the_projection_and_the_steps_of_a_layer_are_split(way, gpu, monkeypatch):
    rng, choose = np.random.default_rng(0), recurro.engines.cuda.recurrence.jobs.choose_schedule
    monkeypatch.setattr(
        "recurro.engines.cuda.recurrence.jobs.choose_schedule",
        lambda *given: choose(*given[:3], replace(given[3], choices={"exchange": "launch"})),
    )
    weights = {
        name: rng.standard_normal((2, 3 * 65, n), np.float32) / 8 for name, n in (("w", 64), ("r", 65))
    }
    graph = """g (float[2, 9, 64] x) => (float[2, 2, 9, 65] y) {
        y = GRU<hidden_size = 65, direction = "bidirectional", linear_before_reset = 1>(x, w, r)
    }"""
    model, reference = (recurro.compile(parse_model(graph, weights), device=x) for x in ("cuda", "reference"))
    feeds = {"x": rng.standard_normal((2, 9, 64), np.float32)}
    np.testing.assert_allclose(model.run(feeds)["y"], reference.run(feeds)["y"], atol=3e-6)
    assert model.explain().text(full=True).count("in parts") == 2


@pytest.mark.parametrize("way", [{}, pytest.param({"parts": 2}, marks=on_gpu)], indirect=True)
def test_a_step_that_splits_its_state_without_a_scale_takes_states_of_any_size(way, gpu, monkeypatch):
    """Each kind of state has a call of its own, or one would send the others to multiply-adds too."""
    force(monkeypatch, exchange="launch")
    rng, hidden = np.random.default_rng(0), 140 if way else 70
    r = rng.standard_normal((1, hidden, hidden), np.float32) / 64
    graph = f"""g (float[1, 5, 1] x, float[1, 5, {hidden}] h) => (float[1, 1, 5, {hidden}] y) {{
        y = RNN<hidden_size = {hidden}>(x, w, r, "", "", h)
    }}"""
    weights = {"w": np.zeros((1, hidden, 1), np.float32), "r": r}
    model = recurro.compile(parse_model(graph, weights), device="cuda")
    for scale in (1, 1e-3, 1e-9, 1e-30, 10, np.inf):
        h = rng.uniform(-1, 1, (1, 5, hidden)).astype(np.float32)
        h[0, 0], h[0, 1, : 1 if np.isinf(scale) else None] = 0, h[0, 1, 0] * scale
        want = np.tanh(h.astype(np.float64) @ r[0].T)
        y = model.run({"x": np.zeros((1, 5, 1), np.float32), "h": h})["y"][0]
        assert (abs(y - want) <= 1e-6 * abs(want).max(-1, keepdims=True)).all(), scale
    assert "each step (bulk tiles" in " ".join(model.explain().text(full=True).split())
