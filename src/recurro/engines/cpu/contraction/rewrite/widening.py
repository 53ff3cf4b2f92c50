"""Widens an operand of 16 bits by whole vectors, where tiles would do that an element at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from recurro.engines.cpu.contraction.schedule import multipliers_of
from recurro.engines.cpu.contraction.tiles import operand_load
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim, Symbol
from recurro.lower.kernels import Contraction, Map, Product, Step, Store
from recurro.lower.offsets import flat, points, step_along
from recurro.lower.scalar import Buffer, Load, Scalar, moving

S = TypeVar("S", bound=Step)


def with_wide_operands(
    steps: Sequence[S],
    target: Target,
    room: Callable[[Dim, Dim], Buffer],
    is_for_matrix_unit: Callable[[Contraction], object],
    bound: Sequence[Symbol] = (),
) -> list[S | Map | Contraction]:
    """`room` gives a float32 buffer for so many rows of such a depth. Outer loops take the `bound` axes."""
    result: list[S | Map | Contraction] = []
    copies: dict[tuple[Scalar, tuple[Symbol, ...]], Load] = {}

    def widened(kernel: Contraction, term: Product) -> Product:
        rows = (*(x for x in kernel.batch if x in term.operand.symbols and x not in bound), *kernel.rows)
        axes = (*rows, *term.axes)
        if step_along(operand_load(term).offset, term.axes[-1]) > 1:
            axes = (*term.axes, *rows)
        if (term.operand, axes) not in copies:
            copy = copies[term.operand, axes] = Load(room(points(rows), points(term.axes)), flat(axes))
            result.append(
                Map(moving(*axes), (Store(copy.buffer, copy.offset, term.operand),), kernel.sources)
            )
        return replace(term, operand=copies[term.operand, axes])

    for step in steps:
        if isinstance(step, Contraction) and not is_for_matrix_unit(step):
            pairs = zip(step.products, multipliers_of(step, target), strict=True)
            products = tuple(
                widened(step, x) if way.widens_operand and not x.valid else x for x, way in pairs
            )
            result.append(step if products == step.products else replace(step, products=products))
        else:
            result.append(step)
    return result
