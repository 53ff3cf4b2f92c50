"""The block into which a graph is translated. It collects kernels, and lays out the tensors that
they store.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from recurro.ir.dims import Dim, Shape, Symbol, as_symbol, symbols_of
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import TensorType
from recurro.lower.kernels import Map, Step, Store
from recurro.lower.offsets import Index, nominal, points, step_along, strides
from recurro.lower.precompute import precompute
from recurro.lower.rewrite.axes import without_divisions
from recurro.lower.scalar import Load, Scalar, new_axis, walk
from recurro.lower.views import Region, View


@dataclass(frozen=True)
class Integers:
    """The operand types that a machine's integer products take, side by side along the summed axis."""

    #: The byte that it multiplies with signed bytes, if any.
    bytes: DType | None = None
    #: Whether that pays in convolutions too, whose padding must then be stored.
    byte_convolutions: bool = False
    #: Whether it multiplies 16-bit integers.
    words: bool = False
    #: Whether its convolutions of bytes are quicker in float16, where that is exact.
    halves: bool = False


@dataclass(frozen=True)
class RowSizes:
    """How an engine wants a matrix state cut into the rows of a recurrence."""

    #: The bytes of a row's carries, where an axis is cut in tiles.
    most_bytes: int = 4 << 10
    #: Whether all independent axes are cut only that far, so that the rest of them can fill vectors.
    #: Otherwise only one is that the yields are summed along, and rows are as small as they can be.
    tiles: bool = False
    #: A tile of the state's last axis has a multiple of so many elements, even if it then takes more bytes.
    run: int = 16


@dataclass(frozen=True)
class LoweringOptions:
    """An engine's choices of how to lower products and convolutions. Those that are on suit a CPU."""

    #: Large convolutions trade a little accuracy for fewer products.
    winograd: bool = False
    #: What the caches of all the threads hold.
    cached_bytes: int = 1 << 20
    #: An operand of a narrow dtype is widened once, and not by each tile that reads it.
    widened_operands: bool = False
    #: How many times as fast as float32 the engine multiplies two bfloat16 factors, from so many rows on.
    bfloat16_speedup: float = 1
    bfloat16_rows: int = 1
    #: A product with fed weights that serve too few rows for a tile is a plain sum, which packs nothing.
    weights_in_place: bool = False
    #: Products test each element against an image's border as they gather it, so padding is never stored.
    gathers: bool = False
    #: A scan stacks the directions or heads of each row side by side, so that one direction's rows of all the
    #: steps are evenly spaced, and make a plain matrix.
    directions_inside_rows: bool = False
    #: Reading a size from the data between two kernels costs next to nothing.
    measures_freely: bool = False
    #: The most threads that a processor's code may use.
    threads: int = 1
    #: How many items of a `ChunkScan` a GPU takes at once. It is 0 for an engine that is no GPU.
    blocks: int = 0
    #: The shared memory that each of those has.
    block_bytes: int = 0
    #: These are the machine's, so they hold in inner blocks too.
    integers: Integers = field(default_factory=Integers)
    row_sizes: RowSizes = field(default_factory=RowSizes)
    #: The bytes of the largest filter that `winograd` applies to. The lowering sets it from the graph.
    largest_filter: float = math.inf

    def keeps_narrow(self, *factors: DType) -> bool:
        """Whether the engine takes such factors as they are. It widens them itself where that is better."""
        return self.bfloat16_speedup > 1 and all(dtype is DType.BF16 for dtype in factors)


@dataclass
class Block:
    """A list of steps under construction. Each computes one tensor, or a part of one; fusion joins them
    later.

    If `row_major`, what it stores keeps the order of its axes, as the step form needs. Otherwise a tensor
    takes the layout of the data that it is computed from.
    """

    row_major: bool = False
    options: LoweringOptions = field(default_factory=LoweringOptions)
    steps: list[Step] = field(default_factory=list)
    #: The source nodes being translated.
    sources: frozenset[int] = frozenset()
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    #: In the body of a `ChunkScan`, how many of the chunk's steps are not past the end.
    live_steps: Dim | None = None

    def inner(self, *, row_major: bool = False, options: LoweringOptions | None = None) -> "Block":
        """Makes an empty block for the body of a loop or a branch. Its axes get names of their own."""
        options = replace(
            options or self.options, integers=self.options.integers, row_sizes=self.options.row_sizes
        )
        return Block(row_major, options, [], self.sources, self._numbers)

    def axis(self, extent: Dim, letter: str = "i") -> Symbol:
        return new_axis(f"{letter}{next(self._numbers)}", extent)

    def index(self, shape: Iterable[Dim]) -> Index:
        """Makes an index into a tensor of this shape: a new axis for each dim, or 0 for a dim of 1."""
        return tuple(0 if size == 1 else self.axis(size).dim for size in shape)

    def fill(self, region: Region, view: View) -> None:
        """Adds the kernel that stores `view` in `region`."""
        if view.size != 0:
            index = self.index(view.shape)
            self.add(index, Store(region.buffer, region.offset(index), view.at(index)), view.sources)

    def add(self, index: Index, store: Store, sources: frozenset[int]) -> None:
        self.steps.append(without_divisions(Map(axes_of(index), (store,), sources | self.sources)))

    def scratch(self, view: View | TensorType, order: Sequence[int] | None) -> Region:
        return Region.scratch(view.dtype, view.shape, None if self.row_major else order)

    def stored(self, view: View, order: Sequence[int] | None = None) -> View:
        """Stores `view` in a buffer with its axes in `order`, and gives the view that loads from it.

        An axis along which it only repeats is stored once. What is known now becomes a constant, with no
        kernel.
        """
        if view.size == 0:
            return Region.scratch(view.dtype, view.shape).view
        index = self.index(view.shape)
        value = view.at(index)
        if order is None:
            order = range(len(index)) if self.row_major else layout_of(value, index)
        order = [n for n in order if symbols_of(index[n]) and as_symbol(index[n]) in value.symbols]
        region = Region.scratch(view.dtype, view.shape, order)
        store = Store(region.buffer, region.offset(index), value)
        varying = tuple(index[n] for n in order)
        if (data := precompute(Map(axes_of(varying), (store,)))) is None:
            self.add(varying, store, view.sources)
        else:
            region.buffer.role, region.buffer.data = "constant", data
        return region.view

    def settled(self, view: View) -> View:
        """Gives `view` in a form that costs only a load to read, by storing it if it does arithmetic."""
        return self.stored(view) if view.computes else view

    def strided(self, view: View, order: Sequence[int] | None = None) -> View:
        """Gives `view` as a load with a stride along each axis. If it must be stored for that, then in
        `order`.
        """
        index = self.index(view.shape)
        value = view.at(index)
        if isinstance(value, Load) and strides(value.offset, axes_of(index)) is not None:
            self.sources |= view.sources
            return replace(view, sources=frozenset())
        return self.stored(view, order)

    def has_unit_stride(self, view: View, axis: int) -> bool:
        index = self.index(view.shape)
        value = view.at(index)
        return isinstance(value, Load) and all(
            step_along(value.offset, a) == 1 for a in axes_of([index[axis]])
        )

    def contents(self, view: View) -> Array | None:
        """Gives the elements of `view` if they are known at compile time, and else None."""
        index, region = self.index(view.shape), Region.scratch(view.dtype, view.shape)
        data = precompute(Map(axes_of(index), (Store(region.buffer, region.offset(index), view.at(index)),)))
        return None if data is None else data.reshape([nominal(size) for size in view.shape])

    def layout(self, view: View) -> list[int]:
        index = self.index(view.shape)
        return layout_of(view.at(index), index)


def axes_of(index: Iterable[Dim]) -> tuple[Symbol, ...]:
    """Gives the axes in an index, without the zeros that stand for dims of 1."""
    return tuple(axis for position in index if (axis := as_symbol(position)) is not None)


def bound_index(letter: str, shape: Shape) -> Index:
    """Makes the axes that a sum runs over.

    Sums never nest, so they can all use the same names, which lets equal sums be found.
    """
    return tuple(0 if size == 1 else new_axis(f"{letter}{n}", size).dim for n, size in enumerate(shape))


def layout_of(value: Scalar, index: Index) -> list[int]:
    """Orders the positions in `index` from the coarsest stride to the finest in the main load of `value`."""
    axes = axes_of(index)
    loads = [x for x in walk([value]) if isinstance(x, Load) and x.buffer.role != "constant"]
    if not loads:
        return list(range(len(index)))
    main = max(
        loads, key=lambda x: (nominal(points(a for a in axes if a in x.symbols)), x.buffer.role != "input")
    )
    steps = {
        n: abs(step_along(main.offset, axis)) for n in range(len(index)) for axis in axes_of(index[n : n + 1])
    }
    moving = iter(sorted((n for n, step in steps.items() if step), key=lambda n: -steps[n]))
    order = [next(moving) if steps.get(n) else n for n in range(len(index))]
    # An axis that the load only repeats along keeps its place, unless that would part it from unit stride.
    finest = [n for n in order if steps.get(n)][-1:]
    if finest and any(steps.get(n) for n in range(finest[0] + 1, len(index))):
        return [n for n in order if n != finest[0]] + finest
    return order
