"""Differentiates a `CustomGradient`, by building its region."""

from collections.abc import Collection, Sequence

from recurro.ir.graph import Node
from recurro.ops import primitives as p
from recurro.ops.array import cast, full
from recurro.ops.builder import Tensor, pointwise
from recurro.passes.batch import inline
from recurro.passes.differentiate.gradient import wide
from recurro.passes.differentiate.tape import Pullback


def custom_rule(
    node: Node, operands: Sequence[Tensor], active: Collection[int], *, again: bool
) -> tuple[list[Tensor], Pullback]:
    """The op stays only if what is built will be differentiated `again`."""
    op, (region,), builder = p.CustomGradient(**node.attributes), node.regions, operands[0].builder
    outputs = builder.emit_many(op, operands, [region.copied()]) if again else list(operands[: op.results])

    def pullback(seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        given = [
            full(builder, y.shape, 0, y.dtype) if g is None else cast(g, y.dtype)
            for g, y in zip(seeds, outputs, strict=True)
        ]
        built = inline(builder, region, [*given, *outputs, *operands[op.results :]])
        found = {n: wide(g) for n, g in enumerate(built, op.results) if n in active}
        if not op.linear:
            # It may be a value of the forward pass. A scan must tell that from its sum over the steps.
            found = {n: pointwise("instead", g, g) for n, g in found.items()}
        return [found.get(n) for n in range(len(operands))]

    return outputs, pullback
