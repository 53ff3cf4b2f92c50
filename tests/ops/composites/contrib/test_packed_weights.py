"""Weights of a few bits give what they give in ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import recurro
from support.compare import assert_outputs_match, kernel_kinds
from support.nodes import SIZES, Case, cases, fed, integers, refusals, stored

RNG = np.random.default_rng(0)
N = 5


def packed(*shape):
    return RNG.integers(0, 256, shape).astype(np.uint8)


def product(k=40, bits=4, block=16, zero=None, groups=False, bias=False, dtype="float32", flat=False, **more):
    blocks = -(-k // block)
    zeros = {
        None: None,
        "packed": packed(N, -(-blocks * bits // 8)),
        "float": RNG.uniform(0, 1 << bits, (N, blocks)).astype(dtype),
    }[zero]
    scales = stored(N, blocks, dtype=dtype) / (1 << bits)
    return Case(
        "com.microsoft.MatMulNBits",
        fed("n", "t", k, dtype=dtype),
        packed(N, blocks, block * bits // 8),
        *(x.ravel() if flat and x is not None else x for x in (scales, zeros)),
        RNG.permutation(np.arange(k, dtype=np.int32) // block) if groups else None,
        stored(N, dtype=dtype) if bias else None,
        **{"K": k, "N": N, "bits": bits, "block_size": block} | more,
    )


def look_up(table, scales, zeros=None, **attributes):
    operands = table, integers(-6, 6, "n", "t"), scales, zeros
    return Case("com.microsoft.GatherBlockQuantized", *operands, block_size=16, **attributes)


def nibbles(dtype, *shape):
    return RNG.integers(-8, 8, shape).astype(dtype)


@cases(
    *(product(bits=bits, zero=zero) for bits in (2, 4, 8) for zero in (None, "packed")),
    product(zero="float", bias=True),
    product(k=128, block=128, zero="packed", flat=True, accuracy_level=1),
    product(k=7, block=32),
    *(product(k=48, groups=True, zero=zero) for zero in (None, "float")),
    product(dtype="float16", zero="packed", bias=True, tolerance=1e-2),
    Case(
        "com.microsoft.MatMulNBits",
        fed(16),
        integers(0, 256, N, 1, 8, dtype="uint8"),
        fed(N, 1),
        K=16,
        N=N,
        block_size=16,
    ),
    *(look_up(packed(6, 6 * bits), stored(6, 3), bits=bits) for bits in (2, 4, 8)),
    look_up(packed(6, 24), stored(6, 3), packed(6, 2)),
    look_up(nibbles(ml_dtypes.int4, 6, 40), stored(6, 3)),
    look_up(nibbles(ml_dtypes.uint4, 6, 40), stored(6, 3)),
    look_up(
        nibbles(ml_dtypes.uint4, 40, 6),
        stored(3, 6),
        nibbles(ml_dtypes.uint4, 3, 6),
        gather_axis=1,
        quantize_axis=0,
    ),
    Case("DequantizeLinear", nibbles(ml_dtypes.int4, 3, 40), fed(3, 3), block_size=16),
    Case("DequantizeLinear", nibbles(ml_dtypes.uint4, 3, 5), fed(5), nibbles(ml_dtypes.uint4, 5)),
)
def test_it_gives_what_onnx_runtime_does(case, device):
    case.check(device)


def test_packed_zero_points_follow_the_groups():
    """ONNX Runtime takes them all as 8 when there is a `g_idx`, so it is given them as floats."""
    case = product(k=64, groups=True, zero="packed")
    x, weights, scales, zeros, *rest = case.operands
    floats = np.stack([zeros & 15, zeros >> 4], 2).reshape(N, 4).astype(np.float32)
    twin = Case(case.op, x, weights, scales, floats, *rest, **case.attributes)
    assert_outputs_match(case.run("reference"), twin.expected(case.feeds(SIZES[0])))


def test_stored_weights_are_unpacked_once():
    case = product(k=64, zero="packed", bias=True)
    model = recurro.compile(case.model())
    model.run(case.feeds({"n": 2, "t": 3}))
    assert kernel_kinds(model) == ["contraction"]


@refusals(
    (product(bits=3), "bits"),
    (product(weight_prepacked=1), "weight_prepacked"),
    (product(block=24), "block_size"),
    (product(N=4), "B: expected 4 by 24"),
)
def test_what_is_not_honoured_is_refused_by_name(case, words):
    with pytest.raises(recurro.RecurroError, match=words):
        case.run("reference")
