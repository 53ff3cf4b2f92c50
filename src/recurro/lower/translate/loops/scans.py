"""Translates the primitives of control flow, `scan`, `while`, `if` and `sized`, to steps."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from recurro.ir.dims import MAX_SIZE, Dim, Symbol, provably_nonnegative
from recurro.ir.graph import IRGraph, Node, Value
from recurro.lower.kernels import Branch, Loop, Step, is_reversed
from recurro.lower.offsets import Index, strides
from recurro.lower.rewrite.finish import finished
from recurro.lower.rewrite.fuse import fused
from recurro.lower.scalar import Apply, Convert, Load, Position, Scalar, position
from recurro.lower.translate.block import Block, LoweringOptions, axes_of
from recurro.lower.translate.loops.images import in_turns
from recurro.lower.translate.loops.in_place import homes_in, updated_in_place
from recurro.lower.translate.loops.scan_rows import PackedRows
from recurro.lower.translate.loops.sized import with_size
from recurro.lower.translate.loops.step_form import CONVOLUTION, Misfit, State, step_form
from recurro.lower.translate.products.pixels import as_image, image_region
from recurro.lower.views import Region, View, derived, filled
from recurro.ops import primitives as p
from recurro.ops.images import images_of

_NESTED = {
    p.If.name: "it has a branch that the data chooses",
    p.Sized.name: "it has a size that the data sets",
    p.Sort.name: "it sorts",
}


class BodyTranslator(Protocol):
    """A function that translates one region into a block, as `translate` does."""

    def __call__(
        self, block: Block, inputs: Sequence[View], homes: Mapping[Value, Region] = ..., /
    ) -> list[View]: ...


def scan(
    block: Block,
    op: p.Scan,
    body: BodyTranslator,
    operands: Sequence[View],
    graph: IRGraph,
    homes: Mapping[int, Region],
) -> list[View]:
    """Translates a scan whose body is `graph`: into one recurrence if that fits the step form, and else into
    a loop around ordinary kernels. The carries at `homes` already lie there, and stay there.
    """
    initial, sequences, invariants, lengths = op.split(operands)
    is_swapped = block.options.directions_inside_rows and len(op.reverse) > 1
    stacks = [
        Region.scratch(d, (op.steps, *s), (0, 2, 1, *range(3, 1 + len(s))) if is_swapped and s[2:] else None)
        for d, s in zip(op.yield_dtypes, op.yields, strict=True)
    ]
    if op.steps == 0:
        return [*initial, *(stack.view for stack in stacks)]
    sequences = [x if _is_cast_load(block, x) else block.strided(x) for x in sequences]
    invariants = [block.settled(x) for x in invariants]
    lengths = lengths and block.settled(lengths)
    counter = block.axis(op.steps, "t")
    rows = PackedRows(block, op, lengths) if lengths and op.is_packed else None

    def masked(n: int, result: View, past_end: View, time: Callable[[Index], Dim]) -> View:
        if rows is not None:
            return (
                _masked(result, past_end, rows.length, lambda _: position(rows.time))
                if n < op.carries
                else result
            )
        return result if lengths is None else _masked(result, past_end, lengths, time)

    def step(inner: Block, time: Callable[[Index], Dim], updated: Mapping[int, Region]) -> None:
        now = [x.moved(x.shape[1:], lambda i: (time(i), *i)) for x in sequences]
        results = body(
            inner, [*(state.current.view for state in states), *now, *invariants], homes_in(graph, updated)
        )
        past_end = [
            *(state.current.view for state in states),
            *(filled(s.shape[1:], 0, s.buffer.dtype) for s in stacks),
        ]
        places = [*(state.following for state in states), *(_at_time(stack, time) for stack in stacks)]
        for n, (place, result, other) in enumerate(zip(places, results, past_end, strict=True)):
            if n not in updated:
                inner.fill(place, masked(n, result, other, time))

    states = _states([rows.own(x) for x in initial] if rows else initial, homes)
    kept = [*(state.following.buffer for state in states), *(stack.buffer for stack in stacks)]
    try:
        for node in graph.nodes:
            if node.regions or node.op == p.Sort.name:
                raise Misfit(_NESTED.get(node.op, "it has a loop of its own"), node.sources)
        if homes:
            raise Misfit("it updates a state of the loop around it")
        if not provably_nonnegative(op.steps - 1):
            raise Misfit("its number of steps may be zero")
        # Over many steps, packing pays. The other options would add stages.
        options = LoweringOptions(weights_in_place=block.options.weights_in_place and op.steps == 1)
        inner = block.inner(row_major=True, options=options)
        step(inner, lambda _: 0 if op.steps == 1 else counter.dim, {})
        kernels = fused(inner.steps, kept, eagerly=True)
        found = step_form(block, kernels, states, stacks, counter, op.reverse, None if rows else lengths)
        block.steps += rows.spread(found) if rows else found
    except Misfit as misfit:
        assert rows is None, "only the standard cells are packed"
        if images := images_of(graph):
            laid, stacks, sequences = _as_images(block, op, graph, images, states, stacks, sequences)
            states = [states[n] if n in homes else state for n, state in enumerate(laid)]
        inner, updated = block.inner(), _updated(graph, states) if lengths is None else {}
        step(inner, lambda i: _time(counter, op.reverse, i), updated)
        if images and block.options.gathers and not (updated or homes or any(x.regions for x in graph.nodes)):
            steps, states = in_turns(block, inner.steps, states, stacks, counter)
        else:
            steps = _one_pass(inner, states, updated, stacks)
            _start(block, states, homes)
        if states:
            reason, culprits = _blame(misfit, graph)
            block.steps.append(Loop(counter, None, steps, "loop", reason, block.sources, culprits=culprits))
        else:
            reason = "it takes independent items one at a time"
            block.steps.append(Loop(counter, None, steps, "each", reason, block.sources))
    return [*(rows.finals(x) if rows else x.current.view for x in states), *(stack.view for stack in stacks)]


def while_loop(
    block: Block,
    op: p.While,
    body: BodyTranslator,
    operands: Sequence[View],
    graph: IRGraph,
    homes: Mapping[int, Region],
) -> list[View]:
    states = _states(operands[: op.carries], homes)
    invariants = [block.settled(x) for x in operands[op.carries :]]
    inner, updated = block.inner(), _updated(graph, states)
    results = body(inner, [*(state.current.view for state in states), *invariants], homes_in(graph, updated))
    for n, (state, result) in enumerate(zip(states, results, strict=True)):
        if n not in updated:
            inner.fill(state.following, result)
    steps = _one_pass(inner, states, updated)
    _start(block, states, homes)
    reason = "its number of steps is not known until it runs"
    condition = states[0].current.buffer
    block.steps.append(Loop(block.axis(MAX_SIZE, "t"), condition, steps, "loop", reason, block.sources))
    return [state.current.view for state in states]


def branch(
    block: Block,
    node: Node,
    arms: Sequence[BodyTranslator],
    operands: Sequence[View],
    homes: Mapping[int, Region],
) -> list[View]:
    """Translates an `if` or a `sized`. Each runs one region once, after it has read its first operand."""
    scalar = Region.scratch(operands[0].dtype, ())
    block.fill(scalar, operands[0])
    places = [homes.get(n) or Region.scratch(y.dtype, y.shape) for n, y in enumerate(node.outputs)]
    steps = []
    for arm, graph in zip(arms, node.regions, strict=True):
        inner = block.inner()
        for n, result in enumerate(arm(inner, operands[1:], homes_in(graph, homes))):
            if n not in homes:
                inner.fill(places[n], result)
        steps.append(tuple(finished(inner.steps, [place.buffer for place in places])))
    if node.op == p.Sized.name:
        block.steps.append(with_size(block, node.attributes["symbol"], scalar.buffer, steps[0]))
    else:
        block.steps.append(Branch(scalar.buffer, steps[0], steps[1], block.sources))
    return [place.view for place in places]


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


def _is_cast_load(block: Block, view: View) -> bool:
    """Tells whether `view` only converts a strided array, which costs less in each step than a copy would."""
    index = block.index(view.shape)
    value = source = view.at(index)
    while isinstance(source, Convert):
        source = source.operand
    is_strided = isinstance(source, Load) and strides(source.offset, axes_of(index)) is not None
    return is_strided and source is not value


def _states(initial: Sequence[View], homes: Mapping[int, Region]) -> list[State]:
    states = []
    for n, x in enumerate(initial):
        current, following = (Region.scratch(x.dtype, x.shape) for _ in range(2))
        states.append(State(x, homes.get(n, current), following))
    return states


def _as_images(
    block: Block,
    op: p.Scan,
    body: IRGraph,
    images: Collection[Value],
    states: Sequence[State],
    stacks: Sequence[Region],
    sequences: Sequence[View],
) -> tuple[list[State], list[Region], list[View]]:
    """Lays out the images among a scan's states and stacks as convolutions read them.

    For an engine that gathers, so are the sequences that they read, which saves a kernel in each step.
    """
    carried = zip(states, body.inputs, body.outputs, strict=False)
    states = [
        State(x.initial, *(image_region(block, old.dtype, old.shape) for _ in range(2)))
        if old in images or new in images
        else x
        for x, old, new in carried
    ]
    yielded = zip(stacks, body.outputs[op.carries :], strict=True)
    stacks = [image_region(block, y.dtype, x.shape, 2) if y in images else x for x, y in yielded]
    read = {node.operands[0] for node in body.nodes if node.op == p.Conv.name and block.options.gathers}
    fed = zip(sequences, body.inputs[op.carries :], strict=False)
    return states, stacks, [as_image(block, x, 2) if y in read else x for x, y in fed]


def _start(block: Block, states: Sequence[State], homes: Mapping[int, Region]) -> None:
    for n, state in enumerate(states):
        if n not in homes:
            block.fill(state.current, state.initial)


def _updated(body: IRGraph, states: Sequence[State]) -> dict[int, Region]:
    return {n: states[n].current for n in updated_in_place(body, len(states))}


def _one_pass(
    inner: Block, states: Sequence[State], updated: Mapping[int, Region], stacks: Sequence[Region] = ()
) -> tuple[Step, ...]:
    """Gives the steps of one pass of a loop: the body's, then those that make each following state the
    current one.
    """
    copies, copied = inner.inner(), [state for n, state in enumerate(states) if n not in updated]
    for state in copied:
        copies.fill(state.current, state.following.view)
    written = [*(state.following for state in copied), *(states[n].current for n in updated), *stacks]
    return (
        *finished(inner.steps, [region.buffer for region in written]),
        *finished(copies.steps, [state.current.buffer for state in copied]),
    )


def _time(counter: Symbol, reverse: Sequence[bool], index: Index) -> Dim:
    """Gives the time step that the direction of `index` has reached in pass `counter`."""
    group = index[0] if len(reverse) > 1 else 0
    return counter.dim + is_reversed(reverse, group) * (counter.high - 2 * counter.dim)


def _at_time(stack: Region, time: Callable[[Index], Dim]) -> Region:
    return Region(stack.buffer, stack.shape[1:], lambda i: stack.offset((time(i), *i)))


def _masked(live: View, other: View, lengths: View, time: Callable[[Index], Dim]) -> View:
    def at(i: Index) -> Scalar:
        running = Apply("lt", (Position(time(i)), lengths.at(i[: len(lengths.shape)])))
        return Apply("select", (running, live.at(i), other.at(i)))

    return derived(live.dtype, live.shape, at, [live, lengths])
