"""Runs many frames in one lifted call: those of a recording, or one from each stream of a pool's tick."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from recurro.api.arrays import as_array, checked_input, require_dict, show_shape
from recurro.api.core import ModelCore
from recurro.api.streaming.states import Shapes, States
from recurro.compiler.random_keys import BLANK_KEY
from recurro.compiler.segments.lifted_segment import LiftedSegment
from recurro.compiler.segments.lifts import Across, Lift
from recurro.compiler.transfers import copied, is_on_gpu, on_host
from recurro.errors import InputError
from recurro.ir.dims import Symbol, as_symbol, evaluate
from recurro.ir.dtype import Array, DType
from recurro.ir.source import TensorInfo
from recurro.printable import printable
from recurro.runtime.executable import CHECKED_STREAM, Executable

#: Frames that lie in another order than executables take are copied about this many bytes at a time.
_PIECE_BYTES = 1 << 22


class FormVariant(NamedTuple):
    """The code that a form has chosen, with all that a call of it needs.

    It serves while `key` stays the same: the states' shapes, and the elements of the `shaping` inputs.
    """

    key: object
    shaping: Collection[int]
    segment: LiftedSegment
    executable: Executable
    sizes: Mapping[Symbol, int]
    #: The symbol for the number of frames.
    counted: Symbol
    #: The position, shape and dtype of one frame of each output that is not a state.
    frames: Mapping[str, tuple[int, tuple[int, ...], Any]]

    @property
    def is_baked(self) -> bool:
        """Whether some inputs' elements are constants of the code, which its native entry does not check."""
        return any(variant.baked for variant in self.segment.cache.variants)


class FrameForm:
    """What is worked out once for all the lifted calls whose feeds differ only in their number of frames.

    Making one checks the feeds, and puts them back in `feeds` in the form that executables take. Later feeds
    with the same `key` need no checks.
    """

    def __init__(
        self, core: ModelCore, states: States, across: Across, framed: Collection[str], feeds: dict[str, Any]
    ) -> None:
        states.refuse_as_feeds(feeds, "set stream.state" if across == "time" else "give it to open")
        self.core, self.states, self.framed = core, states, frozenset(framed)
        self.key: object = None
        self.runner = core.runner_for(feeds, [name for _, name in states.pairs])
        feeds.update({x.name: self._checked(x, feeds[x.name]) for x in self.runner.inputs if x.name in feeds})
        #: The shapes of one frame, and of each fixed input.
        self.shapes: Shapes = {name: getattr(x, "shape", ())[name in framed :] for name, x in feeds.items()}
        self.inputs = inputs = {info.name: n for n, info in enumerate(self.runner.inputs)}
        outputs = {info.name: n for n, info in enumerate(core.declared.outputs)}
        self.lift = Lift(
            across,
            tuple((outputs[y], inputs[x]) for y, x in states.pairs),
            tuple((inputs[name], count) for name, count in states.context.items()),
            tuple(sorted(inputs[name] for name in framed)),
        )
        results = [y for y, _ in self.lift.states(len(inputs), len(outputs))]
        #: The position of each state's output.
        self.following = dict(zip(states.names, results, strict=True))
        self._outputs = {name: n for name, n in outputs.items() if n not in results}
        #: The code that the latest call chose.
        self.latest: FormVariant | None = None

    def code(self, inputs: list[Any], held: Mapping[str, Any]) -> FormVariant:
        """Finds the code for the lifted call's `inputs`. Raises an UnsupportedError if there can be none."""

        def key(shaping: Collection[int]) -> object:
            # Reading from a GPU would wait for it, so such a key equals no other.
            elements = [inputs[n].tobytes() if type(inputs[n]) is np.ndarray else object() for n in shaping]
            return elements, [held[name].shape for name in self.following]

        if (code := self.latest) is None or code.key != key(code.shaping):
            segment, first = self.runner.lifted(self.lift), self.lift.frames[0]
            if self.runner.is_random:
                inputs.insert(len(self.inputs), np.tile(BLANK_KEY, (inputs[first].shape[0], 1)))
            compiled, sizes = segment.select(inputs, None)
            ports, frames = compiled.executable.signature, {}
            count = as_symbol(ports.inputs[first].shape[0])
            assert count is not None
            for name, n in self._outputs.items():
                port = ports.outputs[n]
                frames[name] = n, tuple(evaluate(dim, sizes) for dim in port.shape[1:]), port.dtype.numpy
            shaping = {n for variant in segment.cache.variants for n in variant.shaping}
            code = FormVariant(key(shaping), shaping, segment, compiled.executable, sizes, count, frames)
            self.latest = code
        self.core.follow(self.runner, code.segment)
        return code

    def try_run(
        self, frames: Any, fixed: Any, held: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """As `Frames.run` for a recording, if the latest code's entry takes these feeds as they are."""
        code, fixed = self.latest, {} if fixed is None else fixed
        if code is None or code.shaping or self.runner.is_random or self.states.context:
            return None
        if type(frames) is not dict or type(fixed) is not dict or frames.keys() != self.framed:
            return None
        feeds = {**frames, **fixed, **held}
        if len(feeds) < len(frames) + len(fixed) + len(held) or len(held) < len(self.following):
            return None
        if (outputs := code.executable.try_run(feeds)) is None:
            return None
        self.core.follow(self.runner, code.segment)
        return outputs, {name: outputs.pop(output) for output, name in self.states.pairs}

    def inputs_of(self, feeds: Mapping[str, Any], held: Mapping[str, Any]) -> list[Any]:
        """The lifted call's inputs, up to its keys and rows."""
        inputs = [feeds[name] if name in feeds else held.get(name) for name in self.inputs]
        return inputs + [held[name] for name in self.states.context]

    def out_for(self, code: FormVariant, tables: Mapping[str, Any]) -> list[Any]:
        """For each of the lifted call's outputs, the table that it fills, or else None."""
        out: list[Any] = [None] * (len(code.frames) + len(self.following))
        for name, table in tables.items():
            out[self.following[name]] = table
        return out

    def _checked(self, info: TensorInfo, given: Any) -> Any:
        name, shape, has_gpu = info.name, info.shape, self.core.has_gpu
        if shape and name in self.states.context and isinstance(shape[-1], int):
            shape = (*shape[:-1], shape[-1] - self.states.context[name])
        if name in self.framed:
            given = as_array(f"input {name!r}", given, None, has_gpu)
            if not given.shape:
                raise InputError(f"input {name!r}: expected a leading axis of frames, got a scalar")
            shape = None if shape is None else ("frames", *shape)
        return checked_input(replace(info, shape=shape), given, None, has_gpu)


class Frames:
    """The checked feeds of one lifted call. Checking is quick if they have the form of the `last` call's."""

    def __init__(
        self,
        core: ModelCore,
        states: States,
        across: Across,
        frames: Mapping[str, Any],
        fixed: Mapping[str, Any] | None,
        last: FrameForm | None,
    ) -> None:
        fixed = {} if fixed is None else fixed
        if type(frames) is not dict or type(fixed) is not dict:
            require_dict("frames", frames)
            require_dict("fixed", fixed)
        if not frames:
            raise InputError("frames: expected at least one input with a leading axis of frames, got none")
        self.feeds = feeds = {**frames, **fixed}
        key, self._is_on_gpu = list[object](), False
        if len(feeds) < len(frames) + len(fixed):
            name = next(name for name in frames if name in fixed)
            raise InputError(f"input {name!r} is among both the frames and the fixed inputs")
        for name, x in feeds.items():
            if type(x) is not np.ndarray and x is not None and not isinstance(x, list | tuple):
                feeds[name] = x = as_array(f"input {name!r}", x, None, core.has_gpu)
                self._is_on_gpu |= is_on_gpu(x)
            key.append((name, x.dtype, len(x.shape), x.shape[name in frames :]) if _is_ready(x) else object())
        if last is None or last.key != key:
            last = FrameForm(core, states, across, frames.keys(), feeds)
            last.key = key
        self.form = last
        lengths = {name: feeds[name].shape[0] for name in frames}
        self.count: int = min(lengths.values())
        if self.count != max(lengths.values()):
            raise InputError(f"frames: expected as many for each input, got {lengths}")

    def run(self, held: Mapping[str, Any], rows: Sequence[Any] = ()) -> tuple[dict[str, Any], dict[str, Any]]:
        """Gives the outputs and the new states. Raises an UnsupportedError if the model cannot be lifted.

        With `rows` to read and to write, the states are tables. On a GPU there may be more rows than frames.
        Outputs lie where the feeds do.
        """
        form, feeds, count = self.form, self.feeds, self.count
        if not count:
            feeds = feeds | {x: np.zeros((1, *form.shapes[x]), feeds[x].dtype) for x in form.framed}
            rows = [np.zeros(1, np.int64) for _ in rows]
        inputs = form.inputs_of(feeds, held)
        code = form.code([*inputs, *(x[: count or 1] for x in rows)], held)
        inputs += rows
        if count and rows and len(rows[0]) > count:
            count = len(rows[0])
            for n in form.lift.frames:
                inputs[n] = _padded(inputs[n], count, form.core.gpu)
        out = form.out_for(code, held if rows else {})
        for n, shape, dtype in () if count and self._is_on_gpu else code.frames.values():
            out[n] = np.empty((count, *shape), dtype)
        if not count:
            return {name: self._beside_feeds(out[n]) for name, (n, _, _) in code.frames.items()}, dict(held)
        if form.runner.is_random:
            inputs.insert(len(form.inputs), form.core.keys.many(count))
        results = code.executable.run(inputs, {**code.sizes, code.counted: count}, out, CHECKED_STREAM)
        outputs = {name: results[n] for name, (n, _, _) in code.frames.items()}
        if count > self.count:
            outputs = {name: _first_frames(y, self.count) for name, y in outputs.items()}
        return outputs, {name: results[n] for name, n in form.following.items()}

    def one_by_one(
        self, push: Callable[[int, dict[str, Any]], Mapping[str, Any]], reason: Exception
    ) -> dict[str, Any]:
        """Stacks the outputs of `push(n, the feeds of frame n)`, for a model that cannot be lifted."""
        feeds = {name: on_host(x, None) for name, x in self.feeds.items()}
        if not self.count:
            raise InputError(f"frames: expected at least one, since they run one at a time: {reason}")
        stacks: dict[str, Array] = {}
        for n in range(self.count):
            frame = {name: x[n, ...] if name in self.form.framed else x for name, x in feeds.items()}
            for name, result in push(n, frame).items():
                if not isinstance(y := on_host(result, None), np.ndarray):
                    raise InputError(f"output {name!r} is not a tensor, so its frames cannot be stacked")
                _put_in_stack(stacks, name, self.count, n, y[None])
        if self.form.runner.is_first_time(self.form.lift):
            warnings.warn(printable(f"the frames run one at a time, which is slow: {reason}"), stacklevel=5)
        return {name: self._beside_feeds(stack) for name, stack in stacks.items()}

    def _beside_feeds(self, array: Array) -> Any:
        return copied(array, self.form.core.gpu, None) if self._is_on_gpu else array


def _put_in_stack(stacks: dict[str, Array], name: str, count: int, start: int, frames: Array) -> None:
    """Writes frames into the stack of an output. Its first frames make the stack, for `count` in all."""
    if not start:
        stacks[name] = np.empty((count, *frames.shape[1:]), frames.dtype)
    if frames.shape[1:] != stacks[name].shape[1:]:
        shapes = f"{show_shape(stacks[name].shape[1:])}, and then {show_shape(frames.shape[1:])}"
        raise InputError(f"output {name!r} has shape {shapes}, so its frames cannot be stacked")
    stacks[name][start : start + len(frames)] = frames


def in_pieces(push_many: Callable[[Any], Mapping[str, Any]], frames: Any, length: int) -> dict[str, Any]:
    """Stacks the outputs of `push_many` for `length` frames at a time."""
    count, stacks = len(next(iter(frames.values()))), dict[str, Any]()
    for start in range(0, count, length):
        for name, y in push_many({name: x[start : start + length] for name, x in frames.items()}).items():
            _put_in_stack(stacks, name, count, start, y)
    return stacks


def piece_length(frames: Any) -> int | None:
    """The frames to take at a time, if all at once would need a large copy, as overlapping windows do."""
    arrays = list(frames.values()) if isinstance(frames, Mapping) else []
    if not all(isinstance(x, np.ndarray) and x.ndim and len(x) == len(arrays[0]) for x in arrays):
        return None
    size = sum(x.nbytes for x in arrays if not _is_ready(x))
    return len(arrays[0]) * _PIECE_BYTES // size or 1 if size > _PIECE_BYTES and len(arrays[0]) > 1 else None


def _is_ready(x: Any) -> bool:
    """Whether an array is already in the form that executables take."""
    if type(x) is np.ndarray:
        return x.flags.c_contiguous and x.flags.aligned and x.dtype.isnative and x.dtype.kind not in "UT"
    return hasattr(x, "address")


def _padded(frames: Any, count: int, gpu: int | None) -> Any:
    """Copies frames, and repeats the first ones at the end to make up `count`."""
    if not is_on_gpu(frames):
        return np.concatenate([frames, frames[: count - len(frames)]])
    from recurro.runtime.cuda.memory.arrays import empty_on_gpu

    assert gpu is not None
    dtype, (given, *shape) = DType.of(frames.dtype), frames.shape
    whole = empty_on_gpu(dtype, (count, *shape), gpu)
    _first_frames(whole, given).assign(frames, None)
    whole.part(frames.nbytes, dtype, (count - given, *shape)).assign(
        _first_frames(whole, count - given), None
    )
    return whole


def _first_frames(frames: Any, count: int) -> Any:
    if is_on_gpu(frames):
        return frames.part(0, DType.of(frames.dtype), (count, *frames.shape[1:]))
    return frames[:count]
