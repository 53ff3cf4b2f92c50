"""Denormals are kept wherever flushing them would show, and still flushed in a state that only decays."""

import numpy as np
import pytest

import recurro
from support.graphs import TYPE_NAMES, parse_model
from support.layers import Layer


def model_of(body, dtype="float32", inputs="x", outputs="y", **weights):
    kind = TYPE_NAMES[dtype]
    ports = (", ".join(f"{kind}[] {name}" for name in side.split()) for side in (inputs, outputs))
    stored = {name: np.asarray(x, dtype if isinstance(x, float) else None) for name, x in weights.items()}
    return parse_model("g ({}) => ({}) {{ {} }}".format(*ports, body), stored, opset=20)


def kernels_with_denormals(model):
    return [k["kind"] for k in model.explain().to_dict()["kernels"] if "keeps denormals" in k["note"]]


#: Each body's meaning takes x and the constants.
ON_DENORMALS = {
    "y = Log(x)": lambda x, _: np.log(x),
    "t = Neg(x) u = Elu(t) v = Neg(u) y = Log(v)": lambda x, _: np.log(x),
    "y = Sqrt(x)": lambda x, _: np.sqrt(x),
    "t = Add(x, x) y = Div(x, t)": lambda x, _: x / (x + x),
    "t = Neg(quarter) y = Pow(x, t)": lambda x, _: x**-0.25,
    "t = Mod <fmod = 1> (x, small) y = Div(t, small)": lambda x, c: np.fmod(x, c["small"]) / c["small"],
    "z = Sub(x, x) t = Add(z, small) y = Log(t)": lambda x, c: np.log(0 * x + c["small"]),
    "z = Neg(x) t = Max(z, small) y = Log(t)": lambda x, c: np.log(0 * x + c["small"]),
    "t = ReduceSum(x) y = Log(t)": lambda x, _: np.log(x.sum(keepdims=True)),
    "y = Sign(x)": lambda x, _: np.sign(x),
    "y = Ceil(x)": lambda x, _: np.ceil(x),
    "y = ArgMax(x)": lambda x, _: x.argmax(keepdims=True),
    "t = ReduceSum(x) u = Max(t, tiny) y = Div(x, u)": lambda x, c: x / max(x.sum(), c["tiny"]),
    "y = Mul(x, huge)": lambda x, c: x * c["huge"],
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("body", ON_DENORMALS)
def test_a_denormal_in_the_data_or_in_a_constant_counts(body, dtype, device):
    meaning, limits = ON_DENORMALS[body], np.finfo(dtype)
    constants = {
        "quarter": 0.25,
        "tiny": float(limits.tiny),
        "small": 5 * float(limits.smallest_subnormal),
        "huge": float(limits.max),
    }
    x = limits.smallest_subnormal * np.array([1, 2, 7, 1000, 2**20 + 1, 2**22 - 1] * 3, dtype)
    got = recurro.compile(model_of(body, dtype, **constants), device=device).run({"x": x})["y"]
    np.testing.assert_allclose(got, meaning(x.astype(np.float64), constants), rtol=8 * limits.eps)


@pytest.mark.parametrize(
    ("body", "x", "meaning"),
    [
        ("t = Exp(x)", np.linspace(-96, -80, 33), np.exp),
        ("t = Sigmoid(x)", np.linspace(-88.5, -80, 33), np.exp),
        ("t = Mul(x, x)", np.geomspace(1e-21, 1e-18, 33), np.square),
        ("t = Pow(x, seven)", np.geomspace(1e-6, 1e-5, 33), lambda x: x**7),
        ("t = MatMul(x, w)", np.full((20, 16), 1e-20), lambda x: x @ np.full((16, 24), 1e-21)),
        ("s = Softmax(x) t = Add(s, s)", [[0, -95, -90]], lambda x: 2 * np.exp(x)),
    ],
)
def test_a_result_that_underflows_still_has_a_logarithm(body, x, meaning, device):
    model = model_of(f"{body} y = Log(t)", seven=7.0, w=np.full((16, 24), 1e-21, np.float32))
    got = recurro.compile(model, device=device).run({"x": np.float32(x)})["y"]
    np.testing.assert_allclose(got, np.log(meaning(np.float64(x))), atol=2e-3)


def test_denormal_weights_are_normalised_by_the_inverse_of_their_sum():
    model = recurro.compile(model_of("e = Exp(x) s = ReduceSum(e) r = Reciprocal(s) y = Mul(e, r)"))
    x = np.linspace(-89, -87.5, 20, dtype=np.float32)
    weights = np.exp(x.astype(float))
    np.testing.assert_allclose(model.run({"x": x})["y"], weights / weights.sum(), rtol=1e-5)


def test_a_state_that_a_scan_decays_can_still_divide_in_the_next_call():
    body = "body = b (float[] h, float[] u) => (float[] next) { d = Mul(h, leak) next = Max(d, u) }"
    nodes = f"y = Div(x, peak) last = Scan <num_scan_inputs = 1, {body}> (peak, x)"
    model = recurro.compile(model_of(nodes, inputs="x peak", outputs="y last", leak=0.75))
    feeds = {"x": np.zeros((16, 8), np.float32), "peak": np.ones(8, np.float32)}
    for _ in range(40):
        outputs = model.run(feeds)
        feeds["peak"] = outputs["last"]
        np.testing.assert_array_equal(outputs["y"], feeds["x"])


def test_denormals_are_kept_on_every_thread():
    model, x = recurro.compile(model_of("y = Log(x)"), threads=2), np.full(1 << 20, 1e-42, np.float32)
    for _ in range(20):
        np.testing.assert_allclose(model.run({"x": x})["y"][::64], np.log(x[0]), rtol=1e-6)


def test_denormals_are_kept_across_a_size_that_depends_on_data():
    body = "t = Mul(x, x) keep = Less(x, one) u = Compress(t, keep) y = Log(u)"
    got = recurro.compile(model_of(body, one=1.0)).run({"x": np.float32([2, 1e-20, 3e-20])})["y"]
    np.testing.assert_allclose(got, np.log([1e-40, 9e-40]), rtol=1e-5)


GAIN_CONTROL = "r = Sqrt(e) y = Div(x, r) d = Mul(e, leak) p = Mul(x, x) next = Add(d, p)"


@pytest.mark.parametrize("way", ["scan", "push", "push_many", "pool"])
def test_an_energy_that_decays_through_silence_can_still_divide(way):
    x, start = np.zeros((600, 1, 8), np.float32), np.ones((1, 8), np.float32)
    if way == "scan":
        body = f"body = b (float[] e, float[] x) => (float[] next, float[] y) {{ {GAIN_CONTROL} }}"
        model = model_of(
            f"last, ys = Scan <num_scan_inputs = 1, {body}> (e0, xs)", inputs="xs e0", outputs="ys", leak=0.75
        )
        got = recurro.compile(model).run({"xs": x, "e0": start})["ys"]
    else:
        text = f"g (float[1, 8] x, float[1, 8] e) => (float[1, 8] y, float[1, 8] next) {{ {GAIN_CONTROL} }}"
        model = recurro.compile(parse_model(text, {"leak": np.float32(0.75)}))
        if way == "pool":
            pool = model.pool(1, {"next": "e"})
            one = [pool.open({"e": start})]
            got = [pool.push(one, {"x": frame[None]})["y"][0] for frame in x]
        else:
            stream = model.stream({"next": "e"})
            stream.state = {"e": start}
            got = (
                stream.push_many({"x": x})["y"]
                if way == "push_many"
                else [stream.push({"x": f})["y"] for f in x]
            )
    np.testing.assert_array_equal(got, x)


@pytest.mark.parametrize("term", ["n = Add(x, small) q = Div(x, n)", "n = ReduceL2(h) q = Mul(x, n)"])
@pytest.mark.parametrize("scanned", [False, True])
def test_a_state_that_only_decays_reaches_zero_in_a_kernel_with_denormals(scanned, term):
    """As a denormal it would stay for ever, since three quarters of the smallest one round to it."""
    step = f"{term} d = Mul(h, leak) next = Add(d, q)"
    constants, h = {"small": 1e-40, "leak": 0.75}, np.ones((2, 8), np.float32)
    if scanned:
        body = f"body = b (float[] h, float[] x) => (float[] next) {{ {step} }}"
        model = model_of(f"y = Scan <num_scan_inputs = 1, {body}> (h0, xs)", inputs="xs h0", **constants)
        h = recurro.compile(model).run({"xs": np.zeros((600, 2, 8), np.float32), "h0": h})["y"]
    else:
        model = recurro.compile(model_of(step, inputs="x h", outputs="next", **constants))
        for _ in range(600):
            h = model.run({"x": np.zeros(8, np.float32), "h": h})["next"]
    assert not h.view(np.int32).any()


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax(x)",
        "y = LayerNormalization(x, scale)",
        "t = Mul(x, x) u = Add(t, epsilon) y = Log(u)",
        "t = Max(x, epsilon) y = Log(t)",
        "t = Mul(x, x) y = LeakyRelu(t)",
        "y = Softsign(x)",
    ],
)
def test_a_kernel_whose_poles_are_guarded_flushes(body):
    model = recurro.compile(model_of(body, epsilon=1e-12, scale=np.ones(40, np.float32) / 2))
    model.run({"x": np.ones((3, 40), np.float32)})
    assert kernels_with_denormals(model) == []


@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_a_layer_flushes(op):
    layer = Layer(op, 5, 20, optional=())
    model = recurro.compile(layer.model())
    model.run(layer.feeds(steps=5, batch=3))
    assert kernels_with_denormals(model) == []


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_gate_that_reaches_a_logarithm_keeps_its_tail_in_a_recurrence(dtype, any_device):
    kind, x = TYPE_NAMES[dtype], np.full((3, 2, 16), -9 if dtype == "float16" else -88, dtype)
    step = "p = MatMul(h, w) z = Add(p, x) s = Sigmoid(z) next = Log(s)"
    body = f"body = b ({kind}[] h, {kind}[] x) => ({kind}[] next) {{ {step} }}"
    w = np.eye(16, dtype=dtype)[::-1] / 1024
    model = model_of(f"y = Scan <num_scan_inputs = 1, {body}> (h0, xs)", dtype, "xs h0", w=w)
    got = recurro.compile(model, device=any_device).run({"xs": x, "h0": 0 * x[0]})["y"]
    np.testing.assert_allclose(got, x[0].astype(float) * (1 + 1 / 1024), rtol=2e-3)
