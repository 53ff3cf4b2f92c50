"""Takes products out of a recurrence's stages, so that they can be done ahead for many steps at once.

A projection is such a product, usually of the input. Each engine lays out the sums that it stores.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from recurro.lower.kernels import Product, Stage
from recurro.lower.scalar import Read, Rewriter, Scalar, Sum, added
from recurro.lower.views import number


def needs_state(product: Product) -> bool:
    """Whether a stage's product must wait for its step. Any other can be a projection."""
    return isinstance(product.operand, Read)


def resuming(done: Mapping[int, Scalar], remaining: Iterable[Product], *, done_first: bool) -> Rewriter:
    """A rewriter that starts each sum from the part of it that is `done`, which is given by its number.

    A sum that none of the `remaining` products feeds becomes a plain value. `done_first` says which side of
    the addition that part takes.
    """
    fed = {n for product in remaining for n in product.weights}

    def resumed(x: Scalar) -> Scalar:
        if not isinstance(x, Sum) or x.number not in done:
            return x
        terms = [done[x.number], *([] if x.start is number(0, x.dtype) else [x.start])]
        start = added(terms if done_first else reversed(terms))
        return Sum(x.number, start) if x.number in fed else start

    return Rewriter(replace=resumed)


def renumbered(stage: Stage, scale: int, shift: int) -> Stage:
    """The stage with sum n as number `n * scale + shift`, so that it can share a kernel with other stages."""
    products = (
        replace(p, weights={n * scale + shift: w for n, w in p.weights.items()}) for p in stage.products
    )
    rewrite = Rewriter(replace=lambda x: Sum(x.number * scale + shift, x.start) if isinstance(x, Sum) else x)
    return replace(stage, products=tuple(products)).rewritten(rewrite)
