"""Products in a loop whose factors are both small scratch buffers, and whose state is updated in place."""

import numpy as np
import pytest

import recurro
from recurro.lower.translate.loops import step_form
from support.graphs import parse_model

#: The update comes first, so it has to move behind the product that reads the old state.
LOOP = """g ({keys} k, {values} v, {state} first) => ({state} last, {values} y) {{
    last, y = Scan<num_scan_inputs=2, body = f ({state} s, float[{rows}, {depth}] a, float[{rows}, {units}] b)
        => ({state} next, float[{rows}, {units}] z) {{
        key = Neg(a)  value = Neg(b)  turned = Transpose(key)
        added = MatMul(turned, value)  kept = Neg(s)  next = Add(added, kept)
        scores = MatMul(key, turned)  within = MatMul(scores, value)
        old = MatMul(key, {read})  z = Add(old, within)
    }}>(first, k, v)
}}"""


@pytest.mark.parametrize(
    ("rows", "depth", "units", "read", "threads"),
    [(16, 64, 128, "s", 1), (17, 101, 70, "s", 2), (5, 37, 91, "next", 1), (16, 19, 9, "s", 1)],
)
def test_a_state_is_updated_where_it_lies(rows, depth, units, read, threads, set_costs, monkeypatch):
    monkeypatch.setattr(step_form, "_LARGEST_FOLD", 0)
    set_costs(cycles_per_thread=1)
    shapes = {"k": [3, rows, depth], "v": [3, rows, units], "first": [depth, units]}
    keys, values, state = (f"float{shape}" for shape in shapes.values())
    text = LOOP.format(keys=keys, values=values, state=state, rows=rows, depth=depth, units=units, read=read)
    random = np.random.default_rng(0)
    feeds = {name: random.integers(-2, 3, shape).astype(np.float32) for name, shape in shapes.items()}
    model = recurro.compile(parse_model(text), threads=threads)
    got, old = model.run(feeds), feeds["first"]
    for k, v, y in zip(feeds["k"], feeds["v"], got["y"], strict=True):
        new = k.T @ v - old
        np.testing.assert_array_equal(y, -k @ (old if read == "s" else new) - k @ k.T @ v)
        old = new
    np.testing.assert_array_equal(got["last"], old)
    assert any(kernel.note.endswith("in place") for kernel in model.explain().kernels)
