"""A linear recurrence in an ONNX file is chunked in calls, plans, recordings and pools."""

import numpy as np

import recurro
from support.graphs import parse_model

KEYS, VALUES = 6, 5
STEP = """
    kept = Mul(g, S)
    held = MatMul(k, kept)
    error = Sub(v, held)
    column = Transpose<perm=[0, 2, 1]>(k)
    added = MatMul(column, error)
    following = Add(kept, added)
    y = MatMul(q, following)
"""


def declared(steps, suffix=""):
    shapes = {"q": KEYS, "k": KEYS, "v": VALUES, "g": 1}
    return ", ".join(f"float[{steps}2, 1, {size}] {name}{suffix}" for name, size in shapes.items())


def scan_model(steps):
    state, y = f"float[2, {KEYS}, {VALUES}]", f"2, 1, {VALUES}"
    return parse_model(f"""
        rule ({state} first, {declared(f"{steps}, ", "s")}) => ({state} last, float[{steps}, {y}] ys) {{
            last, ys = Scan<num_scan_inputs=4, body=step ({state} S, {declared("")})
                => ({state} following, float[{y}] y) {{{STEP}}}>(first, qs, ks, vs, gs)
        }}""")


def frame_model():
    state = f"float[2, {KEYS}, {VALUES}]"
    return parse_model(
        f"frame ({state} S, {declared('')}) => ({state} following, float[2, 1, {VALUES}] y) {{{STEP}}}"
    )


def drawn(steps, seed=0):
    rng = np.random.default_rng(seed)
    sizes = {"q": KEYS, "k": KEYS, "v": VALUES, "g": 1}
    return {name: rng.uniform(-0.5, 0.5, (steps, 2, 1, n)).astype(np.float32) for name, n in sizes.items()}


def looped(x):
    state, ys = np.zeros((2, KEYS, VALUES)), []
    for q, k, v, g in zip(*x.values(), strict=True):
        state = g * state
        state = state + k.swapaxes(1, 2) @ (v - k @ state)
        ys.append(q @ state)
    return state, np.stack(ys)


def feeds(x):
    return {"first": np.zeros((2, KEYS, VALUES), np.float32)} | {f"{name}s": y for name, y in x.items()}


def test_one_plan_serves_a_prompt_a_few_steps_and_one_step(tmp_path):
    model = recurro.compile(scan_model("T"))
    model.run(feeds(drawn(40)))
    assert [x.chunk for x in model.explain().recurrences] == [16]
    model.save(tmp_path / "plan.rcr")
    loaded = recurro.load(tmp_path / "plan.rcr", trusted=True, jit=False)
    for steps in (1, 5, 16, 37):
        got, expected = loaded.run(feeds(x := drawn(steps))), looped(x)
        for actual, wanted in zip((got["last"], got["ys"]), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-6)


def test_the_report_says_why_a_short_scan_is_not_chunked():
    model = recurro.compile(scan_model(3))
    assert "not chunked: last because it has fewer than 16 steps" in model.explain().summary()


def test_a_recording_is_chunked_across_its_frames(native_device, capsys, monkeypatch):
    monkeypatch.setenv("RECURRO_DEBUG", "2")
    stream, x = recurro.compile(frame_model(), device=native_device).stream({"following": "S"}), drawn(150)
    parts = [stream.push_many({name: y[cut] for name, y in x.items()})["y"] for cut in np.s_[:3, 3:]]
    assert "chunk_scan" in capsys.readouterr().err
    np.testing.assert_allclose(np.concatenate(parts), looped(x)[1], atol=1e-6)


def test_a_pool_takes_long_frames_of_several_streams(native_device):
    pool = recurro.compile(scan_model(20), device=native_device).pool(4, {"last": "first"})
    ids, xs = [pool.open() for _ in range(3)], [drawn(40, seed) for seed in range(3)]
    frames = ({f"{name}s": np.stack([x[name][cut] for x in xs]) for name in xs[0]} for cut in np.s_[:20, 20:])
    got = np.concatenate([pool.push(ids, frame)["ys"] for frame in frames], 1)
    np.testing.assert_allclose(got, np.stack([looped(x)[1] for x in xs]), atol=1e-6)
