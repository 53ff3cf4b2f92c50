"""Generates a model's inputs from what it declares, for the tools that have to run it without real data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recurro.errors import InputError
from recurro.ir.source import TensorInfo

DEFAULT_SIZE = 16
MAX_GENERATED_ELEMENTS = 2**28
MAX_RANK = 32

Shape = tuple[int, ...]


def completed_shapes(inputs: Sequence[TensorInfo], known: Mapping[str, Shape]) -> dict[str, Shape]:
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


def check_size(name: str, shape: Shape) -> None:
    # NumPy also refuses an empty array whose other dims are huge, hence the max.
    if len(shape) > MAX_RANK or math.prod(max(size, 1) for size in shape) > MAX_GENERATED_ELEMENTS:
        raise InputError(
            f"input {name!r} of shape {list(shape)} is too large to generate: "
            f"the limits are {MAX_RANK} dims and {MAX_GENERATED_ELEMENTS:,} elements"
        )


def generate(spec: TensorInfo, shape: Shape, rng: np.random.Generator) -> tuple[NDArray[Any], str]:
    """An array, and in words what it holds. States are random too, since a zero state hides mistakes in the
    recurrent weights."""
    check_size(spec.name, shape)
    if spec.dtype.kind == "O":
        raise InputError(f"input {spec.name!r} holds text, so it needs --value or --inputs")
    if spec.dtype.kind in "iub":
        return np.ones(shape, spec.dtype), "all ones"  # valid as a length, an index and a count
    return np.asarray(rng.uniform(-1, 1, shape)).astype(spec.dtype), "uniform in [-1, 1]"
