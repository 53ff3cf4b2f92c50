"""The scalar functions and conversions agree with NumPy, on every target."""

import itertools
import math

import llvmlite.binding as llvm
import numpy as np
import pytest

from recurro.engines.cpu.llvm.assembler import assemble
from recurro.engines.cpu.machine.target import TARGETS
from recurro.engines.cpu.program.program import ProgramEmitter
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Store
from recurro.lower.scalar import Apply, Convert, Load, new_axis
from recurro.ops.primitives import Cast, Pointwise
from recurro.ops.primitives.pointwise import SCALAR_FUNCTIONS
from recurro.runtime.weights import WeightStore
from support.programs import RUNNABLE_TARGETS, Sketch, run

COUNT = 20_003
SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -2.5, 1e-18, 1e9, -1e9, 88.7, -100, np.inf, -np.inf, np.nan]
#: The rest are exact.
ULPS = {"exp": 2, "expm1": 3, "log": 2, "log1p": 3, "tanh": 4, "sigmoid": 4, "erf": 12, "sin": 3, "cos": 3}
ULPS |= {"atan": 3, "pow": 4, "erfc": 8}


def functions_of(dtype):
    """The lowering drops `detach` and `rescale`."""
    dropped = ("detach", "rescale", "instead")
    return [name for name, spec in SCALAR_FUNCTIONS.items() if dtype in spec.dtypes and name not in dropped]


def all_functions(dtype, count):
    sketch, i = Sketch(), new_axis("i", count)
    operands = [Load(sketch.input(count, dtype=x), i.dim) for x in (DType.BOOL, dtype, dtype)]
    steps = []
    for name in functions_of(dtype):
        spec = SCALAR_FUNCTIONS[name]
        value = Apply(name, tuple(operands[-spec.arity :]))
        steps.append(
            Map(
                (i,),
                (Store(sketch.output(count, dtype=DType.BOOL if spec.compares else dtype), i.dim, value),),
            )
        )
    return sketch, steps


def all_conversions(dtype, count):
    sketch, i = Sketch(), new_axis("i", count)
    x = Load(sketch.input(count, dtype=dtype), i.dim)
    return sketch, [
        Map((i,), (Store(sketch.output(count, dtype=to), i.dim, Convert(x, to)),)) for to in DType
    ]


def samples(dtype, seed):
    """Two seeds of 0 and 1 pair every special value with every other."""
    rng = np.random.default_rng(seed)
    if dtype is DType.BOOL:
        return rng.random(COUNT) < 0.5
    if dtype.is_float:
        special = SPECIAL
        values = rng.choice([-1, 1], COUNT) * np.where(
            rng.random(COUNT) < 0.5, rng.uniform(0, 9, COUNT), np.exp(rng.uniform(-14, 14, COUNT))
        )
    else:
        limits = np.iinfo(dtype.numpy)
        special = [0, 1, 7, limits.bits - 1, limits.bits, limits.max, limits.min, -1 if limits.min else 2]
        values = rng.integers(limits.min, limits.max, COUNT, dtype.numpy) >> rng.integers(
            0, limits.bits, COUNT, dtype.numpy
        )
    pairs = [pair[seed] for pair in itertools.product(special, repeat=2)]
    values[: len(pairs)] = pairs
    with np.errstate(over="ignore"):
        return values.astype(dtype.numpy)


def assert_within_ulps(name, got, exact, ulps):
    with np.errstate(all="ignore"):
        expected = exact.astype(got.dtype)
        allowed = np.maximum(ulps * np.spacing(np.abs(expected)), 2 * np.finfo(got.dtype).tiny)
        right = (np.abs(got - exact) <= allowed) | (got == expected) | (np.isnan(got) & np.isnan(exact))
    assert right.all(), (name, np.flatnonzero(~right)[:5], got[~right][:5], exact[~right][:5])


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
def test_float_functions_are_within_a_few_ulps_and_keep_special_values(dtype, target):
    sketch, steps = all_functions(dtype, COUNT)
    arrays = [samples(DType.BOOL, 0), samples(dtype, 0), samples(dtype, 1)]
    for name, got in zip(
        functions_of(dtype), run(sketch.compile(*steps, target=target), *arrays), strict=True
    ):
        operands = arrays[-SCALAR_FUNCTIONS[name].arity :]
        if name not in ULPS:
            np.testing.assert_array_equal(got, Pointwise(name).evaluate(*operands), name)
            continue
        exact = Pointwise(name).evaluate(*(x.astype(np.float64) for x in operands))
        ulps = ULPS[name]
        if name == "sigmoid" and dtype is DType.F32:
            ulps = ulps + np.maximum(0, -operands[0])
        if name == "pow":
            ulps = ulps + np.minimum(np.abs(operands[1]) / 100, 30)
        assert_within_ulps(name, got, exact, ulps)


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if not dtype.is_float], ids=str)
def test_integer_functions_are_exact(dtype):
    sketch, steps = all_functions(dtype, COUNT)
    arrays = [samples(DType.BOOL, 0), samples(dtype, 0), samples(dtype, 1)]
    for name, got in zip(functions_of(dtype), run(sketch.compile(*steps), *arrays), strict=True):
        expected = Pointwise(name).evaluate(*arrays[-SCALAR_FUNCTIONS[name].arity :])
        np.testing.assert_array_equal(got, expected, name)


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
def test_gates_saturate_exactly_and_whole_powers_are_exact(dtype):
    sketch, steps = all_functions(dtype, 6)
    compiled = sketch.compile(*steps)

    def results(x, y):
        arrays = run(compiled, np.zeros(6, bool), np.array(x, dtype.numpy), np.array(y, dtype.numpy))
        return {name: array.tolist() for name, array in zip(functions_of(dtype), arrays, strict=True)}

    far = results([0] * 6, [-np.inf, -1e30, -1000, 1000, 1e30, np.inf])
    assert far["sigmoid"] == [0, 0, 0, 1, 1, 1]
    assert far["tanh"] == far["erf"] == [-1, -1, -1, 1, 1, 1]
    assert results([2, 3, 10, -7, 49, 5], [10, 4, 6, 3, 0.5, 2])["pow"] == [1024, 81, 1e6, -343, 7, 25]


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16], ids=str)
def test_16_bit_floats_widen_and_round_as_numpy_does(dtype, target):
    size, sketch = Symbol("n"), Sketch()
    i = new_axis("i", size.dim)
    narrow, wide = sketch.input(size.dim, dtype=dtype), sketch.input(size.dim)
    stores = [
        Store(sketch.output(size.dim, dtype=to), i.dim, Load(x, i.dim))
        for x, to in ((narrow, DType.F32), (wide, dtype))
    ]
    compiled = sketch.compile(Map((i,), tuple(stores)), target=target)
    every = np.arange(1 << 16).astype(np.uint16).view(dtype.numpy)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        for values in (exact, exact / 2 + np.roll(exact, 1) / 2, exact * np.float32(1.0007)):
            widened, rounded = run(compiled, every, values)
            np.testing.assert_array_equal(widened, exact)
            np.testing.assert_array_equal(
                rounded.astype(np.float32), values.astype(dtype.numpy).astype(np.float32)
            )


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_conversions_agree_with_numpy_where_the_value_fits(dtype):
    sketch, steps = all_conversions(dtype, COUNT)
    x = samples(dtype, 0)
    for to, got in zip(DType, run(sketch.compile(*steps), x), strict=True):
        fits = np.ones(COUNT, bool)
        if dtype.is_float and to.is_integer:
            fits = (x.astype(float) >= np.iinfo(to.numpy).min) & (x.astype(float) < np.iinfo(to.numpy).max)
        expected = Cast(to).evaluate(x)
        np.testing.assert_array_equal(
            *(y[fits].astype(to.computed_as.numpy) for y in (got, expected)), str(to)
        )


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.sampled
def test_no_target_needs_a_library(name):
    cases = [(all_functions, DType.F32, 37), (all_functions, DType.F64, 3), (all_functions, DType.U64, 5)]
    cases += [
        (all_conversions, dtype, count)
        for dtype in (DType.F16, DType.BF16, DType.F64)
        for count in (1, 3, 37)
    ]
    for build, dtype, count in cases:
        sketch, steps = build(dtype, count)
        text = ProgramEmitter(*sketch.program(*steps), TARGETS[name], WeightStore(), 1).whole().text()
        assert undefined_symbols(assemble(text, TARGETS[name])) == []


def undefined_symbols(code):
    sections = {section.name(): section.data() for section in llvm.ObjectFileRef.from_data(code).sections()}
    symbols = np.frombuffer(
        sections[b".symtab"], [("name", "<u4"), ("kind", "<u2"), ("section", "<u2"), ("place", "V16")]
    )
    return [sections[b".strtab"][s["name"] :].split(b"\0")[0] for s in symbols[1:] if s["section"] == 0]


def computed(function, x):
    sketch, i = Sketch(), new_axis("i", len(x))
    dtype = DType.of(x.dtype)
    operand = Load(sketch.input(len(x), dtype=dtype), i.dim)
    store = Store(sketch.output(len(x), dtype=dtype), i.dim, Apply(function, (operand,)))
    return run(sketch.compile(Map((i,), (store,))), x)[0]


@pytest.mark.parametrize("function", ["sin", "cos"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sine_is_right_up_to_the_largest_float(dtype, function):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    x = np.ldexp(rng.uniform(-1, 1, 4000), rng.integers(20, limits.maxexp, 4000)).astype(dtype)
    # The floats of each width that lie nearest to a multiple of π/2.
    x[:3] = limits.max, 16367173 * 2.0**72, 6381956970095103 * 2.0**797 if dtype is np.float64 else 1e22
    exact = np.array([getattr(math, function)(value) for value in x.tolist()])
    if (dtype, function) == (np.float64, "cos"):
        exact[2] = -4.687165924254628e-19  # From mpmath. The C library may be 8 ulps off here.
    assert_within_ulps(function, computed(function, x), exact, 4)


@pytest.mark.parametrize(("dtype", "end"), [(np.float32, 10.5), (np.float64, 27.5)])
def test_erfc_keeps_its_tail(dtype, end):
    x = np.linspace(-6, end, 3001).astype(dtype)
    exact = np.array([math.erfc(value) for value in x.tolist()])
    assert_within_ulps("erfc", computed("erfc", x), exact, ULPS["erfc"])


@pytest.mark.parametrize("function", ["sin", "tanh", "expm1", "log1p", "erf", "atan", "sqrt"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_function_through_the_origin_keeps_the_sign_of_zero(dtype, function):
    assert np.signbit(computed(function, np.array([-0.0, 0.0], dtype))).tolist() == [True, False]


@pytest.mark.parametrize("function", ["sin", "cos", "tanh", "sigmoid", "erf"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_bounded_function_never_rounds_past_one(dtype, function):
    near = np.geomspace(1e-10, 1e-2, 2000)
    x = np.concatenate([np.linspace(-40, 40, 20_001), *(n * np.pi / 2 + near for n in range(-4, 5))])
    assert np.abs(computed(function, x.astype(dtype))).max() == 1
