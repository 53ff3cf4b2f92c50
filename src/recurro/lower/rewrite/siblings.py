"""Joins maps that have the same points and do not need each other, for engines that pay for each launch."""

from collections.abc import Sequence
from dataclasses import replace

from recurro.ir.dims import Symbol
from recurro.lower.kernels import Map, Step, loaded, stored
from recurro.lower.offsets import calls_on, flat, locate, points, step_along
from recurro.lower.rewrite.axes import indices_of, moved
from recurro.lower.scalar import Dot, Fold, walk


def with_siblings_joined(steps: Sequence[Step]) -> list[Step]:
    """Moves each pointwise map into the nearest other map that can do its work too."""
    result = list(steps)
    for guest in steps:
        if guest not in result or not _is_plain(guest, Fold, Dot):
            continue
        assert isinstance(guest, Map)
        at = result.index(guest)
        for n in sorted(range(len(result)), key=lambda n: abs(n - at))[1:]:
            passed = result[n:at] if n < at else result[at + 1 : n + 1]
            if not any(_meet(guest, step) for step in passed) and (joined := _joined(result[n], guest)):
                result[n] = joined
                del result[at]
                break
    return result


def _is_plain(step: Step, *unwanted: type) -> bool:
    if not isinstance(step, Map) or step.ordered or any(store.indices for store in step.stores):
        return False
    return not any(isinstance(x, unwanted) for x in walk(step.scalars))


def _meet(a: Step, b: Step) -> bool:
    """Whether their order matters."""
    return any(not set(stored(x)).isdisjoint((*loaded(y), *stored(y))) for x, y in ((a, b), (b, a)))


def _joined(host: Step, guest: Map) -> Map | None:
    """Their points are paired in the order in which each stores them, if that needs no division."""
    if not isinstance(host, Map) or not _is_plain(host, Fold) or points(host.axes) != points(guest.axes):
        return None
    guest = moved(guest, host.axes, locate(flat(_in_order(host)), _in_order(guest)))
    if calls_on(indices_of(guest), host.axes):
        return None
    return replace(host, stores=(*host.stores, *guest.stores), sources=host.sources | guest.sources)


def _in_order(kernel: Map) -> list[Symbol]:
    return sorted(kernel.axes, key=lambda axis: -abs(step_along(kernel.stores[0].offset, axis)))
