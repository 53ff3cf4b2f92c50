"""The programs of second derivatives and of forward mode are fused on a GPU, and give NumPy's results."""

import numpy as np
import pytest

from recurro.compiler.options import Options
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.training.passes import Differentiation
from recurro.compiler.training.trainable import Trainable
from recurro.frontends.derivatives import Derivation, derived_source
from recurro.frontends.layers import LayerConfig, layer_source

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize(
        "any_device", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
    ),
]
STEPS, BATCH, UNITS = 5, 3, 16


def run(source, device, feeds, wrt):
    """The outputs, then any gradients, and the kinds of the kernels that gave them."""
    trainable = Trainable(source, Differentiation(wrt), CodeStore(Options(device)))
    shapes, count = tuple(x.shape for x in feeds), len(source.outputs)
    jobs = [trainable.job(kind, shapes) for kind in (("forward", "backward") if wrt else ("inference",))]
    results = jobs[0].executable.run(feeds, jobs[0].sizes, [None] * len(jobs[0].outputs), None)
    found = results[:count]
    for job in jobs[1:]:
        found += job.executable.run(
            [*feeds, *results, *map(np.cos, found)], job.sizes, [None] * len(wrt), None
        )
    return found, [kernel.kind for job in jobs for kernel in job.kernels]


@pytest.mark.parametrize("forward", [False, True])
@pytest.mark.parametrize(("cell", "gates"), [("lstm", 4), ("gru", 3)])
def test_each_pass_of_a_derivative_is_two_recurrences(cell, gates, forward, any_device):
    layer = layer_source(LayerConfig(cell, UNITS, UNITS), states=False, lengths=None)
    source = derived_source(layer, Derivation((0, 2), (0,), forward))
    x, weights, bias = (STEPS, BATCH, UNITS), (gates * UNITS, UNITS), (gates * UNITS,)
    shapes = [x, weights, weights, bias, bias, x, *[weights] * forward]
    feeds = [np.random.default_rng(n).random(shape, "f") - 0.5 for n, shape in enumerate(shapes)]
    wrt = () if forward else tuple(range(len(feeds)))
    (got, kinds), (expected, _) = (run(source, device, feeds, wrt) for device in ("cuda", "reference"))
    assert "loop" not in kinds and kinds.count("recurrence") == (2 if forward else 4)
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5 * np.abs(b).max())
