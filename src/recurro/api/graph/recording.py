"""Records the nodes that a graph's methods add. Nothing is checked until the graph is validated."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from recurro.errors import ModelError
from recurro.ir.dtype import Array, DType
from recurro.ops.composite import COMPOSITES
from recurro.ops.descriptors import Description, Descriptor, DescriptorNode, NodeScope, dtype_of

#: Numbers and arrays become constants.
Operand: TypeAlias = Descriptor | float | Sequence[float] | Array
#: The most results that one node may have.
MAX_RESULTS = 1 << 16


class NodeRecorder:
    def __init__(self, description: Description) -> None:
        self._description = description
        #: The graph, and then the bodies of the scans that are being traced.
        self._open: list[NodeScope] = [description.main]
        self._count = sum(1 for _ in description.main.walk())

    def _apply(
        self,
        op: str,
        operands: Sequence[Operand | None],
        attributes: Mapping[str, Any],
        name: str | None,
        compute_dtype: DTypeLike | None,
        results: int = 1,
    ) -> tuple[Descriptor, ...]:
        name = self._named(COMPOSITES[op].title, name)
        if type(results) is not int or not 1 <= results <= MAX_RESULTS:
            raise ModelError(f"node {name!r}: expected from 1 to {MAX_RESULTS} outputs, got {results!r:.80}")
        dtype = None if compute_dtype is None else dtype_of(compute_dtype, f"node {name!r}: compute_dtype")
        outputs = tuple(Descriptor() for _ in range(results))
        inputs, values = self._operands(operands, name), COMPOSITES[op].node_attributes(**attributes)
        self._open[-1].nodes.append(DescriptorNode(op, name, inputs, outputs, values, dtype))
        return outputs

    def _named(self, title: str, name: str | None) -> str:
        self._count += 1
        return f"{title}_{self._count - 1}" if name is None else name

    def _operands(self, given: Sequence[Operand | None], node: str) -> tuple[Descriptor | None, ...]:
        return tuple(
            x if x is None or isinstance(x, Descriptor) else self._constant(x, f"an operand of node {node!r}")
            for x in given
        )

    def _constant(self, given: Any, what: str) -> Descriptor:
        """Adds a copy of an array as a constant, so that later changes to it do not reach the graph."""
        try:
            array = np.array(given, order="C")
            array = array.astype(DType(array.dtype.name).numpy, copy=False)
        except (TypeError, ValueError):
            raise ModelError(
                f"{what}: expected a tensor, numbers or an array of them, got {given!r:.80}"
            ) from None
        is_literal = isinstance(given, int | float | list | tuple) and not isinstance(given, np.generic)
        if is_literal and not array.size:
            array = array.astype(np.int64)
        array.flags.writeable = False
        self._description.constants.append(Descriptor(value=array, literal=is_literal))
        return self._description.constants[-1]
