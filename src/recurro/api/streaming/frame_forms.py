"""What is worked out once for all the lifted calls whose feeds differ only in their number of frames."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from recurro.api.arrays import as_array, checked_input
from recurro.api.core import ModelCore
from recurro.api.streaming.states import Shapes, States
from recurro.compiler.random_keys import BLANK_KEY, Keys
from recurro.compiler.segments.lifts import Across, Lift, LiftedSegment
from recurro.errors import InputError
from recurro.ir.dims import Symbol, as_symbol, evaluate
from recurro.ir.source import TensorInfo
from recurro.runtime.executable import Executable


class _Drawing(NamedTuple):
    """Runs the lifted code of a random model, with a new key for each frame among its inputs."""

    executable: Executable
    keys: Keys
    position: int
    counted: Symbol

    def run(
        self, inputs: Sequence[Any], sizes: Mapping[Symbol, int], out: Sequence[Any], stream: int | None
    ) -> Sequence[Any]:
        keys, n = self.keys.many(sizes[self.counted]), self.position
        return self.executable.run([*inputs[:n], keys, *inputs[n:]], sizes, out, stream)


class FormVariant(NamedTuple):
    """The variant for the states' shapes and the elements of the `shaping` inputs that `key` holds."""

    key: object
    shaping: Collection[int]
    segment: LiftedSegment
    executable: Executable | _Drawing
    sizes: Mapping[Symbol, int]
    counted: Symbol
    #: The position, shape and dtype of one frame of each output that is not a state.
    frames: Mapping[str, tuple[int, tuple[int, ...], Any]]


class FrameForm:
    """Making one checks the feeds, and puts them in `feeds` in the form that executables take."""

    def __init__(
        self,
        core: ModelCore,
        states: States,
        across: Across,
        framed: Collection[str],
        feeds: dict[str, Any],
        key: object,
    ) -> None:
        states.refuse_as_feeds(feeds, "set stream.state" if across == "time" else "give it to open")
        self._core, self._states, self.framed = core, states, frozenset(framed)
        self.key = key
        self.runner = core.runner_for(feeds, [name for _, name in states.pairs])
        feeds.update({x.name: self._checked(x, feeds[x.name]) for x in self.runner.inputs if x.name in feeds})
        #: Those of one frame, and of each fixed input.
        self.shapes: Shapes = {name: getattr(x, "shape", ())[name in framed :] for name, x in feeds.items()}
        inputs = {info.name: n for n, info in enumerate(self.runner.inputs)}
        outputs = {info.name: n for n, info in enumerate(core.declared.outputs)}
        self.lift = Lift(
            across,
            tuple((outputs[y], inputs[x]) for y, x in states.pairs),
            tuple((inputs[name], count) for name, count in states.context.items()),
            tuple(sorted(inputs[name] for name in framed)),
        )
        self.inputs = list(inputs)
        #: The position of each state's output.
        self.following = {
            name: y
            for name, (y, _) in zip(states.names, self.lift.states(len(inputs), len(outputs)), strict=True)
        }
        self._outputs = {name: n for name, n in outputs.items() if n not in self.following.values()}
        self._code: FormVariant | None = None
        self._starts: tuple[Shapes, list[Shapes]] | None = None

    def starts(self, held: Shapes) -> list[Shapes]:
        """The shapes that the states and contexts which are not held may have, the likeliest first."""
        if (known := self._starts) is None or known[0] != held:
            states = self._states
            tails = {
                name: states.tail_shape(name, self.shapes[name], held.get(name)) for name in states.context
            }
            missing = {name: shape for name, shape in tails.items() if name not in held}
            known = self._starts = held, [{**x, **missing} for x in states.guesses(self.shapes, held)]
        return known[1]

    def code(self, inputs: Sequence[Any], held: Mapping[str, Any]) -> FormVariant:
        """For the `inputs` of the lifted call. Raises an UnsupportedError if the model cannot be lifted."""

        def key(shaping: Collection[int]) -> object:
            # Reading from a GPU would wait for it, so such a key equals no other.
            elements = [inputs[n].tobytes() if type(inputs[n]) is np.ndarray else object() for n in shaping]
            return elements, [held[name].shape for name in self.following]

        if (code := self._code) is None or code.key != key(code.shaping):
            segment = self.runner.lifted(self.lift)
            own = len(self.inputs)
            keys = (
                [np.tile(BLANK_KEY, (inputs[self.lift.frames[0]].shape[0], 1))]
                if self.runner.is_random
                else []
            )
            compiled, sizes = segment.select([*inputs[:own], *keys, *inputs[own:]], None)
            ports = compiled.executable.signature
            count = as_symbol(ports.inputs[self.lift.frames[0]].shape[0])
            assert count is not None
            frames = {
                name: (
                    n,
                    tuple(evaluate(dim, sizes) for dim in ports.outputs[n].shape[1:]),
                    ports.outputs[n].dtype.numpy,
                )
                for name, n in self._outputs.items()
            }
            shaping = {n for variant in segment.variants for n in variant.shaping}
            runs = _Drawing(compiled.executable, self._core.keys, own, count) if keys else compiled.executable
            code = self._code = FormVariant(key(shaping), shaping, segment, runs, sizes, count, frames)
        self._core.follow(self.runner, code.segment)
        return code

    def _checked(self, info: TensorInfo, given: Any) -> Any:
        name, shape, has_gpu = info.name, info.shape, self._core.gpu is not None
        if shape and name in self._states.context and isinstance(shape[-1], int):
            shape = (*shape[:-1], shape[-1] - self._states.context[name])
        if name in self.framed:
            given = as_array(f"input {name!r}", given, None, has_gpu)
            if not given.shape:
                raise InputError(f"input {name!r}: expected a leading axis of frames, got a scalar")
            shape = None if shape is None else ("frames", *shape)
        return checked_input(replace(info, shape=shape), given, None, has_gpu)
