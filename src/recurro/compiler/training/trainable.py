"""Finds or compiles the passes of a trainable layer: inference, forward and backward.

Three things are looked up in turn, each in a variant cache: the `Derivative` for the shapes, the interface of
one of its passes, and that pass's code for the arrays' strides. Graphs are built only if one is missing.

Some passes choose by the sizes of the first call, so on disk the first two are named by those sizes. Code is
named by the digest of its graph. A start with another length thus builds graphs, but seldom generates code.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from recurro.bounded import with_item
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.training.jobs import Job, Shapes, Strides, types_of, with_strides
from recurro.compiler.training.passes import Derivative, Differentiation, PassInterface, PassKind, PassName
from recurro.compiler.variants.cache import MAX_VARIANTS, Sizes, VariantCache
from recurro.compiler.variants.key import VariantKey
from recurro.compiler.variants.policies import Declared
from recurro.compiler.variants.variant import Variant
from recurro.errors import RecurroError
from recurro.ir.dims import Dim, Symbol, as_symbol, evaluate, power_of_two
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ir.signature import Port
from recurro.ir.source import Source
from recurro.runtime.uninterrupted import import_whole

if TYPE_CHECKING:
    from recurro.compiler.training.derivative import PassGraphs

#: Past this many, the oldest of the jobs that are remembered by their sizes and strides is dropped.
_MAX_JOBS = 1024
#: This many batch sizes get code of their own. Later ones share that of the next power of two.
_FIXED_BATCHES = 4
#: Packed rows are tuned for this many steps each, as padded ones are.
_LIKELY_STEPS = 64


@dataclass
class _Passes:
    """What a process has found or made of one derivative's passes."""

    derivative: Derivative
    graphs: PassGraphs | None
    fixed_batches: list[Sizes] = field(default_factory=list)
    caches: dict[Hashable, VariantCache[Any]] = field(default_factory=dict)

    def tuned_for(self, sizes: Mapping[Symbol, int]) -> dict[Symbol, Dim]:
        """Gives the dims that replace all the symbols but the lengths, which change from call to call.

        So do the sizes of memories, which stay symbols and are tuned for the first call. The other sizes
        seldom change, and schedules depend on them.
        """
        derivative = self.derivative
        firsts = {x: size for x, size in derivative.key.hints.items() if x.name in derivative.memories}
        free: dict[Symbol, Dim] = {x: replace(x, likely=power_of_two(n)).dim for x, n in firsts.items()}
        others = {x: n for x, n in sizes.items() if x.name not in derivative.lengths and x not in free}
        if others not in self.fixed_batches and len(self.fixed_batches) < _FIXED_BATCHES:
            self.fixed_batches.append(others)
        entries = _LIKELY_STEPS * max(map(power_of_two, others.values()), default=1)
        free |= {x: replace(x, likely=entries).dim for x in sizes if x.name in derivative.entries}
        if others in self.fixed_batches:
            return {**free, **others}
        for x, size in others.items():
            free[x] = replace(x, high=power_of_two(size), likely=power_of_two(size)).dim
        return free


class Trainable:
    """A source graph whose weights are inputs, with the code of its passes. Threads may share it.

    A call whose code is in memory takes no lock, even if its shapes are new: leaving a lock trims the heap.
    """

    def __init__(self, source: Source, how: Differentiation, store: CodeStore) -> None:
        self.source, self.wrt, self.gpu = source, how.wrt, store.engines.gpu
        self._how, self._store = how, store
        self._stores: dict[str | None, CodeStore] = {None: store}
        # What is saved is the smallest cut in bytes, so it depends on the sizes of the first call.
        policy = Declared([info.shape for info in source.inputs], sizes_matter=True)
        self._derivatives = VariantCache[Derivative](store, store.engines.default, how, policy)
        self._jobs: dict[Hashable, Job] = {}
        self._passes: dict[Derivative, _Passes] = {}

    def derivative(self, shapes: Shapes) -> Derivative:
        """The derivative for inputs of these shapes. Named dims are symbols in it, but for sizes 0 and 1."""
        return self._select(shapes)[0].derivative

    def saved_types(self, shapes: Shapes) -> tuple[TensorType, ...]:
        """The types of the values that the forward pass saves."""
        passes, sizes = self._select(shapes)
        return types_of(passes.derivative.saved, sizes)

    def job(
        self,
        kind: PassKind,
        shapes: Shapes,
        strides: Strides | None = None,
        seeded: tuple[int, ...] | None = None,
        precision: str | None = None,
    ) -> Job:
        """The code of a pass. `seeded` are the outputs that have gradients: by default, all the floats.

        A GPU's `precision` changes nothing that is saved, so the passes of one step may differ in it.
        """
        call = (kind, shapes, strides, seeded, precision)
        if (job := self._jobs.get(call)) is None:
            passes, name, interface, sizes = self._interface(kind, shapes, seeded)
            laid, store = with_strides(interface, sizes, strides), self._store_for(precision)

            def build(key: VariantKey) -> Variant:
                with self._derivatives.lock:
                    graphs = self._graphs(passes)
                    return Variant(graphs.code(name, interface, laid, store.engines.open()), key)

            cache = self._cache(passes, name, interface.digest, laid, precision=precision)
            variant, _ = cache.select((), lambda _: sizes, build)
            job = Job(variant.compiled, sizes, interface.unread)
            self._jobs = with_item(self._jobs, call, job, _MAX_JOBS)
        return job

    def unread(self, shapes: Shapes) -> frozenset[int]:
        """The positions of the backward pass's inputs that it never looks at. It generates no code."""
        return self._interface("backward", shapes, None)[2].unread

    def flops(self, shapes: Shapes, seeded: tuple[int, ...] | None) -> int:
        """The arithmetic in the products of the forward pass, or of the backward pass for `seeded`."""
        passes, sizes = self._select(shapes)
        with self._derivatives.lock:
            return int(evaluate(self._graphs(passes).flops(seeded), sizes))

    def _select(self, shapes: Shapes) -> tuple[_Passes, Sizes]:
        def match(derivative: Derivative) -> Sizes | None:
            return derivative.signature.match(shapes, shapes.__getitem__)

        def build(key: VariantKey) -> Derivative:
            graphs = self._new_graphs(key)
            return self._add(graphs.derivative, graphs).derivative

        cache = self._derivatives
        derivative, sizes = cache.find(match) or cache.select(self._ports(shapes), match, build)
        return self._passes.get(derivative) or self._add(derivative, None), sizes

    def _interface(
        self, kind: PassKind, shapes: Shapes, seeded: tuple[int, ...] | None
    ) -> tuple[_Passes, PassName, PassInterface, Sizes]:
        """Finds or builds the interface of a pass for these shapes, and gives its symbols' values."""
        passes, given = self._select(shapes)
        dims = passes.tuned_for(given)
        sizes = {symbol: size for old, size in given.items() if (symbol := as_symbol(dims.get(old, old.dim)))}
        name = PassName(kind, seeded, tuple(dims.items()), tuple(symbol.likely for symbol in sizes))

        def match(interface: PassInterface) -> Sizes | None:
            return sizes if interface.signature.holds(sizes) else None

        def build(key: VariantKey) -> PassInterface:
            with self._derivatives.lock:
                return self._graphs(passes).interface(key, name, sizes)

        cache = self._cache(passes, name, *passes.derivative.key.hints.values())
        return passes, name, *(cache.find(match) or cache.select(self._ports(shapes), match, build))

    def _ports(self, shapes: Shapes) -> list[Port]:
        return [
            Port(info.name, DType.of(info.dtype), shape, steady=n in self._how.steady)
            for n, (info, shape) in enumerate(zip(self.source.inputs, shapes, strict=True))
        ]

    def _add(self, derivative: Derivative, graphs: PassGraphs | None) -> _Passes:
        with self._derivatives.lock:
            passes = self._passes.get(derivative) or _Passes(derivative, graphs)
            self._passes = with_item(self._passes, derivative, passes, MAX_VARIANTS)
        return passes

    def _cache(self, passes: _Passes, *name: Hashable, precision: str | None = None) -> VariantCache[Any]:
        whole, store = (self._how, passes.derivative.digest, *name), self._store_for(precision)
        return passes.caches.get((name, precision)) or passes.caches.setdefault(
            (name, precision), VariantCache(store, store.engines.default, whole)
        )

    def _store_for(self, precision: str | None) -> CodeStore:
        if precision not in self._stores:
            options = replace(self._store.options, precision=precision)
            self._stores.setdefault(precision, CodeStore(options, self._store.identity))
        return self._stores[precision]

    def _graphs(self, passes: _Passes) -> PassGraphs:
        """Builds the graphs again if the derivative came from the disk. The caller holds the lock."""
        graphs = passes.graphs = passes.graphs or self._new_graphs(passes.derivative.key)
        if graphs.derivative.digest != passes.derivative.digest:
            raise RecurroError(
                "the disk cache describes another forward pass for this layer than recurro builds now: "
                "delete the cache's folder, or set RECURRO_CACHE to a new one, and start again"
            )
        return graphs

    def _new_graphs(self, key: VariantKey) -> PassGraphs:
        import_whole("recurro.compiler.training.derivative")
        from recurro.compiler.training.derivative import PassGraphs

        return PassGraphs(self.source, key, self._how, for_gpu=self.gpu is not None)
