"""Finds the function bodies that define ops, and binds a call's attributes in them."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import helper
from onnx.defs import OpSchema

from recurro.errors import ModelError, PlanError, UnsupportedError
from recurro.frontends.onnx.structure import check_nesting, subgraphs
from recurro.ir.graph import ItemType, Node, Origin

#: Inlining a model's own functions may bring it to this many nodes.
MAX_INLINED = 1_000_000


class Functions(dict[tuple[str, str, str], onnx.FunctionProto]):
    """A model's own functions, by domain, name and overload."""

    def __init__(self, functions: Iterable[onnx.FunctionProto]) -> None:
        super().__init__(((domain_of(f.domain), f.name, f.overload), f) for f in functions)

    @functools.cached_property
    def serialized(self) -> tuple[bytes, ...]:
        return tuple(function.SerializeToString() for function in self.values())


@functools.lru_cache(maxsize=1)
def parsed_functions(serialized: tuple[bytes, ...]) -> Functions:
    try:
        return Functions(map(onnx.FunctionProto.FromString, serialized))
    except DecodeError:
        raise PlanError("the plan is malformed: one of its ONNX functions does not parse") from None


def stored_node(origin: Origin) -> onnx.NodeProto:
    """A source node's ONNX form. A plan's is not looked at until it is needed, so it is checked here."""
    try:
        node: onnx.NodeProto = onnx.NodeProto.FromString(origin.serialized)
    except DecodeError:
        raise PlanError(
            f"the plan is malformed: the ONNX form of its {origin.op!r} node does not parse"
        ) from None
    return node


def stored_form(node: Node) -> onnx.NodeProto:
    """The `stored_node` of its origin, which names the same outputs."""
    assert node.origin is not None
    proto = stored_node(node.origin)
    if list(map(bool, proto.output)) != [bool(value.name) for value in node.outputs]:
        raise PlanError(
            f"the plan is malformed: its {node.origin.op!r} node has other outputs than its ONNX form"
        )
    return proto


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def callee(node: onnx.NodeProto) -> tuple[str, str, str]:
    return domain_of(node.domain), node.op_type, node.overload


def local_functions(model: onnx.ModelProto) -> Functions:
    """They are refused if they call themselves, or would multiply the nodes past the limit."""
    functions = Functions(model.functions)
    if functions and _inlined_size(model.graph.node, functions, {}, 0) > MAX_INLINED:
        raise ModelError(f"the model's functions expand to more than the limit of {MAX_INLINED:,} nodes")
    return functions


def _inlined_size(
    nodes: Sequence[onnx.NodeProto], functions: Functions, sizes: dict[tuple[str, str, str], int], depth: int
) -> int:
    """How many nodes these become. `sizes` remembers that of each function."""
    check_nesting(depth)
    count = len(nodes)
    for node in nodes:
        if (key := callee(node)) in functions and key not in sizes:
            sizes[key] = _inlined_size(functions[key].node, functions, sizes, depth + 1)
        count += sizes.get(key, 0)
        count += sum(_inlined_size(graph.node, functions, sizes, depth + 1) for graph in subgraphs(node))
    return count


def has_body(schema: OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def standard_body(
    schema: OpSchema, call: onnx.NodeProto, opset: int, types: Sequence[ItemType]
) -> onnx.FunctionProto:
    """ONNX's own definition of an op."""
    fixed = schema.function_opset_versions  # type: ignore[attr-defined]
    versions = fixed or schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    version = max((v for v in versions if v <= opset), default=min(versions))
    if fixed:
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        protos = [_type_proto(type).SerializeToString() for type in types]
        try:
            data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                version, call.SerializeToString(), protos
            )
        except (RuntimeError, ValueError, IndexError, onnx.checker.ValidationError) as error:
            raise UnsupportedError(f"ONNX cannot build the function body of this node: {error}") from None
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    if not body.node:
        raise UnsupportedError("ONNX has no function body for a node with these inputs and attributes")
    body.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.type)
    return body


def bound_nodes(function: onnx.FunctionProto, call: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The function's nodes as this call runs them: with its attributes, and without the inputs it omits."""
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    omitted = set(function.input) - {
        own for own, name in zip(function.input, call.input, strict=False) if name
    }
    nodes = list(onnx.GraphProto(node=function.node).node)
    _bind(nodes, given, omitted)
    return nodes


def _bind(
    nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto], omitted: set[str]
) -> None:
    for node in nodes:
        node.input[:] = ["" if name in omitted else name for name in node.input]
        for graph in subgraphs(node):
            _bind(graph.node, given, omitted)
        for position, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[position]


def _type_proto(type: ItemType) -> onnx.TypeProto:
    if isinstance(type, list):
        element = _type_proto(type[0] if type else None)
        element.tensor_type.ClearField("shape")
        return helper.make_sequence_type_proto(element)
    if type is None:
        return onnx.TypeProto()
    shape = [dim if isinstance(dim, int) else None for dim in type.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(type.dtype.numpy), shape)
