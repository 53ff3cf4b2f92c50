"""Puts NaN, infinities or huge values into an input, and checks the outputs whose windows miss them."""

import itertools

import numpy as np
from onnx import helper, numpy_helper

import recurro

_FILLS = (np.nan, np.inf, -np.inf, 3e38, -1e9, 1e4, 300)


def scattered(x, w, strides, dilations, groups):
    """ConvTranspose without pads, by its definition."""
    axes = list(zip(x.shape[2:], w.shape[2:], strides, dilations, strict=True))
    y = np.zeros((len(x), groups, w.shape[1], *((n - 1) * s + (k - 1) * d + 1 for n, k, s, d in axes)))
    x, w = x.reshape(len(x), groups, -1, *x.shape[2:]), w.reshape(groups, -1, *w.shape[1:])
    for tap in np.ndindex(w.shape[3:]):
        at = [slice(t * d, t * d + (n - 1) * s + 1, s) for t, (n, _, s, d) in zip(tap, axes, strict=True)]
        y[(..., *at)] += np.einsum("ngc...,gcm->ngm...", x, w[(..., *tap)], optimize=True)
    return y.reshape(len(y), -1, *y.shape[3:])


def gathered(x, w, strides, dilations, groups):
    """Conv without pads, by its definition."""
    axes = list(zip(x.shape[2:], w.shape[2:], strides, dilations, strict=True))
    x, w = x.reshape(len(x), groups, -1, *x.shape[2:]), w.reshape(groups, -1, *w.shape[1:])
    y = 0
    for tap in np.ndindex(w.shape[3:]):
        at = [slice(t * d, n - (k - 1 - t) * d, s) for t, (n, k, s, d) in zip(tap, axes, strict=True)]
        y = y + np.einsum("ngc...,gmc->ngm...", x[(..., *at)], w[(..., *tap)], optimize=True)
    return y.reshape(len(y), -1, *y.shape[3:])


def _draw(rng, seed):
    """An op, the shapes of x and w, and its attributes. Every other one is large enough for Winograd."""
    if seed % 2 == 0:
        (inputs, outputs), step = rng.integers(40, 70, 2), int(rng.choice([1, 1, 2]))
        shape = (rng.integers(1, 3), inputs, *rng.integers(28, 56, 2))
        pads = [int(rng.integers(3))] * 4
        return "Conv", shape, (outputs, inputs, 3, 3), ([1, 1], [step] * 2, 1), pads
    op, rank, groups = "Conv" if seed % 8 == 7 else "ConvTranspose", rng.integers(1, 4), rng.integers(1, 3)
    (inputs, outputs), taps = rng.integers(1, 10, 2), rng.integers(1, 7 - rank, rank)
    strides, dilations = rng.integers(1, 5, rank), rng.integers(1, 4, rank)
    shape = (2, groups * inputs, *((taps - 1) * dilations + rng.integers(3, 8, rank)))
    w = (groups * outputs, inputs) if op == "Conv" else (groups * inputs, outputs)
    layout = (strides.tolist(), dilations.tolist(), int(groups))
    return op, shape, (*w, *taps), layout, rng.integers(2, size=2 * rank).tolist()


def trial(device, seed):
    rng = np.random.default_rng(seed)
    op, shape, w_shape, layout, pads = _draw(rng, seed)
    w, rank = rng.standard_normal(w_shape, np.float32) / 16, len(shape) - 2
    node = helper.make_node(
        op, ["x", "w"], ["y"], pads=pads, **dict(zip(("strides", "dilations", "group"), layout, strict=True))
    )
    ports = [helper.make_tensor_value_info(name, 1, None) for name in "xy"]
    graph = helper.make_graph([node], "g", ports[:1], ports[1:], [numpy_helper.from_array(w, "w")])
    free = {"x": ("n", int(shape[1]), *map(int, shape[2:-1]), "t")} if rng.random() < 0.4 else None
    model = recurro.compile(helper.make_model(graph), device=device, shapes=free)

    def exact(x, w):
        if op == "Conv":
            return gathered(
                np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)]), w, *layout
            )
        y = scattered(x, w, *layout)
        return y[(..., *(slice(a, n - b) for a, b, n in zip(pads, pads[rank:], y.shape[2:], strict=False)))]

    for fill, scale in zip(rng.permutation(_FILLS)[:3], itertools.cycle([1, 1e-6, 0])):
        x, spoilt = scale * rng.standard_normal(shape, np.float32), np.zeros(shape, bool)
        spoilt[-1, :, ..., rng.integers(shape[-1] // 2, shape[-1]) :] = True
        spoilt.flat[rng.integers(x.size, size=3)] = True
        got = model.run({"x": np.where(spoilt, np.float32(fill), x)})["y"]
        clean = exact(spoilt.astype(float), np.ones(w_shape)) == 0
        want = exact(np.where(spoilt, 0, x).astype(float), w.astype(float))
        if not (error := np.abs(got - want)[clean].max(initial=0)) <= 3e-5 * scale:
            return f"FAULT {op} of {shape} with {w_shape}: {fill} outside a window changes it by {error:.3g}"
    return None
