"""Recurrent layers exported by PyTorch give PyTorch's answers, at lengths and batches not traced."""

import io

import pytest

import recurro
from support.compare import assert_outputs_match

torch = pytest.importorskip("torch")


@pytest.mark.filterwarnings("ignore:::torch", f"ignore:::{__name__}")
@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        ("GRU", {"num_layers": 2, "bias": False}),
    ],
    ids=["lstm", "stacked-bilstm", "stacked-gru"],
)
def test_an_exported_layer_gives_torchs_answers(cell, options, device):
    torch.manual_seed(0)
    net = getattr(torch.nn, cell)(6, 10, **options).eval().requires_grad_(False)
    names, exported = ["y", "h", "c"] if cell == "LSTM" else ["y", "h"], io.BytesIO()
    torch.onnx.export(
        net,
        (torch.randn(4, 2, 6),),
        exported,
        input_names=["x"],
        output_names=names,
        dynamic_axes={"x": {0: "first", 1: "second"}},
        dynamo=False,  # the other exporter needs onnxscript
    )
    model = recurro.compile(exported.getvalue(), device=device, fallback=False)
    for shape in [(4, 2, 6), (7, 5, 6), (1, 1, 6)]:
        x = torch.randn(shape)
        y, state = net(x)
        want = [y, *state] if cell == "LSTM" else [y, state]
        want = {name: tensor.numpy() for name, tensor in zip(names, want, strict=True)}
        assert_outputs_match(model.run({"x": x.numpy()}), want)
