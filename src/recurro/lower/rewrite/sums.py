"""Turns the `Dot`s of a fused map into accumulators and the products that feed them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from recurro.ir.dims import Dim, Symbol, symbols_of
from recurro.lower.kernels import Contraction, Map, Product, Store
from recurro.lower.offsets import nominal, step_along
from recurro.lower.scalar import Apply, Dot, Fold, Read, Rewriter, Scalar, Sum, added, extent, new_axis, walk
from recurro.lower.views import converted, number


@dataclass(frozen=True)
class Roles:
    """The axes of a map, sorted by their role in its products: batch axes, rows, and the unit that vectors
    run along.
    """

    batch: tuple[Symbol, ...]
    rows: tuple[Symbol, ...]
    unit: Symbol


def dots_of(kernel: Map) -> list[Dot]:
    return [x for x in walk(kernel.scalars) if isinstance(x, Dot)]


def has_sums(kernel: Map) -> bool:
    return any(isinstance(x, Fold | Dot) for x in walk(kernel.scalars))


def as_fold(dot: Dot) -> Fold:
    """The same sum of products, for where no tile would share its weights. It must have no `valid`."""
    factors = (converted(x, dot.dtype) for x in (dot.operand, dot.weight))
    return Fold("add", dot.axes, Apply("mul", tuple(factors)))


def roles_of(kernel: Map) -> Roles:
    dots = dots_of(kernel)
    left = frozenset().union(
        *(x.operand.symbols for x in dots), *(symbols_of(c) for x in dots for c in x.valid)
    )
    right = frozenset().union(*(x.weight.symbols for x in dots))

    def merit(axis: Symbol) -> tuple[int, bool, int]:
        size = nominal(extent(axis))
        return min(size, 8), step_along(kernel.stores[0].offset, axis) == 1, size

    unit = max((a for a in kernel.axes if a in right - left), key=merit, default=new_axis("unit", 1))
    others = [axis for axis in kernel.axes if axis != unit]
    return Roles(tuple(a for a in others if a in right), tuple(a for a in others if a not in right), unit)


def contraction(kernel: Map) -> Contraction:
    roles = roles_of(kernel)
    products, stores = summed(kernel.stores, roles.rows)
    return Contraction(roles.batch, roles.rows, roles.unit, products, stores, kernel.sources)


def summed(stores: Sequence[Store], rows: Sequence[Symbol]) -> tuple[tuple[Product, ...], tuple[Store, ...]]:
    """Replaces the `Dot`s in `stores` by `Sum`s, and gives the products that feed those with the new stores.

    `Dot`s that are only added to each other share a sum, which starts at the terms that are alike in all
    `rows`.
    """
    order = walk(store.value for store in stores)
    uses = Counter([*(store.value for store in stores), *(child for x in order for child in x.children)])
    varying: set[Scalar] = set()
    for x in order:
        if isinstance(x, Dot | Read) or not x.symbols.isdisjoint(rows) or not varying.isdisjoint(x.children):
            varying.add(x)

    within_sums = {
        c for x in order if isinstance(x, Apply) and x.function == "add" for c in x.operands if uses[c] == 1
    }
    products: list[tuple[Dot, dict[int, Scalar]]] = []
    done: dict[Scalar, Scalar] = {}
    count = 0
    rewrite = Rewriter(given=done)
    for x in (x for x in order if x not in within_sums):
        parts = list(_terms(x, uses))
        dots = [part for part in parts if isinstance(part, Dot) and part not in done]
        if not dots:
            continue
        for dot in dots:
            shared = (w for first, w in products if _same_operand(first, dot) and count not in w)
            if (weights := next(shared, None)) is None:
                products.append((dot, weights := {}))
            weights[count] = dot.weight
        start = [part for part in parts if part not in varying] or [number(0, x.dtype)]
        rest = [rewrite(part) for part in parts if part in varying and part not in dots]
        done[x] = added([Sum(count, added(start)), *rest])
        count += 1
    found = tuple(
        Product(dot.axes, dot.operand, weights, dot.valid, dot.convolves) for dot, weights in products
    )
    return found, tuple(store.rewritten(rewrite) for store in stores)


def _terms(x: Scalar, uses: Counter[Scalar]) -> Iterator[Scalar]:
    """The terms of a sum, with those of the sums in it that nothing else uses."""
    if isinstance(x, Apply) and x.function == "add":
        for operand in x.operands:
            yield from _terms(operand, uses) if uses[operand] == 1 else [operand]
    else:
        yield x


def _same_operand(a: Dot, b: Dot) -> bool:
    parts: list[tuple[object, Sequence[Dim], Scalar]] = [(x.axes, x.valid, x.operand) for x in (a, b)]
    return parts[0] == parts[1] and a.dtype is b.dtype


def stores_with(kernel: Contraction, terms: Mapping[int, Sequence[Scalar]]) -> tuple[Store, ...]:
    """The kernel's stores, in which each sum is its start plus the `terms` of its number."""

    def added_up(x: Scalar) -> Scalar:
        return added([x.start, *terms.get(x.number, ())]) if isinstance(x, Sum) else x

    rewrite = Rewriter(replace=added_up)
    return tuple(store.rewritten(rewrite) for store in kernel.stores)
