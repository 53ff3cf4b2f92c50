"""A packed scan takes rows that lie end to end, forward and backward, on every engine."""

import numpy as np
import pytest

from recurro.compiler.options import Options
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.training.passes import Differentiation
from recurro.compiler.training.trainable import Trainable
from recurro.frontends.layers import LayerConfig, layer_source
from support.schedules import force

torch = pytest.importorskip("torch")

GRU = LayerConfig("gru", 3, 21, direction="bi_concat")
LSTM = LayerConfig("lstm", 3, 21, projection_size=5)


def check(config, device, lengths, threads=None):
    """Against torch's layer on one row at a time. The rows lie in the reverse of their order."""
    source = layer_source(config, states=True, packed=True)
    wrt = tuple(n for n, info in enumerate(source.inputs) if info.dtype.kind == "f")
    trainable = Trainable(source, Differentiation(wrt), CodeStore(Options(device, threads)))
    torch.manual_seed(0)
    options = {"proj_size": config.projection_size} if config.projection_size else {}
    layer = getattr(torch.nn, config.cell.upper())(
        3, 21, bidirectional=config.groups == 2, **options
    ).double()
    starts = sum(lengths) - np.cumsum(lengths)
    shapes = [(sum(lengths), 1, 3), *((config.groups, len(lengths), x.shape[2]) for x in config.states)]
    x, *states = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)

    ys, finals = [], []
    for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        own = tuple(state[:, row : row + 1] for state in states)
        y, last = layer(x[start : start + length], own if own[1:] else own[0])
        ys.insert(0, y)
        finals.append(last if own[1:] else (last,))
    inputs = [x, *states, *layer.parameters()]
    outputs = [torch.cat(ys), *(torch.cat(each, 1) for each in zip(*finals, strict=True))]
    seeds = [torch.randn_like(y) for y in outputs]

    def run(kind, arrays):
        job = trainable.job(kind, tuple(x.shape for x in given))
        return job.executable.run(arrays, job.sizes, [None] * len(job.outputs), None)

    given = [x.detach().float().numpy() for x in inputs] + [
        np.stack([starts, lengths]),
        np.arange(lengths[0]),
    ]
    results = run("forward", given)
    gradients = run("backward", [*given, *results, *(x.float().numpy() for x in seeds)])
    expected = [*outputs, *torch.autograd.grad(outputs, inputs, seeds)]
    for got, wanted in zip([*results[: len(outputs)], *gradients], expected, strict=True):
        np.testing.assert_allclose(got, wanted.detach(), atol=2e-5 * max(1, wanted.abs().max().item()))


@pytest.mark.parametrize(("config", "device"), [(GRU, "reference"), (LSTM, "cpu")])
def test_each_row_is_a_sequence_of_its_own(config, device):
    check(config, device, [6, 1, 4])


def test_blocks_of_rows_on_several_threads_stop_with_their_longest():
    check(GRU, "cpu", [9, 7, *[2] * 70, *[1] * 70], threads=2)


@pytest.mark.parametrize(
    ("any_device", "config", "wanted"),
    [
        ("emulated", GRU, {"exchange": "cluster", "rows": 4, "tiles": 2}),
        ("emulated", GRU, {"exchange": "launch"}),
        *(
            pytest.param("cuda", config, {"exchange": exchange}, marks=pytest.mark.gpu)
            for config in (GRU, LSTM)
            for exchange in ("block", "cluster", "grid", "launch")
        ),
    ],
    indirect=["any_device"],
)
def test_a_gpu_stores_nothing_past_a_rows_end(any_device, config, wanted, monkeypatch):
    force(monkeypatch, **wanted)
    check(config, any_device, [5, 1, 4, 5, 2, 1, 3, 3, 1, 2, 4])
