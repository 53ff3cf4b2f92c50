"""ONNX Runtime's own quantized ops give what it gives. With weights of 7 bits it cannot saturate."""

import numpy as np
import pytest
from onnx import helper

import recurro
from support.compare import assert_outputs_match, kernel_kinds
from support.peer import onnxruntime_runner
from support.quantized import model_of

RNG = np.random.default_rng(0)


def codes(*shape):
    return RNG.integers(0, 256, shape).astype(np.uint8)


def weights(*shape):
    return RNG.integers(-63, 64, shape).astype(np.int8)


def floats(*shape):
    return RNG.uniform(-1, 1, shape).astype(np.float32)


def scales(*shape):
    return RNG.uniform(0.002, 0.004, shape).astype(np.float32)


def node_model(op, operands, outputs, fed=(0,), **attributes):
    """The model and its feeds. An operand may be None."""
    named = {f"in{n}": np.asarray(x) for n, x in enumerate(operands) if x is not None}
    inputs = [f"in{n}" if x is not None else "" for n, x in enumerate(operands)]
    feeds = {f"in{n}": named.pop(f"in{n}") for n in fed}
    node = helper.make_node(op, inputs, list(outputs), domain="com.microsoft", **attributes)
    return model_of([node], feeds, outputs, named, free=True), feeds


X, Y = (np.float32(0.02), np.uint8(110)), (np.float32(0.03), np.uint8(90))
UNIT = (np.float32(1 / 256), np.uint8(0))
BIAS = RNG.integers(-999, 999, 9).astype(np.int32)
CASES = {
    "DynamicQuantizeMatMul": ([floats(2, 5, 19), weights(19, 9), scales(9), None, floats(9)], "float32", {}),
    "MatMulIntegerToFloat": ([codes(5, 19), codes(19, 9), X[0], scales(), X[1], np.uint8(77)], "float32", {}),
    "QGemm": (
        [codes(5, 19), *X, weights(9, 19), scales(9), np.zeros(9, np.int8), BIAS, *Y],
        "uint8",
        {"transB": 1, "alpha": 0.5},
    ),
    "QLinearAdd": ([codes(3, 8), *X, codes(8), *Y, *Y], "uint8", {}),
    "QLinearMul": ([codes(3, 8), *X, codes(3, 8), *Y, *Y], "uint8", {}),
    "QLinearSigmoid": ([codes(3, 8), *X, *UNIT], "uint8", {}),
    "QLinearLeakyRelu": ([codes(3, 8), *X, *Y], "uint8", {"alpha": 0.25}),
    "QLinearSoftmax": ([codes(2, 3, 4), *X, *UNIT], "uint8", {"opset": 11, "axis": 1}),
    "QLinearGlobalAveragePool": ([codes(2, 3, 4, 5), *X, *Y], "uint8", {"channels_last": 1}),
    "QLinearAveragePool": ([codes(1, 3, 6, 6), *X, *Y], "uint8", {"kernel_shape": [3, 2], "pads": [1] * 4}),
    "QuantizeLinear": ([floats(3, 8), *X], "uint8", {}),
    "DequantizeLinear": ([codes(3, 8), *X], "float32", {}),
}


def assert_agrees(model, feeds, device):
    want = onnxruntime_runner(model.SerializeToString())(feeds)
    got = recurro.compile(model, device=device, fallback=False).run(feeds)
    # A code may round either way at a tie.
    assert_outputs_match(got, want, atol=1 if want["y"].dtype == np.uint8 else 1e-5)


@pytest.mark.parametrize("op", CASES)
def test_an_op_gives_what_onnxruntime_gives(op, device):
    operands, dtype, attributes = CASES[op]
    assert_agrees(*node_model(op, operands, {"y": dtype}, **attributes), device)


def test_parts_and_choices_are_brought_to_one_scale(device):
    parts = [*Y, codes(2, 3), *X, codes(2, 5), *UNIT]
    assert_agrees(*node_model("QLinearConcat", parts, {"y": "uint8"}, fed=(2, 5), axis=1), device)
    choices = [codes(2, 3) > 99, codes(2, 3), *X, codes(2, 3), *UNIT, *Y]
    assert_agrees(*node_model("QLinearWhere", choices, {"y": "uint8"}), device)


def dynamic_lstm(x, lengths, scale_shape=(2,)):
    rng = np.random.default_rng(1)
    w, r = (rng.integers(-63, 64, (2, width, 40)).astype(np.int8) for width in (x.shape[2], 10))
    bias, scale = rng.uniform(-1, 1, (2, 80)).astype(np.float32), rng.uniform(4e-3, 8e-3, scale_shape)
    pair = (scale.astype(np.float32), np.zeros(scale_shape, np.int8))
    operands = [x, w, r, bias, np.int32(lengths), None, None, None, *pair, *pair]
    outputs = dict.fromkeys(("y", "h", "c"), "float32")
    return node_model(
        "DynamicQuantizeLSTM", operands, outputs, (0, 4), hidden_size=10, direction="bidirectional"
    )


@pytest.mark.parametrize("scale_shape", [(2,), (2, 40)])
def test_a_dynamic_lstm_of_one_row_gives_what_onnxruntime_gives(scale_shape, device):
    x = np.random.default_rng(2).standard_normal((6, 1, 13), np.float32)
    assert_agrees(*dynamic_lstm(x, [6], scale_shape), device)


def test_a_row_of_a_dynamic_lstm_sees_neither_the_other_rows_nor_its_padding():
    x = np.random.default_rng(2).standard_normal((6, 3, 13), np.float32) * np.float32([[1], [50], [1]])
    x[4:, 2] = np.nan
    source, feeds = dynamic_lstm(x, [6, 6, 4])
    model = recurro.compile(source, fallback=False)
    whole = model.run(feeds)["y"]
    assert kernel_kinds(model).count("recurrence") == 1
    alone = model.run({"in0": x[:4, 2:], "in4": np.int32([4])})["y"]
    np.testing.assert_array_equal(alone, whole[:4, :, 2:])


def test_a_wrong_number_of_scales_is_refused():
    model, feeds = dynamic_lstm(floats(2, 1, 13), [2], (2, 10))
    with pytest.raises(
        recurro.RecurroError, match=r"W_scale: expected shape \[2\] or \[2, 40\], got \[2, 10\]"
    ):
        recurro.compile(model).run(feeds)
