"""The matrix products: MatMul and Gemm."""

from recurro.errors import ShapeError
from recurro.ir.dtype import DType
from recurro.ops.array import cast, move_axis, squeeze, unsqueeze
from recurro.ops.builder import Tensor, broadcast_to
from recurro.ops.composite import composite


def dot(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's `matmul`, in the dtype in which the sums are kept."""
    if not (a.rank and b.rank):
        raise ShapeError(f"cannot multiply shapes {a.guards.show(a.shape)} and {a.guards.show(b.shape)}")
    y = (unsqueeze(a, 0) if a.rank == 1 else a) @ (unsqueeze(b, 1) if b.rank == 1 else b)
    y = squeeze(y, -2) if a.rank == 1 else y
    return squeeze(y, -1) if b.rank == 1 else y


@composite("matmul", onnx="MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return cast(dot(a, b), a.dtype)


@composite("wide_matmul", method=None)
def wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    """A product of 16-bit floats whose float32 sums are not rounded. `a` may be float32 itself."""
    return dot(a, b)


@composite("gemm", onnx="Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Tensor:
    if b.rank != 2:
        raise ShapeError(f"B: expected a matrix, got shape {b.guards.show(b.shape)}")
    y = dot(move_axis(a, -1, -2) if trans_a and a.rank > 1 else a, move_axis(b, -1, -2) if trans_b else b)
    if y.dtype.is_integer and (alpha, beta) != (1, 1):
        y = cast(y, DType.F64)
    y = _scaled(y, alpha)
    if c is not None and beta != 0:
        y = y + broadcast_to(_scaled(cast(c, y.dtype), beta), y.shape)
    return cast(y, a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
