"""The CUDA engine's code survives in a plan and in the disk cache."""

import onnx

import recurro
from support.plans import LAYER, bits


def test_saved_and_cached_kernels_give_the_same_bits(gpu, cache, tmp_path, compilations):
    onnx.save(LAYER.model(), path := tmp_path / "m.onnx")
    calls, model = [LAYER.feeds(steps=4, batch=2)], recurro.compile(path, device="cuda")
    want = bits(model, calls)
    model.save(tmp_path / "plan.rcr")
    assert compilations() == 1
    assert bits(recurro.load(tmp_path / "plan.rcr", trusted=True, jit=False), calls) == want
    assert (bits(recurro.compile(path, device="cuda"), calls), compilations()) == (want, 0)
