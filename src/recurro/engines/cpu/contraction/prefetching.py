"""Has the products of one chunk of steps prefetch the memory that the next chunk will copy in and out.

A chunk's rows lie far apart, in short runs, which the processor's own prefetcher does not foresee. The copies
would wait for memory, which then idles while the products run.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from recurro.engines.cpu.contraction.schedule import Tiling
from recurro.engines.cpu.kernel.accesses import Accesses
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.llvm.indexes import quotient
from recurro.engines.cpu.llvm.writer import Index
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim, Symbol, bounds, maximum, product, substitute, symbols_of, total
from recurro.lower.kernels import Contraction, Loop, Map, Step, accesses_of, loaded, stored, with_loops
from recurro.lower.offsets import flat, nominal, points, strides, unravel
from recurro.lower.scalar import Buffer, Fold, Let, Load, extent, new_axis, walk

#: The bytes that one prefetch brings.
_LINE = 64
#: Up to so many lines are asked for at once. Spread over a loop, each would be asked for again and again.
_BURST = 8


@dataclass(frozen=True)
class Lines:
    """Some lines of the cache. `load` has an element of each, by its `number`."""

    number: Symbol
    load: Load

    @property
    def count(self) -> int:
        return bounds(extent(self.number))[1]

    def prefetch(self, frame: Frame, done: Index, steps: int, whole: int) -> None:
        """Asks for the share of so many `steps`, which follow those that are `done` of the `whole`."""
        code, buffer = frame.code, self.load.buffer
        first = quotient(code, done * -(-(self.count << 16) // whole), 1 << 16)
        for n in range(-(-steps * self.count // whole)):
            point = Point({self.number: first + n})
            code.prefetch(
                Accesses(frame).address(frame.pointer(buffer), buffer.dtype, self.load.offset, point)
            )


@dataclass(frozen=True, eq=False)
class PrefetchingContraction(Contraction):
    """A contraction of fixed sizes, whose tiles prefetch the lines `ahead` at an even pace."""

    ahead: tuple[Lines, ...] = field(kw_only=True)

    def prefetch(
        self, frame: Frame, tiling: Tiling, place: Point, panel: Index, tile: Index, n: int
    ) -> Callable[[Index, int], None]:
        """Asks for the small shares of a tile's product number `n`. What it gives asks for the large ones a
        few steps at a time, and is the `beside` of the product's reader."""
        batch = [axis for axis in self.batch if not frame.binds(axis)]
        depths = [nominal(points(term.axes)) for term in self.products]
        tiles, panels = (
            -(-nominal(points(self.rows)) // tiling.height),
            nominal(tiling.panels(extent(self.unit))),
        )
        turn = tile * panels + panel if tiling.block == 1 else panel * tiles + tile
        turn += Accesses(frame).index(flat(batch), place) * panels * tiles
        done, whole = (
            turn * sum(depths) + sum(depths[:n]),
            nominal(points(batch)) * panels * tiles * sum(depths),
        )
        large = [x for x in self.ahead if x.count * depths[n] > _BURST * whole]
        for lines in (x for x in self.ahead if x not in large):
            lines.prefetch(frame, done, depths[n], whole)

        def beside(first: Index, count: int) -> None:
            for lines in large:
                lines.prefetch(frame, done + first, count, whole)

        return beside


def with_prefetching(steps: Sequence[Step], target: Target) -> Sequence[Step]:
    def changed(loop: Loop) -> Loop:
        if loop.kind != "items" or loop.chunk is None:
            return loop
        item, own = loop.chunk.first, set(loaded(loop)).intersection(stored(loop))
        return _with_next(loop, {item: item.dim + 1}, own, target)

    return with_loops(steps, changed)


def _with_next(loop: Loop, after: Mapping[Symbol, Dim], own: Container[Buffer], target: Target) -> Loop:
    """`after` gives the counters of the loop's next pass. An inner loop starts again in that one."""
    steps = list(loop.steps)
    for n, inner in enumerate(steps):
        if isinstance(inner, Loop) and inner.kind == "chunks":
            following = inner.counter.dim + 1
            is_last = maximum(following - inner.counter.high, 0)
            outer = {x: x.dim + is_last * (value - x.dim) for x, value in after.items()}
            steps[n] = _with_next(inner, {**outer, inner.counter: following * (1 - is_last)}, own, target)
    maps = [x for x in steps if isinstance(x, Map)]
    return replace(loop, steps=prefetching(steps, maps, after, target, own))


def prefetching(
    steps: Sequence[Step],
    maps: Iterable[Map],
    after: Mapping[Symbol, Dim],
    target: Target,
    cached: Container[Buffer] = (),
) -> tuple[Step, ...]:
    """The steps, whose products prefetch what the `maps` touch once their symbols have the values `after`."""
    work = {x: size for x in steps if type(x) is Contraction and isinstance(size := _work(x), int)}
    shares: dict[Step, list[Lines]] = {}
    wanted = dict.fromkeys(x for kernel in maps for x in _lines_of(kernel, after, target))
    fitting = [x for x in wanted if x.load.buffer not in cached and x.count * _LINE <= target.l2_bytes // 4]
    for lines in sorted(fitting, key=lambda x: -x.count) if work else ():
        host = min(work, key=lambda x: sum(y.count for y in (lines, *shares.get(x, ()))) / work[x])
        shares.setdefault(host, []).append(lines)
    return tuple(
        PrefetchingContraction(**vars(x), ahead=tuple(shares[x])) if x in shares else x for x in steps
    )


def _work(kernel: Contraction) -> Dim:
    depth = total(points(term.axes) * len(term.weights) for term in kernel.products)
    return points((*kernel.batch, *kernel.rows, kernel.unit)) * depth


def _lines_of(kernel: Map, after: Mapping[Symbol, Dim], target: Target) -> Iterator[Lines]:
    """Those that it will touch in the next pass, of each buffer that is too large to be cached anyway."""
    scalars = walk(kernel.scalars)
    inner = {symbol for store in kernel.stores for symbol, _ in store.indices}
    inner.update(x.symbol for x in scalars if isinstance(x, Let))
    inner.update(axis for x in scalars if isinstance(x, Fold) for axis in x.axes)
    for x in accesses_of(kernel):
        axes, size = [a for a in kernel.axes if a in symbols_of(x.offset)], x.buffer.dtype.itemsize
        used, steps = symbols_of(x.offset), strides(x.offset, axes)
        is_small = bounds(x.buffer.size)[1] * size <= target.l2_bytes // 8
        if is_small or steps is None or used.isdisjoint(after) or not used.isdisjoint(inner):
            continue
        spans = [_span(bounds(extent(axis))[1], step, size) for axis, step in zip(axes, steps, strict=True)]
        number = new_axis("line", product(count for count, _ in spans))
        index = unravel(number.dim, [count for count, _ in spans])
        first = substitute(substitute(x.offset, dict.fromkeys(axes, 0)), after)
        offset = first + total(n * gap for n, (_, gap) in zip(index, spans, strict=True))
        yield Lines(number, Load(x.buffer, offset))


def _span(count: int, step: Dim, size: int) -> tuple[int, Dim]:
    """How many lines hold so many elements of `size` bytes, a `step` apart, and how far apart those lie.

    A run may start anywhere in a line, and so reach into one more.
    """
    if isinstance(step, int) and 0 < step * size < _LINE:
        return -(-(count - 1) * step * size // _LINE) + 1, _LINE // size
    return count, step
