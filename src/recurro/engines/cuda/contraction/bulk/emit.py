"""Writes the kernel of a bulk product.

A block takes tiles in turn. Two of its threads copy their stages to a ring in shared memory, and one or two
groups of warps multiply them. Each thread of those ends with all the sums of a few units, and does their
pointwise work from its registers, while the next tile's stages arrive.

The kernel starts early. Weights that the kernel before it cannot have written are copied before the wait.
"""

import contextlib
from collections.abc import Iterator

from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.contraction.bulk.pointwise import Arrays, BulkEpilogue
from recurro.engines.cuda.contraction.bulk.schedule import GROUP_THREADS, REGISTERS, BulkBlocking
from recurro.engines.cuda.contraction.bulk.split_sums import multiply_split
from recurro.engines.cuda.contraction.bulk.writer import SIDES, BulkProduct, BulkWriter, Side
from recurro.engines.cuda.jobs import Generated
from recurro.engines.cuda.writer import index_type
from recurro.ir.dims import ceil_divide, minimum
from recurro.ir.dtype import DType
from recurro.lower.offsets import points
from recurro.runtime.cuda.commands import Geometry

_COPYING_REGISTERS = 40


def generate_bulk(product: BulkProduct, blocking: BulkBlocking, context: CudaContext) -> Generated:
    emitter, shape = _Emitter(product, blocking, context), product.shape
    threads = emitter.write()
    kind = "float32 in parts" if shape.split else "tf32" if shape.dtype is DType.F32 else shape.dtype
    parts = f", the depth in {blocking.parts} parts" * (blocking.parts > 1)
    note = f"bulk tiles of {blocking.rows} rows by {blocking.units} units, {kind} on tensor cores{parts}"
    geometry = Geometry(threads, blocking.shared_bytes(shape), blocking.cluster, early=True)
    # The parts of a tile meet in the memory of the ring, which then takes no other tile.
    tiles = emitter.tiles
    clusters = tiles if blocking.parts > 1 else minimum(tiles, blocking.resident(context.target))
    return emitter.code.finish("contraction", ["bulk"], geometry, clusters * blocking.cluster, note)


class _Emitter(BulkWriter):
    def __init__(self, product: BulkProduct, blocking: BulkBlocking, context: CudaContext) -> None:
        super().__init__(product, blocking, context)
        self._down, self._across = map(ceil_divide, (self.rows, self.units), blocking.span)
        self.tiles = points(self.kernel.batch) * self._down * self._across

    def write(self) -> int:
        """Writes the kernel's body, and gives the number of its threads."""
        shape, blocking, code = self.shape, self.blocking, self.code
        sizes = f"{blocking.slots}, {blocking.rows}, {blocking.units * shape.widest}"
        code.line(f"Ring<{sizes}, Side::{blocking.common}> ring{{{{fault}}}};")
        code.line("ring.init();")
        if blocking.parts > 1:
            own = blocking.own_units
            code.line(f"const Meeting<{blocking.parts}, {blocking.threads}> meeting{{ring.room}};")
            units = f"least<int>({own}, {blocking.units} - blockIdx.x % {blocking.parts} * {own})"
            code.line(f"meeting.init({shape.sums} * {units});")
        code.line("meet_cluster_after_init();" if blocking.cluster > 1 else "__syncthreads();")
        # Two groups need more registers than a third would leave them.
        lends = blocking.threads > GROUP_THREADS
        with code.when(f"threadIdx.x >= {blocking.threads}"):
            code.line(f"keep_registers<{_COPYING_REGISTERS}>();" * lends)
            for n, side in enumerate(SIDES):
                with code.when(f"threadIdx.x == {blocking.threads + 32 * n}"):
                    self._copy(side)
        with code.block("else"):
            code.line(f"take_registers<{REGISTERS}>();" * lends)
            code.line("wait_for_earlier_kernels();")
            with self._each_tile():
                pointwise, arrays = BulkEpilogue(self), self._multiply()
                pointwise.store(self._add_parts(arrays) if blocking.parts > 1 else arrays)
        return blocking.threads + (GROUP_THREADS if lends else 32 * len(SIDES))

    @contextlib.contextmanager
    def _each_tile(self) -> Iterator[None]:
        blocking, code = self.blocking, self.code
        first, step = f"blockIdx.x / {blocking.cluster}", f"gridDim.x / {blocking.cluster}"
        with code.loop("tile", self.tiles, first, step) as tile:
            code.line(f"const TilePlace place({tile}, {code.index(self._down)}, {code.index(self._across)});")
            code.bind_flat(self.kernel.batch, "place.matrix")
            for name, size, place, each, span in (
                ("first_row", self.rows, "place.down", blocking.rows, blocking.span[0]),
                ("first_unit", self.units, "place.across", blocking.units, blocking.span[1]),
            ):
                own = f"{index_type(size)}({place}) * {span} + int(blockIdx.x % {span // each}) * {each}"
                code.line(f"const auto {name} = {own};")
            yield

    def _copy(self, side: Side) -> None:
        """Odd steps take their stages backwards, and so begin with the weights that L2 still has."""
        code, step, terms = self.code, self.product.step, self.product.terms
        if side == "operand" or any(x.weights.buffer.role != "constant" for x in terms):
            code.line(f"if ({code.index(step)} == 0) " * (side == "weights") + "wait_for_earlier_kernels();")
        with self._each_tile():
            for term in terms:
                (first, count), (factor, line, most) = self.stages(term), self.lines(term, side)
                start = f"{code.pointer(factor.buffer)} + {code.index(factor.start)}"
                lines = f"Lines({start}, {code.index(factor.order.lines)}, {line}, {most}, {first})"
                code.line(f"ring.fill<Side::{side}>({lines}, {count}, {code.index(step % 2)});")
        code.line("ring.drain();" * (side == self.blocking.common))

    def _multiply(self) -> Arrays:
        arrays, code = Arrays(), self.code
        for term in self.product.terms:
            if self.shape.split:
                sums = multiply_split(self, term)
                if arrays.setdefault(term.numbers, sums) != sums:
                    code.line(f"{arrays[term.numbers]}.add({sums});")
                continue
            if term.numbers not in arrays:
                arrays[term.numbers] = self.new_sums(len(term.numbers) * self.blocking.units)
            code.line(f"ring.multiply({arrays[term.numbers]}, {self.stages(term)[1]});")
        return arrays

    def _add_parts(self, arrays: Arrays) -> Arrays:
        code, first, calls = self.code, 0, []
        own = {gates: self.new_sums(len(gates) * self.blocking.own_units) for gates in arrays}
        code.line("meeting.wait_for_room(ring);")
        for gates, sums in arrays.items():
            columns = len(gates) * self.blocking.own_units
            code.line(f"meeting.send<{first}, {columns}>({sums});")
            calls.append(f"meeting.add<{first}>({own[gates]});")
            first += columns
        for statement in ("meeting.wait_for_parts(ring);", *calls):
            code.line(statement)
        return own
