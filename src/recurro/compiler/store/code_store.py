"""Finds code that was compiled before: in the plan that a model was loaded from, or in the disk cache."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from recurro.compiler.devices import Engines
from recurro.compiler.options import Options
from recurro.compiler.store.plans import Place, Plan
from recurro.engines.engine import Compiled, KernelReport
from recurro.errors import PlanError
from recurro.ir.signature import Signature
from recurro.plan.cache import digest_of
from recurro.plan.container import Container
from recurro.plan.disposable import Unpacker
from recurro.plan.records import RecordCache
from recurro.plan.release import release
from recurro.plan.tables import Record
from recurro.printable import printable
from recurro.runtime.executable import Image

T = TypeVar("T")


class SavedCode(NamedTuple):
    """A `Compiled` in the form that is written to disk."""

    signature: Signature
    kernels: tuple[KernelReport, ...]
    image: Image
    setup: "SavedCode | None" = None


def saved_code(compiled: Compiled) -> SavedCode:
    assert compiled.image is not None
    setup = saved_code(compiled.setup) if compiled.setup else None
    return SavedCode(compiled.executable.signature, compiled.kernels, compiled.image(), setup)


class CodeStore:
    """The saved code of one model, built graph or layer, and the engines that load it and compile more.

    The disk cache is used only if an `identity` names the source. The code of `plan` is run only if it is
    `trusted`. It never enters the cache, where other loads would find it. Without `jit` it is the only code.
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
        """The `PlanCode` records of all the plan's variants."""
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

    def planned(self, place: Place, engine: str) -> Iterator[tuple[Sequence[Record], Container, Any]]:
        """The plan's variants of a segment: each one's `PlanInput`s, and its record if its code is usable."""
        if self._plan is not None and place in self._plan.segments:
            container, unpacker = self._plan.container, Unpacker(self.engines.weights)
            for record in self._plan.segments[place]["variants"]:
                code = engine != "reference" and self._usable(record["codes"], engine)
                saved = code and unpacker.unpack(container.section(code["section"]), container)
                yield record["inputs"], container, saved

    def read(self, engine: str, family: object, slot: int) -> Any:
        """The record that `write` has put in the disk cache for this engine and machine, or None."""
        return self._cache.get(self._key(engine, family, slot))

    def write(
        self, engine: str, family: object, slot: int, build: Callable[[], T], record_of: Callable[[T], object]
    ) -> T:
        """Builds something, and puts its record in the disk cache.

        The `repr` of `family` must say all that shapes the record, besides the source and options.
        """
        return self._cache.put(self._key(engine, family, slot), build, record_of)

    def load(self, engine: str, code: SavedCode) -> Compiled:
        executable = self.engines.load(engine, code.signature, code.image, len(code.kernels))
        setup = self.load(engine, code.setup) if code.setup else None
        return Compiled(executable, code.kernels, "", lambda: code.image, setup=setup)

    def _key(self, engine: str, family: object, slot: int) -> str:
        return digest_of(self.identity, self.options, self.engines.description(engine), family, slot)

    def _usable(self, codes: Sequence[Record], engine: str) -> Record | None:
        """Of the codes that this machine can run, the one that uses the most of its features."""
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
