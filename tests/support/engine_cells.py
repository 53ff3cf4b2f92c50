"""Runs the program of a `Recurrent` on the CUDA engine, which needs no GPU where that is emulated."""

import numpy as np
import pytest

from recurro.compiler.options import Options
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.training.passes import Differentiation
from recurro.compiler.training.trainable import Trainable

on_gpus = pytest.mark.parametrize(
    "any_device",
    [pytest.param("emulated", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)


def check_on_gpu(layer, fused=True):
    """Both passes of its latest call, on new numbers, give what they give on the reference engine."""
    program, rng = layer._traces.program, np.random.default_rng(0)
    shapes = tuple(tuple(shape) for shape, _, _ in program.latest.types)

    def made(shape, dtype):
        return (rng.normal(0, 0.3, shape) if dtype.kind == "f" else rng.integers(1 << 62, size=shape)).astype(
            dtype
        )

    inputs = [made(shape, info.dtype) for shape, info in zip(shapes, program.source.inputs, strict=True)]
    found, seeds, count = [], None, len(program.source.outputs)
    for device in ("reference", "cuda"):
        trainable = Trainable(program.source, Differentiation(program.latest.wrt), CodeStore(Options(device)))
        jobs = [trainable.job(kind, shapes) for kind in ("forward", "backward")]
        results = _run(jobs[0], inputs)
        seeds = seeds or [made(y.shape, y.dtype) for y in results[:count] if y.dtype.kind == "f"]
        found.append([*results[:count], *_run(jobs[1], [*inputs, *results, *seeds])])
    for got, expected in zip(*found[::-1], strict=True):
        np.testing.assert_allclose(got, expected, 0, 1e-4 * np.abs(expected).max(initial=1))
    assert fused == all(kernel.kind != "loop" for job in jobs for kernel in job.kernels)


def _run(job, arrays):
    return list(map(np.array, job.executable.run(arrays, job.sizes, [None] * len(job.outputs), None)))
