"""Makes a source from an ONNX model."""

from collections.abc import Mapping

from recurro.errors import ModelError
from recurro.frontends.onnx.files import ModelLike, load
from recurro.frontends.onnx.functions import local_functions, opsets_of
from recurro.frontends.onnx.graphs import Translator
from recurro.frontends.onnx.tensors import tensor_info, text
from recurro.ir.dtype import Array
from recurro.ir.source import Source


def import_model(model: ModelLike, apart: Mapping[int, Array] | None = None) -> Source:
    """From a path, the bytes of a file, or a ModelProto, which is left as it is.

    `apart` has the elements of the initializers that `load_apart` has left empty.
    """
    proto = load(model)
    if not proto.graph.output:
        raise ModelError("the model is empty: it has no graph, or one without outputs")
    stored = {tensor.name for tensor in proto.graph.initializer}
    stored.update(sparse.values.name for sparse in proto.graph.sparse_initializer)
    fed = [value for value in proto.graph.input if value.name not in stored]
    if len({value.name for value in fed}) < len(fed):
        raise ModelError("two inputs of the graph have the same name")
    translator = Translator(local_functions(proto), opsets_of(proto.opset_import))
    graph = translator.graph(proto.graph, [value.name for value in fed], apart or {})
    graph.number_sources()
    replaceable = {text(value.name) for value in proto.graph.input if value.name in stored}
    defaults = {
        name: x.attributes["value"] for name, x in graph.initializers().items() if name in replaceable
    }
    metadata = {text(entry.key): text(entry.value) for entry in proto.metadata_props}
    return Source(
        graph, tuple(map(tensor_info, fed)), tuple(map(tensor_info, proto.graph.output)), metadata, defaults
    )
