"""A model's inputs, outputs and metadata, as ONNX Runtime describes them."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recurro.frontends.model_file import read_model_file
from recurro.ir.source import TensorInfo

_ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}
_HEADER_FIELDS = ("producer_name", "domain", "description", "version", "graph_name", "graph_description")
#: ONNX Runtime's version of a model that states none.
_NO_VERSION = (1 << 63) - 1


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


def node_arg(info: TensorInfo) -> NodeArg:
    type = f"tensor({_ONNX_NAMES.get(info.dtype.name, info.dtype.name.replace('_', ''))})"
    type = f"seq({type})" if info.sequence else type
    shape = [] if info.sequence else list(info.shape or ())
    return NodeArg(info.name, f"optional({type})" if info.optional else type, shape)


class ModelMetadata:
    """Few programs look past `custom_metadata_map`, so the file is parsed for the rest only if one does."""

    def __init__(self, model: Path | bytes, custom: dict[str, str]) -> None:
        self.custom_metadata_map, self._model = custom, model

    def __getattr__(self, name: str) -> Any:
        if name not in _HEADER_FIELDS:
            raise AttributeError(f"a model's metadata has no {name!r}")
        return self._header[_HEADER_FIELDS.index(name)]

    @functools.cached_property
    def _header(self) -> tuple[Any, ...]:
        from recurro.frontends.onnx.files import load

        proto = load(self._model if isinstance(self._model, bytes) else read_model_file(self._model))
        version = proto.model_version if proto.HasField("model_version") else _NO_VERSION
        graph = proto.graph
        return proto.producer_name, proto.domain, proto.doc_string, version, graph.name, graph.doc_string
