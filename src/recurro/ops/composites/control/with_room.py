"""The op in which the host runs a loop whose results have sizes that the data decides."""

from enum import IntEnum

from recurro.errors import NeedsDataError, ShapeError
from recurro.ir.dtype import DType
from recurro.ops.array import concat, full, pad
from recurro.ops.builder import Builder, Tensor
from recurro.ops.composite import composite
from recurro.ops.composites.control.regions import as_tensor
from recurro.ops.composites.control.uneven import UnevenList
from recurro.ops.items import Subgraph, TensorList
from recurro.ops.loops.room import give_room
from recurro.ops.measuring import bound


class Form(IntEnum):
    """How a value passes between the host and a loop. A number from 0 on is the axis of an `UnevenList`."""

    TENSOR = -1
    #: A sequence whose entries are stacked.
    STACKED = -2
    #: A sequence without entries, which the loop is not given.
    EMPTY = -3


@composite("with_room", method=None)
def with_room(room: Tensor, *, body: Subgraph) -> list[Tensor]:
    """Runs a body whose loops may add only so many entries, or make so many trips.

    `room` is empty, and its other dims are the sizes of the `ROOMS`.
    Each of the body's results becomes three: its elements, padded to the most that there can be; its `Form`,
    the number of its bounds and the shape of its elements; and its bounds, if it is uneven, padded too.
    """
    builder, results = room.builder, []
    give_room(builder, room.shape[1:])
    try:
        for item in body():
            if isinstance(item, UnevenList):
                form, (x, bounds) = item.axis, (_stacked(part, builder) for part in item.parts)
            else:
                form = Form.STACKED if isinstance(item, TensorList) else Form.TENSOR
                x = _stacked(item, builder) if isinstance(item, TensorList) else as_tensor(item)
                bounds = full(builder, (0,), 0, DType.I64)
            sizes = builder.constant([int(form), bounds.shape[0], *x.shape], DType.I64)
            results += [_with_all_room(x), sizes, _with_all_room(bounds)]
    except ShapeError as error:
        raise NeedsDataError(str(error)) from None
    return results


def _with_all_room(x: Tensor) -> Tensor:
    return pad(x, [0] * x.rank, [bound(x.builder, size) - size for size in x.shape])


def _stacked(sequence: TensorList, builder: Builder) -> Tensor:
    return concat(sequence.runs, 0) if sequence.runs else full(builder, (0,), 0, DType.F32)
