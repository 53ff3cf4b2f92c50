"""The frames of a recording or of a pool's tick: checks them, and runs them in one lifted call."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from recurro.api.arrays import as_array, checked_input, require_dict, show_shape
from recurro.api.states import Shapes, States
from recurro.compiler.lifts import Lift
from recurro.compiler.transfers import copied, is_on_gpu, on_host
from recurro.errors import InputError
from recurro.ir.dims import evaluate
from recurro.ir.dtype import Array
from recurro.ir.source import TensorInfo
from recurro.printable import printable

if TYPE_CHECKING:
    from recurro.api.model import Model


class Frames:
    """Making one checks the feeds. `shapes` has those of one frame, and of each fixed input."""

    def __init__(
        self,
        model: Model,
        states: States,
        across: Literal["time", "streams"],
        frames: Mapping[str, Any],
        fixed: Mapping[str, Any] | None,
    ) -> None:
        fixed = {} if fixed is None else fixed
        require_dict("frames", frames)
        require_dict("fixed", fixed)
        if not frames:
            raise InputError("frames: expected at least one input with a leading axis of frames, got none")
        for name in frames.keys() & fixed.keys():
            raise InputError(f"input {name!r} is among both the frames and the fixed inputs")
        states.refuse_as_feeds(
            {*frames, *fixed}, "set stream.state" if across == "time" else "give it to open"
        )
        self._model, self._states, self._framed = model, states, frozenset(frames)
        self._runner = runner = model._runner_for([*frames, *fixed], [name for _, name in states.pairs])
        given = {**frames, **fixed}
        self._feeds = {x.name: self._checked(x, given[x.name]) for x in runner.inputs if x.name in given}
        lengths = {name: self._feeds[name].shape[0] for name in frames}
        if len(set(lengths.values())) > 1:
            raise InputError(f"frames: expected as many for each input, got {lengths}")
        self.count: int = min(lengths.values())
        self.shapes: Shapes = {
            name: getattr(x, "shape", ())[name in frames :] for name, x in self._feeds.items()
        }
        self._inputs = {info.name: n for n, info in enumerate(runner.inputs)}
        self._outputs = {info.name: n for n, info in enumerate(model._blueprint.outputs)}
        self._lift = Lift(
            across,
            tuple((self._outputs[y], self._inputs[x]) for y, x in states.pairs),
            tuple((self._inputs[name], count) for name, count in states.context.items()),
            tuple(sorted(self._inputs[name] for name in frames)),
        )

    def starts(self, held: Shapes) -> Iterator[Shapes]:
        """The shapes that the states and contexts which are not held may have, the likeliest first."""
        states = self._states
        tails = {name: states.tail_shape(name, self.shapes[name], held.get(name)) for name in states.context}
        missing = {name: shape for name, shape in tails.items() if name not in held}
        return ({**shapes, **missing} for shapes in states.guesses(self.shapes, held))

    def run(self, held: Mapping[str, Any], rows: Sequence[Any] = ()) -> tuple[dict[str, Any], dict[str, Any]]:
        """The outputs, and the new states. Raises an UnsupportedError if the model cannot be lifted.

        With `rows` to read and to write, the states are tables. Outputs lie where the feeds do.
        """
        states, feeds = self._states, self._feeds
        if not self.count:
            feeds = feeds | {
                name: np.zeros((1, *self.shapes[name]), feeds[name].dtype) for name in self._framed
            }
            rows = [np.zeros(1, np.int64) for _ in rows]
        inputs = [feeds[name] if name in feeds else held.get(name) for name in self._inputs]
        inputs += (*(held[name] for name in states.context), *rows)
        executable, sizes = self._model._lifted(self._runner, self._lift, inputs)
        places = dict(
            zip(states.names, self._lift.states(len(self._inputs), len(self._outputs)), strict=True)
        )
        ports, out = executable.signature.outputs, dict[int, Any]()
        if rows:
            out = {places[name][0]: table for name, table in held.items()}
        names = {name: n for name, n in self._outputs.items() if all(name != y for y, _ in states.pairs)}
        if not (self.count and any(map(is_on_gpu, self._feeds.values()))):
            for n in names.values():
                shape = [self.count, *(evaluate(dim, sizes) for dim in ports[n].shape[1:])]
                out[n] = np.empty(shape, ports[n].dtype.numpy)
        if not self.count:
            return {name: self._beside_feeds(out[n]) for name, n in names.items()}, dict(held)
        results = executable.run(inputs, sizes, [out.get(n) for n in range(len(ports))], None)
        return {name: results[n] for name, n in names.items()}, {
            name: results[y] for name, (y, _) in places.items()
        }

    def one_by_one(
        self, push: Callable[[int, dict[str, Any]], Mapping[str, Any]], reason: Exception
    ) -> dict[str, Any]:
        """The outputs of push(n, the feeds of frame n), stacked. For a model that cannot be lifted."""
        feeds = {name: on_host(x, None) for name, x in self._feeds.items()}
        if not self.count:
            raise InputError(f"frames: expected at least one, since they run one at a time: {reason}")
        stacks: dict[str, Array] = {}
        for n in range(self.count):
            outputs = push(n, {name: x[n, ...] if name in self._framed else x for name, x in feeds.items()})
            for name, result in outputs.items():
                if not isinstance(y := on_host(result, None), np.ndarray):
                    raise InputError(f"output {name!r} is not a tensor, so its frames cannot be stacked")
                if not n:
                    stacks[name] = np.empty((self.count, *y.shape), y.dtype)
                if y.shape != stacks[name].shape[1:]:
                    shapes = f"{show_shape(stacks[name].shape[1:])}, and then {show_shape(y.shape)}"
                    raise InputError(f"output {name!r} has shape {shapes}, so its frames cannot be stacked")
                stacks[name][n] = y
        if self._runner.is_first_time(self._lift):
            warnings.warn(printable(f"the frames run one at a time, which is slow: {reason}"), stacklevel=4)
        return {name: self._beside_feeds(stack) for name, stack in stacks.items()}

    def _beside_feeds(self, array: Array) -> Any:
        return copied(array, self._model._gpu, None) if any(map(is_on_gpu, self._feeds.values())) else array

    def _checked(self, info: TensorInfo, given: Any) -> Any:
        name, shape, has_gpu = info.name, info.shape, self._model._gpu is not None
        if shape and name in self._states.context and isinstance(shape[-1], int):
            shape = (*shape[:-1], shape[-1] - self._states.context[name])
        if name in self._framed:
            given = as_array(f"input {name!r}", given, None, has_gpu)
            if not given.shape:
                raise InputError(f"input {name!r}: expected a leading axis of frames, got a scalar")
            shape = None if shape is None else ("frames", *shape)
        return checked_input(
            info if shape is info.shape else replace(info, shape=shape), given, None, has_gpu
        )
