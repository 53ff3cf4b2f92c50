"""The tiled kernel of a contraction, which reads its operands by their index maps and fuses its epilogue."""

from dataclasses import dataclass, replace

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.jobs import Generated
from recurro.engines.cuda.scalars import Scalars
from recurro.engines.cuda.writer import CudaWriter, index_type, type_name
from recurro.ir.dims import ceil_divide
from recurro.lower.kernels import Contraction, Product, sums_of
from recurro.lower.offsets import points
from recurro.lower.scalar import extent
from recurro.lower.views import converted
from recurro.runtime.cuda.commands import Geometry, GpuTarget

#: `SIDE` of tiles.cuh: a block is this many threads across and down, and takes this much depth at a time.
_SIDE = 16


@dataclass(frozen=True)
class ThreadTile:
    """The rows and units that one thread sums."""

    rows: int
    units: int


#: From the largest to the smallest.
_TILES = [ThreadTile(*x) for x in ((8, 4), (4, 4), (8, 2), (4, 2), (4, 1), (2, 2), (2, 1))]


def choose_tiling(kernel: Contraction, target: GpuTarget) -> ThreadTile:
    """The largest tile that is not mostly padding, and that leaves enough blocks to fill the GPU."""
    batch, rows, units = (typical(points(axes)) for axes in (kernel.batch, kernel.rows, [kernel.unit]))
    gates = len(sums_of(kernel.scalars))
    for tiling in _TILES:
        down, across = -(-rows // (_SIDE * tiling.rows)), -(-units // (_SIDE * tiling.units))
        is_padding = tiling.units > 1 and across * _SIDE * tiling.units > 1.4 * units
        fits = (tiling.units * gates <= 4 or tiling.units == 1) and rows >= _SIDE * tiling.rows
        if fits and not is_padding and batch * down * across >= target.processors:
            return tiling
    return ThreadTile(1, 1)


def generate_tiles(kernel: Contraction, tiling: ThreadTile, context: CudaContext) -> Generated:
    return _Emitter(kernel, tiling, context).generate()


class _Emitter:
    def __init__(self, kernel: Contraction, tiling: ThreadTile, context: CudaContext) -> None:
        self.kernel, self.tiling, self.code = kernel, tiling, CudaWriter()
        self.scalars = Scalars(self.code, context.checks, namespaces=context.namespaces)
        self.dtypes = {total.number: total.dtype for total in sums_of(kernel.scalars)}
        self.shared_bytes = 0

    def generate(self) -> Generated:
        kernel, tiling, code = self.kernel, self.tiling, self.code
        rows, units = points(kernel.rows), extent(kernel.unit)
        down, across = ceil_divide(rows, _SIDE * tiling.rows), ceil_divide(units, _SIDE * tiling.units)
        code.line("const int across = threadIdx.x % SIDE, down = threadIdx.x / SIDE;")
        code.line(f"const u32 blocks_across = {code.index(across)}, blocks_down = {code.index(down)};")
        unit_block = f"{index_type(units)}(blockIdx.x % blocks_across)"
        code.line(f"const auto first_unit = {unit_block} * SIDE * {tiling.units};")
        row_block = f"{index_type(rows)}(blockIdx.x / blocks_across % blocks_down)"
        code.line(f"const auto first_row = {row_block} * SIDE * {tiling.rows};")
        code.bind_flat(kernel.batch, "(blockIdx.x / blocks_across / blocks_down)")
        sums = [self._multiply(product) for product in kernel.products]

        with code.loop("r", tiling.rows, unroll="all") as r, code.loop("u", tiling.units, unroll="all") as u:
            row, unit = f"(first_row + down * {tiling.rows} + {r})", f"first_unit + {u} * SIDE + across"
            with code.when(f"{row} < {code.index(rows)}", f"{unit} < {code.index(units)}"):
                code.bind_flat(kernel.rows, row)
                code.bind(kernel.unit, unit)
                terms: dict[int, list[str]] = {number: [] for number in self.dtypes}
                for name, product in zip(sums, kernel.products, strict=True):
                    for gate, number in enumerate(product.weights):
                        terms[number].append(f"{name}[{r}][{u} * {len(product.weights)} + {gate}]")
                totals = {number: " + ".join(parts) or "0" for number, parts in terms.items()}
                replace(self.scalars, sums=totals).store(kernel.stores)

        note = f"tiles of {_SIDE * tiling.rows} rows by {_SIDE * tiling.units} units"
        geometry = Geometry(_SIDE * _SIDE, self.shared_bytes)
        return code.finish("contraction", ["tiles"], geometry, points(kernel.batch) * down * across, note)

    def _multiply(self, product: Product) -> str:
        """Each slice is loaded into registers while the one before it is multiplied."""
        code, rows, depth = self.code, self.tiling.rows, points(product.axes)
        dtype, columns = self.dtypes[next(iter(product.weights))], self.tiling.units * len(product.weights)
        ctype, tile = type_name(dtype), code.name("tile")
        self.shared_bytes = max(self.shared_bytes, _SIDE * (_SIDE * (rows + columns) + 4) * dtype.itemsize)
        sums = code.array(ctype, "sums", rows, columns, zeroed=True)
        code.line(f"auto& {tile} = *(Tile<{ctype}, {rows}, {columns}>*)shared_memory();")
        with code.loop("k", depth + _SIDE, step=_SIDE) as first:
            operands = code.array(ctype, "operands", rows, zeroed=True)
            weights = code.array(ctype, "weights", columns, zeroed=True)
            self._load_operands(product, f"({first} + across)", operands)
            self._load_weights(product, f"({first} + down)", weights)
            code.line(f"if ({first} > 0) {tile}.add_to({sums}, across, down);")
            code.line("__syncthreads();")
            with code.loop("r", rows, unroll="all") as r:
                code.line(f"{tile}.operand[across][{r} * SIDE + down] = {operands}[{r}];")
            with code.loop("c", columns, unroll="all") as c:
                code.line(f"{tile}.weights[down][across][{c}] = {weights}[{c}];")
            code.line("__syncthreads();")
        return sums

    def _load_operands(self, product: Product, k: str, into: str) -> None:
        code, dtype = self.code, self.dtypes[next(iter(product.weights))]
        with code.when(f"{k} < {code.index(points(product.axes))}"):
            code.bind_flat(product.axes, k)
            with code.loop("r", self.tiling.rows, unroll="all") as r:
                rows = points(self.kernel.rows)
                last = f"{code.index(rows)} - 1"
                row = code.let("auto", f"least<{index_type(rows)}>(first_row + {r} * SIDE + down, {last})")
                code.bind_flat(self.kernel.rows, row)
                with self.scalars.where(product.valid):
                    code.line(f"{into}[{r}] = {self.scalars(converted(product.operand, dtype))};")

    def _load_weights(self, product: Product, k: str, into: str) -> None:
        code, unit = self.code, self.kernel.unit
        with code.when(f"{k} < {code.index(points(product.axes))}"):
            code.bind_flat(product.axes, k)
            with code.loop("u", self.tiling.units, unroll="all") as u:
                wanted = f"first_unit + {u} * SIDE + across"
                code.bind(unit, f"least<{index_type(unit.dim)}>({wanted}, {code.index(unit.high)})")
                for gate, (number, weight) in enumerate(product.weights.items()):
                    value = self.scalars(converted(weight, self.dtypes[number]))
                    code.line(f"{into}[{u} * {len(product.weights)} + {gate}] = {value};")
