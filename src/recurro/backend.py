"""ONNX's backend interface, as `onnx.backend.base.Backend` defines it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from recurro.api.model import Model
from recurro.api.opening import compile
from recurro.compiler.devices import has_gpu
from recurro.errors import InputError

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the graph's order, or one array. The outputs go by position or by name."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [info.name for info in self.model.inputs]
            if len(given) != len(names):
                raise InputError(f"expected the {len(names)} inputs {names}, got {len(given)}")
            inputs = dict(zip(names, given, strict=True))
        outputs = self.model.run(inputs, **kwargs)
        results = (outputs[info.name] for info in self.model.outputs)
        return namedtupledict("Outputs", [info.name for info in self.model.outputs])(*results)


class RecurroBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """The keywords are those of `recurro.compile`, and the `rtol` and `atol` that ONNX's runner adds."""
        options = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}
        return PreparedModel(compile(model, device=device.lower(), **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` is the newest by default. The outputs' types are inferred, whatever is hinted."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise InputError(f"expected the {len(names)} inputs {names}, got {len(inputs)}")
            inputs = dict(zip(names, map(np.asarray, inputs), strict=True))
        declared = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ]
        results = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = onnx.helper.make_opsetid(
            node.domain, kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        )
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", declared, results), opset_imports=[opset]
        )
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, index = device.upper().partition(":")
        return device.upper() == "CPU" or (
            kind == "CUDA" and (index or "0").isdecimal() and has_gpu(int(index or 0))
        )


is_compatible = RecurroBackend.is_compatible
prepare = RecurroBackend.prepare
run_model = RecurroBackend.run_model
run_node = RecurroBackend.run_node
supports_device = RecurroBackend.supports_device
