"""Writes a module as an ONNX file."""

import contextlib
import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from recurro.api.arrays import require_flag, require_path
from recurro.api.streaming.states import METADATA_KEY
from recurro.errors import InputError, UnsupportedError
from recurro.frontends.torch.module import Traced, trace_frame, trace_module
from recurro.frontends.torch.nests import tensors_in
from recurro.frontends.torch.recorder import PACKED
from recurro.frontends.torch.sketch import array_of
from recurro.ir.dtype import Array
from recurro.plan.atomic import replacing
from recurro.runtime.uninterrupted import import_whole
from recurro.torch.streamable import agree, on_reference, require_streamable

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
    # A hook that sets a layer's weight, as pruning's does, writes a fake tensor into this list too.
    weights = {part: list(part._flat_weights) for part in modes if isinstance(part, torch.nn.RNNBase)}
    try:
        with torch.compiler.set_stance("force_eager"):
            traced = _most_general(module.eval(), args)
            source = _frame(module, args, traced).source if streaming else traced.source
    finally:
        for part, training in modes.items():
            part.training = training
        for part, listed in weights.items():
            part._flat_weights[:] = listed
    import_whole("recurro.frontends.onnx.writer")
    from recurro.frontends.onnx.writer import write_model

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
        return list(on_reference(traced).run(feeds).values())

    expected = results(exact) if ones else []
    choices = (x for count in range(len(ones), 0, -1) for x in itertools.combinations(ones, count))
    for doubled in itertools.islice(choices, _MAX_TRIES):
        with contextlib.suppress(Exception):  # The module may raise anything at sizes that it is not for.
            traced = trace_module(module, args, doubled)
            if all(agree(*pair) for pair in zip(results(traced), expected, strict=True)):
                return traced
    return exact


def _frame(module: torch.nn.Module, args: Sequence[Any], whole: Traced) -> Traced:
    if all(axis is None for axis in whole.time):
        raise UnsupportedError(
            "cannot stream the module: no recurrence in it runs along an axis of an argument"
        )
    frame = trace_frame(module, args, whole.time)
    frame = replace(frame, source=replace(frame.source, metadata={METADATA_KEY: json.dumps(frame.pairs)}))
    require_streamable(whole, frame, list(map(array_of, tensors_in(args))))
    return frame
