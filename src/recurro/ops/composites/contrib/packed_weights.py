"""ONNX Runtime's ops on weights of a few bits, which are packed into bytes and scaled in blocks."""

from typing import Literal

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import product
from recurro.ir.dtype import DType
from recurro.ops import array as a
from recurro.ops.builder import Tensor, broadcast_to, pointwise, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.precision import widen
from recurro.ops.composites.quantized.quantization import dequantize, dequantized
from recurro.ops.composites.tensors.linear import dot


@composite("matmul_n_bits", onnx="com.microsoft.MatMulNBits", method=None)
def matmul_n_bits(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """A product with packed weights.

    `accuracy_level` is the least that `x` may be rounded to. It is not rounded, which meets every level.
    `g_idx` gives the block of each of the `k` inputs. Packed weights without elements stand for zeros.
    """
    if min(k, n) < 1 or block_size < 16 or block_size & (block_size - 1):
        raise ModelError(
            f"expected positive K and N, and a block_size that is a power of 2 from 16 up; "
            f"got {k}, {n} and {block_size}"
        )
    if not x.rank or not x.guards.equal(x.shape[-1], k):
        raise ShapeError(f"A: expected a last axis of K = {k}, got shape {x.guards.show(x.shape)}")
    if x.guards.equal(packed.type.size, 0):
        y = a.full(x.builder, (*x.shape[:-1], n), 0, x.dtype.computed_as)
    else:
        blocks = -(-k // block_size)
        codes = _unpacked(packed, "B", n, blocks * block_size, bits)
        scale = widen(_shaped(scales, "scales", n, blocks))
        if zero_points is None:
            zero = a.full(x.builder, (n, blocks), 1 << (bits - 1), DType.U8)
        elif zero_points.dtype.is_float:
            zero = a.cast(_shaped(zero_points, "zero_points", n, blocks), scale.dtype)
        else:
            zero = _unpacked(zero_points, "zero_points", n, blocks, bits)
        if g_idx is None:
            codes = reshape(codes, (n, blocks, block_size))
            scale, zero = (a.unsqueeze(part, 2) for part in (scale, zero))
        else:
            groups = a.bounded(a.narrow(reshape(g_idx, (g_idx.type.size,)), 0, 0, k), 0, blocks - 1, "g_idx")
            codes = a.narrow(codes, 1, 0, k)
            scale, zero = (a.gather(part, [groups], 1, "g_idx") for part in (scale, zero))
        w = (
            (a.cast(codes, zero.dtype) - zero) * scale
            if zero.dtype.is_float
            else dequantized(codes, scale, zero)
        )
        w = a.narrow(reshape(w, (n, product(w.shape[1:]))), 1, 0, k)
        y = dot(widen(x), a.transpose(w, (1, 0)))
    return a.cast(y if bias is None else y + broadcast_to(a.cast(bias, y.dtype), (n,)), x.dtype)


@composite("gather_block_quantized", onnx="com.microsoft.GatherBlockQuantized", method=None)
def gather_block_quantized(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Gather from a table that is quantized in blocks.

    A table of uint8 is packed along its last axis. One of 4-bit integers arrives as int8. An index that is
    out of range gives zeros, as ONNX Runtime specifies.
    """
    axis, blocked = (a.axis_of(n, table.rank) for n in (gather_axis, quantize_axis))
    if table.dtype is DType.U8:
        if axis or (bits < 8 and blocked != table.rank - 1):
            raise ModelError("a uint8 table needs gather_axis 0, and if packed, its last as quantize_axis")
        table = _unpacked_rows(table, "data", table.guards.fix(table.shape[-1]) * 8 // bits, bits)
        if zero_points is None:
            zero_points = a.full(table.builder, scales.shape, 1 << (bits - 1), DType.U8)
        else:
            zero_points = _unpacked_rows(zero_points, "zero_points", table.guards.fix(scales.shape[-1]), bits)
    values = dequantize(table, scales, zero_points, axis=blocked, block_size=block_size)
    numbers, size = a.cast(indices, DType.I64), table.shape[axis]
    inside = pointwise("and", numbers >= -size, numbers < size)
    picked = a.gather(values, [a.where(inside, numbers, 0)], axis, "indices")
    return a.where(reshape(inside, (*inside.shape, *[1] * (table.rank - 1 - axis))), picked, 0)


def _unpacked_rows(packed: Tensor, what: str, count: int, bits: int) -> Tensor:
    rows = packed.guards.fix(product(packed.shape[:-1]))
    return reshape(_unpacked(packed, what, rows, count, bits), (*packed.shape[:-1], count))


def _unpacked(packed: Tensor, what: str, rows: int, count: int, bits: int) -> Tensor:
    """Unpacks the first `count` numbers of each row. The first number of a byte lies in its low bits."""
    if packed.dtype is not DType.U8:
        raise ModelError(f"{what}: expected dtype uint8, got {packed.dtype}")
    width = -(-count * bits // 8)
    packed = _shaped(packed, what, rows, width)
    parts = [pointwise("and", pointwise("shr", packed, n), (1 << bits) - 1) for n in range(0, 8, bits)]
    return a.narrow(reshape(a.stack(parts, 2), (rows, width * len(parts))), 1, 0, count)


def _shaped(x: Tensor, what: str, rows: int, columns: int) -> Tensor:
    """Reshapes `x` to a matrix. Files store such operands either flat or in rows."""
    if not x.guards.equal(x.type.size, rows * columns):
        raise ShapeError(f"{what}: expected {rows} by {columns} elements, got shape {x.guards.show(x.shape)}")
    return reshape(x, (rows, columns))
