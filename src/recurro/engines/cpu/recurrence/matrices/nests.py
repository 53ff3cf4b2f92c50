"""Turns the maps of one step into as few passes over a matrix as its sums allow.

A nest is a map that may also sum along its own axes. Such a store, a total, has a `Fold` of no axes as its
value, and combines all the points that share its offset. So a state is updated and read out in one pass.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from recurro.ir.dims import Dim, substitute
from recurro.lower.kernels import Map, Store, loaded, relocated, stored
from recurro.lower.offsets import calls_on, dense_order, flat, locate, points
from recurro.lower.rewrite.axes import indices_of, moved, without_divisions
from recurro.lower.rewrite.fuse import pruned
from recurro.lower.scalar import Apply, Buffer, Convert, Fold, Load, Number, Rewriter, Scalar, walk


def is_total(store: Store) -> bool:
    return isinstance(store.value, Fold)


def open_loads(nest: Map) -> list[Load]:
    """The loads that are made at every point, whatever the indexes and the data."""
    found = list(dict.fromkeys(nest.scalars))
    for x in found:
        if isinstance(x, Apply | Convert | Fold):
            found += (child for child in dict.fromkeys(x.children) if child not in found)
    return [x for x in found if isinstance(x, Load)]


def can_nest(scalars: Sequence[Scalar]) -> bool:
    """Whether all their folds have fixed sizes, and lie within nothing but pointwise work."""
    order = walk(scalars)
    within = walk(child for x in order if not isinstance(x, Apply | Convert) for child in x.children)
    is_fixed = all(isinstance(points(x.axes), int) for x in order if isinstance(x, Fold))
    return is_fixed and not any(isinstance(x, Fold) for x in within)


def nests_of(maps: Iterable[Map], kept: Collection[Buffer]) -> list[Map]:
    """The nests that fill the buffers `kept`. No two of the maps may store one element."""
    nests: list[Map] = []
    for part in (part for kernel in maps for part in _parts(kernel)):
        for nest in nests:
            part = _repeating(nest, part, kept)
        needed = [n for n, nest in enumerate(nests) if not set(stored(nest)).isdisjoint(loaded(part))]
        for n in range(max(needed, default=0), len(nests)):
            if (both := _joined(nests[n], part)) is not None:
                nests[n] = both
                break
        else:
            nests.append(part)
    nests = _without_twins([x for x in pruned(nests, kept) if isinstance(x, Map)], kept)
    for n in range(len(nests)):
        for store in (x for x in _whole_stores(nests[n]) if x.buffer not in kept):
            nests = _laid_as_read(nests, nests[n], store)
    return nests


def in_place(
    nests: Sequence[Map], own: Collection[Buffer], carries: Mapping[Buffer, Buffer]
) -> dict[Buffer, Buffer]:
    """Finds the `own` buffers that can lie in another, whose element a nest reads last as it stores theirs.

    `carries` has the current buffer of each following one, which may lie only there.
    """
    homes: dict[Buffer, Buffer] = {}
    for n, nest in enumerate(nests):
        later = {buffer for other in nests[n + 1 :] for buffer in loaded(other)}
        loads = [x for x in walk(nest.scalars) if isinstance(x, Load) and x.buffer in own]
        free = [x for x in loads if x.buffer not in later and x.buffer not in carries]
        free = [x for x in free if sum(other.buffer is x.buffer for other in loads) == 1]
        for store in sorted(_whole_stores(nest), key=lambda x: x.buffer not in carries):
            new = store.buffer
            for old in (x for x in free if new in own and x.offset == store.offset):
                home = homes.get(old.buffer, old.buffer)
                if (home.dtype, home.size) == (new.dtype, new.size) and carries.get(new, home) is home:
                    homes[new] = home
                    free.remove(old)
                    break
    return homes


def rehomed(nests: Iterable[Map], homes: Mapping[Buffer, Buffer]) -> list[Map]:
    return [relocated(nest, lambda buffer, offset: (homes.get(buffer, buffer), offset)) for nest in nests]


def _parts(kernel: Map) -> Iterator[Map]:
    """A nest for each fold of a map, and then the map with their totals in place of the folds."""
    totals: dict[Scalar, Scalar] = {}
    for fold in (x for x in walk(kernel.scalars) if isinstance(x, Fold)):
        axes = [axis for axis in kernel.axes if axis in fold.symbols]
        total = Store(Buffer(fold.dtype, points(axes)), flat(axes), Fold(fold.function, (), fold.body))
        totals[fold] = Load(total.buffer, total.offset)
        yield without_divisions(Map((*axes, *fold.axes), (total,)))
    yield with_values(kernel, totals)


def _repeating(nest: Map, part: Map, kept: Collection[Buffer]) -> Map:
    """`part`, computing for itself the values of `nest` that take one instruction, as a store does."""
    for store in (x for x in _whole_stores(nest) if x.buffer not in kept and _is_one_instruction(x.value)):
        order, loads = dense_order(store.offset, nest.axes) or (), open_loads(part)
        if any(_is_large(x, nest) for x in store.value.children) and points(part.axes) == points(order):
            own = (x for x in loads if x.buffer is store.buffer)
            given: dict[Scalar, Scalar] = {
                x: Rewriter(locate(x.offset, order))(_as_stored(store)) for x in own
            }
            part = without_divisions(with_values(part, given))
    return part


def _is_one_instruction(x: Scalar) -> bool:
    is_cheap = isinstance(x, Apply) and x.function in ("add", "sub", "mul")
    return is_cheap and all(isinstance(operand, Load | Number) for operand in x.children)


def _is_large(x: Scalar, nest: Map) -> bool:
    """Whether it is a load of a buffer that has an element for each point of the nest."""
    return (
        isinstance(x, Load)
        and x.buffer.size == points(nest.axes)
        and dense_order(x.offset, nest.axes) is not None
    )


def _laid_as_read(nests: list[Map], nest: Map, store: Store) -> list[Map]:
    """Lays out what a nest stores in the order of the matrix that it reads, if the cell transposed it."""
    model = next((x for x in open_loads(nest) if _is_large(x, nest)), None)
    if model is None or model.offset == store.offset:
        return nests
    order = dense_order(store.offset, nest.axes) or ()

    def place(buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        return buffer, substitute(model.offset, locate(offset, order)) if buffer is store.buffer else offset

    laid = [
        without_divisions(relocated(x, place)) if store.buffer in loaded(x) + stored(x) else x for x in nests
    ]
    return nests if any(calls_on(indices_of(x), x.axes) for x in laid if x not in nests) else laid


def with_values(nest: Map, given: dict[Scalar, Scalar]) -> Map:
    rewrite = Rewriter(given=given)
    return replace(nest, stores=tuple(store.rewritten(rewrite) for store in nest.stores))


def _joined(nest: Map, part: Map) -> Map | None:
    """The two as one nest, if they touch a buffer point for point, and `part` needs no other point."""
    if points(nest.axes) != points(part.axes):
        return None
    ours: list[Load | Store] = [*_whole_stores(nest), *open_loads(nest)]
    ours = [x for x in ours if dense_order(x.offset, nest.axes) is not None]
    for load in open_loads(part):
        same = next((x for x in ours if x.buffer is load.buffer), None)
        if same is not None and (order := dense_order(load.offset, part.axes)) is not None:
            return _forwarded(nest, moved(part, nest.axes, locate(same.offset, order)))
    return None


def _forwarded(nest: Map, part: Map) -> Map | None:
    """Joins two nests with the same axes. The second takes what the first stores from registers."""
    given: dict[Scalar, Scalar] = {Load(x.buffer, x.offset): _as_stored(x) for x in _whole_stores(nest)}
    part = with_values(part, given)
    if not set(stored(nest)).isdisjoint(loaded(part)):
        return None
    both = without_divisions(Map(nest.axes, (*nest.stores, *part.stores)))
    return None if calls_on(indices_of(both), both.axes) else both


def _without_twins(nests: list[Map], kept: Collection[Buffer]) -> list[Map]:
    """Stores a value only once, where a carry and a slot for later nests would both hold it."""
    homes: dict[Buffer, Buffer] = {}
    for stores in map(_whole_stores, nests):
        first: dict[object, Buffer] = {}
        for store in sorted(stores, key=lambda x: x.buffer not in kept):
            home = first.setdefault((store.offset, store.value, store.buffer.dtype), store.buffer)
            if home is not store.buffer and store.buffer not in kept:
                homes[store.buffer] = home
    trimmed = (replace(x, stores=tuple(s for s in x.stores if s.buffer not in homes)) for x in nests)
    return rehomed(trimmed, homes)


def _whole_stores(nest: Map) -> list[Store]:
    """Those that fill their buffers, with an element at each point."""
    stores = (x for x in nest.stores if not is_total(x) and x.buffer.size == points(nest.axes))
    return [x for x in stores if dense_order(x.offset, nest.axes) is not None]


def _as_stored(store: Store) -> Scalar:
    dtype = store.buffer.dtype
    is_rounded = dtype is dtype.computed_as or (
        isinstance(store.value, Convert) and store.value.type is dtype
    )
    return store.value if is_rounded else Convert(store.value, dtype)
