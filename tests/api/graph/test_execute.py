"""A plan runs in the caller's buffers, however they lie, and refuses the wrong ones by name."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import recurro
from recurro import Graph, InputError

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def doubling(dims=(2, 3, 4), strides=None, out_strides=None):
    g = Graph()
    g.output(g.mul(g.tensor(1, dims, strides, name="x"), 2), 2, strides=out_strides, name="y")
    return g


def two_layers(rows):
    g, w = Graph(), floats(64, 64) / 8
    g.output(g.softmax(g.matmul(g.tanh(g.matmul(g.tensor(1, (rows, 64)), w)), w)), 2)
    return g, lambda x: (e := np.exp(np.tanh(x.astype(float) @ w) @ w)) / e.sum(1, keepdims=True)


def test_padded_rows_keep_their_gaps_and_a_broadcast_input_is_read_in_place(any_device):
    g = Graph()
    a, b, bias = g.tensor(1, (5, 7), (9, 1)), g.tensor(2, (7, 19), (1, 8)), g.tensor(3, (5, 19), (0, 1))
    g.output(g.add(g.matmul(a, b), bias), 4, strides=(24, 1))
    a, b, bias, y = floats(5, 9), floats(19, 8), floats(19), np.full((5, 24), 7, np.float32)
    g.build(any_device).execute({1: a, 2: b.ravel(), 3: bias, 4: y})
    np.testing.assert_allclose(y[:, :19], a[:, :7] @ b[:, :7].T + bias, atol=1e-5)
    assert np.all(y[:, 19:] == 7)


def test_a_buffer_is_a_view_or_memory_or_an_array_with_other_strides(device):
    plan, x = doubling(strides=(12, 1, 3)).build(device), floats(2, 3, 4)
    memory = np.ascontiguousarray(x.transpose(0, 2, 1))
    for given in (x, memory.transpose(0, 2, 1), memory, memory.ravel()):
        by_index, flat = np.zeros_like(x), np.zeros(24, np.float32)
        plan.execute({1: given, 2: by_index}), plan.execute({1: given, 2: flat})
        assert np.array_equal(by_index, 2 * x) and np.array_equal(flat, 2 * memory.ravel())


def test_an_output_may_be_its_input_and_outputs_may_interleave(device):
    g = Graph()
    x = g.tensor(1, (40, 40))
    g.output(g.transpose(x), 2), g.output(g.neg(x), 3, strides=(80, 2)), g.output(x, 4, strides=(80, 2))
    before, pairs = floats(40, 40), np.zeros((40, 40, 2), np.float32)
    x, plan = before.copy(), g.build(device)
    plan.execute({1: x, 2: x, 3: pairs[..., 0], 4: pairs[..., 1]})
    assert np.array_equal(x, before.T) and np.array_equal(pairs, np.stack([-before, before], -1))
    with pytest.raises(InputError, match=r"uid 4: its buffer overlaps that of .*uid 3"):
        plan.execute({1: before, 2: x, 3: pairs[..., 0], 4: pairs[..., 0]})


def test_named_dims_come_from_the_buffers_and_compile_once(device, compilations):
    plan = doubling(("B", 3, "T")).build(device)
    compilations()
    for shape in [(2, 3, 5), (7, 3, 7), (1, 3, 2), (0, 3, 4)]:
        x, y = floats(*shape), np.empty(shape, np.float32)
        plan.execute({1: x, 2: y})
        assert np.array_equal(y, 2 * x)
        assert compilations() == (shape[0] < 2)


def test_flat_memory_settles_one_named_dim(device):
    x, y = floats(5, 4), np.empty((5, 3), np.float32)
    doubling(("T", 3), (4, 1)).build(device).execute({1: x.ravel(), 2: y})
    assert np.array_equal(y, 2 * x[:, :3])


def test_a_name_has_one_size_in_a_call():
    g = Graph()
    g.output(g.add(g.tensor(1, ("T",)), g.tensor(2, ("T",), name="b")), 3)
    with pytest.raises(InputError, match=r"tensor 'b'.*\[3\].*\[4\]"):
        g.build().execute({1: floats(3), 2: floats(4), 3: floats(3)})


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({1: floats(23)}, r"tensor 'x' \(uid 1\): expected .*\[2, 3, 4\].* 24, got shape \[23\]"),
        ({2: floats(25)}, r"tensor 'y' \(uid 2\).*got shape \[25\]"),
        ({1: floats(4, 3, 2)}, r"tensor 'x'.*got shape \[4, 3, 2\]"),
        ({2: floats(48)[::2]}, "tensor 'y'.*contiguous"),
        ({1: np.zeros((2, 3, 4))}, "tensor 'x'.*expected dtype float32, got float64"),
        ({2: np.zeros((2, 3, 4), ">f4")}, "tensor 'y'.*expected dtype float32"),
        ({1: np.zeros(97, np.uint8)[1:].view(np.float32)}, "tensor 'x'.*aligned"),
        ({2: read_only(floats(2, 3, 4))}, "tensor 'y'.*writable"),
        ({1: [1.0]}, "tensor 'x'.*got list"),
        ({2: ...}, "tensor 'y'.*is missing"),
        ({9: floats(1)}, "9 is not among the graph's uids"),
    ],
)
def test_a_wrong_buffer_is_named(changes, message):
    buffers = {uid: x for uid, x in ({1: floats(24), 2: floats(24)} | changes).items() if x is not ...}
    with pytest.raises(InputError, match=message):
        doubling().build("reference").execute(buffers)


def test_later_calls_skip_the_checks_in_python_and_refuse_the_same_buffers(monkeypatch):
    g = Graph()
    x = g.tensor(1, ("T", 40))
    g.output(g.transpose(x), 2), g.output(g.neg(x), 3)
    plan, x = g.build(), floats(40, 40)
    good = {1: x, 2: np.empty_like(x), 3: np.empty_like(x)}
    plan.execute(good)
    longer = {1: floats(50, 40), 2: np.empty((40, 50), np.float32), 3: np.empty((50, 40), np.float32)}
    workspace = np.empty(plan.workspace_size_for({"T": 50}), np.uint8)
    with monkeypatch.context() as patched:
        patched.delattr("recurro.api.graph.binding.Binder.opened")
        plan.execute(longer), plan.execute(good, workspace)
    assert np.array_equal(longer[2], longer[1].T) and np.array_equal(longer[3], -longer[1])

    frozen, memory = np.empty_like(x), np.empty(2 * x.size, np.float32)
    frozen.flags.writeable = False
    halves = {2: memory[: x.size].reshape(x.shape), 3: memory[x.size - 1 : -1].reshape(x.shape)}
    for wrong in ({2: frozen}, {3: longer[3]}, {3: x.astype(np.int32)}, halves, {4: x}):
        with pytest.raises(InputError):
            plan.execute(good | wrong)
    for wrong in (workspace[:8], good[3].view(np.uint8).ravel()):
        with pytest.raises(InputError, match="workspace"):
            plan.execute(good, wrong)
    before = x.copy()
    plan.execute(good | {2: x})
    assert np.array_equal(x, before.T) and np.array_equal(good[3], -before)


def test_with_a_workspace_nothing_is_allocated_and_nothing_outside_it_is_written():
    g, oracle = two_layers(2000)
    plan, x, y = g.build(), floats(2000, 64), np.empty((2000, 64), np.float32)
    room = np.full(plan.workspace_size + 14, 77, np.uint8)
    assert plan.workspace_size > x.nbytes
    tracemalloc.start()
    plan.execute({1: x, 2: y}, workspace=room[7:-7])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 8 and np.all(room[:7] == 77) and np.all(room[-7:] == 77)
    np.testing.assert_allclose(y, oracle(x), atol=1e-6)
    for workspace, message in [
        (room[15:], f"expected {plan.workspace_size} "),
        (y.view(np.uint8), "workspace"),
    ]:
        with pytest.raises(InputError, match=message):
            plan.execute({1: x, 2: y}, workspace=workspace)


def test_the_workspace_of_named_dims_is_asked_for_by_size():
    plan = two_layers("T")[0].build()
    assert plan.workspace_size_for({"T": 10}) < 1000 * 64 * 4 < plan.workspace_size_for({"T": 1000})
    with pytest.raises(InputError, match=r"\['T'\].*workspace_size_for"):
        _ = plan.workspace_size


def test_threads_share_a_plan():
    g, oracle = two_layers("T")
    plan, xs = g.build(), [floats(n, 64) for n in range(1, 40)]
    ys = [np.empty_like(x) for x in xs]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda x, y: plan.execute({1: x, 2: y}), xs, ys))
    np.testing.assert_allclose(np.concatenate(ys), oracle(np.concatenate(xs)), atol=1e-6)


def test_torch_tensors_are_buffers(device):
    torch = pytest.importorskip("torch")
    x, y = torch.randn(2, 4, 3).permute(0, 2, 1), torch.empty(2, 3, 4)
    doubling(strides=x.stride(), out_strides=y.stride()).build(device).execute({1: x, 2: y})
    assert torch.equal(y, 2 * x)


@pytest.mark.gpu
def test_on_the_gpu_a_call_with_a_workspace_can_be_captured():
    torch = pytest.importorskip("torch")
    g, oracle = two_layers(300)
    g.tensors[-1].declared.strides = (1, 304)
    plan, x, room = g.build("cuda"), torch.zeros(300, 64).cuda(), torch.full((64, 304), 7.0).cuda()
    buffers, workspace = {1: x, 2: room.T[:300]}, torch.empty(plan.workspace_size, dtype=torch.uint8).cuda()
    plan.execute(buffers, workspace)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        plan.execute(buffers, workspace, torch.cuda.current_stream())
    x.normal_()
    captured.replay()
    np.testing.assert_allclose(room.T[:300].cpu(), oracle(x.cpu().numpy()), atol=1e-5)
    assert torch.all(room[:, 300:] == 7)
    with pytest.raises(InputError, match=r"uid 2: expected the strides \(1, 304\)"):
        plan.execute({1: x, 2: torch.empty_like(x)})


def test_compile_makes_a_model_of_a_graph(device, tmp_path, compilations):
    g, oracle = two_layers("T")
    model = recurro.compile(g, device=device)
    assert [(x.name, x.shape) for x in (*model.inputs, *model.outputs)] == [
        ("1", ("T", 64)),
        ("2", ("T", 64)),
    ]
    for x in (floats(3, 64), floats(9, 64)):
        np.testing.assert_allclose(model.run({"1": x})["2"], oracle(x), atol=1e-6)
    assert compilations() == 1
    assert [node["op"] for node in model.explain().to_dict()["nodes"]] == [
        "matmul",
        "tanh",
        "matmul",
        "softmax",
    ]
    model.save(tmp_path / "graph.rcr")
    again = recurro.load(tmp_path / "graph.rcr", trusted=True)
    assert np.array_equal(again.run({"1": x})["2"], model.run({"1": x})["2"])


def scattered(shape, rng, *, may_broadcast):
    """An array with its axes in any order and gaps between them, its strides, and the memory around it."""
    strides, reach = [0] * len(shape), 1
    for axis in rng.permutation(len(shape)):
        if not (may_broadcast and rng.integers(6) == 0):
            strides[axis] = int(reach * rng.choice([1, 1, 2]) + rng.choice([0, 0, 3]))
            reach = max(strides[axis] * shape[axis], 1)
    memory = floats(reach)
    return np.ndarray(shape, np.float32, memory, 0, [4 * by for by in strides]), strides, memory


PROBLEMS = {
    "lstm": lambda g, new, t, b, n: g.lstm(
        new(t, b, n), new(1, 4 * n, n), new(1, 4 * n, n), None, None, new(1, b, n)
    ),
    "gru": lambda g, new, t, b, n: g.gru(
        new(b, t, 3), new(2, 3 * n, 3), new(2, 3 * n, n), direction="bidirectional", layout=1
    ),
    "matmul": lambda g, new, t, b, n: [g.tanh(g.matmul(new(b, t, n), new(n, n + 1)))],
    "softmax": lambda g, new, t, b, n: [g.softmax(new(t, b, n), axis=0), g.reduce_max(new(b, n), [1])],
    "concat": lambda g, new, t, b, n: [g.concat(new(t, n), g.exp(new(b, n)), axis=0)],
    "pool": lambda g, new, t, b, n: [
        g.max_pool(g.conv(new(b, n, t + 3), new(n, 1, 2), groups=n), kernel_shape=[2])
    ],
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("problem", PROBLEMS)
def test_any_strides_give_the_same_elements_and_touch_no_others(native_device, problem, seed):
    rng, g, buffers = np.random.default_rng(seed), Graph(), {}

    def new(*shape):
        buffers[len(buffers)], strides, _ = scattered(shape, rng, may_broadcast=True)
        return g.tensor(len(buffers) - 1, shape, strides)

    results = PROBLEMS[problem](g, new, *(int(rng.choice([1, 2, 5, 8, 17])) for _ in range(3)))
    for n, y in enumerate(results):
        g.output(y, -1 - n)
    model = recurro.compile(g, device="reference")
    want = model.run({str(uid): x for uid, x in buffers.items()})
    expected = []
    for y in results:
        buffers[y.uid], y.declared.strides, memory = scattered(y.dims, rng, may_broadcast=False)
        right = memory.copy()
        np.ndarray(y.dims, np.float32, right, 0, buffers[y.uid].strides)[...] = want[str(y.uid)]
        expected.append((memory, right))
    g.build(native_device).execute(buffers)
    for memory, right in expected:
        np.testing.assert_allclose(memory, right, atol=2e-4)
