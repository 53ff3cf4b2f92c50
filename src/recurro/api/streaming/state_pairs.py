"""Finds which outputs of a streaming model feed which of its inputs."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from recurro.api.arrays import check_names
from recurro.errors import InputError
from recurro.ir.source import TensorInfo

#: The metadata key whose value is a JSON object of output name to input name.
METADATA_KEY = "recurro.state"


def state_pairs(
    given: Any, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo], metadata: Mapping[str, str]
) -> dict[str, str]:
    """The pairs that are given, or else those in the metadata, or else the only ones that fit."""
    what = "state"
    if given is None and METADATA_KEY not in metadata:
        return _matched(inputs, outputs)
    if given is None:
        what, given = f"the metadata {METADATA_KEY!r}", metadata[METADATA_KEY]
        try:
            given = json.loads(given)
        except (ValueError, RecursionError):
            raise InputError(f"{what}: expected JSON, got {given!r:.80}") from None
    if not isinstance(given, Mapping):
        raise InputError(f"{what}: expected a dict of output name to input name, got {given!r:.80}")
    check_names(what, given, "outputs", [info.name for info in outputs])
    check_names(what, given.values(), "inputs", [info.name for info in inputs])
    if len(set(given.values())) < len(given):
        raise InputError(f"{what}: expected one output for each input, got {dict(given)}")
    dtypes = {info.name: info.dtype for info in inputs}
    for info in outputs:
        if info.name in given and info.dtype != dtypes[given[info.name]]:
            fed = given[info.name]
            raise InputError(
                f"{what}: output {info.name!r} is {info.dtype}, but input {fed!r} is {dtypes[fed]}"
            )
    return dict(given)


def _matched(inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> dict[str, str]:
    fits = [(y.name, x.name) for x in inputs for y in outputs if _fit(x, y)]
    # A denoiser's result is shaped like its frame. Some input is the frame, and exporters put that first.
    data = [x.name for x in inputs if x.shape != ()]
    if data and set(data) <= {x for _, x in fits}:
        taken = [(y, x) for y, x in fits if x == data[0]][:1]
        fits = [(y, x) for y, x in fits if x != data[0]]
    else:
        taken = []
    candidate = dict(taken)
    for y, x in fits:
        if y not in candidate and x not in candidate.values():
            candidate[y] = x
    candidate = dict(list(candidate.items())[len(taken) :]) or dict(fits[:1])
    if fits and len(candidate) == len(fits):
        return candidate
    if not fits:
        names = f"the outputs are {[y.name for y in outputs]} and the inputs {[x.name for x in inputs]}"
        raise InputError(
            f"no output has the shape and dtype of an input: pass state={{output: input}}; {names}"
        )
    raise InputError(
        f"shapes and dtypes do not settle which outputs are states; a candidate is state={candidate}"
    )


def _fit(x: TensorInfo, y: TensorInfo) -> bool:
    if x.dtype != y.dtype or x.shape is None or y.shape is None:
        return x.dtype == y.dtype
    return len(x.shape) == len(y.shape) and all(
        a == b or not (isinstance(a, int) and isinstance(b, int))
        for a, b in zip(x.shape, y.shape, strict=True)
    )
