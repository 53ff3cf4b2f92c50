"""A stream of frames through one model, with the state kept between them.

A push works on the side, and its last act is one assignment. So whatever it raises, KeyboardInterrupt too,
it has changed nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from recurro.api.arrays import as_array, require_dict, show_shape
from recurro.api.core import ModelCore
from recurro.api.streaming.frame_forms import FrameForm
from recurro.api.streaming.frames import Frames, piece_length, put_in_stack
from recurro.api.streaming.states import Shapes, States
from recurro.compiler.segments.lifts import UnsteadyStateError
from recurro.compiler.transfers import is_on_gpu, on_host
from recurro.errors import InputError, UnsupportedError, taking_memory
from recurro.ir.dtype import Array
from recurro.runtime.executable import CHECKED_STREAM


class _Window(NamedTuple):
    """What the model gets for an input: its context, then a frame in `body`.

    Two take turns. A push copies the `tail` of one into `next_head`, the start of the other.
    """

    name: str
    array: Array
    body: Array
    tail: Array
    next_head: Array


@dataclass(slots=True)
class _Contexts:
    """The context of each input, and once a push has settled the frames' shapes, the windows they lie in."""

    heads: Mapping[str, Any]
    windows: tuple[_Window, ...] = ()


#: The states, the contexts, and the memory for the next contexts, which is None until a push has made it.
_Position: TypeAlias = tuple[dict[str, Any], _Contexts, _Contexts | None]


class Stream:
    """Made by `Model.stream`. It belongs to one thread at a time."""

    _position: _Position
    _form: FrameForm | None = None

    def __init__(self, core: ModelCore, states: States) -> None:
        self._core, self._states, self._pairs = core, states, states.pairs
        self._run: Callable[[Mapping[str, Any]], dict[str, Any]] = core.run
        if core.has_gpu:
            self._run = taking_memory(lambda feeds: core.run_checked(feeds, {}, CHECKED_STREAM))
        self.reset()

    def push(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Runs one frame, and gives the outputs that are not states. A failure leaves the state as it was."""
        state, contexts, spare = self._position
        if spare is None or type(feeds) is not dict:
            return self._push_checked(feeds)
        whole = feeds | state
        if len(whole) != len(feeds) + len(state):
            return self._push_checked(feeds)
        for name, window, body, tail, next_head in contexts.windows:
            frame = feeds.get(name)
            if type(frame) is not np.ndarray or frame.shape != body.shape or frame.dtype != body.dtype:
                return self._push_checked(feeds)
            body[...] = frame
            next_head[...] = tail
            whole[name] = window
        outputs, following = self._run(whole), {}
        for output, name in self._pairs:
            following[name] = outputs.pop(output)
        self._position = following, spare, contexts
        return outputs

    def push_many(self, frames: Mapping[str, Any], fixed: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Runs a whole recording in one call, and gives what a `push` of each frame would, stacked.

        `frames` holds the inputs that have a leading axis of frames, and `fixed` those that are the same for
        every frame. A failure leaves the state as it was.
        """
        outputs, self._position = self._after_many(frames, fixed)
        return outputs

    @property
    def state(self) -> dict[str, Array]:
        """A copy of each state, and of each input's context, by the input's name.

        Setting it replaces the entries that are given. Until a push settles them, open dims are 1.
        """
        held = self._copies()
        return self._states.blank(held) | held

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        self._position = self._position_of(self._held() | self._states.checked("state", state))

    def reset(self) -> None:
        """Goes back to the initial state."""
        self._position = self._position_of(self._states.initial)

    def __reduce__(self) -> tuple[Any, ...]:
        """A window's views would come apart in a copy."""
        return Stream, (self._core, self._states), self._copies()

    def __setstate__(self, held: Mapping[str, Array]) -> None:
        self._position = self._position_of(held)

    def _held(self) -> dict[str, Any]:
        state, contexts, _ = self._position
        return {**state, **contexts.heads}

    def _copies(self) -> dict[str, Array]:
        return {name: np.array(on_host(x, None)) for name, x in self._held().items()}

    def _position_of(self, arrays: Mapping[str, Any]) -> _Position:
        """No push from there writes to the arrays."""
        state = {name: arrays[name] for _, name in self._pairs if name in arrays}
        return state, _Contexts({name: arrays[name] for name in self._states.context if name in arrays}), None

    def _draft(self) -> Stream:
        """A fork for work of several steps, which may be dropped at any of them."""
        draft = object.__new__(Stream)
        vars(draft).update(vars(self), _position=self._position_of(self._held()))
        return draft

    def _push_checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        require_dict("feeds", feeds)
        states, held = self._states, self._position[0]
        states.refuse_as_feeds(feeds, "set stream.state")
        whole = dict(feeds) | {name: self._with_context(name, feeds) for name in states.context}
        failure = None
        for guess in states.guesses(_shapes_of(whole), _shapes_of(held)):
            state = held | states.zeros(guess)
            try:
                outputs = self._run(whole | state)
                following = {name: outputs.pop(output) for output, name in self._pairs}
                self._check_steady(guess, following)
            except InputError as error:
                failure = failure or error
                continue
            break
        else:
            assert failure is not None
            raise failure
        used = {name: whole[name] for name in states.context}
        fresh = {name: np.empty_like(array) for name, array in used.items()}
        contexts, spare = self._contexts_in(fresh, used), self._contexts_in(used, fresh)
        for window in spare.windows:
            window.next_head[...] = window.tail
        self._position = following, contexts, spare
        return outputs

    def _contexts_in(self, arrays: Mapping[str, Array], others: Mapping[str, Array]) -> _Contexts:
        heads, windows = {}, []
        for name, count in self._states.context.items():
            x = arrays[name]
            heads[name] = x[..., :count]
            windows.append(_Window(name, x, x[..., count:], x[..., -count:], others[name][..., :count]))
        return _Contexts(heads, tuple(windows))

    @taking_memory
    def _after_many(self, frames: Mapping[str, Any], fixed: Any) -> tuple[dict[str, Any], _Position]:
        """The outputs of `push_many`, and where it leaves the stream."""
        if length := piece_length(frames):
            draft = self._draft()
            return draft._push_pieces(frames, fixed, length), draft._position
        checked = Frames(self._core, self._states, "time", frames, fixed, self._form)
        self._form = checked.form
        state, contexts, _ = self._position
        held = state | {name: x if is_on_gpu(x) else np.array(x) for name, x in contexts.heads.items()}
        failure: Exception | None = None
        for guess in checked.starts(_shapes_of(held)):
            try:
                outputs, following = checked.run(held | self._states.zeros(guess))
            except (UnsteadyStateError, UnsupportedError) as error:
                failure = error
            except InputError as error:
                failure = failure or error
            else:
                return outputs, self._position_of(following) if checked.count else self._position
        assert failure is not None
        if isinstance(failure, UnsteadyStateError | UnsupportedError):
            draft = self._draft()
            return checked.one_by_one(lambda _, feeds: draft.push(feeds), failure), draft._position
        raise failure

    def _push_pieces(self, frames: Mapping[str, Any], fixed: Any, length: int) -> dict[str, Any]:
        count, stacks = len(next(iter(frames.values()))), dict[str, Any]()
        for start in range(0, count, length):
            piece = {name: x[start : start + length] for name, x in frames.items()}
            for name, y in self.push_many(piece, fixed).items():
                put_in_stack(stacks, name, count, start, y)
        return stacks

    def _check_steady(self, guess: Shapes, following: Mapping[str, Any]) -> None:
        """A guess at a state's shape is right if the model gives that shape back."""
        for output, name in self._pairs:
            if name in guess and following[name].shape != guess[name]:
                raise InputError(
                    f"state: output {output!r} has shape {show_shape(following[name].shape)}, "
                    f"but input {name!r} has {show_shape(guess[name])}; "
                    "a state that changes its shape needs initial="
                )

    def _with_context(self, name: str, feeds: Mapping[str, Any]) -> Array:
        what, dtype = f"input {name!r}", self._states.inputs[name].dtype
        if name not in feeds:
            raise InputError(f"{what} is missing: the feeds hold {list(feeds)}")
        frame = on_host(as_array(what, feeds[name], None, self._core.has_gpu), None)
        if frame.dtype.newbyteorder("=") != dtype:
            raise InputError(f"{what}: expected dtype {dtype}, got {frame.dtype}")
        tail = on_host(self._position[1].heads.get(name), None)
        shape = self._states.tail_shape(name, frame.shape, None if tail is None else tail.shape)
        return np.ascontiguousarray(
            np.concatenate((np.zeros(shape, dtype) if tail is None else tail, frame), -1)
        )


def _shapes_of(arrays: Mapping[str, Any]) -> Shapes:
    return {name: tuple(getattr(x, "shape", ())) for name, x in arrays.items()}
