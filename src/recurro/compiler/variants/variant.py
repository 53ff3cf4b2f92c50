"""One compiled form of a segment, and the calls that it accepts."""

from collections.abc import Collection, Sequence
from typing import Any

from recurro.compiler.transfers import on_host
from recurro.compiler.variants.key import VariantKey
from recurro.engines.engine import Compiled
from recurro.ir.dims import Symbol


class Variant:
    """`baked` has the positions of the inputs whose very elements are constants of its code."""

    def __init__(self, compiled: Compiled, recipe: VariantKey, baked: Collection[int]) -> None:
        self.compiled, self.recipe, self.baked = compiled, recipe, baked
        self.try_run = no_short_way if baked else compiled.executable.try_run
        self._dtypes = [port.dtype.numpy for port in recipe.call]
        self._baked = {position: recipe.elements[position].tobytes() for position in baked}
        ports = compiled.executable.signature.inputs
        self._pinned = {
            position: port.shape for position, port in enumerate(ports) if port.values is not None
        }
        #: The positions of the inputs whose elements `match` looks at.
        self.shaping = frozenset({*baked, *self._pinned})
        self._remembered: tuple[Any, dict[Symbol, int] | None] = (None, None)

    def match(self, inputs: Sequence[Any], stream: int | None) -> dict[Symbol, int] | None:
        """Its symbols' values for these inputs, or None if it does not accept them."""
        shapes = [x.shape for x in inputs]
        if [x.dtype for x in inputs] != self._dtypes or any(shapes[n] != s for n, s in self._pinned.items()):
            return None
        call = (shapes, {n: elements_of(inputs[n], stream) for n in self._pinned})
        previous, sizes = self._remembered
        if call != previous:
            sizes = self.compiled.executable.signature.match(shapes, call[1].__getitem__)
            self._remembered = (call, sizes)
        if sizes is None or any(on_host(inputs[n], stream).tobytes() != b for n, b in self._baked.items()):
            return None
        return sizes


def no_short_way(feeds: Any) -> None:
    return None


def elements_of(array: Any, stream: int | None) -> list[int]:
    return list(map(int, on_host(array, stream).ravel().tolist()))
