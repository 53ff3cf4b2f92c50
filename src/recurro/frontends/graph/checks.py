"""Checks all of a description that needs no dims to be inferred."""

import math
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np

from recurro.errors import ModelError
from recurro.ir.dims import MAX_SIZE
from recurro.ir.dtype import DType
from recurro.ir.strides import span
from recurro.ops import composites as _registers_the_builders  # noqa: F401
from recurro.ops.composite import COMPOSITES, AttributeSpec
from recurro.ops.descriptors import CALL, SCAN, Description, Descriptor, DescriptorNode, NodeScope, dtype_of

#: How deep scans may lie inside one another.
MAX_NESTING = 16


def title_of(node: DescriptorNode) -> str:
    """The name of the `Graph` method that made a node."""
    return CALL if node.op == CALL else "scan" if node.op == SCAN else COMPOSITES[node.op].title


def label(node: DescriptorNode) -> str:
    return f"{title_of(node)} node {node.name!r}"


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{culprit}: {error}") from None


def check(graph: Description) -> None:
    """Raises a ModelError for a malformed graph. It converts each attribute to its declared type."""
    if not graph.main.nodes:
        raise ModelError(f"the graph {graph.name!r} is empty: it has no nodes")
    known: ChainMap[Descriptor, None] = ChainMap(dict.fromkeys(graph.constants))
    _check_body(graph.main, known)
    if not graph.main.outputs:
        raise ModelError(f"the graph {graph.name!r} has no outputs: name one with output()")
    inputs, real = set(graph.main.inputs), {*graph.main.inputs, *graph.main.outputs}
    owners: dict[int | None, Descriptor] = {}
    for tensor in (*graph.main.inputs, *graph.main.outputs):
        if type(tensor.uid) is not int or not -(1 << 63) <= tensor.uid < 1 << 63:
            raise ModelError(f"{tensor}: expected a 64-bit integer as its uid, got {tensor.uid!r:.80}")
        if tensor.uid in owners:
            raise ModelError(f"the uid {tensor.uid} is not unique: {owners[tensor.uid]} and {tensor} have it")
        owners[tensor.uid] = tensor
    for tensor in graph.tensors:
        with blaming(str(tensor)):
            _check_layout(tensor, is_input=tensor in inputs)
            if tensor not in real and (tensor.uid is not None or tensor.ragged_offsets is not None):
                raise ModelError("only an input or an output has a uid, or ragged offsets")
            if tensor.ragged_offsets is not None:
                _check_offsets(tensor.ragged_offsets, inputs, graph)


def _check_body(body: NodeScope, known: ChainMap[Descriptor, None]) -> None:
    _define(body.inputs, known)
    for node in body.nodes:
        with blaming(label(node)):
            _check_node(node, known)
            _define(node.outputs, known)
    for tensor in body.outputs:
        _require(tensor, known, "an output")


def _check_node(node: DescriptorNode, known: ChainMap[Descriptor, None]) -> None:
    if not isinstance(node.name, str):
        raise ModelError("expected a string as its name")
    if node.op == CALL:
        names = list(node.feeds)
        _check_call(node)
    else:
        spec = COMPOSITES[node.op]
        present = [True] * bool(spec.sized_by) + [x is not None for x in node.inputs]
        names = [operand.name for operand in spec.operand_specs(present)[bool(spec.sized_by) :]]
        values = {n: _converted(spec.attributes[n], x) for n, x in node.attribute_values.items()}
        node.attributes = node.attributes and type(node.attributes)(**values)
    for name, tensor in zip(names, node.inputs, strict=True):
        if tensor is not None:
            _require(tensor, known, f"the input {name}")
    if not node.outputs:
        raise ModelError("expected at least one result")
    if node.body is not None:
        if len(known.maps) > MAX_NESTING:
            raise ModelError(f"scans nest deeper than the limit of {MAX_NESTING}")
        if (len(node.body.inputs), len(node.body.outputs)) != (len(node.inputs) - 1, len(node.outputs)):
            raise ModelError("its body does not match its operands and results")
        if not 0 <= node.attributes.sequences < len(node.inputs):
            raise ModelError(f"it cannot have {node.attributes.sequences} sequences among its operands")
        _check_body(node.body, known.new_child())


def _check_call(node: DescriptorNode) -> None:
    model = node.model
    assert model is not None
    inputs = [info.name for info in model.inputs]
    for name in node.feeds:
        if name not in inputs and name not in model.defaults:
            raise ModelError(f"{name!r} is not among the model's inputs, which are {inputs}")
    given = {name for name, x in zip(node.feeds, node.inputs, strict=True) if x is not None}
    for name in (*inputs, *node.feeds):
        if name not in given:
            raise ModelError(f"the input {name!r} is missing")


def _converted(spec: AttributeSpec, value: Any) -> Any:
    if value is None and spec.optional:
        return None
    if spec.type is DType:
        return dtype_of(value, f"attribute {spec.name}")
    converted = spec.convert(value if spec.takes_array else _plain(value))
    for number in converted if isinstance(converted, tuple) else (converted,):
        if isinstance(number, int) and not -(1 << 63) <= number < 1 << 63:
            raise ModelError(f"attribute {spec.name}: expected 64-bit integers, got {value!r:.80}")
    return converted


def _plain(value: Any) -> Any:
    """The value with Python's numbers in place of NumPy's."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _define(tensors: Any, known: MutableMapping[Descriptor, None]) -> None:
    for tensor in tensors:
        if tensor in known:
            raise ModelError(f"{tensor} is defined twice")
        known[tensor] = None


def _require(tensor: Descriptor, known: ChainMap[Descriptor, None], what: str) -> None:
    if tensor not in known:
        causes = "it belongs to another graph or to a scan's body, or lies on a cycle"
        raise ModelError(f"{what} is {tensor}, which nothing before it defines: {causes}")


def _check_layout(tensor: Descriptor, *, is_input: bool) -> None:
    layout = tensor.declared
    if not isinstance(tensor.name, str):
        raise ModelError("expected a string as its name")
    if layout.dims is None and is_input:
        raise ModelError("its dims are missing")
    if layout.dims is not None:
        layout.dims = _extents("dims", layout.dims, may_be_named=True)
        if math.prod(dim for dim in layout.dims if isinstance(dim, int)) > MAX_SIZE:
            raise ModelError(f"its dims {layout.dims} are over the limit of {MAX_SIZE:,} elements")
    if layout.strides is not None:
        strides = layout.strides = _extents("strides", layout.strides, may_be_named=False)
        if layout.dims is not None:
            if len(strides) != len(layout.dims):
                raise ModelError(f"expected a stride for each of its dims {layout.dims}, got {strides}")
            reach = span([dim if isinstance(dim, int) else 1 for dim in layout.dims], strides)
            if isinstance(reach, int) and reach > MAX_SIZE:
                raise ModelError(f"its strides {strides} reach past the limit of {MAX_SIZE:,} elements")


def _extents(what: str, given: Any, *, may_be_named: bool) -> tuple[Any, ...]:
    def fits(x: Any) -> bool:
        if isinstance(x, str):
            return may_be_named and bool(x)
        return isinstance(x, Integral) and not isinstance(x, bool) and 0 <= int(x) <= MAX_SIZE

    if not isinstance(given, tuple | list) or not all(map(fits, given)):
        expected = f"integers from 0 to {MAX_SIZE:,}" + " or names" * may_be_named
        raise ModelError(f"{what}: expected a tuple of {expected}, got {given!r:.200}")
    return tuple(x if isinstance(x, str) else int(x) for x in given)


def _check_offsets(offsets: Any, inputs: set[Descriptor], graph: Description) -> None:
    if not isinstance(offsets, Descriptor) or offsets not in inputs or offsets.ragged_offsets is not None:
        raise ModelError(f"ragged_offsets: expected a dense input of this graph, got {offsets!s:.80}")
    dtype, dims = offsets.declared.dtype or graph.io_dtype, offsets.declared.dims
    if dtype is not DType.I64:
        raise ModelError(f"ragged_offsets: expected dtype int64, but {offsets} has {dtype}")
    if (
        not isinstance(dims, tuple | list)
        or not dims
        or dims[0] == 0
        or tuple(dims[1:]) not in ((), (1, 1, 1))
    ):
        raise ModelError(
            f"ragged_offsets: expected dims (B + 1) or (B + 1, 1, 1, 1), but {offsets} has {dims}"
        )
