"""Specialising folds shape arithmetic, unifies dims, pins integers, and blames the right party."""

import numpy as np
import pytest

from recurro.errors import InputError, ModelError, NeedsDataError, UnsupportedError
from recurro.frontends.onnx import import_model
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.ir.signature import Port
from recurro.ir.text import to_text
from recurro.passes.specialise import check_declared, specialise
from support.graphs import parse_model
from support.variants import Variant, floats


def test_shape_arithmetic_leaves_no_work():
    model = parse_model(
        """g (float[a, b, 6] x) => (float[] y) {
            s = Shape(x)  a = Gather(s, zero)  b = Gather(s, one)  n = Mul(a, b)  rows = Unsqueeze(n, axes)
            shape = Concat<axis=0>(rows, rest)  y = Reshape(x, shape)
        }""",
        {"zero": 0, "one": 1, "axes": [0], "rest": [2, -1]},
    )
    variant, x = Variant(model, floats(2, 3, 6)), floats(5, 4, 6)
    assert (variant.ops, variant.signature.guards) == (["reshape"], ())
    variant.assert_gives([x], [x.reshape(20, 2, 3)])


def test_dims_are_one_only_where_an_op_needs_it():
    model = parse_model("g (float[n, n] x, float[m] y) => (float[] z) { z = Add(x, y) }")
    variant = Variant(model, floats(3, 3), floats(3))
    assert len(variant.signature.symbols) == 2 and variant.signature.guards == ()
    assert variant.accepts(floats(4, 5), floats(5)) and not variant.accepts(floats(5, 4), floats(5))


def test_a_reshape_ties_the_dims_that_it_cancels():
    model = parse_model(
        """g (float[a, 8] x, float[b] y) => (float[] z) {
            s = Shape(y)  shape = Concat<axis=0>(s, rest)  z = Reshape(x, shape)
        }""",
        {"rest": [-1]},
    )
    variant = Variant(model, floats(3, 8), floats(3))
    assert variant.signature.outputs[0].shape == (*variant.signature.inputs[1].shape, 8)


COUNTING = (
    "g (int64 n, int64 k) => (int64[] y) { end = Add(n, one)  r = Range(one, end, one)  y = Mul(r, k) }"
)


def test_only_the_integers_that_shape_the_code_are_pinned():
    variant = Variant(parse_model(COUNTING, {"one": 1}), np.array(3), np.array(5))
    assert [port.values for port in variant.signature.inputs] == [(3,), None]
    variant.assert_gives([np.array(3), np.array(2)], [[2, 4, 6]])


def test_an_integer_given_as_a_symbol_stays_one():
    n = Symbol("n")
    ports = [Port("n", DType.I64, (), (n.dim,)), Port("k", DType.I64, ())]
    _, signature = specialise(import_model(parse_model(COUNTING, {"one": 1})), ports, {n: 3}, None)
    assert (signature.outputs[0].shape, signature.guards) == ((n.dim,), ())


def test_a_mask_is_not_pinned_for_the_sake_of_its_count():
    model = parse_model("g (bool[5] mask) => (int64[] y) { y = NonZero(mask) }")
    with pytest.raises(NeedsDataError):
        Variant(model, np.arange(5) > 2)


def test_a_size_from_floats_names_the_node_that_needs_it():
    model = parse_model("g (float[1] x) => (float[] y) { s = Cast<to=7>(x)  [fill] y = ConstantOfShape(s) }")
    with pytest.raises(NeedsDataError, match="ConstantOfShape node 'fill': shape must be known") as refusal:
        Variant(model, floats(1))
    assert [node.name for node in refusal.value.nodes] == ["fill"]


@pytest.mark.parametrize(("declared", "fault"), [("n", InputError), ("3", ModelError)])
def test_the_feeds_are_at_fault_only_if_they_chose_the_sizes(declared, fault):
    model = parse_model(f"g (float[{declared}] x) => (float[] y) {{ y = Add(x, w) }}", {"w": floats(4)})
    with pytest.raises(fault, match=r"Add node that gives 'y': shapes \[3\] and \[4\]"):
        Variant(model, floats(3))


def test_an_op_without_a_builder_is_refused_only_if_an_output_needs_it():
    graph = "g (float[2, 2] x) => (float[] {}) {{ y = Neg(x)  z = Det(x) }}"
    assert Variant(parse_model(graph.format("y")), floats(2, 2)).ops == ["pointwise"]
    with pytest.raises(UnsupportedError, match="no builder for Det"):
        Variant(parse_model(graph.format("z")), floats(2, 2))


def test_primitives_remember_their_source_nodes():
    model = parse_model("g (float[3] x) => (float[] y) { a = Identity(x)  b = Neg(a)  y = Exp(b) }")
    assert [node.sources for node in Variant(model, floats(3)).graph.nodes] == [{1}, {2}]


def test_the_trial_refuses_only_what_no_sizes_could_mend():
    graph = "g (float[n, 4] x) => (float[] y, float[] z) {{ y = Reshape(x, one_row)  z = MatMul(x, {}) }}"
    constants = {"one_row": [1, 4], "good": floats(4, 2), "bad": floats(5, 2)}
    check_declared(import_model(parse_model(graph.format("good"), constants)))
    with pytest.raises(ModelError, match="MatMul node that gives 'z'"):
        check_declared(import_model(parse_model(graph.format("bad"), constants)))


@pytest.mark.parametrize(("declared", "rows", "is_reused"), [(2, 2, True), (2, 3, False), ("n", 2, False)])
def test_the_trials_graph_serves_only_the_call_that_it_was_made_for(declared, rows, is_reused):
    graph = f"g (float[{declared}, 4] x) => (float[] y, int64[] z) {{ y = MatMul(x, w)  z = Shape(y) }}"
    source, ports = import_model(parse_model(graph, {"w": floats(4, 2)})), [Port("x", DType.F32, (rows, 4))]
    checked = check_declared(source)
    got, want = (specialise(source, ports, {}, None, checked=x) for x in ([checked] if checked else [], []))
    assert (got[0] is checked, to_text(got[0]), got[1]) == (is_reused, to_text(want[0]), want[1])
