"""The ops of files that ONNX Runtime has optimised give what it gives."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest

import recurro
from support.compare import assert_outputs_match
from support.graphs import parse_model
from support.nodes import Case, cases, fed, integers, refusals, stored
from support.peer import onnxruntime_runner

MS = "com.microsoft."
GEMM = {
    **dict.fromkeys(["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}
CONV = {
    "Relu": [],
    "Sigmoid": [],
    "Tanh": [],
    "LeakyRelu": [0.3],
    "Clip": [-1.0, 2.0],
    "HardSigmoid": [0.3, 0.4],
}
ROWS, GAIN = fed("n", "t", 8), stored(8)
TRANSPOSES = ("transA", "transB", "transBatchA", "transBatchB")


def gemm(activation, **attributes):
    numbers = {f"activation_{x}": n for x, n in zip(GEMM.get(activation, ()), (0.7, 0.4), strict=False)}
    operands = fed("t", 5), stored(3, 5), stored(3)
    return Case(MS + "FusedGemm", *operands, activation=activation, transB=1, **numbers | attributes)


def conv(activation, *extra, **attributes):
    given = {"activation": activation} | (
        {"activation_params": CONV[activation]} if CONV.get(activation) else {}
    )
    operands = fed("n", 4, "t"), stored(6, 2, 3), stored(6), *extra
    return Case(MS + "FusedConv", *operands, group=2, pads=[1, 1], **given | attributes)


def attention(*operands, **attributes):
    return Case(MS + "Attention", ROWS, stored(8, 24) / 3, stored(24), *operands, num_heads=2, **attributes)


@cases(
    *map(gemm, GEMM),
    Case(
        MS + "FusedGemm",
        fed(5, "t"),
        stored(5, 3),
        stored(1),
        activation="Relu",
        transA=1,
        alpha=0.5,
        beta=2.0,
    ),
    *map(conv, CONV),
    conv("Relu", fed("n", 6, "t")),
    Case(MS + "FusedConv", fed("n", 2, 7, "t"), stored(3, 2, 2, 3), strides=[2, 1], dilations=[1, 2]),
    *(
        Case(
            MS + "FusedMatMul",
            fed(3, 3, 3, 3),
            stored(3, 3, 3, 3),
            **dict(zip(TRANSPOSES, flags, strict=True)),
        )
        for flags in itertools.product((0, 1), repeat=4)
    ),
    Case(MS + "FusedMatMul", fed("t", 4), stored(4), transB=1, alpha=0.25),
    Case(MS + "FusedMatMul", fed(4), stored(3, 4), transA=1, transB=1),
    # With a vector on the right, ONNX Runtime does not give the product that it fused.
    Case(MS + "FusedMatMul", fed(4, "t"), stored(4), transA=1, oracle=lambda a, b: a.T @ b),
    Case(MS + "TransposeMatMul", ROWS, ROWS, transB=1, alpha=-2.0),
    Case(MS + "Gelu", ROWS),
    Case(MS + "BiasGelu", ROWS, GAIN),
    Case(MS + "FastGelu", ROWS),
    Case(MS + "FastGelu", ROWS, GAIN),
    Case(MS + "QuickGelu", ROWS),
    Case(MS + "QuickGelu", ROWS, alpha=-0.5),
    Case("SimplifiedLayerNormalization", ROWS, GAIN, outputs=2, epsilon=0.1),
    Case("SimplifiedLayerNormalization", fed("n", 3, 8), stored(3, 8), axis=1),
    Case("LayerNormalization", ROWS, GAIN, GAIN, outputs=3, opset=11),
    Case(MS + "SkipLayerNormalization", ROWS, ROWS, GAIN),
    Case(MS + "SkipLayerNormalization", ROWS, fed("t", 8), GAIN, -GAIN, GAIN, outputs=4, epsilon=0.1),
    Case(MS + "SkipSimplifiedLayerNormalization", ROWS, fed(1, "t", 8), GAIN, -GAIN, outputs=4, epsilon=0.1),
    Case("Affine", ROWS, opset=9),
    Case("Affine", ROWS, alpha=2.0, beta=-1.0, opset=9),
    Case("ScaledTanh", ROWS, alpha=2.0, beta=0.3, opset=9),
    Case("ParametricSoftplus", ROWS, alpha=2.0, beta=-30.0, opset=9),
    Case("Scale", ROWS, scale=3.0, opset=9),
    Case("ImageScaler", fed("n", 2, 3, "t"), scale=3.0, bias=[1.0, -2.0], opset=9),
    Case("DynamicSlice", ROWS, [1], [-2], [1], opset=9),
    Case("MemcpyToHost", ROWS, oracle=lambda x: x),
    attention(),
    attention(integers(1, "t", "n", dtype="int32"), scale=0.2, mask_filter_value=-3.0),
    attention(integers(0, 2, "n", "t", dtype="int32"), None, fed(1, 2, "t", "t"), mask_filter_value=-3.0),
    attention(
        integers(0, 2, "n", "t", "t", dtype="int32"), qkv_hidden_sizes=[6, 6, 12], mask_filter_value=-3.0
    ),
    attention(None, fed(2, "n", 2, 3, 4), outputs=2, unidirectional=1),
    Case(MS + "Attention", fed(2, 5, 8), stored(8, 24), stored(24), np.int32([5, 3, 1, 0]), num_heads=1),
    *(
        Case(
            MS + "EmbedLayerNormalization",
            integers(0, 9, "n", "t", dtype="int32"),
            integers(0, 2, "n", "t", dtype="int32") if is_full else None,
            *(stored(9, 8), stored(30, 8), stored(2, 8) if is_full else None, GAIN, -GAIN),
            *[integers(0, 2, "n", "t", dtype="int32"), integers(0, 30, 1, "t", dtype="int32")] * is_full,
            outputs=3,
        )
        for is_full in (False, True)
    ),
)
def test_it_gives_what_onnx_runtime_does(case):
    case.check("reference")


@refusals(
    (gemm("Mish"), "activation"),
    (gemm("Relu", activation_alpha=1.0), "Relu: unknown attribute 'alpha'"),
    (conv("Clip", activation_params=[1.0]), "activation_params"),
    (attention(do_rotary=1), "do_rotary"),
    (Case("ScaledTanh", ROWS, alpha=1.0, opset=9), "beta"),
)
def test_what_is_not_honoured_is_refused_by_name(case, words):
    with pytest.raises(recurro.RecurroError, match=words):
        case.run("reference")


def test_a_file_that_onnx_runtime_saved_runs(device, tmp_path):
    graph = """g (float[T, 8, 1] x) => (float[] y, float[] z) {
        c = Conv(x, K)  r = Relu(c)  steps = Transpose <perm = [0, 2, 1]> (r)
        all, h = GRU <hidden_size = 8> (steps, W, W)
        last = Flatten(h)  g = Gemm(last, M)  y = Elu(g)
        s = Sigmoid(all)  swish = Mul(all, s)  turned = Transpose(M)
        p = MatMul(swish, turned)  z = Div(p, two)
    }"""
    weights = {"K": stored(8, 8, 1), "W": stored(1, 24, 8), "M": stored(8, 8), "two": np.float32(2)}
    data, options = parse_model(graph, weights).SerializeToString(), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(data, options)
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in onnx.load(path).graph.node}
    feeds = {"x": stored(5, 8, 1) / 4}
    model = recurro.compile(path, device=device, fallback=False)
    assert_outputs_match(model.run(feeds), onnxruntime_runner(data)(feeds))
