"""The random ops have the right distributions, and draw anew in each call, trip, node, frame and stream."""

import math
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import recurro
from recurro.api import inspection
from recurro.api.model import with_own_draws
from recurro.api.shipping import object_of
from recurro.compiler.devices import Engines
from recurro.compiler.options import Options
from recurro.compiler.pipeline import generate
from recurro.engines.cpu.machine.target import named_target
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ir.signature import Port, Signature
from recurro.ops.builder import Builder
from recurro.ops.primitives import Philox
from support.graphs import parse_model

X = {"x": np.zeros(6, np.float32)}
NOISE = "g (float[6] x) => (float[6] y) { y = RandomNormalLike %s (x) }"
SEEDED, UNSEEDED = NOISE % "<seed = 3.0>", NOISE % ""
#: Random123's known answers for philox4x32 with 10 rounds: the counter, the key and the result.
KNOWN_ANSWERS = """
    00000000 00000000 00000000 00000000  00000000 00000000  6627e8d5 e169c58d bc57ac4c 9b00dbd8
    ffffffff ffffffff ffffffff ffffffff  ffffffff ffffffff  408f276d 41c83b0e a20bc7c6 6d5451fd
    243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  d16cfe09 94fdcceb 5001e420 24126ea1"""


def compiled(graph, weights=None, *, opset=18, **options):
    return recurro.compile(parse_model(graph, weights, opset=opset), fallback=False, **options)


def sequence(model, count=4):
    return np.stack([model.run(X)["y"] for _ in range(count)])


def assert_all_differ(*arrays):
    numbers = np.concatenate([np.ravel(x) for x in arrays])
    assert len(np.unique(numbers)) == len(numbers) > 1


def assert_follows(samples, cdf):
    """Kolmogorov and Smirnov's test, which a right distribution fails once in a million times."""
    ordered = np.sort(samples.astype(float).ravel())
    gaps = np.abs(cdf(ordered) - np.arange(len(ordered)) / len(ordered))
    assert gaps.max() < 2.7 / math.sqrt(len(ordered))


def test_philox_gives_its_known_answers(any_device):
    words = np.array([int(word, 16) for word in KNOWN_ANSWERS.split()], "<u4").reshape(3, 10)
    low, high, key, *answers = (np.tile(x, 7) for x in words.view("<u8").T)
    builder = Builder(Guards())
    inputs = [builder.input(TensorType(DType.U64, (21,))) for _ in range(3)]
    graph = builder.finish([builder.emit(Philox(half), *inputs) for half in (0, 1)])
    ports = tuple(Port(name, DType.U64, (21,)) for name in "abcde")
    engine = Engines(Options(any_device, None, None, {}, (), False)).open()
    executable = generate(graph, Signature(ports[:3], ports[3:]), engine).executable
    np.testing.assert_array_equal(executable.run([key, low, high], {}, [None, None], None), answers)


@pytest.mark.parametrize(("dtype", "code"), [("float32", 1), ("float16", 10), ("float64", 11)])
def test_uniform_and_normal_numbers_have_their_distributions(device, dtype, code):
    graph = f"""g (int32[n, 100] x) => (a, b, c, d) {{
        a = RandomUniform <dtype = {code}, low = -2.0, high = 6.0, shape = [200, 100], seed = 1.0> ()
        b = RandomUniformLike <dtype = {code}, seed = 1.0> (x)
        c = RandomNormal <dtype = {code}, mean = 1.0, scale = 3.0, shape = [20000], seed = 0.0> ()
        d = RandomNormalLike <seed = 2.0> (a)
    }}"""
    a, b, c, d = compiled(graph, device=device).run({"x": np.zeros((201, 100), np.int32)}).values()
    assert [(y.dtype, y.size) for y in (a, b, c, d)] == [(dtype, n) for n in (20000, 20100, 20000, 20000)]
    assert a.min() >= -2 and a.max() < 6 and b.min() >= 0 and b.max() < 1
    normal = np.vectorize(lambda z: math.erfc(-z / math.sqrt(2)) / 2)
    assert_follows(a, lambda x: (x + 2) / 8)
    assert_follows(b, lambda x: x)
    assert_follows(c, lambda x: normal((x - 1) / 3))
    assert_follows(d, normal)
    assert abs(np.corrcoef(a.ravel(), b.ravel()[:20000])[0, 1]) < 0.04
    assert abs(np.corrcoef(c[1:], c[:-1])[0, 1]) < 0.04


def test_bernoulli_gives_one_with_the_given_probability(device):
    model = compiled("g (float[4, n] p) => (y) { y = Bernoulli <dtype = 9, seed = 1.0> (p) }", device=device)
    y = model.run({"p": np.float32([[0], [0.1], [0.75], [1]]).repeat(10000, 1)})["y"]
    assert y.dtype == bool and not y[0].any() and y[3].all()
    np.testing.assert_allclose(y[1:3].mean(1), [0.1, 0.75], atol=0.02)


@pytest.mark.parametrize(("dtype", "attribute"), [("int32", ""), ("int64", ", dtype = 7")])
def test_multinomial_draws_classes_by_their_logits(device, dtype, attribute):
    graph = (
        f"g (float[n, k] x) => (y) {{ y = Multinomial <sample_size = 10000, seed = 1.0 {attribute}> (x) }}"
    )
    odds = np.float32([[0.1, 0.2, 0.3, 0.4], [0, 0.5, 0.5, 0], [0, 0, 0, 1]])
    with np.errstate(divide="ignore"):
        y = compiled(graph, device=device).run({"x": np.log(odds) + np.float32([[500], [-500], [0]])})["y"]
    assert (y.dtype, y.shape) == (dtype, (3, 10000))
    found = np.stack([np.bincount(row, minlength=4) for row in y]) / 10000
    np.testing.assert_allclose(found, odds, atol=0.02)
    assert not found[odds == 0].any()


def test_dropout_in_training_mode_drops_and_scales(device):
    graph = "g (float[n] x, float r, bool on) => (y, kept) { y, kept = Dropout <seed = 5> (x, r, on) }"
    model, x = compiled(graph, device=device), np.arange(1, 10001, dtype=np.float32)
    for ratio, is_on in [(0.25, True), (0.6, True), (0, True), (0.25, False)]:
        y, kept = model.run({"x": x, "r": np.array(ratio, "f"), "on": np.array(is_on)}).values()
        assert kept.mean() == pytest.approx(1 - ratio * is_on, abs=0.02 * ratio * is_on)
        np.testing.assert_allclose(y, x * kept / (1 - ratio * is_on), rtol=1e-6)
    with pytest.raises(recurro.InputError, match="ratio"):
        model.run({"x": x, "r": np.array(1, "f"), "on": np.array(True)})


def test_a_model_that_cannot_draw_has_no_key():
    graph = """g (float[6] x, bool c) => (y) {
        unused = RandomNormalLike(x)
        y = If(c) <then_branch = a () => (p) { p = Dropout(x, half, off) },
                   else_branch = b () => (q) { q = Dropout(x) }>
    }"""
    model = compiled(graph, {"half": np.float32(0.5), "off": False}, device="reference")
    np.testing.assert_array_equal(model.run({"x": X["x"] + 1, "c": np.array(True)})["y"], 1)
    assert [len(x.signature.inputs) for x in model.core.runner.executables()] == [2]


def test_a_seed_starts_one_sequence_on_every_engine(any_device):
    model = compiled(SEEDED, device=any_device)
    assert [info.name for info in model.inputs] == ["x"]
    model.explain(), model.prepare(X)
    drawn = sequence(model)
    assert_all_differ(drawn, sequence(compiled(SEEDED.replace("3.0", "3.5"), device="reference")))
    np.testing.assert_allclose(drawn, sequence(compiled(SEEDED, device="reference")), atol=1e-5)


def test_models_without_a_seed_differ(cache, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(parse_model(UNSEEDED).SerializeToString())
    assert_all_differ(*(sequence(recurro.compile(path)) for _ in range(3)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forks_of_a_model_without_a_seed_differ():
    model, drawn = compiled(UNSEEDED), []
    model.run(X)
    for _ in range(2):
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(writing, sequence(model).tobytes())
            finally:
                os._exit(0)
        os.close(writing)
        os.waitpid(child, 0)
        with os.fdopen(reading, "rb") as pipe:
            drawn.append(np.frombuffer(pipe.read(), np.float32).reshape(4, 6))
    assert_all_differ(*drawn, sequence(model))


def test_plans_pickles_and_the_cache_start_the_sequence_again(cache, tmp_path, compilations):
    (path := tmp_path / "m.onnx").write_bytes(parse_model(SEEDED).SerializeToString())
    model = recurro.compile(path)
    want = sequence(model)
    model.save(tmp_path / "plan")
    assert compilations() == 1
    loaded = recurro.load(tmp_path / "plan", trusted=True, jit=False)
    for copy in (loaded, pickle.loads(pickle.dumps(model)), recurro.compile(path), with_own_draws(model)):
        np.testing.assert_array_equal(sequence(copy), want)
    assert compilations() == 0


def test_threads_share_the_sequence_out():
    model = compiled(SEEDED)
    with ThreadPoolExecutor(4) as pool:
        drawn = np.concatenate(list(pool.map(lambda _: sequence(model, 50), range(4))))
    assert sorted(drawn.tolist()) == sorted(sequence(with_own_draws(model), 200).tolist())


def test_a_buffer_to_fill_takes_the_same_sequence():
    model, y = compiled(SEEDED), np.zeros((4, 6), np.float32)
    for row in y:
        model.run(X, out={"y": row})
    np.testing.assert_array_equal(y, sequence(with_own_draws(model)))


DRAW = "n = RandomUniform <shape = [6], dtype = 11, seed = 1.0> ()"
TRIPS = f'Loop(three, "") <body = b (int64 i, bool go) => (go, n) {{ {DRAW} }}>'
BODIES = {
    "nodes": f"{DRAW} {DRAW.replace('n =', 'm =')} y = Concat <axis = 0> (n, m)",
    "loop": f"y = {TRIPS}",
    "while": f"""c = Cast <to = 11> (x)  flat = Reshape(c, all)  count = ArgMax <keepdims = 0> (flat)
        y, z = Loop(count, "", zeros, zeros) <body = b (int64 i, bool go, a, b) => (go, s, a) {{
            {DRAW} s = Sub(n, a) }}>""",
    "host loop": f"""y = Loop(three, "", none) <body = b (int64 i, bool go, old) => (on, new) {{
        {DRAW} new = Concat <axis = 0> (n, old)  on = Identity(go) }}>""",
    "scan": f"""y = Scan(x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        body = b (r) => (n) {{ {DRAW} }}>""",
    "nested": f"y = Scan(x) <num_scan_inputs = 1, body = c (r) => (z) {{ z = {TRIPS} }}>",
    "branch in a loop": f"""y = Loop(three, "") <body = b (int64 i, bool go) => (go, z) {{
        late = Cast <to = 9> (i)
        z = If(late) <then_branch = p () => (n) {{ {DRAW} }}, else_branch = q () => (n) {{ {DRAW} }}> }}>""",
    "map": f"""s = SplitToSequence(x)  m = SequenceMap(s) <body = b (r) => (n) {{ {DRAW} }}>
        y = ConcatFromSequence <axis = 0> (m)""",
}
STORED = {"three": 3, "all": [-1], "zeros": np.zeros(6), "none": np.zeros(0)}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_each_node_and_each_trip_draws_anew(device, body):
    graph, feeds = f"g (float[2, 4] x) => (y) {{ {body} }}", {"x": np.arange(8, dtype="f").reshape(2, 4)}
    model, twin = (compiled(graph, STORED, device=where) for where in (device, "reference"))
    first, second = (model.run(feeds)["y"] for _ in range(2))
    assert_all_differ(first, second)
    np.testing.assert_allclose(first, twin.run(feeds)["y"], atol=1e-12)


def test_bodies_that_the_host_drives_draw_anew():
    graph = f"""g (seq(float[]) s) => (seq(double[]) y) {{
        y = SequenceMap(s) <body = b (r) => (z) {{
            z = Scan(r) <num_scan_inputs = 1, body = c (e) => (m) {{
                {DRAW} at = NonZero(e)  size = Size(at)
                times = Reshape(size, all)  m = Tile(n, times) }}> }}>
    }}"""
    y = compiled(graph, STORED, device="reference").run({"s": [np.ones((n, 1), "f") for n in (2, 3, 2)]})["y"]
    assert [x.shape for x in y] == [(2, 6), (3, 6), (2, 6)]
    assert_all_differ(*y)


def test_each_row_of_an_old_scan_draws_anew():
    graph = f"""g (float[2, 3, 1] x) => (y) {{
        y = Scan("", x) <num_scan_inputs = 1, body = b (r) => (n) {{ {DRAW} }}>
    }}"""
    y = compiled(graph, opset=8).run({"x": np.zeros((2, 3, 1), "f")})["y"]
    assert y.shape == (2, 3, 6)
    assert_all_differ(y)


def test_a_draw_that_chooses_a_branch_or_a_size_compiles_no_code_for_each_key(compilations):
    graph = """g (float p) => (y, z) {
        c = Bernoulli <dtype = 9, seed = 1.0> (p)
        y = If(c) <then_branch = a () => (u) { u = Neg(p) }, else_branch = b () => (v) { v = Abs(p) }>
        count = Cast <to = 7> (c)  z = Range(zero, count, one)
    }"""
    model = compiled(graph, {"zero": 0, "one": 1})
    results = [model.run({"p": np.array(0.5, "f")}) for _ in range(30)]
    assert {(float(x["y"]), len(x["z"])) for x in results} == {(-0.5, 1), (0.5, 0)}
    assert compilations() <= 3


WALK = """g (float[1, 6] x, float[1, 6] h) => (float[1, 6] y, float[1, 6] next) {
    y = RandomNormalLike <seed = 1.0> (h)
    step = Add(x, y)
    next = Add(h, step)
}"""


@pytest.mark.filterwarnings("error")
def test_many_frames_and_many_streams_draw_what_single_pushes_would(any_device):
    model, frames = compiled(WALK, device=any_device), np.zeros((5, 1, 6), np.float32)
    single, many = (with_own_draws(model).stream({"next": "h"}) for _ in range(2))
    want = np.stack([single.push({"x": x})["y"] for x in (*frames, *frames)])
    assert_all_differ(want)
    got = np.concatenate([many.push_many({"x": frames})["y"] for _ in range(2)])
    np.testing.assert_allclose(got, want, atol=1e-5)
    np.testing.assert_allclose(many.state["h"], want.sum(0), atol=1e-5)
    pool = model.pool(5, {"next": "h"})
    ids = [pool.open() for _ in frames]
    ticks = [pool.push(ids, {"x": frames})["y"] for _ in range(2)]
    np.testing.assert_allclose(np.concatenate(ticks), want, atol=1e-5)
    np.testing.assert_allclose(pool.state(ids[2])["h"], want[2] + want[7], atol=1e-5)


def test_checking_and_quantizing_do_not_take_the_noise_for_an_error():
    graph = (
        "g (float[1, 6] x) => (float[1, 6] y) { p = MatMul(x, W)  n = RandomNormalLike(p)  y = Add(p, n) }"
    )
    rng = np.random.default_rng(0)
    proto = parse_model(graph, {"W": rng.standard_normal((6, 6), np.float32)})
    model, feeds = recurro.compile(proto), [{"x": x} for x in rng.standard_normal((9, 1, 6), np.float32)]
    want = inspection.twin_of(model, **inspection.ON_REFERENCE).run(feeds[0])["y"]
    np.testing.assert_allclose(model.run(feeds[0])["y"], want, atol=1e-5)
    small = recurro.quantize(proto, feeds, verbose=False)
    assert "DequantizeLinear" in {node.op_type for node in small.graph.node}


def test_an_object_for_c_is_refused_by_name():
    target = named_target("x86-64", None)
    with pytest.raises(recurro.UnsupportedError, match=r"RandomNormalLike node .* is random"):
        object_of(compiled(SEEDED), X, fixed=(), made_up=(), states={}, target=target, name="net")


def test_a_plan_in_which_they_went_through_the_safety_net_still_runs():
    model = recurro.load(Path(__file__).parents[3] / "plan/saved/safety-net-1.rcr")
    negated, noise = model.run({"s": [np.float32([1, 2]), np.float32([3])], "n": np.array(4)}).values()
    assert ([x.tolist() for x in negated], noise.shape) == ([[-1, -2], [-3]], (4, 3))
    assert_all_differ(noise)
