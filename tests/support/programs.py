"""Builds programs for the CPU engine by hand, and runs them."""

import numpy as np
import pytest

from recurro.engines.cpu import CpuEngine
from recurro.engines.cpu.machine.target import TARGETS, host_target
from recurro.ir.dims import product
from recurro.ir.dtype import DType
from recurro.ir.signature import Port, Signature
from recurro.lower.kernels import Program
from recurro.lower.scalar import Apply, Buffer

#: The named targets, each skipped where its code cannot run. Those for bf16 differ only in products.
RUNNABLE_TARGETS = [
    pytest.param(
        target,
        id=name,
        marks=pytest.mark.skipif(not target.features <= host_target().features, reason=f"needs {name}"),
    )
    for name, target in TARGETS.items()
    if not target.dots_bfloat16
]


def call(function, *operands):
    return Apply(function, operands)


class Sketch:
    """Declare the inputs, then the outputs, which are named x0, x1 and y0, y1 and so on."""

    def __init__(self):
        self.inputs, self.outputs = {}, {}

    def input(self, *shape, dtype=DType.F32, values=None):
        buffer = Buffer(dtype, product(shape), "input", len(self.inputs))
        self.inputs[buffer] = Port(f"x{len(self.inputs)}", dtype, shape, values)
        return buffer

    def output(self, *shape, dtype=DType.F32):
        buffer = Buffer(dtype, product(shape), "output", len(self.inputs) + len(self.outputs))
        self.outputs[buffer] = Port(f"y{len(self.outputs)}", dtype, shape)
        return buffer

    def program(self, *steps, guards=()):
        signature = Signature(tuple(self.inputs.values()), tuple(self.outputs.values()), tuple(guards))
        return Program(tuple(self.inputs), tuple(self.outputs), steps), signature

    def compile(self, *steps, guards=(), threads=1, target=None):
        return CpuEngine(threads, target, profiled=True).compile(*self.program(*steps, guards=guards))


def run(compiled, *arrays):
    """The outputs, in order."""
    return list(compiled.executable.try_run({f"x{n}": np.asarray(x) for n, x in enumerate(arrays)}).values())
