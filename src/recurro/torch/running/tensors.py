"""Describes, recognises and allocates torch's tensors, at the least cost for each call."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch._C._dynamo import guards

from recurro.errors import InputError
from recurro.runtime.os import prefer_huge_pages

#: Tensors, of which some may be None where a function says so.
Tensors: TypeAlias = Sequence[Any]
#: A shape, a dtype and a device.
Type: TypeAlias = tuple[tuple[int, ...], torch.dtype, torch.device]
#: Takes tensors as its arguments.
Guard: TypeAlias = Callable[..., bool]

#: From this size on glibc reuses no memory, so each call pays for the first touch of every page.
_ALWAYS_FRESH = 32 << 20
#: From this size on it maps a block anew, until it has seen a larger one freed.
_OFTEN_FRESH = 128 << 10


def types_of(tensors: Tensors) -> tuple[Type, ...]:
    return tuple([(x.shape, x.dtype, x.device) for x in tensors])


def given_among(seeds: Tensors) -> tuple[int, ...]:
    return tuple([n for n, seed in enumerate(seeds) if seed is not None])


def wrt_of(inputs: Tensors) -> list[int]:
    """The positions of those that get gradients."""
    return [n for n, x in enumerate(inputs) if x.requires_grad] if torch.is_grad_enabled() else []


def bytes_of(kind: Type) -> int:
    return math.prod(kind[0]) * int(kind[1].itemsize)


def dense(x: torch.Tensor) -> torch.Tensor:
    """A row-major tensor whose memory holds its values. A view such as `z.conj().imag` holds them negated."""
    return (x.resolve_neg() if x.is_neg() else x).contiguous()


def require(name: str, wanted: Type, given: Type | None) -> None:
    if given == wanted:
        return
    if given is not None and given[2] != wanted[2]:
        raise InputError(f"{name}: expected a tensor on {wanted[2]}, got one on {given[2]}")
    expected, got = (x and f"{str(x[1]).removeprefix('torch.')}{list(x[0])}" for x in (wanted, given))
    raise InputError(f"{name}: expected {expected}, got {got}")


def guard_for(tensors: Tensors) -> Guard | None:
    """A test, in one call of C++, of whether as many other tensors are like these, which must be `dense`.

    It compares their classes, shapes, strides, dtypes, devices, `requires_grad` and dispatch keys. Those keys
    include the thread's own, so it also notices autocast, inference mode, tracing, transforms and dispatch
    modes. It fails if one tensor comes twice. There is none for such tensors, or if torch lacks the class.
    """
    if (
        not hasattr(guards, "TensorGuards")
        or len(set(map(id, tensors))) < len(tensors)
        or any(x.is_neg() or x._is_zerotensor() or not x.is_contiguous() for x in tensors)
    ):
        return None
    sizes = [list(x.shape) for x in tensors]
    strides = [[None if n == 1 else at for n, at in zip(x.shape, x.stride(), strict=True)] for x in tensors]
    check: Guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    return check


class Allocator:
    """Makes empty row-major tensors of some types, which are all on `device`.

    It uses the functions that Inductor's code does, which take a third of the time of `torch.empty`.
    """

    def __init__(self, types: Sequence[Type], device: torch.device) -> None:
        self.types, self._gpu = types, device.index if device.type == "cuda" else None
        self._shapes, self._dtypes = [x[0] for x in types], [x[1] for x in types]
        self._strides = [
            tuple(math.prod(max(size, 1) for size in shape[n + 1 :]) for n in range(len(shape)))
            for shape in self._shapes
        ]
        self._huge = [n for n, x in enumerate(types) if bytes_of(x) >= _ALWAYS_FRESH]
        if self._gpu is None and (size := sum(map(bytes_of, types))) > _OFTEN_FRESH:
            # glibc keeps free memory up to twice the largest block that it has unmapped. Without this one,
            # which nobody touches, it may give back all the tensors of a call, and map them for the next.
            np.empty(min(size, _ALWAYS_FRESH - _OFTEN_FRESH), np.uint8)

    def allocate(self) -> list[torch.Tensor]:
        if self._gpu is None:
            tensors = list(map(guards._empty_strided_cpu, self._shapes, self._strides, self._dtypes))
            for n in self._huge:
                prefer_huge_pages(tensors[n].data_ptr(), tensors[n].nbytes)
            return tensors
        if torch._C._cuda_getDevice() == self._gpu:
            return list(map(guards._empty_strided_cuda, self._shapes, self._strides, self._dtypes))
        return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in self.types]
