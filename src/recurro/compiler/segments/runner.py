"""Runs one source on checked inputs, compiling whatever a call needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from recurro.compiler.random_keys import BLANK_KEY, KEY
from recurro.compiler.segments.engine_segment import EngineSegment
from recurro.compiler.segments.lifted_segment import LiftedSegment, refusal_text
from recurro.compiler.segments.lifts import Lift
from recurro.compiler.segments.segment import ModelCall, Outline, PlacedKernel, Spent, distinct_names
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.store.lazy_source import LazySource, once
from recurro.compiler.store.plans import Place
from recurro.compiler.transfers import copied, fill, is_on_gpu
from recurro.compiler.variants.free_sizes import FreeSizes
from recurro.compiler.variants.refusal import TurnedAwayError
from recurro.compiler.variants.variant import no_short_way
from recurro.errors import InputError, UnsupportedError
from recurro.ir.dims import evaluate
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph
from recurro.ir.signature import Port
from recurro.ir.source import Source, TensorInfo
from recurro.runtime.executable import Executable
from recurro.runtime.interrupts import Unchecked
from recurro.runtime.locks import CompileLock
from recurro.runtime.native import NativeExecutable
from recurro.runtime.uninterrupted import import_whole

if TYPE_CHECKING:
    from recurro.compiler.segments.chain import Chain
    from recurro.compiler.segments.report import Explanation

#: The sizes that are tried for open dims, when a model is explained before any call.
TRIAL_SIZES = (16, 256, 4096)
#: The keys of the place of a whole graph. A plan that has the second shows that its model is random.
_WHOLE, _WHOLE_AND_RANDOM = "", "random"


class Runner:
    """Runs one source graph: as a single segment if an engine takes it whole, and else as a chain of them.

    `replaced` names the stored tensors that have become the last inputs.

    If a plan or the cache shows that one engine takes the whole graph, the graph is not read until a call
    has to be compiled. That keeps the ops and the compiler out of a start that finds its code.

    If it `is_random`, its code has one more input after `inputs`: the key of the random generator.
    """

    def __init__(self, declared: LazySource, store: CodeStore, replaced: tuple[str, ...] = ()) -> None:
        self.inputs = declared.inputs
        self._declared, self._store, self._replaced = declared, store, replaced
        self._lock = CompileLock()
        self._made_chain: Chain | None = None
        self.is_random = store.is_known_whole(Place(replaced, _WHOLE_AND_RANDOM)) or (
            not store.is_known_whole(Place(replaced, _WHOLE)) and _is_random(declared.source())
        )
        self._compiled_source = source = _with_key(declared.source) if self.is_random else declared.source
        self._blank_keys = [BLANK_KEY] * self.is_random
        outline = Outline(
            distinct_names([info.name for info in (*declared.inputs, *[KEY] * self.is_random)]),
            [info.name for info in declared.outputs],
            dict(enumerate(declared.inputs)),
        )
        self._lifted: dict[Lift, LiftedSegment] = {}
        self._looped: set[Lift] = set()
        #: The lifted segment of the latest call, if that was such a call.
        self.latest_lifted: LiftedSegment | None = None
        graph = functools.cache(lambda: source().graph.pruned())
        place = Place(replaced, _WHOLE_AND_RANDOM if self.is_random else _WHOLE)
        policy = FreeSizes(outline.declared, store.options.shapes)
        self._first = EngineSegment(place, store.engines.default, outline, graph, store, policy)
        if store.is_known_whole(self._first.place):
            self._first.restore()
        else:
            self._chain()
        self._has_compiled = any(segment.cache.variants for segment, _ in self.engine_segments())

    @property
    def source(self) -> Source:
        return self._declared.source()

    def offer(self, checked: IRGraph) -> None:
        """Takes what `check_declared` has made of the source, so that the first call need not make it."""
        if self._whole and not self.is_random:
            self._whole.checked.append(checked)

    def engine_segments(self) -> list[tuple[EngineSegment, TurnedAwayError | None]]:
        """Its segments that run on engines, each with the reason why it was cut up, if it was."""
        lifted = [(segment, None) for segment in tuple(self._lifted.values())]
        if self._made_chain is None:
            return [(self._first, None), *lifted]
        context = self._made_chain.context
        return [*((segment, context.refusals.get(segment)) for segment in context.segments), *lifted]

    def lifted(self, lift: Lift) -> LiftedSegment:
        """The segment that runs many frames at once. In a random model, each frame has its own key.

        Raises an UnsupportedError unless one engine takes the whole model.
        """
        if (whole := self._whole) is None:
            context = self._chain().context
            raise UnsupportedError(
                refusal_text(context.reasons or {n: [x] for n, x in context.notes.items()})
            )
        if self.is_random:
            lift = lift._replace(frames=(*lift.frames, len(self.inputs)))
        if lift not in self._lifted:
            with self._lock:
                if lift not in self._lifted:
                    segment = LiftedSegment(whole, lift, self._store)
                    segment.restore()
                    self._lifted[lift] = segment
        return self._lifted[lift]

    def is_first_time(self, looped: Lift) -> bool:
        """Notes that such a call runs its frames one at a time, and says whether that is news."""
        is_new = looped not in self._looped
        self._looped.add(looped)
        return is_new

    @property
    def short_way(self) -> Callable[[Any], dict[str, Any] | None]:
        """The `try_run` of the latest variant, if one segment is the whole model.

        A variant with a companion has none, since it would take the companion's calls too.
        """
        whole = self._whole
        latest = whole.cache.latest if whole else None
        return latest.try_run if latest and latest.companion is None else no_short_way

    def in_place(self, pairs: Mapping[str, str]) -> Unchecked | None:
        """The `in_place` of the variant that has the `short_way`, if it runs on the CPU."""
        latest = self._whole.cache.latest if self._whole else None
        if latest is None or self.short_way is no_short_way or self.is_random:
            return None
        executable = latest.compiled.executable
        return executable.in_place(pairs) if isinstance(executable, NativeExecutable) else None

    def try_run(self, feeds: Any) -> dict[str, Any] | None:
        whole = self._whole
        return whole.try_run(feeds) if whole else None

    def run(self, inputs: Sequence[Any], out: Sequence[Any], stream: int | None) -> list[Any]:
        """Runs a call on checked inputs. The arguments and results are those of `Executable.run`."""
        whole, call = self._whole, ModelCall(stream)
        if whole:
            try:
                outputs = whole.run(inputs, call, out if any(x is not None for x in out) else None)
                self._has_compiled = True
                return outputs
            except TurnedAwayError as refusal:
                self._chain().split(whole, refusal)
        results = self._chain().run(inputs, call)
        self._has_compiled = True
        gpu = self._store.engines.gpu if any(map(is_on_gpu, inputs)) else None
        outputs = [
            copied(x, gpu, stream) if buffer is None else buffer
            for x, buffer in zip(results, out, strict=True)
        ]
        for info, result, buffer in zip(self._declared.outputs, results, out, strict=True):
            if buffer is not None:
                fill(info.name, buffer, result, stream)
        return outputs

    def synchronize(self) -> None:
        for executable in self.executables():
            executable.synchronize()

    def executables(self) -> list[Executable]:
        """The executable of every variant of every segment."""
        return [
            variant.compiled.executable
            for segment, _ in self.engine_segments()
            for variant in segment.cache.variants
        ]

    def prepare(self, inputs: Sequence[Any]) -> None:
        """Compiles for these inputs. A chain has to run, since a segment's shapes follow from the last's."""
        inputs = [*inputs, *self._blank_keys]
        if whole := self._whole:
            try:
                whole.select(inputs, None)
            except TurnedAwayError as refusal:
                self._chain().split(whole, refusal)
        if not self._whole:
            self._chain().run(inputs, ModelCall())
        self._has_compiled = True

    def inferred_outputs(self) -> Sequence[TensorInfo]:
        """The outputs, with their true shapes if the declared inputs settle those, and else as declared."""
        inputs, outputs = self.inputs, self._declared.outputs
        shapes = [tuple(dim for dim in x.shape or () if isinstance(dim, int)) for x in inputs]
        if shapes == [x.shape for x in inputs]:
            from recurro.passes.specialise import specialise

            with suppress(UnsupportedError):
                source = self._compiled_source()
                ports = [
                    Port(x.name, DType.of(x.dtype), shape)
                    for x, shape in zip(source.inputs, [*shapes, BLANK_KEY.shape], strict=False)
                ]
                results = specialise(source, ports, {}, None)[1].outputs
                return [
                    TensorInfo(y.name, y.dtype.numpy, tuple(evaluate(d, {}) for d in y.shape))
                    for y in results
                ]
        return outputs

    def profile(self, inputs: Sequence[Any]) -> tuple[Explanation, list[Spent]]:
        """The kernels of one call, and what each took."""
        spent: dict[PlacedKernel, Spent] = {}
        self._chain().run([*inputs, *self._blank_keys], ModelCall(None, spent))
        return self._explained(list(spent)), list(spent.values())

    def explain(self) -> Explanation:
        if self.latest_lifted:
            return self._explained(list(self.latest_lifted.kernels()))
        if not (self._has_compiled or (self._whole and self._whole.cache.latest)):
            self._prepare_without_feeds()
        return self._explained(list(self._chain().kernels()))

    @property
    def _whole(self) -> EngineSegment | None:
        return self._made_chain.whole if self._made_chain else self._first

    def _chain(self) -> Chain:
        if self._made_chain is None:
            import_whole("recurro.compiler.segments.chain")
            from recurro.compiler.segments.chain import Chain, ChainContext
            from recurro.compiler.segments.placement import chosen_engines

            source, store = self._compiled_source(), self._store
            graph = source.graph
            chosen = chosen_engines(graph, store.options.placement)
            context = ChainContext(
                store, self._replaced, chosen, dict(zip(graph.inputs, source.inputs, strict=True))
            )
            with self._lock:
                self._made_chain = self._made_chain or Chain(
                    graph, store.engines.default, context, self._first
                )
        return self._made_chain

    def _explained(self, kernels: Sequence[PlacedKernel]) -> Explanation:
        from recurro.compiler.segments.report import explain

        context = self._chain().context
        # A loop that was refused even with room for its sequences has its last reason there.
        last = {
            x: why
            for refusal in context.refusals.values()
            for x, why in refusal.reasons.items()
            if x.op == "with_room"
        }
        return explain(self._compiled_source().graph, kernels, {**context.reasons, **last}, context.notes)

    def _prepare_without_feeds(self) -> None:
        advice = "explain() needs run() or prepare() first, or shapes="
        shapes = {x.name: x.shape for x in self.inputs} | dict(self._store.options.shapes)
        for name, shape in shapes.items():
            if shape is None or not (self._store.options.shapes or all(isinstance(d, int) for d in shape)):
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
                    [np.broadcast_to(np.ones((), x.dtype), sizes[x.name]) for x in self.inputs]
                )
            except InputError as error:
                failures.append(str(error))
        raise InputError(f"{advice}: made-up inputs do not suit the model: {failures[0]}")

    def _prepare_blank(self, blanks: Sequence[Array]) -> None:
        """Compiles for made-up inputs, whose elements are looked at only if the shapes are not enough."""
        with suppress(TurnedAwayError):
            if whole := self._whole:
                whole.preview([*blanks, *self._blank_keys])
                self._has_compiled = True
                return
        self.prepare([blank.copy() for blank in blanks])


def _is_random(source: Source) -> bool:
    from recurro.passes.keying import random_nodes

    return any(random_nodes(source.graph))


def _with_key(read: Callable[[], Source]) -> Callable[[], Source]:
    def source() -> Source:
        from recurro.passes.keying import keyed

        plain = read()
        return replace(plain, graph=keyed(plain.graph, KEY.name), inputs=(*plain.inputs, KEY))

    return once(source)


def with_defaults_fed(source: Source, names: Collection[str]) -> Source:
    """The source in which these stored tensors are its last inputs."""
    graph = source.graph
    fed = {node: node.outputs[0] for name, node in graph.initializers().items() if name in names}
    infos = (TensorInfo(x.name, source.defaults[x.name].dtype, None) for x in fed.values())
    nodes = tuple(node for node in graph.nodes if node not in fed)
    return replace(
        source,
        graph=IRGraph((*graph.inputs, *fed.values()), nodes, graph.outputs),
        inputs=(*source.inputs, *infos),
    )
