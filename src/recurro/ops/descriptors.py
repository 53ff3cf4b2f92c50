"""A graph as its author describes it: tensors, and nodes between them. Nothing here is checked yet."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from recurro.errors import ModelError
from recurro.ir.dtype import Array, DType
from recurro.ir.source import Source

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

#: A size, or a name for one.
Extent: TypeAlias = int | str

#: The op of a node that stands for a whole model.
CALL = "call"
SCAN = "masked_scan"


def dtype_of(given: Any, what: str) -> DType:
    """From a name, or anything else that NumPy takes for a dtype."""
    try:
        return given if isinstance(given, DType) else DType(given if given == "bfloat16" else _name(given))
    except (TypeError, ValueError, SyntaxError):
        raise ModelError(f"{what}: expected one of {', '.join(map(str, DType))}, got {given!r:.80}") from None


@dataclass
class TensorLayout:
    dtype: DType | None = None
    dims: tuple[Extent, ...] | None = None
    strides: tuple[Extent, ...] | None = None


@dataclass(eq=False, repr=False)
class Descriptor:
    """A tensor of a `Graph`. What was not declared of it is None until the graph is validated."""

    uid: int | None = None
    name: str = ""
    ragged_offsets: Descriptor | None = None
    #: The elements of a constant. A `literal` one was given as Python numbers.
    value: Array | None = None
    literal: bool = False
    declared: TensorLayout = field(default_factory=TensorLayout)
    inferred: TensorLayout = field(default_factory=TensorLayout)

    @property
    def is_virtual(self) -> bool:
        """Whether it lives only inside the graph, with no buffer of the caller's."""
        return self.uid is None

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """Setting it overrides the graph's default."""
        dtype = self.declared.dtype or self.inferred.dtype
        return None if dtype is None else dtype.numpy

    @dtype.setter
    def dtype(self, dtype: DTypeLike) -> None:
        self.declared.dtype = dtype_of(dtype, f"the dtype of {self}")

    @property
    def dims(self) -> tuple[Extent, ...] | None:
        """One that depends on named dims is a string, such as "T - 2"."""
        return self.inferred.dims if self.declared.dims is None else self.declared.dims

    @property
    def strides(self) -> tuple[Extent, ...] | None:
        """They count elements."""
        return self.inferred.strides if self.declared.strides is None else self.declared.strides

    def __str__(self) -> str:
        uid = "" if self.uid is None else f"uid {self.uid}"
        if self.name:
            return f"tensor {self.name!r}" + (uid and f" ({uid})")
        return f"tensor with {uid}" if uid else "a virtual tensor"

    def __repr__(self) -> str:
        return f"<{self}: {self.dtype}, dims {self.dims}, strides {self.strides}>"


@dataclass(eq=False)
class DescriptorNode:
    """`attributes` is an instance of the op's attribute class. A scan has a `body`. A call has a `model`, and
    the names of the inputs that it `feeds`."""

    op: str
    name: str
    inputs: tuple[Descriptor | None, ...]
    outputs: tuple[Descriptor, ...]
    attributes: Any = None
    compute_dtype: DType | None = None
    body: NodeScope | None = None
    model: Source | None = None
    feeds: tuple[str, ...] = ()

    @property
    def attribute_values(self) -> Mapping[str, Any]:
        return {} if self.attributes is None else vars(self.attributes)


@dataclass(eq=False)
class NodeScope:
    """The graph itself, or one step of a scan, whose nodes may use any tensor from around it."""

    inputs: list[Descriptor] = field(default_factory=list)
    nodes: list[DescriptorNode] = field(default_factory=list)
    outputs: list[Descriptor] = field(default_factory=list)

    def walk(self) -> Iterator[DescriptorNode]:
        for node in self.nodes:
            yield node
            yield from node.body.walk() if node.body else ()


@dataclass(eq=False)
class Description:
    name: str
    io_dtype: DType
    intermediate_dtype: DType
    compute_dtype: DType
    main: NodeScope = field(default_factory=NodeScope)
    constants: list[Descriptor] = field(default_factory=list)

    @property
    def tensors(self) -> list[Descriptor]:
        made = (x for n in self.main.walk() for x in (*(n.body.inputs if n.body else ()), *n.outputs))
        return [*self.main.inputs, *self.constants, *made]


def _name(given: Any) -> str:
    if given is None:
        raise TypeError
    return str(np.dtype(given).name)
