"""A variant is one compiled form of a graph, with the calls that it accepts."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from recurro.compiler.store.code_store import CodeStore, SavedCode, saved_code
from recurro.compiler.transfers import elements_of, on_host
from recurro.compiler.variants.key import VariantKey
from recurro.engines.engine import Compiled
from recurro.ir.dims import Symbol


class SavedVariant(NamedTuple):
    """A variant in the form that the disk cache and plans hold."""

    key: VariantKey
    baked: list[int]
    code: SavedCode
    companion: tuple[str, ...] | None = None

    def loaded(self, store: CodeStore, engine: str) -> "Variant":
        return Variant(store.load(engine, self.code), self.key, self.baked, self.companion)


class Variant:
    """Compiled code and its key. The elements of the inputs at `baked` are constants of the code.

    If code for a call's own sizes would be clearly faster, `companion` names the symbols that it can keep.
    """

    def __init__(
        self,
        compiled: Compiled,
        key: VariantKey,
        baked: Collection[int] = (),
        companion: tuple[str, ...] | None = None,
    ) -> None:
        self.compiled, self.key, self.baked, self.companion = compiled, key, sorted(baked), companion
        self.signature = compiled.executable.signature
        self.try_run = no_short_way if baked else compiled.executable.try_run
        self._dtypes = [port.dtype.numpy for port in key.call]
        self._baked = {position: key.elements[position].tobytes() for position in baked}
        self._pinned = {n: x.shape for n, x in enumerate(self.signature.inputs) if x.values is not None}
        #: The positions of the inputs whose elements `match` looks at.
        self.shaping = frozenset({*baked, *self._pinned})
        self._remembered: tuple[Any, dict[Symbol, int] | None] = (None, None)

    def saved(self) -> SavedVariant:
        return SavedVariant(self.key, self.baked, saved_code(self.compiled), self.companion)

    def match(self, inputs: Sequence[Any], stream: int | None) -> dict[Symbol, int] | None:
        """Gives its symbols' values for these inputs, or None if it does not accept them."""
        shapes = [x.shape for x in inputs]
        if [x.dtype for x in inputs] != self._dtypes or any(shapes[n] != s for n, s in self._pinned.items()):
            return None
        call = (shapes, {n: elements_of(inputs[n], stream) for n in self._pinned})
        previous, sizes = self._remembered
        if call != previous:
            sizes = self.signature.match(shapes, call[1].__getitem__)
            self._remembered = (call, sizes)
        if sizes is None or any(on_host(inputs[n], stream).tobytes() != b for n, b in self._baked.items()):
            return None
        return sizes


def no_short_way(feeds: Any) -> None:
    """Stands for the `try_run` of code that has none: it takes no feeds."""
