"""A large state is updated where it lies, and every promise of streams and pools still holds."""

import copy
import gc
import re

import numpy as np
import pytest

import recurro
from recurro.cli import main
from support.c_programs import stepped
from support.graphs import parse_model
from support.interrupting import at_every_place
from support.linear_attention import attention_loop

HEADS, KEYS, VALUES = 3, 70, 101
PAIRS = {"s_next": "s", "last_next": "last"}
TABLES = np.random.default_rng(0).uniform(-0.15, 0.15, (2, 5, HEADS * VALUES)).astype(np.float32)
WEIGHTS = {"keys": TABLES[0, :, : HEADS * KEYS].copy(), "values": TABLES[1], "beta": np.float32([[[0.9]]])}


def language_model(steps=1):
    """Each token's key is written with the value of the token before it."""
    return parse_model(
        f"""g (int64[1, {steps}] token, float[1, {HEADS}, {KEYS}, {VALUES}] s,
               float[1, 1, {HEADS * VALUES}] last)
            => (float[1, {steps}, {HEADS * VALUES}] y, float[] s_next, float[] last_next) {{
            k = Gather(keys, token)
            v = Gather(values, token)
            shifted = Concat <axis = 1> (last, v)
            earlier = Slice(shifted, first, end, time)
            last_next = Slice(shifted, end, far, time)
            lengths = Shape <start = 0, end = 2> (k)
            shape = Concat <axis = 0> (lengths, time)
            rates = Expand(beta, shape)
            y, s_next = LinearAttention
                <q_num_heads = {HEADS}, kv_num_heads = {HEADS}, update_rule = "delta">
                (k, k, earlier, s, "", rates)
        }}""",
        WEIGHTS | {"first": [0], "end": [-1], "far": [1 << 30], "time": [1]},
        opset=27,
    )


def expected(tokens):
    """The outputs, and the last matrix."""
    k, v = WEIGHTS["keys"][None, tokens], WEIGHTS["values"][None, tokens]
    earlier = np.concatenate([0 * v[:, :1], v[:, :-1]], 1)
    rates = np.full((1, len(tokens), 1), 0.9)
    y, state, _ = attention_loop(k, k, earlier, beta=rates, queries=HEADS, heads=HEADS)
    return y[0], state


def assert_close(got, wanted):
    np.testing.assert_allclose(np.reshape(got, np.shape(wanted)), wanted, atol=1e-6)


def pushed(stream, *tokens):
    return [stream.push({"token": np.int64([[token]])})["y"] for token in tokens]


def array_of(stream, name="s"):
    return stream._position[0][name]


@pytest.fixture(scope="module")
def model():
    return recurro.compile(language_model(), threads=2)


def test_a_stream_updates_a_large_state_where_it_lies_and_no_array_of_the_user(model):
    stream, (y, last) = (
        model.stream(PAIRS, initial={"s": np.zeros((1, HEADS, KEYS, VALUES), "f")}),
        expected([1, 2, 3, 4]),
    )
    first = pushed(stream, 1, 2)
    own, seen, twin = array_of(stream), stream.state, copy.copy(stream)
    assert_close([*first, *pushed(stream, 3, 4)], y)
    assert array_of(stream) is own
    assert_close(stream.state["s"], last)
    assert_close([seen["s"], twin.state["s"]], [expected([1, 2])[1]] * 2)
    stream.state = seen
    assert_close(pushed(stream, 3, 4), y[2:])
    assert_close(seen["s"], expected([1, 2])[1])
    stream.reset()
    assert_close(pushed(stream, 1, 2), y[:2])


def test_the_code_that_takes_a_prompt_then_takes_each_token_in_place():
    model = recurro.compile(language_model("t"), shapes={"token": (1, "t")})
    stream, (y, last) = model.stream(PAIRS), expected([1, 2, 3, 4, 0, 1, 2])
    prompt = stream.push({"token": np.int64([[1, 2, 3]])})["y"][0]
    own = array_of(stream)
    assert_close([*prompt, *np.reshape(pushed(stream, 4, 0), (2, -1))], y[:5])
    assert array_of(stream) is own and len(model.core.runner.executables()) == 1
    assert_close(stream.push({"token": np.int64([[1, 2]])})["y"], y[5:])
    assert_close(stream.state["s"], last)


def test_a_pool_updates_its_streams_where_they_lie_unless_one_has_a_bad_token(model):
    pool = model.pool(3, PAIRS)
    first, second, late = (pool.open() for _ in range(3))

    def push(ids, *tokens):
        return pool.push(ids, {"token": np.int64(tokens).reshape(-1, 1, 1)})["y"]

    push([first, second], 1, 2)
    rows = pool._slots.rows.copy()
    with pytest.raises(recurro.InputError, match="5"):
        push([first, second], 3, 5)
    assert_close(push([second, late, first], 4, 3, 3), [expected(x)[0][-1] for x in ([2, 4], [3], [1, 3])])
    assert pool._slots.rows[:2].tolist() == rows[:2].tolist()
    assert_close(pool.state(first)["s"], expected([1, 3])[1])
    assert not pool.state(pool.close(late) or pool.open())["s"].any()


@pytest.mark.plain_compiling
@pytest.mark.parametrize("kind", ["stream", "pool"])
def test_a_push_in_place_that_is_interrupted_has_changed_nothing(model, kind):
    stream, pool = model.stream(PAIRS), model.pool(1, PAIRS)
    ids, frame = [pool.open()], {"token": np.int64([[3]])}
    frames = {"token": frame["token"][None]}
    push = (lambda: stream.push(frame)) if kind == "stream" else (lambda: pool.push(ids, frames))
    push(), push()
    gc.disable()
    try:
        for place in at_every_place(lambda: push):
            state = stream.state if kind == "stream" else pool.state(ids[0])
            np.testing.assert_allclose(state["s"], expected([3, 3])[1], atol=1e-6, err_msg=place)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("nodes", "following"),
    [
        ("y = Gather(x, i) t = Transpose(s) s_next = Add(t, x)", lambda s, x: s.T + x),
        (
            "s_next = Add(s, x) t = ReduceSum(s_next) n = Cast <to = 7> (t) j = Mul(n, i) y = Gather(x, j)",
            np.add,
        ),
    ],
    ids=["it moves its elements", "a check comes after it"],
)
def test_a_state_stays_whole_where_its_step_does_not_allow_that(nodes, following):
    graph = f"g (float[90] x, int64 i, float[90, 90] s) => (float[] y, float[90, 90] s_next) {{ {nodes} }}"
    stream, state = recurro.compile(parse_model(graph)).stream({"s_next": "s"}), np.zeros((90, 90), "f")
    for x in np.arange(270, dtype="f").reshape(3, 90):
        stream.push({"x": x, "i": np.array(0)})
        state = following(state, x)
    with pytest.raises(recurro.InputError):
        stream.push({"x": x, "i": np.array(100)})
    np.testing.assert_array_equal(stream.state["s"], state)


def test_an_object_for_c_has_no_second_copy_of_a_large_state(tmp_path):
    (tmp_path / "net.onnx").write_bytes(language_model().SerializeToString())
    states = (f"--state={y}={x}" for y, x in PAIRS.items())
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "compile",
                str(tmp_path / "net.onnx"),
                "--emit=object",
                "--name=net",
                "-o",
                str(tmp_path),
                *states,
            ]
        )
    sizes = dict(re.findall(r"NET_(\w+)_BYTES (\d+)", (tmp_path / "net.h").read_text()))
    assert int(sizes["SCRATCH"]) < int(sizes["STATE"]) / 8
    y, _ = expected([1, 2, 3])
    statuses, outputs = stepped(tmp_path, [{"token": np.int64(x)} for x in (1, 2, 9, 3)], {"y": y[0]})
    assert [status > 0 for status in statuses] == [False, False, True, False]
    assert_close(outputs["y"][[0, 1, 3]], y)


def test_a_call_takes_the_memory_of_states_that_were_dropped_and_of_no_other():
    graph = "g (float[200, 200] a, float[200, 200] b) => (float[] x, float[] y) { x = Add(a, b) y = Neg(a) }"
    model, ones = recurro.compile(parse_model(graph)), np.ones((200, 200), "f")

    def run(number):
        return model.run({"a": ones * number, "b": ones})["x"]

    run(0)
    view, whole = run(1)[3:].T[::2], run(2)
    address = run(3).ctypes.data
    assert [run(n).ctypes.data for n in (4, 5)] == [address] * 2
    assert (view == 2).all() and (whole == 3).all() and whole.flags.carray
