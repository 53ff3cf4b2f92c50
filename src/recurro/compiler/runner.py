"""Runs one source on checked inputs, compiling whatever a call needs."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from recurro.compiler.chain import Chain, Context
from recurro.compiler.devices import Engines
from recurro.compiler.options import Options
from recurro.compiler.partition import is_stored
from recurro.compiler.placement import chosen_engines
from recurro.compiler.report import Explanation, PlacedKernel, explain
from recurro.compiler.segment import Call, TurnedAwayError
from recurro.compiler.transfers import copied, fill, is_on_gpu
from recurro.compiler.variants import no_short_way
from recurro.errors import InputError, UnsupportedError
from recurro.ir.dims import evaluate
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import Graph
from recurro.ir.signature import Port
from recurro.ir.source import Source, TensorInfo
from recurro.passes.specialise import check_declared, specialise
from recurro.runtime.executable import Executable

#: The sizes that are tried for open dims, when a model is explained before any call.
TRIAL_SIZES = (16, 256, 4096)


class Runner:
    def __init__(self, source: Source, options: Options, engines: Engines) -> None:
        check_declared(source)
        self.source = source
        self._has_compiled = False
        self._context = Context(
            engines,
            chosen_engines(source.graph, options.placement),
            options,
            dict(zip(source.graph.inputs, source.inputs, strict=True)),
        )
        names = [info.name for info in source.outputs]
        self._chain = Chain(source.graph, engines.default, self._context, names)

    @property
    def short_way(self) -> Callable[[Any], dict[str, Any] | None]:
        """The `try_run` of the latest variant, if one segment is the whole model."""
        whole = self._chain.whole
        return whole.latest.try_run if whole and whole.latest else no_short_way

    def try_run(self, feeds: Any) -> dict[str, Any] | None:
        whole = self._chain.whole
        return whole.try_run(feeds) if whole else None

    def run(self, inputs: Sequence[Any], out: Sequence[Any], stream: int | None) -> list[Any]:
        """Takes and gives what an executable's `run` does."""
        whole, call = self._chain.whole, Call(stream)
        if whole:
            try:
                outputs = whole.run(inputs, call, out if any(x is not None for x in out) else None)
                self._has_compiled = True
                return outputs
            except TurnedAwayError as refusal:
                self._chain.split(whole, refusal)
        results = self._chain.run(inputs, call)
        self._has_compiled = True
        gpu = self._context.engines.gpu if any(map(is_on_gpu, inputs)) else None
        outputs = [
            copied(x, gpu, stream) if buffer is None else buffer
            for x, buffer in zip(results, out, strict=True)
        ]
        for info, result, buffer in zip(self.source.outputs, results, out, strict=True):
            if buffer is not None:
                fill(info.name, buffer, result, stream)
        return outputs

    def synchronize(self) -> None:
        for executable in self.executables():
            executable.synchronize()

    def executables(self) -> list[Executable]:
        """Of every variant of every segment."""
        return [
            variant.compiled.executable for segment in self._context.segments for variant in segment.variants
        ]

    def prepare(self, inputs: Sequence[Any]) -> None:
        """A later segment's shapes are known only once the earlier ones have run."""
        if whole := self._chain.whole:
            try:
                whole.select(inputs, None)
            except TurnedAwayError as refusal:
                self._chain.split(whole, refusal)
        if not self._chain.whole:
            self._chain.run(inputs, Call())
        self._has_compiled = True

    def inferred_outputs(self) -> Sequence[TensorInfo]:
        """With their true shapes if the declared inputs settle those, and else as declared."""
        inputs, outputs = self.source.inputs, self.source.outputs
        shapes = [tuple(dim for dim in x.shape or () if isinstance(dim, int)) for x in inputs]
        if shapes == [x.shape for x in inputs]:
            with suppress(UnsupportedError):
                ports = [
                    Port(x.name, DType.of(x.dtype), shape) for x, shape in zip(inputs, shapes, strict=True)
                ]
                results = specialise(self.source, ports, {}, None)[1].outputs
                return [
                    TensorInfo(y.name, y.dtype.numpy, tuple(evaluate(d, {}) for d in y.shape))
                    for y in results
                ]
        return outputs

    def profile(self, inputs: Sequence[Any]) -> tuple[Explanation, list[float]]:
        """The kernels of one call, and the seconds that each took."""
        seconds: dict[PlacedKernel, float] = {}
        self._chain.run(inputs, Call(None, seconds))
        return explain(self.source.graph, list(seconds), self._context.reasons, self._context.notes), list(
            seconds.values()
        )

    def explain(self) -> Explanation:
        if not self._has_compiled:
            self._prepare_without_feeds()
        return explain(
            self.source.graph, list(self._chain.kernels()), self._context.reasons, self._context.notes
        )

    def _prepare_without_feeds(self) -> None:
        advice = "explain() needs run() or prepare() first, or shapes="
        shapes = {x.name: x.shape for x in self.source.inputs} | dict(self._context.options.shapes)
        for name, shape in shapes.items():
            if shape is None or not (self._context.options.shapes or all(isinstance(d, int) for d in shape)):
                raise InputError(f"{advice} for input {name!r}, whose shape is open")
        fixed = {dim for shape in shapes.values() for dim in shape or () if isinstance(dim, int) and dim}
        failures = []
        for named, unnamed in ((n, other) for n in TRIAL_SIZES for other in sorted({n, *fixed})):
            sizes = {
                name: [unnamed if d is None else named if isinstance(d, str) else d for d in shape or ()]
                for name, shape in shapes.items()
            }
            try:
                return self._prepare_blank(
                    [np.broadcast_to(np.ones((), x.dtype), sizes[x.name]) for x in self.source.inputs]
                )
            except InputError as error:
                failures.append(error)
        raise InputError(f"{advice}: made-up inputs do not suit the model: {failures[0]}")

    def _prepare_blank(self, blanks: Sequence[Array]) -> None:
        """Their elements are looked at only if the shapes are not enough."""
        with suppress(TurnedAwayError):
            if self._chain.whole:
                self._chain.whole.preview(blanks)
                self._has_compiled = True
                return
        self.prepare([blank.copy() for blank in blanks])


def with_defaults_fed(source: Source, names: Collection[str]) -> Source:
    """The source in which these stored tensors are its last inputs."""
    graph = source.graph
    fed = {node: node.outputs[0] for node in graph.nodes if is_stored(node) and node.outputs[0].name in names}
    infos = (TensorInfo(x.name, source.defaults[x.name].dtype, None) for x in fed.values())
    nodes = tuple(node for node in graph.nodes if node not in fed)
    return replace(
        source,
        graph=Graph((*graph.inputs, *fed.values()), nodes, graph.outputs),
        inputs=(*source.inputs, *infos),
    )
