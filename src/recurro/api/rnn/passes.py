"""Runs a layer's inference, forward and backward passes on a caller's arrays."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recurro.api.arrays import show_shape
from recurro.api.rnn import workspace as kept
from recurro.api.rnn.memory import CallMemory, Move, StridedArray, fixed_shape
from recurro.api.rnn.packed import PackedWeights, type_of, weight_types, weights_by_name
from recurro.api.rnn.short_way import ZEROS, short_way_for
from recurro.api.rnn.unpadded import Unpadded, pays
from recurro.api.rnn.workspace import RowLayout
from recurro.bounded import with_item
from recurro.compiler.options import Options
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.training.jobs import Job, Shapes
from recurro.compiler.training.passes import Differentiation, PassKind
from recurro.compiler.training.trainable import Trainable
from recurro.compiler.transfers import fill
from recurro.errors import InputError
from recurro.frontends.layers import LayerConfig, layer_source
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import TensorType
from recurro.plan.cache import digest_of

#: The types of this many pairs of T and B are remembered.
_MAX_SIZES = 1024


class _Types(NamedTuple):
    """The types in the calls that have one T and B."""

    steps: int
    batch: int
    #: Those of x and the states, and of y and the final states.
    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType]
    #: Those of the gradients of the inputs and the weights, and of the outputs.
    gradients: Sequence[TensorType]
    seeds: Sequence[TensorType]


class LayerPasses:
    """The compiled code of one configuration, whose digest is `layer`."""

    def __init__(
        self, config: LayerConfig, layer: int, device: str, threads: int | None, recompute: bool, wide: bool
    ) -> None:
        self.config, self._layer, self._wide = config, layer, wide
        self._sequences = 1 + (config.cell == "augru")
        first = self._sequences + len(config.states)
        floats = range(first + len(config.weights))

        def trainable(trains: bool, rows: RowLayout) -> Trainable:
            lengths = DType.I64 if rows is RowLayout.PADDED else None
            source = layer_source(config, states=True, lengths=lengths, packed=rows is RowLayout.UNPADDED)
            # Unpadded code does not know the sizes for a stamp.
            source = (
                kept.stamped(source, layer, rows) if trains and rows is not RowLayout.UNPADDED else source
            )
            # Training changes the weights at every step, so reordering them ahead would only add to its work.
            wrt, steady = (tuple(floats), ()) if trains else ((), tuple(floats[first:]))
            store = CodeStore(Options(device, threads), digest_of(config, layer, trains, int(rows)))
            return Trainable(source, Differentiation(wrt, recompute, wide, steady), store)

        self._trainables = {
            (trains, rows): trainable(trains, rows) for trains in (False, True) for rows in RowLayout
        }
        self._plain = self._trainables[False, RowLayout.WHOLE]
        #: The layers are numbered alike in the source graphs of all the passes.
        self.gpu, self.graph = self._plain.gpu, self._plain.source.graph
        can_unpad = self._sequences == 1 and not config.int8
        self._unpadded_weights = sum(math.prod(fixed_shape(x)) for x in weight_types(config)) * can_unpad
        self._types: dict[tuple[int, int], _Types] = {}
        self._layouts: dict[object, kept.WorkspaceLayout] = {}

    def job(self, kind: PassKind, steps: int, batch: int, has_lengths: bool) -> Job:
        """The code of a pass on row-major arrays."""
        trainable = self._trainables[kind != "inference", RowLayout(has_lengths)]
        return trainable.job(kind, self._shapes(trainable, steps, batch))

    def layout(self, steps: int, batch: int, has_lengths: bool) -> kept.WorkspaceLayout:
        if (found := self._layouts.get(key := (steps, batch, has_lengths))) is None:
            trainable = self._trainables[True, RowLayout(has_lengths)]
            found = kept.layout_for(batch, trainable.saved_types(self._shapes(trainable, steps, batch)))
            self._layouts = with_item(self._layouts, key, found, _MAX_SIZES)
        return found

    def try_forward(self, packed: Any, x: Any, state: Any, lengths: Any) -> tuple[Any, Any] | None:
        """Runs an inference that is like an earlier one with these weights, and else gives None."""
        if type(packed) is not PackedWeights or not isinstance(shape := getattr(x, "shape", None), tuple):
            return None
        trainable = self._plain if lengths is None else self._trainables[False, RowLayout.PADDED]
        if (short_way := packed._short_ways.get((trainable, shape, state is None))) is None:
            return None
        if lengths is None:
            return short_way.run(x, state, None)
        ends, hosted = _lengths(CallMemory(self.gpu, None), lengths, *shape[:2])
        if ends.strides or (hosted is not None and self._should_unpad(hosted, shape[0], trains=False)):
            return None
        return short_way.run(x, state, ends.array)

    def forward(
        self,
        memory: CallMemory,
        packed: Any,
        x: Any,
        state: Any,
        lengths: Any,
        workspace: Any,
        out: Any,
        scratch: Any,
    ) -> tuple[Any, Any]:
        inputs, types = self._inputs(memory, packed, x, state)
        steps, batch, trains = types.steps, types.batch, workspace is not None
        ends, hosted = (None, None) if lengths is None else _lengths(memory, lengths, steps, batch)
        y, final = _pair("out", out, "(y, final)")
        given = [("out: y", y), *self._each_state("out: final", final)]
        outputs = memory.outputs(given, types.outputs)
        block = memory.block("workspace", workspace, writable=True) if trains else None
        spare = _scratch(memory, scratch)
        unpadded = None if hosted is None or spare else self._unpadded(memory, inputs, hosted, block)
        rows, room = RowLayout.UNPADDED if unpadded else RowLayout(ends is not None), None
        stamp = kept.Stamp(self._layer, rows, steps, batch)
        if block is not None:
            place, room, *saved = self._layout_for(rows, inputs, unpadded).parts(memory, block)
            outputs += saved if unpadded else [place, *saved]
            if unpadded:
                fill("workspace", place.array, np.array(stamp), memory.stream)
        if ends is not None and (trains or ends.dtype is not DType.I64):
            room = room or memory.new([TensorType(DType.I64, (batch,))])[0]
            memory.move([Move(room, ends)])
            ends = room
        inputs += unpadded.tables if unpadded else [ends] if ends else []
        kind: PassKind = "forward" if trains else "inference"
        results = self._run(memory, rows, kind, packed, inputs, outputs, spare, unpadded)
        if block is not None:
            kept.note(block, stamp)
        y, *finals = _results(memory, given, results)
        return y, _as_given(finals)

    def backward(
        self,
        memory: CallMemory,
        packed: Any,
        forward: tuple[Any, Any, Any, Any],
        seeds: tuple[Any, Any],
        out: Any,
        grads: Any,
        overwrite: bool,
        scratch: Any,
    ) -> tuple[Any, Any, dict[str, Any]]:
        """Runs the backward pass. `forward` holds the forward pass's x, state, y and workspace."""
        x, state, y, workspace = forward
        if workspace is None:
            raise InputError("workspace: backward() needs the one that forward() has filled, got None")
        inputs, types = self._inputs(memory, packed, x, state)
        block = memory.block("workspace", workspace, writable=False)
        rows, lengths = kept.rows_in(memory, block, self._layer, types.steps, types.batch)
        unpadded = None if lengths is None else Unpadded(memory, lengths, types.steps)
        stamp, ends, *saved = self._layout_for(rows, inputs, unpadded).parts(memory, block)
        y_type, *final_types = types.outputs
        # The final states' gradients do not depend on those states.
        results = [memory.read("y", y, y_type), *[packed._zeros(x) for x in final_types]]
        offered = [("dy", seeds[0]), *self._each_state("dfinal", seeds[1])]
        seeded = {
            n: memory.read(what, given, types.seeds[n])
            for n, (what, given) in enumerate(offered)
            if given is not None
        }

        dx, dstate = _pair("out", out, "(dx, dstate)")
        names = [info.name for info in self.config.weights]
        given = [*self._each_sequence("out: dx", dx), *self._each_state("out: dstate", dstate)]
        count, first = self._sequences, len(given)
        given += [(x, None) for x in names] if grads is None else weights_by_name("grads", grads, self.config)
        outputs = memory.outputs(given, types.gradients, adding=0 if overwrite else len(names))
        if unpadded:
            results[0] = unpadded.gathered(results[0])
            seeded |= {0: unpadded.gathered(seeded[0])} if 0 in seeded else {}
        own = [*unpadded.tables, *results] if unpadded else [*[ends] * bool(rows), *results, stamp]
        operands = [*inputs, *own, *saved, *seeded.values()]
        spare = _scratch(memory, scratch)
        found = self._run(memory, rows, "backward", packed, operands, outputs, spare, unpadded, tuple(seeded))
        found = _results(memory, given, found)
        return (
            _as_given(found[:count]),
            _as_given(found[count:first]),
            dict(zip(names, found[first:], strict=True)),
        )

    def _run(
        self,
        memory: CallMemory,
        rows: RowLayout,
        kind: PassKind,
        packed: PackedWeights,
        inputs: list[StridedArray],
        outputs: list[StridedArray],
        scratch: StridedArray | None,
        unpadded: Unpadded | None,
        seeded: tuple[int, ...] | None = None,
    ) -> list[Any]:
        """The first input and the first output are padded sequences, even if the code is `unpadded`."""
        trainable, first = self._trainables[kind != "inference", rows], outputs[0]
        if unpadded:
            inputs, outputs = (
                [unpadded.gathered(inputs[0]), *inputs[1:]],
                [unpadded.room_for(first), *outputs[1:]],
            )
        shapes = tuple([x.shape for x in inputs[: len(trainable.source.inputs)]])
        job = trainable.job(kind, shapes, tuple([x.strides for x in inputs + outputs]), seeded)
        inputs = [*inputs, *packed._for(job, memory)]
        results = memory.run(job, inputs, outputs, scratch)
        if unpadded:
            results[0] = unpadded.spread(results[0], first)
        memory.finish(results)
        key = trainable, shapes[0], inputs[self._sequences].what == ZEROS
        is_plain = kind == "inference" and not unpadded and self._sequences == 1
        is_new = is_plain and key not in packed._short_ways
        if is_new and (short_way := short_way_for(job, inputs, outputs, len(self.config.states), self.gpu)):
            packed._short_ways = with_item(packed._short_ways, key, short_way, _MAX_SIZES)
        return results

    def _unpadded(
        self,
        memory: CallMemory,
        inputs: Sequence[StridedArray],
        lengths: Array,
        workspace: StridedArray | None,
    ) -> Unpadded | None:
        """The rows end to end, if that pays and needs no more workspace."""
        steps, batch, _ = inputs[0].shape
        if not self._should_unpad(lengths, steps, trains=workspace is not None):
            return None
        unpadded = Unpadded(memory, lengths, steps)
        needed = self._layout_for(RowLayout.UNPADDED, inputs, unpadded).size if workspace else 0
        return None if needed and needed > self.layout(steps, batch, True).size else unpadded

    def _should_unpad(self, lengths: Array, steps: int, trains: bool) -> bool:
        """On a CPU, inference skips the padding anyway."""
        on_gpu = self.gpu is not None
        return (trains or on_gpu) and pays(lengths, steps, self._unpadded_weights, trains, on_gpu)

    def _layout_for(
        self, rows: RowLayout, inputs: Sequence[StridedArray], unpadded: Unpadded | None
    ) -> kept.WorkspaceLayout:
        steps, batch, _ = inputs[0].shape
        if unpadded is None:
            return self.layout(steps, batch, rows is RowLayout.PADDED)
        if (found := self._layouts.get(key := (unpadded.count, *(x.shape for x in unpadded.tables)))) is None:
            shapes = tuple([x.shape for x in (unpadded.room_for(inputs[0]), *inputs[1:], *unpadded.tables)])
            found = kept.layout_for(batch, self._trainables[True, rows].saved_types(shapes))
            self._layouts = with_item(self._layouts, key, found, _MAX_SIZES)
        return found

    def _inputs(
        self, memory: CallMemory, packed: Any, x: Any, state: Any
    ) -> tuple[list[StridedArray], _Types]:
        """Gives the inputs that have gradients (x, the states and the weights), and the call's types."""
        config = self.config
        if not isinstance(packed, PackedWeights):
            raise InputError(f"packed: expected what pack() returns, got {type(packed).__name__}")
        if not packed._suits(config, self.gpu):
            raise InputError(
                "packed: these weights were packed for a layer with other weights, or another device"
            )
        (_, first), *others = *self._each_sequence("x", x), *self._each_state("state", state)
        first, form = memory.opened("x", first)
        if len(form.shape) != 3:
            raise InputError(f"x: expected shape [T, B, {config.input_size}], got {show_shape(form.shape)}")
        types = self._types.get(form.shape[:2]) or self._add_types(*form.shape[:2])
        inputs = [memory.read_opened("x", first, form, types.inputs[0])]
        for n, (what, array) in enumerate(others, 1):
            is_zero = array is None and n >= self._sequences
            inputs.append(
                packed._zeros(types.inputs[n]) if is_zero else memory.read(what, array, types.inputs[n])
            )
        return inputs + packed._plain, types

    def _add_types(self, steps: int, batch: int) -> _Types:
        source, count = self._plain.source, self._sequences + len(self.config.states)
        inputs, outputs = (
            [type_of(x, steps, batch) for x in side] for side in (source.inputs[:count], source.outputs)
        )
        gradients, seeds = (
            list(map(self._gradient, x)) for x in ([*inputs, *weight_types(self.config)], outputs)
        )
        types = _Types(steps, batch, inputs, outputs, gradients, seeds)
        self._types = with_item(self._types, (steps, batch), types, _MAX_SIZES)
        return types

    def _each_sequence(self, what: str, given: Any) -> list[tuple[str, Any]]:
        if self._sequences == 1:
            return [(what, given)]
        return list(zip((what, f"{what}: attention"), _pair(what, given, "(x, attention)"), strict=True))

    def _each_state(self, what: str, given: Any) -> list[tuple[str, Any]]:
        if len(self.config.states) == 1:
            return [(what, given[0] if isinstance(given, tuple | list) and len(given) == 1 else given)]
        h, c = _pair(what, given, "(h, c)")
        return [(f"{what} h", h), (f"{what} c", c)]

    def _gradient(self, type: TensorType) -> TensorType:
        return TensorType(type.dtype.computed_as, type.shape) if self._wide else type

    def _shapes(self, trainable: Trainable, steps: int, batch: int) -> Shapes:
        return tuple(fixed_shape(type_of(info, steps, batch)) for info in trainable.source.inputs)


def _pair(what: str, given: Any, form: str) -> tuple[Any, Any]:
    if given is not None and not (isinstance(given, tuple | list) and len(given) == 2):
        raise InputError(f"{what}: expected a pair {form}, got {type(given).__name__}")
    return (None, None) if given is None else (given[0], given[1])


def _as_given(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _lengths(memory: CallMemory, given: Any, steps: int, batch: int) -> tuple[StridedArray, Array | None]:
    """Takes the rows' lengths. If they are on the host, it checks them at once, and also gives a copy."""
    if isinstance(given, list | tuple):
        if others := [n for n in given if not isinstance(n, int | np.integer)]:
            raise InputError(f"lengths: expected integers, got {others[0]!r:.80}")
        given = np.array([min(max(n, -1 << 62), 1 << 62) for n in given], np.int64)
    array, form = memory.opened("lengths", given)
    if form.dtype.kind not in "iu":
        raise InputError(f"lengths: expected integers, got dtype {form.dtype}")
    if not form.on_gpu and (outside := array[(array < 0) | (array > steps)]).size:
        raise InputError(f"lengths: expected values from 0 to {steps}, got {outside[0]}")
    array = array if form.on_gpu else array.astype(np.int64)
    return memory.read(
        "lengths", array, TensorType(DType.of(array.dtype), (batch,))
    ), None if form.on_gpu else array


def _scratch(memory: CallMemory, given: Any) -> StridedArray | None:
    return None if given is None else memory.block("scratch", given, writable=True, kept=False)


def _results(memory: CallMemory, given: Sequence[tuple[str, Any]], results: Sequence[Any]) -> list[Any]:
    return [memory.result(results[n]) if array is None else array for n, (_, array) in enumerate(given)]
