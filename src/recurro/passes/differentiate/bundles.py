"""Lays side by side the values that a step saves for one unit, so that a GPU's thread moves them at once."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

from recurro.ir.dims import Shape
from recurro.ir.dtype import DType
from recurro.ir.graph import Value
from recurro.ops.array import move_axis, narrow, split, stack
from recurro.ops.builder import Tensor

#: The most that one instruction moves.
_BYTES = 16
#: Fewer units than this are not worth it.
_NARROWEST = 8


@dataclass(frozen=True)
class Bundle:
    """Values of one dtype that are saved as [..., unit, part]. Each is cut in so many `parts`.

    An image is saved by itself, with its channels last.
    """

    values: tuple[Value, ...]
    parts: tuple[int, ...]
    is_image: bool = False

    def packed(self, tensors: Sequence[Tensor]) -> Tensor:
        if self.is_image:
            return move_axis(tensors[0], 1, -1)
        if self.parts == (1,):
            return tensors[0]
        pieces = [piece for x, count in zip(tensors, self.parts, strict=True) for piece in split(x, count)]
        return stack(pieces, tensors[0].rank)

    def unpacked(self, stacked: Tensor) -> Iterator[Tensor]:
        """The stack of each value, whose elements are in order but which may need reshaping."""
        start, last = 0, stacked.rank - 1
        stacked = move_axis(stacked, last, 2) if self.is_image else stacked
        for count in self.parts:
            yield (
                stacked
                if self.parts == (1,)
                else move_axis(narrow(stacked, last, start, count), last, last - 1)
            )
            start += count


def bundles_of(
    values: Sequence[Value], dtype: Callable[[Value], DType], widths: Sequence[int], images: Container[Value]
) -> list[Bundle]:
    """`widths` are the numbers of units that the step may have. With none, each value is saved by itself."""
    bundles = []
    alike: defaultdict[tuple[DType, Shape, int], list[tuple[Value, int]]] = defaultdict(list)
    for value in values:
        size = value.shape[-1] if len(value.shape) > 1 and isinstance(value.shape[-1], int) else 0
        most = _BYTES // dtype(value).itemsize
        if value in images:
            bundles.append(Bundle((value,), (1,), is_image=True))
        elif units := max(
            (n for n in widths if n >= _NARROWEST and size in range(n, most * n + 1, n)), default=0
        ):
            alike[dtype(value), value.shape[:-1], units].append((value, size // units))
        else:
            bundles.append(Bundle((value,), (1,)))
    for (kind, _, _), waiting in alike.items():
        while waiting:
            totals = [sum(parts for _, parts in waiting[: n + 1]) for n in range(len(waiting))]
            whole = (n for n, x in enumerate(totals) if x * kind.itemsize <= _BYTES and x.bit_count() == 1)
            taken, waiting = waiting[: (end := max(whole, default=0) + 1)], waiting[end:]
            is_whole = totals[end - 1].bit_count() == 1
            bundles.append(Bundle(tuple(x for x, _ in taken), tuple(n if is_whole else 1 for _, n in taken)))
    return bundles
