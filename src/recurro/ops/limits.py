"""The largest tensors that a graph may describe."""

from recurro.errors import ShapeError
from recurro.ir.dims import MAX_SIZE
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards

#: Some of NumPy's functions stop here.
MAX_RANK = 32
#: For a tensor that follows from the file alone.
MAX_CONSTANT_BYTES = 1 << 36


def check_size(type: TensorType, guards: Guards) -> None:
    if len(type.shape) > MAX_RANK:
        raise ShapeError(f"a tensor of {len(type.shape)} dims is over the limit of {MAX_RANK}")
    # NumPy also refuses an empty array whose other dims are too large.
    elements = 1
    for dim in type.shape:
        if not isinstance(dim, int):
            elements *= max(1, guards.hint(dim)) if guards.has_hint(dim) else 1
        elif dim < 0:
            raise ShapeError(f"a tensor cannot have the shape {guards.show(type.shape)}")
        else:
            elements *= dim or 1
    if elements > MAX_SIZE:
        shape = guards.show(type.shape)
        raise ShapeError(f"a tensor of shape {shape} is over the limit of {MAX_SIZE:,} elements")


def check_constant(type: TensorType) -> None:
    if isinstance(type.size, int) and type.size * type.dtype.itemsize > MAX_CONSTANT_BYTES:
        raise ShapeError(f"a constant {type} is over the limit of {MAX_CONSTANT_BYTES >> 30} GiB")
