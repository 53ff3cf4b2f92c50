"""Integer products are exact on every engine, and a row's answer is its own."""

from dataclasses import replace

import numpy as np
import pytest

import recurro
from support.compare import assert_outputs_match, kernel_kinds
from support.quantized import LAYERS, integer_products


def test_integer_products_equal_numpys(device):
    model, feeds, want = integer_products()
    assert_outputs_match(recurro.compile(model, device=device, fallback=False).run(feeds), want)


@pytest.mark.parametrize("name", LAYERS)
def test_a_quantized_layer_is_one_recurrence_that_rounds_as_it_says(device, name):
    layer = LAYERS[name]
    model = recurro.compile(layer.model(), device=device, fallback=False)
    for steps, batch in ((5, 1), (3, 13)):
        y = model.run(feeds := layer.feeds(steps, batch))["Y"]
        np.testing.assert_allclose(y, layer.expected(feeds, y), atol=1e-5)
    assert device == "reference" or kernel_kinds(model).count("recurrence") == 1


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_row_has_the_same_bits_alone_in_a_batch_and_in_chunks(native_device, name):
    layer = replace(LAYERS[name], directions=1)
    model, feeds = recurro.compile(layer.model(), device=native_device), layer.feeds(30, 9)
    whole = model.run(feeds)["Y"]
    row = {name: x[:, 4:5] for name, x in feeds.items()}
    np.testing.assert_array_equal(model.run(row)["Y"], whole[:, :, 4:5])
    for start, stop in ((0, 1), (1, 12), (12, 30)):
        part = model.run(row | {"X": feeds["X"][start:stop, 4:5]})
        np.testing.assert_array_equal(part["Y"], whole[start:stop, :, 4:5])
        row |= {name: part[f"Y_{name}"] for name in layer.states}


@pytest.mark.parametrize("value", ["0", "nan", "wide"])
def test_a_bad_scale_in_the_metadata_is_refused(value):
    model = LAYERS["rnn"].model()
    model.graph.node[-1].metadata_props[0].value = value
    with pytest.raises(recurro.ModelError, match="scale"):
        recurro.compile(model).run(LAYERS["rnn"].feeds(1, 1))
