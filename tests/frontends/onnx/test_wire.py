"""Taking the large tensors out of a model's bytes changes nothing that protobuf would have read."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import recurro
from recurro.errors import ModelError
from recurro.frontends.onnx import wire
from recurro.frontends.onnx.files import load_apart
from support.graphs import parse_model

W = np.arange(40, dtype=np.float32)


@pytest.fixture(autouse=True)
def every_tensor_is_large(monkeypatch):
    monkeypatch.setattr(wire, "LEAST_FILE_BYTES", 0)
    monkeypatch.setattr(wire, "LEAST_TENSOR_BYTES", 20)


def scaling(weights=W):
    return parse_model("g (float[40] x) => (float[40] y) { y = Mul(x, w) }", {"w": weights})


def put_together(data):
    proto, _, arrays = load_apart(data)
    for position, array in arrays.items():
        proto.graph.initializer[position].raw_data = array.tobytes()
    return proto, arrays


def test_only_tensors_of_whole_bytes_become_views():
    model, dtypes = scaling(), [np.int8, ml_dtypes.int4, ml_dtypes.bfloat16, np.complex64]
    model.graph.initializer.extend(numpy_helper.from_array((W % 7).astype(x), f"w{x}") for x in dtypes)
    model.graph.initializer.append(onnx.helper.make_tensor("listed", onnx.TensorProto.FLOAT, [40], W))
    # Protobuf merges a message that comes twice.
    data = model.SerializeToString() + scaling(W.reshape(5, 8)).SerializeToString()
    proto, arrays = put_together(data)
    assert proto == onnx.load_model_from_string(data)
    assert list(arrays) == [0, 1, 3, 6]
    for position, array in arrays.items():
        assert np.shares_memory(array, np.frombuffer(data, np.uint8))
        want = numpy_helper.to_array(proto.graph.initializer[position])
        np.testing.assert_array_equal(array, want, strict=True)


def test_damaged_bytes_are_read_or_refused_as_protobuf_does():
    data = scaling().SerializeToString()
    for place in range(len(data)):
        for damaged in (data[: place + 1], data[:place] + bytes([data[place] ^ 0x83]) + data[place + 1 :]):
            try:
                want = onnx.load_model_from_string(damaged)
            except Exception:  # noqa: BLE001 - protobuf has several kinds
                with pytest.raises(ModelError, match="not an ONNX model"):
                    load_apart(damaged)
            else:
                assert put_together(damaged)[0] == want


@pytest.mark.parametrize("source", ["bytes", "file", "large file"])
def test_a_model_runs_with_such_weights(cache, tmp_path, request, source):
    onnx.save(scaling(), path := tmp_path / "m.onnx")
    if source == "large file":
        request.getfixturevalue("every_model_is_large")
    model = recurro.compile(path.read_bytes() if source == "bytes" else path, device="reference")
    np.testing.assert_array_equal(model.run({"x": W})["y"], W * W)


def test_a_tensor_with_too_few_bytes_is_refused():
    model = scaling()
    model.graph.initializer[0].dims[0] = 41
    with pytest.raises(ModelError, match="is damaged"):
        recurro.compile(model.SerializeToString())
