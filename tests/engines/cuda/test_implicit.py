"""Convolutions give NumPy's result, whichever way their tiles are loaded and multiplied."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from recurro.engines.cuda import CudaEngine
from recurro.engines.cuda.implicit.schedule import candidates
from recurro.ir.dims import Symbol
from recurro.ops import primitives as p
from recurro.ops.array import narrow, split
from recurro.passes.convolved import in_place_operands
from recurro.runtime.cuda.commands import Repetition
from support.conv_cells import conv_gru
from support.random_graphs import Draft

OP = p.Conv((2, 1), (1, 2), (1, 2), (1, 0), 2)


@pytest.fixture
def blocking(monkeypatch):
    """Sends every convolution to tiles. Calling it sets some fields of their blockings."""
    monkeypatch.setattr("recurro.engines.cuda.implicit.jobs._FEWEST_PRODUCTS", 1)

    def narrow_to(**fields):
        def choose(product, target, may_cut):
            offered = (x for x in candidates(product, target) if x.by == fields["by"])
            chosen = replace(min(offered, key=lambda x: x.tile_rows * x.tile_units), **fields)
            return chosen if may_cut else replace(chosen, parts=1)

        monkeypatch.setattr("recurro.engines.cuda.implicit.jobs.choose_blocking", choose)

    return narrow_to


def whole(draft, dtype, *shape):
    """Small whole numbers, whose sums are exact in every precision."""
    return draft.input(*shape, values=draft.rng.integers(-2, 3, [draft.size(n) for n in shape]).astype(dtype))


@pytest.mark.parametrize(
    ("dtype", "precision", "by", "parts"),
    [
        (np.float16, None, "groups", 1),
        (np.float32, "tf32-conv", "warps", 2),
        pytest.param(np.float32, "tf32", "groups", 3, marks=pytest.mark.gpu),
        pytest.param(ml_dtypes.bfloat16, None, "warps", 1, marks=pytest.mark.gpu),
        pytest.param(np.float32, None, "threads", 1, marks=pytest.mark.gpu),
        pytest.param(np.float32, "fp16", "groups", 1, marks=pytest.mark.gpu),
    ],
)
def test_the_gates_of_two_convolutions_of_odd_sizes_are_right(dtype, precision, by, parts, blocking, gpu):
    """One has too few channels to be copied, and adds to one gate only. A batch of 6 is not cut in parts."""
    blocking(by=by, parts=parts)
    draft = Draft(sizes={(n := Symbol("n", likely=2)): 2 * parts})
    wide, thin = (
        draft.builder.emit(
            op, whole(draft, dtype, n.dim, c, 9, 7), whole(draft, dtype, 76, c // op.groups, 3, 2)
        )
        for op, c in ((replace(OP, groups=1), 21), (replace(OP, groups=1), 1))
    )
    first, second = split(wide, 2, 1)
    compiled = draft.check([first * (second + narrow(thin, 1, 0, 38))], CudaEngine(0, precision))
    (note,) = (kernel.note for kernel in compiled.kernels if kernel.kind == "contraction")
    assert ("tensor cores" in note) == (by != "threads")


@pytest.mark.parametrize(
    ("dtype", "precision", "by", "channels"),
    [
        (ml_dtypes.bfloat16, None, "groups", 19),
        pytest.param(np.float32, None, "threads", 3, marks=pytest.mark.gpu),
        pytest.param(np.float16, None, "warps", 19, marks=pytest.mark.gpu),
        pytest.param(np.float32, "tf32", "warps", 19, marks=pytest.mark.gpu),
        pytest.param(np.float32, "tf32", "groups", 19, marks=pytest.mark.gpu),
    ],
)
def test_the_gradient_of_grouped_weights_is_right_in_parts(dtype, precision, by, channels, blocking, gpu):
    blocking(by=by, parts=2)
    draft = Draft()
    x, g = whole(draft, dtype, 3, 2 * channels, 9, 7), whole(draft, dtype, 3, 42, 5, 7)
    gradient = draft.builder.emit(p.ConvGradient((3, 2), **OP.attributes), x, g)
    assert any("in 2 parts" in x.note for x in draft.check([gradient], CudaEngine(0, precision)).kernels)


def test_few_outputs_are_sums_of_the_products_of_all_taps(gpu):
    draft, op = Draft(), replace(OP, strides=(1, 1), groups=1)
    y = draft.builder.emit(op, draft.input(2, 16, 5, 4), draft.weights(2, 16, 3, 2))
    (product,) = (x for x in draft.check([y], CudaEngine()).kernels if x.kind == "contraction")
    assert product.shape == "M=40 N=12 K=16"


@pytest.mark.gpu
def test_tf32_errors_have_no_bias(blocking, gpu):
    """Cut-off bits would make these sums of positive numbers too small by 7e-4."""
    draft = Draft()
    x, w = (draft.input(*s, values=np.abs(draft.numbers(s))) for s in ((2, 256, 9, 7), (64, 128, 3, 2)))
    draft.check([narrow(draft.builder.emit(OP, x, w), 2, 1, 3)], CudaEngine(0, "tf32"), tolerance=1e-4)


def test_a_cell_has_two_kernels_in_a_step_and_packs_its_weights_once(blocking, gpu):
    blocking(by="threads", parts=1)
    draft = Draft()
    compiled = draft.check(conv_gru(draft, (2, 3, 4, 5), 6), CudaEngine(), rewrite=in_place_operands)
    (loop,) = (x for x in compiled.executable._launches.commands if isinstance(x, Repetition))
    assert len(loop.commands) == 2


@pytest.mark.gpu
def test_a_float32_convolution_and_its_weights_gradient_may_be_split(gpu, monkeypatch):
    monkeypatch.setattr("recurro.engines.cuda.implicit.jobs._pays_to_split", lambda *_: True)
    draft = Draft()
    x, g, w = draft.input(3, 38, 19, 7), draft.input(3, 42, 10, 7), draft.input(76, 19, 3, 2)
    results = [
        draft.builder.emit(p.ConvGradient((3, 2), **OP.attributes), x, g),
        draft.builder.emit(OP, x, w),
    ]
    assert sum("float32 in parts" in x.note for x in draft.check(results, CudaEngine()).kernels) == 2
