"""The linear attention ops of ONNX and of ONNX Runtime follow their equations."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import recurro
from support.compare import assert_outputs_match
from support.linear_attention import attention_loop, decays, keys, rates
from support.nodes import SIZES, Case, cases, exactly, fed, refusals, stored

MS = "com.microsoft."


def operands(
    rule, queries, key_heads, heads, gates=1, steps="t", dtype="float32", state="float32", betas=None
):
    """With keys of size 5 and values of size 3."""
    return [
        fed("n", steps, queries * 5, dtype=dtype),
        keys("n", steps, key_heads * 5, dtype=dtype),
        fed("n", steps, heads * 3, dtype=dtype),
        fed("n", heads, 5, 3, dtype=state) if state else None,
        decays("n", steps, heads * gates, dtype=dtype) if "gated" in rule else None,
        rates("n", steps, betas or heads, dtype=dtype) if "delta" in rule else None,
    ]


def attention(rule, queries=2, kv=2, v=0, outputs=2, opset=29, scale=0.0, **options):
    def oracle(*arrays):
        return attention_loop(*arrays, queries=queries, heads=v or kv, scale=scale)[:outputs]

    attributes = {"q_num_heads": queries, "kv_num_heads": kv, "update_rule": rule, "scale": scale}
    attributes |= {"v_num_heads": v} if v else {}
    given = operands(rule, queries, kv, v or kv, **options)
    return Case("LinearAttention", *given, outputs=outputs, opset=opset, oracle=oracle, **attributes)


def microsoft(rule, queries, key_heads, heads, **options):
    attributes = {"q_num_heads": queries, "kv_num_heads": heads, "update_rule": rule}
    return Case(
        MS + "LinearAttention", *operands(rule, queries, key_heads, heads, **options), outputs=2, **attributes
    )


def windowed(steps, window):
    def oracle(q, k, v, past, *gates):
        y, last, states = attention_loop(q, k, v, past[-1], *gates, queries=2, heads=2)
        slots = [*[0 * last] * window, *np.moveaxis(states, 1, 0)[:-1], last]
        return y, np.stack(slots[-window:])

    given = operands("gated_delta", 2, 2, 2, steps=steps)
    given[3] = fed(window, "n", 2, 5, 3)
    attributes = {"q_num_heads": 2, "kv_num_heads": 2, "state_window": window}
    return Case(MS + "LinearAttention", *given, outputs=2, oracle=oracle, **attributes)


def delta_net(
    *leading, rows=3, offsets=None, packed=False, gates=(), bias=None, dtype="float32", **attributes
):
    """With two heads of keys of size 5, and four of values of size 3."""
    rule, captures = attributes.get("update_rule", "gated_delta"), "state_update_capacity" in attributes
    qkv = [keys(*leading, 2, 5, dtype=dtype)] * 2 + [fed(*leading, 4, 3, dtype=dtype)]
    return Case(
        MS + "GatedDeltaNet",
        *([keys(*leading, 32, dtype=dtype), None, None] if packed else qkv),
        offsets and exactly(offsets, "int32"),
        (fed if bias else decays)(*leading, 4, *gates) if "gated" in rule else None,
        rates(*leading, 4) if "delta" in rule else None,
        fed(rows, 4, 3, 5) if rows else None,
        *([stored(4), stored(*bias)] if bias else [None] * 2),
        *([exactly([2, 5, 3], "int32"), exactly([rows], "int32")] if captures else []),
        outputs=2 + captures,
        **attributes,
    )


ONNX = [
    attention("linear", state=None, opset=27),
    attention("gated", scale=0.3, outputs=3),
    attention("gated", 4, 1, gates=5),
    attention("delta", 2, 2, 6, betas=1),
    attention("gated_delta", 6, 2, gates=5, opset=27),
    attention("gated_delta", 1, 1, 2, outputs=3),
    attention("gated_delta", steps=1),
    attention("gated_delta", steps=0, outputs=3),
    attention("gated_delta", dtype="bfloat16"),
    attention("gated", dtype="float16", state=None, outputs=3),
    attention("delta", state="float16"),
]


@cases(*ONNX)
def test_linear_attention_follows_a_loop_in_float64_and_the_reference_of_onnx(case):
    case.check("reference")
    feeds = case.feeds(SIZES[0])
    expected = ReferenceEvaluator(case.model()).run(None, feeds)
    assert_outputs_match(case.run("reference"), {f"y{n}": y for n, y in enumerate(expected)})


@cases(
    microsoft("gated_delta", 2, 2, 4),
    microsoft("gated", 2, 3, 6, gates=5),
    microsoft("delta", 4, 1, 2, state=None, betas=1),
    Case(
        MS + "LinearAttention",
        *operands("gated_delta", 1, 1, 1),
        outputs=2,
        q_num_heads=1,
        kv_num_heads=1,
        update_rule="linear",
    ),
    *(windowed(steps, window) for steps, window in [("t", 3), ("t", 1), (2, 4), (0, 2)]),
    delta_net("n", "t", rows="n"),
    delta_net("n", "t", rows=None, gates=[5], update_rule="gated", scale=2.0),
    delta_net(12, packed=True, qk_l2_norm=1, beta_activation="sigmoid", gate_activation="qwen", bias=[4]),
    delta_net(2, "t", rows=2, packed=True, gates=[5], qk_l2_norm=1, gate_activation="kda", bias=[20]),
    delta_net(6, gates=[5], gate_activation="sigmoid", gate_lower_bound=-2.0, bias=[4], dtype="float16"),
    delta_net(9, offsets=[0, 7, 7, 9], gates=[5], state_update_capacity=3),
    delta_net(9, offsets=[0, 2, 9], rows=None, update_rule="delta"),
    delta_net(3, 2, update_rule="linear", state_update_capacity=4),
    Case(
        MS + "LinearAttentionGate", fed("n", "t", 3), stored(3), -np.ones(3, "f"), fed("n", "t", 3), outputs=2
    ),
    Case(MS + "LinearAttentionGate", fed("n", "t", 3, dtype="float16"), stored(3), stored(3)),
    Case(MS + "GatedRMSNorm", fed("n", "t", 12), stored(4), fed("n", "t", 12)),
    Case(MS + "GatedRMSNorm", fed("t", 4), stored(4), fed("t", 4), activation="sigmoid", epsilon=0.1),
    Case(MS + "GatedAdd", fed("n", "t", 4), fed("n", "t", 4), fed("n", "t", 1)),
)
def test_the_forms_of_onnx_runtime_give_what_it_gives(case):
    case.check("reference")


@cases(ONNX[4], attention("delta", steps=0), delta_net(19, offsets=[0, 18, 18, 19], packed=True))
def test_linear_attention_runs_on_every_engine(case, native_device):
    case.against_the_reference_engine().check(native_device)


def changed(case, position=0, operand=..., **attributes):
    given = list(case.operands)
    given[position] = given[position] if operand is ... else operand
    return Case(case.op, *given, outputs=case.outputs, opset=case.opset, **case.attributes | attributes)


BASE, RAGGED = attention("gated_delta"), delta_net(9, offsets=[0, 7, 7, 9])


@refusals(
    (changed(BASE, update_rule="rwkv"), "update_rule: expected one of"),
    (changed(BASE, update_rule="delta"), "takes no input decay"),
    (changed(BASE, 5, None), "needs the input beta"),
    (changed(BASE, q_num_heads=3), "q_num_heads: expected a positive multiple"),
    (changed(BASE, kv_num_heads=0), "q_num_heads: expected a positive multiple"),
    (changed(BASE, v_num_heads=3), "v_num_heads"),
    (changed(BASE, 0, fed(2, 11, 9)), "query: the last axis .* does not make 2 heads"),
    (changed(BASE, 1, fed(2, 11, 5)), r"key: expected shape \[2, 11, 10\]"),
    (changed(BASE, 2, fed(2, 10, 6)), "value: expected shape"),
    (changed(BASE, 2, fed(2, 11, 6, dtype="float16")), "value: expected float32"),
    (changed(BASE, 3, fed(2, 2, 3, 5)), r"past_state: expected shape \[2, 2, 5, 3\]"),
    (changed(BASE, 4, fed(2, 11, 5)), r"decay: expected shape \[2, 11, 2\] or \[2, 11, 10\]"),
    (changed(windowed(2, 4), state_window=9), "state_window: expected 0 to 8"),
    (changed(windowed(2, 4), state_window=3), "past_state: expected shape"),
    (changed(RAGGED, 3, exactly([0, 7, 5, 9], "int32")), "cu_seqlens: the length of a row"),
    (changed(RAGGED, 3, exactly([0, 7, 7, 8], "int32")), "cu_seqlens: its last entry"),
    (changed(RAGGED, gate_activation="softplus"), "a_log and dt_bias"),
    (changed(RAGGED, state_update_capacity=2), "capture_count"),
    (changed(RAGGED, 2, fed(9, 3, 3)), "multiple of the queries' heads"),
    (delta_net(10), "do not make 3 equal rows"),
    (delta_net(9, packed=True, rows=None), "initial_state"),
)
def test_a_bad_node_is_refused_with_the_reason(case, words):
    with pytest.raises(recurro.RecurroError, match=words):
        case.run("reference")
