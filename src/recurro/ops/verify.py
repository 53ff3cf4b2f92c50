"""Checks a typed graph: its structure, and that each node has the types that its primitive infers."""

from collections.abc import Sequence

from recurro.errors import RecurroError
from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.ir.guards import Guards
from recurro.ir.verify import VerificationError, verify_structure
from recurro.ops import primitives as p


def verify(graph: IRGraph, guards: Guards) -> None:
    verify_structure(graph)
    for node in graph.walk():
        try:
            op = p.primitive_of(node)
            operands = [_type(value) for value in node.operands]
            inferred = op.infer(guards, *node.regions, *operands)
        except (RecurroError, KeyError, TypeError) as error:
            raise VerificationError(f"a {node.op} node is malformed: {error}") from error
        _require(
            guards, node, "results", node.outputs, inferred if isinstance(inferred, list) else [inferred]
        )
        for region in node.regions:
            _require(guards, node, "region inputs", region.inputs, _region_inputs(op, region, operands))


def _region_inputs(op: p.Primitive, region: IRGraph, operands: Sequence[TensorType]) -> Sequence[TensorType]:
    if isinstance(op, p.Scan | p.ChunkScan):
        return op.body_inputs(operands)
    if isinstance(op, p.CustomGradient):
        return [*operands[: op.results], *operands]
    if isinstance(op, p.Differential):
        return operands[: len(region.inputs)]
    if isinstance(op, p.Chunks):
        carries, sequences, tables, invariants = op.split(operands)
        rows = region.inputs[op.carries].shape[0]
        return [
            *carries,
            *(TensorType(x.dtype, (rows, *x.shape[1:])) for x in (*sequences, *tables)),
            *invariants,
        ]
    return operands[1:] if isinstance(op, p.If | p.Sized) else operands


def _require(
    guards: Guards, node: Node, what: str, values: Sequence[Value], types: Sequence[TensorType]
) -> None:
    if len(values) != len(types) or not all(
        x.dtype is y.dtype and guards.same_shape(x.shape, y.shape) for x, y in zip(values, types, strict=True)
    ):
        expected, got = (", ".join(map(str, side)) for side in (types, map(_type, values)))
        raise VerificationError(f"a {node.op} node should have the {what} {expected}, but has {got}")


def _type(value: Value) -> TensorType:
    return TensorType(value.dtype, value.shape)
