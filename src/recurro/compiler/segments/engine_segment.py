"""A segment that an engine runs: finds the variant that accepts a call, or else loads or compiles one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from recurro.compiler.segments.segment import ModelCall, Outline, PlacedKernel
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.store.plans import Place
from recurro.compiler.transfers import DTYPE_NAMES, check_buffer, elements_of, on_host
from recurro.compiler.variants.cache import VariantCache
from recurro.compiler.variants.key import VariantKey, unpack_key
from recurro.compiler.variants.policies import Policy
from recurro.compiler.variants.refusal import TurnedAwayError
from recurro.compiler.variants.variant import Variant
from recurro.engines.engine import Compiled
from recurro.errors import InputError, ModelError, UnsupportedError
from recurro.ir.dims import Symbol, evaluate
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph
from recurro.ir.signature import Port
from recurro.runtime.uninterrupted import import_whole

if TYPE_CHECKING:
    from recurro.compiler.variants.building import VariantBuilder


class EngineSegment:
    """A piece of a model that one engine compiles, with its variants. Threads may share it."""

    def __init__(
        self,
        place: Place,
        engine: str,
        outline: Outline,
        graph: Callable[[], IRGraph],
        store: CodeStore,
        policy: Policy,
    ) -> None:
        self.place, self.engine, self.outline = place, engine, outline
        self.cache = VariantCache[Variant](store, engine, place, policy)
        #: The graph as opening the model has specialised it, if it has, until the first variant takes it.
        self.checked: list[IRGraph] = []
        self._graph, self._store = graph, store
        self._is_restored = False

    @property
    def graph(self) -> IRGraph:
        return self._graph()

    @property
    def builder(self) -> VariantBuilder:
        import_whole("recurro.compiler.variants.building")
        from recurro.compiler.variants.building import VariantBuilder

        (_, outputs, declared), options = self.outline, self._store.options
        return VariantBuilder(
            self.graph,
            declared,
            outputs,
            options,
            self.engine,
            passed_on=bool(self.place.key),
            checked=self.checked,
        )

    def run(self, inputs: Sequence[Any], call: ModelCall, out: Sequence[Any] | None = None) -> list[Any]:
        output_names = self.outline.output_names
        if out is None and call.stream is None and call.spent is None:
            outputs = self.try_run(dict(zip(self.outline.input_names, inputs, strict=True)))
            if outputs is not None:
                return [outputs[name] for name in output_names]
        compiled, sizes = self.select(inputs, call.stream)
        for port, buffer in zip(compiled.executable.signature.outputs, out or (), strict=False):
            if buffer is not None:
                shape = tuple(evaluate(dim, sizes) for dim in port.shape)
                check_buffer(port.name, buffer, port.dtype.numpy, shape)
        if call.spent is not None:
            times, works = compiled.executable.profile(inputs, sizes), iter(compiled.work(sizes))
            for kernel, seconds in zip(compiled.kernels, times, strict=True):
                call.spend(PlacedKernel(self.engine, kernel), seconds, next(works, None))
        return compiled.executable.run(inputs, sizes, out or [None] * len(output_names), call.stream)

    def try_run(self, feeds: Any) -> dict[str, Any] | None:
        """Runs the first variant whose native entry takes these feeds, and else gives None."""
        cache = self.cache
        for variant in cache.variants:
            if (outputs := variant.try_run(feeds)) is not None:
                cache.latest = variant
                return outputs
        return None

    def select(self, inputs: Sequence[Any], stream: int | None) -> tuple[Compiled, dict[Symbol, int]]:
        """Finds, loads or compiles the code for these inputs, and gives its symbols' values."""

        def match(variant: Variant) -> dict[Symbol, int] | None:
            return variant.match(inputs, stream)

        if not (all(hasattr(x, "shape") for x in inputs) and (found := self.cache.find(match))):
            if not all(hasattr(x, "shape") and x.dtype.name in DTYPE_NAMES for x in inputs):
                self.builder.check_values(inputs)
            build = self._building(lambda position: on_host(inputs[position], stream))
            found = self.cache.select(
                self._ports(inputs), match, build, lambda n: elements_of(inputs[n], stream)
            )
        return found[0].compiled, found[1]

    def preview(self, blanks: Sequence[Array]) -> None:
        """Compiles for the dtypes and shapes alone. Calls get other code if an integer may shape it."""
        with self.cache.lock:
            key = self.cache.policy.key_for(self._ports(blanks), None)
            variant = self.cache.obtain(key, self._building(None), lambda x: x.key.call == key.call, False)
            if all(port.dtype.is_float for port in key.call):
                self.cache.add(variant)
            self.cache.latest = variant

    def restore(self) -> None:
        """Takes up the variants that a plan has for it, and compiles again those whose code is of no use."""
        if self._is_restored:
            return
        self._is_restored = True
        for inputs, container, saved in self._store.planned(self.place, self.engine):
            key = unpack_key(inputs, self.outline.input_names, container, self.cache.policy.new_symbol)
            # This release or engine may treat the call in another way. The call will then show how.
            with suppress(TurnedAwayError, _UnsavedElementsError, InputError, ModelError, UnsupportedError):
                self.cache.add(saved.loaded(self._store, self.engine) if saved else self._rebuild(key))

    def kernels(self) -> Iterator[PlacedKernel]:
        reports = self.cache.latest.compiled.kernels if self.cache.latest else ()
        return (PlacedKernel(self.engine, report) for report in reports)

    def _ports(self, inputs: Sequence[Any]) -> list[Port]:
        names = self.outline.input_names
        return [Port(name, DType.of(x.dtype), x.shape) for name, x in zip(names, inputs, strict=True)]

    def _building(self, fetch: Callable[[int], Array] | None) -> Callable[[VariantKey], Variant]:
        return lambda key: self.builder.build(key, fetch, lambda: self._store.engines.open(self.engine))

    def _rebuild(self, key: VariantKey) -> Variant:
        def fetch(position: int) -> Array:
            if position not in key.elements:
                raise _UnsavedElementsError
            return key.elements[position]

        def is_same(cached: Variant) -> bool:
            return cached.key.call == key.call and all(
                position in key.elements and array.tobytes() == key.elements[position].tobytes()
                for position, array in cached.key.elements.items()
            )

        return self.cache.obtain(key, self._building(fetch), is_same, True)


class _UnsavedElementsError(Exception):
    """Compiling a saved call again has asked for elements that were not looked at the first time."""
