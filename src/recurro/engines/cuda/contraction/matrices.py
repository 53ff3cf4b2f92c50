"""Gives cuBLASLt the factors of a product as plain matrices: where they lie if it can, and else as copies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.packing import pack, zero
from recurro.ir.dims import Dim, Symbol, ceil_divide, provably_nonnegative, stride_of, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.offsets import flat, locate, points
from recurro.lower.scalar import Buffer, Convert, Load, Rewriter, Scalar, choose, moving, new_axis, walk
from recurro.runtime.cuda.commands import Matrix

#: The library's fastest kernels need rows whose starts and lengths are multiples of 16 bytes.
_ROW_BYTES = 16


def pitch_for(columns: Dim, dtype: DType = DType.F16) -> Dim:
    """The length of a row, rounded up to suit cuBLASLt. By default it suits every type of float."""
    multiple = _ROW_BYTES // dtype.itemsize
    return ceil_divide(columns, multiple) * multiple


def fills_words(size: Dim, dtype: DType) -> bool:
    return size == pitch_for(size, dtype)


def is_aligned(matrix: Matrix[Buffer], rows: Dim, columns: Dim) -> bool:
    """Whether its contiguous lines, and the distance between them, are whole words."""
    return all(fills_words(x, matrix.dtype) for x in (matrix.pitch, rows if matrix.transposed else columns))


def plain_load(value: Scalar, dtype: DType) -> Load | None:
    """The load of that type that `value` is, apart from conversions that change nothing."""
    while isinstance(value, Convert) and value.type in (dtype, dtype.computed_as):
        value = value.operand
    return value if isinstance(value, Load) and value.buffer.dtype is dtype else None


def stride_along(offset: Dim, axes: Sequence[Symbol]) -> Dim | None:
    """How `offset` grows with the flat number of a point of `axes`, or None if it is not in proportion."""
    axes = moving(*axes)
    stride = stride_of(offset, axes[-1]) if axes else 0
    if stride is None or (symbols_of(stride) | symbols_of(offset - stride * flat(axes))) & set(axes):
        return None
    return stride


def as_matrices(
    buffer: Buffer, offset: Dim, batch: Sequence[Symbol], rows: Sequence[Symbol], columns: Sequence[Symbol]
) -> Matrix[Buffer] | None:
    """The elements at `offset` as a stack of matrices, if their rows or their columns are contiguous."""
    axes = {*batch, *rows, *columns}
    for transposed, (across, along) in enumerate([(rows, columns), (columns, rows)]):
        length = points(along)
        pitch = stride_along(offset, across) if points(across) != 1 else pitch_for(length)
        batch_stride = stride_along(offset, batch)
        if pitch is None or batch_stride is None or axes & (symbols_of(pitch) | symbols_of(batch_stride)):
            continue
        is_run = length == 1 or stride_along(offset, along) == 1
        if is_run and provably_nonnegative(pitch - length) and provably_nonnegative(batch_stride):
            start = Rewriter(dict.fromkeys(axes, 0)).index(offset)
            return Matrix(buffer, buffer.dtype, start, pitch, batch_stride, bool(transposed))
    return None


@dataclass(frozen=True)
class Factor:
    """One side of a product: for each point of `rows`, a row of each of `values`, along `depth`.

    They are multiplied as `dtype`. If that is narrow, or if it `aligns`, only aligned rows serve in place.
    """

    batch: Sequence[Symbol]
    rows: Sequence[Symbol]
    depth: Sequence[Symbol]
    values: Sequence[Scalar]
    dtype: DType
    aligns: bool = False

    def in_place(self) -> Matrix[Buffer] | None:
        if len(self.values) > 1 or (load := plain_load(self.values[0], self.dtype)) is None:
            return None
        found = as_matrices(load.buffer, load.offset, self.batch, self.rows, self.depth)
        if found and self.dtype is DType.I8 and (found.transposed or found.place.role != "scratch"):
            return None  # The library takes bytes only in aligned rows.
        if found and (self.aligns or self.dtype.itemsize < 4):
            starts = () if self.dtype.is_float else (found.offset, found.batch_stride)
            if not all(fills_words(x, self.dtype) for x in starts):
                return None
            return found if is_aligned(found, points(self.rows), points(self.depth)) else None
        return found

    def in_place_by_value(self) -> tuple[Matrix[Buffer], list[int]] | None:
        """The matrix in which all the rows of one value follow those of another, as a layer's gates do.

        It also gives each value's place in that order.
        """
        loads = [load for value in self.values if (load := plain_load(value, self.dtype))]
        if len(loads) < max(len(self.values), 2) or any(x.buffer is not loads[0].buffer for x in loads):
            return None
        shifts = [shift for x in loads if isinstance(shift := x.offset - loads[0].offset, int)]
        first, gap = min(shifts), (max(shifts) - min(shifts)) // (len(loads) - 1)
        if not gap or sorted(shifts) != [first + n * gap for n in range(len(loads))]:
            return None
        gate = new_axis("gate", len(loads))
        load = Load(loads[0].buffer, loads[0].offset + first + gate.dim * gap)
        found = replace(self, rows=[gate, *self.rows], values=[load]).in_place()
        return (found, [(shift - first) // gap for shift in shifts]) if found else None

    @property
    def lies_transposed(self) -> bool:
        """Whether it is loaded from memory that is contiguous along the rows, and not along the depth."""
        loads = [x for x in walk(self.values) if isinstance(x, Load) and x.buffer.role != "constant"]

        def is_run(axes: Sequence[Symbol]) -> bool:
            return any(stride_of(x.offset, axis) == 1 for x in loads for axis in moving(*axes)[-1:])

        return self.dtype.is_float and is_run(self.rows) and not is_run(self.depth)

    def copied(self, depth: Dim, context: CudaContext, are_weights: bool) -> tuple[Matrix[Buffer], list[Job]]:
        """A copy whose rows are padded with zeros to `depth`, and the jobs that make it.

        If it `aligns`, it has room for more rows, up to a whole word of them. Their results are never read.
        """
        batch = self.batch if any(x.symbols & set(self.batch) for x in self.values) else ()
        along, count = new_axis("depth", depth), points(self.rows) * len(self.values)
        transposed, unraveled = self.lies_transposed, Rewriter(locate(along.dim, self.depth))
        pitch = pitch_for(count if transposed else depth, self.dtype)
        size = pitch * (depth if transposed else pitch_for(count, self.dtype) if self.aligns else count)
        placed = {}
        for n, value in enumerate(self.values):
            row = flat(self.rows) * len(self.values) + n
            offset = flat([along]) * pitch + row if transposed else row * pitch + flat([along])
            inside = choose([points(self.depth) - 1 - along.dim], unraveled(value), zero(value.dtype))
            placed[flat(batch) * size + offset] = inside
        axes = (*batch, along, *self.rows) if transposed else (*batch, *self.rows, along)
        buffer, jobs = pack(axes, placed, self.dtype, points(batch) * size, context, are_weights)
        return Matrix(buffer, buffer.dtype, 0, pitch, size if batch else 0, transposed), jobs
