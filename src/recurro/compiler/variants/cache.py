"""The variant cache, through which models, graphs and trainable layers all get their code.

A call first looks among the variants in memory, with no lock. If none accepts it, the call takes the lock,
asks the policy which of its sizes become symbols, looks on disk for such a variant, and else builds one.
Where symbols cost speed, it also gets a companion: a variant in which more of its sizes are fixed.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeAlias, TypeVar, cast

from recurro.compiler.debug import GRAPHS, PASSES, debug_level, trace
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.variants.key import VariantKey
from recurro.compiler.variants.policies import Policy
from recurro.compiler.variants.variant import SavedVariant, Variant
from recurro.errors import PlanError
from recurro.ir.dims import Symbol
from recurro.ir.signature import Port, Read, Signature
from recurro.runtime.locks import CompileLock

#: Past this many, a cache drops its oldest variant. The disk keeps as many that differ only in their guards.
MAX_VARIANTS = 64

Sizes: TypeAlias = dict[Symbol, int]


class Keyed(Protocol):
    """What a cache can hold: a `Variant`, or a dataclass that describes code without being any."""

    @property
    def key(self) -> VariantKey: ...

    @property
    def signature(self) -> Signature: ...


T = TypeVar("T")
V = TypeVar("V", bound=Keyed)


class VariantCache(Generic[V]):
    """The variants of one graph on one engine. Threads may share it, and a fork waits until it has compiled.

    `name` tells the graph from the others of the same store. The cache is given its functions with each call
    and keeps none, since they refer to its owner.
    """

    def __init__(self, store: CodeStore, engine: str, name: object, policy: Policy | None = None) -> None:
        #: From the oldest, which is the most special, to the newest.
        self.variants: tuple[V, ...] = ()
        self.latest: V | None = None
        self.policy, self.lock = policy or Policy(), CompileLock()
        self._store, self._engine, self._name = store, engine, name

    def find(self, match: Callable[[V], Sizes | None]) -> tuple[V, Sizes] | None:
        """The first variant in memory for which `match` gives its symbols' values, and those values."""
        for variant in self.variants:
            if (sizes := match(variant)) is not None:
                self.latest = variant
                return variant, sizes
        return None

    def select(
        self,
        call: Sequence[Port],
        match: Callable[[V], Sizes | None],
        build: Callable[[VariantKey], V],
        read: Read | None = None,
    ) -> tuple[V, Sizes]:
        """As `find`, but it loads or builds a variant if none matches. `read` gives an input's elements."""
        if not (found := self.find(match)):
            with self.lock:
                if not (found := self.find(match)):
                    key = self.policy.key_for(call, read)
                    self._add_for(key, build, lambda x: match(x) is not None, read is not None)
                    found = self.find(match)
        assert found is not None
        return found

    def obtain(
        self, key: VariantKey, build: Callable[[VariantKey], V], suits: Callable[[V], bool], reads: bool
    ) -> V:
        """A variant for the key's ports: one from the disk that `suits`, or else a new one.

        A variant for other ports is never taken, so the disk never decides which sizes are symbols.
        `reads` says whether the inputs' elements may shape the code.
        """
        if self._engine != "reference" and not self._store.jit:
            shapes = ", ".join(f"{port.name!r}: {port.dtype}{list(port.shape)}" for port in key.call)
            raise PlanError(
                f"the plan has no code for these feeds ({shapes}), and jit=False forbids compiling"
            )
        sizes = key.hints if self.policy.sizes_matter else [(x.low, x.likely) for x in key.hints]
        family = self._name, key.ports, sizes, key.offers, reads
        return from_disk_or_built(self._store, self._engine, family, lambda: build(key), suits)

    def add(self, *variants: V) -> None:
        for variant in variants:
            self.policy.record(variant.key, variant.signature)
        self.variants, self.latest = (*self.variants, *variants)[-MAX_VARIANTS:], variants[0]

    def _add_for(
        self, key: VariantKey, build: Callable[[VariantKey], V], suits: Callable[[V], bool], reads: bool
    ) -> None:
        """Obtains a variant and any companion, which goes first so that calls find it first."""
        general = self.obtain(key, build, suits, reads)
        kept = general.companion if isinstance(general, Variant) else None
        companions = [] if kept is None else [self.obtain(key.fixing_all_but(kept), build, suits, reads)]
        self.add(*companions, general)


def from_disk_or_built(
    store: CodeStore,
    engine: str,
    family: object,
    build: Callable[[], T],
    suits: Callable[[T], bool] = lambda _: True,
) -> T:
    """The first of a family's entries in the disk cache that `suits`, or else what `build` gives and adds."""
    if engine == "reference" or store.identity is None or debug_level() >= GRAPHS:
        return build()
    for slot in range(MAX_VARIANTS):
        if (entry := store.read(engine, family, slot)) is None:
            break
        found: Any = entry.loaded(store, engine) if isinstance(entry, SavedVariant) else entry
        if suits(found):
            trace(PASSES, lambda: f"recurro: {engine}: found in the cache")
            return cast(T, found)
    return store.write(engine, family, slot, build, lambda x: x.saved() if isinstance(x, Variant) else x)
