"""The public class of a compiled model, which runs calls and makes streams and pools."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from recurro.api.arrays import check_names, stream_handle
from recurro.api.core import ModelCore
from recurro.compiler.random_keys import Keys
from recurro.compiler.transfers import fill
from recurro.errors import out_of_memory, taking_memory
from recurro.ir.dtype import Array
from recurro.ir.source import TensorInfo
from recurro.runtime.uninterrupted import import_whole

if TYPE_CHECKING:
    from recurro.api.streaming.pool import Pool
    from recurro.api.streaming.stream import Stream
    from recurro.compiler.segments.report import Explanation

#: Copying this much into the user's buffers takes less time than the checks for writing straight into them.
MAX_COPIED_BYTES = 1 << 17


class Model:
    """A compiled model, from `recurro.compile` or `recurro.load`. Threads may share it, and it pickles."""

    def __init__(self, core: ModelCore) -> None:
        #: For the rest of recurro. It is no part of the public interface.
        self.core = core

    @property
    def inputs(self) -> list[TensorInfo]:
        """The inputs, each with a `name`, NumPy `dtype` and `shape`. An open dim is a string or None."""
        return list(self.core.declared.inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        """The outputs, as the file declares them. A call may give other shapes than the declared ones."""
        return list(self.core.declared.outputs)

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self.core.declared.metadata)

    def run(
        self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None = None, stream: Any = None
    ) -> dict[str, Any]:
        """Runs the model, and gives the outputs by name, in the graph's order. The caller owns them.

        `out` holds buffers to fill, for any of the outputs. `stream` is the CUDA stream to work on.
        """
        core = self.core
        try:
            if out is None and stream is None:
                return core.short_way(feeds) or core.run(feeds)
            if stream is None and not core.has_gpu and _is_small(out) and (outputs := core.short_way(feeds)):
                check_names("out", out, "outputs", outputs)
                for name, buffer in out.items():
                    fill(name, buffer, outputs[name], None)
                return outputs | out
            return core.run_checked(feeds, {} if out is None else out, stream_handle(stream))
        except MemoryError as error:
            raise out_of_memory(error) from None

    @taking_memory
    def prepare(self, feeds: Mapping[str, Any]) -> None:
        """Compiles for such feeds now, so that no later call has to."""
        runner, inputs = self.core.checked_feeds(feeds, None)
        runner.prepare(inputs)
        self.core.follow(runner)

    @taking_memory
    def explain(self) -> Explanation:
        """The kernels of the latest call, and where each node went. `.to_dict()` is the JSON form."""
        return self.core.runner.explain()

    def synchronize(self) -> None:
        """Waits for work in flight on the GPU, and raises any fault that it found."""
        for runner in self.core.runners.values():
            runner.synchronize()

    def stream(
        self,
        state: Mapping[str, str] | None = None,
        *,
        initial: Mapping[str, Any] | None = None,
        context: Mapping[str, int] | None = None,
    ) -> Stream:
        """Makes a stream of frames, in which each output named in `state` feeds its input at the next push.

        States start at zero, or at `initial`. For each input named in `context`, that many trailing values of
        its last axis are put before the next frame.
        """
        import_whole("recurro.api.streaming.stream")
        from recurro.api.streaming.states import States
        from recurro.api.streaming.stream import Stream

        states = States(self.core, state, initial, context)
        return Stream(self.core, states, states.initial)

    @taking_memory
    def pool(
        self,
        capacity: int = 1024,
        state: Mapping[str, str] | None = None,
        *,
        initial: Mapping[str, Any] | None = None,
        context: Mapping[str, int] | None = None,
    ) -> Pool:
        """Makes a pool of up to `capacity` streams, any of which one call can advance by a frame.

        The other arguments are those of `stream`.
        """
        import_whole("recurro.api.streaming.pool")
        from recurro.api.streaming.pool import Pool
        from recurro.api.streaming.states import States

        return Pool(self.core, States(self.core, state, initial, context), capacity)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a plan for `recurro.load`, with every variant so far. It appears whole or not at all."""
        self.core.save(path)

    def __repr__(self) -> str:
        inputs, outputs = ([info.name for info in side] for side in (self.inputs, self.outputs))
        return f"<recurro.Model on {self.core.options.device}: {inputs} -> {outputs}>"


def with_own_draws(model: Model, entropy: int | None = None) -> Model:
    """A model with the same code and weights, whose random sequence starts afresh."""
    return Model(model.core.with_keys(Keys(entropy))) if model.core.runner.is_random else model


def _is_small(out: Any) -> TypeGuard[dict[str, Array]]:
    return (
        type(out) is dict
        and all(type(buffer) is np.ndarray and buffer.flags.writeable for buffer in out.values())
        and sum(buffer.nbytes for buffer in out.values()) <= MAX_COPIED_BYTES
    )
