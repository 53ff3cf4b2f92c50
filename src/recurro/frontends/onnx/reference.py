"""Runs one source node by its entry in the fallback's allow-list."""

from collections.abc import Sequence
from typing import Any, cast

import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from recurro.errors import UnsupportedError
from recurro.frontends.onnx.fallback_ops import ALLOWED
from recurro.frontends.onnx.functions import domain_of, stored_form
from recurro.frontends.onnx.graphs import has_known_form
from recurro.frontends.onnx.structure import subgraphs
from recurro.frontends.onnx.tensors import attribute_value
from recurro.frontends.onnx.versions import Draft, LikeFirst, upgrade
from recurro.ir.dtype import Array
from recurro.ir.graph import Node
from recurro.ops.composite import display_op


class ReferenceNode:
    """Making one raises an UnsupportedError unless the allow-list has the node's op and its form."""

    def __init__(self, node: Node) -> None:
        if node.origin is None or not node.origin.serialized:
            raise UnsupportedError(f"onnx.reference cannot be trusted with {display_op(node)}")
        self._proto, self._opsets = proto, opsets = stored_form(node), node.origin.opsets
        self._names = [name for name, x in zip(node.origin.names, node.inputs, strict=True) if x is not None]
        domain = domain_of(proto.domain)
        attributes = {x.name: attribute_value(x) for x in proto.attribute}
        self._newest = Draft(f"{domain}.{proto.op_type}".lstrip("."), list(proto.input), attributes)
        upgrade(self._newest, opsets.get(domain, 0))
        op = self._newest.op
        is_odd_form = not has_known_form(op, opsets.get(domain, 0))
        if op not in ALLOWED or is_odd_form or any(subgraphs(proto)):
            raise UnsupportedError(
                f"onnx.reference cannot be trusted with {'this form of ' * is_odd_form}{op}"
            )
        self._evaluators: dict[str, ReferenceEvaluator] = {}

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """From the node's operands that are present, to its outputs in order."""
        given, newest = dict(zip(self._names, inputs, strict=True)), self._newest
        operands = (
            (given[x] if x else None) if isinstance(x, str) else x.value if isinstance(x, LikeFirst) else x
            for x in newest.inputs
        )
        return ALLOWED[newest.op](self._reference, *operands, **newest.attributes)

    def _reference(self, *operands: Array | None, **changed: Any) -> list[Array]:
        """The operands are those of the newest form. One that this form has as an attribute is left out."""
        pairs = enumerate(zip(self._newest.inputs, operands, strict=True))
        feeds = {f"x{n}": x for n, (name, x) in pairs if isinstance(name, str) and name}
        if (key := repr(changed)) not in self._evaluators:
            self._evaluators[key] = ReferenceEvaluator(self._model(list(feeds), changed))
        return cast(list[Array], self._evaluators[key].run(None, feeds))

    def _model(self, inputs: Sequence[str], changed: dict[str, Any]) -> onnx.ModelProto:
        proto, places = self._proto, [n for n, x in enumerate(self._newest.inputs) if isinstance(x, str)]
        outputs = [f"y{n}" for n in range(len(proto.output))]
        names = [f"x{n}" if f"x{n}" in inputs else "" for n in places[: len(proto.input)]]
        node = helper.make_node(proto.op_type, names, outputs, domain=domain_of(proto.domain), **changed)
        node.attribute.extend(x for x in proto.attribute if x.name not in changed)
        fed, given = (list(map(helper.make_empty_tensor_value_info, side)) for side in (inputs, outputs))
        opsets = [helper.make_opsetid(domain, version) for domain, version in self._opsets.items()]
        return helper.make_model(helper.make_graph([node], "node", fed, given), opset_imports=opsets)
