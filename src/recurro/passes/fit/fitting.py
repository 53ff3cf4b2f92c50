"""Reshapes each `ChunkScan` for an engine. On a GPU it is parted and split, so that its kernels fill that."""

from collections.abc import Sequence
from functools import partial

from recurro.ir.dims import bounds, product
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.builder import Tensor
from recurro.passes.chunk_values import elements_of
from recurro.passes.dead_code import remove_dead_code
from recurro.passes.fit.axes import Cuts
from recurro.passes.fit.fission import parted
from recurro.passes.fit.rebuilding import Replacement, with_chunk_scans
from recurro.passes.fit.room import in_pieces, in_stages
from recurro.passes.fit.splitting import pieces_of, split, ways_to_split
from recurro.passes.fit.turning import TURNING
from recurro.passes.rules.driver import Rules, emit
from recurro.passes.rules.rounding import cast_beneath, likely_size

#: The most that work is taken to cost in a sequential kernel, as a multiple of its cost in a parallel one.
_MOST_PENALTY = 8
#: A block with more elements of carries than this has no room to fetch its chunks ahead.
_MOST_HELD = 128 * 64
#: A thread's piece of a state has at least this many elements, since each repeats the products of the keys.
_LEAST_PIECE = 4096


def fit_to_gpu(graph: IRGraph, guards: Guards, blocks: int, room: int) -> IRGraph:
    """The GPU runs so many `blocks` at once, each with `room` for so many bytes."""
    filling = [partial(step, blocks=blocks) for step in (_parted, _split)]
    shrinking = [partial(step, room=room) for step in (in_stages, in_pieces)]
    return _fitted(graph, guards, [_turned, *filling, *shrinking])


def fit_to_cpu(graph: IRGraph, guards: Guards, threads: int, *, narrow: bool) -> IRGraph:
    """Factors are rounded to bfloat16 only if the processor multiplies such `narrow` ones faster."""
    steps: list[Replacement] = [_widened] * (not narrow)
    return _fitted(graph, guards, [*steps, _turned, partial(_shared, threads=threads)])


def _fitted(graph: IRGraph, guards: Guards, steps: Sequence[Replacement]) -> IRGraph:
    for step in steps:
        graph = remove_dead_code(with_chunk_scans(graph, guards, step), guards)
    return graph


def _shared(op: p.ChunkScan, body: IRGraph, operands: Sequence[Tensor], *, threads: int) -> Sequence[Tensor]:
    """Splits large states, if there can never be as many items as threads."""
    items, state = (
        bounds(product(op.items))[1],
        sum(likely_size(product(x.shape)) for x in body.inputs[: op.carries]),
    )
    most = min(threads // items, state // _LEAST_PIECE)
    if most < 2:
        return operands[0].builder.emit_many(op, operands, [body])
    return split(op, body, operands, _filling(op, body, most * items))


def _widened(op: p.ChunkScan, body: IRGraph, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    rules = Rules()

    @rules.on(p.Matmul)
    def widen_the_factors(product: p.Matmul, a: Tensor, b: Tensor) -> Tensor | None:
        is_narrow = DType.BF16 in (a.dtype, b.dtype)
        return emit(product, *(cast_beneath(x, DType.F32) for x in (a, b))) if is_narrow else None

    return operands[0].builder.emit_many(op, operands, [rules.apply(body, operands[0].guards)])


def _turned(op: p.ChunkScan, body: IRGraph, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    return operands[0].builder.emit_many(op, operands, [TURNING.apply(body, operands[0].guards)])


def _parted(op: p.ChunkScan, body: IRGraph, operands: Sequence[Tensor], *, blocks: int) -> Sequence[Tensor]:
    """The yields stay with the carries, which then need not be stored, if their pieces can fill the GPU."""
    if not op.carries or op.chunks == 1:
        return operands[0].builder.emit_many(op, operands, [body])
    busy = likely_size(product(op.items)) * pieces_of(_for_blocks(op, body, blocks))
    keeps_yields = any(ways_to_split(op, body)) and 2 * busy > blocks
    penalty = min(max(blocks // busy, 1), _MOST_PENALTY)
    return parted(op, body, operands, penalty=penalty, keeps_yields=keeps_yields)


def _split(op: p.ChunkScan, body: IRGraph, operands: Sequence[Tensor], *, blocks: int) -> Sequence[Tensor]:
    return split(op, body, operands, _for_blocks(op, body, blocks) if op.carries else [])


def _for_blocks(op: p.ChunkScan, body: IRGraph, blocks: int) -> Cuts:
    """The pieces that fill the GPU, or more if their carries would be large."""
    least = -(-sum(map(elements_of, body.inputs[: op.carries])) // _MOST_HELD)
    return _filling(op, body, max(blocks, least * likely_size(product(op.items))))


def _filling(op: p.ChunkScan, body: IRGraph, blocks: int) -> Cuts:
    """As many pieces as all run at once."""
    most = max(blocks // likely_size(product(op.items)), 1)
    return [cuts for cuts in ways_to_split(op, body) if pieces_of(cuts) <= most][-1]
