"""Writes the code that brings one stage of a factor into its tile."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from recurro.engines.cuda.implicit.factors import Gathered, ImplicitProduct, parted
from recurro.engines.cuda.maps.runs import WIDEST
from recurro.engines.cuda.scalars import Scalars
from recurro.engines.cuda.writer import index_type, type_name
from recurro.ir.dims import Dim, minimum, provably_nonnegative, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.offsets import points
from recurro.lower.scalar import Load
from recurro.lower.views import converted

#: The chunks of a line.
_CHUNKS = 8


@dataclass(frozen=True)
class TileRows:
    """The rows of a factor that a block takes. `bind` takes the number of one, and how many follow it in a
    chunk, and binds the axes. Past the factor's end, rows are repeated, and their sums are never stored.
    """

    count: int
    bind: Callable[[str, int], None]


class Loader:
    """Making one writes what is the same for all stages. A stage takes a `fetch` and then a `fill`.

    What is not copied passes through the registers of the array `held`, which needs room for `held_chunks`.
    """

    def __init__(
        self,
        scalars: Scalars,
        product: ImplicitProduct,
        factor: Gathered,
        rows: TileRows,
        threads: int,
        held: str,
    ) -> None:
        self._scalars, self._code, self._factor, self._rows = scalars, scalars.code, factor, rows
        self._dtype, self._threads, self._depth = product.dtype, threads, product.stage_depth
        self._chunk, self._step = WIDEST // product.dtype.itemsize, threads // _CHUNKS
        #: How many different rows a thread copies.
        self._count = -(-rows.count // (self._depth if factor.transposed else self._step))
        self._tests = _ranges(factor.valid, [*factor.rows, *factor.depth])
        self._held, self.held_chunks = held, 0 if factor.copied else -(-rows.count * _CHUNKS // threads)
        if factor.copied:
            self._prepare_copies()

    @property
    def tile_type(self) -> str:
        return f"Tile<{type_name(self._dtype)}, {str(self._factor.transposed).lower()}>"

    def fetch(self, stage: str) -> None:
        """Starts to load the thread's elements of the stage of that number, unless they are copied."""
        code, factor = self._code, self._factor
        if factor.copied:
            return
        with self._each_held() as (run, line, chunk):
            code.line(f"{run} = {{}};")
            self._rows.bind(line, 1)
            with code.loop("e", self._chunk, unroll="all") as e:
                inside = self._bind_depth(stage, f"{chunk} * {self._chunk} + {e}")
                inside += [f"({code.index(x)} >= 0)" for x in factor.valid]
                with code.when(*[" & ".join(inside)] * bool(inside)):
                    code.line(f"{run}[{e}] = {self._element()};")

    def fill(self, start: str, stage: str) -> None:
        """Fills the tile at the address `start`."""
        tile = f"{self.tile_type}{{{start}}}"
        if self._factor.copied:
            self._copy(tile, stage)
            return
        with self._each_held() as (run, line, chunk):
            self._code.line(f"{tile}.put<{str(self._factor.nudged).lower()}>({line}, {chunk}, {run});")

    def _prepare_copies(self) -> None:
        """Works out, for each of the thread's rows, the part of each index that the depth does not move."""
        code, factor, load = self._code, self._factor, self._factor.value
        assert isinstance(load, Load)
        self._starts = code.array(f"const {type_name(load.buffer.dtype)}*", "start", self._count)
        self._places = [code.array(index_type(low), "place", self._count) for low, _ in self._tests]
        with code.loop("r", self._count, unroll="all") as r:
            if factor.transposed:
                self._rows.bind(code.let("int", f"{r} * {self._depth} + chunk * {self._chunk}"), self._chunk)
            else:
                self._rows.bind(
                    code.let("int", f"least({r} * {self._step} + line, {self._rows.count - 1})"), 1
                )
            offset = code.index(parted(load.offset, factor.depth)[0])
            code.line(f"{self._starts}[{r}] = pinned({code.pointer(load.buffer)} + {offset});")
            for place, (low, _) in zip(self._places, self._tests, strict=True):
                code.line(f"{place}[{r}] = {code.index(parted(low, factor.depth)[0])};")

    def _copy(self, tile: str, stage: str) -> None:
        code, factor, load = self._code, self._factor, self._factor.value
        assert isinstance(load, Load)
        with code.loop("d", self._depth // self._step if factor.transposed else 1, unroll="all") as d:
            within = f"{d} * {self._step} + line" if factor.transposed else f"chunk * {self._chunk}"
            conditions = self._bind_depth(stage, within)
            count = code.index(self._chunk if factor.left is None else minimum(factor.left, self._chunk))
            with code.loop("r", self._count, unroll="all") as r:
                for place, (low, size) in zip(self._places, self._tests, strict=True):
                    at = f"{place}[{r}] + {code.index(parted(low, factor.depth)[1])}"
                    last = f"wrapping({index_type(low, 0 if size is None else size)}({{}}))".format
                    conditions.append(
                        f"({at} >= 0)" if size is None else f"({last(at)} <= {last(code.index(size))})"
                    )
                line = (
                    f"{r} * {self._depth} + {within}" if factor.transposed else f"{r} * {self._step} + line"
                )
                source = f"{self._starts}[{r}] + {code.index(parted(load.offset, factor.depth)[1])}"
                options = f"{code.is_aligned(load.buffer, self._chunk)}"
                is_ragged = not factor.transposed and self._rows.count % self._step != 0
                with code.when(*[f"{line} < {self._rows.count}"] * is_ragged):
                    inside = " & ".join(conditions) or "true"
                    code.line(f"{tile}.copy<{options}>({line}, chunk, {source}, {inside} ? {count} : 0);")

    @contextlib.contextmanager
    def _each_held(self) -> Iterator[tuple[str, str, str]]:
        """A loop over the thread's chunks, which gives the registers, the line and the place of each."""
        code, lines, threads = self._code, self._rows.count, self._threads
        with code.loop("r", self.held_chunks, unroll="all") as r:
            if self._factor.along == "depth":
                line, chunk = f"{r} * {self._step} + line", "chunk"
            elif threads % lines == 0:
                line, chunk = f"threadIdx.x % {lines}", f"threadIdx.x / {lines} + {r} * {threads // lines}"
            else:
                line, chunk = (f"({r} * {threads} + threadIdx.x) {sign} {lines}" for sign in "%/")
            line, chunk = code.let("int", line), code.let("int", chunk)
            is_ragged = lines * _CHUNKS % threads != 0
            with code.when(*[f"{line} < {lines} && {chunk} < {_CHUNKS}"] * is_ragged):
                yield f"{self._held}[{r}]", line, chunk

    def _element(self) -> str:
        code, value = self._code, self._factor.value
        if isinstance(value, Load) and value.buffer.dtype is self._dtype:
            return f"{code.pointer(value.buffer)}[{code.index(value.offset)}]"
        return f"convert<{type_name(self._dtype)}>({self._scalars(converted(value, DType.F32))})"

    def _bind_depth(self, stage: str, within: str) -> list[str]:
        """Binds the axes of the depth, and gives the condition, if any, that they are within their bounds."""
        code, depth = self._code, points(self._factor.depth)
        k = code.let("auto", f"{index_type(depth)}({stage}) * {self._depth} + {within}", "k")
        code.bind_flat(self._factor.depth, k)
        return [] if depth % self._depth == 0 else [f"({k} < {code.index(depth)})"]


def _ranges(valid: Sequence[Dim], axes: Sequence[object]) -> list[tuple[Dim, Dim | None]]:
    """Pairs the conditions that keep one index from 0 to some last value, which one comparison can test."""
    found: list[tuple[Dim, Dim | None]] = []
    left = list(valid)
    while left:
        low = left.pop(0)
        highs = (x for x in left if symbols_of(x + low).isdisjoint(axes) and provably_nonnegative(x + low))
        if (high := next(highs, None)) is not None:
            left.remove(high)
        found.append((low, None if high is None else high + low))
    return found
