"""How a graph's inputs and outputs lie in the caller's buffers."""

from collections.abc import Sequence
from dataclasses import dataclass

from recurro.ir.dims import Dim, Shape
from recurro.ir.dtype import DType
from recurro.ir.strides import dense_strides
from recurro.ops.descriptors import Descriptor, Extent


@dataclass(frozen=True, eq=False)
class Terminal:
    """An input or output of the source graph. A ragged one is there as its steps, [N, *features].

    `dims` are an input's, as declared; the N of a ragged one is None. `order` lists the axes from the
    coarsest stride to the finest, which settles the strides if they are not `given`.
    """

    tensor: Descriptor
    dtype: DType
    dims: tuple[Extent | None, ...]
    order: tuple[int, ...]
    given: tuple[int, ...] | None = None
    #: The batch and the time of a ragged one.
    extents: tuple[Extent, ...] = ()

    @property
    def is_ragged(self) -> bool:
        return bool(self.extents)

    def strides(self, shape: Sequence[Dim]) -> Shape:
        return dense_strides(shape, self.order) if self.given is None else self.given


@dataclass(frozen=True)
class Longest:
    """A scalar input, which gives a named dim that only bounds the lengths of ragged tensors."""

    name: str
    of: tuple[Terminal, ...]
