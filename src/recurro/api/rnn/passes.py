"""Runs a layer's inference, forward and backward passes on a caller's arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recurro.api.arrays import show_shape
from recurro.api.rnn import workspace as kept
from recurro.api.rnn.memory import CallMemory, StridedArray, fixed_shape
from recurro.api.rnn.packed import PackedWeights, type_of, weights_by_name
from recurro.compiler.options import Options
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.variants.jobs import Job, Shapes
from recurro.compiler.variants.passes import Differentiation, PassKind
from recurro.compiler.variants.training import Trainable
from recurro.errors import InputError
from recurro.frontends.layers import LayerConfig, layer_source
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.plan.cache import digest_of


class LayerPasses:
    """The compiled code of one configuration, whose digest is `layer`."""

    def __init__(
        self, config: LayerConfig, layer: int, device: str, threads: int | None, recompute: bool, wide: bool
    ) -> None:
        self.config, self._layer, self._wide = config, layer, wide
        self._sequences = 1 + (config.cell == "augru")
        first = self._sequences + len(config.states)
        floats = range(first + len(config.weights))

        def trainable(trains: bool, has_lengths: bool) -> Trainable:
            source = layer_source(config, states=True, lengths=DType.I64 if has_lengths else None)
            source, wrt = (kept.stamped(source, layer, has_lengths), floats) if trains else (source, range(0))
            how = Differentiation(tuple(wrt), recompute, wide, tuple(floats[first:]))
            identity = digest_of(config, layer, trains, has_lengths)
            return Trainable(source, how, CodeStore(Options(device, threads), identity))

        self._trainables = {(a, b): trainable(a, b) for a in (False, True) for b in (False, True)}
        self.gpu = self._trainables[False, False].gpu
        #: The layers are numbered alike in the source graphs of all the passes.
        self.graph = self._trainables[False, False].source.graph

    def job(self, kind: PassKind, steps: int, batch: int, has_lengths: bool) -> Job:
        """The code of a pass on row-major arrays."""
        trainable = self._trainables[kind != "inference", has_lengths]
        return trainable.job(kind, self._shapes(trainable, steps, batch))

    def kept_types(self, steps: int, batch: int, has_lengths: bool) -> list[TensorType]:
        trainable = self._trainables[True, has_lengths]
        return kept.contents(batch, trainable.saved_types(self._shapes(trainable, steps, batch)))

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
        inputs, steps, batch = self._inputs(memory, packed, x, state)
        has_lengths = lengths is not None
        trainable = self._trainables[workspace is not None, has_lengths]
        ends = [_lengths(memory, lengths, steps, batch)] if has_lengths else []
        types = [type_of(info, steps, batch) for info in trainable.source.outputs]
        y, final = _pair("out", out, "(y, final)")
        given = [("out: y", y), *self._each_state("out: final", final)]
        outputs = _outputs(memory, given, types)
        own: list[StridedArray] = []
        if workspace is not None:
            block = memory.block("workspace", workspace, writable=True)
            stamp, room, *saved = kept.parts(memory, block, self.kept_types(steps, batch, has_lengths))
            own = [stamp, *saved]
        spare = _scratch(memory, scratch)
        if has_lengths and (workspace is not None or ends[0].dtype is not DType.I64):
            room = memory.new(TensorType(DType.I64, (batch,))) if workspace is None else room
            memory.assign(room, ends[0])
            ends = [room]
        kind: PassKind = "inference" if workspace is None else "forward"
        self._run(memory, trainable, kind, packed, [*inputs, *ends], [*outputs, *own], spare)
        if workspace is not None:
            kept.note(block, kept.Stamp(self._layer, has_lengths, steps, batch))
        y, *finals = _results(memory, given, outputs)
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
        inputs, steps, batch = self._inputs(memory, packed, x, state)
        block = memory.block("workspace", workspace, writable=False)
        has_lengths = kept.has_lengths(memory, block, self._layer, steps, batch)
        trainable = self._trainables[True, has_lengths]
        stamp, ends, *saved = kept.parts(memory, block, self.kept_types(steps, batch, has_lengths))
        y_type, *final_types = (type_of(info, steps, batch) for info in trainable.source.outputs[:-1])
        # The final states' gradients do not depend on those states.
        results = [memory.read("y", y, y_type), *(packed._zeros(type, memory) for type in final_types), stamp]
        offered = [("dy", seeds[0]), *self._each_state("dfinal", seeds[1])]
        seeded = {
            n: memory.read(what, given, self._gradient(type))
            for n, ((what, given), type) in enumerate(zip(offered, [y_type, *final_types], strict=True))
            if given is not None
        }

        dx, dstate = _pair("out", out, "(dx, dstate)")
        names = [info.name for info in self.config.weights]
        given = [*self._each_sequence("out: dx", dx), *self._each_state("out: dstate", dstate)]
        types = [self._gradient(TensorType(x.dtype, x.shape)) for x in inputs]
        outputs = _outputs(memory, given, types)
        targets = [(name, None) for name in names]
        if grads is not None:
            targets = [(what, array) for what, array, _ in weights_by_name("grads", grads, self.config)]
        outputs += _outputs(memory, targets, types[len(given) :], adds=not overwrite)
        operands = [*inputs, *[ends] * has_lengths, *results, *saved, *seeded.values()]
        self._run(
            memory, trainable, "backward", packed, operands, outputs, _scratch(memory, scratch), tuple(seeded)
        )

        found = _results(memory, [*given, *targets], outputs)
        count, first = self._sequences, len(given)
        return (
            _as_given(found[:count]),
            _as_given(found[count:first]),
            dict(zip(names, found[first:], strict=True)),
        )

    def _run(
        self,
        memory: CallMemory,
        trainable: Trainable,
        kind: PassKind,
        packed: PackedWeights,
        inputs: Sequence[StridedArray],
        outputs: Sequence[StridedArray],
        scratch: StridedArray | None,
        seeded: tuple[int, ...] | None = None,
    ) -> None:
        shapes = tuple(x.shape for x in inputs[: len(trainable.source.inputs)])
        job = trainable.job(kind, shapes, tuple(x.strides for x in (*inputs, *outputs)), seeded)
        memory.run(job, [*inputs, *packed._for(job, memory)], outputs, scratch)
        memory.finish()

    def _inputs(
        self, memory: CallMemory, packed: Any, x: Any, state: Any
    ) -> tuple[list[StridedArray], int, int]:
        """Gives the inputs that have gradients (x, the states and the weights), and then T and B."""
        config = self.config
        if not isinstance(packed, PackedWeights):
            raise InputError(f"packed: expected what pack() returns, got {type(packed).__name__}")
        if not packed._suits(config, self.gpu):
            raise InputError(
                "packed: these weights were packed for a layer with other weights, or another device"
            )
        given = [*self._each_sequence("x", x), *self._each_state("state", state)]
        shape = memory.opened(*given[0])[1].shape
        if len(shape) != 3:
            raise InputError(f"x: expected shape [T, B, {config.input_size}], got {show_shape(shape)}")
        steps, batch, _ = shape
        types = (type_of(info, steps, batch) for info in self._trainables[False, False].source.inputs)
        inputs = [
            packed._zeros(type, memory)
            if array is None and n >= self._sequences
            else memory.read(what, array, type)
            for n, ((what, array), type) in enumerate(zip(given, types, strict=False))
        ]
        return [*inputs, *packed._plain], steps, batch

    def _each_sequence(self, what: str, given: Any) -> list[tuple[str, Any]]:
        if self._sequences == 1:
            return [(what, given)]
        return list(zip((what, f"{what}: attention"), _pair(what, given, "(x, attention)"), strict=True))

    def _each_state(self, what: str, given: Any) -> list[tuple[str, Any]]:
        if len(self.config.states) == 1:
            return [(what, given[0] if isinstance(given, tuple | list) and len(given) == 1 else given)]
        return list(zip((f"{what} h", f"{what} c"), _pair(what, given, "(h, c)"), strict=True))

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


def _lengths(memory: CallMemory, given: Any, steps: int, batch: int) -> StridedArray:
    """Takes the rows' lengths. If they are on the host, it checks them before anything is written."""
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
    return memory.read("lengths", array, TensorType(DType.of(array.dtype), (batch,)))


def _outputs(
    memory: CallMemory, given: Sequence[tuple[str, Any]], types: Sequence[TensorType], *, adds: bool = False
) -> list[StridedArray]:
    return [
        memory.new(type) if array is None else memory.written(what, array, type, adds=adds)
        for (what, array), type in zip(given, types, strict=False)
    ]


def _scratch(memory: CallMemory, given: Any) -> StridedArray | None:
    return None if given is None else memory.block("scratch", given, writable=True, kept=False)


def _results(
    memory: CallMemory, given: Sequence[tuple[str, Any]], outputs: Sequence[StridedArray]
) -> list[Any]:
    return [
        memory.result(own) if array is None else array for (_, array), own in zip(given, outputs, strict=True)
    ]
