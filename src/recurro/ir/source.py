"""A model as a front end delivers it, before any shapes are known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph


@dataclass(frozen=True)
class TensorInfo:
    """An input or output as the model declares it.

    A dim is a size, a name, or None when it has neither. `shape` is None when the rank is not declared.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None
    #: Whether it is a list of such tensors, and whether it may be None.
    sequence: bool = False
    optional: bool = False


def fits(shape: Sequence[object], declared: Sequence[object]) -> bool:
    """Whether a shape has the declared rank, and the declared dims that are numbers."""
    return len(shape) == len(declared) and all(
        size == dim for size, dim in zip(shape, declared, strict=True) if isinstance(dim, int)
    )


@dataclass(frozen=True, eq=False)
class Source:
    """`inputs` and `outputs` describe the graph's, in order.

    `defaults` holds stored tensors that the file also lists as inputs, and that a feed may replace. They are
    constant nodes of the graph, found by their value's name, and are not among `inputs`.
    """

    graph: IRGraph
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    metadata: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Array] = field(default_factory=dict)
