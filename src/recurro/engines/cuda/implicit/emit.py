"""Writes the kernel of an implicit product.

A block sums a tile of rows by units, with all their gates. It goes through the depth in stages, each of which
is loaded some stages ahead of its products. The sums then pass through shared memory, so that each thread has
neighbouring units of one row for the pointwise work, whichever way they were multiplied.

The parts of a split product would turn an infinity into NaN. So a block with a sum that is not finite starts
again, with multiply-adds.
"""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple, TypeAlias

from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.implicit.factors import LINE, GateTerm, ImplicitProduct
from recurro.engines.cuda.implicit.loads import Loader, TileRows
from recurro.engines.cuda.implicit.schedule import Blocking
from recurro.engines.cuda.jobs import Generated
from recurro.engines.cuda.maps.runs import WIDEST, RunPlace, Runs, crossing
from recurro.engines.cuda.scalars import Scalars
from recurro.engines.cuda.writer import CudaWriter, index_type, type_name
from recurro.ir.dims import Dim, Symbol, ceil_divide, minimum, total
from recurro.lower.offsets import is_multiple, points
from recurro.lower.scalar import extent, walk
from recurro.runtime.cuda.commands import Geometry

#: The slices of a stage, each of which is the depth of one instruction of the tensor cores.
_SLICES = 4
#: The most code that is unrolled, so that a thread has several loads under way in the pointwise work.
_UNROLLED_SCALARS = 400
_HELD = ("held_operand", "held_weights")

_Pair: TypeAlias = tuple[Loader, Loader]


class _Factors(NamedTuple):
    """How a warp adds one stage of a term: to `columns` of fragments from `first` on, from `tiles`."""

    first: int
    columns: int
    slices: int
    tiles: str

    def addition(self, by: str) -> str:
        return f"sums.add_by_{by}<{self.first}, {self.columns}, {self.slices}>({self.tiles});"


def generate_implicit(
    product: ImplicitProduct, blocking: Blocking, part: Symbol, context: CudaContext
) -> Generated:
    """The kernel's stores may depend on `part`, which numbers the parts of the depth."""
    return _Emitter(product, blocking, part, context).generate()


class _Emitter:
    def __init__(
        self, product: ImplicitProduct, blocking: Blocking, part: Symbol, context: CudaContext
    ) -> None:
        self.product, self.kernel, self.blocking, self.part = product, product.kernel, blocking, part
        self.code = CudaWriter()
        self.scalars = Scalars(self.code, context.checks, namespaces=context.namespaces)
        self.rows, self.units = points(product.rows), extent(self.kernel.unit)
        lines = blocking.stage_lines(product)
        self.weights_at, self.stage_bytes = LINE * lines[0], LINE * sum(lines)

    def generate(self) -> Generated:
        product, blocking, code = self.product, self.blocking, self.code
        down, across = (
            ceil_divide(self.rows, blocking.tile_rows),
            ceil_divide(self.units, blocking.tile_units),
        )
        code.line(f"const u32 blocks_across = {code.index(across)}, blocks_down = {code.index(down)};")
        unit_block = f"{index_type(self.units)}(blockIdx.x % blocks_across)"
        code.line(f"const auto first_unit = {unit_block} * {blocking.tile_units};")
        row_block = f"{index_type(self.rows)}(blockIdx.x / blocks_across % blocks_down)"
        code.line(f"const auto first_row = {row_block} * {blocking.tile_rows};")
        code.bind_flat((self.part, *self.kernel.batch), "(blockIdx.x / blocks_across / blocks_down)")
        code.line("const int line = threadIdx.x / 8, chunk = threadIdx.x % 8, warp = threadIdx.x / 32;")
        code.line(
            f"const int down = warp % {blocking.down}, across = warp / {blocking.down} % {blocking.across};"
        )
        code.line("const u32 room = aligned_shared_memory();")
        columns = len(product.gates) * blocking.units
        code.line(f"Sums<{type_name(product.dtype)}, {blocking.rows // 16}, {columns // 8}> sums;")
        self._multiply()
        self._store()

        kind = "float32 in parts" if product.split else "tf32" if product.tf32 else product.dtype
        cores = f", {kind} on tensor cores" * product.is_on_cores
        parts = f", the depth in {blocking.parts} parts" * (blocking.parts > 1)
        note = f"tiles of {blocking.tile_rows} rows by {blocking.tile_units} units{cores}{parts}"
        geometry = Geometry(blocking.threads, blocking.shared_bytes(product))
        blocks = points((self.part, *self.kernel.batch)) * down * across
        return code.finish("contraction", ["implicit"], geometry, blocks, note, blocking.resident)

    def _multiply(self) -> None:
        """The terms' stages are numbered through, so that loads run ahead from one into the next."""
        product, blocking, code = self.product, self.blocking, self.code
        edges = list(accumulate(map(product.stages, product.terms), initial=total(())))
        each = code.index(ceil_divide(edges[-1], blocking.parts))
        code.line(f"const int first = {code.index(self.part.dim) if blocking.parts > 1 else 0} * {each};")
        code.line(f"const int end = least<int>(first + {each}, {code.index(edges[-1])});")
        loaders = list(map(self._loaders, product.terms))
        for held, side in zip(_HELD, zip(*loaders, strict=True), strict=True):
            count, chunk = max(x.held_chunks for x in side), WIDEST // product.dtype.itemsize
            code.line(f"Run<{type_name(product.dtype)}, {chunk}> {held}[{max(count, 1)}];")
        with self._function("fetch", "int stage"):
            for (operand, weights), stage in self._by_stage(loaders, edges):
                operand.fetch(stage)
                weights.fetch(stage)
        with self._function("fill", "int stage, u32 slot"):
            for (operand, weights), stage in self._by_stage(loaders, edges):
                operand.fill("slot", stage)
                weights.fill(f"slot + {self.weights_at}", stage)
            code.line("commit_copies();")
        with code.loop("s", blocking.stages - 1) as s:
            code.line(f"fetch_stage(first + {s});")
            code.line(f"fill_stage(first + {s}, room + {s} * {self.stage_bytes});")
        code.line(f"u32 slot = room, spare = room + {(blocking.stages - 1) * self.stage_bytes};")
        code.line("int stage = first;")
        if lines := blocking.low_lines(product):
            code.line(f"const u32 lows = room + {blocking.stages * self.stage_bytes};")
            with self._function("split", "int stage, u32 slot"):
                code.line(f"wait_for_copies<{blocking.stages - 2}>();")
                low = f"lows + stage % 2 * {lines * LINE}"
                code.line(f"store_low_parts<{lines}, {blocking.threads}>({low}, slot + {self.weights_at});")
            code.line("split_stage(first, room);")
        factors = [self._factors(term, *pair) for term, pair in zip(product.terms, loaders, strict=True)]
        runs = [(x, edges[list(alike)[-1][0]]) for x, alike in groupby(enumerate(factors, 1), lambda x: x[1])]
        for run in runs:
            self._stages(*run)
        if product.split:
            self._multiply_again(runs)

    def _multiply_again(self, runs: Sequence[tuple[_Factors, Dim]]) -> None:
        code = self.code
        with code.when("!__syncthreads_and(sums.is_finite())"):
            code.line("sums = {}, slot = room;")
            code.line("#pragma unroll 1")
            with code.block("for (stage = first; stage < end; stage++)"):
                for statement in ("fetch_stage(stage)", "fill_stage(stage, slot)", "wait_for_copies()"):
                    code.line(f"{statement};")
                code.line("__syncthreads();")
                for n, (factors, end) in enumerate(runs):
                    with code.block(f"{'else ' * (n > 0)}if (stage < {code.index(end)})"):
                        code.line(factors.addition("threads"))
                code.line("__syncthreads();")

    @contextlib.contextmanager
    def _function(self, verb: str, parameters: str) -> Iterator[None]:
        with self.code.block(f"const auto {verb}_stage = [&]({parameters}) __attribute__((always_inline))"):
            yield
        self.code.line(";")

    def _by_stage(self, loaders: Sequence[_Pair], edges: Sequence[Dim]) -> Iterator[tuple[_Pair, str]]:
        """Opens a branch for each term, and gives its loaders and the number of the stage within it."""
        code = self.code
        for n, pair in enumerate(loaders):
            last = "end" if n == len(loaders) - 1 else f"least<int>(end, {code.index(edges[n + 1])})"
            with code.block(f"{'else ' * (n > 0)}if (stage < {last})"):
                yield pair, f"stage - {code.index(edges[n])}"

    def _stages(self, factors: _Factors, end: Dim) -> None:
        """A stage's products hide the wait for what is fetched. Those of groups also hide the filling."""
        blocking, code = self.blocking, self.code
        ahead, by_groups = f"stage + {blocking.stages - 1}", blocking.by == "groups"
        code.line("#pragma unroll 1")
        with code.block(f"for (; stage < least<int>(end, {code.index(end)}); stage++)"):
            code.line(f"wait_for_copies<{blocking.stages - 2}>();")
            if by_groups:
                code.line("publish_to_groups();")
            code.line("__syncthreads();")
            code.line(f"fetch_stage({ahead});")
            last = f"room + {(blocking.stages - 1) * self.stage_bytes}"
            code.line(f"const u32 next = slot == {last} ? room : slot + {self.stage_bytes};")
            if self.product.split:
                self._split_stage(factors, ahead)
            else:
                code.line(factors.addition(blocking.by))
                code.line(f"fill_stage({ahead}, spare);")
                if by_groups:
                    code.line("sums.wait_for_groups();")
            code.line("spare = slot, slot = next;")

    def _split_stage(self, factors: _Factors, ahead: str) -> None:
        """Two groups take turns: while one multiplies, the other prepares its share of the later stages."""
        blocking, code = self.blocking, self.code
        prepare = f"fill_stage({ahead}, spare), split_stage(stage + 1, next);"
        takes_turns = blocking.down > 4
        if takes_turns:
            code.line(f"if (warp >= 4) {prepare}")
        code.line(f"Sums<f32, {blocking.rows // 16}, {factors.columns}> part;")
        low = f"lows + stage % 2 * {blocking.low_lines(self.product) * LINE}"
        code.line(f"part.start_split_by_groups<{factors.slices}>({factors.tiles}, {low});")
        code.line(f"if (warp < 4) {prepare}" if takes_turns else prepare)
        code.line(f"sums.add_split_stage<{factors.first}>(part);")

    def _factors(self, term: GateTerm, operand: Loader, weights: Loader) -> _Factors:
        blocking, depth = self.blocking, points(term.operand.depth)
        slices = (
            min(-(-depth * _SLICES // self.product.stage_depth), _SLICES)
            if isinstance(depth, int)
            else _SLICES
        )
        first, count = (n * blocking.units for n in (term.gates.start, len(term.gates)))
        left = f"{operand.tile_type}{{slot}}, down * {blocking.rows}"
        right = f"{weights.tile_type}{{slot + {self.weights_at}}}, across * {count}"
        return _Factors(first // 8, count // 8, slices, f"{left}, {right}")

    def _loaders(self, term: GateTerm) -> _Pair:
        blocking, code, gates = self.blocking, self.code, len(term.gates)

        def bind_row(row: str, run: int) -> None:
            code.bind_flat(self.product.rows, code.within(f"first_row + {row}", self.rows, run))

        def bind_column(column: str, run: int) -> None:
            """Each warp's units lie together, gate after gate."""
            gate, unit = term.weights.rows
            units, number = blocking.units, f"u32({column})"
            code.bind(gate, f"{number} / {units} % {gates}")
            own = f"first_unit + int({number} / {gates * units} * {units} + {number} % {units})"
            code.bind(unit, code.within(own, self.units, run))

        rows, columns = (
            TileRows(blocking.tile_rows, bind_row),
            TileRows(gates * blocking.tile_units, bind_column),
        )
        return (
            Loader(self.scalars, self.product, term.operand, rows, blocking.threads, _HELD[0]),
            Loader(self.scalars, self.product, term.weights, columns, blocking.threads, _HELD[1]),
        )

    def _store(self) -> None:
        kernel, blocking, code = self.kernel, self.blocking, self.code
        pitch, tile_rows = blocking.pitch(self.product), blocking.tile_rows
        code.line("f32* const totals = (f32*)at_shared(room);")
        code.line("__syncthreads();")
        corner = f"totals + down * {blocking.rows * pitch} + across * {blocking.units}"
        code.line(f"sums.store<{pitch}, {blocking.units}, {blocking.tile_units}>({corner});")
        code.line("__syncthreads();")

        width = next(n for n in (4, 2, 1) if is_multiple(self.units, n))
        runs = blocking.tile_units // width
        lanes = min(runs, 4) if crossing(kernel.stores, (*kernel.rows, kernel.unit)) else runs
        each = tile_rows * runs // blocking.threads
        affordable = _UNROLLED_SCALARS // (width * len(walk(x.value for x in kernel.stores)))
        count = next(n for n in (4, 2, 1) if each % n == 0 and (n <= affordable or n == 1))

        def locate(n: str) -> RunPlace:
            number = code.let("u32", f"({batch} * {count} + {n}) * {blocking.threads} + threadIdx.x")
            row = code.let("int", f"{number} / {lanes} % {tile_rows}")
            unit = code.let(
                "int", f"({number} / {lanes * tile_rows} * {lanes} + {number} % {lanes}) * {width}"
            )
            code.bind_flat(self.product.rows, code.within(f"first_row + {row}", self.rows, 1))
            lengthened = [(a, b) for a, b in zip(kernel.rows, self.product.rows, strict=True) if a != b]
            for axis, longer in lengthened:
                code.bind(axis, code.index(minimum(longer.dim, axis.high)))
            sums = {number: code.array(f"Run<f32, {width}>", "total") for number in self.product.gates}
            for gate, run in enumerate(sums.values()):
                code.line(
                    f"{run}.load(totals + {row} * {pitch} + {gate * blocking.tile_units} + {unit}, true);"
                )
            inside = [
                f"first_row + {row} < {code.index(self.rows)}",
                f"first_unit + {unit} < {code.index(self.units)}",
            ]
            inside += (f"{code.index(longer.dim)} <= {axis.high}" for axis, longer in lengthened)
            return RunPlace(code.within(f"first_unit + {unit}", self.units, width), inside, sums)

        with code.loop("b", each // count) as batch:
            Runs(self.scalars, kernel.stores, kernel.unit, width, count).write(locate)
