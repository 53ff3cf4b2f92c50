"""What a stream or a pool keeps from frame to frame: the model's states, and the contexts of its inputs."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from recurro.api.arrays import as_array, check_names, checked_input, require_dict, show_shape
from recurro.api.core import ModelCore
from recurro.compiler.segments.lifts import UnsteadyStateError
from recurro.compiler.transfers import on_host
from recurro.errors import InputError, UnsupportedError
from recurro.ir.dtype import Array
from recurro.ir.source import TensorInfo

#: The metadata key whose value is a JSON object of output name to input name.
METADATA_KEY = "recurro.state"
MAX_CONTEXT = 1 << 24
Shapes = dict[str, tuple[int, ...]]
Result = TypeVar("Result")
#: The errors which say that frames cannot run in one lifted call, though they may run one at a time.
NOT_LIFTED = UnsteadyStateError, UnsupportedError


class States:
    """Describes a stream's states and contexts, each of which goes by the name of its input.

    It holds only their initial values and never changes, so streams may share it.
    """

    def __init__(self, core: ModelCore, state: Any, initial: Any, context: Any) -> None:
        self.inputs, pairs = {info.name: info for info in core.declared.inputs}, state_pairs(core, state)
        #: Each state's output and input.
        self.pairs = tuple(pairs.items())
        self.context = self._checked_context({} if context is None else context)
        self.names = (*pairs.values(), *self.context)
        self.initial = self.checked("initial", {} if initial is None else initial)

    def checked(self, what: str, given: Mapping[str, Any]) -> dict[str, Array]:
        """Checks the values that a user gives for states or contexts, and copies them to the host."""
        require_dict(what, given)
        check_names(what, given, "states", self.names)
        checked = {}
        for name, value in given.items():
            info = self.inputs[name]
            array = np.array(on_host(as_array(f"{what} {name!r}", value, None, True), None))
            if name in self.context:
                leading = (None,) * (array.ndim - 1) if info.shape is None else info.shape[:-1]
                info = replace(info, shape=(*leading, self.context[name]))
            checked[name] = checked_input(info, array, None, False)
        return checked

    def refuse_as_feeds(self, names: Any, advice: str) -> None:
        for _, name in self.pairs:
            if name in names:
                raise InputError(f"input {name!r} is a state of the stream: {advice} instead of feeding it")

    def completed(self, held: Mapping[str, Array]) -> dict[str, Array]:
        """Adds zeros for each state and context that is not held, with open dims of 1."""
        shapes = self._open_shapes(held, {}, 1)
        for name, count in self.context.items():
            if name not in held and (declared := self.inputs[name].shape) is not None:
                shapes[name] = (*(dim if isinstance(dim, int) else 1 for dim in declared[:-1]), count)
        return {**self._zeros(shapes), **held}

    def settle(self, frame: Shapes, held: Shapes, attempt: Callable[[dict[str, Array]], Result]) -> Result:
        """Calls `attempt` with zeros for the states and contexts that are not `held`, and gives its result.

        Their shapes may be open, so each guess is tried until the model takes one. `frame` has the shapes of
        one frame's feeds, without their contexts.
        """
        tails, fed = {}, {**frame}
        for name, count in self.context.items():
            shape = frame[name]
            tail = held.get(name, (*shape[:-1], count))
            if len(shape) != len(tail) or shape[:-1] != tail[:-1]:
                expected = f"{show_shape([*tail[:-1], None])} after its context"
                raise InputError(f"input {name!r}: expected shape {expected}, got {show_shape(shape)}")
            if name not in held:
                tails[name] = tail
            fed[name] = (*shape[:-1], count + shape[-1])
        if len(held) == len(self.names):
            return attempt({})
        errors: list[Exception] = []
        try:
            for guess in self._guesses(fed, held):
                try:
                    return attempt(self._zeros(guess | tails))
                except (InputError, UnsupportedError) as error:
                    errors.append(error)
            # A guess that the model took, but could not lift, says more than one that it refused.
            raise max(errors, key=lambda error: isinstance(error, NOT_LIFTED))
        finally:
            errors.clear()  # Their tracebacks hold this frame, which would be a cycle around the model.

    def _zeros(self, shapes: Shapes) -> dict[str, Array]:
        return {name: np.zeros(shape, self.inputs[name].dtype) for name, shape in shapes.items()}

    def _guesses(self, feeds: Shapes, held: Shapes) -> list[Shapes]:
        """Lists the shapes that the states which are not held may have, the likeliest first.

        An open dim is the feeds' dim of the same name. Failing that it is 1, or one of the feeds' open sizes,
        as a batch is.
        """
        open_sizes = [
            (dim, size)
            for name, shape in (*feeds.items(), *((x, held[x]) for _, x in self.pairs if x in held))
            if name in self.inputs
            for dim, size in zip(self.inputs[name].shape or (), shape, strict=False)
            if not isinstance(dim, int)
        ]
        named = {dim: size for dim, size in reversed(open_sizes) if dim is not None}
        guesses = [self._open_shapes(held, named, size) for size in sorted({1, *(x for _, x in open_sizes)})]
        return [guess for n, guess in enumerate(guesses) if guess not in guesses[:n]]

    def _open_shapes(self, held: Mapping[str, Any], named: Mapping[str, int], size: int) -> Shapes:
        shapes = {}
        for name in (name for _, name in self.pairs if name not in held):
            if (declared := self.inputs[name].shape) is None:
                raise InputError(f"the state {name!r} declares no shape, so it needs initial=")
            shapes[name] = tuple(
                dim if isinstance(dim, int) else named.get(dim or "", size) for dim in declared
            )
        return shapes

    def _checked_context(self, context: Mapping[str, int]) -> dict[str, int]:
        if not isinstance(context, Mapping):
            raise InputError(f"context: expected a dict of input name to count, got {context!r:.80}")
        states = {name for _, name in self.pairs}
        check_names("context", context, "frame inputs", [name for name in self.inputs if name not in states])
        for name, count in context.items():
            shape = self.inputs[name].shape
            if shape == ():
                raise InputError(f"context: input {name!r} is a scalar, so it has no last axis")
            most = shape[-1] if shape and isinstance(shape[-1], int) else MAX_CONTEXT
            if not isinstance(count, int | np.integer) or not 0 <= count <= most:
                raise InputError(
                    f"context: expected a count from 0 to {most} for {name!r}, got {count!r:.80}"
                )
        return {name: int(count) for name, count in context.items() if count}


def state_pairs(core: ModelCore, given: Any) -> dict[str, str]:
    """Finds the input that each state's output feeds: as given, or in the metadata, or else by shapes."""
    what, inputs, outputs = "state", core.declared.inputs, core.declared.outputs
    if given is None and METADATA_KEY not in core.declared.metadata:
        return _matched(inputs, core.runner.inferred_outputs())
    if given is None:
        what, given = f"the metadata {METADATA_KEY!r}", core.declared.metadata[METADATA_KEY]
        try:
            given = json.loads(given)
        except (ValueError, RecursionError):
            raise InputError(f"{what}: expected JSON, got {given!r:.80}") from None
    if not isinstance(given, Mapping):
        raise InputError(f"{what}: expected a dict of output name to input name, got {given!r:.80}")
    check_names(what, given, "outputs", [info.name for info in outputs])
    check_names(what, given.values(), "inputs", [info.name for info in inputs])
    if len(set(given.values())) < len(given):
        raise InputError(f"{what}: expected one output for each input, got {dict(given)}")
    dtypes = {info.name: info.dtype for info in inputs}
    for info in outputs:
        if info.name in given and info.dtype != dtypes[given[info.name]]:
            fed = given[info.name]
            raise InputError(
                f"{what}: output {info.name!r} is {info.dtype}, but input {fed!r} is {dtypes[fed]}"
            )
    return dict(given)


def _matched(inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> dict[str, str]:
    """Pairs outputs with the inputs of their shapes and dtypes, if there is only one way to."""
    fits = [(y.name, x.name) for x in inputs for y in outputs if _fit(x, y)]
    # A denoiser's result is shaped like its frame. Some input is the frame, and exporters put that first.
    data = [x.name for x in inputs if x.shape != ()]
    frame = data[0] if data and set(data) <= {x for _, x in fits} else None
    results = [y for y, x in fits if x == frame][:1]
    fits, candidate = [(y, x) for y, x in fits if x != frame], dict[str, str]()
    for y, x in fits:
        if y not in results and y not in candidate and x not in candidate.values():
            candidate[y] = x
    candidate = candidate or dict(fits[:1])
    if fits and len(candidate) == len(fits):
        return candidate
    if not fits:
        names = f"the outputs are {[y.name for y in outputs]} and the inputs {[x.name for x in inputs]}"
        raise InputError(
            f"no output has the shape and dtype of an input: pass state={{output: input}}; {names}"
        )
    raise InputError(
        f"shapes and dtypes do not settle which outputs are states; a candidate is state={candidate}"
    )


def _fit(x: TensorInfo, y: TensorInfo) -> bool:
    if x.dtype != y.dtype or x.shape is None or y.shape is None:
        return x.dtype == y.dtype
    return len(x.shape) == len(y.shape) and all(
        a == b or not (isinstance(a, int) and isinstance(b, int))
        for a, b in zip(x.shape, y.shape, strict=True)
    )
