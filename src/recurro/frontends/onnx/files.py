"""Reads a model from a file or from bytes, with its external data."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import onnx
from google.protobuf.message import DecodeError, EncodeError  # type: ignore[import-untyped]
from onnx import helper
from onnx.checker import ValidationError
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from recurro.errors import InputError, ModelError
from recurro.frontends.external_data import data_file, pinned
from recurro.frontends.model_file import GIT_LFS, Summary, other_format, read_model_file
from recurro.frontends.onnx.structure import MAX_NESTING, check_nesting, has_loop
from recurro.frontends.onnx.tensors import text, viewed_as
from recurro.frontends.onnx.wire import stripped
from recurro.ir.dtype import Array

ModelLike: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto
#: ONNX Runtime's version of a model that states none.
_NO_VERSION = (1 << 63) - 1


def load(model: ModelLike) -> onnx.ModelProto:
    if isinstance(model, onnx.ModelProto):
        return model
    if isinstance(model, bytes):
        return _parse(model)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model: expected a path, bytes or an onnx.ModelProto, got {type(model).__name__}")
    path = pinned(Path(model))
    proto = _parse(data := read_model_file(path))
    if external_files(proto, data):
        load_external_data(proto, path)
    return proto


def load_apart(data: bytes | memoryview) -> tuple[onnx.ModelProto, bytes, dict[int, Array]]:
    """Parses a model without copying its large stored tensors.

    Gives the model and its bytes, in which those tensors are empty, and their elements by the initializers'
    positions. The arrays are views of `data`, and may not be aligned.
    """
    rest, raw_data = stripped(data)
    proto, arrays = _parse(rest), {}
    for position, raw in raw_data.items():
        if (array := viewed_as(tensor := proto.graph.initializer[position], raw)) is None:
            tensor.raw_data = bytes(raw)
        else:
            arrays[position] = array
    return proto, rest, arrays


def load_external_data(proto: onnx.ModelProto, model: Path) -> None:
    find = functools.cache(functools.partial(data_file, model))
    try:
        for tensor in filter(uses_external_data, _tensors(proto)):
            entries = [entry for entry in tensor.external_data if entry.key == "location"]
            file = find(text(entries[-1].value) if entries else "")
            _refuse_pointer(file)
            for entry in entries:
                entry.value = file.name
            # onnx refuses a link, anything but a regular file, and a range outside the file.
            load_external_data_for_tensor(tensor, str(file.parent))
    except (ValidationError, OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"cannot read the model's external data: {error}") from None


def external_files(proto: onnx.ModelProto, data: bytes) -> tuple[str, ...]:
    """Lists the locations that a model's tensors name. Its bytes show quickly when there are none."""
    tensors = filter(uses_external_data, _tensors(proto)) if b"location" in data else ()
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return tuple(sorted({text(entry.value) for entry in entries if entry.key == "location"}))


def summary_of(proto: onnx.ModelProto, locations: tuple[str, ...]) -> Summary:
    graph = proto.graph
    header = {
        "producer_name": text(proto.producer_name),
        "domain": text(proto.domain),
        "description": text(proto.doc_string),
        "version": proto.model_version if proto.HasField("model_version") else _NO_VERSION,
        "graph_name": text(graph.name),
        "graph_description": text(graph.doc_string),
    }
    stored = (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
    names = tuple(text(tensor.name) for tensor in stored)
    # A model needs an output, so the stub has one more input, which it gives back.
    ports = [*graph.input, helper.make_tensor_value_info("recurro.stub", onnx.TensorProto.FLOAT, [])]
    empty = helper.make_graph([], "stub", ports, ports[-1:])
    stub = helper.make_model(empty, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    loops = any(map(has_loop, (graph.node, *(function.node for function in proto.functions))))
    return Summary(locations, names, header, stub.SerializeToString(), loops)


def serialized(model: object) -> bytes | None:
    """None unless it is a ModelProto within protobuf's limit."""
    try:
        return model.SerializeToString() if isinstance(model, onnx.ModelProto) else None
    except (EncodeError, ValueError):
        return None


def _refuse_pointer(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(GIT_LFS)) == GIT_LFS:
                raise ValueError(f"{path.name!r:.200} is a Git LFS pointer: run `git lfs pull`")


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
