"""Rounds the weights of float32 products to 16 bits, which engines then keep as they are."""

from collections.abc import Iterator, Mapping

import numpy as np

from recurro.errors import ModelError
from recurro.ir.dims import product, symbols_of
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph, Value
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.array import cast
from recurro.ops.builder import Tensor, broadcast_to
from recurro.ops.composite import describe
from recurro.passes.rules.driver import Rules, emit
from recurro.passes.rules.rounding import gains_by_rounding, likely_size
from recurro.passes.rules.simplify import unrepeated

#: For each precision that has them, the dtype of the weights.
WEIGHT_DTYPES: Mapping[str | None, DType] = {"fp16": DType.F16, "bf16": DType.BF16}

#: The operands that may be weights, of the source ops that multiply.
FACTORS = {
    **dict.fromkeys(("matmul", "gemm", "einsum"), slice(0, 2)),
    **dict.fromkeys(("conv", "convolution", "conv_transpose"), slice(1, 2)),
    **dict.fromkeys(("rnn", "lstm", "gru"), slice(1, 3)),
}
#: Source ops that only move their operands' elements.
_MOVING = frozenset(
    {"identity", "reshape", "transpose", "slice", "split", "concat", "squeeze", "unsqueeze", "flatten"}
)
#: The constants of these are formulas, and not weights.
_EXACT = frozenset({"dft", "stft", "resize"})
#: Weights that are not constant are rounded in every call, which pays if each then serves this many rows.
_LEAST_ROWS = 16


def narrow_weights(graph: IRGraph, guards: Guards, dtype: DType, source: IRGraph, *, fed: bool) -> IRGraph:
    """A weight that folding has made too large for `dtype` stays float32.

    With `fed`, the engine multiplies `dtype` faster, and so gains by rounding weights that are not constant.
    """
    exact = frozenset().union(*(node.sources for node in source.walk() if node.op in _EXACT))
    scans = [node for node in graph.walk() if node.op == p.Scan.name] if fed else []
    steps = {n: x.attributes["steps"] for x in scans for inner in x.regions[0].nodes for n in inner.sources}
    rules = Rules()

    @rules.on(p.Matmul, p.Conv)
    def narrowed(op: p.Matmul | p.Conv, *operands: Tensor) -> Tensor | None:
        if not exact.isdisjoint(operands[0].builder.sources):
            return None
        for n, x in reversed(list(enumerate(operands))):
            known = unrepeated(x).known
            if x.dtype is DType.F32 and known is not None and _fits(known, dtype):
                small = broadcast_to(x.builder.constant(known, dtype), x.shape)
                return emit(op, *operands[:n], small, *operands[n + 1 :])
        x, weights = operands
        if not fed or any(y.dtype is not DType.F32 or unrepeated(y).known is not None for y in operands):
            return None
        rows = x.shape[-2] if isinstance(op, p.Matmul) else product((x.shape[0], *x.shape[2:]))
        if weights.scope is not x.scope:
            rows *= max((likely_size(steps.get(n, 1)) for n in x.builder.sources), default=1)
        # Weights that grow with the rows, as a self-attention's do, cost little while those are few.
        are_many = likely_size(rows) >= _LEAST_ROWS or symbols_of(rows) & symbols_of(weights.type.size)
        is_worth = are_many and gains_by_rounding(op, x, weights)
        return emit(op, x, cast(weights, dtype)) if is_worth else None

    return rules.apply(graph, guards)


def check_range(source: IRGraph, precision: str | None) -> None:
    """Refuses a stored weight that the precision cannot hold."""
    if (dtype := WEIGHT_DTYPES.get(precision)) is None:
        return
    outside = {
        inner: outer
        for node in source.walk()
        for region in node.regions
        for inner, outer in zip(reversed(region.inputs), reversed(node.operands), strict=False)
    }
    seen: set[Value] = set()
    for node in source.pruned().walk():
        factors = node.inputs[FACTORS.get(node.op, slice(0))]
        for name, array in (found for x in factors if x for found in _stored(x, outside, seen)):
            if array.dtype == np.float32 and not _fits(array, dtype):
                largest = np.abs(array[np.isfinite(array)]).max()
                raise ModelError(
                    f"{describe(node)}: the weight {name!r} holds {largest:g}, which is too large for "
                    f"{precision}; use another precision"
                ).at(node)


def _stored(value: Value, outside: Mapping[Value, Value], seen: set[Value]) -> Iterator[tuple[str, Array]]:
    """The stored tensors that `value` has elements of, but for those `seen` before."""
    pending = [value]
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if (node := value.producer) is None:
            pending += [outside[value]] if value in outside else []
        elif node.op == "constant":
            yield value.name, node.attributes["value"]
        elif node.op in _MOVING:
            pending += node.operands


def _fits(weights: Array, dtype: DType) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.array_equal(np.isinf(weights.astype(dtype.numpy)), np.isinf(weights)))
