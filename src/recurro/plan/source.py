"""Packs and unpacks a source graph."""

import json
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from recurro.errors import ModelError, PlanError
from recurro.ir.graph import IRGraph, Node, Origin, Value
from recurro.ir.source import Source
from recurro.ops.composite import DEFINED, FOREIGN, describe
from recurro.plan.attributes import pack_op, unpack_op
from recurro.plan.container import Container, SectionWriter
from recurro.plan.tables import Record, decode, encode
from recurro.plan.tensors import pack_info, unpack_info

_Scope: TypeAlias = tuple[Mapping[str, int], tuple[bytes, ...]]


def pack_source(writer: SectionWriter, source: Source) -> bytes:
    """A FlatBuffer, whose tensors become sections of the writer's file."""
    return encode("Source", source_record(writer, source))


def unpack_source(buffer: memoryview, container: Container, origin: type[Origin]) -> Source:
    """`origin` is the class that knows what to do with a node's ONNX form."""
    return source_from(decode("Source", buffer), container, origin)


def pack_cached_source(writer: SectionWriter, source: Source) -> bytes:
    """The same record as JSON, for the disk cache. A FlatBuffer would take longer than the import itself."""
    return json.dumps(source_record(writer, source), separators=(",", ":"), check_circular=False).encode()


def unpack_cached_source(entry: Container, origin: type[Origin]) -> Source:
    """Only the release that has packed it may read it."""
    record = json.loads(
        bytes(entry.root), object_hook=lambda x: {k: v for k, v in x.items() if v is not None}
    )
    return source_from(record, entry, origin)


def pack_interface(source: Source) -> Record:
    """The fields of a `Source` that a `Plan` repeats."""
    return {
        "inputs": list(map(pack_info, source.inputs)),
        "outputs": list(map(pack_info, source.outputs)),
        "metadata": [{"key": key, "value": value} for key, value in source.metadata.items()],
        "defaults": list(source.defaults),
    }


def source_record(writer: SectionWriter, source: Source) -> Record:
    packer = _Packer(writer)
    return {
        "graph": packer.graph(source.graph),
        **pack_interface(source),
        "scopes": [
            {
                "opsets": [{"domain": domain, "version": version} for domain, version in opsets],
                "functions": list(map(writer.add, functions)),
            }
            for opsets, functions in packer.scopes
        ],
    }


def source_from(record: Record, container: Container, origin: type[Origin]) -> Source:
    graph = _Unpacker(container, record["scopes"], origin).graph(record["graph"])
    graph.number_sources()
    inputs, outputs = (tuple(map(unpack_info, record[side])) for side in ("inputs", "outputs"))
    if (len(inputs), len(outputs)) != (len(graph.inputs), len(graph.outputs)):
        raise PlanError("it is malformed: it declares other inputs or outputs than its graph has")
    stored = {name: node.attributes["value"] for name, node in graph.initializers().items()}
    for name in set(record["defaults"]) - stored.keys():
        raise PlanError(f"it is malformed: the input {name!r} has no stored tensor")
    metadata = {entry["key"]: entry["value"] for entry in record["metadata"]}
    return Source(graph, inputs, outputs, metadata, {name: stored[name] for name in record["defaults"]})


class _Packer:
    def __init__(self, writer: SectionWriter) -> None:
        self._writer = writer
        self.scopes: dict[tuple[tuple[tuple[str, int], ...], tuple[bytes, ...]], int] = {}

    def graph(self, graph: IRGraph) -> Record:
        numbers: dict[Value | None, int] = {None: -1} | {x: n for n, x in enumerate(graph.values())}
        return {
            "inputs": [value.name for value in graph.inputs],
            "nodes": [self._node(node, numbers) for node in graph.nodes],
            "outputs": [numbers[value] for value in graph.outputs],
        }

    def _node(self, node: Node, numbers: Mapping[Value | None, int]) -> Record:
        has_spec = node.op not in (DEFINED, FOREIGN)
        return {
            "op": pack_op(self._writer, node.op, node.attributes) if has_spec else None,
            "reason": node.attributes["reason"] if node.op == FOREIGN else None,
            "name": node.name,
            "inputs": [numbers[value] for value in node.inputs],
            "outputs": [value.name for value in node.outputs],
            "regions": list(map(self.graph, node.regions)) or None,
            "captures": node.captures or None,
            "origin": node.origin and self._origin(node.origin),
        }

    def _origin(self, origin: Origin) -> Record:
        if not origin.serialized:
            return {"op": origin.op}
        return {
            "op": origin.op,
            "section": self._writer.add(origin.serialized),
            "scope": self.scopes.setdefault(
                (tuple(origin.opsets.items()), origin.functions), len(self.scopes)
            ),
            "names": [name or "" for name in origin.names],
        }


class _Unpacker:
    def __init__(self, container: Container, scopes: Sequence[Record], origin: type[Origin]) -> None:
        self._container, self._origin_class = container, origin
        self._copies: dict[int, bytes] = {}
        self._scopes: list[_Scope] = [
            (
                {x["domain"]: x["version"] for x in scope["opsets"]},
                tuple(map(self._bytes, scope["functions"])),
            )
            for scope in scopes
        ]

    def graph(self, record: Record) -> IRGraph:
        values = [Value(name=name) for name in record["inputs"]]
        inputs, nodes = tuple(values), []
        for node in record["nodes"]:
            nodes.append(self._node(node, values))
            values += nodes[-1].outputs
        return IRGraph(inputs, tuple(nodes), tuple(_numbered(values, n) for n in record["outputs"]))

    def _node(self, record: Record, values: Sequence[Value]) -> Node:
        node = Node(
            FOREIGN if "reason" in record else DEFINED,
            tuple(None if n == -1 else _numbered(values, n) for n in record["inputs"]),
            tuple(Value(name=name) for name in record["outputs"]),
            {"reason": record["reason"]} if "reason" in record else {},
            tuple(map(self.graph, record.get("regions", ()))),
            record["name"],
            captures=record.get("captures", 0),
            origin=self._origin(record["origin"], len(record["inputs"])) if "origin" in record else None,
        )
        own = len(node.inputs) - node.captures
        try:
            if (
                own < 0
                or None in node.inputs[own:]
                or any(len(r.inputs) < node.captures for r in node.regions)
            ):
                raise ModelError("it lacks a value that its subgraphs use")
            if "op" in record:
                spec, node.attributes = unpack_op(record["op"], self._container)
                node.op = spec.name
                spec.operand_specs([value is not None for value in node.inputs[:own]])
                if len(node.regions) != len(spec.regions):
                    raise ModelError(f"expected {len(spec.regions)} subgraphs, got {len(node.regions)}")
                if spec.name == "constant" and len(node.outputs) != 1:
                    raise ModelError(f"expected one output, got {len(node.outputs)}")
            elif node.origin is None or not node.origin.serialized or node.regions:
                raise ModelError("it has neither an op nor an ONNX form")
        except ModelError as error:
            raise PlanError(f"it is malformed: {describe(node)}: {error}") from None
        return node

    def _origin(self, record: Record, inputs: int) -> Origin:
        if "section" not in record:
            return Origin(record["op"])
        names = tuple(name or None for name in record.get("names", ()))
        if record.get("scope", len(self._scopes)) >= len(self._scopes) or len(names) != inputs:
            raise PlanError(f"it is malformed: the ONNX form of a {record['op']!r} node is incomplete")
        opsets, functions = self._scopes[record["scope"]]
        return self._origin_class(record["op"], self._bytes(record["section"]), opsets, names, functions)

    def _bytes(self, section: int) -> bytes:
        if section not in self._copies:
            self._copies[section] = bytes(self._container.section(section))
        return self._copies[section]


def _numbered(values: Sequence[Value], number: int) -> Value:
    if not 0 <= number < len(values):
        raise PlanError(f"it is malformed: the value {number} is used before it is defined")
    return values[number]
