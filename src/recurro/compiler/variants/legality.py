"""Says why no engine can take a source node, giving every reason that it can see."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from recurro.compiler.transfers import DTYPE_NAMES, is_sequence
from recurro.errors import NeedsDataError, UnsupportedError
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ir.source import TensorInfo
from recurro.ops.composite import FOREIGN, describe


def reasons_against(graph: IRGraph, faults: Mapping[Value, str | None]) -> dict[Node, list[str]]:
    """The nodes that have no spec, that loop over one without, or that read a value with a fault."""
    reasons, faulty = {}, {x for x, fault in faults.items() if fault}
    for node in graph.nodes:
        if node.op != FOREIGN and not node.regions and faulty.isdisjoint(node.inputs):
            continue
        found = [node.attributes["reason"]] if node.op == FOREIGN else []
        found += (f"its input {x.name!r} {faults[x]}" for x in dict.fromkeys(node.operands) if faults.get(x))
        if node.op in ("loop", "scan", "sequence_map"):  # The arms of an `if` may never be taken.
            inside = reasons_against(node.regions[0].pruned(), {})
            found += (f"its body holds the {describe(inner)}, which no engine takes" for inner in inside)
        if found:
            reasons[node] = found
    return reasons


def fault_of_value(value: Any) -> str | None:
    """Says why no engine can hold a value, or gives None if one can."""
    if value is None or is_sequence(value):
        return "is an empty optional" if value is None else "is a sequence"
    return None if value.dtype.name in DTYPE_NAMES else f"has dtype {value.dtype.name}"


def fault_of_declared(info: TensorInfo) -> str | None:
    return "is a sequence" if info.sequence else fault_of_value(info)


def reason_in(error: UnsupportedError) -> str:
    """An error's message, without the name of the outermost node at fault."""
    return str(error).removeprefix(f"{describe(error.nodes[0])}: ")


@contextmanager
def needing_no_data() -> Iterator[None]:
    """Refuses a size that depends on data, in a graph that cannot be cut into segments."""
    try:
        yield
    except NeedsDataError as error:
        raise UnsupportedError(f"{error}. Give it as a constant") from None
