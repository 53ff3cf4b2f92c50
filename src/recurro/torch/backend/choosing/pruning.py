"""Drops the work of those steps whose result nothing uses, as in `torch.stack(ys[10:])`.

Torch never goes back through such work. A scan would, with a gradient of zero, and zero times an infinite
derivative is NaN.
"""

from collections.abc import Sequence

from recurro.ir.graph import IRGraph, Node, Value
from recurro.passes.reroll.repeat import Repeat
from recurro.torch.backend.reading.flow import CallFlow, call_of
from recurro.torch.backend.reading.writes import InPlaceWrites


def prune(flow: CallFlow, writes: InPlaceWrites, order: Sequence[Node | Repeat]) -> bool:
    """Rewrites the flow, and says whether it has changed. What leads to a next state stays in every step."""
    repeats = [x for x in order if isinstance(x, Repeat)]
    dead = _dead(flow, writes) if repeats else set()
    dropped: set[Node] = set()
    for repeat in repeats if dead else ():
        body = repeat.body
        carrying = set(body.nodes_for(body.outputs[: len(repeat.carries)]))
        for node, column in zip(body.nodes, zip(*repeat.steps, strict=True), strict=True):
            if node not in carrying and not dead.issuperset(column):
                dropped |= dead.intersection(column)
    if not dropped:
        return False
    gone = IRGraph((), tuple(flow.nodes), ()).following(y for x in dropped for y in x.outputs)
    flow.nodes = [x for x in flow.nodes if gone.isdisjoint(x.outputs)]
    return True


def _dead(flow: CallFlow, writes: InPlaceWrites) -> set[Node]:
    needed, dead = set[Value](), set[Node]()
    for node in reversed(flow.nodes):
        call = call_of(node)
        is_pure = call.kind.startswith("call") and node not in writes.targets and not call.hooks
        if is_pure and any(map(flow.is_tensor, node.outputs)) and needed.isdisjoint(node.outputs):
            dead.add(node)
        else:
            needed.update(node.operands)
    return dead
