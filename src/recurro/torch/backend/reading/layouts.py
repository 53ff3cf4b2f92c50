"""Recognises the tensors of a loop's steps as the parts of one tensor, such as `x[:, t]` or `x.unbind(1)`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from recurro.ir.graph import Value
from recurro.torch.backend.reading.flow import CallFlow, OperandAt, call_of, shape_of

ALL = slice(None)


class Layout(NamedTuple):
    """How the steps lie in a tensor: along `axis`, each with `width` entries of it or without it."""

    axis: int = 0
    width: int | None = None
    is_reversed: bool = False

    def parted(self, x: torch.Tensor) -> torch.Tensor:
        """A view in which the steps have an axis to themselves."""
        return x if self.width is None else x.unflatten(self.axis, (-1, self.width))

    def merged(self, y: torch.Tensor) -> torch.Tensor:
        return y if self.width is None else y.flatten(self.axis, self.axis + 1)

    def in_order(self, parted: torch.Tensor) -> torch.Tensor:
        """With the steps along the first axis, in the order in which they run."""
        x = parted.movedim(self.axis, 0)
        return x.flip(0) if self.is_reversed else x

    def arranged(self, y: torch.Tensor) -> torch.Tensor:
        """The inverse of `in_order`."""
        return (y.flip(0) if self.is_reversed else y).movedim(0, self.axis)


class Indexing(NamedTuple):
    """`whole[key]`. The key has None, or an entry for each axis: an int, or a slice with both bounds."""

    whole: Value
    key: tuple[Any, ...]

    @staticmethod
    def of(whole: Value, index: Any, shape: Sequence[Any]) -> Indexing | None:
        """None unless the index is made of constants and picks a view."""
        parts = list(index) if isinstance(index, tuple) else [index]
        if not all(map(_is_plain, parts)) or parts.count(...) > 1:
            return None
        at = parts.index(...) if ... in parts else len(parts)
        parts[at : at + 1] = [ALL] * (len(shape) - sum(x is not None and x is not ... for x in parts))
        sizes = iter(shape)
        return Indexing(whole, tuple([x if x is None else _bounded(x, next(sizes)) for x in parts]))

    def is_apart_from(self, other: Indexing) -> bool:
        pairs = zip(*([x for x in place.key if x is not None] for place in (self, other)), strict=True)
        return any(type(a) is type(b) is int and min(a, b) >= 0 and a != b for a, b in pairs)


def _is_plain(part: Any) -> bool:
    if isinstance(part, slice):
        return all(x is None or type(x) is int for x in (part.start, part.stop, part.step))
    return part is None or part is ... or type(part) is int


def _bounded(part: Any, size: Any) -> Any:
    if not isinstance(size, int) or part == ALL:
        return part
    if isinstance(part, int):
        return part % size
    start, stop, step = part.indices(size)
    return slice(start, stop, None if step == 1 else step)


def place_of(flow: CallFlow, value: Value) -> Indexing | None:
    """Where a value lies in the tensor from which its producer takes it, if that is all that this does."""
    node = value.producer
    if (
        node is None
        or not flow.is_tensor(value)
        or not (call := call_of(node)).args
        or call.args[0] != OperandAt(0)
    ):
        return None
    whole, name, rest = node.operands[0], call.name, call.args[1:]
    if not flow.is_tensor(whole) or not (call.kind == "call_method" or call.target in _TAKING):
        return None
    shape, own = shape_of(flow.examples[whole]), shape_of(flow.examples[value])
    if call.target is operator.getitem:
        return Indexing.of(whole, rest[0], shape)
    if name not in _PARAMETERS:
        return None
    named = {"dim": 0} | dict(zip(_PARAMETERS[name], rest, strict=False)) | call.kwargs
    if type(axis := named["dim"]) is not int:
        return None
    entry: Any = node.outputs.index(value) if name != "select" else named["index"]
    if name not in ("select", "unbind"):
        width = shape_of(flow.examples[node.outputs[0]])[axis]
        start = named["start"] if name == "narrow" else entry * width
        is_even = name == "narrow" or type(named.get("size", 0)) is int
        if not is_even or type(start) is not int or start < 0 or type(own[axis]) is not int:
            return None
        entry = slice(start, start + own[axis])
    return Indexing.of(whole, (*[ALL] * (axis % len(shape)), entry), shape)


_PARAMETERS = {
    "select": ("dim", "index"),
    "unbind": ("dim",),
    "narrow": ("dim", "start"),
    "split": ("size", "dim"),
    "chunk": ("chunks", "dim"),
}
_TAKING = {operator.getitem, *(getattr(torch, name) for name in _PARAMETERS)}


def joined(places: Sequence[Indexing | None]) -> tuple[tuple[Any, ...], Layout] | None:
    """The index that takes all these places at once, and how they lie in what it gives."""
    indices = [x.key for x in places if x is not None]
    first = indices[0] if len(indices) == len(places) > 1 else ()
    if not first or any(len(x) != len(first) for x in indices):
        return None
    varying = [n for n, part in enumerate(first) if any(x[n] != part for x in indices)]
    if len(varying) != 1:
        return None
    (at,) = varying
    parts = [x[at] for x in indices]
    if all(type(x) is int for x in parts):
        starts, width = parts, None
    elif all(isinstance(x, slice) and x.step is None and None not in (x.start, x.stop) for x in parts):
        starts, width = [x.start for x in parts], parts[0].stop - parts[0].start
        if abs(starts[1] - starts[0]) != width or any(x.stop - x.start != width for x in parts):
            return None
    else:
        return None
    stride = starts[1] - starts[0]
    if not stride or min(starts) < 0 or starts != list(range(starts[0], starts[-1] + stride, stride)):
        return None
    span = slice(min(starts), max(starts) + (width or 1), None if width or abs(stride) == 1 else abs(stride))
    axis = sum(type(x) is not int for x in first[:at])
    return (*first[:at], span, *first[at + 1 :]), Layout(axis, width, stride < 0)


def takes_all(index: tuple[Any, ...], shape: Sequence[Any]) -> bool:
    return None not in index and all(x in (ALL, slice(0, n)) for x, n in zip(index, shape, strict=True))
