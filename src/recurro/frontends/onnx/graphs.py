"""Translates ONNX's graphs, node by node, into source graphs."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.defs import OpSchema

from recurro.errors import ModelError, PlanError, UnsupportedError
from recurro.frontends.onnx.functions import (
    Functions,
    bound_nodes,
    callee,
    domain_of,
    has_body,
    opsets_of,
    parsed_functions,
    standard_body,
    stored_form,
    stored_node,
)
from recurro.frontends.onnx.structure import captured_names, check_nesting, in_order, label, subgraphs
from recurro.frontends.onnx.tensors import attribute_value, numpy_dtype, text, to_array, to_dense
from recurro.frontends.onnx.versions import NEWEST_OPSET, OLDEST_OPSET, Draft, Input, LikeFirst, upgrade
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph, ItemType, Node, Origin, Value, add_node
from recurro.ops import composites as _registers_the_builders  # noqa: F401
from recurro.ops.composite import COMPOSITES, DEFINED, FOREIGN, Composite

STATE_SCALE, STATE_ZERO_POINT = "recurro.state_scale", "recurro.state_zero_point"
_HINTS: Mapping[str, tuple[str, type]] = {
    STATE_SCALE: ("state_scale", float),
    STATE_ZERO_POINT: ("state_zero_point", int),
}
_NARROW = (onnx.TensorProto.INT4, onnx.TensorProto.UINT4, onnx.TensorProto.INT2, onnx.TensorProto.UINT2)
#: The ops that are given stored integers of 2 or 4 bits as int8, each with the position of its zero point.
_DEQUANTIZING = {"dequantize": 2, "gather_block_quantized": 3}


#: Nodes that have equal tensors of up to so many elements as attributes share one array.
_MOST_SHARED = 64
_TENSOR = onnx.AttributeProto.TENSOR
_LARGE_KINDS = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.SPARSE_TENSOR)


class _Form(NamedTuple):
    """What a node becomes, whichever values it reads. An unrolled loop has many nodes of few forms."""

    op: str
    #: A number stands for the node's own input at that position.
    inputs: Sequence[int | Input]
    attributes: Mapping[str, Any]
    graphs: Sequence[onnx.GraphProto]
    sized_by: str | None
    has_subgraphs: bool


class _ImportedOrigin(Origin):
    def body(self, types: Sequence[ItemType]) -> IRGraph:
        return defined_body(self, types)


def defined_body(origin: Origin, types: Sequence[ItemType]) -> IRGraph:
    """The function body that ONNX gives a node, for inputs of these types."""
    call = stored_node(origin)
    schema = _schema(call, origin.opsets)
    if schema is None or not has_body(schema):
        raise PlanError(f"the plan is malformed: ONNX defines no body for its {label(call)}")
    if not {"", *origin.names}.issuperset(call.input):
        raise PlanError(f"the plan is malformed: its {label(call)} lacks an input")
    function = standard_body(schema, call, origin.opsets[schema.domain], types[: len(call.input)])
    inputs = [Value(name=name) for name in origin.names if name]
    scope = Translator(
        parsed_functions(origin.functions), {**origin.opsets, **opsets_of(function.opset_import)}
    )
    scope.values.update((value.name, value) for value in inputs)
    scope.inline(function, call)
    outputs = tuple(scope.values[name] for name in call.output if name)
    return IRGraph(tuple(inputs), tuple(scope.nodes), outputs)


def translated_again(node: Node) -> list[Node]:
    """The nodes that a node's ONNX form becomes today. They have its operands and its results."""
    origin = node.origin
    assert origin is not None
    proto, scope = stored_form(node), Translator(parsed_functions(origin.functions), origin.opsets)
    scope.values.update((name, x) for name, x in zip(origin.names, node.inputs, strict=True) if name and x)
    try:
        scope._run([proto], ())
    except (ModelError, UnsupportedError) as error:
        raise PlanError(f"the plan is malformed: {error}") from None
    if callee(proto) in scope.functions:
        raise PlanError(f"the plan is malformed: its {label(proto)} calls a function")
    return [*scope.nodes[:-1], replace(scope.nodes[-1], name=node.name, outputs=node.outputs)]


@dataclass
class Translator:
    """One scope of names, and the nodes made in it."""

    functions: Functions
    opsets: Mapping[str, int]
    depth: int = 0
    prefix: str = ""
    values: dict[str, Value] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    #: The stored tensors of integers narrower than a byte that no feed may replace.
    narrow: dict[str, Array] = field(default_factory=dict)
    _forms: dict[Hashable, _Form] = field(default_factory=dict)

    def graph(self, proto: onnx.GraphProto, inputs: Sequence[str], apart: Mapping[int, Array]) -> IRGraph:
        """`inputs` names the graph's own inputs, then the values that it captures.

        `apart` has the elements of some initializers, by their positions.
        """
        values = tuple(Value(name=text(name)) for name in inputs)
        self.values.update(reversed(list(zip(inputs, values, strict=True))))
        for position, tensor in enumerate(proto.initializer):
            array = apart[position] if position in apart else to_array(tensor)
            self.values[tensor.name] = self._constant(array, text(tensor.name))
            if tensor.data_type in _NARROW and all(value.name != tensor.name for value in proto.input):
                self.narrow[tensor.name] = array
        for sparse in proto.sparse_initializer:
            self.values[sparse.values.name] = self._constant(to_dense(sparse), text(sparse.values.name))
        outputs = self._run(proto.node, [output.name for output in proto.output])
        return IRGraph(values, tuple(self.nodes), outputs)

    def inline(self, function: onnx.FunctionProto, call: onnx.NodeProto) -> None:
        check_nesting(self.depth + 1)
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ModelError(f"{label(call)} has more inputs or outputs than its function")
        opsets = {**self.opsets, **opsets_of(function.opset_import)}
        prefix = f"{self.prefix}{text(call.name or call.op_type)}/"
        inner = Translator(self.functions, opsets, self.depth + 1, prefix, nodes=self.nodes)
        given = zip(function.input, call.input, strict=False)
        inner.values.update((own, self.values[name]) for own, name in given if name)
        wanted = {name: own for own, name in zip(function.output, call.output, strict=False) if name}
        self.values.update(zip(wanted, inner._run(bound_nodes(function, call), wanted.values()), strict=True))

    def _run(self, nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> tuple[Value, ...]:
        for proto in in_order(nodes, self.values.__contains__):
            if self.functions and (key := callee(proto)) in self.functions:
                self.inline(self.functions[key], proto)
                continue
            try:
                self._node(proto)
            except (ModelError, UnsupportedError) as error:
                raise type(error)(f"{label(proto)}: {error}") from None
        for name in outputs:
            if name not in self.values:
                raise ModelError(f"nothing defines the output {name!r}")
        return tuple(self.values[name] for name in outputs)

    def _node(self, proto: onnx.NodeProto) -> None:
        given, key = proto.input[:], None
        if (attributes := _small_attributes(proto)) is not None:
            key = proto.op_type, proto.domain, attributes, *map(bool, given)
        if (form := self._forms.get(key)) is None:
            form = self._form(proto)
            if key:
                self._forms[key] = form
        inputs: list[Input] = [given[x] if type(x) is int else x for x in form.inputs]  # type: ignore[misc]
        if form.op in _DEQUANTIZING and {*given[:1], *given[_DEQUANTIZING[form.op] :]} <= {"", *self.narrow}:
            inputs = [self.narrow[x].astype(np.int8) if x in self.narrow else x for x in _named(given)]
        self._add(proto, form, inputs)

    def _form(self, proto: onnx.NodeProto) -> _Form:
        schema, domain = _schema(proto, self.opsets), domain_of(proto.domain)
        opset = self.opsets[domain]
        attributes = {text(attribute.name): attribute_value(attribute) for attribute in proto.attribute}
        for name in attributes.keys() - schema.attributes.keys() if schema else ():
            raise ModelError(f"unknown attribute {name!r}")
        op = f"{text(domain)}.{text(proto.op_type)}" if domain else text(proto.op_type)
        # Each input goes by its position, so that the form serves other nodes.
        positions = [name and str(n) for n, name in enumerate(_named(proto.input))]
        draft = Draft(op, list(positions), attributes)
        upgrade(draft, opset)
        try:
            spec = _composite(draft.op, opset, schema)
            graphs = [draft.attributes.pop(name, None) for name in spec.regions]
            attributes = _attributes(spec, draft.attributes | _hints(proto, spec))
        except UnsupportedError as refusal:
            if schema is None:
                raise
            op, attributes = (DEFINED, {}) if has_body(schema) else (FOREIGN, {"reason": str(refusal)})
            return _Form(op, _numbered(positions), attributes, [], None, bool(subgraphs(proto)))
        for name, graph in zip(spec.regions, graphs, strict=True):
            if not isinstance(graph, onnx.GraphProto):
                raise ModelError(f"the subgraph {name} is missing")
        present = [not isinstance(x, str) or x != "" for x in draft.inputs]
        spec.operand_specs([True] * bool(spec.sized_by) + present)
        return _Form(spec.name, _numbered(draft.inputs), attributes, graphs, spec.sized_by, bool(graphs))

    def _add(self, proto: onnx.NodeProto, form: _Form, inputs: Sequence[Input]) -> None:
        values, attributes = self.values, dict(form.attributes)
        operands = [values.get(x) if type(x) is str else self._operand(x, inputs[0]) for x in inputs]
        names = [x or None if type(x) is str else None for x in inputs]
        if form.sized_by:
            wanted = {
                key: attributes[key] for key in COMPOSITES[form.sized_by].attributes if key in attributes
            }
            operands.insert(0, add_node(self.nodes, form.sized_by, *operands, **wanted))
            names.insert(0, None)
        captured, regions = list[str](), tuple[IRGraph, ...]()
        if form.has_subgraphs:
            captured = captured_names(proto)
            regions = tuple(self._region(graph, captured) for graph in form.graphs)
            operands += [values[name] for name in captured]
        outputs = []
        for name in proto.output[:]:
            outputs.append(Value(None, text(name)))
            if name:
                values[name] = outputs[-1]
        # A Constant's tensor is in its attributes already.
        serialized = b"" if form.op == "constant" else proto.SerializeToString()
        origin = _ImportedOrigin(
            text(proto.op_type), serialized, self.opsets, (*names, *captured), self.functions.serialized
        )
        name = proto.name and self.prefix + text(proto.name)
        node = Node(form.op, tuple(operands), tuple(outputs), attributes, regions, name)
        node.captures, node.origin = len(captured), origin
        self.nodes.append(node)

    def _operand(self, source: Input, first: Input) -> Value | None:
        if isinstance(source, LikeFirst):
            like = self.values.get(first) if isinstance(first, str) else None
            return add_node(self.nodes, "cast_like", self._constant(source.value), like)
        return self.values.get(source) if isinstance(source, str | bytes) else self._constant(source)

    def _region(self, proto: onnx.GraphProto, captured: Sequence[str]) -> IRGraph:
        check_nesting(self.depth + 1)
        stored = {tensor.name for tensor in proto.initializer}
        inputs = [*(value.name for value in proto.input if value.name not in stored), *captured]
        narrow = {
            name: self.narrow[name] for name in captured if name in self.narrow and inputs.count(name) == 1
        }
        inner = Translator(self.functions, self.opsets, self.depth + 1, self.prefix, narrow=narrow)
        return inner.graph(proto, inputs, {})

    def _constant(self, array: Array, name: str = "") -> Value:
        value = add_node(self.nodes, "constant", value=array)
        value.name = name
        return value


def _small_attributes(proto: onnx.NodeProto) -> tuple[bytes, ...] | None:
    """The bytes of all that it has for attributes, unless that may be large."""
    found = []
    for attribute in proto.attribute[:]:
        kind = attribute.type
        if kind in _LARGE_KINDS or (kind == _TENSOR and math.prod(attribute.t.dims[:]) > _MOST_SHARED):
            return None
        found.append(attribute.SerializeToString())
    return (*found, *[x.SerializeToString() for x in proto.metadata_props[:] if x.key in _HINTS])


def _numbered(inputs: Sequence[Input]) -> list[int | Input]:
    return [int(x) if isinstance(x, str) and x else x for x in inputs]


def _named(names: Sequence[str]) -> list[str]:
    """Without the absent ones at the end."""
    return list(names[: max((n + 1 for n, name in enumerate(names) if name), default=0)])


def _schema(proto: onnx.NodeProto, opsets: Mapping[str, int]) -> OpSchema | None:
    domain = domain_of(proto.domain)
    if domain not in opsets:
        raise ModelError(f"the model imports no opset of the domain {domain or 'ai.onnx'!r}")
    return _find_schema(text(proto.op_type), min(opsets[domain], 1 << 30), text(domain))


@functools.lru_cache(maxsize=4096)
def _find_schema(op: str, opset: int, domain: str) -> OpSchema | None:
    return onnx.defs.get_schema(op, opset, domain) if opset > 0 and onnx.defs.has(op, opset, domain) else None


@functools.lru_cache(maxsize=4096)
def _composite(op: str, opset: int, schema: OpSchema | None) -> Composite:
    forms = [spec for spec in COMPOSITES.values() if spec.onnx == op and opset < (spec.before or opset + 1)]
    if not forms:
        raise UnsupportedError(f"recurro has no builder for {op}" if schema else f"the op {op} is unknown")
    if not has_known_form(op, opset):
        raise UnsupportedError(f"recurro has no builder for the form that {op} has in opset {opset}")
    return min(forms, key=lambda spec: spec.before or opset + NEWEST_OPSET)


def has_known_form(op: str, opset: int) -> bool:
    """False for an op of ONNX's own domain in a form that it has in none of the opsets that recurro reads."""
    schema, oldest = (_find_schema(op, version, "") for version in (min(opset, 1 << 30), OLDEST_OPSET))
    return schema is None or (oldest.since_version if oldest else 0) <= schema.since_version <= NEWEST_OPSET


def _hints(proto: onnx.NodeProto, spec: Composite) -> dict[str, Any]:
    """The attributes that ONNX has no place for, and that `quantize` writes into a node's metadata."""
    hints = {}
    for entry in proto.metadata_props:
        name, kind = _HINTS.get(entry.key, ("", int))
        if name in spec.attributes:
            try:
                hints[name] = kind(entry.value)
            except ValueError:
                raise ModelError(
                    f"metadata {entry.key}: expected a number, got {entry.value!r:.80}"
                ) from None
    return hints


def _attributes(spec: Composite, given: Mapping[str, Any]) -> dict[str, Any]:
    converted = {}
    for original, value in given.items():
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", original).lower()
        if name not in spec.attributes:
            raise UnsupportedError(f"the attribute {original!r} is not supported")
        if spec.attributes[name].type is not DType or not isinstance(value, int):
            converted[name] = value
        elif value != onnx.TensorProto.UNDEFINED:
            converted[name] = DType.of(numpy_dtype(value))
    return spec.checked_attributes(converted)
