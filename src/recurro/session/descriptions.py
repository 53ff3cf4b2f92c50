"""A model's inputs, outputs and metadata, as ONNX Runtime describes them."""

from dataclasses import dataclass

from recurro.ir.source import TensorInfo

_ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    _dims: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time, since programs fill in its free dims."""
        return list(self._dims)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


def node_arg(info: TensorInfo) -> NodeArg:
    type = f"tensor({_ONNX_NAMES.get(info.dtype.name, info.dtype.name.replace('_', ''))})"
    type = f"seq({type})" if info.sequence else type
    shape = () if info.sequence else tuple(info.shape or ())
    return NodeArg(info.name, f"optional({type})" if info.optional else type, shape)


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    producer_name: str
    domain: str
    description: str
    version: int
    graph_name: str
    graph_description: str
