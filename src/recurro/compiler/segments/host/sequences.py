"""Runs the ops on sequences and optionals that have to exist at run time.

On the host a sequence is a list of arrays or one of the classes in `entries`. An optional that holds nothing
is None.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np

from recurro.compiler.segments.host.entries import Entries, JoinedEntries, appended, stacked
from recurro.compiler.segments.segment import HostSegment, ModelCall
from recurro.compiler.transfers import is_sequence, on_host
from recurro.errors import InputError, ModelError, ShapeError
from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph
from recurro.ops.array import axis_of
from recurro.ops.builder import Tensor
from recurro.ops.composite import COMPOSITES, describe
from recurro.ops.items import Nothing, TensorList

_KINDS: Mapping[type, tuple[type, str]] = {
    np.ndarray: (Tensor, "a tensor"),
    list: (TensorList, "a sequence"),
    Entries: (TensorList, "a sequence"),
    JoinedEntries: (TensorList, "a sequence"),
    type(None): (Nothing, "an optional that holds nothing"),
}


class HostOp(HostSegment):
    """A segment of one node on sequences or optionals. It changes none of its operands."""

    def __init__(self, graph: IRGraph, engine: str) -> None:
        super().__init__(graph, engine, "host", "on the host")
        node, present = self._node, [x is not None for x in self._node.inputs]
        if len(node.outputs) != 1:
            raise ModelError(f"{describe(node)}: expected one output, got {len(node.outputs)}")
        specs = COMPOSITES[node.op].operand_specs(present)
        self._specs = [spec for spec, is_present in zip(specs, present, strict=True) if is_present]

    def run(self, inputs: Sequence[Any], call: ModelCall) -> list[Any]:
        node, start = self._node, time.perf_counter()
        operands = [on_host(x, call.stream) for x in inputs]
        try:
            for spec, x in zip(self._specs, operands, strict=True):
                kind, words = _KINDS.get(type(x), _KINDS[np.ndarray])
                if kind not in spec.kinds:
                    raise ModelError(f"{spec.name} cannot be {words}")
            result = HOST_OPS[node.op](*operands, **node.attributes)
        except ModelError as error:
            fault = InputError if isinstance(error, ShapeError) else ModelError
            raise fault(f"{describe(node)}: {error}") from None
        call.spend(self._kernel, time.perf_counter() - start)
        return [result]


def _construct(*tensors: Array) -> list[Array]:
    for x in tensors:
        if x.dtype != tensors[0].dtype:
            raise ModelError(f"expected a tensor of dtype {tensors[0].dtype}, got {x.dtype}")
    return list(tensors)


def _insert(sequence: Sequence[Array], x: Array, position: Array | None = None) -> Sequence[Array]:
    _construct(*islice(sequence, 1), x)
    place = len(sequence) if position is None else _place(sequence, position, len(sequence))
    if place == len(sequence):
        return appended(sequence, x)
    entries = list(sequence)
    entries.insert(place, x)
    return entries


def _erase(sequence: Sequence[Array], position: Array | None = None) -> list[Array]:
    entries = list(sequence)
    del entries[_place(sequence, np.array(-1) if position is None else position, len(sequence) - 1)]
    return entries


def _split(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: bool = True) -> Sequence[Array]:
    """Splits a tensor into a sequence. The builder `split_to_sequence` explains `keepdims` and `split`."""
    axis, sizes = axis_of(axis, x.ndim), [1] if split is None else _integers(split, "split")
    length, is_one_size = x.shape[axis], split is None or not split.ndim
    if min(sizes, default=0) < is_one_size or not (is_one_size or sum(sizes) == length):
        raise ShapeError(f"cannot split axis {axis} of shape {list(x.shape)} into sizes {sizes}")
    if len(set(sizes)) > 1:
        return JoinedEntries(np.ascontiguousarray(np.moveaxis(x, axis, 0)), np.cumsum([0, *sizes]), axis)
    ends = [*range(0, length, sizes[0]), length] if is_one_size else accumulate(sizes, initial=0)
    parts = [x[(slice(None),) * axis + (slice(*span),)].copy() for span in pairwise(ends)]
    return [part.squeeze(axis) for part in parts] if is_one_size and sizes == [1] and not keepdims else parts


def _concat(sequence: Sequence[Array], *, axis: int, new_axis: bool = False) -> Array:
    if not sequence:
        raise ShapeError("the sequence is empty")
    axis = axis_of(axis, sequence[0].ndim + new_axis)
    try:
        if new_axis:
            return np.ascontiguousarray(np.moveaxis(stacked(sequence), 0, axis))
        if isinstance(sequence, JoinedEntries) and sequence.axis == axis:
            return sequence.whole
        if isinstance(sequence, Entries) and (whole := sequence.stacked) is not None:
            shape = (*whole.shape[1 : axis + 1], len(whole) * whole.shape[axis + 1], *whole.shape[axis + 2 :])
            return np.ascontiguousarray(np.moveaxis(whole, 0, axis)).reshape(shape)
        return np.ascontiguousarray(np.concatenate(list(sequence), axis))
    except ValueError:
        shapes = " and ".join(str(list(shape)) for shape in sorted({x.shape for x in sequence})[:4])
        raise ShapeError(f"cannot join shapes {shapes} along axis {axis}") from None


def _element(value: Any) -> Any:
    if value is None:
        raise ShapeError("the optional holds nothing")
    return value


def _place(sequence: Sequence[Array], position: Array, last: int) -> int:
    given = _integers(position, "position")
    if len(given) != 1 or not -len(sequence) <= given[0] <= last:
        raise ShapeError(f"position {given} is outside a sequence of {[len(sequence)]}")
    return given[0] + len(sequence) * (given[0] < 0)


def _integers(x: Array, what: str) -> list[int]:
    if x.dtype.kind not in "iu":
        raise ModelError(f"{what}: expected integers, got dtype {x.dtype}")
    return list(x.ravel().tolist())


def _step_numbers(x: Any, *, axes: tuple[int, ...]) -> Any:
    if is_sequence(x):
        return list(map(np.array, range(len(x))))
    shape = [_element(x).shape[axis_of(axis, x.ndim)] for axis in axes]
    return np.arange(np.prod(shape, dtype=np.int64)).reshape(shape)


#: The function for each op. It takes the same arguments as the builder of that name.
HOST_OPS: Mapping[str, Callable[..., Any]] = {
    "identity": lambda x: x,
    "sequence_empty": lambda dtype=None: [],
    "sequence_construct": _construct,
    "sequence_length": lambda sequence: np.array(len(sequence), np.int64),
    "sequence_at": lambda sequence, position: sequence[_place(sequence, position, len(sequence) - 1)],
    "sequence_insert": _insert,
    "sequence_erase": _erase,
    "split_to_sequence": _split,
    "concat_from_sequence": _concat,
    "optional": lambda value=None, type=None: value,
    "optional_has_element": lambda value=None: np.array(value is not None),
    "optional_get_element": _element,
    "step_numbers": _step_numbers,
}
