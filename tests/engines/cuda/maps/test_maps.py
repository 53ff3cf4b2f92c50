"""Maps compute the scalar functions, conversions and folds as NumPy does."""

import itertools

import numpy as np
import pytest

import recurro
from recurro.compiler.pipeline import generate
from recurro.engines.cuda import CudaEngine, engine
from recurro.engines.cuda.context import LOWERING_OPTIONS, CudaContext
from recurro.engines.cuda.gpus import GpuCosts
from recurro.engines.cuda.launches import list_launches
from recurro.engines.cuda.maps import long_folds
from recurro.engines.reference import ReferenceEngine
from recurro.ir.dims import Symbol, evaluate
from recurro.ir.dtype import DType
from recurro.lower.program import lower
from recurro.ops.array import cast, concat, gather, reduce, scatter, transpose
from recurro.ops.builder import pointwise
from recurro.ops.primitives.pointwise import SCALAR_FUNCTIONS
from support.random_graphs import Draft

SPECIAL = [0.0, -0.0, 1, -1, 2, -3, 0.5, -2.5, 3.5, 1e-3, 7.3, 60, -100, np.inf, -np.inf, np.nan]


def special_values(dtype):
    if dtype is DType.BOOL:
        return [False, True]
    if dtype.is_float:
        return SPECIAL
    limits = np.iinfo(dtype.numpy)
    return [0, 1, 7, limits.bits - 1, limits.bits, limits.max, limits.min, -1 if limits.min else 2]


def run_both(draft, outputs):
    graph, signature = draft.finish(outputs)
    executables = (
        generate(graph, signature, engine).executable for engine in (CudaEngine(), ReferenceEngine())
    )
    return zip(*(x.run(draft.feeds, {}, [None] * len(outputs), None) for x in executables), strict=True)


@pytest.mark.parametrize(
    "dtype",
    [DType.BOOL, DType.I8, DType.U16, DType.I64, DType.U64, DType.BF16, DType.F32, DType.F64],
    ids=str,
)
def test_every_function_agrees_on_every_pair_of_special_values(dtype, gpu):
    draft = Draft()
    pairs = np.array(list(itertools.product(special_values(dtype), repeat=2)), dtype.numpy)
    arrays = (np.arange(len(pairs)) % 3 == 0, pairs[:, 0].copy(), pairs[:, 1].copy())
    operands = [draft.input(len(pairs), values=array) for array in arrays]
    names = [name for name, spec in SCALAR_FUNCTIONS.items() if dtype in spec.dtypes]
    outputs = [pointwise(name, *operands[-SCALAR_FUNCTIONS[name].arity :]) for name in names]
    for name, (got, want) in zip(names, run_both(draft, outputs), strict=True):
        if DType.of(want.dtype).is_float:
            rtol = {DType.BF16: 2**-7, DType.F32: 5e-7, DType.F64: 1e-15}[dtype]
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, 1e-37, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, name)


@pytest.mark.parametrize("dtype", [DType.I32, DType.F64], ids=str)
def test_conversions_to_and_from_every_type_agree(dtype, gpu):
    draft = Draft()
    x = draft.input(500, values=draft.rng.uniform(0, 127, 500).astype(dtype.numpy))
    for got, want in run_both(draft, [cast(cast(x, to), DType.F64) for to in DType]):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("shape", "team"), [((70, 9), ""), ((70, 100), "32 "), ((2, 5000), "256 "), ((1, 20_000), "1024 ")]
)
def test_a_fold_is_right_however_many_threads_share_it(shape, team, gpu):
    draft = Draft()
    x = draft.input(*shape)
    compiled = draft.check([reduce("add", x, [1]) + reduce("max", x, [1])], CudaEngine())
    assert all(kernel.note.startswith(team) for kernel in compiled.kernels)


@pytest.mark.parametrize("combine", ["set", "add"])
def test_a_scatter_takes_colliding_updates_in_order(combine, gpu):
    draft = Draft()
    x, indices = draft.input(3, 5, 40), draft.input(30, values=draft.rng.integers(5, size=30))
    y = scatter(x, draft.input(3, 30, 40), [indices], 1, "indices", combine)
    assert draft.check([y], CudaEngine()).kernels[-1].note == "30 points in order on each thread"


def test_an_index_out_of_range_is_an_input_error_and_the_next_call_works(gpu):
    draft = Draft()
    y = gather(draft.input(5, 3), [draft.input(4, values=np.array([0, 4, -5, 1]))], 0, "indices")
    executable = draft.check([y], CudaEngine()).executable
    for _ in range(2):
        with pytest.raises(recurro.InputError, match=r"indices: .* -5 to 4, got 7"):
            executable.run([draft.feeds[0], np.array([0, 7, 2, 1])], {}, [None], None)
        (got,) = executable.run(draft.feeds, {}, [None], None)
        np.testing.assert_array_equal(got, draft.feeds[0][draft.feeds[1]])


@pytest.mark.parametrize(("shape", "axis"), [((7001, 40), 0), ((3, 90_001), 1)])
def test_a_few_long_folds_are_cut_in_pieces(shape, axis, gpu):
    draft = Draft()
    x = draft.input(*shape)
    compiled = draft.check([reduce("add", x * x, [axis]) + reduce("max", x - 9, [axis])], CudaEngine())
    assert compiled.code.count("__global__") > len(compiled.kernels)


@pytest.mark.parametrize("columns", [40, 3000])
def test_pieces_take_no_more_memory_once_the_results_fill_the_gpu(columns, gpu, monkeypatch):
    monkeypatch.setattr(long_folds, "costs_of", lambda target: GpuCosts(busy_threads=16))
    count = Symbol("n")
    draft = Draft(sizes={count: columns})
    total = reduce("add", draft.input(4100, count.dim), [0])
    program = lower(*draft.finish([total]), LOWERING_OPTIONS)
    launches, _ = list_launches(program, CudaContext(engine.open_device(0).target))
    few, many, more = (sum(evaluate(x, {count: n}) for x in launches.bins) for n in (64, 10**4, 10**6))
    assert 0 < few < many == more
    draft.check([total], CudaEngine())


def test_small_maps_share_a_launch_unless_one_needs_the_other(gpu):
    n = Symbol("n")
    draft = Draft(sizes={n: 300})
    x, y = draft.input(700, 3), draft.input(n.dim, 5)
    peak = reduce("max", x, [0])
    compiled = draft.check([concat([y, y * 2], 0), x - peak, x + 1, peak], CudaEngine())
    assert len(compiled.kernels) > len(compiled.executable._launches.commands) == 2


def test_a_large_map_is_right_where_it_loads_along_one_axis_and_stores_along_another(gpu, monkeypatch):
    """Neither axis ends with a whole warp's share."""
    monkeypatch.setattr("recurro.engines.cuda.maps.emit.points_per_thread", lambda kernel, target: 8)
    draft = Draft()
    y = transpose(draft.input(2, 36, 131), (0, 2, 1)) + draft.input(2, 131, 36)
    assert "Run<f32, 4>" in draft.check([y], CudaEngine()).code
