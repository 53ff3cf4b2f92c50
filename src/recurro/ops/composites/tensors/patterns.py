"""Ops that compare each element's position with something: masks, identities and one-hot codes."""

from recurro.errors import ShapeError
from recurro.ir.dtype import DType
from recurro.ops.array import axis_of, cast, iota, split, unsqueeze, where
from recurro.ops.builder import Tensor, reshape
from recurro.ops.composite import OWN_DTYPE, composite
from recurro.ops.composites.elementary import equal


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Reshapes `vector` so that it runs along `axis` when it is broadcast to `rank`."""
    return reshape(vector, (*vector.shape, *[1] * (rank - 1 - axis_of(axis, rank))))


def positions(x: Tensor, axis: int) -> Tensor:
    """Each element's index along `axis`, shaped to broadcast against `x`."""
    return along(iota(x.builder, x.shape[axis_of(axis, x.rank)]), axis, x.rank)


@composite("trilu", onnx="Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: bool = True) -> Tensor:
    diagonals, limit = positions(x, -1) - positions(x, -2), 0 if k is None else reshape(k, ())
    return where(diagonals >= limit if upper else diagonals <= limit, x, 0)


@composite("eye_like", onnx="EyeLike", method=OWN_DTYPE)
def eye_like(x: Tensor, *, dtype: DType | None = None, k: int = 0) -> Tensor:
    if x.rank != 2:
        raise ShapeError(f"expected a matrix, got shape {x.guards.show(x.shape)}")
    return cast(equal(positions(x, 1) - positions(x, 0), k), dtype or x.dtype)


@composite("one_hot_depth", method=None)
def one_hot_depth(indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    return reshape(cast(depth, DType.I64), ())


@composite("one_hot", onnx="OneHot", sized_by="one_hot_depth")
def one_hot(size: Tensor, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count = size.count("depth")
    off, on = split(reshape(values, (2,)), 2)
    index = unsqueeze(cast(indices, DType.I64), axis)
    classes = along(iota(indices.builder, count), axis, index.rank)
    return where(equal(where(index < 0, index + count, index), classes), on, off)
