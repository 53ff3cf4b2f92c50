"""Convolution agrees with torch, whatever the strides and dtypes."""

import itertools

import numpy as np
import pytest

import recurro

torch = pytest.importorskip("torch")

ORDERS = list(itertools.permutations(range(4)))
NCHW, NHWC = (0, 1, 2, 3), (0, 2, 3, 1)


def laid_out(array, order):
    """The same elements, with the axes from the coarsest stride to the finest in `order`."""
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def strides_of(array):
    return tuple(by // array.itemsize for by in array.strides)


def by_torch(x, w, pre_padding, post_padding, stride, dilation, groups=1, mode="cross_correlation"):
    x, w = (torch.from_numpy(a.astype(np.float64)) for a in (x, w))
    pads = [n for pair in reversed(list(zip(pre_padding, post_padding, strict=True))) for n in pair]
    w = w.flip(list(range(2, w.ndim))) if mode == "convolution" else w
    conv = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
    return conv(torch.nn.functional.pad(x, pads), w, None, stride, 0, dilation, groups).numpy()


def check(device, x_shape, w_shape, orders, **attributes):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in (x_shape, w_shape))
    want = by_torch(x, w, **attributes)
    x, w, y = map(laid_out, (x, w, np.full(want.shape, np.nan, np.float32)), orders)
    g = recurro.Graph()
    result = g.conv(g.tensor(1, x.shape, strides_of(x)), g.tensor(2, w.shape, strides_of(w)), **attributes)
    g.output(result, 3, strides=strides_of(y))
    g.build(device).execute({1: x, 2: w, 3: y})
    np.testing.assert_allclose(y, want, atol=2e-5 * np.sqrt(w[0].size), rtol=2e-5)


@pytest.mark.parametrize(
    "orders",
    [
        *((x, x, y) for x, y in itertools.product((NCHW, NHWC), repeat=2)),
        *((ORDERS[n], ORDERS[5 * n % 24], ORDERS[(7 * n + 3) % 24]) for n in range(24)),
    ],
    ids=str,
)
def test_each_stride_order_in_and_out(device, orders):
    attributes = {"pre_padding": (1, 0), "post_padding": (2, 1), "stride": (2, 1), "dilation": (1, 2)}
    check(device, (2, 3, 7, 8), (10, 3, 3, 2), orders, **attributes)


@pytest.mark.parametrize("mode", ["cross_correlation", "convolution"])
@pytest.mark.parametrize(("rank", "groups"), [(1, 1), (2, 2), (2, 4), (3, 1)])
def test_both_modes_with_groups_at_each_rank(device, mode, rank, groups):
    orders = [(0, *range(2, rank + 2), 1)] * 3
    windows = {"pre_padding": 2, "post_padding": 1, "stride": 2, "dilation": 2}
    attributes = {name: (n,) * rank for name, n in windows.items()}
    check(
        device,
        (2, 4, *[7] * rank),
        (8, 4 // groups, *[3] * rank),
        orders,
        groups=groups,
        mode=mode,
        **attributes,
    )


def test_a_large_one_from_nhwc_to_nchw(native_device):
    attributes = dict.fromkeys(("pre_padding", "post_padding", "stride", "dilation"), (1, 1))
    check(native_device, (1, 64, 30, 30), (64, 64, 3, 3), (NHWC, NCHW, NCHW), **attributes)


@pytest.mark.parametrize(
    ("io", "intermediate", "compute"),
    [
        ("float16", "float32", "float64"),
        ("float32", "float16", "float64"),
        ("float64", "bfloat16", "float32"),
    ],
)
def test_three_dtypes_in_one_graph_each_round_where_they_apply(device, io, intermediate, compute):
    rng = np.random.default_rng(1)
    # Small integers make every sum exact, so the roundings alone decide the bits.
    x, w = (rng.integers(-30, 30, shape).astype(io) for shape in ((1, 3, 6, 6), (4, 3, 3, 3)))
    attributes = dict.fromkeys(("pre_padding", "post_padding", "stride", "dilation"), (1, 1))
    g = recurro.Graph(io_dtype=io, intermediate_dtype=intermediate, compute_dtype=compute)
    inner = g.conv(g.tensor(1, x.shape), g.tensor(2, w.shape), **attributes)
    result = g.output(g.relu(inner), 3)
    y = np.empty((1, 4, 6, 6), io)
    g.build(device).execute({1: x, 2: w, 3: y})
    assert (inner.dtype.name, result.dtype.name) == (intermediate, io)
    exact = by_torch(x, w, **attributes)
    want = np.maximum(exact.astype(inner.dtype).astype(compute), 0).astype(io)
    assert not np.array_equal(want, np.maximum(exact, 0))
    np.testing.assert_array_equal(y, want)
