"""Schedules and writes a contraction that is a kernel of its own."""

from recurro.engines.cpu.contraction.loops import ContractionWriter
from recurro.engines.cpu.contraction.matrix.schedule import best_tiling
from recurro.engines.cpu.contraction.matrix.tiling import MatrixTiling
from recurro.engines.cpu.contraction.matrix.writer import MatrixWriter
from recurro.engines.cpu.contraction.prefetching import PrefetchingContraction
from recurro.engines.cpu.contraction.schedule import Tiling, choose_split, rows_at_once, updates_in_place
from recurro.engines.cpu.contraction.vector_writer import VectorWriter
from recurro.engines.cpu.contraction.weights.unpacked import Uses
from recurro.engines.cpu.kernel.frame import Frame
from recurro.ir.dims import ceil_divide
from recurro.lower.kernels import Contraction, stored
from recurro.lower.offsets import points
from recurro.lower.scalar import extent

#: A kernel that takes longer than this looks for an interrupt after each panel.
_POLLED_CYCLES = 50_000_000


def emit_contraction(frame: Frame, kernel: Contraction) -> str:
    tiling = best_tiling(kernel, frame.target)
    note = emit_tiled(frame, kernel, tiling, Uses(points(kernel.rows), rows_at_once(kernel, None)))
    return (
        note
        + ", in place" * updates_in_place(kernel)
        + ", prefetching" * isinstance(kernel, PrefetchingContraction)
    )


def emit_tiled(frame: Frame, kernel: Contraction, tiling: Tiling, uses: Uses | None = None) -> str:
    frame.changing.update(stored(kernel))
    size = points((*kernel.batch, *kernel.rows, kernel.unit))
    split = choose_split(kernel, tiling, frame.target, frame.max_threads)
    parts = {
        "rows": ceil_divide(points(kernel.rows), tiling.height),
        "panels": points(kernel.batch) * tiling.panels(extent(kernel.unit)),
    }
    frame.spread(parts[split], size * max(1, int(16 * tiling.cycles_per_point)) // 16)
    long = not isinstance(size, int) or size * tiling.cycles_per_point > _POLLED_CYCLES
    writer = writer_for(frame, kernel, tiling, uses)
    writer.write(split, polls=long and tiling.block > 1)
    return str(writer)


def writer_for(frame: Frame, kernel: Contraction, tiling: Tiling, uses: Uses | None) -> ContractionWriter:
    if isinstance(tiling, MatrixTiling):
        return MatrixWriter(frame, kernel, tiling, uses)
    return VectorWriter(frame, kernel, tiling, uses)
