"""Chooses the kernels that run with denormals, and rewrites them for it. All others flush them to zero.

Arithmetic on a denormal can take a hundred times as long, and a state that decays through silence stays one.
"""

import math
from collections.abc import Collection
from dataclasses import replace

from recurro.ir.dtype import DType
from recurro.ir.signature import Signature
from recurro.lower.denormals import Computed, Denormals, smallest_normal
from recurro.lower.kernels import (
    Kernel,
    Program,
    Recurrence,
    Step,
    Store,
    rebuilt,
    with_kernels,
)
from recurro.lower.scalar import Apply, Convert, Fold, Load, Read, Rewriter, Scalar, Sum, walk
from recurro.lower.views import number

#: Far enough down, exp(x) is exp(x + shift) / exp(shift), and so is the sigmoid. The addition is exact there.
_SHIFT = 32


def with_denormals(program: Program, signature: Signature) -> tuple[Program, Collection[Step]]:
    """The program rewritten for denormals, and those of its kernels that must run with them."""
    denormals = Denormals(program, signature)
    computed = (x for x in (*denormals.kept, *denormals.readers) if isinstance(x, Computed))
    chosen = {
        x.kernel for x in computed if isinstance(x.scalar, Apply | Convert | Fold | Sum) or _rounds(x.kernel)
    }
    in_order = (kernel for kernel in denormals.kernels if kernel in chosen)
    changed = {kernel: _rewritten(kernel, denormals) for kernel in in_order}
    steps = with_kernels(program.steps, lambda kernel: changed.get(kernel, kernel))
    return replace(program, steps=steps), set(changed.values())


def _rounds(kernel: Kernel) -> bool:
    """Whether it stores bfloat16. The instruction that rounds to that would flush even a plain copy."""
    return any(store.buffer.dtype is DType.BF16 for store in kernel.stores)


def _rewritten(kernel: Kernel, denormals: Denormals) -> Kernel:
    """The kernel with exponentials that give denormals where those are kept.

    A result that need not keep them is flushed as it is stored, so that no state decays into them.
    """
    given: dict[Scalar, Scalar] = {}
    rewrite = Rewriter(given=given)
    for x in walk(kernel.scalars):
        if (
            isinstance(x, Apply)
            and x.function in ("exp", "sigmoid")
            and Computed(kernel, x) in denormals.kept
        ):
            given[x] = _down_to_denormals(x.function, rewrite(x.operands[0]))

    def stored(value: Scalar) -> Scalar:
        place = Computed(kernel, value)
        is_left = isinstance(value, Load | Read) or place in denormals.kept or not denormals.can_arise(place)
        return rewrite(value) if is_left else _flushed(rewrite(value))

    def stores(old: tuple[Store, ...]) -> tuple[Store, ...]:
        return tuple(replace(x.rewritten(rewrite), value=stored(x.value)) for x in old)

    result = rebuilt(kernel, stores, rewrite)
    if not (isinstance(kernel, Recurrence) and isinstance(result, Recurrence)):
        return result
    carried = {carry.following for carry in kernel.carries}
    stages = []
    for old, new in zip(kernel.stages, result.stages, strict=True):
        writes = (
            replace(write, value=stored(was.value)) if was.slot in carried else write
            for was, write in zip(old.writes, new.writes, strict=True)
        )
        stages.append(replace(new, writes=tuple(writes)))
    return replace(result, stages=tuple(stages))


def _down_to_denormals(function: str, x: Scalar) -> Scalar:
    def select(yes: float, no: float) -> Scalar:
        is_far = Apply("lt", (x, number(math.log(smallest_normal(x.dtype)) + 2, x.dtype)))
        return Apply("select", (is_far, number(yes, x.dtype), number(no, x.dtype)))

    return Apply(
        "mul", (Apply(function, (Apply("add", (x, select(_SHIFT, 0))),)), select(math.exp(-_SHIFT), 1))
    )


def _flushed(x: Scalar) -> Scalar:
    """`x` with denormals made zero. A product with zero keeps the sign."""
    is_tiny = Apply("lt", (Apply("abs", (x,)), number(smallest_normal(x.dtype), x.dtype)))
    return Apply("select", (is_tiny, Apply("mul", (x, number(0, x.dtype))), x))
