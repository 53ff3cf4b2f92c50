"""What `lower` hands to an engine: steps over flat buffers, in an order in which they can run.

Within a kernel, elements may be computed in any order and at the same time, unless it says otherwise. No
kernel loads an element that it stores, but for an ordered map. An axis has extent 1 only where it must.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

from recurro.ir.dims import Dim, Symbol, maximum, minimum, total
from recurro.ir.dtype import Array
from recurro.lower.scalar import Buffer, Load, Rewriter, Scalar, Slot, Sum, position, walk

#: A program with more weights than this gives up some speed to hold few copies of them.
LARGE_WEIGHT_BYTES = 16 << 20


@dataclass(frozen=True)
class Store:
    """`indices` binds symbols of `offset` and `value` to int64s from the data, as `Let` does."""

    buffer: Buffer
    offset: Dim
    value: Scalar
    indices: tuple[tuple[Symbol, Scalar], ...] = ()

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return (*(index for _, index in self.indices), self.value)

    def rewritten(self, rewrite: Rewriter) -> Store:
        indices = tuple((symbol, rewrite(index)) for symbol, index in self.indices)
        return Store(self.buffer, rewrite.index(self.offset), rewrite(self.value), indices)


@dataclass(frozen=True, eq=False)
class Map:
    """Does its stores at every point of its axes, which run from the coarsest stride of the first store to
    the finest. If `ordered`, stores may collide or feed later points, so the points are taken in order."""

    kind: ClassVar[str] = "map"
    axes: tuple[Symbol, ...]
    stores: tuple[Store, ...]
    sources: frozenset[int] = frozenset()
    ordered: bool = False

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return tuple(scalar for store in self.stores for scalar in store.scalars)


@dataclass(frozen=True, eq=False)
class Product:
    """Adds operand * weights[n], over all points of `axes`, to the kernel's sum number n.

    The operand is a `Load`, or in a recurrence a `Read`. It does not depend on the unit, and is linear in the
    last of `axes`. It counts as zero, and must not be loaded, where one of `valid` is negative; those do not
    depend on the last axis, unless the engine `gathers`. A weight is any expression that depends on no row
    and no time. Operand and weights are converted to the sum's dtype.
    """

    axes: tuple[Symbol, ...]
    operand: Scalar
    weights: Mapping[int, Scalar]
    valid: tuple[Dim, ...] = ()
    #: Whether it is a convolution, or the gradient of a convolution's weights.
    convolves: bool = False

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return (self.operand, *self.weights.values())

    @property
    def weight_buffers(self) -> list[Buffer]:
        return [x.buffer for x in walk(self.weights.values()) if isinstance(x, Load)]

    @property
    def has_stored_weights(self) -> bool:
        """Whether its weights load nothing but constants."""
        return all(x.role == "constant" for x in self.weight_buffers)

    def rewritten(self, rewrite: Rewriter) -> Product:
        weights = {number: rewrite(weight) for number, weight in self.weights.items()}
        valid = tuple(map(rewrite.index, self.valid))
        return Product(self.axes, rewrite(self.operand), weights, valid, self.convolves)


@dataclass(frozen=True, eq=False)
class Contraction:
    """Matrix products and convolutions, with the pointwise work that follows them.

    The stores' values hold its `Sum`s: several when the work needs several results for one unit, as gates do.
    Weights depend on the `batch` axes and the unit, operands on the `batch` and `rows` axes.
    """

    kind: ClassVar[str] = "contraction"
    batch: tuple[Symbol, ...]
    rows: tuple[Symbol, ...]
    unit: Symbol
    products: tuple[Product, ...]
    stores: tuple[Store, ...]
    sources: frozenset[int] = frozenset()

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        parts: tuple[Product | Store, ...] = (*self.products, *self.stores)
        return tuple(scalar for part in parts for scalar in part.scalars)


@dataclass(frozen=True)
class Write:
    """Sets an element of a slot, in the group and row being computed."""

    slot: Slot
    unit: Dim
    value: Scalar

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return (self.value,)

    def rewritten(self, rewrite: Rewriter) -> Write:
        return Write(self.slot, rewrite.index(self.unit), rewrite(self.value))


@dataclass(frozen=True, eq=False)
class Stage:
    """A part of a step, done for every group, row and `unit`.

    Each product has one axis and no `valid`. That axis and the stage's unit then have extents that are ints.
    If its operand is a `Load`, it does not depend on the state, and can be done ahead for many steps at once.
    A stage reads any unit of the carries, and of the slots that earlier stages wrote. A reduction along the
    row is a `Fold` over `Read`s, as a rule in a stage of one unit. So is a product with a row's own matrix.
    """

    unit: Symbol
    products: tuple[Product, ...]
    writes: tuple[Write, ...]
    stores: tuple[Store, ...]

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        parts: tuple[Product | Write | Store, ...] = (*self.products, *self.writes, *self.stores)
        return tuple(scalar for part in parts for scalar in part.scalars)

    def rewritten(self, rewrite: Rewriter) -> Stage:
        return type(self)(
            self.unit,
            tuple(product.rewritten(rewrite) for product in self.products),
            tuple(write.rewritten(rewrite) for write in self.writes),
            tuple(store.rewritten(rewrite) for store in self.stores),
        )


@dataclass(frozen=True, eq=False)
class Carry:
    """Stages read `current`, and write all of `following`, which is the next step's `current`.

    `initial` and the `finals` are in terms of the group, the row and `unit`. The finals are stored after the
    last step, and their values `Read` that unit of `current`.
    """

    current: Slot
    following: Slot
    unit: Symbol
    initial: Scalar
    finals: tuple[Store, ...]


@dataclass(frozen=True)
class EndToEnd:
    """Says where the rows of a recurrence lie in sequences that hold them end to end.

    The stages load and store by `entry`, which is a row's `start` plus the time. Past a row's length they may
    load, but must store nothing. An engine may name the start by the symbol `first`.
    """

    entry: Symbol
    first: Symbol
    start: Scalar

    def at(self, time: Symbol) -> Dim:
        """The entry in terms of `first`."""
        return self.first.dim + position(time)


@dataclass(frozen=True, eq=False)
class Recurrence:
    """A scan in step form. Groups and rows never meet. There is at least one step, group and row.

    `time` counts up from 0, or down to 0 in a group whose entry in `reverse` is true. Rows that are past
    their length are already masked in the values written and stored.
    """

    kind: ClassVar[str] = "recurrence"
    time: Symbol
    group: Symbol
    row: Symbol
    reverse: tuple[bool, ...]
    carries: tuple[Carry, ...]
    stages: tuple[Stage, ...]
    sources: frozenset[int] = frozenset()
    #: The length of each group's row. From there on its carries stay and its stores are zero, so an engine
    #: may skip its stages.
    lengths: Scalar | None = None
    packing: EndToEnd | None = None

    @property
    def stores(self) -> tuple[Store, ...]:
        finals = (store for carry in self.carries for store in carry.finals)
        return (*(store for stage in self.stages for store in stage.stores), *finals)

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        ends = (x for c in self.carries for x in (c.initial, *(store.value for store in c.finals)))
        spans = ([self.lengths] if self.lengths else []) + ([self.packing.start] if self.packing else [])
        return (*ends, *spans, *(scalar for stage in self.stages for scalar in stage.scalars))


@dataclass(frozen=True)
class Chunk:
    """The part of `total` rows that one pass of a loop takes. The sizes of its buffers may depend on `rows`.

    If the passes are `independent`, an engine may cut the rows anywhere, and take the parts at the same time.
    """

    total: Dim
    most: int
    first: Symbol
    rows: Symbol
    independent: bool


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs its steps for each value of `counter`, which they use as they use a size.

    With a `condition`, a buffer of one bool, it stops before the first pass at which that is false. If it
    has a `measured` symbol, that buffer holds an int64 instead, which the symbol stands for in its one pass.

    The rest is for reports. Only a recurrence that is not fused has the `kind` "loop". Its `reason` then says
    why, and `culprits` numbers the source nodes at fault. Any other kind's `reason` says what a pass does.
    """

    counter: Symbol
    condition: Buffer | None
    steps: tuple[Step, ...]
    kind: Literal["loop", "chunks", "split_k", "by_depth", "each", "sized", "items"]
    reason: str
    sources: frozenset[int] = frozenset()
    chunk: Chunk | None = None
    culprits: frozenset[int] = frozenset()
    measured: Symbol | None = None

    @property
    def sizes(self) -> tuple[tuple[Symbol, Dim], ...]:
        """The symbols of its chunk, in the pass that `counter` numbers."""
        if (chunk := self.chunk) is None:
            return ()
        first = self.counter.dim * chunk.most
        return (chunk.first, first), (chunk.rows, minimum(chunk.most, chunk.total - first))


@dataclass(frozen=True, eq=False)
class Branch:
    """Runs one of two lists of steps, by a buffer of one bool."""

    kind: ClassVar[str] = "branch"
    condition: Buffer
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]
    sources: frozenset[int] = frozenset()


Kernel: TypeAlias = Map | Contraction | Recurrence
Step: TypeAlias = Kernel | Loop | Branch
S = TypeVar("S", bound=Step)
#: An engine's own passes over the steps of a program, by name and in order.
Rewrites: TypeAlias = Mapping[str, Callable[[Sequence[Step]], Iterable[Step]]]


@dataclass(frozen=True, eq=False)
class Program:
    """Inputs and outputs lie as their ports say. Each output has its own buffer, and is wholly written."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    steps: tuple[Step, ...]

    @property
    def constants(self) -> dict[Buffer, Array]:
        return constants_of(self.steps)


def constants_of(steps: Iterable[Step]) -> dict[Buffer, Array]:
    return {x: x.data for step in steps for x in loaded(step) if x.data is not None}


def is_reversed(reverse: Sequence[bool], group: Dim) -> Dim:
    """1 in a group that runs backwards, and else 0."""
    changes = (g for g in range(1, len(reverse)) if reverse[g] != reverse[g - 1])
    turns = ((reverse[g] - reverse[g - 1]) * minimum(1, maximum(0, group - g + 1)) for g in changes)
    return total((int(reverse[0]), *turns))


def inner_steps(step: Step) -> tuple[Step, ...]:
    if isinstance(step, Branch):
        return (*step.then, *step.otherwise)
    return step.steps if isinstance(step, Loop) else ()


def all_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """Each step, followed by those inside it."""
    for step in steps:
        yield step
        yield from all_steps(inner_steps(step))


def all_kernels(steps: Iterable[Step]) -> Iterator[Kernel]:
    return (step for step in all_steps(steps) if not isinstance(step, Loop | Branch))


def with_inner_steps(step: Step, change: Callable[[Sequence[Step]], Iterable[Step]]) -> Step:
    """A loop or a branch with each of its lists of steps changed. A kernel stays as it is."""
    if isinstance(step, Branch):
        return replace(step, then=tuple(change(step.then)), otherwise=tuple(change(step.otherwise)))
    return replace(step, steps=tuple(change(step.steps))) if isinstance(step, Loop) else step


def with_kernels(steps: Iterable[Step], change: Callable[[Kernel], Kernel]) -> tuple[Step, ...]:
    """The steps with each kernel changed, also inside loops and branches."""
    inside = (with_inner_steps(step, lambda inner: with_kernels(inner, change)) for step in steps)
    return tuple(x if isinstance(x, Loop | Branch) else change(x) for x in inside)


def with_loops(steps: Iterable[Step], change: Callable[[Loop], Loop]) -> tuple[Step, ...]:
    """The steps with each loop changed, after those inside it."""
    inside = (with_inner_steps(step, lambda inner: with_loops(inner, change)) for step in steps)
    return tuple(change(x) if isinstance(x, Loop) else x for x in inside)


def sums_of(scalars: Iterable[Scalar]) -> list[Sum]:
    return sorted((x for x in walk(scalars) if isinstance(x, Sum)), key=lambda x: x.number)


def loaded(step: Step) -> list[Buffer]:
    """The buffers that it or a step inside it loads, each once."""
    found: list[Buffer] = []
    for inner in all_steps([step]):
        if not isinstance(inner, Loop | Branch):
            found += (x.buffer for x in walk(inner.scalars) if isinstance(x, Load))
        elif inner.condition is not None:
            found.append(inner.condition)
    return list(dict.fromkeys(found))


def accesses_of(kernel: Kernel) -> list[Load | Store]:
    """Its distinct loads, and then its stores."""
    return [*(x for x in walk(kernel.scalars) if isinstance(x, Load)), *kernel.stores]


def stored(step: Step) -> list[Buffer]:
    """The buffers that it or a step inside it stores to, each once."""
    return list(dict.fromkeys(store.buffer for kernel in all_kernels([step]) for store in kernel.stores))


def with_stores(step: S, keep: Callable[[Store], bool]) -> S:
    """A kernel with only some of its stores. A loop or a branch stays whole."""
    if isinstance(step, Loop | Branch) or all(map(keep, step.stores)):
        return step
    return rebuilt(step, lambda stores: tuple(filter(keep, stores)), Rewriter())


def relocated(step: S, place: Callable[[Buffer, Dim], tuple[Buffer, Dim]]) -> S:
    """The step with each of its loads and stores moved to another buffer and offset."""
    rewrite = Rewriter(replace=lambda x: Load(*place(x.buffer, x.offset)) if isinstance(x, Load) else x)

    def moved(stores: tuple[Store, ...]) -> tuple[Store, ...]:
        rewritten = (store.rewritten(rewrite) for store in stores)
        return tuple(Store(*place(s.buffer, s.offset), s.value, s.indices) for s in rewritten)

    return rebuilt(step, moved, rewrite)


def rebuilt(step: S, change: Callable[[tuple[Store, ...]], tuple[Store, ...]], rewrite: Rewriter) -> S:
    """The step with `change` applied to each list of stores, and `rewrite` to every other expression."""
    changes: dict[str, Any] = {}
    for name in ("steps", "then", "otherwise"):
        if hasattr(step, name):
            changes[name] = tuple(rebuilt(inner, change, rewrite) for inner in getattr(step, name))
    if isinstance(step, Map | Contraction):
        changes["stores"] = change(step.stores)
    if isinstance(step, Contraction):
        changes["products"] = tuple(product.rewritten(rewrite) for product in step.products)
    if isinstance(step, Recurrence):
        changes["lengths"] = step.lengths and rewrite(step.lengths)
        changes["packing"] = step.packing and replace(step.packing, start=rewrite(step.packing.start))
        changes["carries"] = tuple(
            replace(carry, initial=rewrite(carry.initial), finals=change(carry.finals))
            for carry in step.carries
        )
        changes["stages"] = tuple(
            replace(stage.rewritten(rewrite), stores=change(stage.stores)) for stage in step.stages
        )
    return replace(step, **changes)
