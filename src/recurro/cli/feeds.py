"""Makes a model's feeds from --inputs, --shape and --value, and generates what these leave open."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recurro.bench.agreement import Arrays
from recurro.errors import InputError
from recurro.ir.source import TensorInfo

DEFAULT_SIZE = 16
MAX_GENERATED_ELEMENTS = 2**28
MAX_RANK = 32

Shape = tuple[int, ...]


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
    shapes = _complete_shapes(inputs, shapes)

    arrays, generated, rng = {}, {}, np.random.default_rng(seed)
    for name, spec in declared.items():
        if name in given:
            arrays[name] = _in_dtype(name, given[name], spec.dtype)
            continue
        if spec.sequence:
            raise InputError(f"input {name!r} is a sequence, which only Python can feed")
        _check_size(name, shapes[name])
        if name in values:
            arrays[name] = _fill(name, values[name], shapes[name])
        else:
            arrays[name], generated[name] = _generate(spec, shapes[name], rng)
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


def _complete_shapes(inputs: Sequence[TensorInfo], known: Mapping[str, Shape]) -> dict[str, Shape]:
    """A free dim takes its symbol's known size, or else the smallest known size of any free dim.

    Files often leave the batch unnamed in every input, and the batch is most often the smallest.
    """
    free_sizes = [
        (dim, size)
        for spec in inputs
        for dim, size in zip(spec.shape or (), known.get(spec.name, ()), strict=False)
        if not isinstance(dim, int)
    ]
    by_symbol: dict[str | None, int] = {dim: size for dim, size in free_sizes if dim is not None}
    default = min((size for _, size in free_sizes), default=DEFAULT_SIZE)
    shapes = dict(known)
    for spec in inputs:
        if spec.name in known:
            continue
        if spec.shape is None:
            raise InputError(
                f"input {spec.name!r} declares no rank, so it needs --shape, --value or --inputs"
            )
        shapes[spec.name] = tuple(d if isinstance(d, int) else by_symbol.get(d, default) for d in spec.shape)
    return shapes


def _check_size(name: str, shape: Shape) -> None:
    # NumPy also refuses an empty array whose other dims are huge, hence the max.
    if len(shape) > MAX_RANK or math.prod(max(size, 1) for size in shape) > MAX_GENERATED_ELEMENTS:
        raise InputError(
            f"input {name!r} of shape {list(shape)} is too large to generate: "
            f"the limits are {MAX_RANK} dims and {MAX_GENERATED_ELEMENTS:,} elements"
        )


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


def _generate(spec: TensorInfo, shape: Shape, rng: np.random.Generator) -> tuple[NDArray[Any], str]:
    """States are random too, since a zero state hides mistakes in the recurrent weights."""
    if spec.dtype.kind == "O":
        raise InputError(f"input {spec.name!r} holds text, so it needs --value or --inputs")
    if spec.dtype.kind in "iub":
        return np.ones(shape, spec.dtype), "all ones"  # valid as a length, an index and a count
    return np.asarray(rng.uniform(-1, 1, shape)).astype(spec.dtype), "uniform in [-1, 1]"
