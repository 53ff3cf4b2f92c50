"""The cache holds a model's weights once, and a variant whose weights have gone from it is only a miss."""

import os

import onnx
import pytest

import recurro
from support.plans import bits
from support.weights import SHAPES, held_bytes, layer, sequence

pytestmark = pytest.mark.usefixtures("every_model_is_large")
CALLS = [sequence(*shape, 256) for shape in SHAPES]


@pytest.fixture
def path(tmp_path, cache):
    onnx.save(layer("LSTM", 256), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def weight_files(cache):
    return [file for file in cache.rglob("*") if file.stat().st_size >= 1 << 20]


def test_seven_shapes_leave_one_copy_in_the_cache_and_a_second_start_holds_one(path, cache, compilations):
    want, size = bits(recurro.compile(path), CALLS), path.stat().st_size
    assert compilations() > 3
    assert size < sum(file.stat().st_size for file in cache.rglob("*")) < 1.2 * size
    second = recurro.compile(path)
    assert (bits(second, CALLS), compilations()) == (want, 0)
    assert held_bytes(second) < 1.05 * size


def test_cached_and_compiled_variants_share_their_weights(path, cache, compilations):
    bits(recurro.compile(path), CALLS[:1])
    files, _ = {(file, file.stat().st_ino) for file in weight_files(cache)}, compilations()
    second = recurro.compile(path)
    bits(second, CALLS)
    assert compilations() > 0 and held_bytes(second) < 1.05 * path.stat().st_size
    assert {(file, file.stat().st_ino) for file in weight_files(cache)} == files


def test_a_plan_of_seven_shapes_holds_the_plain_weights_and_one_packed_copy(path, tmp_path):
    model = recurro.compile(path)
    want = bits(model, CALLS)
    model.save(plan := tmp_path / "m.rcr")
    assert plan.stat().st_size < 2.2 * path.stat().st_size
    assert bits(recurro.load(plan, trusted=True, jit=False), CALLS) == want


@pytest.mark.parametrize(
    "harm",
    [
        os.unlink,
        lambda file: os.truncate(file, 100),
        lambda file: file.write_bytes(file.read_bytes()[:-1] + b"?"),
    ],
    ids=["evicted", "truncated", "altered"],
)
def test_harmed_weights_are_a_miss_and_are_mended(path, cache, compilations, harm):
    want = bits(recurro.compile(path), CALLS[:1])
    running = recurro.compile(path)
    bits(running, CALLS[:1])
    assert len(weight_files(cache)) == 2
    for file in weight_files(cache):
        harm(file)
    compilations()
    assert [(bits(recurro.compile(path), CALLS[:1]), compilations()) for _ in range(2)] == [
        (want, 1),
        (want, 0),
    ]
    assert bits(running, CALLS[:1]) == want


def test_weight_files_count_towards_the_limit_and_the_oldest_go(path, cache, compilations, monkeypatch):
    monkeypatch.setattr("recurro.plan.cache.MAX_BYTES", limit := 5 << 20)
    for size in (256, 272, 288):
        for file in cache.rglob("*"):  # File times are coarse.
            os.utime(file, (0, file.stat().st_mtime - 10))
        onnx.save(layer("LSTM", size), path)
        recurro.compile(path).run(feeds := sequence(2, 1, size))
        assert sum(file.stat().st_size for file in cache.rglob("*") if file.is_file()) <= limit
    compilations()
    recurro.compile(path).run(feeds)
    assert compilations() == 0
