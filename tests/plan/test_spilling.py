"""A large model's plain weights take no memory between uses, and depend on no file that others can change."""

import re
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import recurro
from recurro.runtime.os import drop_pages
from support.plans import HEAVY_MODULES, bits, output_of, start
from support.weights import SHAPES, layer, sequence

pytestmark = pytest.mark.usefixtures("every_model_is_large")
CALLS = [sequence(*shape, 256) for shape in SHAPES[:4]]


def mapped_pages(cache):
    """The resident KiB of each of this process's maps of a file in the cache's folder."""
    maps = re.findall(
        rf"{re.escape(str(cache))}.*\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text()
    )
    return list(map(int, maps))


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_only_the_packed_weights_stay_in_memory(cache, tmp_path, precision):
    onnx.save(layer("LSTM", 256), path := tmp_path / "m.onnx")
    tracemalloc.start()
    try:
        model = recurro.compile(path, threads=1, precision=precision)
        bits(model, CALLS)
        model.save(tmp_path / "m.rcr")
        model.core.store.engines._loader._arenas.clear()
        blocks = [trace.size for trace in tracemalloc.take_snapshot().traces if trace.size >= 1 << 19]
    finally:
        tracemalloc.stop()
    packed = path.stat().st_size // (2 if precision else 1)
    assert packed <= sum(blocks) < 1.05 * packed
    assert mapped_pages(cache) == [0]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("starts", [1, 2])
def test_new_shapes_need_neither_the_models_files_nor_the_cache(cache, tmp_path, starts, external):
    want, folder = bits(recurro.compile(layer("GRU", 256)), CALLS), tmp_path / "model"
    folder.mkdir()
    onnx.save(layer("GRU", 256), folder / "m.onnx", save_as_external_data=external)
    for _ in range(starts):
        model = recurro.compile(folder / "m.onnx")
        model.run(CALLS[0])
    for file in [*folder.iterdir(), *cache.glob("*/*")]:
        file.write_bytes(bytes(file.stat().st_size))
    shutil.rmtree(cache)
    assert bits(model, CALLS) == want


def test_a_second_start_imports_nothing_heavy(cache, tmp_path):
    onnx.save(layer("GRU", 256), path := tmp_path / "m.onnx")
    recurro.compile(path).run(sequence(2, 1, 256))
    script = """from recurro.compiler.export import importing
importing.MAX_RESIDENT_BYTES = 0
recurro.compile(sys.argv[1]).run({"x": np.ones((2, 1, 256), "f")}); print(*sys.modules)"""
    assert not HEAVY_MODULES & set(output_of(start(script, path)).split())


def test_a_cache_that_takes_no_file_still_gives_its_code(cache, tmp_path, compilations, monkeypatch):
    onnx.save(layer("GRU", 256), path := tmp_path / "m.onnx")
    want, _ = bits(recurro.compile(path), CALLS), compilations()
    monkeypatch.setattr("recurro.plan.cache._is_writable", lambda folder: False)
    assert (bits(recurro.compile(path), CALLS), compilations()) == (want, 0)


def test_a_model_from_memory_is_not_spilled(cache):
    model = recurro.compile(layer("GRU", 256).SerializeToString())
    model.run(CALLS[0])
    assert not cache.exists() and not mapped_pages(cache)


def test_pages_that_no_file_backs_are_never_dropped():
    drop_pages(array := np.ones(1 << 20))
    assert array.all()
