"""Joins maps that have the same points and do not need each other, for engines that pay for each launch.

One thread then does the work of both at each point, so a map can join a product's pointwise work.
"""

from collections.abc import Sequence
from dataclasses import replace

from recurro.ir.dims import Symbol
from recurro.lower.footprint import Footprint
from recurro.lower.kernels import Map, Step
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
        at, own = result.index(guest), Footprint.of(guest)
        for n in sorted(range(len(result)), key=lambda n: abs(n - at))[1:]:
            passed = result[n:at] if n < at else result[at + 1 : n + 1]
            if not own.conflicts(Footprint.of(*passed)) and (joined := _joined(result[n], guest)):
                result[n] = joined
                del result[at]
                break
    return result


def _is_plain(step: Step, *unwanted: type) -> bool:
    if not isinstance(step, Map) or step.ordered or any(store.indices for store in step.stores):
        return False
    return not any(isinstance(x, unwanted) for x in walk(step.scalars))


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
