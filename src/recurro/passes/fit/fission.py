"""Parts a `ChunkScan` into one that takes its chunks in turn, and parallel ones before and after it.

Each hands the next a smallest cut, which weighs the bytes that pass through memory against repeated work.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from recurro.ir.graph import IRGraph, Node, Value
from recurro.ops import primitives as p
from recurro.ops.builder import Tensor
from recurro.passes.chunk_values import ChunkCarry, ChunkValues, Storage, work_of
from recurro.passes.cuts import smallest_cut

#: With this much work besides its products, a block holds so many values that it has a processor to itself.
#: Nothing then hides its waits, and repeating the cycle's chain of products costs this many times as much.
_CROWDED, _CROWDED_PENALTY = 64 << 10, 5


def parted(
    op: p.ChunkScan, body: IRGraph, operands: Sequence[Tensor], *, penalty: int, keeps_yields: bool
) -> list[Tensor]:
    """Its results, from up to three scans. Work costs `penalty` times as much in the sequential one, which
    leaves the yields to the last unless it `keeps_yields`."""
    carries, (following, yields, entries) = body.inputs[: op.carries], op.split_results(body.outputs)
    early, late = (yields, ()) if keeps_yields else ((), yields)
    carried, storage = body.following(carries), Storage(body.nodes)
    in_turn = [*following, *early, *(x for x in entries if x in carried)]
    stored = {x: x.dtype for x in entries}

    def cut(wanted: Sequence[Value], among: Iterable[Value], repeating: Mapping[Value, float]) -> list[Value]:
        def cost(x: Value) -> int:
            return storage.cost(x) * (1 if x in stored else 2)

        candidates = dict.fromkeys(among)
        read = [*wanted, *(x for node in body.nodes_for(wanted, candidates) for x in node.operands)]
        found = smallest_cut(list(candidates), read, cost, repeating)
        stored.update(storage.typed(x for x in found if x not in stored))
        return found

    made = [y for node in body.nodes_for(in_turn) for y in node.outputs]
    work = {y: work_of(node) for node in body.nodes for y in node.outputs}
    loops = {y: math.inf for node in body.nodes if _is_thin(node) for y in node.outputs}
    ahead = cut(in_turn, (x for x in made if x not in carried), {x: penalty * work[x] for x in made} | loops)
    crowd = sum(work_of(node) for node in body.nodes_for(late) if node.op != p.Matmul.name)
    again = {x: work[x] * (_CROWDED_PENALTY if crowd > _CROWDED and x in carried else 1) for x in made}
    behind = cut(late, [*carries, *made], again | dict.fromkeys(carries, math.inf))

    known, summaries = ChunkValues(operands[0].builder, op, body, operands), dict[Value, Tensor]()
    if first := {x: dtype for x, dtype in stored.items() if x not in carried}:
        summaries |= zip(first, known.compute(entries=list(first.items()))[2], strict=True)
    second = {x: dtype for x, dtype in stored.items() if x in carried}
    last, stacks, found = known.with_summaries({x: summaries[x] for x in ahead}).compute(
        list(map(ChunkCarry, carries, following, operands)),
        [(y, y.dtype) for y in early],
        list(second.items()),
        reverse=op.reverse,
    )
    summaries |= zip(second, found, strict=True)
    if late:
        after = known.with_summaries({x: summaries[x] for x in behind})
        stacks = after.compute(yields=[(y, y.dtype) for y in late])[1]
    return [*last, *stacks, *(summaries[x] for x in entries)]


def _is_thin(node: Node) -> bool:
    """Whether it leaves most of a block idle, as a loop does, or a tree of ever smaller slices."""
    shape = node.operands[0].shape if node.op == p.Slice.name else ()
    return bool(node.regions) or sum(size != 1 for size in shape) > 1
