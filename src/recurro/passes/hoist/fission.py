"""Finds the cycles of a body. Each becomes a scan, and all that lies around them is batched over time."""

import functools
import operator
from collections.abc import Collection, Iterable, Sequence

from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.ir.guards import Guards
from recurro.ops import control
from recurro.ops import primitives as p
from recurro.ops.builder import Builder, Tensor
from recurro.passes.batch import Batcher, inline
from recurro.passes.batch_rules import Members
from recurro.passes.hoist.delays import Shift, delayed, shift_of
from recurro.passes.rules.untangle import untangled

_AFTER_A_PROJECTION = (p.Pointwise.name, p.Reshape.name, p.Slice.name)


def fission(
    builder: Builder,
    body: IRGraph,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    invariants: Sequence[Tensor],
) -> list[Tensor]:
    """The last carries, then the stacks, of a forward scan of `body`."""
    shifts = [shift_of(body, n) for n in range(len(carries))]
    body = _with_fresh_entries(body, shifts, builder.guards)
    return _Fission(builder, body, shifts, carries, sequences, invariants).run()


def _with_fresh_entries(body: IRGraph, shifts: Sequence[Shift | None], guards: Guards) -> IRGraph:
    """A body that gives only the fresh entries of a delay line, which as a rule do not depend on the line."""
    builder = Builder(guards)
    results = inline(builder, body, [builder.input(TensorType(x.dtype, x.shape)) for x in body.inputs])
    fresh = [shift.fresh(x) if shift else x for shift, x in zip(shifts, results, strict=False)]
    return untangled(builder.finish([*fresh, *results[len(fresh) :]]), guards)


class _Fission:
    """Sets of carries are the bits of an int."""

    def __init__(
        self,
        builder: Builder,
        body: IRGraph,
        shifts: Sequence[Shift | None],
        carries: Sequence[Tensor],
        sequences: Sequence[Tensor],
        invariants: Sequence[Tensor],
    ) -> None:
        self._builder, self._body, self._shifts = builder, body, shifts
        self._carries, self._steps = list(carries), sequences[0].shape[0]
        self._batcher, self._users = Batcher(builder, self._steps), body.users()
        given = [*(Members(x, 0) for x in sequences), *map(Members, invariants)]
        self._known = dict(zip(body.inputs[len(carries) :], given, strict=True))
        #: The carries that a value is computed from within one step.
        self._reads = {x: 1 << n if n < len(carries) else 0 for n, x in enumerate(body.inputs)}
        for node in body.nodes:
            self._reads.update(dict.fromkeys(node.outputs, _union(self._reads[x] for x in node.operands)))

    def run(self) -> list[Tensor]:
        """Takes the carries in an order in which each needs only earlier ones, and those on its own cycle."""
        count = len(self._carries)
        needs = [self._reads[x] for x in self._body.outputs[:count]]
        for through in range(count):
            needs = [own | needs[through] if own >> through & 1 else own for own in needs]
        for n in sorted(range(count), key=lambda n: (needs[n] | 1 << n).bit_count()):
            if self._body.inputs[n] in self._known:
                continue
            if cycle := [m for m in range(count) if needs[n] >> m & 1 and needs[m] >> n & 1]:
                self._cycle(cycle)
            else:
                self._delay(n)
        return [*self._carries, *self._stacked(self._body.outputs[count:])]

    def _stacked(self, values: Sequence[Value]) -> list[Tensor]:
        self._batcher.nodes(self._body.nodes_for(values, self._known), self._known)
        return [self._known[x].along(0, self._steps) for x in values]

    def _delay(self, n: int) -> None:
        carry, fresh, shift = self._body.inputs[n], self._body.outputs[n], self._shifts[n]
        (stacked,) = self._stacked([fresh])
        self._builder.sources = frozenset().union(*(user.sources for user in self._users[carry]))
        if shift is None:
            each, self._carries[n] = delayed(self._carries[n], stacked)
        else:
            each, joined, self._carries[n] = shift.unrolled(self._carries[n], stacked)
            parts = (fresh, carry) if shift.backward else (carry, fresh)
            for user in self._users[carry]:
                if p.primitive_of(user) == p.Concat(shift.axis) and user.operands == parts:
                    self._known[user.outputs[0]] = Members(joined, 0)
        self._known[carry] = Members(each, 0)

    def _cycle(self, cycle: Sequence[int]) -> None:
        body, known, builder = self._body, self._known, self._builder
        states, following = ([side[n] for n in cycle] for side in (body.inputs, body.outputs))
        if states == following and not any(self._shifts[n] for n in cycle):
            known.update((body.inputs[n], Members(self._carries[n])) for n in cycle)
            return
        missing, bits = body.nodes_for(following, known), _union(1 << n for n in cycle)
        inside = {node for node in missing if self._reads[node.outputs[0]] & bits}
        inside |= self._projections(missing, inside)
        self._batcher.nodes((node for node in missing if node not in inside), known)
        nodes = [node for node in missing if node in inside]
        used = dict.fromkeys([*(x for node in nodes for x in node.operands), *following])
        fed = [x for x in used if x in known and known[x].axis is not None]
        yielded = [*states, *(x for node in nodes for x in node.outputs)]

        def step(state: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            own = known | dict(zip([*states, *fed], map(Members, [*state, *current]), strict=True))
            self._batcher.nodes(nodes, own)
            fresh = zip(
                (self._shifts[n] for n in cycle), state, (own[x].tensor for x in following), strict=True
            )
            return [s.advanced(old, new) if s else new for s, old, new in fresh], [
                own[x].tensor for x in yielded
            ]

        builder.sources = frozenset().union(*(node.sources for node in nodes))
        first, sequences = [self._carries[n] for n in cycle], [known[x].along(0, self._steps) for x in fed]
        last, stacks = control.scan(builder, step, first, sequences, self._steps)
        for n, x in zip(cycle, last, strict=True):
            self._carries[n] = x
        known.update(zip(yielded, (Members(x, 0) for x in stacks), strict=True))

    def _projections(self, missing: Sequence[Node], cycle: Collection[Node]) -> set[Node]:
        """The products with constant weights that only the cycle uses, and the way from each to it.

        An engine does those ahead by itself, and can hide them in the steps while these wait for weights.
        """
        serving: set[Node] = set()
        outputs = set(self._body.outputs)
        for node in reversed(missing):
            users = [user for x in node.outputs for user in self._users[x]]
            is_private = outputs.isdisjoint(node.outputs) and all(
                user in cycle or (user in serving and user.op != p.Matmul.name) for user in users
            )
            if node not in cycle and is_private and (node.op in _AFTER_A_PROJECTION or _has_weights(node)):
                serving.add(node)
        found: set[Node] = set()
        for node in missing:
            if node in serving and (_has_weights(node) or any(x.producer in found for x in node.operands)):
                found.add(node)
        return found


def _has_weights(node: Node) -> bool:
    weights = node.operands[1].producer if node.op == p.Matmul.name else None
    return weights is not None and weights.op == p.Constant.name


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)
