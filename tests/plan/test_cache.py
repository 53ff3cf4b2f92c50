"""A second start compiles nothing, and nothing that befalls the cache changes an answer."""

import errno
import os
import pickle
import shutil
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest

import recurro
from recurro import backend
from recurro.plan import cache as module
from recurro.plan.cache import DiskCache
from support.graphs import parse_model
from support.plans import HEAVY_MODULES, LAYER, MAKES, bits, output_of, start

FEEDS = LAYER.feeds(steps=4, batch=2)
SCALE = "g (float[N] x) => (float[N] y) { y = Mul(x, w) }"
ONES = {"x": np.ones(4, np.float32)}


def scaling(factor):
    return parse_model(SCALE, {"w": np.full(4, factor, np.float32)})


def filed(model):
    """Only a model that comes from a file is cached. It lies beside the cache's folder."""
    onnx.save(model, path := Path(os.environ["RECURRO_CACHE"]).with_name("filed.onnx"))
    return path


def scaled(model, **options):
    model = filed(model) if isinstance(model, onnx.ModelProto) else model
    return recurro.compile(model, **options).run(ONES)["y"][0]


def entries(cache):
    return sorted(path for path in cache.rglob("*") if path.is_file())


@pytest.mark.parametrize("make", MAKES)
def test_a_second_start_compiles_nothing_and_gives_the_same_bits(make, native_device, cache, compilations):
    proto, calls = MAKES[make]
    first = recurro.compile(filed(proto), device=native_device)
    want = bits(first, calls)
    assert compilations() > 0
    second = recurro.compile(filed(proto), device=native_device)
    assert (bits(second, calls), compilations()) == (want, 0)
    assert second.explain() == first.explain()


def test_a_dropped_model_from_the_cache_is_freed_without_the_collector(cache):
    for _ in range(2):
        model = recurro.compile(filed(LAYER.model()))
        model.run(LAYER.feeds(steps=3, batch=2))
    entry = weakref.ref(model.core.store._plan.container)
    del model
    assert entry() is None


def test_a_symbolic_variant_is_found_for_another_size(cache, compilations):
    for steps, compiled in ((4, 1), (9, 0)):
        recurro.compile(filed(LAYER.model()), shapes={"X": ("T", 2, 5)}).run(
            LAYER.feeds(steps=steps, batch=2)
        )
        assert compilations() == compiled


@pytest.mark.parametrize("external", [False, True])
def test_a_second_start_compiles_for_new_shapes_when_the_files_and_the_cache_have_gone(
    cache, tmp_path, external
):
    (folder := tmp_path / "model").mkdir()
    onnx.save(scaling(3), folder / "m.onnx", save_as_external_data=external, size_threshold=0)
    for _ in range(2):
        model = recurro.compile(folder / "m.onnx")
    shutil.rmtree(folder)
    shutil.rmtree(cache)
    assert model.run(ONES)["y"].tolist() == [3] * 4


def test_two_processes_fill_it_at_once_and_a_third_imports_nothing_heavy(cache, tmp_path):
    onnx.save(LAYER.model(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    np.savez(tmp_path / "feeds.npz", **FEEDS)
    script = """
outputs = recurro.compile(sys.argv[1] + "/m.onnx").run(dict(np.load(sys.argv[1] + "/feeds.npz")))
print(outputs["Y"].tobytes().hex(), *sys.modules)
"""
    racing = [output_of(process).split() for process in [start(script, tmp_path) for _ in range(2)]]
    answer, *modules = output_of(start(script, tmp_path)).split()
    assert {answer} == {words[0] for words in racing}
    assert not {*HEAVY_MODULES, "recurro.ops"} & set(modules)
    assert not list(cache.rglob("*.part"))


def test_a_model_in_segments_starts_without_onnx_too(cache, tmp_path):
    onnx.save(MAKES["segments"][0], path := tmp_path / "m.onnx")
    recurro.compile(path).run({"x": np.float32([1, 0, 2])})
    script = "recurro.compile(sys.argv[1]).run({'x': np.float32([1, 0, 2])}); print(*sys.modules)"
    assert not HEAVY_MODULES & set(output_of(start(script, path)).split())


@pytest.mark.parametrize("external", [False, True])
def test_a_file_is_known_by_its_contents_and_not_by_its_name_or_date(cache, tmp_path, external):
    path, data = tmp_path / "m.onnx", tmp_path / "weights"
    for factor in (2, 3, 2):
        data.unlink(missing_ok=True)
        onnx.save(scaling(factor), path, save_as_external_data=external, location=data.name, size_threshold=0)
        os.utime(path, (0, 0))
        assert scaled(path) == factor


def test_external_data_that_has_gone_or_become_a_link_is_refused_as_without_a_cache(cache, tmp_path):
    path, data = tmp_path / "m.onnx", tmp_path / "weights"
    onnx.save(scaling(2), path, save_as_external_data=True, location=data.name, size_threshold=0)
    assert scaled(path) == 2
    with pytest.raises(recurro.ModelError, match="external"):
        scaled(path.read_bytes())
    moved = data.rename(tmp_path / "moved")
    with pytest.raises(recurro.ModelError, match="external"):
        scaled(path)
    data.symlink_to(moved)
    with pytest.raises(recurro.ModelError, match="external"):
        scaled(path)


def test_other_options_and_another_release_have_code_of_their_own(cache, compilations, monkeypatch):
    for options in ({"threads": 1}, {"threads": 2}, {"threads": 1, "shapes": {"x": (4,)}}):
        assert (scaled(scaling(2), **options), compilations()) == (2, 1)
    monkeypatch.setattr(module, "release", lambda: "another")
    assert (scaled(scaling(2), threads=1), compilations()) == (2, 1)


def test_a_second_start_warns_and_refuses_as_the_first_did(cache):
    proto = parse_model("g (float[2] x) => (string[2] y) { y = Cast<to = 8>(x) }")
    for _ in range(2):
        with pytest.warns(UserWarning, match="onnx.reference"):
            recurro.compile(filed(proto)).run({"x": np.ones(2, np.float32)})
        with pytest.raises(recurro.UnsupportedError, match="fallback=False"):
            recurro.compile(filed(proto), fallback=False).run({"x": np.ones(2, np.float32)})


@pytest.mark.filterwarnings("ignore:.*compiled again")
def test_an_untrusted_plan_is_compiled_once_and_trusted_code_never_enters(cache, tmp_path, compilations):
    model = recurro.compile(filed(scaling(2)))
    model.prepare(ONES)
    model.save(path := tmp_path / "plan.rcr")
    compilations()
    for trusted, compiled in ((True, 0), (False, 1), (False, 0)):
        assert (recurro.load(path, trusted=trusted).run(ONES)["y"][0], compilations()) == (2, compiled)


@pytest.mark.parametrize(
    "harm",
    [
        lambda path, other: path.unlink(),
        lambda path, other: path.write_bytes(b""),
        lambda path, other: path.write_bytes(path.read_bytes()[:-9]),
        lambda path, other: path.write_bytes(path.read_bytes()[:-1] + b"?"),
        lambda path, other: path.write_bytes(other),
        lambda path, other: path.chmod(0o666),
    ],
    ids=["deleted", "empty", "truncated", "altered", "misplaced", "writable by others"],
)
def test_a_harmed_entry_is_a_miss_and_is_mended(cache, compilations, harm):
    scaled(scaling(3))
    foreign = entries(cache)
    scaled(scaling(2))
    running = recurro.compile(filed(scaling(2)))
    running.prepare(ONES)
    for path in set(entries(cache)) - set(foreign):
        harm(path, max(foreign, key=os.path.getsize).read_bytes())
    compilations()
    assert [(scaled(scaling(2)), compilations()) for _ in range(2)] == [(2, 1), (2, 0)]
    assert running.run(ONES)["y"][0] == 2


def test_a_cache_that_cannot_be_made_is_done_without(cache):
    cache.write_text("a file is in the way")
    assert scaled(scaling(2)) == 2


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_cache_is_still_read_and_keeps_no_part(cache, compilations, monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    scaled(scaling(2))
    before, _ = entries(cache), compilations()
    monkeypatch.setattr("recurro.plan.container.SectionWriter._pieces", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert [(scaled(scaling(factor)), compilations()) for factor in (2, 3)] == [(2, 0), (3, 1)]
    assert entries(cache) == before


def test_nothing_of_a_model_that_comes_from_memory_is_written(cache, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    proto, graph = scaling(2), recurro.Graph()
    graph.output(graph.mul(graph.tensor(uid=1, dims=[4], name="x"), np.full(4, 2, np.float32)), 2, name="y")
    with os.fdopen(os.memfd_create("model"), "wb", buffering=0) as file:
        file.write(data := proto.SerializeToString())
        models = [recurro.compile(x) for x in (proto, data, graph, f"/proc/self/fd/{file.fileno()}")]
    models[0].save(plan := tmp_path / "plan.rcr")
    with plan.open("rb") as file:
        plan.unlink()
        models.append(recurro.load(f"/proc/self/fd/{file.fileno()}"))
    models += [pickle.loads(pickle.dumps(models[0])), recurro.InferenceSession(data).model]
    models += [backend.prepare(proto).model, recurro.compile(recurro.quantize(data, [ONES], verbose=False))]
    assert [model.run(ONES)["y"][0] for model in models] == [2] * len(models)
    assert entries(tmp_path) == []


def test_it_is_private(cache):
    scaled(scaling(2))
    assert {path.stat().st_mode & 0o077 for path in [cache, *cache.rglob("*")]} == {0}


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 35_000), ("MAX_ENTRIES", 3)])
def test_past_a_limit_the_entries_used_longest_ago_go(cache, monkeypatch, limit, value):
    monkeypatch.setattr(module, limit, value)
    disk = DiskCache()
    assert disk.is_writable
    (disk.folder / "notes.txt").write_text("not ours")
    for key in "abcd":
        for path in entries(cache):  # File times are coarse.
            os.utime(path, (0, path.stat().st_mtime - 10))
        if key == "d":
            disk.get("a")
        disk.put(key, lambda writer: bytes(10_000))
    assert [key for key in "abcd" if disk.get(key)] == ["a", "c", "d"]
    assert (disk.folder / "notes.txt").exists()
