"""Translates a `scan`: into one recurrence if it fits the step form, and else into a loop of kernels."""

from collections.abc import Mapping, Sequence
from functools import partial

from recurro.errors import UnsupportedError
from recurro.ir.dims import Dim, Symbol, provably_nonnegative
from recurro.ir.graph import IRGraph, Value
from recurro.lower.kernels import Loop, Map, Step, is_reversed
from recurro.lower.offsets import Index, strides
from recurro.lower.rewrite.fuse import fused, pruned
from recurro.lower.scalar import Convert, Load, chooses_a_load
from recurro.lower.translate.block import Block, LoweringOptions, axes_of
from recurro.lower.translate.loops.bodies import (
    BodyTranslator,
    one_pass,
    start_states,
    states_of,
    updated_states,
)
from recurro.lower.translate.loops.distribution import Part, distributed, mixes_rows
from recurro.lower.translate.loops.images import as_images, in_turns
from recurro.lower.translate.loops.in_place import homes_in
from recurro.lower.translate.loops.misfit import CONVOLUTION, Misfit
from recurro.lower.translate.loops.scan_rows import PackedRows, PaddedRows, Time
from recurro.lower.translate.loops.step_form import Course, step_form
from recurro.lower.translate.loops.step_products import with_plain_products
from recurro.lower.views import Region, View
from recurro.ops import primitives as p
from recurro.ops.images import images_of

_NESTED = {
    p.If.name: "it has a branch that the data chooses",
    p.Sized.name: "it has a size that the data sets",
    p.Sort.name: "it sorts",
}


def scan(
    block: Block,
    op: p.Scan,
    body: BodyTranslator,
    operands: Sequence[View],
    graph: IRGraph,
    homes: Mapping[int, Region],
) -> list[View]:
    """Translates a scan whose body is `graph`. The carries at `homes` already lie there, and stay there."""
    if op.steps == 0:
        return [*op.split(operands)[0], *(stack.view for stack in _stacks_of(block, op, graph))]
    translation = _Scan(block, op, body, operands, graph, homes)
    try:
        translation.as_recurrence()
    except Misfit as misfit:
        if op.is_packed:
            raise UnsupportedError(f"a packed scan must be fused, but {misfit}") from None
        translation.as_loop(misfit.with_traceback(None))
    return translation.results()


class _Scan:
    """One scan of at least one step, with the buffers of its states and its stacks."""

    def __init__(
        self,
        block: Block,
        op: p.Scan,
        body: BodyTranslator,
        operands: Sequence[View],
        graph: IRGraph,
        homes: Mapping[int, Region],
    ) -> None:
        self._block, self._op, self._body, self._graph, self._homes = block, op, body, graph, homes
        initial, sequences, invariants, lengths = op.split(operands)
        self._stacks = _stacks_of(block, op, graph)
        self._sequences = [_in_memory(block, x, graph) for x in sequences]
        self._invariants = [block.settled(x) for x in invariants]
        lengths = lengths and block.settled(lengths)
        self._counter = block.axis(op.steps, "t")
        self._rows = PackedRows(block, op, lengths) if lengths and op.is_packed else PaddedRows(lengths)
        self._states = states_of([self._rows.own(x) for x in initial], homes)

    def results(self) -> list[View]:
        return [*map(self._rows.finals, self._states), *(stack.view for stack in self._stacks)]

    def as_recurrence(self) -> None:
        """Adds its steps in the step form to the block, or raises a Misfit."""
        block, op, counter, states, stacks = self._block, self._op, self._counter, self._states, self._stacks
        for node in self._graph.nodes:
            if node.regions or node.op == p.Sort.name:
                raise Misfit(_NESTED.get(node.op, "it has a loop of its own"), node.sources)
        if self._homes:
            raise Misfit("it updates a state of the loop around it")
        if not provably_nonnegative(op.steps - 1):
            raise Misfit("its number of steps may be zero")
        # Over many steps, packing pays. The other options would add stages.
        options = LoweringOptions(weights_in_place=block.options.weights_in_place and op.steps == 1)
        inner = block.inner(row_major=True, options=options)
        self._step(inner, lambda _: 0 if op.steps == 1 else counter.dim, {})
        carried, stacked = [x.following.buffer for x in states], [stack.buffer for stack in stacks]
        kernels = []
        for step in pruned(inner.steps, [*carried, *stacked]):
            if not isinstance(step, Map) or step.ordered:
                raise Misfit("it writes elements by index (a scatter)", step.sources, p.Scatter)
            kernels.append(step)
        current = (state.current.buffer for state in states)
        whole = Part(
            with_plain_products(kernels, current, counter, finds_weights=op.steps != 1), states, stacked
        )
        parts = distributed(whole, counter) if len(op.reverse) == 1 else [whole]
        if parts[1:] and (lengths := self._rows.lengths) and mixes_rows(whole, len(lengths.shape)):
            parts = [whole]  # A row that has ended would pass nothing on, but the others still read it.
        try:
            found = [step for part in parts for step in self._step_form(part)]
        except Misfit:
            if len(parts) == 1:
                raise
            found = self._step_form(whole)
        block.steps += self._rows.spread(found)

    def _step_form(self, part: Part) -> list[Step]:
        kept = [*(state.following.buffer for state in part.states), *part.stacks]
        kernels = [x for x in fused(part.kernels, kept, eagerly=True) if isinstance(x, Map)]
        course = Course(self._counter, self._op.reverse, self._rows.lengths, self._op.is_packed)
        return step_form(self._block, kernels, part.states, part.stacks, course)

    def as_loop(self, misfit: Misfit) -> None:
        """Adds a loop around ordinary kernels to the block."""
        block, graph, counter, homes = self._block, self._graph, self._counter, self._homes
        if images := images_of(graph):
            laid, self._stacks, self._sequences = as_images(
                block, self._op, graph, images, self._states, self._stacks, self._sequences
            )
            self._states = [self._states[n] if n in homes else state for n, state in enumerate(laid)]
        inner, updated = block.inner(), {} if self._op.masked else updated_states(graph, self._states)
        self._step(inner, partial(_time, counter, self._op.reverse), updated)
        if images and block.options.gathers and not (updated or homes or any(x.regions for x in graph.nodes)):
            steps, self._states = in_turns(block, inner.steps, self._states, self._stacks, counter)
        else:
            steps = one_pass(inner, self._states, updated, self._stacks)
            start_states(block, self._states, homes)
        if self._states:
            reason, culprits = _blame(misfit, graph)
            block.steps.append(Loop(counter, None, steps, "loop", reason, block.sources, culprits=culprits))
        else:
            reason = "it takes independent items one at a time"
            block.steps.append(Loop(counter, None, steps, "each", reason, block.sources))

    def _step(self, inner: Block, time: Time, updated: Mapping[int, Region]) -> None:
        """Translates the body into `inner`, and stores its results, but for those that it has `updated`."""
        states, stacks, rows = self._states, self._stacks, self._rows
        now = [x.moved(x.shape[1:], lambda i: (time(i), *i)) for x in self._sequences]
        current = [state.current.view for state in states]
        results = self._body(inner, [*current, *now, *self._invariants], homes_in(self._graph, updated))
        for n, (state, result) in enumerate(zip(states, results, strict=False)):
            if n not in updated:
                inner.fill(state.following, rows.carried(result, current[n], time))
        for stack, result in zip(stacks, results[len(states) :], strict=True):
            inner.fill(_at_time(stack, time), rows.yielded(result, stack, time))


def _stacks_of(block: Block, op: p.Scan, body: IRGraph) -> list[Region]:
    stacks = []
    for dtype, shape, value in zip(op.yield_dtypes, op.yields, body.outputs[op.carries :], strict=True):
        has_groups = len(shape) > 2 and (len(op.reverse) > 1 or _has_heads_first(value))
        order = (0, 2, 1, *range(3, 1 + len(shape)))
        stacks.append(
            Region.scratch(
                dtype,
                (op.steps, *shape),
                order if has_groups and block.options.directions_inside_rows else None,
            )
        )
    return stacks


def _has_heads_first(value: Value) -> bool:
    """Whether the body has swapped its first two axes, as it does to multiply heads by their weights."""
    while (node := value.producer) and node.op in (p.Cast.name, p.Reshape.name):
        value = node.operands[0]
    return node is not None and node.op == p.Transpose.name and node.attributes["order"][:2] == (1, 0)


def _blame(misfit: Misfit, body: IRGraph) -> tuple[str, frozenset[int]]:
    """Gives the reason to report for a misfit, and the source nodes at fault.

    A kernel does the work of many nodes, so they are narrowed down by their primitives.
    """

    def suspects(*ops: type[p.Primitive]) -> frozenset[int]:
        names = {op.name for op in ops}
        return misfit.sources & {n for node in body.nodes if node.op in names for n in node.sources}

    culprits = suspects(*misfit.ops) or misfit.sources
    # Once its taps are merged into one axis, a convolution looks like a product that mixes rows.
    convolutions = culprits & suspects(p.Conv)
    return (CONVOLUTION, convolutions) if convolutions else (str(misfit), culprits)


def _in_memory(block: Block, sequence: View, body: IRGraph) -> View:
    """Gives a sequence in a form that a step can read. Products of bfloat16 want each vector in one piece."""
    # Without products, a GPU's steps take as long as their bytes do, and a copy would add half as many.
    is_lean = block.options.gathers and not any(x.op in (p.Matmul.name, p.Conv.name) for x in body.nodes)
    if is_lean and (shifted := sequence.unjoined) and chooses_a_load(shifted.at(block.index(shifted.shape))):
        return shifted
    if not block.options.keeps_narrow(sequence.dtype):
        return sequence if _is_cast_load(block, sequence) else block.strided(sequence)
    rank = len(sequence.shape)
    is_scattered = not (images_of(body) or block.has_unit_stride(sequence, rank - 1))
    return block.stored(sequence, range(rank)) if is_scattered else block.strided(sequence)


def _is_cast_load(block: Block, view: View) -> bool:
    """Tells whether `view` only converts a strided array, which costs less in each step than a copy would."""
    index = block.index(view.shape)
    value = source = view.at(index)
    while isinstance(source, Convert):
        source = source.operand
    is_strided = isinstance(source, Load) and strides(source.offset, axes_of(index)) is not None
    return is_strided and source is not value


def _time(counter: Symbol, reverse: Sequence[bool], index: Index) -> Dim:
    """Gives the time step that the direction of `index` has reached in pass `counter`."""
    group = index[0] if len(reverse) > 1 else 0
    return counter.dim + is_reversed(reverse, group) * (counter.high - 2 * counter.dim)


def _at_time(stack: Region, time: Time) -> Region:
    return Region(stack.buffer, stack.shape[1:], lambda i: stack.offset((time(i), *i)))
