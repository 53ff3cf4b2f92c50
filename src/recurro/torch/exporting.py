"""Writes a module as an ONNX file."""

import contextlib
import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from recurro.api.arrays import require_flag, require_path
from recurro.api.model import Model
from recurro.api.state_pairs import METADATA_KEY
from recurro.compiler.options import Options
from recurro.errors import InputError, UnsupportedError
from recurro.frontends.onnx.writer import write_model
from recurro.frontends.torch.module import Traced, trace_frame, trace_module
from recurro.frontends.torch.nests import tensors_in
from recurro.frontends.torch.recorder import PACKED
from recurro.frontends.torch.sketch import array_of
from recurro.ir.dtype import Array
from recurro.plan.atomic import replacing

#: A streaming model is checked on this many of the example's steps.
_CHECKED_STEPS = 64
#: So many choices are tried, of which of the example's sizes of 1 are free.
_MAX_TRIES = 256


def export(
    module: torch.nn.Module, args: Sequence[Any], path: str | os.PathLike[str], streaming: bool = False
) -> None:
    """Writes `module(*args)`, in evaluation mode, as an ONNX model of any length and batch.

    Each `Recurrent` becomes one `Scan`. With `streaming`, the model takes one frame, shaped as the example
    with a length of 1, and its states are inputs and outputs that the metadata pairs.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"module: expected a torch.nn.Module, got {type(module).__name__}")
    require_path(path)
    require_flag("streaming", streaming)
    args = tuple(args) if type(args) in (tuple, list) else (args,)
    if any(isinstance(x, PackedSequence) for x in args):
        raise UnsupportedError(f"cannot export the module: {PACKED}")
    modes = {part: part.training for part in module.modules()}
    try:
        with torch.compiler.set_stance("force_eager"):
            traced = _most_general(module.eval(), args)
            source = _frame(module, args, traced).source if streaming else traced.source
    finally:
        for part, training in modes.items():
            part.training = training
    data = write_model(source, type(module).__name__).SerializeToString()
    try:
        with replacing(Path(path)) as file:
            file.write(data)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror}") from error


def _most_general(module: torch.nn.Module, args: Sequence[Any]) -> Traced:
    """A size of 1 may be a batch, or one that the module squeezes or broadcasts. So 2 is tried in the place
    of as many as possible, and that trace is taken if it computes the same from the example."""
    exact, tensors = trace_module(module, args), tensors_in(args)
    ones = [(n, axis) for n, x in enumerate(tensors) for axis, size in enumerate(x.shape) if size == 1]

    def results(traced: Traced) -> list[Array]:
        feeds = {info.name: array_of(x) for info, x in zip(traced.source.inputs, tensors, strict=True)}
        return list(_on_reference(traced).run(feeds).values())

    expected = results(exact) if ones else []
    choices = (x for count in range(len(ones), 0, -1) for x in itertools.combinations(ones, count))
    for doubled in itertools.islice(choices, _MAX_TRIES):
        with contextlib.suppress(Exception):  # The module may raise anything at sizes that it is not for.
            traced = trace_module(module, args, doubled)
            if all(_agree(*pair) for pair in zip(results(traced), expected, strict=True)):
                return traced
    return exact


def _on_reference(traced: Traced) -> Model:
    return Model(traced.source, Options("reference", None, None, {}, (), False))


def _frame(module: torch.nn.Module, args: Sequence[Any], whole: Traced) -> Traced:
    if all(axis is None for axis in whole.time):
        raise UnsupportedError(
            "cannot stream the module: no recurrence in it runs along an axis of an argument"
        )
    frame = trace_frame(module, args, whole.time)
    frame = replace(frame, source=replace(frame.source, metadata={METADATA_KEY: json.dumps(frame.pairs)}))
    _check_frames(whole, frame, list(map(array_of, tensors_in(args))))
    return frame


def _check_frames(whole: Traced, frame: Traced, example: list[Array]) -> None:
    """Work across steps outside a recurrence, such as a convolution, would be lost without a word."""
    sequences, stream = _on_reference(whole), _on_reference(frame)
    names = [info.name for info in whole.source.inputs]

    def cut(steps: Sequence[int]) -> dict[str, Array]:
        arrays = (
            x if n is None else x.take(steps, n, mode="wrap")
            for x, n in zip(example, whole.time, strict=True)
        )
        return dict(zip(names, arrays, strict=True))

    length = next(x.shape[axis] for x, axis in zip(example, whole.time, strict=True) if axis is not None)
    steps = range(min(max(length, 4), _CHECKED_STEPS))
    states = {name: x for name, x in cut(steps).items() if name in frame.pairs.values()}
    pushing = stream.stream(initial=states)
    frames = [pushing.push({k: x for k, x in cut([step]).items() if k not in states}) for step in steps]
    expected = sequences.run(cut(steps))
    for info in whole.source.outputs:
        if info.name in frames[0] and info.shape is not None:
            got = [outputs[info.name] for outputs in frames]
            # A size without a name follows from others, as when the steps and the batch have been flattened.
            axes = [info.shape.index(size) for size in ("T", None) if size in info.shape]
            joined = (
                np.concatenate(got, axes[0])
                if axes and got[0].shape != expected[info.name].shape
                else got[-1]
            )
            if not _agree(joined, expected[info.name]):
                raise UnsupportedError(
                    f"cannot stream the module: frame by frame, its output {info.name!r} is not what the "
                    "sequence gives. Work across steps, such as a convolution along time, must be in a cell."
                )


def _agree(got: Array, expected: Array) -> bool:
    tolerance = 1e-3 if got.dtype.itemsize > 2 else 1e-1
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return got.shape == expected.shape and np.allclose(got, expected, 0, tolerance * scale, equal_nan=True)
