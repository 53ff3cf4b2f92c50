"""A Graph finds its code in the disk cache, unless it holds weights."""

import numpy as np
import pytest

import recurro

X, W = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)


def product(scale=2.0, strides=None, weights=None):
    g = recurro.Graph()
    w = g.tensor(2, [16, 16], strides, name="w") if weights is None else g.constant(weights)
    g.output(g.mul(g.matmul(g.tensor(1, ["B", 16], name="x"), w), scale), 3, name="y")
    return g


def result(built, rows, w=W):
    y = np.empty((rows, 16), np.float32)
    built.execute({1: X[:rows], 2: w, 3: y})
    return y


def test_a_second_build_runs_no_pass_and_gives_the_same_bits(cache, monkeypatch, capsys, native_device):
    first = product().build(native_device)
    expected = [result(first, rows) for rows in (5, 1)]
    monkeypatch.setenv("RECURRO_DEBUG", "1")
    second = product().build(native_device)
    for rows, want in zip((5, 1), expected, strict=True):
        np.testing.assert_array_equal(result(second, rows), want)
    assert " ms" not in capsys.readouterr().err
    assert (second.kernels, second.schedule, second.knobs) == (first.kernels, first.schedule, first.knobs)


@pytest.mark.parametrize(
    ("scale", "strides", "knobs"), [(3.0, None, {}), (2.0, [1, 16], {}), (2.0, None, {"tile_rows": 1})]
)
def test_another_constant_or_stride_or_knob_gets_code_of_its_own(cache, compilations, scale, strides, knobs):
    product().build()
    compilations()
    built = product(scale, strides).build(knobs=knobs)
    got = result(built, 5, np.asfortranarray(W) if strides else W)
    np.testing.assert_allclose(got, X[:5] @ W * scale, atol=1e-4)
    assert compilations() == 1


def test_a_graph_that_is_compiled_as_a_model_is_cached_too(cache, compilations):
    for expected in (1, 0):
        got = recurro.compile(product()).run({"x": X, "w": W})["y"]
        np.testing.assert_allclose(got, X @ W * 2, atol=1e-4)
        assert compilations() == expected


def test_nothing_of_a_graph_with_weights_is_written(cache):
    product(weights=W).build()
    assert not [path for path in cache.rglob("*") if path.is_file()]
