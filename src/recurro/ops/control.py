"""Builds scans, loops and branches from Python functions on tensors.

A function may use any tensor of the graphs around it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from recurro.ir.dims import Dim, Shape
from recurro.ir.graph import IRGraph, TensorType, Value
from recurro.ops import primitives as p
from recurro.ops.array import iota, narrow
from recurro.ops.builder import Builder, Tensor, reshape

Step: TypeAlias = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
ChunkResults: TypeAlias = tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]
ChunkBody: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], ChunkResults]


def scan(
    builder: Builder,
    step: Step,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    steps: Dim,
    *,
    reverse: Sequence[bool] = (False,),
    lengths: Tensor | None = None,
    longest: Dim = 0,
) -> tuple[list[Tensor], list[Tensor]]:
    """The last carries and stacked yields of step(carries, a step of each sequence) -> (carries, yields).

    `lengths` has been through `bounded`. The `Scan` primitive says what it, `reverse` and `longest` mean.
    """
    with builder.region(hoists=True) as scope:
        state = [builder.input(TensorType(x.dtype, x.shape[longest != 0 :])) for x in carries]
        current = [builder.input(TensorType(x.dtype, x.shape[1:])) for x in sequences]
        following, yields = step(state, current)
        body = builder.finish([*following, *yields])
    return close_scan(builder, body, carries, sequences, scope.captures, steps, reverse, lengths, longest)


def close_scan(
    builder: Builder,
    body: IRGraph,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    captures: Iterable[Tensor],
    steps: Dim,
    reverse: Sequence[bool] = (False,),
    lengths: Tensor | None = None,
    longest: Dim = 0,
) -> tuple[list[Tensor], list[Tensor]]:
    """Emits the scan of a finished body."""
    op = scan_of(body, len(carries), len(sequences), steps, reverse, lengths is not None, longest)
    operands = [*carries, *sequences, *captures, *([] if lengths is None else [lengths])]
    results = builder.emit_many(op, operands, [body])
    return results[: len(carries)], results[len(carries) :]


def scan_of(
    body: IRGraph,
    carries: int,
    sequences: int,
    steps: Dim,
    reverse: Sequence[bool] = (False,),
    masked: bool = False,
    longest: Dim = 0,
) -> p.Scan:
    yields = body.outputs[carries:]
    shapes, dtypes = tuple(y.shape for y in yields), tuple(y.dtype for y in yields)
    return p.Scan(steps, carries, sequences, tuple(reverse), masked, shapes, dtypes, longest)


def chunk_scan(
    builder: Builder,
    body: ChunkBody,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    summaries: Sequence[Tensor],
    *,
    items: Shape,
    steps: Dim,
    size: int,
    reverse: bool = False,
) -> ChunkResults:
    """The last carries, yields and summaries of a `ChunkScan`. Its body takes and gives three such lists.

    That body may use no tensor from around it but constants.
    """
    op = p.ChunkScan(items, steps, size, len(carries), len(sequences), 0, reverse)
    operands = [*carries, *sequences, *summaries]
    with builder.region(hoists=False) as scope:
        inputs = [builder.input(type) for type in op.body_inputs([x.type for x in operands])]
        following, yields, entries = body(*op.split(inputs))
        graph = builder.finish([*following, *yields, *entries])
    assert not scope.captures
    op = replace(op, yields=len(yields))
    return op.split_results(builder.emit_many(op, operands, [graph]))


def while_loop(body: Callable[[list[Tensor]], Sequence[Tensor]], carries: Sequence[Tensor]) -> list[Tensor]:
    """Repeats carries = body(carries) for as long as the first of them, a bool scalar, is true."""
    builder = carries[0].builder
    with builder.region(hoists=True) as scope:
        graph = builder.finish(body([builder.input(x.type) for x in carries]))
    return builder.emit_many(p.While(len(carries)), [*carries, *scope.captures], [graph])


def branch(
    condition: Tensor, then: Callable[[], Sequence[Tensor]], otherwise: Callable[[], Sequence[Tensor]]
) -> list[Tensor]:
    """The results of one of two functions, chosen at run time by a bool scalar."""
    builder, arms = condition.builder, []
    for arm in (then, otherwise):
        with builder.region(hoists=False) as scope:
            arms.append((builder.finish(arm()), scope.captures))
    operands = list(dict.fromkeys(x for _, captures in arms for x in captures))
    regions = [
        IRGraph(tuple(captures.get(x) or Value(x.type) for x in operands), graph.nodes, graph.outputs)
        for graph, captures in arms
    ]
    return builder.emit_many(p.If(), [condition, *operands], regions)


def is_below(builder: Builder, size: Dim, limit: int) -> Tensor:
    """Tests at run time a size that is at least 1.

    A comparison of dims would be settled now, by a guard, and the other calls would then compile again.
    """
    return reshape(narrow(iota(builder, size), 0, size - 1, 1), ()) < limit - 1
