"""Says why engines cannot take a source node."""

from collections.abc import Sequence
from typing import Any

from recurro.compiler.segment import TurnedAwayError
from recurro.compiler.transfers import DTYPE_NAMES
from recurro.ir.graph import Graph, Node
from recurro.passes.specialise import NeedsDataError, NodeError


def reasons_against_value(name: str, value: Any) -> list[str]:
    if value is None or isinstance(value, list):
        return [f"{name!r} is {'an empty optional' if value is None else 'a sequence'} at run time"]
    return [] if value.dtype.name in DTYPE_NAMES else [f"{name!r} has dtype {value.dtype.name}"]


def reasons_against_inputs(graph: Graph, inputs: Sequence[Any]) -> dict[Node, list[str]] | None:
    """The nodes that read an input which no engine can hold. None if there is no such input."""
    faults = {x: reasons_against_value(x.name, value) for x, value in zip(graph.inputs, inputs, strict=True)}
    if not any(faults.values()):
        return None
    reasons = {
        node: [r for x in dict.fromkeys(node.operands) for r in faults.get(x, ())] for node in graph.nodes
    }
    return {node: found for node, found in reasons.items() if found}


def turned_away(graph: Graph, error: NodeError) -> TurnedAwayError:
    return TurnedAwayError({error.node: [str(error)]}, needs_data=isinstance(error, NeedsDataError))
