"""A model file is untrusted input. The plans' and the cache's part in that is tested beside their code."""

import re

import numpy as np
import onnx
import pytest

import recurro
from support.graphs import parse_model
from support.stress import campaign

X = np.ones(3, np.float32)
TERABYTE = [250 * 10**9]


def model_of(nodes, inputs="float[3] x", **stored):
    return parse_model(f"g ({inputs}) => (float[] y) {{ {nodes} }}", stored, opset=21)


def chain(first, step, count, last):
    """`step` takes `{0}` to `{1}`."""
    steps = (step.format(f"a{n}", f"a{n + 1}") for n in range(count))
    return " ".join([f"a0 = {first}", *steps, f"y = {last}(a{count})"])


def declaring_a_terabyte():
    model = model_of("y = Add(x, w)")
    model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=TERABYTE)
    return model


def nested(depth):
    model, arm = model_of("", yes=True), onnx.parser.parse_graph("arm () => (float[3] y) { y = Neg(x) }")
    graph = model.graph
    for _ in range(depth):
        node = graph.node.add(op_type="If", input=["yes"], output=["y"])
        node.attribute.add(name="else_branch", type=onnx.AttributeProto.GRAPH, g=arm)
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name="y")
    return model


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (declaring_a_terabyte, "is damaged"),
        (lambda: model_of("c = ConstantOfShape(s) y = ReduceSum(c)", s=TERABYTE), "limit of 64 GiB"),
        (lambda: model_of("y = Range(zero, end, one)", zero=0, end=10**11, one=1), "limit of 64 GiB"),
        (lambda: model_of("y = Expand(x, s)", s=[0, 2**40, 2**40, 3]), "limit of 1,099,511,627,776 elements"),
        (lambda: model_of("y = Reshape(x, s)", s=[1] * 70 + [3]), "limit of 32"),
        (lambda: model_of("y = LRN <size = 2000000001> (x)", "float[1, 3, 1] x"), "a window of"),
        (lambda: nested(1000), "limit of 32"),
        (lambda: nested(1000).SerializeToString(), "limit of 32"),
    ],
)
def test_a_model_past_a_limit_is_refused_before_any_call(model, words):
    with pytest.raises(recurro.ModelError, match=words):
        recurro.compile(model())


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_to_run_out_of_memory_is_one_of_recurros_errors(device):
    def trial(_):
        compiled = recurro.compile(model_of("y = Tile(x, s)", s=[10**9]), device=device)
        for _ in range(2):
            with pytest.raises(recurro.DeviceError, match="out of memory") as raised:
                compiled.run({"x": X})
            assert isinstance(raised.value, MemoryError)

    assert dict(campaign.outcomes(trial, [0])) == {0: campaign.RAN}


SHUFFLES = chain("Identity(x)", "t{1} = Transpose({0}) {1} = Reshape(t{1}, s)", 30, "Neg")
SQUARES = chain("Shape(x)", "m{1} = Mul({0}, {0}) {1} = Sub(m{1}, {0})", 40, "Sign")
SWELLING = {
    "divisions": (
        model_of(SHUFFLES, "float[4, 15] x", s=[4, 15]),
        np.arange(60, dtype=np.float32).reshape(4, 15),
    ),
    "formulas": (model_of(SQUARES, "float[n] x"), X[:2]),
    "concats": (model_of(chain("Identity(x)", "{1} = Concat <axis = 0> ({0}, {0})", 20, "ReduceSum")), X),
}


@pytest.mark.parametrize("name", SWELLING)
def test_what_doubles_at_each_node_does_not_double_the_work_of_compiling(name):
    def trial(_):
        model, x = SWELLING[name]
        own, reference = (recurro.compile(model, device=x).run for x in ("cpu", "reference"))
        np.testing.assert_array_equal(own({"x": x})["y"], reference({"x": x})["y"])

    assert dict(campaign.outcomes(trial, [0])) == {0: campaign.RAN}


def hostile_names():
    model = model_of("g = Gather(x, i) y = Tanh(g)", "float[n] x, int64[2] i")
    text = '"\\; */ EVIL{}\n#include <x> \x1b[2J'.format
    model.graph.name = model.producer_name = model.doc_string = text("")
    for value in (*model.graph.input, *model.graph.output):
        value.name = text(value.name)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = text("n")
    for node in model.graph.node:
        node.name, node.input[:], node.output[:] = (
            text(node.op_type),
            map(text, node.input),
            map(text, node.output),
        )
    return model, [{text("x"): np.ones(n, np.float32), text("i"): np.array([0, 1])} for n in (3, 4)]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_no_name_reaches_generated_code_and_no_index_goes_unchecked(device, request, monkeypatch):
    if device == "cuda":
        emulator = request.getfixturevalue("emulator")
        monkeypatch.setattr("recurro.engines.cuda.engine.open_device", lambda index: emulator)
    model, calls = hostile_names()
    compiled = recurro.compile(model, device=device)
    for feeds in calls:
        compiled.run(feeds)
    codes = [
        variant.compiled.code
        for segment, _ in compiled.core.runner.engine_segments()
        for variant in segment.cache.variants
    ]
    assert codes and all(code and not re.search("(?i)evil", code) for code in codes)
    assert "\x1b" not in str(compiled.explain())
    for wrong in (4, -5, 2**62):
        with pytest.raises(recurro.InputError, match="expected values from -4 to 3"):
            compiled.run(calls[1] | {compiled.inputs[1].name: np.array([0, wrong])})
            compiled.synchronize()
