"""A cell written as plain ops in a Scan becomes one fused recurrence, and is right."""

import pytest

import recurro
from support.compare import assert_outputs_match, kernel_kinds
from support.scan_cells import CELLS
from support.scan_layers import ScanLayer


@pytest.mark.parametrize(("hidden_size", "projection_size"), [(21, 5), (64, 32)])
@pytest.mark.parametrize("cell", CELLS)
def test_a_cell_of_plain_ops_is_right(cell, hidden_size, projection_size, device):
    layer = ScanLayer(cell, hidden_size=hidden_size, projection_size=projection_size)
    model = recurro.compile(layer.model(), device=device, fallback=False)
    for steps, batch in [(5, 3), (4, 10), (3, 1)]:
        feeds = layer.feeds(steps, batch)
        assert_outputs_match(model.run(feeds), layer.expected(feeds))


@pytest.mark.parametrize("cell", CELLS)
def test_a_cell_of_plain_ops_is_exactly_one_recurrence_kernel(cell, native_device):
    layer = ScanLayer(cell)
    model = recurro.compile(layer.model(), device=native_device, fallback=False)
    model.prepare(layer.feeds(steps=5, batch=3))
    assert kernel_kinds(model).count("recurrence") == 1
    assert {node["engine"] for node in model.explain().to_dict()["nodes"]} <= {native_device, "folded"}
