"""A stream of frames through one model, with the state kept between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from recurro.api.arrays import as_array, check_names, checked_input, require_dict, show_shape
from recurro.errors import InputError
from recurro.ir.dtype import Array

if TYPE_CHECKING:
    from recurro.api.model import Model

MAX_CONTEXT = 1 << 24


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
        initial: Mapping[str, Any],
        context: Mapping[str, int],
    ) -> None:
        self._run = model.run
        self._inputs = {info.name: info for info in model.inputs}
        self._pairs = tuple(pairs.items())
        self._context = self._checked_context(context)
        self._initial = self._checked_state("initial", initial)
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

    @property
    def state(self) -> dict[str, Array]:
        """A copy of each state, and of each input's context, by the input's name.

        Setting it replaces the entries that are given. Until a push settles them, open dims are 1.
        """
        held = self._zeros({}, 1) | self._state | self._tails
        return {
            name: np.array(x if isinstance(x, np.ndarray) else x.to_host(None)) for name, x in held.items()
        }

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        self._hold(self._state | self._tails | self._checked_state("state", state))

    def reset(self) -> None:
        """Goes back to the initial state."""
        self._hold(self._initial)

    def _hold(self, arrays: Mapping[str, Any]) -> None:
        self._state = {name: arrays[name] for _, name in self._pairs if name in arrays}
        self._tails = {name: arrays[name] for name, _ in self._context if name in arrays}
        self._windows: list[_Window] = []
        self._settled = False

    def _push_checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        require_dict("feeds", feeds)
        for _, name in self._pairs:
            if name in feeds:
                raise InputError(
                    f"input {name!r} is a state of the stream: set stream.state instead of feeding it"
                )
        whole = dict(feeds) | {name: self._with_context(name, count, feeds) for name, count in self._context}
        failure = None
        for state in self._starts(whole):
            try:
                outputs = self._run(whole | state)
                following = {name: outputs.pop(output) for output, name in self._pairs}
                self._check_steady(state, following)
            except InputError as error:
                failure = failure or error
                continue
            self._state, self._settled = following, True
            self._windows = [_slid(name, whole[name], count) for name, count in self._context]
            self._tails = {window.name: window.head for window in self._windows}
            return outputs
        assert failure is not None
        raise failure

    def _starts(self, feeds: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """The states that a push may start from. A dim that a state leaves open is the feeds' dim of the same
        name, or else one of the feeds' open sizes, as a batch is, or else 1."""
        if len(self._state) == len(self._pairs):
            yield self._state
            return
        open_sizes = [
            (dim, size)
            for name, array in (*feeds.items(), *self._state.items())
            if name in self._inputs
            for dim, size in zip(self._inputs[name].shape or (), getattr(array, "shape", ()), strict=False)
            if not isinstance(dim, int)
        ]
        named = {dim: size for dim, size in reversed(open_sizes) if dim is not None}
        for size in sorted({size for _, size in open_sizes} | {1}):
            zeros = self._zeros(named, size)
            yield {name: self._state.get(name, zeros.get(name)) for _, name in self._pairs}

    def _zeros(self, named: Mapping[str, int], size: int) -> dict[str, Array]:
        """For each state and context that is not held."""
        zeros, counts = {}, dict(self._context)
        for name in (*(name for _, name in self._pairs), *counts):
            info = self._inputs[name]
            if name in self._state or name in self._tails or (name in counts and info.shape is None):
                continue
            if info.shape is None:
                raise InputError(f"the state {name!r} declares no shape, so it needs initial=")
            shape = [dim if isinstance(dim, int) else named.get(dim or "", size) for dim in info.shape]
            zeros[name] = np.zeros([*shape[:-1], counts[name]] if name in counts else shape, info.dtype)
        return zeros

    def _check_steady(self, state: Mapping[str, Any], following: Mapping[str, Any]) -> None:
        """A guess at a state's shape is right if the model gives that shape back."""
        for output, name in self._pairs:
            if name not in self._state and following[name].shape != state[name].shape:
                raise InputError(
                    f"state: output {output!r} has shape {show_shape(following[name].shape)}, "
                    f"but input {name!r} has {show_shape(state[name].shape)}; "
                    "a state that changes its shape needs initial="
                )

    def _with_context(self, name: str, count: int, feeds: Mapping[str, Any]) -> Array:
        what, dtype = f"input {name!r}", self._inputs[name].dtype
        if name not in feeds:
            raise InputError(f"{what} is missing: the feeds hold {list(feeds)}")
        frame = as_array(f"{what}, which has a context", feeds[name], None, False)
        tail = self._tails[name] if name in self._tails else np.zeros((*frame.shape[:-1], count), dtype)
        if frame.dtype.newbyteorder("=") != dtype:
            raise InputError(f"{what}: expected dtype {dtype}, got {frame.dtype}")
        if frame.ndim != tail.ndim or frame.shape[:-1] != tail.shape[:-1]:
            expected = show_shape([*tail.shape[:-1], None])
            raise InputError(
                f"{what}: expected shape {expected} after its context, got {show_shape(frame.shape)}"
            )
        return np.ascontiguousarray(np.concatenate((tail, frame), -1))

    def _checked_context(self, context: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
        if not isinstance(context, Mapping):
            raise InputError(f"context: expected a dict of input name to count, got {context!r:.80}")
        states = {name for _, name in self._pairs}
        check_names("context", context, "frame inputs", [name for name in self._inputs if name not in states])
        for name, count in context.items():
            shape = self._inputs[name].shape
            if shape == ():
                raise InputError(f"context: input {name!r} is a scalar, so it has no last axis")
            most = shape[-1] if shape and isinstance(shape[-1], int) else MAX_CONTEXT
            if not isinstance(count, int | np.integer) or not 0 <= count <= most:
                raise InputError(
                    f"context: expected a count from 0 to {most} for {name!r}, got {count!r:.80}"
                )
        return tuple((name, int(count)) for name, count in context.items() if count)

    def _checked_state(self, what: str, given: Mapping[str, Any]) -> dict[str, Array]:
        require_dict(what, given)
        counts = dict(self._context)
        check_names(what, given, "states", [*(name for _, name in self._pairs), *counts])
        checked = {}
        for name, value in given.items():
            info = self._inputs[name]
            array = as_array(f"{what} {name!r}", value, None, True)
            array = np.array(array if isinstance(array, np.ndarray) else array.to_host(None))
            if name in counts:
                leading = (None,) * (array.ndim - 1) if info.shape is None else info.shape[:-1]
                info = replace(info, shape=(*leading, counts[name]))
            checked[name] = checked_input(info, array, None, False)
        return checked
