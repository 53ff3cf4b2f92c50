"""The recurrences to which the GPU's cost model is fitted: four cells, forwards and backwards, at many sizes.

They are built from primitives, with their weights as inputs, so neither a GPU nor any data is needed.
"""

import itertools
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from recurro.engines.cuda.context import LOWERING_OPTIONS, CudaContext
from recurro.engines.cuda.recurrence.rewrite.prepare import Prepared, prepared
from recurro.ir.dims import evaluate
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ir.signature import Port, Signature
from recurro.lower.kernels import Recurrence
from recurro.lower.program import lower
from recurro.ops.array import cast, reduce, split
from recurro.ops.builder import Builder, Tensor, pointwise
from recurro.ops.control import scan
from recurro.passes.differentiate import differentiate
from recurro.runtime.cuda.commands import GpuTarget

#: The most units that a layer computes over all its steps and rows, which bounds its memory.
MOST_CELLS = 1 << 24


def _sigmoid(x: Tensor) -> Tensor:
    return pointwise("sigmoid", x)


def _tanh(x: Tensor) -> Tensor:
    return pointwise("tanh", x)


def _normalised(x: Tensor) -> Tensor:
    width = evaluate(x.shape[-1], {})
    centred = x - reduce("add", x, [x.rank - 1]) / width
    return centred / pointwise("sqrt", reduce("add", centred * centred, [x.rank - 1]) / width + 1e-5)


def _lstm(x: Tensor, r: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    i, f, g, o = split(x + h @ r, 4)
    c = _sigmoid(f) * c + _sigmoid(i) * _tanh(g)
    return [_sigmoid(o) * _tanh(c), c]


def _layer_norm_lstm(x: Tensor, r: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    i, f, g, o = split(x + _normalised(h @ r), 4)
    c = _sigmoid(f) * c + _sigmoid(i) * _tanh(g)
    return [_sigmoid(o) * _tanh(_normalised(c)), c]


def _gru(x: Tensor, r: Tensor, h: Tensor) -> list[Tensor]:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = split(x, 3), split(h @ r, 3)
    new = _tanh(x_new + _sigmoid(x_reset + h_reset) * h_new)
    return [new + _sigmoid(x_update + h_update) * (h - new)]


def _classic_gru(x: Tensor, r: Tensor, h: Tensor) -> list[Tensor]:
    (x_reset, x_update, x_new), (r_reset, r_update, r_new) = split(x, 3), split(r, 3)
    new = _tanh(x_new + (_sigmoid(x_reset + h @ r_reset) * h) @ r_new)
    return [new + _sigmoid(x_update + h @ r_update) * (h - new)]


#: Each cell's step, its gates and its states. A step takes the input's product, the weights and the states.
CELLS: dict[str, tuple[Callable[..., list[Tensor]], int, int]] = {
    "lstm": (_lstm, 4, 2),
    "gru": (_gru, 3, 1),
    "classic_gru": (_classic_gru, 3, 1),
    "layer_norm_lstm": (_layer_norm_lstm, 4, 2),
}


class FittedLayer(NamedTuple):
    """One pass of a layer whose input is as wide as its state. `precision` is fp16, fp32 or tf32."""

    cell: str
    precision: str
    is_backward: bool
    steps: int
    rows: int
    hidden: int
    directions: int = 1
    #: Whether its persistent kernel multiplies the input too.
    feeds: bool = False

    @property
    def name(self) -> str:
        sizes = f"{self.steps}x{self.rows}x{self.hidden}" + "-bidirectional" * (self.directions == 2)
        sizes += "-fed" * self.feeds
        return f"{self.precision}-{self.cell}-{'backward-' * self.is_backward}{sizes}"

    def context(self, target: GpuTarget) -> CudaContext:
        return CudaContext(target, "tf32" if self.precision == "tf32" else None)

    def recurrence(self, target: GpuTarget) -> Prepared:
        """The layer's one recurrence, in the form for which the engine chooses a schedule."""
        (cell, gates, states), guards = CELLS[self.cell], Guards({})
        builder, dtype = Builder(guards), DType.F16 if self.precision == "fp16" else DType.F32
        groups, columns = (2,) * (self.directions == 2), gates * self.hidden
        state, weights = (*groups, self.rows, self.hidden), (*groups, self.hidden, columns)
        shapes = [(self.steps, *state), weights, weights, (*groups, 1, columns), *[state] * states]
        xs, w, r, *others = (builder.input(TensorType(dtype, shape)) for shape in shapes)
        bias, *first = (cast(x, DType.F32) for x in others)

        def step(carries: Sequence[Tensor], now: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            following = cell(now[0] @ w + bias, r, *carries)
            return following, [cast(following[0], dtype)]

        last, ys = scan(builder, step, first, [xs], self.steps, reverse=[False, True][: self.directions])
        graph = builder.finish([*ys, *(cast(x, dtype) for x in last)])
        if self.is_backward:
            graph = differentiate(graph, guards, range(len(shapes)), for_gpu=True).backward(guards, [0])
        inputs, outputs = (
            tuple(Port(f"{side}{n}", x.dtype, x.shape) for n, x in enumerate(values))
            for side, values in (("in", graph.inputs), ("out", graph.outputs))
        )
        program = lower(graph, Signature(inputs, outputs), LOWERING_OPTIONS)
        (kernel,) = (x for x in program.steps if isinstance(x, Recurrence))
        return prepared(kernel, self.context(target))


def spread_of_layers(count: int) -> list[FittedLayer]:
    """A fixed sample of cells, precisions, directions and sizes. A larger one begins with a smaller one."""
    cells = ["lstm", "lstm", "gru", "gru", "classic_gru", "layer_norm_lstm"]
    kinds = itertools.product(cells, ["fp16", "fp16", "fp32", "tf32", "tf32"], [False, True])
    sizes = itertools.product(
        [32, 256, 256], [1, 4, 16, 64, 256, 1024], [64, 128, 256, 384, 512, 1024, 2048], [1, 1, 2]
    )
    layers = [FittedLayer(*kind, *size) for kind, size in itertools.product(kinds, sizes)]
    small = (x for x in layers if x.precision == "fp16" and not x.is_backward and x.hidden <= 256)
    layers += [x._replace(feeds=True) for x in small]
    random.Random(0).shuffle(layers)
    return [x for x in dict.fromkeys(layers) if x.steps * x.rows * x.hidden <= MOST_CELLS][:count]
