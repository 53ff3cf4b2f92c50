"""The ops on sequences and optionals, which are resolved at compile time where they can be."""

import functools
from collections.abc import Sequence
from contextlib import suppress

from recurro.errors import ModelError, NeedsDataError, ShapeError
from recurro.ir.dims import Dim, provably_nonnegative, total
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import UndecidedError
from recurro.ops import array as a
from recurro.ops.builder import Builder, Tensor, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.control.regions import tensors
from recurro.ops.composites.control.uneven import UnevenList
from recurro.ops.composites.tensors.indexing import take
from recurro.ops.composites.tensors.views import gather
from recurro.ops.control import scan
from recurro.ops.items import Item, Nothing, Subgraph, TensorList
from recurro.ops.loops.lists import UnequalEntryError, differing_axis
from recurro.ops.loops.room import room_of_entry, within_room
from recurro.ops.measuring import expression, measure_once, unless_empty

#: A tensor split into up to this many parts is sliced for each, as Split does.
_FEW = 16


@composite("sequence_empty", onnx="SequenceEmpty", method=None)
def sequence_empty(*, dtype: DType = DType.F32) -> TensorList:
    """Makes a sequence without tensors. Its `dtype` is ignored, since nothing can observe it."""
    return TensorList()


@composite("sequence_construct", onnx="SequenceConstruct", method=None)
def sequence_construct(*tensors: Tensor) -> TensorList:
    return TensorList(tuple(a.unsqueeze(x, 0) for x in tensors))


@composite("sequence_length", onnx="SequenceLength", method=None)
def sequence_length(sequence: TensorList, *, builder: Builder) -> Tensor:
    return builder.constant(sequence.length, DType.I64)


@composite("sequence_at", onnx="SequenceAt", method=None)
def sequence_at(sequence: TensorList, position: Tensor) -> Tensor:
    if isinstance(sequence, UnevenList):
        return _entry_of_uneven(sequence, position)
    if sequence.store is not None or not position.guards.has_hint(sequence.length):
        return _entry_of_growing(sequence, position)
    if _is_indexed(sequence.runs, position):
        return gather(a.concat(sequence.runs, 0), reshape(position, ()))
    _, after = _cut(sequence, _place(sequence, position, sequence.length - 1), position.builder)
    return a.squeeze(a.narrow(after[0], 0, 0, 1), 0)


@composite("sequence_insert", onnx="SequenceInsert", method=None)
def sequence_insert(sequence: TensorList, x: Tensor, position: Tensor | None = None) -> TensorList:
    if (elements := sequence.parts[0].runs) and elements[0].dtype is not x.dtype:
        raise ModelError(f"expected a tensor of dtype {elements[0].dtype}, got {x.dtype}")
    if position is None:
        return sequence.extended(a.unsqueeze(x, 0))
    if _is_indexed(runs := (*sequence.runs, a.unsqueeze(x, 0)), position):
        numbers, at = a.iota(x.builder, sequence.length + 1), _place_at_run_time(sequence, position, 0)
        order = a.where(numbers < at, numbers, a.where(numbers > at, numbers - 1, sequence.length))
        return TensorList((gather(a.concat(runs, 0), order),))
    before, after = _cut(sequence, _place(sequence, position, sequence.length), x.builder)
    return TensorList((*before, a.unsqueeze(x, 0), *after))


@composite("sequence_erase", onnx="SequenceErase", method=None)
def sequence_erase(sequence: TensorList, position: Tensor | None = None, *, builder: Builder) -> TensorList:
    if (
        position is not None
        and _is_indexed(sequence.runs, position)
        and builder.guards.at_least(sequence.length, 2)
    ):
        numbers, at = a.iota(builder, sequence.length - 1), _place_at_run_time(sequence, position, 1)
        return TensorList((gather(a.concat(sequence.runs, 0), a.where(numbers < at, numbers, numbers + 1)),))
    place = _place(sequence, builder.constant(-1) if position is None else position, sequence.length - 1)
    return TensorList((*_cut(sequence, place, builder)[0], *_cut(sequence, place + 1, builder)[1]))


@composite("split_to_sequence", onnx="SplitToSequence", method=None)
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: bool = True
) -> TensorList:
    """Splits `x` into a sequence. `split` is the parts' sizes, or one size for all but the last.

    ONNX ignores `keepdims` when `split` is given. PyTorch writes `unbind` with both and a size of 1, so we
    honour it there, as ONNX Runtime does.
    """
    axis = a.axis_of(axis, x.rank)
    if split is not None and split.rank:
        return sequence_construct(*a.split(x, split.sizes("split"), axis))
    size = 1 if split is None else split.dim("split")
    if not keepdims and x.guards.equal(size, 1):
        return TensorList((a.move_axis(x, axis, 0),))
    if not x.guards.at_least(size, 1):
        raise ShapeError(f"split: expected a size of at least 1, got {x.guards.show([size])}")
    count = x.shape[axis] // size
    whole, rest = a.split(x, [count * size, x.shape[axis] - count * size], axis)
    last = sequence_construct(*([] if x.guards.equal(rest.shape[axis], 0) else [rest]))
    if isinstance(count, int) and count <= _FEW:
        return TensorList(sequence_construct(*a.split(whole, [size] * count, axis)).runs + last.runs)
    parts = reshape(whole, (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))
    return TensorList((a.move_axis(parts, axis, 0), *last.runs))


@composite("concat_from_sequence", onnx="ConcatFromSequence", method=None)
def concat_from_sequence(sequence: TensorList, *, axis: int, new_axis: bool = False) -> Tensor:
    elements = sequence.parts[0].runs
    if not elements or (sequence.length == 0 and not elements[0].guards.is_idle):
        raise ShapeError("the sequence is empty")
    if not new_axis and sequence.uneven_axis in (axis, axis + elements[0].rank):
        joined = a.move_axis(a.concat(elements, 0), 0, axis)
    elif new_axis:
        joined = a.move_axis(a.concat(sequence.runs, 0), 0, axis)
    else:
        joined = a.concat([a.join(run, axis) for run in sequence.runs], axis)
    return unless_empty(joined, sequence.length, "the length of the sequence")


@composite("sequence_map", onnx="SequenceMap", method=None)
def sequence_map(sequence: TensorList, *others: Item, body: Subgraph, builder: Builder) -> list[TensorList]:
    """Applies the body to each entry of the sequences, with any tensor operand whole.

    Neighbouring entries of one shape make a scan.
    """
    operands, guards = (sequence, *others), builder.guards
    rests = [x for x in operands if isinstance(x, TensorList)]
    if not all(guards.equal(x.length, sequence.length) for x in rests):
        raise ShapeError(f"expected sequences of one length, got {guards.show([x.length for x in rests])}")

    def step(_: list[Tensor], entries: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        each = iter(entries)
        return [], tensors(body(*(next(each) if isinstance(x, TensorList) else x for x in operands)))

    results = []
    while all(runs := [[run for run in x.runs if not guards.equal(run.shape[0], 0)] for x in rests]):
        count = functools.reduce(
            lambda m, n: n if guards.at_least(m, n) else m, (x[0].shape[0] for x in runs)
        )
        results.append(scan(builder, step, [], [a.narrow(x[0], 0, 0, count) for x in runs], count)[1])
        rests = [TensorList(tuple(_cut(x, count, builder)[1])) for x in rests]
    return [TensorList(tuple(stacks[n] for stacks in results)) for n in range(len(body.graph.outputs))]


@composite("optional", onnx="Optional", method=None)
def optional(value: Item | None = None, *, type: str | None = None) -> Item:
    """Makes an optional. The `type` of one without a value is ignored, since nothing can observe it."""
    return Nothing() if value is None else value


@composite("optional_has_element", onnx="OptionalHasElement", method=None)
def optional_has_element(value: Item | None = None, *, builder: Builder) -> Tensor:
    return builder.constant(not (value is None or isinstance(value, Nothing)))


@composite("optional_get_element", onnx="OptionalGetElement", method=None)
def optional_get_element(value: Item) -> Item:
    if isinstance(value, Nothing):
        raise ShapeError("the optional holds nothing")
    return value


def _entry_of_growing(sequence: TensorList, position: Tensor) -> Tensor:
    """Reads a sequence whose length changes with the trips, at a cost that does not."""
    guards, start = position.guards, total(())
    if position.known is not None:
        with suppress(UndecidedError, ShapeError):
            place = _place(sequence, position, sequence.length - 1)
            for run in reversed(sequence.runs):
                start += run.shape[0]
                if guards.at_least(inner := place - sequence.length + start, 0):
                    return a.squeeze(a.narrow(run, 0, inner, 1), 0)
    if sequence.store is None:
        raise NeedsDataError("it reads a sequence that grows")
    return _entries_at(sequence, _place_at_run_time(sequence, position, 1))


def _entry_of_uneven(sequence: UnevenList, position: Tensor) -> Tensor:
    """Its size is measured, once for all reads of that entry."""
    builder, most = position.builder, room_of_entry(position.builder)
    place = _place_at_run_time(sequence, position, 1)
    start, end = (_entries_at(sequence.bounds, n) for n in (place, place + 1))
    key = (*sequence.bounds.runs, expression(builder, position.value))
    size = measure_once(within_room(end - start, most + 1), most, key)
    return a.move_axis(_entries_at(sequence.slices, a.iota(builder, size) + start), 0, sequence.axis)


def _entries_at(sequence: TensorList, places: Tensor) -> Tensor:
    """Reads the entries where they lie: in the store, or in a run that has not been put there yet."""
    (first, *added), start = sequence.runs, sequence.runs[0].shape[0]
    if (axis := differing_axis(sequence.runs)) is not None:
        raise UnequalEntryError(TensorType(first.dtype, first.shape[1:]), axis)
    entries = take(_never_empty(first) if sequence.store is None else sequence.store, [places], 0)
    for run in added:
        is_earlier = reshape(places < start, (*places.shape, *[1] * (run.rank - 1)))
        entries = a.where(is_earlier, entries, take(_never_empty(run), [places - start], 0))
        start += run.shape[0]
    return entries


def _never_empty(run: Tensor) -> Tensor:
    is_short = not provably_nonnegative(run.shape[0] - 1)
    return a.pad(run, [0] * run.rank, [int(is_short), *[0] * (run.rank - 1)])


def _is_indexed(runs: Sequence[Tensor], position: Tensor) -> bool:
    """Tells whether to look `position` up at run time: it is no fixed number, and the entries stack into one
    tensor.
    """
    is_fixed = position.known is not None and position.known.dtype != object
    return len({run.shape[1:] for run in runs}) == 1 and not is_fixed


def _place_at_run_time(sequence: TensorList, position: Tensor, short_of_end: int) -> Tensor:
    given = a.bounded(reshape(position, ()), -sequence.length, sequence.length - short_of_end, "position")
    return a.where(given < 0, given + sequence.length, given)


def _place(sequence: TensorList, position: Tensor, last: Dim) -> Dim:
    guards, given = position.guards, position.dim("position")
    place = given if guards.at_least(given, 0) else given + sequence.length
    if not (guards.at_least(place, 0) and guards.at_least(last, place)):
        raise ShapeError(
            f"position {guards.show([given])} is outside a sequence of {guards.show([sequence.length])}"
        )
    return place


def _cut(sequence: TensorList, place: Dim, builder: Builder) -> tuple[list[Tensor], list[Tensor]]:
    """Cuts a sequence into the runs before `place` and those from it on. None of the latter is empty."""
    before, after = [], []
    for run in sequence.runs:
        length = run.shape[0]
        if builder.guards.at_least(place, length):
            before.append(run)
        elif builder.guards.at_least(0, place):
            after += [] if length == 0 else [run]
        else:
            before.append(a.narrow(run, 0, 0, place))
            after.append(a.narrow(run, 0, place, length - place))
        place = place - length
    return before, after
