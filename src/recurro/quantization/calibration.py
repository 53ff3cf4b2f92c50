"""Checks the user's feeds, cuts them into recordings, and plays those through a model."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from recurro.api.arrays import as_array, check_names, require_dict
from recurro.api.model import Model, with_own_draws
from recurro.api.streaming.states import METADATA_KEY, States
from recurro.api.streaming.stream import Stream
from recurro.errors import InputError
from recurro.ir.dtype import Array

Feeds: TypeAlias = dict[str, Any]
#: For each output, its arrays from all the calls.
Outputs: TypeAlias = dict[str, list[Array]]

#: A feed's state goes on from the feed before it if it is this close to what that one left.
_FOLLOWS_WITHIN = 1e-3


@dataclass(frozen=True)
class Recording:
    """Feeds that follow each other from the `initial` state."""

    initial: Feeds
    feeds: list[Feeds] = field(default_factory=list)


class Calibration:
    """`pairs` maps each output that is a state to its input."""

    def __init__(self, recordings: Sequence[Recording], pairs: Mapping[str, str], context: Any) -> None:
        self.recordings, self.pairs, self._context = recordings, pairs, context
        self._stacks = [_stacked(x.feeds) for x in recordings]

    @property
    def count(self) -> int:
        return sum(len(x.feeds) for x in self.recordings)

    def play(self, model: Model, extra: Mapping[str, Any]) -> Outputs:
        """Of a state, only the last of each recording is kept. The `extra` feeds go into every call.

        Random ops draw the same numbers in every play, so that their noise is not measured as an error.
        """
        outputs: Outputs = {}
        model = with_own_draws(model, 0)
        for recording, stacks in zip(self.recordings, self._stacks, strict=True):
            stream = model.stream(self.pairs, initial=recording.initial, context=self._context)
            results = []
            with suppress(InputError):  # Outputs that change their shapes cannot be stacked.
                results = [stream.push_many(stacks[0], stacks[1] | dict(extra))] if stacks else []
            results = results or [stream.push(feeds | dict(extra)) for feeds in recording.feeds]
            last = stream.state
            for result in (*results, {y: last[x] for y, x in self.pairs.items()}):
                for name, y in result.items():
                    outputs.setdefault(name, []).extend(y if isinstance(y, list) else [y] * (y is not None))
        return outputs

    def first_call(self, model: Model) -> Feeds:
        """The first feed as `run` takes it, with the states and contexts that it leaves."""
        first = self.recordings[0]
        stream = model.stream(self.pairs, initial=first.initial, context=self._context)
        stream.push(frame := first.feeds[0])
        held = stream.state
        return frame | held | {x: np.concatenate([held[x], frame[x]], -1) for x in self._context or ()}

    def sample(self, recordings: int, frames: int) -> "Calibration":
        """At most so many recordings, evenly spread, with about so many frames in all."""
        chosen = self.recordings[:: -(-len(self.recordings) // recordings)]
        chosen = [replace(x, feeds=x.feeds[: frames // len(chosen)]) for x in chosen]
        sample = Calibration(chosen, self.pairs, self._context)
        return self if sample.count == self.count else sample

    def scaled(self, gain: float) -> "Calibration":
        """With every float in the frames multiplied by `gain`."""

        def frame(feeds: Feeds) -> Feeds:
            floats = {name: x for name, x in feeds.items() if getattr(x, "dtype", None) == np.float32}
            return feeds | {name: np.asarray(x * np.float32(gain)) for name, x in floats.items()}

        recordings = [replace(x, feeds=list(map(frame, x.feeds))) for x in self.recordings]
        return Calibration(recordings, self.pairs, self._context)


def calibration_of(model: Model, given: Any, state: Any, context: Any) -> Calibration:
    groups = _groups(model, given)
    pairs = _pairs(model, groups, state, context)
    return Calibration([x for group in groups for x in _cut(model, group, pairs, context)], pairs, context)


Labelled: TypeAlias = list[tuple[str, Feeds]]


def _groups(model: Model, given: Any) -> list[Labelled]:
    """The feeds that are given one by one are a group, and so is each list of feeds among them."""
    groups: list[Labelled] = [[]]
    for n, item in enumerate(_items("calibration", [given] if isinstance(given, Mapping) else given)):
        label = f"calibration[{n}]"
        if isinstance(item, Mapping):
            groups[-1].append((label, _checked(model, label, item)))
        else:
            inner = ((f"{label}[{k}]", feeds) for k, feeds in enumerate(_items(label, item)))
            groups += [[(own, _checked(model, own, feeds)) for own, feeds in inner], []]
    if not any(groups):
        raise InputError(
            f"calibration is empty: expected feeds for the inputs {[x.name for x in model.inputs]}, "
            "or None to quantize only the weights"
        )
    return [group for group in groups if group]


def _items(label: str, given: Any) -> Iterable[Any]:
    if isinstance(given, str | bytes | np.ndarray) or not isinstance(given, Iterable):
        raise InputError(f"{label}: expected dicts of input name to array, got {type(given).__name__}")
    return given


def _checked(model: Model, label: str, feeds: Any) -> Feeds:
    """Copies, since a generator may fill the same arrays again."""

    def copied(name: str, given: Any) -> Any:
        what = f"{label}: input {name!r}"
        array = np.array(as_array(what, given, None, False))
        if array.dtype.kind in "fV" and not np.isfinite(array).all():
            raise InputError(f"{what} holds {'NaN' if np.isnan(array).any() else 'infinity'}")
        return array

    require_dict(label, feeds)
    check_names(label, feeds, "inputs", [*(x.name for x in model.inputs), *model.core.source.defaults])
    return {
        name: [copied(name, part) for part in x] if isinstance(x, list | tuple) else copied(name, x)
        for name, x in feeds.items()
        if x is not None
    }


def _pairs(model: Model, groups: Sequence[Labelled], state: Any, context: Any) -> dict[str, str]:
    """Shapes alone make no input a state: the feeds must omit it, leave it at zero, or carry it."""
    if state is not None or METADATA_KEY in model.metadata:
        return dict(States(model.core, state, None, context).pairs)
    feeds = [x for group in groups for _, x in group]
    missing = [x.name for x in model.inputs if not x.optional and x.name not in feeds[-1]]
    try:
        pairs = dict(States(model.core, None, None, context).pairs)
    except InputError as error:
        if missing:
            raise InputError(f"calibration: input {missing[0]!r} is missing, and {error}") from None
        return {}
    if missing:
        return pairs if set(missing) <= set(pairs.values()) else {}
    if len(pairs) == len(model.inputs):
        return {}
    states = [[x.get(name, 0) for name in pairs.values()] for x in feeds]
    if not any(np.any(x) for own in states for x in own):
        return pairs
    with suppress(InputError):  # Playing the feeds says what is wrong with them.
        left = model.run(feeds[0])
        if len(feeds) > 1 and _follows({x: left[y] for y, x in pairs.items()}, feeds[1]):
            return pairs
    return {}


def _cut(model: Model, group: Labelled, pairs: Mapping[str, str], context: Any) -> list[Recording]:
    """A feed starts a recording if it brings a state that is news, or if the state so far does not fit it."""
    recordings: list[Recording] = []
    stream, before = model.stream(pairs, context=context), Feeds()
    for label, feeds in group:
        initial = {name: feeds[name] for name in pairs.values() if name in feeds}
        frame = {name: x for name, x in feeds.items() if name not in initial}
        for name, shape in _shapes(frame).items():  # A state may be empty, as a growing cache is at first.
            if 0 in (shape or ()):
                raise InputError(f"{label}: input {name!r} is empty: it has shape {list(shape)}")
        goes_on = bool(recordings and (pairs or context))
        goes_on = goes_on and (_follows(initial, before, 0) or _follows(initial, stream.state))
        try:
            if not (goes_on and _accepts(stream, frame)):
                recordings.append(Recording(initial))
                stream = model.stream(pairs, initial=initial, context=context)
                stream.push(frame)
        except InputError as error:
            raise InputError(f"{label}: {error}") from None
        recordings[-1].feeds.append(frame)
        before = feeds
    return recordings


def _accepts(stream: Stream, frame: Feeds) -> bool:
    with suppress(InputError):
        stream.push(frame)
        return True
    return False


def _shapes(feeds: Feeds) -> dict[str, Any]:
    return {name: getattr(x, "shape", None) for name, x in feeds.items()}


def _follows(state: Feeds, other: Feeds, within: float = _FOLLOWS_WITHIN) -> bool:
    return all(
        name in other and np.shape(other[name]) == np.shape(x) and np.allclose(x, other[name], within, within)
        for name, x in state.items()
    )


def _stacked(frames: Sequence[Feeds]) -> tuple[Feeds, Feeds] | None:
    """The arguments of `push_many`, if the frames suit it."""
    first = frames[0]
    if None in _shapes(first).values() or any(_shapes(x) != _shapes(first) for x in frames):
        return None
    fixed = {name: x for name, x in first.items() if all(np.array_equal(x, own[name]) for own in frames)}
    stacks = {name: np.stack([own[name] for own in frames]) for name in first if name not in fixed}
    return (stacks, fixed) if stacks else None
