"""Where a model's code comes from: the plan that it was loaded from, the disk cache, or else the compiler."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from recurro.compiler.debug import GRAPHS, PASSES, debug_level, trace
from recurro.compiler.devices import Engines
from recurro.compiler.options import Options
from recurro.compiler.variants.key import VariantKey, unpack_recipe
from recurro.compiler.variants.variant import Variant
from recurro.engines.engine import Compiled
from recurro.errors import PlanError
from recurro.plan.cache import digest_of
from recurro.plan.disposable import Unpacker
from recurro.plan.records import RecordCache
from recurro.plan.release import release
from recurro.plan.tables import Record
from recurro.printable import printable

if TYPE_CHECKING:
    from recurro.compiler.store.plans import Plan

#: The cache keeps this many variants that differ only in their guards or in the values that shaped them.
MAX_CACHED_ALIKE = 64


class Place(NamedTuple):
    """Names a segment: the stored tensors that feeds replace, and a key, which is "" for the whole graph."""

    replaced: tuple[str, ...]
    key: str


class CodeStore:
    """All the segments of a model share one. The cache is used only if an `identity` names the source.

    The code of `plan` is run only if it is `trusted`. It never enters the cache, where other loads would
    find it. Without `jit` it is the only code there is.
    """

    def __init__(
        self,
        options: Options,
        identity: str | None = None,
        plan: Plan | None = None,
        *,
        trusted: bool = False,
        jit: bool = True,
    ) -> None:
        self.options, self.identity, self.jit = options, identity, jit
        self.engines = Engines(options)
        self._plan, self._trusted = plan, trusted
        self._is_own_release = plan is not None and plan.release == release()
        self._has_warned = False
        self._cache = RecordCache(self.engines.weights)

    @property
    def saved_places(self) -> Collection[Place]:
        return self._plan.segments if self._plan else ()

    @property
    def saved_codes(self) -> list[Record]:
        """Each `PlanCode` of the plan."""
        segments = self._plan.segments.values() if self._plan else ()
        return [code for segment in segments for variant in segment["variants"] for code in variant["codes"]]

    def is_known_whole(self, place: Place) -> bool:
        """Whether the plan shows that one engine takes the whole graph, so that nobody has to read it."""
        plan = self._plan
        return (
            plan is not None
            and self._is_own_release
            and plan.options.device.partition(":")[0] == self.engines.default
            and place in plan.segments
            and "split" not in plan.segments[place]
        )

    def split(self, place: Place) -> Record | None:
        """The `PlanSplit` of a segment that was cut when the plan was saved."""
        return (
            self._plan.segments.get(place, {}).get("split") if self._plan and self._is_own_release else None
        )

    def saved(
        self, place: Place, engine: str, names: Sequence[str]
    ) -> Iterator[tuple[VariantKey, Variant | None]]:
        """The plan's variants of a segment, each loaded if its code is of use."""
        if self._plan is None or place not in self._plan.segments:
            return
        container, unpacker = self._plan.container, Unpacker(self.engines.weights)
        for record in self._plan.segments[place]["variants"]:
            recipe, variant = unpack_recipe(record["inputs"], names, container), None
            if engine != "reference" and (code := self._usable(record["codes"], engine)):
                variant = self._load(engine, unpacker.unpack(container.section(code["section"]), container))
            yield recipe, variant

    def obtain(
        self,
        place: Place,
        engine: str,
        recipe: VariantKey,
        sees_elements: bool,
        suits: Callable[[Variant], bool],
        build: Callable[[], Variant],
    ) -> Variant:
        """A variant for the recipe's ports: a cached one that `suits`, or else what `build` gives.

        A variant for other ports is never taken, so what the cache holds changes no schedule and no bit.
        """
        if engine == "reference":
            return build()
        if not self.jit:
            shapes = ", ".join(f"{port.name!r}: {port.dtype}{list(port.shape)}" for port in recipe.call)
            raise PlanError(
                f"the plan has no code for these feeds ({shapes}), and jit=False forbids compiling"
            )
        if self.identity is None or debug_level() >= GRAPHS:
            return build()
        machine = self.engines.description(engine)
        family = digest_of(self.identity, self.options, place, machine, recipe.ports, sees_elements)
        for slot in range(MAX_CACHED_ALIKE):
            key = f"{family}-{slot}"
            if (record := self._cache.get(key)) is None:
                break
            if suits(variant := self._load(engine, record)):
                trace(PASSES, lambda: f"recurro: {engine}: found in the cache")
                return variant
        variant = build()
        assert variant.compiled.image is not None
        self._cache.put(key, code_record(variant, variant.compiled.image(), variant.compiled.kernels))
        return variant

    def _usable(self, codes: Sequence[Record], engine: str) -> Record | None:
        """The code that asks the most of this machine."""
        own = [code for code in codes if code["engine"] == engine]
        fitting = [code for code in own if self.engines.offers(engine).issuperset(code["needs"])]
        best = max(fitting, key=lambda code: len(code["needs"]), default=None)
        if not own:
            self._go_without(f"it has no code for the {engine} engine")
        elif not self._trusted:
            self._go_without("its machine code runs only with trusted=True")
        elif not self._is_own_release:
            self._go_without("its code was written by another release of recurro")
        elif best is None:
            targets = ", ".join(code["target"] for code in own)
            self._go_without(f"its code is for {targets}, which this machine cannot run")
        elif self.jit and 0 < best["threads"] < self.engines.chosen_threads:
            self._go_without(f"its code uses at most {best['threads']} of the {self.options.threads} threads")
        else:
            return best
        return None

    def _go_without(self, reason: str) -> None:
        assert self._plan is not None
        if not self.jit:
            raise PlanError(f"{reason}, and jit=False forbids compiling")
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(printable(f"{self._plan.name} is compiled again: {reason}"), stacklevel=1)

    def _load(self, engine: str, record: tuple[Any, ...]) -> Variant:
        (*recipe, baked, signature, kernels, image) = record
        executable = self.engines.load(engine, signature, image, len(kernels))
        return Variant(Compiled(executable, kernels, "", lambda: image), VariantKey(*recipe), baked)


def code_record(variant: Variant, image: object, kernels: Sequence[object]) -> tuple[Any, ...]:
    """What `CodeStore` loads a variant from."""
    signature = variant.compiled.executable.signature
    return *variant.recipe, list(variant.baked), signature, tuple(kernels), image
