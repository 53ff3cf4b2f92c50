"""The GPU's integer products are exact."""

import numpy as np
import pytest

import recurro
from support.compare import assert_outputs_match
from support.quantized import LAYERS, integer_products


def test_integer_products_equal_numpys(gpu):
    model, feeds, want = integer_products()
    assert_outputs_match(recurro.compile(model, device="cuda", fallback=False).run(feeds), want)


@pytest.mark.parametrize("name", ["lstm", "classic-gru"])
def test_a_quantized_layer_rounds_as_it_says(gpu, name):
    layer = LAYERS[name]
    y = recurro.compile(layer.model(), device="cuda", fallback=False).run(feeds := layer.feeds(4, 3))["Y"]
    np.testing.assert_allclose(y, layer.expected(feeds, y), atol=1e-5)
