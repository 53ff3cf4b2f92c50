"""A layer may use tf32 just when torch's switches let torch's own form of it."""

import functools

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

import recurro.torch  # noqa: E402
from recurro.torch.running.precision import precision_by, switches_of  # noqa: E402
from recurro.torch.running.sources import layer_key, source_of  # noqa: E402

CUDNN, MATMUL = torch.backends.cudnn, torch.backends.cuda.matmul


def source_of_cell(function):
    layer = recurro.torch.Recurrent(lambda x, h: (y := function(x + h), y))
    with torch.no_grad():
        layer(torch.empty(2, 1, 2, 3, device="meta"), torch.empty(1, 2, 3, device="meta"))
    return layer._traces.entries[0].program.source


@pytest.fixture(scope="module")
def sources():
    conv, linear = nn.Conv1d(2, 2, 1, device="meta"), nn.Linear(3, 3, device="meta")
    cells = {"conv": conv, "linear": linear, "both": nn.Sequential(conv, linear)}
    layer = source_of(layer_key(nn.GRU(2, 2), [torch.float32] * 3, False, False, False))
    return {"layer": layer} | {name: source_of_cell(cell) for name, cell in cells.items()}


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        ([], "layer conv"),
        ([(CUDNN, "allow_tf32", False)], ""),
        ([(CUDNN.rnn, "fp32_precision", "ieee")], "conv"),
        ([(CUDNN.conv, "fp32_precision", "ieee"), (MATMUL, "fp32_precision", "tf32")], "layer linear"),
        ([(CUDNN, "enabled", False)], ""),
        ([(CUDNN, "enabled", False), (MATMUL, "fp32_precision", "tf32")], "layer conv linear both"),
    ],
)
def test_each_kind_of_product_follows_its_own_switch(settings, allowed, sources, request):
    for owner, name, value in settings:
        request.addfinalizer(functools.partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)
    assert [name for name, x in sources.items() if precision_by(switches_of(x)) == "tf32"] == allowed.split()
    if "conv" in allowed and "both" not in allowed:
        assert precision_by(switches_of(sources["both"])) == "tf32-conv"


def test_nvidia_s_override_turns_tf32_off(sources, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert precision_by(switches_of(sources["layer"])) is None
