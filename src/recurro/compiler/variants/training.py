"""Finds or compiles the passes of a trainable layer: inference, forward and backward.

Three things are looked up in turn, each in a variant cache: the `Derivative` for the shapes, the interface of
one of its passes, and that pass's code for the arrays' strides. Graphs are built only if one is missing.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.variants.cache import Sizes, VariantCache
from recurro.compiler.variants.jobs import Job, Shapes, Strides, with_strides
from recurro.compiler.variants.key import VariantKey
from recurro.compiler.variants.passes import Derivative, Differentiation, PassInterface, PassKind
from recurro.compiler.variants.policies import Declared
from recurro.compiler.variants.variant import Variant
from recurro.ir.dims import Dim, Symbol, as_symbol, evaluate
from recurro.ir.dtype import DType
from recurro.ir.signature import Port
from recurro.ir.source import Source
from recurro.runtime.uninterrupted import import_whole

if TYPE_CHECKING:
    from recurro.compiler.pipeline import Unit
    from recurro.compiler.variants.derivative import PassGraphs

#: Past this many, the oldest of the jobs that are remembered by their sizes and strides is dropped.
_MAX_JOBS = 1024
#: This many batch sizes get code of their own. Later ones share that of the next power of two.
_FIXED_BATCHES = 4

T = TypeVar("T")


class Trainable:
    """A source graph whose weights are inputs, with the code of its passes. Threads may share it."""

    def __init__(self, source: Source, how: Differentiation, store: CodeStore) -> None:
        self.source, self.wrt, self.gpu = source, how.wrt, store.engines.gpu
        self._how, self._store = how, store
        # What is saved is the smallest cut in bytes, so it depends on the sizes of the first call.
        policy = Declared([info.shape for info in source.inputs], sizes_matter=True)
        self._derivatives = VariantCache[Derivative](store, store.engines.default, how, policy)
        self._jobs: dict[Hashable, Job] = {}
        #: The graphs, the fixed batch sizes and the caches of each derivative, by its digest.
        self._parts: dict[str, dict[Hashable, Any]] = {}

    def derivative(self, shapes: Shapes) -> Derivative:
        """The derivative for inputs of these shapes. Named dims are symbols in it, but for sizes 0 and 1."""
        return self._select(shapes)[0]

    def job(
        self,
        kind: PassKind,
        shapes: Shapes,
        strides: Strides | None = None,
        seeded: tuple[int, ...] | None = None,
    ) -> Job:
        """The code of a pass. `seeded` are the outputs that have gradients: by default, all the floats."""
        call = (kind, shapes, strides, seeded)
        if (job := self._jobs.get(call)) is None:
            with self._derivatives.lock:
                interface, sizes, unit, cache = self._pass(kind, shapes, seeded)
                laid = with_strides(interface, sizes, strides)

                def build(key: VariantKey) -> Variant:
                    from recurro.compiler.pipeline import generate

                    return Variant(generate(unit().graph, laid, self._store.engines.open()), key)

                variant, _ = cache(laid).select((), lambda _: sizes, build)
                job = Job(variant.compiled, sizes, interface.unread)
                self._jobs = dict([*self._jobs.items(), (call, job)][-_MAX_JOBS:])
        return job

    def unread(self, shapes: Shapes) -> frozenset[int]:
        """The positions of the backward pass's inputs that it never looks at. It generates no code."""
        with self._derivatives.lock:
            return self._pass("backward", shapes, None)[0].unread

    def flops(self, shapes: Shapes, seeded: tuple[int, ...] | None) -> int:
        """The arithmetic in the products of the forward pass, or of the backward pass for `seeded`."""
        with self._derivatives.lock:
            derivative, sizes = self._select(shapes)
            return int(evaluate(self._graphs(derivative).flops(seeded), sizes))

    def _select(self, shapes: Shapes) -> tuple[Derivative, Sizes]:
        def build(key: VariantKey) -> Derivative:
            graphs = self._new_graphs(key)
            self._part(graphs.derivative, "graphs", lambda: graphs)
            return graphs.derivative

        call = [
            Port(info.name, DType.of(info.dtype), shape, steady=n in self._how.steady)
            for n, (info, shape) in enumerate(zip(self.source.inputs, shapes, strict=True))
        ]
        return self._derivatives.select(call, lambda x: x.sizes(shapes), build)

    def _pass(
        self, kind: PassKind, shapes: Shapes, seeded: tuple[int, ...] | None
    ) -> tuple[PassInterface, Sizes, Callable[[], Unit], Callable[[Hashable], VariantCache[Any]]]:
        """A pass's interface and its symbols' values, and the ways to its graph and its caches by name."""
        derivative, given = self._select(shapes)
        dims = self._tuned_for(derivative, given)
        sizes = {symbol: size for old, size in given.items() if (symbol := as_symbol(dims.get(old, old.dim)))}

        def unit() -> Unit:
            return self._graphs(derivative).unit(kind, seeded, dims, sizes)

        def cache(name: Hashable) -> VariantCache[Any]:
            likely = tuple(symbol.likely for symbol in sizes)  # A symbol's text leaves this out.
            whole, store = (
                (self._how, derivative.digest, kind, seeded, *dims.items(), likely, name),
                self._store,
            )
            return self._part(derivative, whole, lambda: VariantCache(store, store.engines.default, whole))

        def build(key: VariantKey) -> PassInterface:
            graph, signature = unit()[:2]
            used = graph.used()
            return PassInterface(
                key, signature, frozenset(n for n, x in enumerate(graph.inputs) if x not in used)
            )

        interface, _ = cache("interface").select(
            (), lambda x: sizes if x.signature.holds(sizes) else None, build
        )
        return interface, sizes, unit, cache

    def _tuned_for(self, derivative: Derivative, sizes: Mapping[Symbol, int]) -> dict[Symbol, Dim]:
        """Lengths change from call to call, but the other sizes seldom do, and schedules turn on them."""
        others = {symbol: size for symbol, size in sizes.items() if symbol.name not in derivative.lengths}
        fixed = self._part(derivative, "fixed", list[dict[Symbol, int]])
        if others not in fixed and len(fixed) < _FIXED_BATCHES:
            fixed.append(others)
        if others in fixed:
            return dict(others)
        return {x: replace(x, likely=1 << (size - 1).bit_length()).dim for x, size in others.items()}

    def _graphs(self, derivative: Derivative) -> PassGraphs:
        graphs = self._part(derivative, "graphs", lambda: self._new_graphs(derivative.key))
        if graphs.derivative.digest != derivative.digest:
            raise AssertionError("the layer's forward pass is not the one that the disk cache describes")
        return graphs

    def _new_graphs(self, key: VariantKey) -> PassGraphs:
        import_whole("recurro.compiler.variants.derivative")
        from recurro.compiler.variants.derivative import PassGraphs

        return PassGraphs(self.source, key, self._how, for_gpu=self.gpu is not None)

    def _part(self, derivative: Derivative, name: Hashable, make: Callable[[], T]) -> T:
        if derivative.digest not in self._parts:
            live = {x.digest for x in self._derivatives.variants}
            self._parts = {x: own for x, own in self._parts.items() if x in live} | {derivative.digest: {}}
        parts = self._parts[derivative.digest]
        found: T = parts[name] if name in parts else parts.setdefault(name, make())
        return found
