"""Makes a model's feeds from --inputs, --shape and --value, and generates what these leave open."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recurro.api.generating import Shape, check_size, completed_shapes, generate
from recurro.bench.agreement import Arrays
from recurro.errors import InputError
from recurro.ir.source import TensorInfo


@dataclass(frozen=True)
class Feeds:
    arrays: dict[str, NDArray[Any]]
    generated: dict[str, str]  # for each input whose values were made up, what they are
    guessed: tuple[str, ...] = ()  # the inputs with a size that nothing given had a say in


def make_feeds(
    inputs: Sequence[TensorInfo],
    given: Arrays,
    shape_flags: Iterable[str],
    value_flags: Iterable[str],
    seed: int,
) -> Feeds:
    declared = {spec.name: spec for spec in inputs}
    shapes = {name: _parse_shape(name, text) for name, text in assignments("--shape", shape_flags).items()}
    texts = assignments("--value", value_flags)
    for flag, names in (("--inputs", given), ("--shape", shapes), ("--value", texts)):
        for name in names:
            if name not in declared:
                raise InputError(f"{flag} names {name!r}, but the model's inputs are {list(declared)}")
            if name in given and names is not given:
                raise InputError(f"input {name!r} is given by both --inputs and {flag}")

    values = {name: _parse_values(declared[name], text) for name, text in texts.items()}
    for name, listed in values.items():
        dims = declared[name].shape
        if len(listed) > 1 and (dims is None or len(dims) == 1):
            shapes.setdefault(name, listed.shape)
        elif dims is None:
            shapes.setdefault(name, ())
    shapes |= {name: array.shape for name, array in given.items()}
    free = tuple(x.name for x in inputs if not all(isinstance(dim, int) for dim in x.shape or ()))
    guessed = free if shapes.keys().isdisjoint(free) else ()
    shapes = completed_shapes(inputs, shapes)

    arrays, generated, rng = {}, {}, np.random.default_rng(seed)
    for name, spec in declared.items():
        if name in given:
            arrays[name] = _in_dtype(name, given[name], spec.dtype)
            continue
        if spec.sequence:
            raise InputError(f"input {name!r} is a sequence, which only Python can feed")
        if name in values:
            check_size(name, shapes[name])
            arrays[name] = _fill(name, values[name], shapes[name])
        else:
            arrays[name], generated[name] = generate(spec, shapes[name], rng)
    return Feeds(arrays, generated, guessed)


def assignments(flag: str, flags: Iterable[str]) -> dict[str, str]:
    assigned = {}
    for text in flags:
        name, equals, value = text.rpartition("=")
        if not equals:
            raise InputError(f"{flag} takes a name, then =, then numbers with commas between; got {text!r}")
        if name in assigned:
            raise InputError(f"{flag} names {name!r} twice")
        assigned[name] = value
    return assigned


def _parse_shape(name: str, text: str) -> Shape:
    sizes = [size.strip() for size in text.split(",")] if text else []
    if not all(size.isdecimal() and len(size) < 19 for size in sizes):
        raise InputError(f"--shape of {name!r} must be sizes such as 100,1,64; got {text!r}")
    return tuple(map(int, sizes))


def _parse_values(spec: TensorInfo, text: str) -> NDArray[Any]:
    truths = {"true": True, "false": False, "1": True, "0": False}
    parsers: dict[str, Any] = {"b": lambda word: truths[word.lower()], "i": int, "u": int, "O": str}
    try:
        with np.errstate(over="raise"):
            return np.array(
                [parsers.get(spec.dtype.kind, float)(word) for word in text.split(",")], spec.dtype
            )
    except (ArithmeticError, KeyError, ValueError):
        raise InputError(f"--value of {spec.name!r} must be {spec.dtype} values; got {text!r}") from None


def _in_dtype(name: str, array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An .npz file keeps a dtype that is not NumPy's own, such as bfloat16, only as raw bytes. People save
    float64 and int64 without meaning to, since those are NumPy's defaults."""
    if array.dtype.kind == dtype.kind == "V" and array.itemsize == dtype.itemsize:
        return array.view(dtype)
    if array.dtype.kind == "f" and (dtype.kind == "f" or dtype.name == "bfloat16"):
        return _converted(name, array, dtype, lambda new: np.isfinite(new) == np.isfinite(array))
    if array.dtype.kind in "iu" and dtype.kind in "iu":
        return _converted(name, array, dtype, lambda new: new == array)
    return array.astype(dtype) if (array.dtype.kind, dtype.kind) == ("U", "O") else array


def _converted(
    name: str, array: NDArray[Any], dtype: np.dtype[Any], is_kept: Callable[[NDArray[Any]], Any]
) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, copy=False)
    if not np.all(is_kept(converted)):
        raise InputError(
            f"input {name!r} is {dtype}, which cannot hold the {array.dtype.name} values in --inputs"
        )
    return converted


def _fill(name: str, values: NDArray[Any], shape: Shape) -> NDArray[Any]:
    if values.size == 1:
        return np.full(shape, values[0], values.dtype)
    if values.size != math.prod(shape):
        raise InputError(f"--value gives {values.size} values for {name!r}, whose shape is {list(shape)}")
    return values.reshape(shape)
