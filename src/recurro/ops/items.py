"""What flows along a source graph's edges while it is expanded, and the subgraphs that ops receive.

Sequences and optionals exist only at compile time. An optional that holds a value is that value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from recurro.ir.dims import Dim, total
from recurro.ir.graph import IRGraph, ItemType, TensorType
from recurro.ops.builder import Tensor


@dataclass(frozen=True, eq=False)
class TensorList:
    """A sequence of tensors. Each run stacks neighbours of one shape, so the length may be symbolic.

    One that grows in a loop has a `store`, of which its first run is the beginning.
    """

    runs: tuple[Tensor, ...] = ()
    store: Tensor | None = None

    def extended(self, run: Tensor) -> "TensorList":
        return TensorList((*self.runs, run), self.store)

    @property
    def length(self) -> Dim:
        return total(run.shape[0] for run in self.runs)

    @property
    def parts(self) -> tuple["TensorList", ...]:
        """The sequences of equal entries that it is made of. The first has its elements."""
        return (self,)

    def with_parts(self, *parts: "TensorList") -> "TensorList":
        """A sequence of the same kind, with other `parts`."""
        return parts[0]

    @property
    def uneven_axis(self) -> int | None:
        """The axis along which the data sets the sizes of its entries, if it does."""
        return None


@dataclass(frozen=True)
class Nothing:
    """An optional that holds no value."""


Item: TypeAlias = Tensor | TensorList | Nothing


def tensors_in(item: Item) -> list[Tensor]:
    if isinstance(item, TensorList):
        return [run for part in item.parts for run in part.runs]
    return [item] if isinstance(item, Tensor) else []


def type_of(item: Item | None) -> ItemType:
    if isinstance(item, TensorList):
        return [TensorType(run.dtype, run.shape[1:]) for run in item.runs]
    return item.type if isinstance(item, Tensor) else None


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A source subgraph. Its last inputs stand for the values that it captures from the graphs around it."""

    graph: IRGraph
    captured: tuple[Item, ...]
    expand: Callable[[IRGraph, Sequence[Item]], list[Item]]

    @property
    def arity(self) -> int:
        return len(self.graph.inputs) - len(self.captured)

    def __call__(self, *items: Item) -> list[Item]:
        """Expands the subgraph into the builder's open graph."""
        return self.expand(self.graph, (*items, *self.captured))
