"""Evaluates primitives at compile time: on constants, and on the small tensors that hold dims."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from recurro.ir.dims import MAX_DIMS, Dim, maximum, minimum, provably_nonnegative
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import TensorType, Value
from recurro.ir.guards import Guards, UndecidedError
from recurro.ops import primitives as p
from recurro.ops.primitives.sources import without_repeats
from recurro.ops.primitives.views import VIEWS

#: Folding makes no tensor that has more elements than this and than all its operands together.
MAX_FOLDED = 1 << 20
#: In one graph it makes at most this many, and so many times the stored elements that it reads.
MAX_FOLDED_IN_ALL, _FOLDS_OF_A_WEIGHT = 1 << 24, 16
#: Tensors of dims are followed only while the formula of each has at most this many characters, since one
#: product can square its length.
MAX_FORMULA = 2000
#: A convolution is folded only if it needs no more multiplications than this.
_MAX_PRODUCTS = 1 << 26

_VIEWS = (p.Broadcast, p.Transpose, p.Slice, p.Window)


def known_value(value: Value) -> Array | None:
    """The elements of a `constant`, or those of `dims` as objects."""
    node = value.producer
    if node is not None and node.op == p.Constant.name:
        array: Array = node.attributes["value"]
        return array
    if node is not None and node.op == p.Dims.name:
        return np.array(node.attributes["values"], object).reshape(node.attributes["shape"])
    return None


def is_zero(value: Value) -> bool:
    """Whether it is a view of a constant that holds only zeros."""
    while value.producer is not None and value.producer.op in VIEWS:
        value = value.producer.operands[0]
    known = known_value(value)
    return known is not None and known.dtype != object and not without_repeats(known).any()


class Folder:
    """Folds the ops of one graph, until the results would take too much memory in all."""

    def __init__(self) -> None:
        self._room = MAX_FOLDED_IN_ALL
        self._seen: set[int] = set()

    def fold(
        self, op: p.Primitive, operands: Sequence[Value], result: TensorType, guards: Guards
    ) -> Array | None:
        if not isinstance(size := result.size, int) or size <= MAX_DIMS or isinstance(op, _VIEWS):
            return fold(op, operands, result, guards)
        for array in (array for value in operands if (array := known_value(value)) is not None):
            if (owner := _owner(array)) not in self._seen:
                self._seen.add(owner)
                self._room += _FOLDS_OF_A_WEIGHT * held(array)
        folded = fold(op, operands, result, guards) if self._room > 0 or isinstance(op, p.Reshape) else None
        if folded is not None and (owner := _owner(folded)) not in self._seen:
            self._seen.add(owner)
            self._room -= held(folded)
        return folded


def fold(op: p.Primitive, operands: Sequence[Value], result: TensorType, guards: Guards) -> Array | None:
    """The elements of the op's result, or None if they are left to run time."""
    shape = tuple([dim for dim in result.shape if isinstance(dim, int)])
    if len(shape) < len(result.shape):
        return None
    if 0 in shape:
        return np.zeros(shape, result.dtype.numpy)
    arrays = [array for value in operands if (array := known_value(value)) is not None]
    if len(arrays) < len(operands):
        return None
    if isinstance(op, p.Bounded):
        return arrays[0] if _is_within(arrays[0], op.low, op.high) else None
    if op.is_symbolic:
        return None
    if any(array.dtype == object for array in arrays):
        try:
            dims = _fold_dims(op, arrays, result, guards) if np.prod(shape) <= MAX_DIMS else None
        except UndecidedError:
            return None
        if dims is None or _wraps(dims, result.dtype) or any(len(repr(n)) > MAX_FORMULA for n in dims.flat):
            return None
        return dims
    return _fold_numbers(op, arrays, shape)


def held(array: Array) -> int:
    """How many elements it has in memory. A broadcast or a window shows more."""
    if array.flags.c_contiguous:
        return array.size
    low, high = np.lib.array_utils.byte_bounds(array)
    return min(without_repeats(array).size, (high - low) // array.itemsize)


def _owner(array: Array) -> int:
    """The same for all the views of an array."""
    return id(array if array.base is None else array.base)


def _wraps(dims: Array, dtype: DType) -> bool:
    """Whether a number overflows. A dim is taken not to, in the signed dtypes that sizes are kept in."""
    if dtype not in (DType.I32, DType.I64):
        return dtype is not DType.BOOL
    limits = np.iinfo(dtype.numpy)
    return any(isinstance(n, int) and not limits.min <= n <= limits.max for n in dims.flat)


def _is_within(array: Array, low: Dim, high: Dim) -> bool:
    stored = without_repeats(array)
    values = stored.flat if array.dtype == object else (int(stored.min()), int(stored.max()))
    return all(provably_nonnegative(n - low) and provably_nonnegative(high - n) for n in values)


def _fold_numbers(op: p.Primitive, arrays: Sequence[Array], shape: tuple[int, ...]) -> Array | None:
    if isinstance(op, _VIEWS):
        return op.evaluate(*arrays)
    stored = [without_repeats(array) for array in arrays]
    if isinstance(op, p.Reshape) and stored[0].size == 1:
        return np.broadcast_to(stored[0].reshape(()), shape)
    if isinstance(op, p.Conv) and math.prod(shape) * math.prod(arrays[1].shape[1:]) > _MAX_PRODUCTS:
        return None
    limit = max(MAX_FOLDED, sum(map(held, arrays)))
    if isinstance(op, p.Pointwise | p.Cast):
        return np.broadcast_to(op.evaluate(*stored), shape) if np.broadcast(*stored).size <= limit else None
    if max(np.prod(shape, dtype=object), *(array.size for array in arrays), 0) > limit:
        return None
    return np.asarray(op.evaluate(*arrays))


def _fold_dims(op: p.Primitive, arrays: Sequence[Array], result: TensorType, guards: Guards) -> Array | None:
    if isinstance(op, (*_VIEWS, p.Reshape, p.Concat)):
        return op.evaluate(*(array.astype(object) for array in arrays))
    if isinstance(op, p.Gather | p.Scatter):
        data = 1 + isinstance(op, p.Scatter)
        if any(index.dtype == object for index in arrays[data:]) or getattr(op, "combine", "set") != "set":
            return None
        return op.evaluate(*(array.astype(object) for array in arrays[:data]), *arrays[data:])
    function: Callable[..., Any] | None = None
    if isinstance(op, p.Cast) and op.dtype in (DType.I32, DType.I64, DType.BOOL):
        function = functools.partial(_cast, guards, op.dtype)
    if isinstance(op, p.Pointwise | p.Reduce):
        function = _dim_functions(guards).get(op.function)
    if function is None:
        return None
    elementwise = np.frompyfunc(function, 2 if isinstance(op, p.Reduce) else len(arrays), 1)
    values = [array.astype(object) for array in arrays]
    if not isinstance(op, p.Reduce):
        return np.asarray(elementwise(*values), object)
    for axis in op.axes:
        values = [elementwise.reduce(values[0], axis, keepdims=True)]
    return values[0]


def _cast(guards: Guards, dtype: DType, dim: Dim) -> Dim:
    if dtype is DType.BOOL:
        return not guards.equal(dim, 0)
    limits = np.iinfo(dtype.numpy)
    if not (guards.at_least(int(limits.max), dim) and guards.at_least(dim, int(limits.min))):
        raise UndecidedError(f"{dim} does not fit {dtype}")
    return dim


def _dim_functions(guards: Guards) -> Mapping[str, Callable[..., Any]]:
    def divide(a: Dim, b: Dim) -> Dim:
        if guards.equal(b, 0):
            return 0
        up, down = (1 if guards.at_least(dim, 0) else -1 for dim in (a, b))
        return (a * up) // (b * down) * (up * down)

    return {
        "add": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "neg": operator.neg,
        "div": divide,
        "rem": lambda a, b: 0 if guards.equal(b, 0) else a - b * divide(a, b),
        "abs": lambda a: a if guards.at_least(a, 0) else -a,
        "min": minimum,
        "max": maximum,
        "eq": guards.equal,
        "lt": lambda a, b: not guards.at_least(a, b),
        "le": lambda a, b: guards.at_least(b, a),
        "select": lambda condition, a, b: a if condition else b,
    }
