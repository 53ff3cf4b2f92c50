"""Quantizing rounds to even and saturates, and integer products are exact."""

import numpy as np

from support.nodes import Case, cases, exactly, fed, integers

SCALES, ZEROS = np.float32([0.01, 0.02, 0.5]), np.int8([-3, 0, 100])
BYTES = np.random.default_rng(0).integers(-128, 128, (40, 3)).astype(np.int8)


def unsigned(*shape):
    return integers(0, 256, *shape, dtype="uint8")


def exact_product(a, b, a_zero, b_zero):
    return (a.astype(np.int32) - a_zero[:, None]) @ (b.astype(np.int32) - b_zero)


@cases(
    Case("QuantizeLinear", exactly([0.5, 1.5, 2.5, -1, 300, np.inf]), np.float32(1)),
    Case("QuantizeLinear", fed("n", 3, "t"), SCALES, ZEROS),
    Case("QuantizeLinear", fed("t"), np.float32(1e-4), output_dtype=5),
    Case("QuantizeLinear", fed(1, 8), SCALES[None], ZEROS[None], block_size=3),
    Case("DequantizeLinear", integers(-128, 128, 3, "t", dtype="int8"), SCALES, ZEROS, axis=0),
    Case("DequantizeLinear", unsigned(1, 8), SCALES[None], block_size=3),
    Case("DynamicQuantizeLinear", fed("n", "t"), outputs=3),
    Case("DynamicQuantizeLinear", exactly([0, 0]), outputs=3),
    Case("MatMulInteger", unsigned(4, 40), BYTES, unsigned(4), ZEROS, oracle=exact_product),
    Case("MatMulInteger", unsigned("t", 40), BYTES, oracle=lambda a, b: a.astype(np.int32) @ b),
    Case(
        "ConvInteger", unsigned("n", 4, "t"), unsigned(6, 2, 3), unsigned(), np.uint8(9), group=2, pads=[1, 2]
    ),
    Case(
        "QLinearMatMul",
        *(unsigned("t", 5), np.float32(0.0137), np.uint8(120)),
        *(unsigned(5, 3), SCALES, np.uint8([1, 128, 200])),
        *(np.float32(0.31), np.uint8(100)),
    ),
    Case(
        "QLinearConv",
        *(unsigned("n", 2, "t", 3), np.float32(0.0137), np.uint8(120)),
        *(unsigned(3, 2, 2, 2), SCALES, np.uint8(128)),
        *(np.float32(0.31), np.uint8(100), np.int32([-900, 0, 70])),
        pads=[1, 0, 0, 1],
    ),
)
def test_it_agrees_with_its_oracle(case, device):
    case.check(device)
