"""Moves work out of a scan's steps, to be done for all of them at once: before them, or after them.

What needs no state comes before. A sum that is only yielded can end after them. The axis that it runs along
is then independent from tile to tile, and the steps store each tile's partial sum.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from recurro.ir.dims import Dim, Symbol
from recurro.lower.kernels import Map, Store, accesses_of, loaded, relocated, stored
from recurro.lower.offsets import flat, nominal, points
from recurro.lower.rewrite.sums import dots_of
from recurro.lower.scalar import Buffer, Dot, Fold, Load, Rewriter, Scalar, extent, moving, new_axis, walk
from recurro.lower.translate.loops.independence import AxisTrace, Body

#: A value is a factor of a state if that is so many times as large.
_SPREAD = 8


def hoisted(
    kernels: Sequence[Map],
    states: Collection[Buffer],
    stacks: Collection[Buffer],
    time: Symbol,
    *,
    has_matrix: bool,
) -> tuple[list[Map], list[Map]]:
    """Separates the kernels that can run for all times at once from those that need the `states`.

    If a state is a matrix that meets no weights, values of its size are not worth storing for all times.
    """
    kernels = list(_with_factors_apart(kernels, states, stacks))
    staying = _touching(kernels, states)
    if has_matrix and not any(map(dots_of, staying)):
        size = max(nominal(state.size) for state in states)
        own = {x for kernel in kernels if not dots_of(kernel) for x in stored(kernel) if x not in stacks}
        staying = _touching(kernels, [*states, *(x for x in own if nominal(x.size) >= size)])
    early = [kernel for kernel in kernels if kernel not in staying]
    sizes = {buffer: buffer.size for kernel in early for buffer in stored(kernel) if buffer not in stacks}
    placed = dict(zip(kernels, _with_room(kernels, sizes, (time,)), strict=True))
    return [_over(placed[x], (time,)) for x in early], [placed[x] for x in kernels if x in staying]


def _with_factors_apart(
    kernels: Sequence[Map], states: Collection[Buffer], stacks: Collection[Buffer]
) -> Iterator[Map]:
    """Gives the small values that need no state kernels of their own, where fusion has joined them to others.

    Such a factor of a matrix state lacks some of its axes, which could then not be independent.
    """
    recurrent, largest = set(states), max((nominal(state.size) for state in states), default=0)

    def is_factor(store: Store) -> bool:
        is_small = nominal(store.buffer.size) * _SPREAD <= largest
        if not is_small or store.buffer in recurrent or store.buffer in stacks:
            return False
        scalars = walk([store.value])
        return not any(isinstance(x, Dot) or (isinstance(x, Load) and x.buffer in recurrent) for x in scalars)

    for kernel in kernels:
        if not recurrent.isdisjoint(loaded(kernel)):
            if factors := tuple(filter(is_factor, kernel.stores)):
                yield replace(kernel, stores=factors)
                kernel = replace(kernel, stores=tuple(x for x in kernel.stores if x not in factors))
            recurrent.update(stored(kernel))
        yield kernel


def with_partial_sums(
    tiles: AxisTrace, states: Collection[Buffer], time: Symbol
) -> tuple[Body, list[Map]] | None:
    """Gives the body in which no fold crosses the `tiles`, and the kernels that must follow its last step.

    It gives None if a step needs the result of such a fold.
    """
    body, outer = tiles.body, (time, *tiles.body.axes)
    kernels: list[Map] = []
    finishing: list[Map] = []
    for kernel in body.kernels:
        if kernel in tiles.summing:
            given: dict[Scalar, Scalar] = {}
            for fold in (x for x in walk(kernel.scalars) if isinstance(x, Fold)):
                if found := _partial(tiles, fold, kernel, outer):
                    kernels.append(found[0])
                    given[fold] = found[1]
            rewrite = Rewriter(given=given)
            finishing.append(
                kernel := replace(kernel, stores=tuple(x.rewritten(rewrite) for x in kernel.stores))
            )
        kernels.append(kernel)
    late = list(filter(_touching(kernels, (), finishing).__contains__, kernels))
    staying = [kernel for kernel in kernels if kernel not in late]
    sizes = {x: body.widths[x] for kernel in late for x in stored(kernel) if x in body.widths}
    needed, kept = (
        {x.buffer for kernel in part for x in accesses_of(kernel) if x.buffer in body.widths}
        for part in (late, staying)
    )
    if not needed.isdisjoint((*kept, *states)):
        return None
    widths = {buffer: width for buffer, width in body.widths.items() if buffer in kept}
    return Body(tuple(staying), widths, body.axes), [_over(x, outer) for x in _with_room(late, sizes, outer)]


def _partial(tiles: AxisTrace, fold: Fold, kernel: Map, outer: Sequence[Symbol]) -> tuple[Map, Fold] | None:
    """If a fold crosses the tiles: the kernel that stores each tile's result, and the fold of those."""
    loads = [x for x in walk([fold]) if isinstance(x, Load)]
    if (found := tiles.holder(loads, fold.axes)) is None:
        return None
    whole, run = found
    tile, within = new_axis("tile", extent(whole) // run), new_axis(whole.name, run)
    axes = (tile, *(axis for axis in kernel.axes if axis in fold.symbols))
    inner = tuple(within if axis == whole else axis for axis in fold.axes)
    value = Fold(fold.function, inner, Rewriter({whole: flat((tile, within))})(fold.body))
    store = Store(Buffer(fold.dtype, points((*outer, *axes))), flat((*outer, *axes)), value)
    return Map(axes, (store,), kernel.sources), Fold(fold.function, (tile,), Load(store.buffer, store.offset))


def _touching(kernels: Sequence[Map], buffers: Iterable[Buffer], first: Iterable[Map] = ()) -> set[Map]:
    """The `first` kernels, and those that touch the `buffers` or what any of these kernels stores."""
    found = set(first)
    touched = {*buffers, *(buffer for kernel in found for buffer in stored(kernel))}
    while joining := [k for k in kernels if k not in found and not touched.isdisjoint(loaded(k) + stored(k))]:
        found.update(joining)
        touched.update(buffer for kernel in joining for buffer in stored(kernel))
    return found


def _with_room(kernels: Sequence[Map], sizes: dict[Buffer, Dim], axes: Sequence[Symbol]) -> list[Map]:
    """The kernels, with some buffers repeated for each point of `axes`."""
    repeated = {buffer: Buffer(buffer.dtype, size * points(axes)) for buffer, size in sizes.items()}

    def place(buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        return (
            (repeated[buffer], flat(axes) * sizes[buffer] + offset) if buffer in sizes else (buffer, offset)
        )

    return [relocated(kernel, place) for kernel in kernels]


def _over(kernel: Map, axes: Sequence[Symbol]) -> Map:
    return replace(kernel, axes=(*moving(*axes), *kernel.axes))
