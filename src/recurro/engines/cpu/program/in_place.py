"""Finds the outputs of a program that may be given the memory of an input, so that a state changes in place.

That takes two things. Each element of the input is loaded before that of the output is stored. And no check
can fail once the output has been stored to, since a call that fails must change nothing.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recurro.engines.cpu.kernel.map_schedule import schedule_map
from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.program.state_steps import block_of, is_large_state, offsets_in
from recurro.ir.dims import Dim, Symbol, substitute, symbols_of
from recurro.ir.signature import Signature
from recurro.lower.kernels import (
    Branch,
    Kernel,
    Loop,
    Map,
    Program,
    Recurrence,
    Step,
    Store,
    all_kernels,
    all_steps,
    inner_steps,
    loaded,
    stored,
)
from recurro.lower.precompute import precompute
from recurro.lower.scalar import Buffer, Check, Let, Load, Rewriter, Scalar, extent, walk


class InPlace(NamedTuple):
    """The `pairs` are positions of an output and an input. They hold where the `single` symbols are all 1.

    If the program `is_brief`, neither a size nor the data then sets how many steps it takes.
    """

    pairs: Sequence[tuple[int, int]] = ()
    single: Sequence[Symbol] = ()
    is_brief: bool = False


def may_update_state(step: Step) -> bool:
    """Whether it is a map that loads a large input, and stores an output of the same size."""
    outputs = [x.size for x in stored(step) if is_large_state(x)] if type(step) is Map else []
    return bool(outputs) and any(x.role == "input" and x.size in outputs for x in loaded(step))


def in_place_pairs(program: Program, signature: Signature, target: Target) -> InPlace:
    """For a pool's tables, a pair means that each stream may write the row that it reads."""
    tables = {n: port.updates for n, port in enumerate(signature.outputs) if port.updates is not None}
    wanted = list(tables.items()) or [
        (n, m)
        for n, y in enumerate(signature.outputs)
        if is_large_state(program.outputs[n]) and y.strides is None
        for m, x in enumerate(signature.inputs)
        if (x.dtype, x.shape, x.strides) == (y.dtype, y.shape, None)
    ]
    if not any(is_large_state(program.outputs[n]) for n, _ in wanted):
        return InPlace()
    single: dict[Symbol, None] = {}
    steps = list(_for_single_steps(program.steps, signature.symbols, single))
    orders = [_Order(steps, target)]
    if tables:
        # The streams have rows of their own, but one must not fail after another has been advanced.
        loops = [x for x in steps if any(program.outputs[n] in stored(x) for n in tables)]
        if _may_fail(steps[steps.index(loops[0]) :]):
            return InPlace()
        rows = signature.outputs[next(iter(tables))].shape[0]
        orders = [_Order(inner_steps(x), target, rows, x) for x in loops]
    pairs = [
        (n, m) for n, m in wanted if all(x.allows(program.inputs[m], program.outputs[n]) for x in orders)
    ]
    return InPlace(pairs, list(single), all(map(_is_brief, all_steps(steps))))


class _Order:
    """Knows which of some steps is the last to load each buffer, and the first to store to it.

    For a pool they lie in the loop over `streams`, and each table has so many `rows`.
    """

    def __init__(
        self, steps: Sequence[Step], target: Target, rows: Dim = 0, streams: Step | None = None
    ) -> None:
        self._steps, self._target, self._rows, self._streams = steps, target, rows, streams
        self._last_load = {x: n for n, step in enumerate(steps) for x in loaded(step)}
        self._first_store = {x: n for n, step in reversed(list(enumerate(steps))) for x in stored(step)}
        self._last_check = max((n for n, step in enumerate(steps) if _may_fail([step])), default=-1)

    def allows(self, old: Buffer, new: Buffer) -> bool:
        load, store = self._last_load.get(old, -1), self._first_store.get(new, len(self._steps))
        if self._last_check >= store or load > store:
            return False
        if load < store:
            return True
        match step := self._steps[store]:
            case Branch():
                return all(self._of(arm).allows(old, new) for arm in (step.then, step.otherwise))
            case Loop():
                return self._keeps_passes_apart(step, old, new) and self._of(step.steps).allows(old, new)
        return isinstance(step, Map) and self._replaces_each(step, old, new)

    def _of(self, steps: Sequence[Step]) -> "_Order":
        return _Order(steps, self._target, self._rows, self._streams)

    def _keeps_passes_apart(self, loop: Loop, old: Buffer, new: Buffer) -> bool:
        if loop.chunk is None or not loop.chunk.independent:
            return loop.kind == "sized"
        offsets = [
            at for x in all_kernels(loop.steps) for buffer in (old, new) for at in self._offsets(x, buffer)
        ]
        fixed = [symbol for symbol, _ in self._streams.sizes[:1]] if isinstance(self._streams, Loop) else []
        return block_of(offsets, loop.chunk.first, fixed) is not None

    def _replaces_each(self, kernel: Map, old: Buffer, new: Buffer) -> bool:
        """Whether each point loads only the elements that it stores, and is done just once."""
        if kernel.ordered or not may_update_state(kernel):
            return False
        schedule = schedule_map(kernel, self._target).without_repeats()
        is_exact = not (schedule.repeats_points or schedule.transposed)
        return is_exact and set(self._offsets(kernel, old)) <= set(self._offsets(kernel, new))

    def _offsets(self, kernel: Kernel, buffer: Buffer) -> list[Dim]:
        """A stream's row in a table, to read or to write, is named by the stream's own number."""
        chosen = [(x.symbol, x.index) for x in walk(kernel.scalars) if isinstance(x, Let)]
        chosen += (pair for store in kernel.stores for pair in store.indices)
        streams = {symbol: x.offset for symbol, x in chosen if isinstance(x, Load)}
        return [
            substitute(at, {x: streams.get(x, 0) for x in symbols_of(at) if extent(x) == self._rows})
            for at in offsets_in(kernel, buffer)
        ]


def _for_single_steps(
    steps: Sequence[Step], sizes: Sequence[Symbol], single: dict[Symbol, None]
) -> Iterator[Step]:
    """Puts in place of each branch that only sizes steer the steps that it runs if those are 1.

    It adds those sizes to `single`.
    """
    values: dict[Buffer, Scalar] = {}
    for step in steps:
        if isinstance(step, Map):
            values |= {x.buffer: x.value for x in step.stores if x.value.symbols <= set(sizes)}
        elif isinstance(step, Branch) and (value := values.get(step.condition)) is not None:
            store = Store(step.condition, 0, Rewriter(dict.fromkeys(value.symbols, 1))(value))
            if (condition := precompute(Map((), (store,)))) is not None:
                single |= dict.fromkeys(x for x in sizes if x in value.symbols)
                yield from step.then if condition[0] else step.otherwise
                continue
        yield step


def _may_fail(steps: Sequence[Step]) -> bool:
    return any(isinstance(x, Check) for kernel in all_kernels(steps) for x in walk(kernel.scalars))


def _is_brief(step: Step) -> bool:
    if isinstance(step, Loop) and step.kind != "sized" and not (step.chunk and step.chunk.independent):
        return step.condition is None and isinstance(extent(step.counter), int)
    return not isinstance(step, Recurrence) or isinstance(extent(step.time), int)
