"""A builder's signature is its op's spec."""

import onnx
import pytest

from recurro.errors import ModelError
from recurro.frontends.onnx.versions import NEWEST_OPSET
from recurro.ops import composites  # noqa: F401
from recurro.ops.composite import COMPOSITES


def test_the_spec_lists_operands_attributes_and_regions():
    gru, scan = COMPOSITES["gru"], COMPOSITES["scan"]
    assert [operand.optional for operand in gru.operands] == [False] * 3 + [True] * 3
    assert (gru.attributes["clip"].type, gru.attributes["clip"].default) == (float, None)
    assert scan.operands[0].variadic and scan.regions == ("body",)
    assert [name for name, spec in scan.attributes.items() if spec.required] == ["num_scan_inputs"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"axis": 0, "axes": 0}, "unknown attribute 'axes'"),
        ({}, "the attribute axis is missing"),
        ({"axis": "0"}, "attribute axis: expected an integer, got '0'"),
    ],
)
def test_attributes_are_checked_against_the_spec(given, cause):
    with pytest.raises(ModelError, match=cause):
        COMPOSITES["concat"].checked_attributes(given)


@pytest.mark.parametrize(
    ("present", "cause"), [([True, False], "shape is missing"), ([True] * 3, "at most 2")]
)
def test_operands_are_checked_against_the_spec(present, cause):
    with pytest.raises(ModelError, match=cause):
        COMPOSITES["reshape"].operand_specs(present)


@pytest.mark.parametrize(
    "spec", [s for s in COMPOSITES.values() if onnx.defs.has(s.onnx or "")], ids=lambda s: s.name
)
def test_a_builder_has_every_attribute_of_its_onnx_op_and_the_same_defaults(spec):
    schema = onnx.defs.get_schema(spec.onnx, spec.before - 1 if spec.before else NEWEST_OPSET)
    declared = {name.replace("_", ""): attribute for name, attribute in spec.attributes.items()}
    for name, theirs in schema.attributes.items():
        if name in spec.regions or (spec.name == "constant" and name != "value"):
            continue
        ours = declared[name.lower().replace("_", "")]
        if theirs.default_value.type in (
            onnx.AttributeProto.INT,
            onnx.AttributeProto.FLOAT,
        ) and ours.type in (int, float, bool):
            assert ours.default == pytest.approx(onnx.helper.get_attribute_value(theirs.default_value)), name
