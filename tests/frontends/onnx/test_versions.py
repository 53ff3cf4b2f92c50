"""Ops mean what they meant in the file's opset, and one without a builder is expanded from its body."""

import numpy as np
import pytest

from recurro.frontends.onnx import import_model
from recurro.ops.composite import DEFINED, FOREIGN, display_op, is_listed
from support.graphs import parse_model
from support.variants import Variant, floats

CONSTANTS = {"scales": np.float32([1, 1, 2, 1.5]), "places": [[[[1, 0]]]], "updates": floats(1, 1, 1, 2)}


def single(node, opset):
    return parse_model(f"g (float[1, 2, n, 4] x) => (float[] y) {{ {node} }}", CONSTANTS, opset=opset)


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, "y = Clip<min=-0.5, max=0.25>(x)"),
        (7, "y = Clip<max=0.25>(x)"),
        (7, "y = Pad<pads=[0, 0, 1, 0, 0, 0, 0, 2], value=3.0>(x)"),
        (7, "y = Slice<starts=[1], ends=[-1], axes=[2]>(x)"),
        (7, "y, i = TopK<k=2>(x)"),
        (7, "y = Dropout<ratio=0.3>(x)"),
        (7, 'y = Upsample<scales=[1.0, 1.0, 2.0, 3.0], mode="linear">(x)'),
        (9, "y = Upsample(x, scales)"),
        (9, "y = Scatter<axis=3>(x, places, updates)"),
        (10, "y = Resize(x, scales)"),
        (10, 'y = Resize<mode="linear">(x, scales)'),
        (11, "y = Softmax(x)"),
        (11, "y = Squeeze<axes=[0]>(x)"),
        (11, "y = Unsqueeze<axes=[-1]>(x)"),
        (11, "z, y = Split<axis=3, split=[1, 3]>(x)"),
        (12, "y = ReduceSum<axes=[1, 2]>(x)"),
        (13, "c = Constant<value_floats=[1.0, 2.0, 3.0, 4.0]>()  y = Mul(x, c)"),
        (17, "y = ReduceMean<axes=[2], keepdims=0>(x)"),
    ],
)
def test_an_old_form_keeps_its_meaning(opset, node):
    x = floats(1, 2, 5, 4)
    Variant(single(node, opset), x).assert_agrees_with_onnxruntime(x)


@pytest.mark.parametrize("scale", [0.6, 0.5, 0.75])
def test_the_resize_of_opset_10_picks_the_same_neighbours_when_it_shrinks(scale):
    model = parse_model(
        "g (float[1, 1, 8, 8] x) => (float[] y) { y = Resize(x, s) }",
        {"s": np.float32([1, 1, scale, 1.5])},
        opset=10,
    )
    Variant(model, floats(1, 1, 8, 8)).assert_agrees_with_onnxruntime(floats(1, 1, 8, 8))


def test_an_upgraded_node_is_listed_once_under_its_own_name():
    graph = import_model(single("y = Upsample<scales=[1.0, 1.0, 2.0, 2.0]>(x)", 7)).graph
    assert [display_op(node) for node in graph.nodes if is_listed(node)] == ["Upsample"]


def test_a_form_from_before_the_oldest_opset_is_left_to_the_safety_net():
    node = import_model(single("y = Add<broadcast=1>(x, x)", 6)).graph.nodes[-1]
    assert (node.op, node.attributes["reason"]) == (
        FOREIGN,
        "recurro has no builder for the form that Add has in opset 6",
    )


def test_a_body_that_depends_on_its_context_is_expanded():
    model = parse_model(
        'g (float[n, 4] x, int64[n] t) => (float y) { y = NegativeLogLikelihoodLoss<reduction="sum">(x, t) }'
    )
    assert import_model(model).graph.nodes[-1].op == DEFINED
    x, targets = floats(5, 4), np.array([0, 3, 1, 1, 2])
    Variant(model, x[:3], targets[:3]).assert_gives([x, targets], [-x[range(5), targets].sum()])
