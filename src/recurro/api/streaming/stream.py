"""A stream of frames through one model, with the state kept between them.

A push works on the side, and its last act is one assignment. So whatever it raises, KeyboardInterrupt too,
it has changed nothing. Only a large state is changed in place, by a native call that cannot fail once it has
begun to, and after which nothing runs a signal's handler until the push has returned.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from recurro.api.arrays import as_array, require_dict, show_shape
from recurro.api.core import ModelCore
from recurro.api.streaming.frames import FrameForm, Frames, in_pieces, piece_length
from recurro.api.streaming.states import NOT_LIFTED, Shapes, States
from recurro.compiler.transfers import is_on_gpu, on_host
from recurro.errors import InputError, out_of_memory, taking_memory
from recurro.ir.dtype import Array
from recurro.ir.signature import LARGE_STATE_BYTES
from recurro.runtime.executable import CHECKED_STREAM
from recurro.runtime.interrupts import Unchecked
from recurro.runtime.weights import aligned_empty


class _Window(NamedTuple):
    """The array that the model gets for an input with a context: that context, then a frame in `body`.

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
    """Runs a model frame by frame, and keeps its state between frames.

    `Model.stream` makes one. It belongs to one thread at a time.
    """

    def __init__(self, core: ModelCore, states: States, held: Mapping[str, Any]) -> None:
        """It starts from the states and contexts that are `held`, and never writes to those arrays."""
        self._core, self._states, self._pairs = core, states, states.pairs
        self._run: Callable[[Mapping[str, Any]], dict[str, Any]] = core.run
        if core.has_gpu:
            self._run = taking_memory(lambda x: core.short_way(x) or core.run_checked(x, {}, CHECKED_STREAM))
        self._position = self._position_of(held)
        self._form: FrameForm | None = None
        #: The way to update large states in place, and the `short_way` of the same code.
        self._in_place: Unchecked | None = None
        self._in_place_for: object = None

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
        following: dict[str, Any] = {}
        outputs: dict[str, Any] | None = None
        if (in_place := self._in_place) is not None:
            try:
                if (outputs := in_place[whole, following]) is None:
                    outputs = in_place[_contiguous(whole), following]
            except MemoryError as error:
                raise out_of_memory(error) from None
        if outputs is None:
            outputs = self._run(whole)
            for output, name in self._pairs:
                following[name] = outputs.pop(output)
            if in_place is not None:
                self._follow_code()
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
        return self._states.completed(self._copies())

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        self._position = self._position_of(self._held() | self._states.checked("state", state))

    def reset(self) -> None:
        """Goes back to the initial state."""
        self._position = self._position_of(self._states.initial)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy takes only the values, since a window's views would come apart in it."""
        return Stream, (self._core, self._states, self._copies())

    def _held(self) -> dict[str, Any]:
        state, contexts, _ = self._position
        return {**state, **contexts.heads}

    def _copies(self) -> dict[str, Array]:
        return {name: np.array(on_host(x, None)) for name, x in self._held().items()}

    def _position_of(self, arrays: Mapping[str, Any]) -> _Position:
        """Makes a position from states and contexts. No push from there writes to these arrays."""
        state = {name: arrays[name] for _, name in self._pairs if name in arrays}
        return state, _Contexts({name: arrays[name] for name in self._states.context if name in arrays}), None

    def _push_checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Pushes a frame that the quick way does not take, such as the first, and lays out new windows."""
        require_dict("feeds", feeds)
        states, held = self._states, self._held()
        states.refuse_as_feeds(feeds, "set stream.state")
        frame = dict(feeds) | {name: self._frame_on_host(name, feeds) for name in states.context}

        def attempt(zeros: dict[str, Array]) -> tuple[dict[str, Any], ...]:
            whole = frame | held | zeros
            for name in states.context:
                window = np.concatenate((on_host(whole[name], None), frame[name]), -1)
                whole[name] = np.ascontiguousarray(window)
            outputs, following = self._run(whole), {}
            for output, name in self._pairs:
                following[name] = y = outputs.pop(output)
                # A guess at a state's shape is right if the model gives that shape back.
                if name in zeros and y.shape != zeros[name].shape:
                    raise InputError(
                        f"state: output {output!r} has shape {show_shape(y.shape)}, but input {name!r} has "
                        f"{show_shape(zeros[name].shape)}; a state that changes its shape needs initial="
                    )
            return outputs, following, {name: whole[name] for name in states.context}

        outputs, following, used = states.settle(_shapes_of(frame), _shapes_of(held), attempt)
        fresh = {name: np.empty_like(array) for name, array in used.items()}
        contexts, spare = self._contexts_in(fresh, used), self._contexts_in(used, fresh)
        for window in spare.windows:
            window.next_head[...] = window.tail
        large = {
            n: x for n, x in following.items() if type(x) is np.ndarray and x.nbytes >= LARGE_STATE_BYTES
        }
        if large and self._follow_code():
            # A vector that straddles two cache lines is slower, and these arrays may be kept for good.
            for name, x in large.items():
                following[name] = aligned_empty(x.shape, x.dtype)
                following[name][...] = x
        self._position = following, contexts, spare
        return outputs

    def _follow_code(self) -> bool:
        """Lets pushes update the states in place with the code that ran last. It says whether they can."""
        if (short_way := self._core.short_way) is not self._in_place_for:
            self._in_place, self._in_place_for = self._core.runner.in_place(dict(self._pairs)), short_way
        return self._in_place is not None

    def _contexts_in(self, arrays: Mapping[str, Array], others: Mapping[str, Array]) -> _Contexts:
        heads, windows = {}, []
        for name, count in self._states.context.items():
            x = arrays[name]
            heads[name] = x[..., :count]
            windows.append(_Window(name, x, x[..., count:], x[..., -count:], others[name][..., :count]))
        return _Contexts(heads, tuple(windows))

    @taking_memory
    def _after_many(self, frames: Mapping[str, Any], fixed: Any) -> tuple[dict[str, Any], _Position]:
        """Gives the outputs of `push_many`, and the position in which it leaves the stream.

        Work of several steps is done on a draft of the stream, which may be dropped at any of them.
        """
        if (form := self._form) is not None and (ran := form.try_run(frames, fixed, self._held())):
            return ran[0], self._position_of(ran[1])
        if length := piece_length(frames):
            draft = Stream(self._core, self._states, self._held())
            return in_pieces(lambda piece: draft.push_many(piece, fixed), frames, length), draft._position
        checked = Frames(self._core, self._states, "time", frames, fixed, self._form)
        self._form = form = checked.form
        state, contexts, _ = self._position
        held = state | {name: x if is_on_gpu(x) else np.array(x) for name, x in contexts.heads.items()}
        shapes = _shapes_of(held)
        try:
            outputs, after = self._states.settle(form.shapes, shapes, lambda zeros: checked.run(held | zeros))
        except NOT_LIFTED as reason:
            draft = Stream(self._core, self._states, self._held())
            return checked.one_by_one(lambda _, feeds: draft.push(feeds), reason), draft._position
        return outputs, self._position_of(after) if checked.count else self._position

    def _frame_on_host(self, name: str, feeds: Mapping[str, Any]) -> Any:
        what, dtype = f"input {name!r}", self._states.inputs[name].dtype
        if name not in feeds:
            raise InputError(f"{what} is missing: the feeds hold {list(feeds)}")
        frame = on_host(as_array(what, feeds[name], None, self._core.has_gpu), None)
        if frame.dtype.newbyteorder("=") != dtype:
            raise InputError(f"{what}: expected dtype {dtype}, got {frame.dtype}")
        return frame


def _shapes_of(arrays: Mapping[str, Any]) -> Shapes:
    return {name: tuple(getattr(x, "shape", ())) for name, x in arrays.items()}


def _contiguous(feeds: Mapping[str, Any]) -> dict[str, Any]:
    """A frame is often a slice of a recording, which costs less to copy than a large state does."""
    return {
        n: x.copy() if type(x) is np.ndarray and not x.flags.c_contiguous else x for n, x in feeds.items()
    }
