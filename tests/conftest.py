"""The fixtures and markers that every test shares."""

import functools
import gc
import os
import shutil
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Tests share the cores, so the threads of torch must not spin.
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["RECURRO_VERIFY"] = "1"
os.environ["RECURRO_CACHE"] = os.devnull
pytest.register_assert_rewrite("support")


@functools.cache
def gpu_is_present():
    """Asks the driver's device node rather than recurro, so that a broken engine fails and does not skip."""
    return Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()


def pytest_collection():
    gc.disable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Counts the cases of each device apart, so that every device keeps some."""
    seen = Counter()
    for item in items:
        if item.get_closest_marker("sampled"):
            devices = [x for name, x in item.callspec.params.items() if name.endswith(("device", "gpu"))]
            seen[key := (item.path, item.originalname, *devices)] += 1
            if seen[key] % 3 != 1:
                item.add_marker("slow")


def pytest_collection_finish():
    """A full collection need not walk the tests and all that they import."""
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _freeze_what_is_left():
    """Nor need it walk what earlier modules have left in caches."""
    yield
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_is_present():
        pytest.skip("no NVIDIA GPU")


@pytest.fixture(autouse=True)
def _exact_float32(request):
    """On a GPU, torch's layers and ours use tf32 unless they are told not to."""
    if request.node.get_closest_marker("gpu") and "torch" in sys.modules:
        request.getfixturevalue("monkeypatch").setattr("torch.backends.cudnn.allow_tf32", False)


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory):
    """A temporary folder that all the workers of this run share."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "common"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def _quick_compiling(request, common_folder):
    """Unless a test needs `plain_compiling`, equal functions are assembled once, and no heap is trimmed."""
    from recurro.engines.cpu.llvm import assembler
    from support.remembering import remembering_assembler

    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("plain_compiling"):
            patch.setattr(assembler, "_assemble", remembering_assembler(assembler._assemble, common_folder))
            patch.setattr("recurro.runtime.locks.trim_heap", lambda: None)
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party models and reference cases, which the repository does not hold."""
    folder = os.environ.get("RECURRO_SHARED")
    if not folder:
        pytest.skip("RECURRO_SHARED is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def emulator(common_folder):
    pytest.importorskip("cuda.bindings")
    from support.gpu_emulator import EmulatedDevice

    if not shutil.which("g++"):
        pytest.skip("the GPU emulator needs g++")
    return EmulatedDevice(common_folder)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty disk cache. Other tests have none, so that each compiles what it checks."""
    monkeypatch.setenv("RECURRO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def warm_cache(common_folder, monkeypatch):
    """A disk cache that tests of the real models share, so that each variant is compiled once in a run."""
    monkeypatch.setenv("RECURRO_CACHE", str(common_folder / "cache"))


@pytest.fixture
def compilations(monkeypatch, capsys):
    """Counts the variants compiled since it was last called."""
    monkeypatch.setenv("RECURRO_DEBUG", "1")
    return lambda: capsys.readouterr().err.count(" kernels, ")


@pytest.fixture(params=["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def native_device(request):
    """The devices whose engines generate kernels."""
    return request.param


@pytest.fixture(params=["reference", "cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request, monkeypatch):
    """Every engine. The CUDA engine also runs on the emulator."""
    if request.param != "emulated":
        return request.param
    device = request.getfixturevalue("emulator")
    for module in ("engines.cuda.engine", "engines.cuda.knobs", "runtime.cuda.memory.arrays"):
        monkeypatch.setattr(f"recurro.{module}.open_device", lambda index: device)
    return "cuda"


@pytest.fixture
def every_model_is_large(monkeypatch):
    """Small models then have their weights packed in strips, and their plain ones moved out of memory."""
    monkeypatch.setattr("recurro.engines.cpu.engine.MAX_UNSHARED_BYTES", 0)
    monkeypatch.setattr("recurro.compiler.export.importing.MAX_RESIDENT_BYTES", 0)


@pytest.fixture
def set_costs(monkeypatch):
    """Changes some of this machine's costs, so that a schedule is chosen wherever the test runs."""
    from recurro.engines.cpu import engine

    def change(**costs):
        host = engine.host_target()
        target = replace(host, costs=replace(host.costs, **costs))
        monkeypatch.setattr(engine, "host_target", lambda: target)

    return change
