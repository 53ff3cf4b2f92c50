"""`compile`, and the model that it gives."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from recurro.api.arrays import as_array, check_names, checked_input, require_dict, stream_handle
from recurro.api.state_pairs import state_pairs
from recurro.api.stream import Stream
from recurro.compiler.transfers import fill, overlap
from recurro.errors import InputError
from recurro.ir.dtype import Array
from recurro.ir.source import Source, TensorInfo

if TYPE_CHECKING:
    import onnx

    from recurro.compiler.options import Options
    from recurro.compiler.report import Explanation
    from recurro.compiler.runner import Runner

#: A model keeps code for this many different sets of stored tensors that feeds replace.
MAX_OVERRIDE_SETS = 16
#: Copying this much into the user's buffers takes less time than the checks for writing straight into them.
MAX_COPIED_BYTES = 1 << 17


def compile(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    *,
    device: str = "cpu",
    threads: int | None = None,
    precision: str | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    placement: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    fallback: bool = True,
) -> Model:
    """Reads and checks an ONNX model. Code is generated at the first call, or by `Model.prepare`.

    `device` is "cpu", "cuda", "cuda:N" or "reference". `threads=None` uses as many as help. `precision` is
    None for the model's own, "fp32", "tf32", "fp16" or "bf16". A string in `shapes` is symbolic from the
    start. `placement` sends nodes to other engines. `fallback=False` refuses a node that no engine takes,
    where the default runs it through `onnx.reference`.
    """
    from recurro.compiler.options import Options, checked_shapes, narrowed, spread
    from recurro.compiler.placement import read_rules
    from recurro.frontends.onnx import import_model

    if not isinstance(fallback, bool):
        raise InputError(f"fallback: expected True or False, got {fallback!r:.80}")
    rules = () if placement is None else read_rules(placement)
    given = checked_shapes({} if shapes is None else shapes)
    source = import_model(model)
    options = Options(device, threads, precision, spread(source.inputs, given), rules, fallback)
    return Model(replace(source, inputs=narrowed(source.inputs, given)), options)


class Model:
    """A compiled model, made by `recurro.compile`. Threads may share it, and it pickles."""

    def __init__(self, source: Source, options: Options) -> None:
        from recurro.compiler.devices import Engines
        from recurro.compiler.runner import Runner

        self._source, self._options = source, options
        self._engines = Engines(options)
        self._has_gpu = self._engines.gpu is not None
        self._runner = Runner(source, options, self._engines)
        self._runners = {frozenset[str](): self._runner}
        self._short_way = self._runner.short_way

    @property
    def inputs(self) -> list[TensorInfo]:
        """Each has a `name`, a NumPy `dtype` and a `shape`, in which an open dim is a string or None."""
        return list(self._source.inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        """As the file declares them. A declared shape binds nothing."""
        return list(self._source.outputs)

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._source.metadata)

    def run(
        self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None = None, stream: Any = None
    ) -> dict[str, Any]:
        """The outputs by name, in the graph's order. The caller owns them.

        `out` holds buffers to fill, for any of the outputs. `stream` is the CUDA stream to work on.
        """
        if out is None and stream is None:
            outputs = self._short_way(feeds)
            if outputs is None:
                outputs = self._runner.try_run(feeds)
                if outputs is None:
                    return self._run_checked(feeds, {}, None)
                self._follow(self._runner)
            return outputs
        if stream is None and not self._has_gpu and _is_small(out) and (outputs := self._short_way(feeds)):
            check_names("out", out, "outputs", outputs)
            for name, buffer in out.items():
                fill(name, buffer, outputs[name], None)
            return outputs | out
        return self._run_checked(feeds, {} if out is None else out, stream_handle(stream))

    def prepare(self, feeds: Mapping[str, Any]) -> None:
        """Compiles for such feeds now, so that no later call has to."""
        runner, inputs = self._checked_feeds(feeds, None)
        runner.prepare(inputs)
        self._follow(runner)

    def explain(self) -> Explanation:
        """The kernels of the latest call, and where each node went. `.to_dict()` is the JSON form."""
        return self._runner.explain()

    def synchronize(self) -> None:
        """Waits for work in flight on the GPU, and raises any fault that it found."""
        for runner in self._runners.values():
            runner.synchronize()

    def stream(
        self,
        state: Mapping[str, str] | None = None,
        *,
        initial: Mapping[str, Any] | None = None,
        context: Mapping[str, int] | None = None,
    ) -> Stream:
        """A stream of frames, in which each output named in `state` feeds its input at the next push.

        States start at zero, or at `initial`. For each input named in `context`, that many trailing values of
        its last axis are put before the next frame.
        """
        outputs = self._runner.inferred_outputs() if state is None else self.outputs
        pairs = state_pairs(state, self.inputs, outputs, self.metadata)
        return Stream(self, pairs, {} if initial is None else initial, {} if context is None else context)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._source, self._options)

    def __repr__(self) -> str:
        inputs, outputs = ([info.name for info in side] for side in (self.inputs, self.outputs))
        return f"<recurro.Model on {self._options.device}: {inputs} -> {outputs}>"

    def _run_checked(
        self, feeds: Mapping[str, Any], out: Mapping[str, Any], stream: int | None
    ) -> dict[str, Any]:
        names = [info.name for info in self._source.outputs]
        if stream is not None and not self._has_gpu:
            raise InputError(f"stream: expected None, since the model is on {self._options.device}")
        runner, inputs = self._checked_feeds(feeds, stream)
        require_dict("out", out)
        check_names("out", out, "outputs", names)
        direct: dict[str, Any] = {}
        staged: dict[str, Any] = {}
        for name, given in out.items():
            buffer = as_array(f"out {name!r}", given, stream, self._has_gpu, writable=True)
            hosted = isinstance(buffer, np.ndarray)
            if hosted and not buffer.flags.writeable:
                raise InputError(f"out {name!r}: expected a writable array, got a read-only one")
            if (hosted and not buffer.flags.carray) or any(
                overlap(buffer, x) for x in (*inputs, *direct.values())
            ):
                staged[name] = buffer
            else:
                direct[name] = buffer
        outputs = dict(zip(names, runner.run(inputs, list(map(direct.get, names)), stream), strict=True))
        self._follow(runner)
        for name, buffer in staged.items():
            fill(name, buffer, outputs[name], stream)
        outputs.update(out)
        return outputs

    def _checked_feeds(self, feeds: Mapping[str, Any], stream: int | None) -> tuple[Runner, list[Any]]:
        require_dict("feeds", feeds)
        source = self._source
        replaced = frozenset(name for name in feeds if name in source.defaults)
        check_names(
            "feeds", (n for n in feeds if n not in replaced), "inputs", [x.name for x in source.inputs]
        )
        for info in source.inputs:
            if info.name not in feeds and not info.optional:
                raise InputError(f"input {info.name!r} is missing: the feeds hold {list(feeds)}")
        runner = self._runners.get(replaced) or self._add_runner(replaced)
        return runner, [
            checked_input(x, feeds.get(x.name), stream, self._has_gpu) for x in runner.source.inputs
        ]

    def _add_runner(self, replaced: frozenset[str]) -> Runner:
        from recurro.compiler.runner import Runner, with_defaults_fed

        runner = Runner(with_defaults_fed(self._source, replaced), self._options, self._engines)
        self._runners = dict([*self._runners.items(), (replaced, runner)][-MAX_OVERRIDE_SETS:])
        return runner

    def _follow(self, runner: Runner) -> None:
        self._runner, self._short_way = runner, runner.short_way


def _is_small(out: Any) -> TypeGuard[dict[str, Array]]:
    return (
        type(out) is dict
        and all(type(buffer) is np.ndarray and buffer.flags.writeable for buffer in out.values())
        and sum(buffer.nbytes for buffer in out.values()) <= MAX_COPIED_BYTES
    )
