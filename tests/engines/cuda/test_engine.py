"""Kernels compile for every supported GPU without one, and whole programs run."""

import numpy as np
import pytest

import recurro
from recurro.compiler.pipeline import generate
from recurro.engines.cuda import CudaEngine
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.ops.array import cast
from recurro.ops.builder import pointwise
from recurro.ops.primitives import Conv
from recurro.runtime.cuda.commands import GpuTarget
from recurro.runtime.cuda.nvrtc import compile_cubin
from support.gpu_emulator import H100, EmulatedDevice
from support.layers import Layer
from support.random_graphs import Draft, RandomGraph

TARGETS = [
    GpuTarget(80, 108, 166912),
    GpuTarget(86, 82, 101376),
    GpuTarget(89, 128, 101376),
    H100,
    GpuTarget(100, 148, 232448, ((2, 74), (4, 32), (8, 16))),
    GpuTarget(120, 170, 101376, ((2, 85), (4, 40), (8, 17))),
]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"sm_{target.capability}")
def test_kernels_compile_without_a_gpu(target, emulator, monkeypatch):
    cubins = []

    def load(source, name, geometry, cubin):
        assert geometry.shared_bytes <= target.shared_bytes
        assert geometry.cluster == 1 or geometry.cluster in dict(target.clusters)
        cubins.append(compile_cubin(source, target.capability))

    monkeypatch.setattr(emulator, "target", target)
    monkeypatch.setattr(emulator, "load", load)
    monkeypatch.setattr("recurro.engines.cuda.engine.open_device", lambda index: emulator)
    for layer in (Layer("LSTM", 8, 256, dtype="float16"), Layer("GRU", 8, 128, optional=("sequence_lens",))):
        recurro.compile(layer.model(), device="cuda").prepare(layer.feeds(steps=20, batch=16))
    layer = Layer("RNN", 8, 32)
    recurro.compile(layer.model(), device="cuda", precision="tf32").prepare(layer.feeds(steps=20, batch=2))
    draft = Draft()
    x, w = (cast(draft.input(*shape), DType.F16) for shape in ((4, 32, 64), (64, 32, 3)))
    generate(*draft.finish([draft.builder.emit(Conv((1,), (1,), (1,), (1,), 1), x, w)]), CudaEngine())
    assert len(cubins) >= 4 and all(cubin.startswith(b"\x7fELF") for cubin in cubins)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_graph_gives_what_numpy_does(seed, gpu):
    draft = RandomGraph(seed)
    draft.check(draft.outputs, CudaEngine())


def test_a_repeated_call_follows_its_inputs_and_sizes_and_leaves_earlier_outputs_alone(gpu):
    n = Symbol("n")
    draft = Draft(sizes={n: 3})
    executable = draft.check([pointwise("abs", draft.input(n.dim))], CudaEngine()).executable
    inputs = [draft.numbers([size]) for size in (3, 3, 5, 3, 5, 5, 3)]
    outputs = [executable.run([x], {n: len(x)}, [None], None)[0] for x in inputs]
    for x, y in zip(inputs, outputs, strict=True):
        np.testing.assert_array_equal(y, np.abs(x))


def test_a_profile_has_a_time_for_each_kernel(gpu):
    draft = Draft()
    y = pointwise("tanh", draft.input(4, 40) @ draft.weights(40, 40)) @ draft.weights(40, 8)
    compiled = draft.check([y], CudaEngine())
    seconds = compiled.executable.profile(draft.feeds, {})
    assert len(seconds) == len(compiled.kernels) == 2 and min(seconds) > 0


def test_variants_share_their_packed_weights(emulator, monkeypatch):
    reserved = []
    reserve = emulator.reserve
    monkeypatch.setattr(emulator, "reserve", lambda size: reserved.append(size) or reserve(size))
    monkeypatch.setattr("recurro.engines.cuda.engine.open_device", lambda index: emulator)
    engine, variants = CudaEngine(), []
    for rows in (1, 2):
        draft = Draft()
        weights = draft.weights(40, 8)
        variants.append(draft.check([draft.input(rows, 40) @ weights], engine))
    assert reserved == [40 * 8 * 4]


def test_a_second_emulator_in_the_process_runs_kernels_too(emulator, tmp_path, monkeypatch):
    second = EmulatedDevice(tmp_path)
    monkeypatch.setattr("recurro.engines.cuda.engine.open_device", lambda index: second)
    draft = Draft()
    draft.check([pointwise("abs", draft.input(5))], CudaEngine())
