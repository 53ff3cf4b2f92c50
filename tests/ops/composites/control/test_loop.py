"""Loops become scans over sequences where they can, in the forms that exporters write."""

import re

import numpy as np
import pytest

import recurro
from recurro.api import inspection
from recurro.errors import ModelError, NeedsDataError
from support.compare import assert_outputs_match
from support.graphs import parse_model
from support.peer import onnxruntime_runner
from support.variants import Variant, floats

CONSTANTS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "first": [0],
    "yes": True,
    "zero32": np.int32(0),
    "one32": np.int32(1),
    "half": np.float32(0.5),
    "h0": np.ones(3, np.float32),
}


def looping(text, inputs="", outputs="float[] h, float[] ys"):
    graph = f"""g (float[T, 3] x {inputs}) => ({outputs}) {{
        shape = Shape(x)
        T = Gather(shape, zero)
        {text}
    }}"""
    return parse_model(graph, CONSTANTS)


def walking(read, *, trips="T", before=""):
    """A loop that adds x_t, as `read` defines it, to its state."""
    return looping(f"""{before}
        h, ys = Loop({trips}, yes, h0) <body = b (int64 t, bool go, float[3] h)
                => (bool on, float[3] n, float[3] y) {{
            {read}
            sum = Add(h, x_t)
            n = Tanh(sum)
            y = Identity(n)
            on = Identity(go)
        }}>""")


def assert_is_one_scan_over_sequences(model, lengths=(2, 5, 12)):
    variant = Variant(model, floats(6, 3))
    body = variant.only("scan").regions[0]
    assert not {"gather", "scatter", "bounded"} & {node.op for node in body.walk()}
    assert all(value.dtype.is_float for value in body.inputs)
    for length in lengths:
        variant.assert_agrees_with_onnxruntime(floats(length, 3))
    Variant(model, floats(1, 3)).assert_agrees_with_onnxruntime(floats(1, 3))


@pytest.mark.parametrize(
    "read",
    [
        "x_t = Gather(x, t)",
        "last = Sub(T, one)  back = Sub(last, t)  x_t = Gather(x, back)",
        "flipped = Transpose(x)  x_t = Gather<axis=1>(flipped, t)",
        "a = Unsqueeze(t, first)  b = Add(a, one)  row = Slice(x, a, b)  x_t = Squeeze(row, first)",
        "rows = SplitToSequence<keepdims=0>(x)  x_t = SequenceAt(rows, t)",
    ],
    ids=["gather", "backward", "other axis", "slice", "sequence"],
)
def test_a_walk_along_an_axis_is_a_scan(read):
    assert_is_one_scan_over_sequences(walking(read))


def test_a_walk_in_chunks_is_a_scan():
    read = """at = Mul(t, two)  a = Unsqueeze(at, first)  b = Add(a, two)  rows = Slice(x, a, b)
        x_t = ReduceSum<keepdims=0>(rows, first)"""
    assert_is_one_scan_over_sequences(walking(read, trips="pairs", before="pairs = Div(T, two)"))


@pytest.mark.parametrize(
    ("read", "trips"),
    [
        (
            """a = Unsqueeze(t, first)  b = Add(a, two)  w = Slice(x, a, b)
            x_t = ReduceSum<keepdims=0>(w, first)""",
            "less",
        ),
        ("i = Mod(t, two)  x_t = Gather(x, i)", "T"),
        ("i = Sub(t, one)  x_t = Gather(x, i)", "T"),
        ("x_t = Cast<to=1>(t)", "T"),
        ("i = Min(t, two)  x_t = Gather(h, i)", "T"),
        (
            """late = Greater(t, zero)
            x_t = If(late) <then_branch = a () => (float[3] r) { i = Sub(t, one)  r = Gather(x, i) },
                            else_branch = b () => (float[3] r) { r = Neg(h) }>""",
            "T",
        ),
        (
            """row = Gather(x, t)
            x_t = Loop(two, yes, h) <body = c (int64 j, bool g, float[3] s) => (bool g2, float[3] s2) {
                k = Gather(row, j)  i = Mul(t, j)  other = Gather(x, i)  m = Mul(other, k)  s2 = Add(s, m)
                g2 = Identity(g) }>""",
            "T",
        ),
    ],
    ids=["windows", "modulo", "from the end", "as a value", "into a carry", "under a branch", "nested"],
)
def test_other_uses_of_the_counter_are_right(read, trips):
    variant = Variant(walking(read, trips=trips, before="less = Sub(T, one)"), floats(6, 3))
    for length in (3, 6, 11):
        variant.assert_agrees_with_onnxruntime(floats(length, 3))


def test_a_counter_and_a_limit_that_are_carried_and_compared_as_floats_give_a_scan():
    assert_is_one_scan_over_sequences(
        looping("""
        end = Cast<to=6>(T)
        i, e, h, ys = Loop("", yes, zero32, end, h0) <body = b (int64 t, bool go, int32 i, int32 e,
                float[3] h) => (bool on, int32 j, int32 e2, float[3] n, float[3] y) {
            x_t = Gather(x, i)  sum = Add(h, x_t)  n = Tanh(sum)  y = Identity(n)  e2 = Identity(e)
            j = Add(i, one32)  a = Cast<to=1>(j)  b = Cast<to=1>(e)  on = Less(a, b)
        }>""")
    )


@pytest.mark.parametrize(
    ("test", "trips"),
    [("on = Less(t, two)", 3), ("e = Equal(t, two)  on = Not(e)", 3), ("on = Less(t, zero)", 1)],
)
def test_the_earlier_of_the_limit_and_the_condition_ends_a_loop(test, trips):
    model = looping(
        f"""ys = Loop(T, yes) <body = b (int64 t, bool go) => (bool on, float[3] y) {{
            y = Gather(x, t)  {test}
        }}>""",
        outputs="float[] ys",
    )
    for x in map(floats, range(6), [3] * 6):
        Variant(model, x).assert_gives([x], [x[:trips]])


@pytest.mark.parametrize("test", ["Identity(go)", "Identity(yes)", "Constant<value = bool {1}>()"])
def test_a_loop_without_a_first_condition_is_a_scan_if_its_body_always_goes_on(test):
    assert_is_one_scan_over_sequences(
        looping(f"""h, ys = Loop(T, "", h0) <body = b (int64 t, bool go, float[3] h)
                => (bool on, float[3] n, float[3] y) {{
            x_t = Gather(x, t)  n = Add(h, x_t)  y = Identity(n)  on = {test}
        }}>""")
    )


@pytest.mark.parametrize("limit", ["T", '""'])
@pytest.mark.parametrize("outputs", ["float[] h", "float[] h, float[] ys"], ids=["native", "host"])
@pytest.mark.parametrize(
    "test",
    ["on = Less(t, two)", "on = Not(yes)", "top = ReduceMax<keepdims=0>(n)  on = Greater(top, tenth)"],
)
def test_a_loop_without_a_first_condition_stops_at_that_of_its_body(device, limit, outputs, test):
    yields = "ys" in outputs
    model = looping(
        f"""tenth = Constant<value = float {{0.1}}>()
        h {", ys" * yields} = Loop({limit}, "", h0) <body = b (int64 t, bool go, float[3] h)
                => (bool on, float[3] n {", float[3] y" * yields}) {{
            n = Mul(h, half)  y = Neg(n)  {test}
        }}>""",
        outputs=outputs,
    )
    compiled, peer = recurro.compile(model, device=device), onnxruntime_runner(model.SerializeToString())
    for feeds in ({"x": floats(length, 3)} for length in (9, 2)):
        assert_outputs_match(compiled.run(feeds), peer(feeds))


def test_a_loop_of_no_trips_keeps_its_carries():
    x = floats(0, 3)
    Variant(walking("x_t = Gather(x, t)"), x).assert_gives([x], [CONSTANTS["h0"], x])


@pytest.mark.parametrize(
    ("start", "kind", "append", "finish"),
    [
        ("SequenceEmpty()", "seq(float)", "SequenceInsert(s, row)", "ConcatFromSequence<axis=1>(all)"),
        ("Identity(x)", "float[?, 3]", "Concat<axis=0>(s, row)", "Identity(all)"),
    ],
    ids=["sequence", "concat"],
)
def test_what_a_loop_appends_becomes_a_yield(start, kind, append, finish):
    assert_is_one_scan_over_sequences(
        looping(f"""
        s0 = {start}
        h, all = Loop(T, yes, h0, s0) <body = b (int64 t, bool go, float[3] h, {kind} s)
                => (bool on, float[3] n, {kind} more) {{
            x_t = Gather(x, t)  n = Add(h, x_t)  row = Unsqueeze(n, first)  more = {append}  on = Identity(go)
        }}>
        ys = {finish}""")
    )


def test_a_store_at_the_counter_is_made_once_after_the_scan():
    model = looping("""
        h, ys = Loop(T, yes, h0, x) <body = b (int64 t, bool go, float[3] h, float[T, 3] s)
                => (bool on, float[3] n, float[T, 3] stored) {
            x_t = Gather(x, t)  n = Add(h, x_t)  i = Div(t, two)  at = Unsqueeze(i, first)
            stored = ScatterND(s, at, n)  on = Identity(go)
        }>""")
    variant = Variant(model, floats(6, 3))
    assert [node.op for node in variant.graph.walk()].count("scatter") == variant.ops.count("scatter") == 1
    variant.assert_agrees_with_onnxruntime(floats(9, 3))


def test_a_sequence_of_states_is_carried():
    assert_is_one_scan_over_sequences(
        looping("""
        s0 = SequenceConstruct(h0, h0)
        last = Loop(T, yes, s0) <body = b (int64 t, bool go, seq(float) s) => (bool on, seq(float) s2) {
            x_t = Gather(x, t)  a = SequenceAt(s, zero)  b = SequenceAt(s, one)  c = Add(b, x_t)
            s2 = SequenceConstruct(c, a)  on = Identity(go)
        }>
        h = SequenceAt(last, zero)  ys = SequenceAt(last, one)""")
    )


HALVING = """
    h, count {extra} = Loop("", yes, x, zero) <body = b (int64 t, bool go, float[T, 3] h, int64 k)
            => (bool on, float[T, 3] n, int64 k2 {declared}) {{
        n = Mul(h, half)  y = Identity(n)  k2 = Add(k, two)
        most = ReduceMax<keepdims=0>(n)  on = Greater(most, half)
    }}>"""


def test_a_loop_that_the_data_ends_is_a_while():
    model = looping(HALVING.format(extra="", declared=""), outputs="float[] h, int64 count")
    variant = Variant(model, floats(4, 3))
    assert "while" in variant.ops
    for scale in (0, 1, 1000):
        variant.assert_agrees_with_onnxruntime(floats(5, 3) * scale)


def test_outputs_whose_length_the_data_decides_are_still_right():
    model, x = (
        looping(HALVING.format(extra=", ys", declared=", float[T, 3] y")),
        np.full((2, 3), 3, np.float32),
    )
    with pytest.raises(NeedsDataError, match="length of its outputs"):
        Variant(model, x)
    got = recurro.compile(model, device="reference", fallback=False).run({"x": x})
    np.testing.assert_array_equal(got["ys"], [x / 2, x / 4, x / 8])


def test_a_size_that_grows_with_the_counter_needs_no_host():
    read = """a = Unsqueeze(t, first)  b = Add(a, one)  w = Slice(x, first, b)
        x_t = ReduceMax<keepdims=0, axes=[0]>(w)"""
    model, x = walking(read), floats(4, 3)
    Variant(model, x).assert_agrees_with_onnxruntime(x)
    h = CONSTANTS["h0"]
    for running in np.maximum.accumulate(x):
        h = np.tanh(h + running)
    got = recurro.compile(model, device="reference", fallback=False).run({"x": x})
    np.testing.assert_allclose(got["h"], h, rtol=1e-5)


def test_a_loop_that_cannot_end_is_refused():
    with pytest.raises(ModelError, match="does not end"):
        Variant(walking("x_t = Neg(h)", trips='""'), floats(4, 3))


def test_a_loop_of_no_trips_may_gather_from_an_empty_tensor(device):
    text = """g (float[T, 3] x, float[3] h) => (float[3] last, float[T, 3] sums) {
        shape = Shape(x)  trips = Gather(shape, zero)
        last, sums = Loop <body = b (int64 i, bool going, before) => (going, after, out) {
            half = Div(i, two)  row = Gather(x, half)  after = Add(before, row)  out = Identity(after)
        }> (trips, "", h)
    }"""
    model = recurro.compile(parse_model(text, {"zero": 0, "two": 2}), device=device, fallback=False)
    for steps in (0, 5, 0):
        got = model.run({"x": np.ones((steps, 3), np.float32), "h": np.zeros(3, np.float32)})
        assert (got["last"].tolist(), got["sums"].shape) == ([steps] * 3, (steps, 3))


FILLING = """g (float[T, 3] blank, int64 n) => (float[] h, float[] filled) {
    h, filled = Loop(n, yes, h0, blank) <body = b (int64 t, bool go, float[3] h, float[] rows)
            => (bool on, float[3] next, float[] more) {
        at = Reshape(t, corner)
        row = Unsqueeze(h, first)
        more = ScatterND <reduction = "add"> (rows, at, row)
        %s
        sum = Add(h, seen)
        next = Sigmoid(sum)
        %s
    }>
}"""
COUNTED, UNTIL_LARGE = "on = Identity(go)", "top = ReduceMax <keepdims = 0> (next) on = Less(top, far)"


@pytest.mark.parametrize("test", [COUNTED, UNTIL_LARGE], ids=["counted", "while"])
@pytest.mark.parametrize("read", ["more", "rows"])
def test_a_loop_that_fills_an_array_never_copies_it(native_device, test, read):
    stored = CONSTANTS | {"corner": [1, 1], "far": np.float32(9)}
    model = parse_model(FILLING % (f"seen = Gather({read}, t)", test), stored, opset=18)
    compiled, x = recurro.compile(model, device=native_device), floats(50, 3)
    feeds = {"blank": -x, "n": np.array(50)}
    h, filled = np.ones(3), -x.astype(float)
    for t in range(50):
        filled[t] += h
        h = 1 / (1 + np.exp(-h - (filled if read == "more" else -x)[t]))
    for _ in range(2):
        np.testing.assert_allclose(compiled.run(feeds)["filled"], filled, atol=1e-5)
    (text,) = inspection.graphs_after(compiled, feeds, ["simplify", "dead-code", "lower"])
    copies_in_the_loop = re.findall(r"(?m)^ +map \(\w+ < (150|3\*s0)\)", text)
    assert not copies_in_the_loop, text


def test_a_loop_that_the_data_ends_appends_to_a_sequence_without_passing_it_around(device):
    model = looping("""start = SequenceConstruct(h0)
        h, all = Loop(T, yes, h0, start) <body = b (int64 t, bool go, float[3] h, seq(float[]) before)
                => (bool on, float[3] n, seq(float[]) after) {
            n = Mul(h, half)
            after = SequenceInsert(before, n)
            low = ReduceMin <keepdims = 0> (x)
            top = ReduceMax <keepdims = 0> (n)
            on = Greater(top, low)
        }>
        ys = ConcatFromSequence <axis = 0, new_axis = 1> (all)""")
    compiled = recurro.compile(model, device=device, fallback=False)
    ys = compiled.run({"x": np.full((9, 3), 0.1, np.float32)})["ys"]
    np.testing.assert_array_equal(ys, np.repeat(0.5 ** np.arange(5)[:, None], 3, 1))
    engines = {node["op"]: node["engine"] for node in compiled.explain().to_dict()["nodes"]}
    assert engines["SequenceInsert"] == "folded"
