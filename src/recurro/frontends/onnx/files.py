"""Reads a model from a file or from bytes, with its external data."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import onnx
from google.protobuf.message import DecodeError, EncodeError  # type: ignore[import-untyped]
from onnx.checker import ValidationError
from onnx.external_data_helper import load_external_data_for_model

from recurro.errors import InputError, ModelError
from recurro.frontends.model_file import GIT_LFS, other_format, read_model_file
from recurro.frontends.onnx.structure import MAX_NESTING, check_nesting

ModelLike: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto


def load(model: ModelLike) -> onnx.ModelProto:
    if isinstance(model, onnx.ModelProto):
        return model
    if isinstance(model, bytes):
        return _parse(model)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model: expected a path, bytes or an onnx.ModelProto, got {type(model).__name__}")
    proto = _parse(read_model_file(Path(model)))
    load_external_data(proto, Path(model).parent)
    return proto


def load_external_data(proto: onnx.ModelProto, folder: Path) -> None:
    try:
        # onnx refuses a location outside this folder, a link, and a range outside the file.
        load_external_data_for_model(proto, str(folder))
    except (ValidationError, OSError, ValueError, RuntimeError) as error:
        reason = next(filter(None, (_remedy(folder, name) for name in external_files(proto))), error)
        raise ModelError(f"cannot read the model's external data: {reason}") from None


def _remedy(folder: Path, name: str) -> str | None:
    """For the usual ways in which a file of weights is not where the model says."""
    path = folder / name
    if Path(name).is_absolute() or ".." in Path(name).parts:
        return f"{name!r:.200} lies outside the model's folder"
    with contextlib.suppress(OSError, ValueError):
        if path.is_symlink():
            return f"{name!r:.200} is a link, which is not followed: copy the model's folder with `cp -rL`"
        if not path.exists():
            return f"{name!r:.200} is missing: it must lie beside the model, in {folder.absolute()}"
        if path.is_file() and path.resolve().is_relative_to(folder.resolve()):
            with path.open("rb") as file:
                if file.read(len(GIT_LFS)) == GIT_LFS:
                    return f"{name!r:.200} is a Git LFS pointer: run `git lfs pull`"
    return None


def external_files(proto: onnx.ModelProto) -> list[str]:
    """The locations that its tensors name."""
    entries = (entry for tensor in _tensors(proto) for entry in tensor.external_data)
    return sorted({str(entry.value) for entry in entries if entry.key == "location"})


def serialized(model: object) -> bytes | None:
    """None unless it is a ModelProto within protobuf's limit."""
    try:
        return model.SerializeToString() if isinstance(model, onnx.ModelProto) else None
    except (EncodeError, ValueError):
        return None


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for inner in [value] if hasattr(value, "ListFields") else value:
                    yield from _tensors(inner)


def _parse(data: bytes) -> onnx.ModelProto:
    if not data:
        raise ModelError("not an ONNX model: the file is empty")
    if data.startswith(b"\x89RCR"):
        raise ModelError("expected an ONNX model, got a file that recurro saved: recurro.load reads plans")
    try:
        proto = onnx.load_model_from_string(data)
        if proto.graph.output or not other_format(data):
            return proto
    except DecodeError as error:
        if "MaxDepth" in str(error):
            check_nesting(MAX_NESTING + 1)
    if other := other_format(data):
        raise ModelError(f"not an ONNX model but {other}")
    raise ModelError("not an ONNX model, or a truncated one: it does not parse as protobuf")
