"""Packs and unpacks a graph of the Graph API."""

import hashlib
from collections.abc import Mapping, Sequence

from recurro.errors import PlanError
from recurro.ir.dtype import DType
from recurro.ir.graph import Origin
from recurro.ops.descriptors import (
    CALL,
    SCAN,
    Description,
    Descriptor,
    DescriptorNode,
    NodeScope,
    TensorLayout,
)
from recurro.plan.attributes import pack_op, unpack_op
from recurro.plan.container import Container, Kind, SectionWriter, from_bytes
from recurro.plan.source import source_from, source_record
from recurro.plan.tables import Record, decode, encode
from recurro.plan.tensors import pack_array, pack_extents, unpack_array, unpack_extents

_DEFAULTS = ("io_dtype", "intermediate_dtype", "compute_dtype")


def graph_to_bytes(graph: Description) -> bytes:
    """`graph` has been checked. What is inferred is left out."""
    writer = SectionWriter(Kind.GRAPH)
    return writer.to_bytes(encode("DescribedGraph", _record(writer, graph)))


def graph_identity(graph: Description) -> str:
    """Names all that `graph_to_bytes` would hold, in a fraction of its time. Releases may differ in it."""
    writer = SectionWriter(Kind.GRAPH)
    return hashlib.sha256(writer.to_bytes(ascii(_record(writer, graph)).encode())).hexdigest()


def graph_from_bytes(data: bytes | bytearray | memoryview, origin: type[Origin]) -> Description:
    """It has still to be checked. `origin` is the class for the ONNX nodes of a call."""
    container = from_bytes(data, Kind.GRAPH)
    record = decode("DescribedGraph", container.root)
    unpacker = _Unpacker(container, record["tensors"], origin)
    io, intermediate, compute = (_dtype(record[name]) for name in _DEFAULTS)
    constants = [x for x in unpacker.tensors if x.value is not None]
    return Description(record["name"], io, intermediate, compute, unpacker.body(record["main"]), constants)


def _record(writer: SectionWriter, graph: Description) -> Record:
    numbers: dict[Descriptor | None, int] = {None: -1} | {x: n for n, x in enumerate(graph.tensors)}
    return {
        "name": graph.name,
        **{name: str(getattr(graph, name)) for name in _DEFAULTS},
        "tensors": [_pack_tensor(writer, x, numbers) for x in graph.tensors],
        "main": _pack_body(writer, graph.main, numbers),
    }


def _pack_tensor(
    writer: SectionWriter, tensor: Descriptor, numbers: Mapping[Descriptor | None, int]
) -> Record:
    layout = tensor.declared
    return {
        "uid": tensor.uid,
        "name": tensor.name,
        "dtype": layout.dtype and str(layout.dtype),
        "dims": None if layout.dims is None else pack_extents(layout.dims),
        "strides": layout.strides,
        "ragged_offsets": tensor.ragged_offsets and numbers[tensor.ragged_offsets],
        "value": None if tensor.value is None else pack_array(writer, tensor.value),
        "literal": tensor.literal or None,
    }


def _pack_body(writer: SectionWriter, body: NodeScope, numbers: Mapping[Descriptor | None, int]) -> Record:
    nodes = [
        {
            "name": node.name,
            "op": None if node.op == CALL else pack_op(writer, node.op, node.attribute_values),
            "inputs": [numbers[x] for x in node.inputs],
            "outputs": [numbers[x] for x in node.outputs],
            "compute_dtype": node.compute_dtype and str(node.compute_dtype),
            "body": node.body and _pack_body(writer, node.body, numbers),
            "model": node.model and source_record(writer, node.model),
            "feeds": node.feeds or None,
        }
        for node in body.nodes
    ]
    inputs, outputs = ([numbers[x] for x in side] for side in (body.inputs, body.outputs))
    return {"inputs": inputs, "nodes": nodes, "outputs": outputs}


class _Unpacker:
    def __init__(self, container: Container, tensors: Sequence[Record], origin: type[Origin]) -> None:
        self._container, self._origin = container, origin
        self.tensors = list(map(self._tensor, tensors))
        for tensor, record in zip(self.tensors, tensors, strict=True):
            if "ragged_offsets" in record:
                tensor.ragged_offsets = self._numbered(record["ragged_offsets"])

    def body(self, record: Record) -> NodeScope:
        inputs, outputs = (list(map(self._numbered, record[side])) for side in ("inputs", "outputs"))
        return NodeScope(inputs, list(map(self._node, record["nodes"])), outputs)

    def _tensor(self, record: Record) -> Descriptor:
        declared = TensorLayout(
            _dtype(record["dtype"]) if "dtype" in record else None,
            unpack_extents(record["dims"]) if "dims" in record else None,
            tuple(record["strides"]) if "strides" in record else None,
        )
        value = unpack_array(record["value"], self._container) if "value" in record else None
        if value is not None:
            _dtype(value.dtype.name)
        literal = record["literal"] and value is not None
        return Descriptor(record.get("uid"), record["name"], None, value, literal, declared)

    def _node(self, record: Record) -> DescriptorNode:
        inputs = tuple(None if n == -1 else self._numbered(n) for n in record["inputs"])
        node = DescriptorNode(CALL, record["name"], inputs, tuple(map(self._numbered, record["outputs"])))
        node.compute_dtype = _dtype(record["compute_dtype"]) if "compute_dtype" in record else None
        node.body = self.body(record["body"]) if "body" in record else None
        if "op" in record:
            spec, attributes = unpack_op(record["op"], self._container)
            node.op, is_sound = spec.name, spec.method is not None or spec.name == SCAN
            node.attributes = spec.node_attributes(**attributes)
        elif is_sound := "model" in record:
            node.model = source_from(record["model"], self._container, self._origin)
            node.feeds = tuple(record.get("feeds", ()))
            is_sound = (len(node.feeds), len(node.model.outputs)) == (len(inputs), len(node.outputs))
        if not is_sound or (node.op == SCAN) != (node.body is not None):
            raise PlanError(f"it is malformed: the Graph API has no node like {node.name!r}")
        return node

    def _numbered(self, number: int) -> Descriptor:
        if not 0 <= number < len(self.tensors):
            raise PlanError(f"it is malformed: it refers to tensor {number} of {len(self.tensors)}")
        return self.tensors[number]


def _dtype(name: str) -> DType:
    try:
        return DType(name)
    except ValueError:
        raise PlanError(f"it names the unknown dtype {name!r:.40}") from None
