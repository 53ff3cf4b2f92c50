"""The causal convolutions of ONNX and of ONNX Runtime continue from their states."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import recurro
from support.nodes import Case, cases, exactly, fed, refusals, stored

MS = "com.microsoft."


def onnx_conv(taps, steps="t", past=True, bias=True, dtype="float32", opset=29, **attributes):
    history = (taps - 1) * attributes.get("dilation", 1)
    operands = [
        fed("n", 3, steps, dtype=dtype),
        stored(3, 1, taps, dtype=dtype),
        stored(3, dtype=dtype) if bias else None,
        fed("n", 3, history, dtype=dtype) if past else None,
    ]
    case = Case("CausalConvWithState", *operands, outputs=2, opset=opset, **attributes)
    reference = ReferenceEvaluator(case.model())
    case.oracle = lambda *arrays: tuple(reference.run(None, {x: arrays[int(x[1:])] for x in case.inputs}))
    return case


def plain(x, w, past):
    """Gives the output of [B, C, T], and all the inputs so far."""
    whole = np.concatenate([past, x], 2)
    seen = whole[..., past.shape[2] - w.shape[2] + 1 :]
    return sum(w[:, :, n] * seen[..., n : n + x.shape[2]] for n in range(w.shape[2])), whole


def rounded_once(dtype):
    """The reference of ONNX rounds the sums too."""

    def oracle(x, w, _, past):
        y, whole = plain(*(array.astype(np.float64) for array in (x, w, past)))
        return (y / (1 + np.exp(-y))).astype(dtype), whole[..., -2:].astype(dtype)

    operands = fed("n", 2, "t", dtype=dtype), stored(2, 1, 3, dtype=dtype), None, fed("n", 2, 2, dtype=dtype)
    return Case("CausalConvWithState", *operands, outputs=2, opset=29, oracle=oracle, activation="silu")


def windowed(steps):
    def oracle(x, w, _, past):
        y, whole = plain(x, w, past[-1])
        ends = range(x.shape[2] - 2, x.shape[2] + 1)
        return y, np.stack([whole[..., end : end + 3] if end > 0 else 0 * past[0] for end in ends])

    operands = fed("n", 2, steps), stored(2, 1, 4), None, fed(3, "n", 2, 3)
    return Case(MS + "CausalConvWithState", *operands, outputs=2, oracle=oracle, state_window=3)


def extended():
    def oracle(x, w, _, past):
        y, whole = plain(x[..., 1:4].swapaxes(1, 2), w, past)
        return y.swapaxes(1, 2), whole[..., -5:], np.pad(x[..., 1:4], [(0, 0), (0, 1), (0, 0)])

    operands = fed("n", 2, 6), stored(3, 1, 3), None, fed("n", 3, 5)
    state = {"state_length": 5, "state_channels_last": 0, "state_update_capacity": 3}
    layout = {"channels_last": 1, "input_channel_offset": 1, "input_channels": 3}
    return Case(MS + "CausalConvWithState", *operands, outputs=3, oracle=oracle, **state, **layout)


def ragged(taps, *counts, offsets=(0, 7, 8, 11), **attributes):
    past = fed(3, 2, (taps - 1) * attributes.get("dilation", 1))
    operands = fed(11, 2), stored(2, 1, taps), exactly(offsets, "int32"), stored(2), past, *counts
    return Case(MS + "VarlenCausalConvWithState", *operands, outputs=2 + len(counts), **attributes)


@cases(
    onnx_conv(4, opset=27, past=False, bias=False),
    onnx_conv(4, 1, activation="swish"),
    onnx_conv(3, 2, dilation=3),
    onnx_conv(1),
    onnx_conv(11, dilation=2, activation="silu"),
    *(onnx_conv(taps, 0, past=taps < 9) for taps in (4, 11)),
    onnx_conv(2, dtype="float16", activation="silu"),
    rounded_once("bfloat16"),
    Case(
        MS + "CausalConvWithState",
        fed("n", 3, "t"),
        stored(3, 1, 4),
        stored(3),
        fed("n", 3, 6),
        outputs=2,
        dilation=2,
    ),
    Case(
        MS + "CausalConvWithState",
        fed("n", "t", 2, 3),
        stored(6, 1, 3),
        stored(6),
        fed("n", 2, 2, 3),
        outputs=2,
        channels_last=1,
    ),
    Case(
        MS + "CausalConvWithState",
        fed("n", "t", 3),
        stored(3, 1, 10),
        outputs=2,
        channels_last=1,
        activation="silu",
    ),
    windowed("t"),
    windowed(2),
    extended(),
    ragged(1),
    ragged(3, exactly([1, 4, 9], "int32"), dilation=2, state_update_capacity=4),
)
def test_a_causal_convolution_gives_what_its_makers_give(case):
    case.check("reference")


@cases(onnx_conv(4, activation="silu"), ragged(3, activation="silu"))
def test_a_causal_convolution_runs_on_every_engine(case, native_device):
    case.against_the_reference_engine().check(native_device)


def conv(*operands, op="CausalConvWithState", **attributes):
    return Case(op, fed(2, 3, 5), *operands, outputs=2, opset=29, **attributes)


@refusals(
    (conv(stored(3, 2, 4)), r"weight: expected shape \[3, 1, taps\]"),
    (conv(stored(3, 1, 0)), "at least one tap"),
    (conv(stored(3, 1, 4), stored(2)), "bias: expected shape"),
    (conv(stored(3, 1, 4), None, fed(2, 3, 4)), r"past_state: expected shape \[2, 3, 3\]"),
    (conv(stored(3, 1, 4, dtype="float16")), "weight: expected float32"),
    (conv(stored(3, 1, 4), dilation=0), "dilation: expected at least 1"),
    (conv(stored(3, 1, 4), dilation=1 << 62), "too large|elements|bytes"),
    (conv(stored(3, 1, 4), activation="relu"), "activation: expected one of"),
    (conv(stored(3, 1, 4), op=MS + "CausalConvWithState", ndim=2), "ndim: expected one of 1"),
    (
        conv(stored(3, 1, 4), op=MS + "CausalConvWithState", state_length=2),
        "state_length: expected at least 3",
    ),
    (ragged(2, offsets=[1, 7, 8, 11]), "cumulative_sequence_length: its first entry"),
)
def test_a_bad_node_is_refused_with_the_reason(case, words):
    with pytest.raises(recurro.RecurroError, match=words):
        case.run("reference")
