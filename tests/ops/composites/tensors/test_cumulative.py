"""Running sums and products are right in both directions."""

import numpy as np

from support.nodes import Case, cases, exactly, fed, integers, stored


@cases(
    *(Case("CumSum", fed("n", "t", 3), 1, exclusive=e, reverse=r) for e in (0, 1) for r in (0, 1)),
    Case("CumSum", integers(-(2**55), 2**55, "t"), 0),
    Case("CumSum", fed(3, "t", dtype="float64"), 0),
    Case("CumSum", fed("n", 0), -1),
    Case("CumSum", stored(3, 4), exactly(1, "int64")),
    Case("CumProd", fed("n", "t"), -1, opset=26, oracle=np.cumprod),
)
def test_it_agrees_with_its_oracle(case, device):
    case.check(device)
