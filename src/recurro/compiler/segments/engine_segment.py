"""A segment that an engine runs: finds the variant that accepts a call, or else loads or compiles one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from recurro.compiler.segments.segment import ModelCall, PlacedKernel, TurnedAwayError
from recurro.compiler.store.code_store import CodeStore, Place
from recurro.compiler.transfers import DTYPE_NAMES, check_buffer, on_host
from recurro.compiler.variants.history import History
from recurro.compiler.variants.key import VariantKey
from recurro.compiler.variants.variant import Variant, elements_of
from recurro.engines.engine import Compiled
from recurro.errors import InputError, ModelError, UnsupportedError
from recurro.ir.dims import Symbol, evaluate
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph
from recurro.ir.signature import Port
from recurro.ir.source import TensorInfo
from recurro.runtime.locks import CompileLock
from recurro.runtime.uninterrupted import import_whole

if TYPE_CHECKING:
    from recurro.compiler.variants.building import VariantBuilder

#: Past this many, a segment drops its oldest variant.
MAX_VARIANTS = 64


class Outline(NamedTuple):
    """What is known of a segment before its graph is read. `declared` has the model's own inputs."""

    input_names: Sequence[str]
    output_names: Sequence[str]
    declared: Mapping[int, TensorInfo]


class EngineSegment:
    """Threads may share it. They find variants without a lock, and compile one at a time."""

    def __init__(
        self, place: Place, engine: str, outline: Outline, graph: Callable[[], IRGraph], supply: CodeStore
    ) -> None:
        self.place, self.engine, self.outline = place, engine, outline
        self.variants: tuple[Variant, ...] = ()
        self.latest: Variant | None = None
        self._graph, self._supply = graph, supply
        self._history = History(supply.options.shapes)
        self._lock = CompileLock()
        self._is_restored = False

    @property
    def graph(self) -> IRGraph:
        return self._graph()

    @property
    def builder(self) -> VariantBuilder:
        import_whole("recurro.compiler.variants.building")
        from recurro.compiler.variants.building import VariantBuilder

        outline, options = self.outline, self._supply.options
        precision = options.precision_on(self.engine)
        return VariantBuilder(
            self.graph,
            outline.declared,
            outline.output_names,
            options.passes,
            precision,
            passed_on=bool(self.place.key),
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
        """The short way in, of whichever variant takes these feeds."""
        for variant in self.variants:
            if (outputs := variant.try_run(feeds)) is not None:
                self.latest = variant
                return outputs
        return None

    def select(self, inputs: Sequence[Any], stream: int | None) -> tuple[Compiled, dict[Symbol, int]]:
        """The variant for these inputs, and its symbols' values. The older variants are the more special."""
        if all(hasattr(x, "shape") for x in inputs) and (found := self._find(inputs, stream)):
            return found
        if not all(hasattr(x, "shape") and x.dtype.name in DTYPE_NAMES for x in inputs):
            self.builder.check_values(inputs)
        with self._lock:
            if not (found := self._find(inputs, stream)):

                def fetch(position: int) -> Any:
                    return on_host(inputs[position], stream)

                def accepts(variant: Variant) -> bool:
                    return variant.match(inputs, stream) is not None

                self._add(self._obtain(self._recipe(inputs, fetch), fetch, accepts))
                found = self._find(inputs, stream)
            assert found is not None
            return found

    def preview(self, blanks: Sequence[Array]) -> None:
        """Compiles for the dtypes and shapes alone. Calls get other code if an integer may shape it."""
        with self._lock:
            recipe = self._recipe(blanks, None)
            variant = self._obtain(recipe, None, lambda cached: cached.recipe.call == recipe.call)
            if all(port.dtype.is_float for port in recipe.call):
                self._add(variant)
            self.latest = variant

    def restore(self) -> None:
        """Takes up the variants that a plan has for it, and compiles again those whose code is of no use."""
        if self._is_restored:
            return
        self._is_restored = True
        for recipe, variant in self._supply.saved(self.place, self.engine, self.outline.input_names):
            # This release or engine may treat the call in another way. The call will then show how.
            with suppress(TurnedAwayError, _UnsavedElementsError, InputError, ModelError, UnsupportedError):
                self._add(variant or self._rebuild(recipe))

    def kernels(self) -> Iterator[PlacedKernel]:
        reports = self.latest.compiled.kernels if self.latest else ()
        return (PlacedKernel(self.engine, report) for report in reports)

    def _recipe(self, inputs: Sequence[Any], fetch: Callable[[int], Array] | None) -> VariantKey:
        call = self._ports(inputs)
        read = (lambda position: elements_of(fetch(position), None)) if fetch else None
        return VariantKey(call, *self._history.generalise(call, read), {})

    def _ports(self, inputs: Sequence[Any]) -> list[Port]:
        names = self.outline.input_names
        return [Port(name, DType.of(x.dtype), x.shape) for name, x in zip(names, inputs, strict=True)]

    def _rebuild(self, recipe: VariantKey) -> Variant:
        def fetch(position: int) -> Array:
            if position not in recipe.elements:
                raise _UnsavedElementsError
            return recipe.elements[position]

        def is_same(cached: Variant) -> bool:
            return cached.recipe.call == recipe.call and all(
                position in recipe.elements and array.tobytes() == recipe.elements[position].tobytes()
                for position, array in cached.recipe.elements.items()
            )

        return self._obtain(recipe, fetch, is_same)

    def _obtain(
        self, recipe: VariantKey, fetch: Callable[[int], Array] | None, suits: Callable[[Variant], bool]
    ) -> Variant:
        supply = self._supply
        return supply.obtain(
            self.place,
            self.engine,
            recipe,
            fetch is not None,
            suits,
            lambda: self.builder.build(recipe, fetch, lambda: supply.engines[self.engine]),
        )

    def _add(self, variant: Variant) -> None:
        recipe = variant.recipe
        signature = variant.compiled.executable.signature
        self._history.record(recipe.call, lambda n: elements_of(recipe.elements[n], None), signature)
        self.variants, self.latest = (*self.variants, variant)[-MAX_VARIANTS:], variant

    def _find(self, inputs: Sequence[Any], stream: int | None) -> tuple[Compiled, dict[Symbol, int]] | None:
        for variant in self.variants:
            if (sizes := variant.match(inputs, stream)) is not None:
                self.latest = variant
                return variant.compiled, sizes
        return None


class _UnsavedElementsError(Exception):
    """Compiling a saved call again has asked for elements that were not looked at the first time."""


def distinct_names(names: Sequence[str]) -> list[str]:
    """The names themselves, unless two are the same."""
    if len(set(names) - {""}) == len(names):
        return list(names)
    return [f"{name}#{n}" for n, name in enumerate(names)]
