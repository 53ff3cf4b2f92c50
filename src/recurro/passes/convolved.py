"""Arranges a scan with convolutions so that each of them reads its operands where they already lie.

A convolution reads each element many times, so its operand must be in memory. Joining or rounding it would
cost every step one more kernel, and one more copy of an image.
"""

import functools
import operator
from collections.abc import Iterable
from itertools import accumulate

from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.ir.guards import Guards
from recurro.ops import control
from recurro.ops import primitives as p
from recurro.ops.array import cast, narrow
from recurro.ops.builder import Builder, Tensor
from recurro.passes.batch import Batcher, inline
from recurro.passes.batch_rules import Members
from recurro.passes.rules.driver import Rules, emit, made_by

#: More parts than this are joined.
_MAX_PARTS = 4
_IN_PARTS = Rules()


def in_place_operands(graph: IRGraph, guards: Guards) -> IRGraph:
    """Convolves the parts of a concatenation one by one, and rounds carries and sequences ahead of a step."""
    if not any(map(_convolves, graph.walk())):
        return graph
    graph, builder = _IN_PARTS.apply(graph, guards), Builder(guards)
    inputs = [Members(builder.input(TensorType(x.dtype, x.shape), x.name)) for x in graph.inputs]
    return builder.finish([x.tensor for x in _RoundingAhead(builder, 1).graph(graph, inputs)])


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


class _RoundingAhead(Batcher):
    """Builds a graph again. A cast that a convolution reads becomes a carry or a sequence of its own."""

    def nodes(self, nodes: Iterable[Node], known: dict[Value, Members]) -> None:
        outer = self._builder.sources
        for node in nodes:
            if _convolves(node):
                self._builder.sources = node.sources or outer
                results = self._with_casts(node, [known[x].tensor for x in node.operands])
                known.update(zip(node.outputs, map(Members, results), strict=True))
                self._builder.sources = outer
            else:
                super().nodes([node], known)

    def _with_casts(self, node: Node, operands: list[Tensor]) -> list[Tensor]:
        op, (body,) = p.Scan(**node.attributes), node.regions
        carries, sequences, invariants, lengths = op.split(operands)
        of_carries = _casts(body, body.inputs[: op.carries])
        of_sequences = _casts(body, body.inputs[op.carries : op.carries + op.sequences])
        moving = (*body.inputs[: op.carries], *of_carries, *body.inputs[op.carries :][: op.sequences])
        given = (*moving, *of_sequences, *body.inputs[op.carries + op.sequences :])
        rest = IRGraph(given, tuple(body.nodes_for(body.outputs, set(given))), body.outputs)

        def with_casts(values: Iterable[Tensor], casts: dict[Value, int]) -> list[Tensor]:
            plain = list(values)
            return [*plain, *(cast(plain[n], value.dtype) for value, n in casts.items())]

        def step(state: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            results = inline(self._builder, rest, [*state, *current, *invariants])
            return with_casts(results[: op.carries], of_carries), results[op.carries :]

        first, fed = with_casts(carries, of_carries), with_casts(sequences, of_sequences)
        last, stacks = control.scan(
            self._builder, step, first, fed, op.steps, reverse=op.reverse, lengths=lengths, longest=op.longest
        )
        return [*last[: op.carries], *stacks]


def _convolves(node: Node) -> bool:
    return node.op == p.Scan.name and any(inner.op == p.Conv.name for inner in node.regions[0].nodes)


def _casts(body: IRGraph, inputs: tuple[Value, ...]) -> dict[Value, int]:
    """The operands of convolutions that are casts of `inputs`, each with the position of its source."""
    operands = (node.operands[0] for node in body.nodes if node.op == p.Conv.name)
    casts = (x.producer for x in operands if x.producer and x.producer.op == p.Cast.name)
    return {x.outputs[0]: inputs.index(x.operands[0]) for x in casts if x.operands[0] in inputs}
