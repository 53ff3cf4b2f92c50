"""Reads a model from a file or from bytes, with its external data."""

import os
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx.checker import MAXIMUM_PROTOBUF, ValidationError
from onnx.external_data_helper import load_external_data_for_model

from recurro.errors import InputError, ModelError

ModelLike: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto


def load(model: ModelLike) -> onnx.ModelProto:
    if isinstance(model, onnx.ModelProto):
        return model
    if isinstance(model, bytes):
        return _parse(model)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model: expected a path, bytes or an onnx.ModelProto, got {type(model).__name__}")
    path = Path(model)
    proto = _parse(_read(path))
    try:
        # onnx refuses a location outside this folder, a link, and a range outside the file.
        load_external_data_for_model(proto, str(path.parent))
    except (ValidationError, OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"cannot read the model's external data: {error}") from None
    return proto


def _read(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise ModelError(f"cannot read {path}: it is not a regular file")
        if path.stat().st_size > MAXIMUM_PROTOBUF:
            raise ModelError(f"{path} is not an ONNX model: it is over protobuf's limit of 2 GiB")
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def _parse(data: bytes) -> onnx.ModelProto:
    if not data:
        raise ModelError("not an ONNX model: the file is empty")
    if data.startswith(b"version https://git-lfs"):
        raise ModelError("not an ONNX model but a Git LFS pointer to one: run `git lfs pull`")
    try:
        return onnx.load_model_from_string(data)
    except DecodeError:
        raise ModelError("not an ONNX model, or a truncated one: it does not parse as protobuf") from None
