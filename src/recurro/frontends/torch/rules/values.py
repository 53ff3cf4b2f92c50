"""Rules for the ops that make, copy, join and pad tensors."""

from collections.abc import Sequence
from typing import Any

from recurro.frontends.torch.rules.pointwise import select
from recurro.frontends.torch.rules.table import OpCall, rule
from recurro.frontends.torch.sketch import Operand, Size, Term, concat, dtype_of, is_fixed
from recurro.ir.dtype import DType

_FIRST, _LAST = -(1 << 63), (1 << 63) - 1


def filled(call: OpCall, value: Operand) -> Term:
    return call.promoted(value).expanded(call.result.shape)


def positions(call: OpCall, size: Size) -> Term:
    """0, 1, ... up to `size`."""
    sketch = call.sketch
    if is_fixed(size):
        return sketch.sizes(range(int(size)))
    return sketch.sizes([size]).apply("range", *(sketch.term(n, DType.I64) for n in (0, size, 1)))


_ZEROS = """zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided
    empty_permuted prims.empty_strided prims.empty_permuted"""
rule(*_ZEROS.split())(lambda call, *_, **__: filled(call, 0))
rule("ones", "ones_like", "new_ones")(lambda call, *_, **__: filled(call, 1))
rule("full", "full_like", "fill", "copy")(lambda call, _, value, *rest, **__: filled(call, value))
rule("new_full")(lambda call, x, size, value, **_: filled(call, value))
rule("scalar_tensor")(lambda call, value, **_: call.promoted(value))
rule("clone", "prims.clone", "lift_fresh_copy")(lambda call, x, **_: x)
rule("_unsafe_view")(lambda call, x, shape: x.reshaped(call.result.shape))


@rule("_to_copy", "prims.convert_element_type")
def converted(call: OpCall, x: Term, *_: Any, **__: Any) -> Term:
    return x if x.like.dtype == call.result.dtype else x.to(dtype_of(call.result.dtype))


@rule("arange")
def arange(call: OpCall, *bounds: Any, step: Any = 1, **_: Any) -> Term:
    start, step = bounds[0] if bounds[1:] else 0, bounds[2] if bounds[2:] else step
    dtype = DType.F64 if any(isinstance(x, float) for x in (start, step)) else DType.I64
    return call.promoted(positions(call, call.result.shape[0]).to(dtype) * step + start)


@rule("prims.iota")
def iota(call: OpCall, length: Size, *, start: Size, step: Size, **_: Any) -> Term:
    return call.promoted(positions(call, length) * step + start)


@rule("cat", "prims.cat")
def cat(call: OpCall, parts: Sequence[Term], dim: int = 0) -> Term:
    kept = [part for part in parts if part.rank == call.result.ndim]  # torch skips empty vectors
    if len({part.dtype for part in kept}) > 1:
        kept = [call.promoted(part) for part in kept]
    return concat(kept, dim)


@rule("stack")
def stack(call: OpCall, parts: Sequence[Term], dim: int = 0) -> Term:
    return concat([call.promoted(part).unsqueezed(dim) for part in parts], dim)


@rule("flip", "prims.rev")
def flip(call: OpCall, x: Term, dims: Sequence[int]) -> Term:
    for axis in dims if x.rank else ():
        x = x.sliced(axis, -1, _FIRST, -1)
    return x


@rule("roll")
def roll(call: OpCall, x: Term, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Any:
    if not dims:
        return NotImplemented
    for shift, axis, size in [(n, axis, x.shape[axis]) for n, axis in zip(shifts, dims, strict=True)]:
        cut = -shift % size
        x = concat([x.sliced(axis, cut, _LAST), x.sliced(axis, 0, cut)], axis)
    return x


@rule("repeat")
def repeat(call: OpCall, x: Term, repeats: Sequence[Size]) -> Term:
    return x.unsqueezed(*range(len(repeats) - x.rank)).apply("tile", call.sketch.sizes(repeats))


def _padded(call: OpCall, x: Term, pad: Sequence[Size], fill: Term | None, mode: str) -> Term:
    """torch lists the last axis first."""
    whole = [0] * (2 * x.rank - len(pad))
    sides = [*pad, *whole]
    return x.apply("pad", call.sketch.sizes([*sides[-2::-2], *sides[::-2]]), fill, mode=mode)


@rule("constant_pad_nd")
def constant_pad(call: OpCall, x: Term, pad: Sequence[Size], value: Any = 0) -> Term:
    return _padded(call, x, pad, call.sketch.term(value, x.dtype), "constant")


rule("reflection_pad1d", "reflection_pad2d")(lambda call, x, pad: _padded(call, x, pad, None, "reflect"))
rule("replication_pad1d", "replication_pad2d")(lambda call, x, pad: _padded(call, x, pad, None, "edge"))


def _offsets(call: OpCall, shape: Sequence[Size]) -> Term:
    """How far each element of a matrix lies above the diagonal."""
    return positions(call, shape[-1]) - positions(call, shape[-2]).unsqueezed(1)


rule("tril")(lambda call, x, diagonal=0: select(call, _offsets(call, x.shape) > diagonal, 0, x))
rule("triu")(lambda call, x, diagonal=0: select(call, _offsets(call, x.shape) < diagonal, 0, x))
rule("eye")(lambda call, *_, **__: call.promoted(_offsets(call, call.result.shape).equals(0)))
