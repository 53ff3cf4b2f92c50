"""A pool advances any of its streams in one call, each as if it were alone."""

import copy
import pickle
import threading

import numpy as np
import pytest

import recurro
from recurro.compiler.transfers import copied, on_host
from support.compare import kernel_kinds
from support.graphs import parse_model
from support.running_total import PAIRS, W, compiled, frames_of

pytestmark = pytest.mark.filterwarnings("error")


def opened(pool, count):
    return [pool.open() for _ in range(count)]


def tick(pool, ids, frames):
    outputs = pool.push(ids, {"x": frames})
    assert list(outputs) == ["y"]
    return outputs["y"]


@pytest.mark.parametrize("batch", [1, 3])
def test_any_subset_advances_in_any_order_with_its_own_context(batch, any_device):
    pool, rng = compiled(any_device).pool(150, PAIRS, context={"x": 2}), np.random.default_rng(0)
    ids, tails, totals = (
        np.array(opened(pool, 150)),
        np.zeros((150, batch, 2), "f"),
        np.zeros((150, batch, 2), "f"),
    )
    for count in (3, 150, 1, 0, 97, 2):
        chosen, frames = rng.permutation(150)[:count], frames_of(count, batch, 4, seed=count)
        totals[chosen] += np.concatenate([tails[chosen], frames], -1) @ W
        tails[chosen] = frames[..., -2:]
        np.testing.assert_array_equal(tick(pool, ids[chosen].tolist(), frames), totals[chosen], strict=True)
    np.testing.assert_equal(pool.state(ids[7]), {"total": totals[7][None], "x": tails[7]})


@pytest.mark.parametrize(("rows", "loops"), [(1, 2), (64, 1)], ids=["waits-for-weights", "busy-alone"])
def test_streams_go_together_only_where_that_pays_and_agree_either_way(rows, loops):
    weights, rng = np.random.default_rng(0).normal(size=(96, 96)).astype("f") / 8, np.random.default_rng(1)
    ports = f"(float[{rows}, 96] x, float[{rows}, 96] h) => (float[{rows}, 96] y, float[{rows}, 96] n)"
    text = f"g {ports} {{ p = MatMul(h, W)  s = Add(p, x)  n = Tanh(s)  y = Sub(n, h) }}"
    model = recurro.compile(parse_model(text, {"W": weights}))
    pool, states = model.pool(20, {"n": "h"}), np.zeros((20, rows, 96))
    ids = np.array(opened(pool, 20))
    for count in (1, 2, 1, 3, 17, 5):
        chosen, x = rng.permutation(20)[:count], rng.normal(size=(count, rows, 96)).astype("f")
        following = np.tanh(states[chosen] @ weights + x)
        np.testing.assert_allclose(tick(pool, ids[chosen], x), following - states[chosen], atol=1e-5)
        states[chosen] = following
    assert kernel_kinds(model).count("chunks") == loops


@pytest.mark.parametrize(
    "any_device", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_the_code_for_one_stream_has_scratch_memory_though_that_for_many_does_not_run(any_device):
    ports = "(float[1, 4096] x, float[1, 4096] h) => (float[1, 4096] y, float[1, 4096] n)"
    text = f"g {ports} {{ s = Add(x, h)  e = Exp(s)  t = ReduceSum(e)  n = Div(e, t)  y = Sub(n, h) }}"
    pool = recurro.compile(parse_model(text), device=any_device).pool(2, {"n": "h"})
    y = tick(pool, opened(pool, 1), np.ones((1, 1, 4096), "f"))
    np.testing.assert_allclose(y, 1 / 4096, rtol=1e-5)


def test_ticks_that_recur_keep_two_pools_apart(any_device):
    """A GPU replays such a tick as a graph, which holds the addresses of one pool's tables."""
    model = compiled(any_device)
    pools = [model.pool(20, PAIRS) for _ in range(2)]
    ids, totals = [opened(pool, 20) for pool in pools], np.zeros((2, 20, 1, 2), "f")
    for seed, count in enumerate([3, 3, 3, 3, 3, 3, 17, 17, 17, 17]):
        frames, n = frames_of(count, 1, seed=seed), seed % 2
        totals[n, :count] += frames @ W
        np.testing.assert_array_equal(tick(pools[n], ids[n][:count], frames), totals[n, :count])


def test_many_streams_that_recur_follow_their_ids_until_one_is_closed(any_device):
    pool, gpu = compiled(any_device).pool(20, PAIRS), 0 if any_device == "cuda" else None
    ids, totals = opened(pool, 20), np.zeros((20, 1, 2), "f")
    for seed in range(6):
        frames = frames_of(20, 1, seed=seed)
        if seed == 4:
            ids.reverse()
        totals[ids] += frames @ W
        np.testing.assert_array_equal(on_host(tick(pool, ids, copied(frames, gpu, None)), None), totals[ids])
    pool.close(ids[3])
    with pytest.raises(recurro.InputError, match=f"id {ids[3]} is closed"):
        tick(pool, ids, copied(frames, gpu, None))


def test_no_count_and_no_capacity_compiles_again(compilations):
    model = compiled("cpu")
    for capacity, count in ((4, 1), (4, 3), (500, 0), (500, 499), (1, 1), (9, 2)):
        pool = model.pool(capacity, PAIRS)
        tick(pool, opened(pool, count), frames_of(count, 1))
    assert compilations() == 1


def test_a_reused_slot_has_a_new_id_and_starts_from_the_initial_state(device):
    pool, frames = (
        compiled(device).pool(1, PAIRS, initial={"total": np.ones((1, 1, 2), "f")}),
        frames_of(1, 1),
    )
    seen = set()
    for pushes in (1, 2, 3):
        seen.add(id := pool.open())
        np.testing.assert_array_equal(tick(pool, [id], frames), frames @ W + 1)
        for _ in range(pushes):
            tick(pool, [id], frames * np.nan)
        pool.close(id)
    assert (len(seen), len(pool), pool.capacity) == (3, 0, 1)


def test_reset_takes_back_only_the_streams_named():
    pool, frames = compiled().pool(3, PAIRS), frames_of(3, 1)
    ids = opened(pool, 3)
    tick(pool, ids, frames)
    pool.reset(ids[:1])
    pool.reset(ids[2])
    np.testing.assert_array_equal(
        tick(pool, ids, frames), frames @ W * np.float32([1, 2, 1]).reshape(3, 1, 1)
    )


def test_a_state_moves_among_pools_streams_and_devices(device):
    frames, want = frames_of(4, 2, 4), compiled().stream(PAIRS, context={"x": 2})
    want = want.push_many({"x": frames})["y"]
    first, second = (compiled(name).pool(4, PAIRS, context={"x": 2}) for name in ("cpu", device))
    tick(first, [id := first.open()], frames[:1])
    other, moved = second.open(), second.open(first.state(id))
    np.testing.assert_array_equal(tick(second, [moved, other], frames[[1, 0]]), want[[1, 0]])
    stream = compiled().stream(PAIRS, context={"x": 2})
    stream.state = second.state(moved)
    np.testing.assert_array_equal(stream.push({"x": frames[2]})["y"], want[2])
    np.testing.assert_array_equal(tick(first, [first.open(stream.state)], frames[3:]), want[3:])


def test_a_state_given_in_part_starts_clean_in_the_rest(device):
    pool, frames = compiled(device).pool(2, PAIRS, context={"x": 2}), frames_of(1, 1, 4)
    for _ in range(2):
        id = pool.open({"total": np.ones((1, 1, 2), "f")})
        np.testing.assert_array_equal(tick(pool, [id], frames), frames @ W[2:] + 1)
        tick(pool, [id], frames)
        pool.close(id)


GOOD = {"x": np.ones((2, 1, 4), "f")}


@pytest.mark.parametrize(
    ("refused", "words"),
    [
        (lambda pool: pool.push([0, 77], GOOD), "id 77 is unknown"),
        (lambda pool: pool.push([0, -1], GOOD), "id -1 is unknown"),
        (lambda pool: pool.push([0, 2], GOOD), "id 2 is closed"),
        (lambda pool: pool.push([1, 1], GOOD), "id 1 is repeated"),
        (lambda pool: pool.push([0, 1.0], GOOD), "expected the ints"),
        (lambda pool: pool.push([0, 1 << 70], GOOD), "expected the ints"),
        (lambda pool: pool.push(np.array([[0, 1]]), GOOD), "expected the ints"),
        (lambda pool: pool.push([False, True], GOOD), "expected the ints"),
        (lambda pool: pool.push(None, GOOD), "expected the ints"),
        (lambda pool: pool.push([0], GOOD), "one for each of the 1 ids, got 2"),
        (lambda pool: pool.push([0, 1], {"x": np.ones((2, 4), "f")}), r"\[frames, \?, 4\], got \[2, 4\]"),
        (
            lambda pool: pool.push([0, 1], {"x": np.ones((2, 1, 6), "f")}),
            r"\[frames, \?, 4\], got \[2, 1, 6\]",
        ),
        (lambda pool: pool.push([0, 1], {"x": np.ones((2, 3, 4), "f")}), r"expected shape \[1, \?\]"),
        (lambda pool: pool.push([0, 1], {"x": np.ones((2, 1, 4))}), "expected dtype float32"),
        (lambda pool: pool.push([0, 1], GOOD, {"total": np.ones((1, 1, 2), "f")}), "is a state"),
        (lambda pool: pool.push([0, 1], GOOD, {"x": np.ones((1, 4), "f")}), "both the frames and the fixed"),
        (lambda pool: pool.push([0, 1], GOOD, {"z": W}), "'z' is not among"),
        (lambda pool: pool.push([0, 1], {}), "at least one input"),
        (lambda pool: pool.open(), "is full"),
        (lambda pool: pool.open({"total": np.ones((1, 1, 2), "f")}), "is full"),
        (lambda pool: pool.open({"total": np.ones((1, 5, 2), "f")}), r"expected shape \[1, 1, 2\]"),
        (lambda pool: pool.reset([0, 2]), "id 2 is closed"),
        (lambda pool: pool.close([0, 0]), "id 0 is repeated"),
        (lambda pool: pool.close(2), "id 2 is closed"),
        (lambda pool: pool.state(9), "id 9 is unknown"),
        (lambda pool: pool.state([0]), "expected an int"),
    ],
)
def test_a_refused_call_names_its_fault_and_leaves_every_state(refused, words):
    pool = compiled().pool(3, PAIRS, context={"x": 2})
    ids = opened(pool, 3)
    pool.close(ids.pop())
    ids.append(pool.open())
    tick(pool, ids, frames_of(3, 1, 4))
    before = list(map(pool.state, ids))
    with pytest.raises(recurro.InputError, match=words):
        refused(pool)
    np.testing.assert_equal(list(map(pool.state, ids)), before)


def test_a_frame_that_would_widen_the_states_is_refused():
    pool = compiled().pool(2, PAIRS)
    ids = opened(pool, 2)
    tick(pool, ids, frames_of(2, 1))
    with pytest.raises(
        recurro.InputError, match=r"'next' has shape \[1, 3, 2\], but input 'total' has \[1, 1, 2\]"
    ):
        tick(pool, ids, frames_of(2, 3))


@pytest.mark.parametrize("capacity", [0, -1, 1.5, True, "9", 1 << 40])
def test_a_wrong_capacity_is_refused(capacity):
    with pytest.raises(recurro.InputError, match="capacity: expected an int from 1"):
        compiled().pool(capacity, PAIRS)


def test_a_fault_in_one_streams_data_leaves_every_state(device):
    graph = """g (int64[1] token, float[1] total) => (float[1] y, float[1] next) {
        value = Gather(table, token)
        next = Add(total, value)
        y = Identity(next)
    }"""
    pool = recurro.compile(parse_model(graph, {"table": np.float32([1, 2])}), device=device).pool(300, PAIRS)
    ids, tokens = opened(pool, 300), np.ones((300, 1), np.int64)
    pool.push(ids, {"token": tokens})
    with pytest.raises(recurro.InputError, match="indices"):
        pool.push(ids, {"token": np.concatenate([tokens[1:], [[2]]])})
    np.testing.assert_array_equal(pool.push(ids, {"token": tokens})["y"], np.full((300, 1), 4))


def test_threads_lose_no_frame_of_their_own_streams_nor_of_a_shared_one(native_device):
    pool, frames = compiled(native_device).pool(64, PAIRS), np.ones((8, 1, 6), "f")
    shared, totals = pool.open(), []

    def work():
        for _ in range(10):
            own = opened(pool, 7)
            for _ in range(10):
                last = tick(pool, own, frames[1:])
                tick(pool, [shared], frames[:1])
            totals.append(last)
            pool.close(own)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal(totals, np.broadcast_to(10 * W.sum(0), (40, 7, 1, 2)))
    np.testing.assert_array_equal(pool.state(shared)["total"], [[400 * W.sum(0)]])


def test_an_integer_state_steers_each_stream_apart(device):
    graph = """g (float[1] x, float[3] ring, int64[1] at) => (float[1] y, float[3] written, int64[1] moved) {
        y = Gather(ring, at)
        written = ScatterElements(ring, at, x)
        after = Add(at, one)
        moved = Mod(after, three)
    }"""
    model = recurro.compile(parse_model(graph, {"one": [1], "three": [3]}), device=device)
    pool, frames = (
        model.pool(2, {"written": "ring", "moved": "at"}),
        np.arange(1, 13, dtype="f").reshape(6, 2, 1),
    )
    ids = [pool.open(), pool.open({"at": np.array([2])})]
    np.testing.assert_array_equal([tick(pool, ids, x) for x in frames], [*0 * frames[:3], *frames[:3]])


def test_a_model_that_is_no_single_native_call_runs_a_stream_at_a_time_and_warns_once():
    model = compiled("cpu", placement={"nodes": [{"op": "Add", "engine": "reference"}]})
    pool, frames = model.pool(3, PAIRS), frames_of(3, 2)
    ids = opened(pool, 3)
    with pytest.warns(UserWarning, match="one at a time.*Add.*placement"):
        tick(pool, ids, frames)
    np.testing.assert_array_equal(tick(pool, ids[::-1], frames[::-1]), 2 * frames[::-1] @ W)


def test_a_plan_keeps_the_code_of_its_pools_and_recordings(tmp_path):
    model, frames = compiled("cpu"), frames_of(5, 1)
    tick(pool := model.pool(2, PAIRS), opened(pool, 2), frames[:2])
    model.stream(PAIRS).push_many({"x": frames[:1]})
    model.save(tmp_path / "model.rcr")
    loaded = recurro.load(tmp_path / "model.rcr", trusted=True, jit=False)
    np.testing.assert_array_equal(tick(pool := loaded.pool(9, PAIRS), opened(pool, 5), frames), frames @ W)
    np.testing.assert_array_equal(
        loaded.stream(PAIRS).push_many({"x": frames})["y"], np.cumsum(frames @ W, 0)
    )


def test_the_cache_has_a_pools_code_for_the_next_process(cache, compilations, tmp_path):
    compiled("cpu").save(path := tmp_path / "plan.rcr")
    for count in (1, 5):
        tick(pool := recurro.load(path).pool(count, PAIRS), opened(pool, count), frames_of(count, 1))
    assert compilations() == 1


@pytest.mark.gpu
def test_frames_on_the_gpu_give_outputs_there():
    torch = pytest.importorskip("torch")
    model, frames = compiled("cuda"), frames_of(40, 1, 4)
    on_gpu, windows = torch.from_numpy(frames).cuda(), np.concatenate([frames[..., 2:], frames], -1)
    pool, stream = model.pool(40, PAIRS, context={"x": 2}), model.stream(PAIRS, context={"x": 2})
    ids = opened(pool, 40)
    for _ in range(5):
        y = torch.from_dlpack(tick(pool, ids, on_gpu))
    assert y.is_cuda
    np.testing.assert_array_equal(y.cpu(), frames @ W[2:] + 4 * windows @ W)
    want = compiled().stream(PAIRS, context={"x": 2}).push_many({"x": frames})["y"]
    np.testing.assert_array_equal(
        torch.from_dlpack(stream.push_many({"x": on_gpu[:39]})["y"]).cpu(), want[:39]
    )
    np.testing.assert_array_equal(torch.from_dlpack(stream.push({"x": on_gpu[39]})["y"]).cpu(), want[39])


@pytest.mark.parametrize("copying", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_pool_is_not_copied_and_says_how_streams_move(copying):
    with pytest.raises(recurro.UnsupportedError, match=r"open\(pool.state\(id\)\)"):
        copying(compiled("cpu").pool(2, PAIRS))
