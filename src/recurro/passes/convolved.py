"""Arranges a scan with convolutions so that each of them reads its operands where they already lie.

A convolution reads each element many times, so its operand must be in memory. Joining or rounding it would
cost every step one more kernel, and one more copy of an image.
"""

import functools
import operator
from itertools import accumulate

from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Node
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.array import cast, narrow
from recurro.ops.builder import Tensor
from recurro.passes.rules.casts_ahead import with_casts_ahead
from recurro.passes.rules.driver import Rules, emit, made_by

#: More parts than this are joined.
_MAX_PARTS = 4
_IN_PARTS = Rules()


def in_place_operands(graph: IRGraph, guards: Guards) -> IRGraph:
    """Convolves the parts of a concatenation one by one, and rounds carries and sequences ahead of a step."""
    if not any(map(_convolves, graph.walk())):
        return graph
    graph = _IN_PARTS.apply(graph, guards)
    return with_casts_ahead(graph, guards, lambda node: node.operands[: node.op == p.Conv.name])


@_IN_PARTS.on(p.Conv)
def conv_for_each_part(op: p.Conv, x: Tensor, weights: Tensor) -> Tensor | None:
    """In a loop, the convolution of images that are joined along their channels is a sum of convolutions.

    That pays if one of them is in memory already, as an input or a state is. Others are stored in place.
    """
    rounded = made_by(x, p.Cast)
    found = made_by(rounded[1][0] if rounded else x, p.Concat)
    if not (found and _is_in_loop(x) and found[0].axis == op.groups == 1 and len(found[1]) <= _MAX_PARTS):
        return None
    if all(part.scope is x.scope and _uncast(part).value.producer for part in found[1]):
        return None
    starts = accumulate((part.shape[1] for part in found[1]), initial=0)
    terms = (
        emit(op, _rounded(part, x.dtype), narrow(weights, 1, start, part.shape[1]))
        for part, start in zip(found[1], starts, strict=False)
    )
    return functools.reduce(operator.add, terms)


@_IN_PARTS.on(p.Cast)
def round_before_joining(op: p.Cast, x: Tensor) -> Tensor | None:
    """In a loop, each part is then stored once, and in 16 bits."""
    found = made_by(x, p.Concat, sole=True)
    if not (found and _is_in_loop(x) and op.dtype.itemsize < x.dtype.itemsize):
        return None
    return emit(found[0], *(_rounded(part, op.dtype) for part in found[1]))


def _is_in_loop(x: Tensor) -> bool:
    return x.scope is not None and x.scope.hoists


def _uncast(x: Tensor) -> Tensor:
    found = made_by(x, p.Cast)
    return found[1][0] if found else x


def _rounded(part: Tensor, dtype: DType) -> Tensor:
    """`part` in `dtype`, from which it may have been widened to be joined."""
    source = _uncast(part)
    return source if source.dtype is dtype and dtype.computed_as is part.dtype else cast(part, dtype)


def _convolves(node: Node) -> bool:
    return node.op == p.Scan.name and any(inner.op == p.Conv.name for inner in node.regions[0].nodes)
