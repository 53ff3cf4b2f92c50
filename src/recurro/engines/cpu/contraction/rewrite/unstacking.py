"""Lets products take their weights from the inputs that were stacked to make them, as two directions' are.

Packing then reads each matrix where it lies, and a product that packs nothing copies nothing.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from recurro.engines.cpu.contraction.weights.unpacked import LEAST_FOR_TWO_WAYS
from recurro.ir.dims import Dim, as_symbol
from recurro.lower.kernels import Contraction, Map, Product, Recurrence, Step, Store, loaded, stored
from recurro.lower.offsets import nominal
from recurro.lower.scalar import Buffer, Convert, Load, Rewriter, Scalar, choose_among, extent


def unstacked(steps: Sequence[Step]) -> Sequence[Step]:
    for stack, copies in list(_stacks(steps)):
        rewrite = Rewriter(replace=functools.partial(_from_parts, copies))
        others = [_with_weights(x, rewrite) if stack in loaded(x) else x for x in steps if x not in copies]
        steps = steps if any(stack in loaded(step) for step in others) else others
    return steps


def _stacks(steps: Sequence[Step]) -> Iterator[tuple[Buffer, list[Map]]]:
    """The large scratch buffers whose equal parts are copies of whole inputs, with those copies in order."""
    writers = defaultdict[Buffer, list[Step]](list)
    for step in steps:
        for buffer in stored(step):
            writers[buffer].append(step)
    for buffer, parts in writers.items():
        if buffer.role == "scratch" and parts[1:] and nominal(buffer.size) >= LEAST_FOR_TWO_WAYS:
            copies = [
                x
                for n, x in enumerate(parts)
                if isinstance(x, Map) and _is_copy(x, n, buffer.size // len(parts))
            ]
            if copies == parts:
                yield buffer, copies


def _is_copy(kernel: Map, part: int, size: Dim) -> bool:
    match kernel:
        case Map(
            (axis,), (Store(_, offset, Load(source, at) | Convert(Load(source, at)), ()),), ordered=False
        ):
            return source.role == "input" and (extent(axis), at, offset) == (
                size,
                axis.dim,
                axis.dim + part * size,
            )
    return False


def _from_parts(copies: Sequence[Map], x: Scalar) -> Scalar:
    """A load from the stack as one from the inputs, if the part that it reads is fixed or is an axis."""
    if not isinstance(x, Load) or x.buffer is not copies[0].stores[0].buffer:
        return x
    size, dtype = extent(copies[0].axes[0]), x.buffer.dtype
    part = x.offset // size
    if not isinstance(part, int) and as_symbol(part) is None:
        return x
    values = [Rewriter({copy.axes[0]: x.offset - part * size})(copy.stores[0].value) for copy in copies]
    # Storing to the stack would have rounded them.
    values = [y if isinstance(y, Load) and y.buffer.dtype is dtype else Convert(y, dtype) for y in values]
    return choose_among(part, values)


def _with_weights(step: Step, rewrite: Rewriter) -> Step:
    def products(terms: Sequence[Product]) -> tuple[Product, ...]:
        return tuple(replace(x, weights={n: rewrite(w) for n, w in x.weights.items()}) for x in terms)

    if isinstance(step, Recurrence):
        return replace(step, stages=tuple(replace(x, products=products(x.products)) for x in step.stages))
    return replace(step, products=products(step.products)) if isinstance(step, Contraction) else step
