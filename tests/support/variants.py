"""Specialises a model for one call, and runs that one variant for others."""

import numpy as np
import pytest

from recurro.engines.reference import Interpreter
from recurro.frontends.onnx import import_model
from recurro.ir.dims import Symbol, evaluate
from recurro.ir.dtype import DType
from recurro.ir.guards import Guards
from recurro.ir.signature import Port
from recurro.ops.verify import verify
from recurro.passes.specialise import check_declared, specialise


class Variant:
    """Every size above 1 that the model leaves open gets a symbol of its own."""

    def __init__(self, model, *arrays):
        self.model, source, hints = model, import_model(model), {}
        check_declared(source)

        def dim(declared, size):
            if isinstance(declared, int) or size < 2:
                return size
            symbol = Symbol(f"s{len(hints)}")
            hints[symbol] = size
            return symbol.dim

        ports = [
            Port(info.name, DType.of(x.dtype), tuple(map(dim, info.shape, x.shape)))
            for info, x in zip(source.inputs, arrays, strict=True)
        ]
        self.graph, self.signature = specialise(source, ports, hints, lambda n: arrays[n].ravel().tolist())
        verify(self.graph, Guards(hints, self.signature.guards))

    @property
    def ops(self):
        """The primitives that do work, outside any region."""
        return [node.op for node in self.graph.nodes if node.op not in ("constant", "dims")]

    def only(self, op):
        (node,) = (node for node in self.graph.nodes if node.op == op)
        return node

    def accepts(self, *arrays):
        return self._sizes(arrays) is not None

    def run(self, *arrays):
        sizes = self._sizes(arrays)
        assert sizes is not None, f"the variant does not accept shapes {[x.shape for x in arrays]}"
        results = Interpreter(self.graph, sizes)(arrays)
        declared = [tuple(evaluate(dim, sizes) for dim in port.shape) for port in self.signature.outputs]
        assert [y.shape for y in results] == declared
        return results

    def assert_gives(self, arrays, expected):
        for got, want in zip(self.run(*arrays), map(np.asarray, expected), strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)

    def assert_agrees_with_onnxruntime(self, *arrays):
        session = pytest.importorskip("onnxruntime").InferenceSession(self.model.SerializeToString())
        feeds = {port.name: x for port, x in zip(self.signature.inputs, arrays, strict=True)}
        self.assert_gives(arrays, session.run(None, feeds))

    def _sizes(self, arrays):
        return self.signature.match([x.shape for x in arrays], lambda n: arrays[n].ravel().tolist())


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)
