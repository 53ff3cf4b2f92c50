"""Rounds the float32 factor of a product whose other factor is bfloat16, for machines that multiply two such
factors more quickly. Sums stay float32, and so do the states of a scan: its products read rounded copies."""

from collections.abc import Sequence

from recurro.ir.dims import Dim, bounds, evaluate, product, symbols_of
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.array import cast
from recurro.ops.builder import Tensor
from recurro.passes.dead_code import remove_dead_code
from recurro.passes.rules.casts_ahead import with_casts_ahead
from recurro.passes.rules.driver import Rules, emit, made_by

#: With fewer terms in a sum, or fewer results for an element, rounding takes longer than it saves.
_LEAST_DEPTH, _LEAST_RESULTS = 32, 9
#: The rounded copy of an input with more elements than this goes through memory, and must serve more.
_CACHED, _LEAST_FAR_RESULTS = 1 << 19, 64
#: Beside a product with so few weights, a rounded copy that speeds nothing up takes noticeable time.
_FEW_WEIGHTS = 1 << 15
_PRODUCTS = frozenset({p.Matmul.name, p.Conv.name, p.ConvGradient.name})


def has_bfloat16_factors(graph: IRGraph) -> bool:
    return any(map(_bfloat16_factors, graph.walk()))


def round_factors(graph: IRGraph, guards: Guards, least_rows: int) -> IRGraph:
    """The machine gains only in products of at least `least_rows`."""
    rules = Rules()

    @rules.on(p.Matmul, p.Conv, p.ConvGradient)
    def round_the_other_factor(op: p.Primitive, a: Tensor, b: Tensor) -> Tensor | None:
        if {a.dtype, b.dtype} != {DType.F32, DType.BF16} or not gains_by_rounding(op, a, b):
            return None
        rows, weights = (bounds(product(shape))[1] for shape in (a.shape[:-1], b.shape[-2:]))
        is_small = isinstance(op, p.Matmul) and rows < least_rows and weights <= _FEW_WEIGHTS
        return None if is_small else emit(op, *(cast_beneath(x, DType.BF16) for x in (a, b)))

    graph = with_casts_ahead(rules.apply(graph, guards), guards, _bfloat16_factors)
    return remove_dead_code(graph, guards)


def _bfloat16_factors(node: Node) -> Sequence[Value]:
    return [x for x in node.operands if x.dtype is DType.BF16] if node.op in _PRODUCTS else ()


def gains_by_rounding(op: p.Primitive, a: Tensor, b: Tensor) -> bool:
    """Whether a product is deep and wide enough to pay for rounding its float32 factor, by default `a`."""
    if isinstance(op, p.Conv):
        depth, results = product(b.shape[1:]), b.shape[0] // op.groups
    elif isinstance(op, p.ConvGradient):
        depth, results = product((b.shape[0], *b.shape[2:])), b.shape[1] // op.groups
    else:
        wide, results = (a, b.shape[-1]) if a.dtype is DType.F32 else (b, a.shape[-2])
        depth, is_far = a.shape[-1], wide.value.producer is None and likely_size(wide.type.size) > _CACHED
        if is_far and bounds(results)[1] < _LEAST_FAR_RESULTS:
            return False
    return bounds(depth)[1] >= _LEAST_DEPTH and bounds(results)[1] >= _LEAST_RESULTS


def likely_size(size: Dim) -> int:
    return evaluate(size, {x: x.likely or bounds(x.dim)[1] for x in symbols_of(size)})


def cast_beneath(x: Tensor, dtype: DType) -> Tensor:
    """Casts beneath the views that made `x`, so that all views of a value share one copy of it.

    If `x` was cast from that dtype, this gives the value from before.
    """
    if x.dtype is dtype:
        return x
    if (earlier := made_by(x, p.Cast)) and earlier[1][0].dtype is dtype:
        return earlier[1][0]
    for kind in (p.Reshape, p.Transpose, p.Concat):
        if view := made_by(x, kind, sole=kind is p.Concat):
            return emit(view[0], *(cast_beneath(y, dtype) for y in view[1]))
    return cast(x, dtype)
