"""Gives `h[mask]` a fixed shape, if it only goes back where it came from, as in `h[done] *= 0`.

Such a pick has a row for every element of its mask. That is right for the ops that treat each row alone, so
any other use is refused, and so is the question of its size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from recurro.errors import UnsupportedError
from recurro.frontends.torch.memory import FakeMemory
from recurro.frontends.torch.rules.indexing import MASKED, lone_mask
from recurro.frontends.torch.sketch import Term, are_alike, where

aten = torch.ops.aten
#: Records an op with these arguments and keywords.
Record: TypeAlias = Callable[[Any, Any, Any], Any]
#: These ask for a tensor's size.
SIZE_QUESTIONS = frozenset(
    [
        torch.Tensor.shape.__get__,
        torch.numel,
        *(getattr(torch.Tensor, name) for name in ("size", "numel", "nelement", "__len__", "is_same_size")),
    ]
)
#: Those that work on each element alone, though torch does not tag them so.
_ELEMENTWISE = """_to_copy clone detach alias copy_ fill_ zero_ zeros_like ones_like full_like rand_like
    randn_like uniform_ normal_"""
_ALONE = frozenset(getattr(aten, name) for name in _ELEMENTWISE.split())
#: The place of the factor whose rows a product keeps.
_LEFT_FACTORS = {aten.mm: 0, aten.addmm: 1}
_VIEWS = (aten.view.default, aten.detach.default, aten.alias.default)
_PUTS = (aten.index_put_, aten.index_put, aten._index_put_impl_)


@dataclass(frozen=True)
class _Pick:
    """So many axes of the `tensor` are `trailing` after that of its rows. Keeping it keeps its id unique."""

    tensor: torch.Tensor
    mask: Term
    trailing: int


class Picks:
    """The fake tensors that masks have picked, and those computed from them."""

    def __init__(self, memory: FakeMemory) -> None:
        self._memory, self._picks = memory, dict[int, _Pick]()

    def __contains__(self, tensor: Any) -> bool:
        return id(tensor) in self._picks

    def record(self, op: Any, args: Any, kwargs: Any, record: Record) -> Any:
        """Records any op."""
        if op is aten.index.Tensor and args[0] not in self and (mask := lone_mask(args[1])) is not None:
            return self._picked(args[0], len(args[1]) - 1, mask, record)
        picks = [self._picks[id(x)] for x in tree_leaves((args, kwargs)) if x in self] if self._picks else []
        if not picks:
            return record(op, args, kwargs)
        if op.overloadpacket in _PUTS:
            return self._put(op, record, *args)
        if not _keeps_rows(op, args, kwargs, picks):
            raise UnsupportedError(MASKED)
        result = record(op, args, kwargs)
        if not isinstance(result, torch.Tensor):
            raise UnsupportedError(MASKED)
        return self._marked(result, picks[0].mask, picks[0].trailing, op not in _VIEWS)

    def _picked(self, x: torch.Tensor, axis: int, mask: torch.Tensor, record: Record) -> torch.Tensor:
        end = axis + mask.ndim
        if mask in self:
            raise UnsupportedError(MASKED)
        if x.shape[axis:end] != mask.shape:
            raise IndexError(f"the shape {list(mask.shape)} of the mask does not match that of the tensor")
        shape = [*x.shape[:axis], mask.numel(), *x.shape[end:]]
        return self._marked(_reshaped(x, shape, record), self._memory.read(mask), x.ndim - end, True)

    def _marked(self, x: torch.Tensor, mask: Term, trailing: int, clears: bool) -> torch.Tensor:
        """The rows that were not picked become ones, so that no gradient meets a NaN there."""
        if clears and x.is_floating_point():
            rows = mask.reshaped([-1, *[1] * trailing])
            self._memory.write(x, where(rows, self._memory.read(x), 1))
        self._picks[id(x)] = _Pick(x, mask, trailing)
        return x

    def _put(self, op: Any, record: Record, x: torch.Tensor, indices: Any, values: Any, *flags: bool) -> Any:
        """Writes a pick back through its mask. The first of the `flags` says whether it is added."""
        mask, pick = lone_mask(indices), self._picks.get(id(values))
        if (
            mask is None
            or pick is None
            or x in self
            or not are_alike(pick.mask.value, self._memory.read(mask).value)
        ):
            raise UnsupportedError(MASKED)
        axis, end = len(indices) - 1, len(indices) - 1 + mask.ndim
        if pick.trailing != x.ndim - end:
            raise UnsupportedError(MASKED)
        whole = record(aten.expand.default, (values, [*x.shape[:axis], mask.numel(), *x.shape[end:]]), {})
        new, chosen = (
            _reshaped(whole, x.shape, record),
            _reshaped(mask, [*mask.shape, *[1] * pick.trailing], record),
        )
        new = record(aten.add.Tensor, (x, new), {}) if any(flags[:1]) else new
        result = record(aten.where.self, (chosen, new, x), {})
        return record(aten.copy_.default, (x, result), {}) if op._schema.is_mutable else result


def _reshaped(x: torch.Tensor, shape: Sequence[Any], record: Record) -> Any:
    copy = record(aten.clone.default, (x,), {"memory_format": torch.contiguous_format})
    return record(aten._unsafe_view.default, (copy, list(shape)), {})


def _keeps_rows(op: Any, args: Any, kwargs: Any, picks: Sequence[_Pick]) -> bool:
    """Whether each row of the result follows from that row of the picks alone."""
    first, packet, picked = picks[0], op.overloadpacket, {id(x.tensor) for x in picks}
    if not all(x.trailing == first.trailing and are_alike(x.mask.value, first.mask.value) for x in picks):
        return False
    if op is aten.view.default:  # An assignment drops the leading ones of its values.
        dropped = args[0].ndim - len(args[1])
        return dropped > 0 and str(list(args[0].shape)) == str([*[1] * dropped, *args[1]])
    others = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and id(x) not in picked]
    if packet in _LEFT_FACTORS:
        left = _LEFT_FACTORS[packet]
        if first.trailing != 1 or id(args[left]) not in picked or id(args[left + 1]) in picked:
            return False
        others = others[:-1]
    elif not (torch.Tag.pointwise in op.tags or packet in _ALONE):
        return False
    if op._schema.is_mutable and (id(args[0]) not in picked or "out" in kwargs):
        return False
    return all(
        x.ndim <= first.trailing or statically_known_true(x.shape[-1 - first.trailing] == 1) for x in others
    )
