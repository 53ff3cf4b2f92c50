"""Einstein sums agree with NumPy's."""

from functools import partial

import numpy as np
import pytest

import recurro
from support.nodes import Case, cases, fed, integers, stored


def einsum(equation, *operands):
    return Case("Einsum", *operands, equation=equation, oracle=partial(np.einsum, equation))


@cases(
    einsum("btgi,gih->btgh", fed("n", "t", 4, 3), stored(4, 3, 5)),
    einsum("oi,bti->bot", stored(4, 3), fed("n", "t", 3)),
    einsum("ij,jk,kl->li", fed("t", 3), fed(3, 4), fed(4, "n")),
    einsum("ij,ij,ij->j", fed("t", 3), fed("t", 1), fed(1, 3)),
    einsum("...ij, ...jk", fed("n", 1, "t", 3), fed(4, 3, 2)),
    einsum("bA", fed("t", 3)),
    einsum("i,j", fed("t"), fed("n")),
    einsum("ijk,j->", fed("n", "t", 2), fed("t")),
    einsum("ii", fed("t", "t")),
    einsum("iji,kk->ji", fed(3, "t", 3), fed(2, 2)),
    einsum(",i->i", fed(), fed("t")),
    einsum("ij,jk", integers(-5, 5, "t", 3), integers(-5, 5, 3, 2)),
)
def test_a_sum_agrees_with_numpy(case, device):
    case.check(device)


@pytest.mark.parametrize(
    "equation", ["ij,jk", "i", "ij->k", "ij->ii", "i1", "ii", "i..j", "...i...", "i->j->k"]
)
def test_an_equation_that_does_not_suit_a_matrix_is_refused(equation):
    with pytest.raises(recurro.ModelError, match="equation"):
        einsum(equation, fed(2, 3)).run("reference")
