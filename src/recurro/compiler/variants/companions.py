"""Tells whether a variant with symbols needs a companion: one with fewer, for the sizes of its first call."""

from recurro.compiler.pipeline import Unit
from recurro.compiler.variants.flops import product_flops
from recurro.compiler.variants.key import VariantKey
from recurro.ir.dims import bounds, evaluate, symbols_of
from recurro.ir.graph import IRGraph
from recurro.ops import primitives as p
from recurro.passes.ranges import free_steps

#: The arithmetic of one frame of a stream. Less takes no longer than the call itself, and more hides what
#: symbols cost: loops of one pass, taps that meet only padding, and tiles that are not full.
_LEAST_FLOPS, _MOST_FLOPS = 1 << 14, 1 << 24
#: With this share of the arithmetic in recurrences, schedules for one number of rows pay for compiling twice.
_RECURRENT_SHARE = 0.9


def companion_symbols(unit: Unit, key: VariantKey) -> tuple[str, ...] | None:
    """The names of the symbols that the companion keeps, or None if it would not be clearly faster.

    The answer is that for the sizes that the key is tuned for, so it holds for all the calls of that key.
    """
    symbols, graph = unit.signature.symbols, unit.graph
    if unit.code.image is None or not symbols:
        return None
    likely = {symbol.name: symbol.likely or symbol.low for symbol in key.hints}
    sizes = {x: min(max(likely[x.name], x.low), bounds(x.dim)[1]) for x in symbols}
    flops, lengths = evaluate(product_flops(graph), sizes), list(free_steps(graph))
    if flops < _LEAST_FLOPS:
        return None
    if flops <= _MOST_FLOPS and all(evaluate(steps, sizes) <= 1 for steps in lengths):
        return ()
    if any(kernel.obstacle for kernel in unit.code.kernels):
        return ()  # With fixed sizes the recurrence may be fused.
    kept = tuple(x.name for x in symbols if any(x in symbols_of(steps) for steps in lengths))
    scans = IRGraph((), tuple(node for node in graph.nodes if node.op == p.Scan.name), ())
    is_recurrent = evaluate(product_flops(scans), sizes) >= _RECURRENT_SHARE * flops
    return kept if is_recurrent and len(kept) < len(symbols) else None
