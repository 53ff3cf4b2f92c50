"""The steps that a block runs: those of `lower`, in a plain form, and two special kinds of map."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from recurro.ir.dims import Dim, Symbol, bounds, stride_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import (
    Branch,
    Kernel,
    Loop,
    Map,
    Recurrence,
    Stage,
    Step,
    Store,
    Write,
    rebuilt,
)
from recurro.lower.offsets import is_multiple, ravel, step_along
from recurro.lower.rewrite.axes import moved
from recurro.lower.scalar import (
    Buffer,
    Choose,
    Load,
    Read,
    Rewriter,
    Scalar,
    extent,
    new_axis,
    position,
    walk,
)
from recurro.lower.views import converted

#: A matrix has at least so many rows and columns.
LEAST_SIDE = 8


@dataclass(frozen=True, eq=False)
class Copy(Map):
    """A map that moves elements to or from global memory as they are. Those that it may not read are zero."""

    @property
    def source(self) -> Load:
        value = self.stores[0].value
        load = value.inside if isinstance(value, Choose) else value
        assert isinstance(load, Load)
        return load

    @property
    def conditions(self) -> tuple[Dim, ...]:
        value = self.stores[0].value
        return value.conditions if isinstance(value, Choose) else ()


@dataclass(frozen=True, eq=False)
class PartialFold(Map):
    """A map whose values are combined by `function` over the axes `folded`, as far as one warp holds them."""

    function: str = "add"
    folded: tuple[Symbol, ...] = ()


def most(dim: Dim) -> int:
    return bounds(dim)[1]


def most_points(axes: Iterable[Symbol]) -> int:
    return math.prod(most(extent(axis)) for axis in axes)


def padded_flat(axes: Sequence[Symbol]) -> Dim:
    """The number of a point in row-major order, if each axis had the most points that it can have."""
    return ravel([position(axis) for axis in axes], [most(extent(axis)) for axis in axes])


def tile_for(axes: Sequence[Symbol], dtype: DType) -> Load:
    """The element at a point of a new buffer that has one for each."""
    return Load(Buffer(dtype, most_points(axes), width=most_points(axes[-1:])), padded_flat(axes))


def is_in_order(kernel: Kernel) -> bool:
    """Whether each thread takes some of its points one after another."""
    is_ordered = isinstance(kernel, Recurrence) or (isinstance(kernel, Map) and kernel.ordered)
    return is_ordered or any(store.indices for store in kernel.stores)


def coarsest_first(axes: Iterable[Symbol], offset: Dim) -> tuple[Symbol, ...]:
    return tuple(sorted(axes, key=lambda axis: -abs(step_along(offset, axis))))


def in_order_of_loads(axes: Sequence[Symbol], value: Scalar) -> tuple[Symbol, ...]:
    """Orders the axes as the load does that has the most of their points."""
    loads = loads_in([value])
    main = max(loads, key=lambda x: most_points(axis for axis in axes if axis in x.symbols), default=None)
    return coarsest_first(axes, main.offset if main else 0)


def loads_in(scalars: Iterable[Scalar]) -> list[Load]:
    return [x for x in walk(scalars) if isinstance(x, Load)]


def is_chunk_loop(step: Step) -> bool:
    return isinstance(step, Loop) and step.kind == "chunks"


def expanded(steps: Iterable[Step], change: Callable[[Kernel], Iterable[Step]]) -> Iterator[Step]:
    """The steps with each kernel replaced by some others, also inside loops."""
    for step in steps:
        assert not isinstance(step, Branch)
        if isinstance(step, Loop):
            yield replace(step, steps=tuple(expanded(step.steps, change)))
        else:
            yield from change(step)


def rewritten(kernel: Kernel, rewrite: Rewriter) -> Kernel:
    return rebuilt(kernel, lambda stores: tuple(store.rewritten(rewrite) for store in stores), rewrite)


def in_rows(kernel: Map) -> Map:
    """Splits the last axis of a map if it runs through several rows of a buffer."""
    if not kernel.axes or kernel.ordered:
        return kernel
    *others, last = kernel.axes
    stores_first: list[Load | Store] = [*kernel.stores, *loads_in(kernel.scalars)]
    for width in (most(x.buffer.width) for x in stores_first if stride_of(x.offset, last) == 1):
        if LEAST_SIDE <= width < most(extent(last)) and is_multiple(extent(last), width):
            row, column = new_axis(f"{last.name}r", extent(last) // width), new_axis(f"{last.name}c", width)
            return moved(kernel, (*others, row, column), {last: position(row) * width + column.dim})
    return kernel


def is_elementwise(kernel: Recurrence) -> bool:
    """Whether each unit of a recurrence needs only its own past, so that a thread can take it alone."""
    parts = [(x.unit, x.scalars, x.writes) for x in kernel.stages]
    parts += [(x.unit, (x.initial, *(store.value for store in x.finals)), ()) for x in kernel.carries]
    return (
        not any(stage.products for stage in kernel.stages)
        and kernel.packing is None
        and len(set(kernel.reverse)) == 1
        and len({extent(unit) for unit, _, _ in parts}) == 1
        and not any(store.indices for store in kernel.stores)
        and all(
            x.unit == position(unit)
            for unit, scalars, writes in parts
            for x in (*writes, *walk(scalars))
            if isinstance(x, Read | Write)
        )
    )


def in_one_stage(kernel: Recurrence) -> Recurrence:
    """Joins the stages of an elementwise recurrence. It then reads and writes only its carries' slots."""
    unit, written = kernel.stages[0].unit, dict[Scalar, Scalar]()
    stages = []
    for stage in kernel.stages:
        renamed = stage.rewritten(Rewriter({stage.unit: position(unit)}))
        stages.append(renamed.rewritten(Rewriter(given=dict(written))))
        written |= {Read(x.slot, x.unit): converted(x.value, x.slot.dtype) for x in stages[-1].writes}
    carries = []
    for carry in kernel.carries:
        rename = Rewriter({carry.unit: position(unit)})
        finals = tuple(store.rewritten(rename) for store in carry.finals)
        carries.append(replace(carry, unit=unit, initial=rename(carry.initial), finals=finals))
    writes = (Write(x.following, position(unit), written[Read(x.following, position(unit))]) for x in carries)
    stage = Stage(unit, (), tuple(writes), tuple(store for stage in stages for store in stage.stores))
    return replace(kernel, carries=tuple(carries), stages=(stage,))
