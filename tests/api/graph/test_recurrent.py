"""Layers, scans and whole models as nodes, on padded and on ragged batches."""

import numpy as np
import onnx
import pytest

import recurro
from recurro import Graph, InputError, ModelError, UnsupportedError
from support import layer_oracle

RNG = np.random.default_rng(0)
GATES, WIDTH, HIDDEN = {"rnn": 1, "gru": 3, "lstm": 4}, 3, 8
LENGTHS = np.array([4, 0, 6, 1, 3])


def floats(*shape):
    return RNG.standard_normal(shape, np.float32) / 2


def evaluate_layer(*arguments):
    return list(layer_oracle.evaluate_layer(*arguments).values())


def close(got, want):
    np.testing.assert_allclose(got, want, atol=2e-5, rtol=2e-5)


def weights(op, directions=1, width=WIDTH):
    units = GATES[op] * HIDDEN
    return {
        "W": floats(directions, units, width),
        "R": floats(directions, units, HIDDEN),
        "B": floats(directions, 2 * units),
    }


def packed(rows, lengths):
    """[B, T, ...] as its real steps, with their offsets in elements."""
    steps = np.concatenate([row[:n] for row, n in zip(rows, lengths, strict=True)])
    return steps, np.concatenate([[0], np.cumsum(lengths)]) * rows[0, 0].size


def ragged_layer(op="lstm", dims=(5, 6, WIDTH), count=6, **attributes):
    g, given = Graph(), weights(op, 1 + (attributes.get("direction") == "bidirectional"))
    x = g.tensor(1, dims, name="x", ragged_offsets=g.tensor(2, (count,), dtype="int64"))
    return g, given, getattr(g, op)(x, *given.values(), **{"layout": 1, "name": "layer", **attributes})


@pytest.mark.parametrize("op", GATES)
def test_a_layer_takes_onnx_s_operands_and_none_for_an_absent_one(device, op):
    g, given, x, h = Graph(), weights(op, 2), floats(6, 5, WIDTH), floats(2, 5, HIDDEN)
    del given["B"]
    operands = [
        g.tensor(1, x.shape),
        *given.values(),
        None,
        g.tensor(2, (5,), dtype="int32"),
        g.tensor(3, h.shape),
    ]
    results = getattr(g, op)(*operands, direction="bidirectional", clip=2.0)
    want = evaluate_layer(
        op.upper(),
        {"direction": "bidirectional", "clip": 2.0},
        {"X": x, **given, "sequence_lens": LENGTHS, "initial_h": h},
    )
    out = {
        g.output(y, 10 + n).uid: np.empty(w.shape, np.float32)
        for n, (y, w) in enumerate(zip(results, want, strict=True))
    }
    g.build(device).execute({1: x, 2: LENGTHS.astype(np.int32), 3: h, **out})
    for got, expected in zip(out.values(), want, strict=True):
        close(got, expected)


@pytest.mark.parametrize(
    ("op", "direction", "layout"),
    [("lstm", "bidirectional", 1), ("gru", "reverse", 0), ("rnn", "forward", 1)],
)
def test_a_ragged_batch_goes_in_and_out_packed(any_device, op, direction, layout):
    g, given, (y, y_h, *_) = ragged_layer(
        op, (5, 6, WIDTH) if layout else (6, 5, WIDTH), direction=direction, layout=layout
    )
    g.output(y, 3, ragged_offsets=g.tensor(4, (6, 1, 1, 1), dtype="int64")), g.output(y_h, 5)
    x = floats(5, 6, WIDTH)
    want, want_h, *_ = evaluate_layer(
        op.upper(), {"direction": direction, "layout": 1}, {"X": x, **given, "sequence_lens": LENGTHS}
    )
    (steps, offsets), (want, out_offsets) = packed(x, LENGTHS), packed(want, LENGTHS)
    want_h = want_h if layout else want_h.swapaxes(0, 1)
    out, h = np.full((len(want) + 3, *want.shape[1:]), 7, np.float32), np.empty(want_h.shape, np.float32)
    g.build(any_device).execute({1: steps.ravel(), 2: offsets, 3: out, 4: out_offsets + want[0].size, 5: h})
    close(out[1:-2], want), close(h, want_h)
    assert g.has_ragged_tensors and np.all(out[[0, -2, -1]] == 7)


@pytest.mark.parametrize(("op", "direction"), [("lstm", "bidirectional"), ("gru", "forward")])
def test_a_batch_of_nearly_all_padding_runs_its_real_steps_in_the_stated_workspace(
    device, op, direction, compilations
):
    lengths = np.array([1, 0, 70, 2, 0, *[1] * 55])
    g, given, (y, y_h, *_) = ragged_layer(op, (60, 70, WIDTH), 61, direction=direction, layout=1)
    g.output(y, 3, ragged_offsets=g.tensor(4, (61,), dtype="int64")), g.output(y_h, 5), g.output(g.neg(y), 6)
    x, plan = floats(60, 70, WIDTH), g.build(device)
    operands = {"X": x, **given, "sequence_lens": lengths}
    want, want_h, *_ = evaluate_layer(op.upper(), {"direction": direction, "layout": 1}, operands)
    (steps, offsets), (want_steps, out_offsets) = packed(x, lengths), packed(want, lengths)
    out, h, dense = (np.full(x.shape, np.nan, np.float32) for x in (want_steps, want_h, want))
    workspace = np.full(plan.workspace_size, 255, np.uint8) if device == "cpu" else None
    compilations()
    plan.execute({1: steps, 2: offsets, 3: out, 4: out_offsets, 5: h, 6: dense}, workspace)
    close(out, want_steps), close(h, want_h), close(dense, -want)
    assert compilations() == 1


def test_lengths_follow_a_ragged_batch_through_a_stack_of_layers(device):
    g, first, (y, _) = ragged_layer("gru", ("B", "T", WIDTH), "B + 1")
    second, head = weights("lstm", width=HIDDEN), floats(HIDDEN, 2)
    y = g.transpose(g.tanh(g.squeeze(y, [2])), perm=(1, 0, 2))
    y, _, c = g.lstm(y, *second.values(), direction="reverse")
    g.output(g.matmul(y, head), 3, ragged_offsets=g.tensor(4, ("B + 1",), dtype="int64")), g.output(c, 5)
    plan = g.build(device)
    for lengths in (LENGTHS, [3, 3, 3], [2], [0, 0], [1, 0], RNG.integers(4, size=300)):
        x = floats(len(lengths), max(*lengths, 1), WIDTH)
        inner = evaluate_layer("GRU", {"layout": 1}, {"X": x, **first, "sequence_lens": lengths})[0]
        operands = {"X": np.tanh(inner[:, :, 0]), **second, "sequence_lens": lengths}
        want, _, want_c = evaluate_layer("LSTM", {"layout": 1, "direction": "reverse"}, operands)
        (steps, offsets), (want, out_offsets) = packed(x, lengths), packed(want @ head, lengths)
        out, c = np.empty(want.shape, np.float32), np.empty((1, len(lengths), HIDDEN), np.float32)
        plan.execute({1: steps, 2: offsets, 3: out, 4: out_offsets, 5: c})
        close(out, want), close(c[0], want_c[:, 0])


@pytest.mark.parametrize("through_a_matrix", [False, True])
def test_lengths_are_not_lost_where_the_batch_and_the_time_are_as_long_as_the_state(through_a_matrix):
    g, first, (y, _) = ragged_layer("rnn", (HIDDEN, HIDDEN, WIDTH), HIDDEN + 1, layout=0)
    second, lengths, x = (
        weights("rnn", width=HIDDEN),
        RNG.integers(1, 5, HIDDEN),
        floats(HIDDEN, HIDDEN, WIDTH),
    )
    y = g.reshape(g.neg(g.reshape(y, [-1, HIDDEN]) if through_a_matrix else y), [HIDDEN] * 3)
    g.output(g.rnn(y, *second.values())[1], 3)
    buffers = dict(zip((1, 2), packed(x, lengths), strict=True)) | {3: floats(1, HIDDEN, HIDDEN)}
    g.build("reference").execute(buffers)
    inner = evaluate_layer("RNN", {}, {"X": x.swapaxes(0, 1), **first, "sequence_lens": lengths})[0]
    close(buffers[3], evaluate_layer("RNN", {}, {"X": -inner[:, 0], **second, "sequence_lens": lengths})[1])


def test_ragged_rows_may_have_padded_steps_and_end_early(device):
    g, given, x = Graph(), weights("rnn"), floats(5, 6, WIDTH + 2)
    tensor = g.tensor(1, (5, 6, WIDTH), (0, WIDTH + 2, 1), ragged_offsets=g.tensor(2, (6,), dtype="int64"))
    g.output(g.rnn(tensor, *given.values(), g.tensor(3, (5,), dtype="int32"), layout=1)[0], 4)
    (steps, offsets), y = packed(x, LENGTHS), np.empty((5, 6, 1, HIDDEN), np.float32)
    plan, lengths = g.build(device), (LENGTHS // 2).astype(np.int32)
    plan.execute({1: steps, 2: offsets, 3: lengths, 4: y})
    close(
        y, evaluate_layer("RNN", {"layout": 1}, {"X": x[..., :WIDTH], **given, "sequence_lens": lengths})[0]
    )
    with pytest.raises(InputError, match=r"uid 1.*less each row's length"):
        plan.execute({1: steps, 2: offsets, 3: lengths + 1, 4: y})


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 12, 9, 30, 33, 42], "lengths between its offsets: expected values from 0 to 6, got -1"),
        ([0, 21, 21, 30, 33, 42], "lengths between its offsets: expected values from 0 to 6, got 7"),
        ([0, 12, 12, 30, 33, 45], "its offsets: expected values from 0 to 42, got 45"),
        ([-3, 12, 12, 30, 33, 42], "its offsets: expected values from 0 to 42, got -3"),
        ([0, 12, 13, 30, 33, 42], "its offsets modulo a step of 3"),
        ([0, 12, 12, 30, 33, 1 << 62], "its offsets: expected"),
    ],
)
def test_bad_offsets_name_their_tensor(device, offsets, message):
    g, _, (_, y_h) = ragged_layer("rnn")
    g.output(y_h, 3)
    with pytest.raises(InputError, match=rf"tensor 'x' \(uid 1\).*{message}"):
        g.build(device).execute({1: floats(14, WIDTH), 2: np.array(offsets), 3: floats(5, 1, HIDDEN)})


def test_offsets_of_the_wrong_dims_or_dtype_are_refused():
    g, _, (y, _) = ragged_layer("rnn", count=5)
    g.output(y, 3)
    with pytest.raises(ModelError, match=r"tensor 'x'.*expected 6 offsets"):
        g.validate()
    g.tensors[0].dtype = "int32"
    with pytest.raises(ModelError, match=r"tensor 'x'.*expected dtype int64"):
        g.validate()


def test_a_node_that_cannot_be_ragged_serialises_and_is_refused_at_build():
    g = Graph()
    x = g.tensor(1, (2, 3, 8, 8), name="x", ragged_offsets=g.tensor(2, (3, 1, 1, 1), dtype="int64"))
    y = g.output(g.conv(x, floats(4, 3, 3, 3), name="first"), 3)
    g.validate()
    again = Graph.from_bytes(g.to_bytes())
    assert again.has_ragged_tensors and y.dims == (2, 4, 6, 6)
    for attempt in (again.build, lambda: recurro.compile(again)):
        with pytest.raises(UnsupportedError, match=r"conv node 'first' cannot run on tensor 'x'.*ragged"):
            attempt()


def test_a_model_takes_a_ragged_tensor_as_its_steps(device):
    g, given, (y, _) = ragged_layer("rnn", (5, "T", WIDTH))
    g.output(y, 3, name="y", ragged_offsets=g.tensor(4, (6,), dtype="int64"))
    x = floats(5, 6, WIDTH)
    want, out_offsets = packed(
        evaluate_layer("RNN", {"layout": 1}, {"X": x, **given, "sequence_lens": LENGTHS})[0], LENGTHS
    )
    feeds = dict(zip(("x", "2"), packed(x, LENGTHS), strict=True)) | {"4": out_offsets, "T": np.array(6)}
    close(recurro.compile(g, device=device).run(feeds)["y"], want)


def minimal_gated_unit(g, w, u):
    def body(x, h):
        gate = g.sigmoid(g.add(g.matmul(x, w), g.matmul(h, u)))
        h = g.add(g.mul(g.sub(1, gate), h), g.mul(gate, g.tanh(g.matmul(x, w))))
        return g.mul(h, 2), h

    return body


def unit_by_numpy(x, h, w, u, lengths, reverse):
    ys, h = np.zeros((*x.shape[:2], HIDDEN)), h.astype(float)
    for row, length in enumerate(lengths):
        for t in range(length)[:: -1 if reverse else 1]:
            gate = 1 / (1 + np.exp(-(x[t, row] @ w + h[row] @ u)))
            h[row] = (1 - gate) * h[row] + gate * np.tanh(x[t, row] @ w)
            ys[t, row] = 2 * h[row]
    return ys, h


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("batch", ["whole", "masked", "ragged"])
def test_a_scan_of_one_s_own_cell_is_one_recurrence(device, batch, reverse):
    g, x, h, w, u = (
        Graph(),
        floats(6, 5, WIDTH),
        floats(5, HIDDEN),
        floats(WIDTH, HIDDEN),
        floats(HIDDEN, HIDDEN),
    )
    buffers = {1: x, 2: h, 3: u, 5: np.empty((6, 5, HIDDEN), np.float32), 6: np.empty_like(h)}
    offsets = lengths = None
    if batch == "masked":
        lengths, buffers[4] = g.tensor(4, (5,), dtype="int64"), LENGTHS
    elif batch == "ragged":
        offsets, (buffers[1], buffers[4]) = (
            g.tensor(4, (6,), dtype="int64"),
            packed(x.swapaxes(0, 1), LENGTHS),
        )
    body = minimal_gated_unit(g, g.constant(w), g.tensor(3, u.shape))
    ys, last = g.scan(
        body, g.tensor(1, ("T", 5, WIDTH), ragged_offsets=offsets), g.tensor(2, h.shape), lengths, reverse
    )
    g.output(ys, 5), g.output(last, 6)
    plan = Graph.from_bytes(g.to_bytes()).build(device)
    plan.execute(buffers)
    want = unit_by_numpy(x, h, w, u, [6] * 5 if batch == "whole" else LENGTHS, reverse)
    close(buffers[5], want[0]), close(buffers[6], want[1])
    assert device == "reference" or [kernel.kind for kernel in plan.kernels].count("recurrence") == 1


def test_scans_take_tuples_and_nest(device):
    g, a, b = Graph(io_dtype="float16"), *RNG.integers(4, size=(2, 3, 4)).astype(np.float16)

    def outer(rows, carry):
        _, dot = g.scan(lambda x, s: (None, g.add(s, g.mul(*x))), rows, carry[0])
        return (dot, carry[1]), (dot, g.add(carry[1], 1))

    ys, last = g.scan(outer, (g.tensor(1, a.shape), g.tensor(2, b.shape)), (g.constant(0.0), g.constant(0)))
    g.output(ys[0], 3), g.output(ys[1], 4), g.output(last[1], 5)
    out = {3: np.empty(3, np.float16), 4: np.empty(3, np.int64), 5: np.empty((), np.int64)}
    g.build(device).execute({1: a, 2: b, **out})
    assert [x.tolist() for x in out.values()] == [(a * b).sum(1).cumsum().tolist(), [0, 1, 2], 3]


@pytest.mark.parametrize(
    ("body", "lengths", "message"),
    [
        (lambda g, x, h: h, None, "expected its body to return"),
        (lambda g, x, h: (x, (h, h)), None, "with 1 tensors as the carry"),
        (lambda g, x, h: (x, g.concat(h, x, axis=0)), None, r"carry 0 has shape \[2, 3\], and then \[4, 3\]"),
        (lambda g, x, h: (x, h), [1, 1, 1], "lengths: expected the first dims"),
        (lambda g, x, h: (x, h), [1.0, 1.0], "lengths: expected integers"),
    ],
)
def test_a_faulty_scan_is_named(body, lengths, message):
    g = Graph()
    with pytest.raises(ModelError, match=f"scan node 'cell'.*{message}"):
        g.output(
            g.scan(
                lambda x, h: body(g, x, h), g.tensor(1, (4, 2, 3)), g.tensor(2, (2, 3)), lengths, name="cell"
            )[0],
            3,
        )
        g.validate()


FRAME = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["": 21]>
frame (float[N, 2] x, float[N, 2] state, bool flag, float gain) => (float[N, 2] y, float[N, 2] next)
<float gain = {3}> {
    next = Add(x, state)
    y = If(flag) <
        then_branch = yes () => (float[N, 2] a) { a = Mul(next, gain) },
        else_branch = no () => (float[N, 2] b) { b = Neg(next) }>
}
""")


def test_a_model_is_a_node_and_may_be_the_body_of_a_scan(device):
    g, x = Graph(io_dtype="float64"), floats(4, 3, 2).astype(np.float64)
    flag = g.tensor(2, (), dtype="bool")
    ys, last = g.scan(
        lambda x, s: tuple(g.call(FRAME, {"x": x, "state": s, "flag": flag}).values()),
        g.tensor(1, x.shape),
        np.zeros((3, 2)),
    )
    g.output(ys, 3), g.output(g.call(FRAME, {"x": last, "state": last, "flag": True, "gain": 5.0})["y"], 4)
    plan, out = Graph.from_bytes(g.to_bytes()).build(device), {3: np.empty_like(x), 4: np.empty((3, 2))}
    for value, factor in ((True, 3), (False, -1)):
        plan.execute({1: x, 2: np.array(value), **out})
        close(out[3], factor * x.cumsum(0)), close(out[4], 10 * x.sum(0))


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": None}, "the input 'x' is missing"),
        ({"z": 1.0}, "'z' is not among the model's inputs"),
        ({"x": floats(1, 3)}, r"input 'x': expected float32\['N', 2\], got float32\[1, 3\]"),
        ({"flag": 1.0}, "input 'flag': expected bool"),
        ({"x": floats(3, 2)}, "Add node"),
    ],
)
def test_a_faulty_call_is_named(feeds, message):
    g = Graph()
    x = g.tensor(1, (2, 2))
    g.output(g.call(FRAME, {"x": x, "state": x, "flag": True} | feeds, name="net")["y"], 2)
    with pytest.raises(ModelError, match=f"call node 'net': {message}"):
        g.validate()


RATES = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["": 21]>
rates (float[N] x, bool wide) => (float[2, M] y) <int64[2] four = {2, 4}, int64[2] two = {2, 2}> {
    y = If(wide) <
        then_branch = yes () => (float[2, 4] a) { a = Reshape(x, four) },
        else_branch = no () => (float[2, 2] b) { b = Reshape(x, two) }>
}
""")


@pytest.mark.parametrize(("size", "wide"), [(8, True), (4, False)])
def test_a_called_model_takes_the_one_arm_that_suits_its_dims(device, size, wide):
    g, x, y = Graph(), floats(size), floats(2, size // 2)
    g.output(g.call(RATES, {"x": g.tensor(1, x.shape), "wide": g.tensor(2, (), dtype="bool")})["y"], 3)
    plan = g.build(device)
    plan.execute({1: x, 2: np.array(wide), 3: y})
    assert np.array_equal(y.ravel(), x)
    with pytest.raises(InputError, match=r"condition of the If node.*other arm does not suit"):
        plan.execute({1: x, 2: np.array(not wide), 3: y})
