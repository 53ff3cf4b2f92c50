"""Matrix products are right for every pairing of ranks."""

import numpy as np
import pytest

import recurro
from support.nodes import Case, cases, fed, integers, refusals, stored

LEFT = [(5,), ("t", 5), ("n", "t", 5), (3, 1, "t", 5)]
RIGHT = [(5,), (5, 4), ("n", 5, 4), (1, "n", 5, 4)]


@cases(
    *(Case("MatMul", fed(*a), fed(*b)) for a in LEFT for b in RIGHT),
    Case("MatMul", fed("n", "t", 5), stored(5, 19)),
    Case("MatMul", stored(4, 5), fed("n", 5, "t")),
    Case("MatMul", fed("n", "t"), fed("t", 3)),
    Case("MatMul", fed("t", 0), fed(0, 3), oracle=np.matmul),
    Case("MatMul", integers(-9, 9, "t", 5), integers(-9, 9, 5, 3)),
    Case("MatMul", fed("t", 5, dtype="float16"), stored(5, 3, dtype="float16")),
    Case("Gemm", fed("t", 5), stored(4, 5), stored(4), transB=1),
    Case("Gemm", fed(5, "t"), fed(5, 4), fed("t", 1), transA=1, alpha=0.5, beta=-2.0),
    Case("Gemm", fed("t", 5), stored(5, 4), np.float32(np.nan), beta=0.0),
    Case("Gemm", fed("t", 5), stored(5, 4)),
)
def test_a_product_agrees_with_its_oracle(case, device):
    case.check(device)


@refusals(
    (Case("MatMul", fed(), fed(3)), "cannot multiply"),
    (Case("MatMul", fed(2, 3), fed(4, 2)), "cannot multiply"),
    (Case("Gemm", fed(2, 3), fed(3, 4), fed(3, 2, 4)), "broadcast"),
)
def test_operands_that_do_not_fit_are_refused(case, words):
    with pytest.raises(recurro.ModelError, match=words):
        case.run("reference")
