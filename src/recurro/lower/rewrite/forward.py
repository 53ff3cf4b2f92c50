"""Copy elimination: removes a copy by placing one of its two buffers inside the other."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from recurro.ir.dims import Dim, Symbol, stride_of, substitute, symbols_of
from recurro.lower.kernels import (
    Branch,
    Loop,
    Map,
    Recurrence,
    Step,
    Store,
    all_steps,
    loaded,
    relocated,
    stored,
)
from recurro.lower.offsets import calls_on, dense_order, locate, points
from recurro.lower.scalar import Buffer, Convert, Load, Scalar


def forwarded(steps: Sequence[Step], kept: Collection[Buffer]) -> list[Step]:
    """Removes the copies that fusion cannot reach: those next to a concatenation or a recurrence."""
    result = dict(enumerate(steps))
    touching: defaultdict[Buffer, set[int]] = defaultdict(set)
    for n, step in result.items():
        for buffer in (*loaded(step), *stored(step)):
            touching[buffer].add(n)
    local = {buffer for step in steps for buffer in stored(step)}.difference(kept)
    for n in reversed(range(len(steps))):
        match result[n]:
            case Map(axes, (Store(buffer, offset, value, ()),), ordered=False) if source := _copied(
                value, buffer
            ):
                target = Load(buffer, offset)
            case _:
                continue
        users = {x: {m: result[m] for m in touching[x.buffer] - {n} if m in result} for x in (source, target)}
        writers = [step for step in users[target].values() if buffer in stored(step)]
        is_copy = source.buffer.dtype is buffer.dtype
        # Storing rounds, so a value that is wanted only in 16 bits can be stored there at once.
        is_rounding = source.buffer.dtype is buffer.dtype.computed_as and not any(
            source.buffer in loaded(step) for step in users[source].values()
        )
        if not (is_copy or is_rounding) or any(map(updates, writers)):
            continue
        for guest, host in [(source, target)] + [(target, source)] * (is_copy and not writers):
            if guest.buffer in local and (moved := _moved_into(axes, guest, host, users[guest])):
                del result[n]
                result.update(moved)
                touching[host.buffer].update(moved)
                break
    return list(result.values())


def _copied(value: Scalar, buffer: Buffer) -> Load | None:
    """The load that `value` is, but for conversions that storing it in the buffer would do anyway."""
    while isinstance(value, Convert) and value.type in (buffer.dtype, buffer.dtype.computed_as):
        value = value.operand
    return value if isinstance(value, Load) else None


def updates(step: Step) -> bool:
    """Whether it may change a buffer that an earlier step filled."""
    return isinstance(step, Loop | Branch) or (isinstance(step, Map) and step.ordered)


def _moved_into(
    axes: Sequence[Symbol], guest: Load, host: Load, users: Mapping[int, Step]
) -> dict[int, Step]:
    """Rewrites the users of the guest's buffer to use the host's, which has each element at the same point of
    `axes`.

    It gives no steps if that is unsafe, or if an access would get slower.
    """
    order = dense_order(guest.offset, axes)
    if order is None or points(order) != guest.buffer.size:
        return {}
    if any(isinstance(s, Loop | Branch) and s.condition is guest.buffer for s in all_steps(users.values())):
        return {}
    for step in users.values():
        loads, stores = loaded(step), stored(step)
        if (guest.buffer in loads and host.buffer in stores) or (
            guest.buffer in stores and host.buffer in loads
        ):
            return {}
    shift, slower = host.offset - guest.offset, False
    # Without products, a recurrence takes each row by itself, and finds where it lies only once.
    plain = (x for x in users.values() if isinstance(x, Recurrence) and not any(s.products for s in x.stages))
    rows = {axis for x in plain for axis in (x.group, x.row)}
    # So does a loop over items.
    rows |= {x.chunk.first for x in users.values() if isinstance(x, Loop) and x.kind == "items" and x.chunk}

    def place(buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        nonlocal slower
        if buffer is not guest.buffer:
            return buffer, offset
        new = offset if shift == 0 else offset + substitute(shift, locate(offset, order))
        moving = symbols_of(offset) - symbols_of(buffer.size) - rows
        slower |= len(calls_on([new], moving)) > len(calls_on([offset], moving))
        slower |= any(stride_of(offset, axis) == 1 != stride_of(new, axis) for axis in moving)
        return host.buffer, new

    moved = {n: relocated(step, place) for n, step in users.items()}
    return {} if slower else moved
