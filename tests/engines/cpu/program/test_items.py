"""The items of a chunked recurrence, on several threads, in pieces, and in bfloat16."""

import numpy as np
import pytest

import recurro
from recurro.engines.cpu import CpuEngine
from recurro.ir.dtype import DType
from support.chunked import Training, widths
from support.graphs import parse_model
from support.linear_attention import attention_loop

ROUNDS = """g ({rows} q, {rows} k, {rows} v, float[2, 1, 37, 1] a, {state} first)
    => ({state} last, {rows} y) {{
    last, y = Scan<num_scan_inputs=4, body = f ({state} s, {row} q, {row} k, {row} v, float[1, 37, 1] a)
        => ({state} next, {row} y) {{
        y, next = LinearAttention<q_num_heads=1, kv_num_heads=1, update_rule="gated">(q, k, v, s, a)
    }}>(first, q, k, v, a)
}}"""


def test_threads_take_the_columns_of_a_single_head_inside_another_loop(set_costs):
    set_costs(cycles_per_thread=1)
    text = ROUNDS.format(rows="float[2, 1, 37, 96]", row="float[1, 37, 96]", state="float[1, 1, 96, 96]")
    random, model = np.random.default_rng(0), recurro.compile(parse_model(text, opset=27), threads=2)
    q, k, v, first = (random.uniform(-0.3, 0.3, (1, n, 96)).astype(np.float32) for n in (74, 74, 74, 96))
    a = -random.random((1, 74, 1), np.float32)
    feeds = {name: x.reshape(2, 1, 37, -1) for name, x in zip("qkva", (q, k, v, a), strict=True)}
    got = model.run({**feeds, "first": first[None]})
    y, last, _ = attention_loop(q, k, v, first[None], a, queries=1, heads=1)
    np.testing.assert_allclose(got["y"].reshape(y.shape), y, atol=1e-6)
    np.testing.assert_allclose(got["last"], last, atol=1e-6)
    assert [x.shape for x in model.explain().kernels if x.kind == "items"] == ["passes=2"]


def test_chunks_behind_a_test_of_the_length_prefetch_and_update_in_place():
    rows, state = "float[1, T, 16]", "float[1, 1, 16, 16]"
    text = f"""g ({rows} q, {rows} k, {rows} v) => ({rows} y, {state} last) {{
        y, last = LinearAttention<q_num_heads=1, kv_num_heads=1, update_rule="linear">(q, k, v)
    }}"""
    model = recurro.compile(parse_model(text, opset=27), threads=1)
    for steps in (40, 41):
        model.run(dict.fromkeys("qkv", np.ones((1, steps, 16), np.float32)))
    notes = [x.note for x in model.explain().kernels if x.kind == "contraction"]
    assert any("prefetching" in x for x in notes) and any("in place" in x for x in notes)


@pytest.mark.parametrize("has_quick_bfloat16", [False, True])
def test_bfloat16_trains_whether_or_not_it_is_multiplied_in_pairs(has_quick_bfloat16, set_costs):
    set_costs(has_quick_bfloat16=has_quick_bfloat16)
    Training(21, (2,), widths(16, 17), 16, DType.BF16).check(CpuEngine(1), 1e-2)
