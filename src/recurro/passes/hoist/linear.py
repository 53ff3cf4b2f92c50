"""Takes the linear matrix states out of scans, and runs each a chunk of steps at a time.

A scan becomes three parts: what the state's gates and vectors need, the state's `ChunkScan`, and the rest.
The first and the last are scans again, which may have such states of their own.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from recurro.ir.dims import product
from recurro.ir.graph import IRGraph, TensorType, Value
from recurro.ir.guards import Guards
from recurro.ops import control
from recurro.ops import primitives as p
from recurro.ops.array import flip
from recurro.ops.builder import Builder, Tensor
from recurro.ops.folding import known_value
from recurro.passes.batch import inline
from recurro.passes.chunking import rough_size
from recurro.passes.hoist.fission import fission
from recurro.passes.linear.analysis.expressions import Obstacle
from recurro.passes.linear.choice import ChosenCarry, chosen_carry, inner_leaves
from recurro.passes.linear.chunk.scan import chunked
from recurro.passes.linear.rows import RowPlaces
from recurro.passes.linear.stepwise import unless_short, unless_spoiled
from recurro.passes.rules.driver import Rules

_VIEWS = frozenset(op.name for op in (p.Reshape, p.Transpose, p.Broadcast, p.Slice))
#: A remaining state this many times as large as any other value of a step is not stacked for all steps.
_LARGE_STATE = 4


class ChunkTarget(NamedTuple):
    """The device that chunks are made for, and whether the graph will be differentiated."""

    device: str
    has_gradients: bool = False


class ChunkVerdict(NamedTuple):
    """The steps in a chunk of a scan, or with 0, the reason why it has no chunks."""

    size: int
    reason: str = ""


def chunk_linear_scans(
    graph: IRGraph, guards: Guards, target: ChunkTarget
) -> tuple[IRGraph, dict[frozenset[int], ChunkVerdict]]:
    """The graph, which is the given one if nothing is chunked, and each scan's verdict by its sources."""
    verdicts: dict[frozenset[int], ChunkVerdict] = {}
    for node in graph.walk():
        if isinstance(op := p.primitive_of(node), p.Scan):
            try:
                found = ChunkVerdict(
                    chosen_carry(op, node.regions[0], node.operands, target.device, guards).size
                )
            except Obstacle as obstacle:
                found = ChunkVerdict(0, str(obstacle))
            verdicts[node.sources] = max(found, verdicts.get(node.sources, found))
    if not any(x.size for x in verdicts.values()):
        return graph, verdicts
    return Rules(partial(in_chunks_of_steps, target=target)).apply(graph, guards), verdicts


def in_chunks_of_steps(
    op: p.Scan, body: IRGraph, operands: Sequence[Tensor], target: ChunkTarget, *, is_long: bool = False
) -> list[Tensor] | None:
    """The results of a scan, or None if it has no state to chunk. If `is_long`, short calls never come."""
    builder = operands[0].builder
    try:
        choice = chosen_carry(op, body, [x.value for x in operands], target.device, builder.guards)
    except Obstacle:
        return None
    in_chunks = partial(_Parts(builder, op, body, operands, target).around, choice)
    if is_long or op.is_packed or target != ChunkTarget("cpu"):
        return in_chunks()
    return unless_short(builder, op.steps, in_chunks, partial(_as_it_is, op, body, operands))


@dataclass(frozen=True)
class _Parts:
    """Builds the parts of one scan."""

    builder: Builder
    op: p.Scan
    body: IRGraph
    operands: Sequence[Tensor]
    target: ChunkTarget

    def around(self, choice: ChosenCarry) -> list[Tensor]:
        op, body, (position, carry, size, rows) = self.op, self.body, choice
        initial, sequences, _, lengths = op.split(self.operands)
        stacks = dict(zip(body.inputs[op.carries :], sequences, strict=False))
        leaves, results = inner_leaves(carry, body), [x.value for x in carry.results]
        early, ahead = self._needed_by(leaves)
        late = [n for n in range(op.carries) if n != position and n not in early]
        wanted = [*(body.outputs[n] for n in late), *body.outputs[op.carries :]]
        shared = {
            x for x in ahead if not (x.producer and x.producer.op in _VIEWS) and (not rows or rows.has(x))
        }
        read = (x for node in body.nodes_for(wanted, {*shared, *results}) for x in node.operands)
        handed = [x for x in dict.fromkeys((*leaves, *wanted, *read)) if x in shared or x in leaves]

        last, found = self._part(early, handed, stacks, rows)
        stacks |= found
        around = {x.value: self._tensor(x.value) for x in carry.leaves if x.value not in leaves}
        inner = {x: stacks[x] for x in leaves}
        final, yields = chunked(op, carry, size, initial[position], lengths, inner, around)
        if self.target.device == "cpu":
            stepwise = partial(self._stepwise, position, results, stacks, rows)
            final, *yields = unless_spoiled(
                [final, *yields], stepwise, has_gradients=self.target.has_gradients
            )
        last[position], stacks = final, stacks | dict(zip(results, yields, strict=True))
        masked = {*handed, *results}
        others = [x for x in dict.fromkeys(body.outputs[op.carries :]) if x not in masked]
        finals, found = self._part(late, others, stacks, None)
        last, stacks = last | finals, stacks | found
        return [*(last[n] for n in range(op.carries)), *(stacks[x] for x in body.outputs[op.carries :])]

    def _stepwise(
        self, position: int, results: Sequence[Value], stacks: Mapping[Value, Tensor], rows: RowPlaces | None
    ) -> list[Tensor]:
        """The last value of one carry and the stacks of its results, from a scan of its steps."""
        carries, _ = self._needed_by([self.body.inputs[position], *results], stacks)
        found = self._scanned(carries, results, stacks, rows, _as_it_is)
        return [found[carries.index(position)], *found[len(carries) :]]

    def _needed_by(
        self, values: Sequence[Value], given: Container[Value] = ()
    ) -> tuple[list[int], set[Value]]:
        """The carries that these values need at any distance, and all that is computed for both."""
        body, carries, moving = self.body, list[int](), self.op.carries + self.op.sequences
        while True:
            roots = [*values, *(body.outputs[n] for n in carries)]
            nodes = body.nodes_for(roots, given)
            used = {x for x in (*roots, *(x for node in nodes for x in node.operands)) if x not in given}
            if (found := [n for n in range(self.op.carries) if body.inputs[n] in used]) == carries:
                varying = body.following(body.inputs[:moving]) - set(body.inputs[self.op.carries :])
                return carries, used & varying
            carries = found

    def _part(
        self,
        carries: Sequence[int],
        wanted: Sequence[Value],
        stacks: Mapping[Value, Tensor],
        rows: RowPlaces | None,
    ) -> tuple[dict[int, Tensor], dict[Value, Tensor]]:
        """The last values of some carries, and the stacks of the values `wanted`."""

        def build(op: p.Scan, body: IRGraph, operands: Sequence[Tensor]) -> list[Tensor]:
            return in_chunks_of_steps(op, body, operands, self.target, is_long=True) or _unchunked(
                op, body, operands
            )

        found = self._scanned(carries, wanted, stacks, rows, build) if carries or wanted else []
        return dict(zip(carries, found, strict=False)), dict(zip(wanted, found[len(carries) :], strict=True))

    def _scanned(
        self,
        carries: Sequence[int],
        wanted: Sequence[Value],
        stacks: Mapping[Value, Tensor],
        rows: RowPlaces | None,
        build: Callable[[p.Scan, IRGraph, Sequence[Tensor]], list[Tensor]],
    ) -> list[Tensor]:
        """Makes a smaller scan, whose sequences are the `stacks`, and has `build` give its results."""
        op, body, own, count = self.op, self.body, Builder(self.builder.guards), len(carries)
        initial, _, invariants, lengths = op.split(self.operands)
        inputs = (*(body.inputs[n] for n in carries), *stacks, *body.inputs[op.carries + op.sequences :])
        outputs, own.sources = (*(body.outputs[n] for n in carries), *wanted), self.builder.sources
        part = IRGraph(inputs, tuple(body.nodes_for(outputs, set(inputs))), outputs)
        results = inline(own, part, [own.input(TensorType(x.dtype, x.shape)) for x in inputs])
        graph = own.finish(
            [*results[:count], *map(rows.rows_first, wanted, results[count:])] if rows else results
        )
        smaller = control.scan_of(graph, count, len(stacks), op.steps, op.reverse, op.masked, op.longest)
        ends = [] if lengths is None else [lengths]
        found = build(smaller, graph, [*(initial[n] for n in carries), *stacks.values(), *invariants, *ends])
        self.builder.sources = own.sources  # Fission leaves those of its last part.
        return [*found[:count], *map(rows.restored, wanted, found[count:])] if rows else found

    def _tensor(self, value: Value) -> Tensor:
        """The tensor of a constant, or of a value from one of the graphs around the scan."""
        if (known := known_value(value)) is not None:
            return self.builder.constant(known, value.dtype)
        node = value.producer
        scopes = (
            x for x in self.builder.scopes if node in x.nodes or value in (*x.inputs, *x.captures.values())
        )
        return Tensor(self.builder.proxy, value, next(scopes))


def _as_it_is(op: p.Scan, body: IRGraph, operands: Sequence[Tensor]) -> list[Tensor]:
    return operands[0].builder.emit_many(op, operands, [body.copied()])


def _unchunked(op: p.Scan, body: IRGraph, operands: Sequence[Tensor]) -> list[Tensor]:
    """What is off the cycles is done for all steps at once. But lengths are left to a scan, which masks."""
    builder, (carries, sequences, invariants, _) = operands[0].builder, op.split(operands)
    sizes = [rough_size(product(x.shape)) for x in (*body.inputs, *body.outputs[op.carries :])]
    is_large = max(sizes[: op.carries], default=0) > _LARGE_STATE * max(sizes[op.carries :])
    if is_large or (op.masked and (op.carries or not op.is_packed)):
        return _as_it_is(op, body, operands)
    if not (op.reverse[0] and op.carries):
        return fission(builder, body, carries, sequences, invariants)
    results = fission(builder, body, carries, [flip(x, 0) for x in sequences], invariants)
    return [*results[: op.carries], *(flip(y, 0) for y in results[op.carries :])]
