"""Rules that turn the product of joined parts into a sum of products, one for each part.

Each term is then computed only as often as its own part changes: once, for a part that is the same in all the
steps of a scan.
"""

import functools
import operator
from collections.abc import Sequence
from itertools import accumulate

from recurro.ir.dims import product
from recurro.ops import primitives as p
from recurro.ops.array import cast, narrow
from recurro.ops.builder import Tensor, broadcast_to, reshape
from recurro.passes.rules.driver import made_by
from recurro.passes.rules.simplify import unrepeated


def product_for_each_part(op: p.Matmul, a: Tensor, b: Tensor) -> Tensor | None:
    """A cell that joins its input and its state before their product would keep both gradients in the
    loop."""
    parts = _parts(a, b)
    return _summed(parts, a, b) if parts else None


def repeated_part_once(op: p.Matmul, a: Tensor, b: Tensor) -> Tensor | None:
    """A state that is joined to each position of a memory need be multiplied only once."""
    parts = _parts(a, b) if a.dtype.is_float and b.rank == 2 else ()
    repeats = any(x.rank > 2 and x.known is None and _distinct(x).shape != x.shape for x in parts)
    return _summed(parts, a, b) if repeats else None


def _parts(a: Tensor, b: Tensor) -> Sequence[Tensor]:
    """What `a` joins along its last axis. It may then be cast, and for a single matrix its rows reshaped."""
    whole = a
    for _ in range(2):
        if rounded := made_by(whole, p.Cast):
            (whole,) = rounded[1]
        elif b.rank == 2 and (reshaped := made_by(whole, p.Reshape)):
            (whole,) = reshaped[1]
    joined = made_by(whole, p.Concat)
    return joined[1] if joined and joined[0].axis == whole.rank - 1 and whole.shape[-1] == a.shape[-1] else ()


def _summed(parts: Sequence[Tensor], a: Tensor, b: Tensor) -> Tensor:
    terms = []
    for part, start in zip(parts, accumulate((x.shape[-1] for x in parts), initial=0), strict=False):
        weights = narrow(b, -2, start, part.shape[-1])
        if b.rank > 2:
            terms.append(cast(part, a.dtype) @ weights)
            continue
        *rows, depth = (distinct := _distinct(part)).shape
        term = reshape(cast(distinct, a.dtype), (product(rows), depth)) @ weights
        terms.append(broadcast_to(reshape(term, (*rows, b.shape[1])), (*part.shape[:-1], b.shape[1])))
    return reshape(functools.reduce(operator.add, terms), (*a.shape[:-1], b.shape[-1]))


def _distinct(part: Tensor) -> Tensor:
    """`part` without the rows that only repeat others."""
    source = unrepeated(part)
    return broadcast_to(source, (*source.shape[:-1], part.shape[-1]))
