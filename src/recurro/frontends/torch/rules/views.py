"""The ops whose results share memory with their operand. Each result is a lens on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from recurro.errors import UnsupportedError
from recurro.frontends.torch.parts import Complex
from recurro.frontends.torch.rules.table import OpCall
from recurro.frontends.torch.rules.values import positions
from recurro.frontends.torch.sketch import Size, Term, concat, is_fixed, where

_LAST = (1 << 63) - 1


def _read_only(whole: Term, part: Term) -> Term:
    raise UnsupportedError("it writes through a view whose elements overlap or lie diagonally")


@dataclass(frozen=True)
class Lens:
    """`get` makes a view from the whole. `put` gives the whole once the view has been overwritten."""

    get: Callable[[Term], Term]
    put: Callable[[Term, Term], Term] = _read_only

    def then(self, inner: Lens) -> Lens:
        return Lens(
            lambda x: inner.get(self.get(x)), lambda x, part: self.put(x, inner.put(self.get(x), part))
        )

    def on_parts(self) -> Lens:
        """The same view of a complex tensor."""

        def put(x: Term, part: Term) -> Term:
            old, new = Complex.inside(x), Complex.inside(part)
            return Complex(self.put(old.real, new.real), self.put(old.imag, new.imag)).joined()

        return Lens(lambda x: Complex.inside(x).each(self.get).joined(), put)


#: Each takes the fake results, then the op's arguments with fake tensors, and gives a lens for each result.
VIEWS: dict[str, Callable[..., Sequence[Lens]]] = {}


#: The views that know the parts of complex numbers, or serve both at once.
_OF_WHOLES = ("aten._conj", "aten.view_as_real", "aten.detach", "aten.alias")


def lenses_of(name: str, results: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Sequence[Lens]:
    """Those of the view op of that name."""
    lenses = VIEWS[name](results, x, *args, **kwargs)
    return [lens.on_parts() for lens in lenses] if x.is_complex() and name not in _OF_WHOLES else lenses


def _view(*names: str) -> Callable[[Callable[..., Sequence[Lens]]], None]:
    return lambda make: VIEWS.update((x if x.startswith("prims.") else f"aten.{x}", make) for x in names)


def unrecorded(old: Term, new: Term) -> Term:
    """`new` with the gradient of `old`, which is what a write that autograd does not see leaves."""
    return new.wide().detached() + (old.wide() - old.wide().detached()) if old.dtype.is_float else new


SAME = Lens(lambda x: x, lambda x, part: part)
DETACHED = Lens(Term.detached, unrecorded)


def _reshape(before: Sequence[Size], after: Sequence[Size]) -> Lens:
    return Lens(lambda x: x.reshaped(after), lambda x, part: part.reshaped(before))


def _permute(order: Sequence[int]) -> Lens:
    back = sorted(range(len(order)), key=order.__getitem__)
    return Lens(lambda x: x.transposed(order), lambda x, part: part.transposed(back))


def _piece(whole: torch.Tensor, axis: int, start: Size, end: Size, step: int = 1) -> Lens:
    """The bounds are as in a Python slice."""
    axis, size = axis % whole.ndim, whole.shape[axis]

    def put(x: Term, part: Term) -> Term:
        if step == 1:
            return concat([x.sliced(axis, 0, start), part, x.sliced(axis, end, _LAST)], axis)
        places = range(int(size))[int(start) : int(end) : step]
        spread = part.apply(
            "gather", x.sketch.sizes([places.index(n) if n in places else 0 for n in range(size)]), axis=axis
        )
        chosen = x.sketch.sizes([n in places for n in range(size)]) > 0
        return where(chosen.unsqueezed(*range(1, whole.ndim - axis)), spread.wide(), x.wide())

    is_all = step == 1 and is_fixed(start) and is_fixed(end) and (start, end) == (0, _LAST)
    return SAME if is_all else Lens(lambda x: x.sliced(axis, start, end, step), put)


def _entry(whole: torch.Tensor, axis: int, index: Size) -> Lens:
    axis, is_last = axis % whole.ndim, is_fixed(index) and index == -1
    squeeze = Lens(lambda x: x.squeezed(axis), lambda x, part: part.unsqueezed(axis))
    lens = _piece(whole, axis, index, _LAST if is_last else index + 1).then(squeeze)
    if axis < whole.ndim - 1 or not is_fixed(index):
        return lens
    return Lens(lambda x: x.parts[int(index)] if x.parts else lens.get(x), lens.put)


def _conjugate(x: Term) -> Term:
    return Complex.inside(x).conjugate().joined()


_view("alias", "prims.view_of", "view_as_real", "view_as_complex")(lambda results, x: [SAME])
_view("_conj")(lambda results, x: [Lens(_conjugate, lambda x, part: _conjugate(part))])
_view("_neg_view")(lambda results, x: [Lens(Term.__neg__, lambda x, part: -part)])
_view("detach")(lambda results, x: [DETACHED])
_view("view", "_reshape_alias", "squeeze", "prims.squeeze", "prims.split_dim", "prims.collapse_view")(
    lambda results, x, *_: [_reshape(x.shape, results[0].shape)]
)
_view("permute", "prims.transpose")(lambda results, x, dims: [_permute([n % x.ndim for n in dims])])
_view("t")(lambda results, x: [_permute(range(x.ndim)[::-1])])
_view("select")(lambda results, x, dim, index: [_entry(x, dim, index)])
_view("unbind")(lambda results, x, dim=0: [_entry(x, dim, n) for n in range(len(results))])


@_view("unsqueeze")
def _unsqueeze(results: Any, x: torch.Tensor, dim: int) -> list[Lens]:
    return [Lens(lambda x: x.unsqueezed(dim), lambda x, part: part.squeezed(dim))]


@_view("transpose")
def _transpose(results: Any, x: torch.Tensor, first: int, second: int) -> list[Lens]:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return [_permute(order)]


@_view("slice")
def _slice(
    results: Any, x: torch.Tensor, dim: int = 0, start: Size = None, end: Size = None, step: int = 1
) -> list[Lens]:
    return [_piece(x, dim, 0 if start is None else start, _LAST if end is None else end, step)]


@_view("split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes")
def _split(results: Any, x: torch.Tensor, sizes: Any, dim: int = 0) -> list[Lens]:
    ends = list(accumulate((part.shape[dim] for part in results), initial=0))
    return [_piece(x, dim, ends[n], ends[n + 1]) for n in range(len(results))]


@_view("expand")
def _expand(results: Any, x: torch.Tensor, *_: Any, **__: Any) -> list[Lens]:
    shape = tuple(results[0].shape)
    return [SAME if str(shape) == str(tuple(x.shape)) else Lens(lambda x: x.expanded(shape))]


@_view("prims.broadcast_in_dim")
def _broadcast(results: Any, x: torch.Tensor, shape: Sequence[Size], kept: Sequence[int]) -> list[Lens]:
    return [Lens(lambda x: x.unsqueezed(*(n for n in range(len(shape)) if n not in kept)).expanded(shape))]


@_view("diagonal")
def _diagonal(results: Any, x: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> list[Lens]:
    rows, columns = dim1 % x.ndim, dim2 % x.ndim
    order = [*(n for n in range(x.ndim) if n not in (rows, columns)), rows, columns]
    *outer, count = results[0].shape
    width = x.shape[columns]
    start = offset if offset > 0 else -offset * width
    flat = _permute(order).then(Lens(lambda y: y.reshaped([*outer, x.shape[rows] * width])))
    return [Lens(lambda y: flat.get(y).sliced(-1, start, start + count * (width + 1) - width, width + 1))]


@_view("unfold")
def _unfold(results: Any, x: torch.Tensor, dimension: int, size: int, step: int) -> list[Lens]:
    axis, (result,) = dimension % x.ndim, results

    def get(y: Term) -> Term:
        call = OpCall(y.sketch, result, exports=False)
        places = positions(call, result.shape[axis]).unsqueezed(1) * step + positions(call, size)
        order = [*(n for n in range(result.ndim) if n != axis + 1), axis + 1]
        return y.apply("gather", places, axis=axis).transposed(order)

    return [Lens(get)]
