"""Combined patterns leave less work, and agree with ONNX Runtime."""

import numpy as np
import pytest

import recurro
from recurro.api.inspection import graphs_after
from recurro.compiler.pipeline import DEFAULT_PASSES
from recurro.engines.reference import ReferenceEngine
from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.ops.array import cast, reduce
from recurro.passes.rules.combine import COMBINE
from support.compare import assert_outputs_match
from support.graphs import parse_model
from support.peer import onnxruntime_runner
from support.random_graphs import Draft

RNG = np.random.default_rng(0)
WEIGHTS = {
    "kernel": RNG.normal(size=(4, 2, 3)).astype("f"),
    "matrix": RNG.normal(size=(4, 4)).astype("f"),
    **{name: RNG.uniform(0.5, 2, 4).astype("f") for name in ("bias", "gain", "shift", "centre", "spread")},
    "amounts": [0, 0, 2, 0, 0, 1],
    "two": np.float32(2),
    "endless": np.float32([1, np.inf, 1, 1]),
}
CONV = "c = Conv <group = 2, pads = [1, 1]> (x, kernel, bias)"
NORM = "BatchNormalization(c, gain, shift, centre, spread)"


def model_of(body):
    used = {name: array for name, array in WEIGHTS.items() if name in body}
    return parse_model(f"g (float[N, 4, 4] x) => (float[?, ?, ?] y) {{ {body} }}", used)


def counts(body, *words):
    """How often the final IR has each word, once the model is seen to be right for two batch sizes."""
    proto = model_of(body)
    model, peer = (
        recurro.compile(proto, device="reference"),
        onnxruntime_runner(proto.SerializeToString()),
    )
    for batch in (2, 3):
        feeds = {"x": np.random.default_rng(batch).normal(size=(batch, 4, 4)).astype("f")}
        assert_outputs_match(model.run(feeds), peer(feeds))
    (text,) = graphs_after(model, feeds, DEFAULT_PASSES)
    return [text.count(word) for word in words]


def test_a_batch_norm_becomes_part_of_a_convolution():
    assert counts(f"{CONV} y = {NORM}", "conv(", "'mul'", "'add'") == [1, 0, 1]


def test_a_convolution_that_is_used_twice_is_not_done_twice():
    assert counts(f"{CONV} n = {NORM} y = Sub(n, c)", "conv(", "'mul'") == [1, 1]


def test_scales_and_shifts_become_part_of_a_product():
    body = "a = MatMul(x, matrix) b = Sub(a, centre) c = Div(b, spread) d = Mul(gain, c) y = Add(shift, d)"
    assert counts(body, "matmul(", "pointwise(") == [1, 1]


def test_an_infinite_scale_stays_out_of_the_weights():
    assert counts("a = MatMul(x, matrix) y = Mul(a, endless)", "'mul'") == [1]


@pytest.mark.parametrize(("value", "pads"), [("", 0), (", two", 1)])
def test_only_a_pad_of_zeros_becomes_part_of_a_convolution(value, pads):
    assert counts(f"p = Pad(x, amounts{value}) y = Conv <group = 2> (p, kernel)", "pad(") == [pads]


def test_a_decomposed_norm_divides_once_for_each_row():
    body = """m = ReduceMean <axes = [-1]> (x) d = Sub(x, m) s = Pow(d, two) v = ReduceMean <axes = [-1]> (s)
        r = Sqrt(v) y = Div(d, r)"""
    assert counts(body, "'pow'", "'mul'") == [0, 2]


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_the_log_of_a_softmax_does_not_underflow(dtype, device):
    graph = f"g ({dtype}[2, 2] x) => ({dtype}[2, 2] y) {{ p = Softmax(x) y = Log(p) }}"
    x = np.array([[0, -200], [1, 1]], "f" if dtype == "float" else "e")
    want = np.array([[0, -200], [-np.log(2)] * 2], x.dtype)
    assert_outputs_match(recurro.compile(parse_model(graph), device=device).run({"x": x}), {"y": want})


def test_a_count_is_divided_after_it_is_summed(device):
    text = "g (float[n, 8] x) => (float[] y) { s = MatMul(x, ones) q = Div(s, size) y = Floor(q) }"
    proto = parse_model(text, {"ones": np.ones((8, 4), np.float32), "size": np.float32(41)})
    x = np.random.default_rng(0).integers(100, size=(50, 8))
    x[:, 0] += -x.sum(axis=1) % 41
    got = recurro.compile(proto, device=device).run({"x": x.astype(np.float32)})["y"]
    np.testing.assert_array_equal(got[:, 0], x.sum(axis=1) // 41)


def test_equal_rows_are_multiplied_once():
    body = "s = Shape(x) e = Expand(bias, s) p = MatMul(e, x) y = Add(p, x)"
    assert counts(body, "1, 4] = matmul(") == [1]


def test_a_widened_operand_meets_weights_of_its_own_type_as_it_was():
    draft = Draft()
    x, w = (draft.input(*s, values=draft.rng.integers(-3, 4, s).astype(np.float16)) for s in ((3, 4), (4, 5)))
    graph = draft.builder.finish([draft.builder.emit(p.Matmul(), cast(x, DType.F32), w)])
    (node,) = COMBINE.apply(graph, draft.builder.guards).pruned().nodes
    assert (node.op, node.outputs[0].dtype) == ("matmul", DType.F32)
    assert [x.dtype for x in node.operands] == [DType.F16] * 2


def test_a_sum_of_outer_products_is_a_matrix_product():
    draft = Draft()
    x = reduce("add", draft.input(4, 1, 3, 5, 17) * draft.input(4, 18, 3, 5, 1), [0, 3])

    def combined(graph, guards):
        graph = COMBINE.apply(graph, guards).pruned()
        assert "reduce" not in {node.op for node in graph.nodes}
        return graph

    draft.check([x], ReferenceEngine(), rewrite=combined)
