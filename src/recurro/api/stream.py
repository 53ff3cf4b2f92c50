"""A stream of frames through one model, with the state kept between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from recurro.api.arrays import as_array, require_dict, show_shape
from recurro.api.frames import Frames, piece_length, put_in_stack
from recurro.api.states import Shapes, States
from recurro.compiler.lifts import UnsteadyStateError
from recurro.compiler.transfers import is_on_gpu, on_host
from recurro.errors import InputError, UnsupportedError, taking_memory
from recurro.ir.dtype import Array

if TYPE_CHECKING:
    from recurro.api.model import Model


class _Window(NamedTuple):
    """What the model gets for an input: its context in `head`, then a frame in `body`. `tail` is its end."""

    name: str
    array: Array
    head: Array
    body: Array
    tail: Array


def _slid(name: str, array: Array, count: int) -> _Window:
    """The window that follows `array`, in its memory."""
    window = _Window(name, array, array[..., :count], array[..., count:], array[..., -count:])
    window.head[...] = window.tail
    return window


class Stream:
    """Made by `Model.stream`. It belongs to one thread at a time."""

    def __init__(
        self,
        model: Model,
        pairs: Mapping[str, str],
        initial: Mapping[str, Any] | None,
        context: Mapping[str, int] | None,
    ) -> None:
        states = States(model.inputs, pairs, initial, context)
        self._model, self._run, self._states, self._pairs = model, model.run, states, states.pairs
        self.reset()

    def push(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Runs one frame, and gives the outputs that are not states. A failure leaves the state as it was."""
        if not self._settled or type(feeds) is not dict:
            return self._push_checked(feeds)
        state = self._state
        whole = feeds | state
        if len(whole) != len(feeds) + len(state):
            return self._push_checked(feeds)
        for name, window, _, body, _ in self._windows:
            frame = feeds.get(name)
            if type(frame) is not np.ndarray or frame.shape != body.shape or frame.dtype != body.dtype:
                return self._push_checked(feeds)
            body[...] = frame
            whole[name] = window
        outputs = self._run(whole)
        for output, name in self._pairs:
            state[name] = outputs.pop(output)
        for _, _, head, _, tail in self._windows:
            head[...] = tail
        return outputs

    @taking_memory
    def push_many(self, frames: Mapping[str, Any], fixed: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Runs a whole recording in one call, and gives what a `push` of each frame would, stacked.

        `frames` holds the inputs that have a leading axis of frames, and `fixed` those that are the same for
        every frame. A failure leaves the state as it was.
        """
        if length := piece_length(frames):
            return self._push_pieces(frames, fixed, length)
        checked = Frames(self._model, self._states, "time", frames, fixed)
        held = self._state | {name: x if is_on_gpu(x) else np.array(x) for name, x in self._tails.items()}
        failure: Exception | None = None
        for guess in checked.starts(_shapes_of(held)):
            try:
                outputs, following = checked.run(held | self._states.zeros(guess))
            except (UnsteadyStateError, UnsupportedError) as error:
                failure = error
            except InputError as error:
                failure = failure or error
            else:
                if checked.count:
                    self._hold(following)
                return outputs
        assert failure is not None
        if isinstance(failure, UnsteadyStateError | UnsupportedError):
            with self._all_or_nothing():
                return checked.one_by_one(lambda _, feeds: self.push(feeds), failure)
        raise failure

    @property
    def state(self) -> dict[str, Array]:
        """A copy of each state, and of each input's context, by the input's name.

        Setting it replaces the entries that are given. Until a push settles them, open dims are 1.
        """
        held = self._held()
        return self._states.blank(held) | held

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        self._hold(self._state | self._tails | self._states.checked("state", state))

    def reset(self) -> None:
        """Goes back to the initial state."""
        self._hold(self._states.initial)

    def __reduce__(self) -> tuple[Any, ...]:
        """A window's views would come apart in a copy."""
        return Stream, (self._model, *self._states.arguments), self._held()

    def __setstate__(self, held: Mapping[str, Array]) -> None:
        self._hold(held)

    def _held(self) -> dict[str, Array]:
        return {name: np.array(on_host(x, None)) for name, x in (self._state | self._tails).items()}

    def _hold(self, arrays: Mapping[str, Any]) -> None:
        self._state = {name: arrays[name] for _, name in self._pairs if name in arrays}
        self._tails = {name: arrays[name] for name in self._states.context if name in arrays}
        self._windows: list[_Window] = []
        self._settled = False

    def _push_checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        require_dict("feeds", feeds)
        states = self._states
        states.refuse_as_feeds(feeds, "set stream.state")
        whole = dict(feeds) | {name: self._with_context(name, feeds) for name in states.context}
        failure = None
        for guess in states.guesses(_shapes_of(whole), _shapes_of(self._state)):
            state = self._state | states.zeros(guess)
            try:
                outputs = self._run(whole | state)
                following = {name: outputs.pop(output) for output, name in self._pairs}
                self._check_steady(state, following)
            except InputError as error:
                failure = failure or error
                continue
            self._state, self._settled = following, True
            self._windows = [_slid(name, whole[name], count) for name, count in states.context.items()]
            self._tails = {window.name: window.head for window in self._windows}
            return outputs
        assert failure is not None
        raise failure

    def _push_pieces(self, frames: Mapping[str, Any], fixed: Any, length: int) -> dict[str, Any]:
        count, stacks = len(next(iter(frames.values()))), dict[str, Any]()
        with self._all_or_nothing():
            for start in range(0, count, length):
                piece = {name: x[start : start + length] for name, x in frames.items()}
                for name, y in self.push_many(piece, fixed).items():
                    put_in_stack(stacks, name, count, start, y)
        return stacks

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = self._held()
        try:
            yield
        except BaseException:
            self._hold(before)
            raise

    def _check_steady(self, state: Mapping[str, Any], following: Mapping[str, Any]) -> None:
        """A guess at a state's shape is right if the model gives that shape back."""
        for output, name in self._pairs:
            if name not in self._state and following[name].shape != state[name].shape:
                raise InputError(
                    f"state: output {output!r} has shape {show_shape(following[name].shape)}, "
                    f"but input {name!r} has {show_shape(state[name].shape)}; "
                    "a state that changes its shape needs initial="
                )

    def _with_context(self, name: str, feeds: Mapping[str, Any]) -> Array:
        what, dtype = f"input {name!r}", self._states.inputs[name].dtype
        if name not in feeds:
            raise InputError(f"{what} is missing: the feeds hold {list(feeds)}")
        frame = on_host(as_array(what, feeds[name], None, self._model._gpu is not None), None)
        if frame.dtype.newbyteorder("=") != dtype:
            raise InputError(f"{what}: expected dtype {dtype}, got {frame.dtype}")
        tail = on_host(self._tails.get(name), None)
        shape = self._states.tail_shape(name, frame.shape, None if tail is None else tail.shape)
        return np.ascontiguousarray(
            np.concatenate((np.zeros(shape, dtype) if tail is None else tail, frame), -1)
        )


def _shapes_of(arrays: Mapping[str, Any]) -> Shapes:
    return {name: tuple(getattr(x, "shape", ())) for name, x in arrays.items()}
