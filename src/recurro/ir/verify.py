"""Checks the structure of a typed graph. `recurro.ops.verify` adds the checks that need the ops."""

from recurro.ir.graph import IRGraph, Value


class VerificationError(AssertionError):
    """A pass made a malformed graph, which is recurro's fault and not the model's."""


def verify_structure(graph: IRGraph) -> None:
    """Each value has a type and one definition, which comes before its uses and in the same graph."""
    _verify(graph, set())


def _verify(graph: IRGraph, everywhere: set[Value]) -> None:
    defined: set[Value] = set()

    def define(value: Value, where: str) -> None:
        if value in everywhere:
            raise VerificationError(f"{where} defines a value that is already defined")
        if value.type is None:
            raise VerificationError(f"{where} defines a value without a type")
        everywhere.add(value)
        defined.add(value)

    for position, value in enumerate(graph.inputs):
        define(value, f"input {position}")
    for position, node in enumerate(graph.nodes):
        where = f"node {position} ({node.op})"
        if not all(value in defined for value in node.inputs):
            raise VerificationError(f"{where} uses a value that is not defined before it in its graph")
        for region in node.regions:
            _verify(region, everywhere)
        for value in node.outputs:
            define(value, where)
            if value.producer is not node:
                raise VerificationError(f"{where} has a result that names another producer")
    if not defined.issuperset(graph.outputs):
        raise VerificationError("an output is not defined in its graph")
