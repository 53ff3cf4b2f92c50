"""The layer primitive in int8, against its equations in NumPy."""

from dataclasses import replace

import numpy as np
import pytest

import recurro

SCALE, SHIFT = 60.5, 121
FORMS = ["u8u8u8f32", "f32u8f32f32", "u8u8u8u8", "f32u8f32u8"]


def layer(cell="lstm", int8="u8u8u8f32", **options):
    return recurro.RNN(cell, 21, 18, int8=int8, **{"data_scale": SCALE, "data_shift": SHIFT} | options)


def codes(v):
    return np.clip(np.rint(SCALE * v + SHIFT), 0, 255).astype(np.uint8)


def values(q):
    return (q.astype(np.float64) - SHIFT) / SCALE if q.dtype == np.uint8 else q.astype(np.float64)


def problem(rnn, steps=4, batch=3):
    rng, count = np.random.default_rng(0), rnn.layers * (1 + rnn.direction.startswith("bi"))
    weights = {w.name: rng.uniform(-0.3, 0.3, w.shape).astype(w.dtype) for w in rnn.weight_specs}
    h, c = (rng.uniform(-1, 1, (count, batch, n)).astype("f") for n in (rnn.projection_size or 18, 18))
    h = codes(h) if rnn.int8.startswith("u8") else h
    return weights, rng.integers(0, 256, (steps, batch, 21), np.uint8), (h, c) if rnn.cell == "lstm" else h


def expected(rnn, weights, x, state):
    """y and the final h, as the floats that they are or stand for."""

    def sigmoid(v):
        return 1 / (1 + np.exp(-v))

    def product(v, role):
        w, asked = weights[f"weight_{role}{suffix}"], rnn.weight_scales
        asked = "channel" if role == "hr" and isinstance(asked, tuple) else asked
        found = {"channel": np.abs(w).max(1), "tensor": np.abs(w).max()}
        scales = np.float32(np.reshape(127 / found[asked] if asked in found else asked, (-1, 1)))
        rounded = np.clip(np.rint(w * scales), -128, 127) / scales.astype(np.float64)
        return values(codes(v)) @ rounded.T + weights.get(f"bias_{role}{suffix}", 0)

    turns, y, finals = {"l2r": [1], "r2l": [-1]}.get(rnn.direction, [1, -1]), values(x), []
    first = state if rnn.cell == "lstm" else (state, state)
    for level in range(rnn.layers):
        outputs = []
        for n, turn in enumerate(turns):
            suffix, (h, c), ys = f"_l{level}{'_reverse' * n}", (values(s[len(finals)]) for s in first), []
            for now in y[::turn]:
                if rnn.cell == "lstm":
                    i, f, g, o = np.split(product(now, "ih") + product(h, "hh"), 4, -1)
                    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
                    h = sigmoid(o) * np.tanh(c)
                    h = product(h, "hr") if rnn.projection_size else h
                else:
                    (xr, xz, xn), (hr, hz, hn) = (
                        np.split(product(*a), 3, -1) for a in ((now, "ih"), (h, "hh"))
                    )
                    r, z = sigmoid(xr + hr), sigmoid(xz + hz)
                    gated = r * hn if rnn.linear_before_reset else np.split(product(r * h, "hh"), 3, -1)[2]
                    h = z * h + (1 - z) * np.tanh(xn + gated)
                ys.append(h)
                h = values(codes(h)) if rnn.int8.startswith("u8") else h
            outputs.append(np.stack(ys)[::turn])
            finals.append(h)
        y = sum(outputs) if rnn.direction == "bi_sum" else np.concatenate(outputs, -1)
    return values(codes(y)) if rnn.int8.endswith("u8") else y, np.stack(finals)


def check(rnn):
    weights, x, state = problem(rnn)
    y, final = rnn.forward(rnn.pack(weights), x, state)
    h = final[0] if rnn.cell == "lstm" else final
    assert [a.dtype == np.uint8 for a in (h, y)] == [rnn.int8.startswith("u8"), rnn.int8.endswith("u8")]
    for got, want in zip((y, h), expected(rnn, weights, x, state), strict=True):
        np.testing.assert_allclose(values(got), want, atol=2e-5)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_each_configuration_follows_the_equations(device, cell, form):
    check(layer(cell, form, device=device))


@pytest.mark.parametrize(
    "options",
    [
        {"direction": "bi_sum", "layers": 2, "weight_scales": "tensor", "bias": False, "int8": "u8u8u8u8"},
        {"direction": "bi_concat", "projection_size": 7, "weight_scales": np.linspace(200, 500, 72)},
        {"cell": "gru", "direction": "r2l", "linear_before_reset": False, "weight_scales": 300},
    ],
    ids=["stacked", "projected", "classic"],
)
@pytest.mark.sampled
def test_other_options_follow_them_too(any_device, options):
    check(layer(**options, device=any_device))


@pytest.mark.parametrize(("cell", "form"), [("lstm", "f32u8f32f32"), ("gru", "u8u8u8u8")])
def test_a_row_has_the_same_bits_alone_in_a_batch_and_in_chunks(native_device, cell, form):
    def row_of(state):
        return tuple(x[:, 2:3] for x in state) if cell == "lstm" else state[:, 2:3]

    rnn = layer(cell, form, device=native_device)
    weights, x, state = problem(rnn, steps=12)
    packed = rnn.pack(weights)
    whole, state = rnn.forward(packed, x, state)[0], row_of(state)
    for part in (slice(0, 1), slice(1, 7), slice(7, 12)):
        y, state = rnn.forward(packed, x[part, 2:3].copy(), state)
        np.testing.assert_array_equal(y, whole[part, 2:3])


def test_no_state_and_the_steps_past_a_length_are_the_code_of_zero(device):
    rnn = layer("gru", "u8u8u8u8", device=device)
    weights, x, h = problem(rnn)
    y, _ = rnn.forward(rnn.pack(weights), x, lengths=[4, 1, 0])
    want = codes(expected(rnn, weights, x, np.full_like(h, SHIFT))[0])
    want[1:, 1] = want[:, 2] = SHIFT
    np.testing.assert_array_equal(y, want)


def test_its_products_are_integer_ones_in_a_fused_kernel():
    (fused,) = (x for x in layer().explain(4, 3).kernels if x.kind == "recurrence")
    tiles = [note for note in fused.note.split("; ") if note.startswith("tiles")]
    assert tiles and all(note.endswith("int8 in integers") for note in tiles)
    assert recurro.RNN.from_json((rnn := layer(weight_scales=np.arange(1, 73))).to_json()) == rnn


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_scales": [1.0] * 18}, "expected 1 scale, or 72, one for each gate and channel; got 18"),
        ({"weight_scales": [0]}, "weight_scales: expected a number"),
        ({"data_scale": None}, "data_scale: expected a number"),
        ({"data_shift": 256}, "data_shift: expected an int from 0 to 255"),
        ({"int8": "u8"}, "int8: expected one of"),
        ({"int8": None}, "data_scale: it applies only with int8"),
        ({"cell": "rnn"}, "lstm or gru"),
        ({"dtype": "float16"}, "float32 beside int8"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(recurro.InputError, match=message):
        layer(**options)


def test_training_and_weights_that_do_not_suit_are_refused():
    weights, x, state = problem(rnn := layer())
    packed = rnn.pack(weights)
    for train in (
        lambda: rnn.workspace_size(4, 3),
        lambda: rnn.forward(packed, x, state, workspace=np.empty(1 << 16, np.uint8)),
        lambda: rnn.backward(packed, x, state, None, None),
    ):
        with pytest.raises(recurro.UnsupportedError, match="an int8 layer cannot be trained"):
            train()
    with pytest.raises(recurro.InputError, match="packed for a layer with other weights"):
        replace(rnn, data_shift=3).forward(packed, x, state)
    with pytest.raises(recurro.InputError, match=r"weights\['bias_hh_l0'\]: it holds NaN"):
        rnn.pack(weights | {"bias_hh_l0": weights["bias_hh_l0"] * np.nan})
