"""Computes and stores several runs of neighbouring points on each thread, with wide loads and stores."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from recurro.engines.cuda.scalars import Scalars, guards_of, unconditional
from recurro.engines.cuda.writer import CudaWriter, type_name
from recurro.ir.dims import Dim, Symbol, stride_of
from recurro.lower.kernels import Store
from recurro.lower.offsets import is_multiple
from recurro.lower.scalar import Load, Scalar, extent

#: The bytes of the widest access.
WIDEST = 16


def is_run(offset: Dim, axis: Symbol, count: int) -> bool:
    """Whether each `count` points of `axis` are neighbours in memory, from a multiple of `count` on."""
    return (
        stride_of(offset, axis) == 1
        and is_multiple(extent(axis), count)
        and is_multiple(offset - axis.dim, count)
    )


def loads_along(values: Iterable[Scalar], *axes: Symbol) -> list[Load]:
    """The loads that every point makes, and that move with all of `axes`."""
    loads = unconditional(values, lambda x: isinstance(x, Load))
    return [x for x in loads if isinstance(x, Load) and x.symbols.issuperset(axes)]


def accesses(stores: Sequence[Store]) -> list[Load | Store]:
    """The loads that every point makes, and then the stores."""
    return [*loads_along(store.value for store in stores), *stores]


def crossing(stores: Sequence[Store], axes: Sequence[Symbol]) -> Symbol | None:
    """An axis but the last along which some access has neighbours, so that a warp should cover both."""
    *others, last = axes
    apart = [x.offset for x in accesses(stores) if stride_of(x.offset, last) not in (0, 1, None)]
    return next((axis for axis in others if any(stride_of(x, axis) == 1 for x in apart)), None)


@dataclass(frozen=True)
class RunPlace:
    """Where a run lies: its first point on the axis, and the conditions under which it is stored."""

    first: str
    conditions: Sequence[str]
    #: For each `Sum`, the array that has the products' part of it.
    sums: Mapping[int, str] = field(default_factory=dict)


class _Group(NamedTuple):
    """One access, or several that take turns in memory, as the gates of a projection do."""

    members: tuple[Load | Store, ...]
    array: str


class RunArrays:
    """Registers for `count` runs of `width` points of `axis`, whose extent is a multiple of that."""

    def __init__(
        self, code: CudaWriter, held: Sequence[Load | Store], axis: Symbol, width: int, count: int = 1
    ) -> None:
        self._code, self._axis, self._width = code, axis, width
        self._groups = [
            _Group(x, code.array(f"Run<{type_name(x[0].buffer.dtype)}, {width * len(x)}>", "run", count))
            for x in _interleaved(held, axis)
        ]

    def elements(self, n: str, e: str) -> Iterator[tuple[Load | Store, str]]:
        """Each access, with its register for point `e` of run `n`."""
        for members, array in self._groups:
            yield from ((x, f"{array}[{n}][{e} * {len(members)} + {k}]") for k, x in enumerate(members))

    def remember(self, n: str, e: str) -> None:
        for load, element in self.elements(n, e):
            assert isinstance(load, Load)
            self._code.remember(load, f"widen({element})")

    def move(self, n: str, first: str) -> None:
        """Loads or stores run `n`, which begins at the point `first`."""
        code, axis, width = self._code, self._axis, self._width
        for (access, *others), array in self._groups:
            is_store, buffer, step = isinstance(access, Store), access.buffer, 1 + len(others)
            pointer, verb = code.pointer(buffer, stored=is_store), "store" if is_store else "load"
            piece = math.gcd(width * step, WIDEST // buffer.dtype.itemsize)
            is_aligned = is_multiple(access.offset - step * axis.dim, piece)
            is_whole = others or (piece > 1 and is_aligned and stride_of(access.offset, axis) == 1)
            with code.when(*(f"{code.index(x)} >= 0" for x in guards_of(access))):
                if is_whole:
                    code.bind(axis, first)
                    aligned = code.is_aligned(buffer, piece) if is_aligned else "false"
                    code.line(
                        f"{array}[{n}].{verb}({pointer} + {code.offset(buffer, access.offset)}, {aligned});"
                    )
                    continue
                with code.loop("e", width, unroll="all") as e:
                    code.bind(axis, f"{first} + {e}")
                    sides = [f"{array}[{n}][{e}]", f"{pointer}[{code.offset(buffer, access.offset)}]"]
                    code.line("{} = {};".format(*reversed(sides) if is_store else sides))


def _interleaved(held: Sequence[Load | Store], axis: Symbol) -> Iterator[tuple[Load | Store, ...]]:
    left = {(x.buffer, x.offset, guards_of(x)): x for x in held}
    for x in held:
        if isinstance(step := stride_of(x.offset, axis), int) and 1 < step <= len(left):
            places = [(x.buffer, x.offset + n, guards_of(x)) for n in range(step)]
            if all(place in left for place in places):
                yield tuple(map(left.pop, places))
    yield from ((x,) for x in left.values())


class Runs:
    """Writes the code that does some stores at `count` runs of `width` points of `axis`.

    All the loads come first, so that they are under way together. A `locate` binds the other axes for the run
    of a number, within their bounds even if it is not stored.
    """

    def __init__(
        self, scalars: Scalars, stores: Sequence[Store], axis: Symbol, width: int, count: int
    ) -> None:
        self._scalars, self._stores, self._axis = scalars, stores, axis
        self._width, self._count = width, count
        loads = loads_along((store.value for store in stores), axis)
        self._loaded = RunArrays(scalars.code, loads, axis, width, count)

    def write(self, locate: Callable[[str], RunPlace]) -> None:
        self.load(locate)
        self.store(locate)

    def load(self, locate: Callable[[str], RunPlace]) -> None:
        with self._scalars.code.loop("n", self._count, unroll="all") as n:
            self._loaded.move(n, locate(n).first)

    def store(self, locate: Callable[[str], RunPlace]) -> None:
        code = self._scalars.code
        with code.loop("n", self._count, unroll="all") as n:
            place, results = locate(n), RunArrays(code, self._stores, self._axis, self._width)
            with code.loop("e", self._width, unroll="all") as e:
                code.bind(self._axis, f"{place.first} + {e}")
                self._loaded.remember(n, e)
                own = replace(self._scalars, sums={k: f"{run}[{e}]" for k, run in place.sums.items()})
                for store, result in results.elements("0", e):
                    assert isinstance(store, Store)
                    code.line(f"{result} = convert<{type_name(store.buffer.dtype)}>({own(store.value)});")
            with code.when(*place.conditions):
                results.move("0", place.first)
