"""What `export` writes gives torch's results in ONNX Runtime, in a stream and in C."""

import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")
onnxruntime = pytest.importorskip("onnxruntime")
from torch import nn  # noqa: E402
from torch.nn.utils.rnn import pack_padded_sequence  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

import recurro.torch  # noqa: E402
from cells import CELLS, IndRNN, MinGRU, looped  # noqa: E402
from recurro.cli import main  # noqa: E402
from recurro.torch import Recurrent, export  # noqa: E402
from support.c_programs import stepped  # noqa: E402
from support.torch_cells import assert_all_close, loop  # noqa: E402


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "net.onnx"


def by_onnxruntime(path, *args):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    feeds = {info.name: x.numpy() for info, x in zip(session.get_inputs(), tree_leaves(args), strict=True)}
    return list(map(torch.tensor, session.run(None, feeds)))


def streamed(path, frames):
    model = recurro.compile(path, fallback=False)
    stream = model.stream()
    return torch.tensor(np.stack([stream.push({model.inputs[0].name: x.numpy()})["y"] for x in frames]))


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embed, self.layer, self.drop, self.head = (
            nn.Embedding(9, 3),
            layer,
            nn.Dropout(),
            nn.Linear(4, 2),
        )

    def forward(self, tokens):
        return self.head(self.drop(self.layer(self.embed(tokens))[0])).log_softmax(-1)


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.sampled
def test_a_trained_example_cell_agrees_in_onnx_runtime_in_a_stream_and_in_c(name, path):
    layer, x = Recurrent(CELLS[name](3, 8)), torch.randn(12, 2, 3)
    optimiser, losses = torch.optim.Adam(layer.parameters(), 0.03), []
    for _ in range(15):
        optimiser.zero_grad()
        losses.append((layer(x)[0][1:, :, :3] - x[:-1].sigmoid()).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < 0.7 * losses[0]

    export(layer, (x,), path)
    assert [node.op_type for node in onnx.load(path).graph.node].count("Scan") == 1
    other = torch.randn(30, 3, 3)
    assert_all_close(by_onnxruntime(path, other), tree_leaves(looped(layer.cell, other)), 1e-4)

    export(layer, (x,), path, streaming=True)
    expected, frames = layer(x)[0].detach()[:, None], x[:, None]
    torch.testing.assert_close(streamed(path, frames), expected, rtol=0, atol=1e-4)
    with pytest.raises(SystemExit, match="0"):
        main(["compile", str(path), "--emit", "object", "--name", "net", "-o", str(path.parent)])
    statuses, got = stepped(path.parent, [{"x": x.numpy()} for x in frames], {"y": expected[0].numpy()})
    assert statuses == [0] * len(frames)
    np.testing.assert_allclose(got["y"], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "ops"),
    [
        (lambda: recurro.torch.LSTM(3, 4, 2, dropout=0.5), ["LSTM", "LSTM"]),
        (lambda: recurro.torch.GRU(3, 2, bias=False, bidirectional=True, batch_first=True), ["GRU"]),
        (lambda: nn.RNN(3, 4, nonlinearity="relu"), ["RNN"]),
        (lambda: nn.LSTM(3, 5, proj_size=4), ["Scan"]),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")
def test_layers_become_onnxs_own_ops_for_any_length_and_batch(make, ops, path):
    model, tokens = Tagger(make()), torch.randint(9, (7, 3))
    export(model, (tokens[:1, :1],), path)
    assert model.training
    assert [
        x.op_type for x in onnx.load(path).graph.node if x.op_type in ("LSTM", "GRU", "RNN", "Scan")
    ] == ops
    with torch.no_grad():
        assert_all_close(by_onnxruntime(path, tokens), [model.eval()(tokens)], 1e-5)


def test_states_lengths_and_reverse_are_exported(path):
    layer, lengths = Recurrent(MinGRU(3, 4), reverse=True), torch.tensor([7, 0, 3])
    export(layer, (torch.randn(5, 2, 3), (torch.randn(2, 4),), torch.tensor([1, 2])), path)
    args = torch.randn(7, 3, 3), (torch.randn(3, 4),), lengths
    assert_all_close(by_onnxruntime(path, *args), tree_leaves(loop(layer.cell, *args, reverse=True)), 1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("write", [export, torch.onnx.export])
def test_lengths_are_exported_with_the_batch_on_any_axis(write, path):
    pytest.importorskip("onnxscript")

    def cell(x, state):
        both = (x + state[0].flip(0)).tanh()
        return both, (both,)

    layer, args = (
        Recurrent(cell).eval(),
        (torch.randn(5, 3, 4), (torch.randn(2, 3, 4),), torch.tensor([5, 0, 2])),
    )
    write(layer, args, path)
    assert_all_close(by_onnxruntime(path, *args), tree_leaves(layer(*args)), 1e-5)


def test_an_output_with_its_steps_and_rows_flattened_is_streamed(path):
    class Flat(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0].view(-1, 4)

    model, x = Flat(3, 4), torch.randn(5, 2, 3)
    export(model, (x,), path, streaming=True)
    assert_all_close([streamed(path, x.split(1)).flatten(0, 1)], [model(x)], 1e-5)


def test_a_slice_of_a_free_size_is_right_when_its_bounds_lie_past_the_end(path):
    class Ends(nn.Module):
        def forward(self, x):
            return [part.reshape(part.shape[0], 6) * 2 for part in (x[:4], x[-3:], x[1:4], x[2::2])]

    export(Ends(), (torch.randn(6, 2, 3),), path)
    for x in map(torch.randn, [(1, 2, 3), (3, 2, 3), (8, 2, 3)]):
        assert_all_close(by_onnxruntime(path, x), Ends()(x))


def test_a_packed_sequence_is_refused_by_name(path):
    class Packing(nn.GRU):
        def forward(self, x):
            return super().forward(pack_padded_sequence(x, [2, 1]))[1]

    x = torch.randn(2, 2, 3)
    for model, given in [(Packing(3, 4), x), (nn.GRU(3, 4), pack_padded_sequence(x, [2, 1]))]:
        with pytest.raises(recurro.UnsupportedError, match="give lengths to a Recurrent"):
            export(model, (given,), path)


def test_a_stream_starts_from_a_learned_state(path):
    class Learned(IndRNN):
        def initial_state(self, batch):
            return (self.decay.expand(batch, -1),)

    model, tokens = Tagger(Recurrent(Learned(3, 4), batch_first=True)), torch.randint(9, (1, 6))
    export(torch.compile(model, backend="eager"), (tokens,), path, streaming=True)
    with torch.no_grad():
        assert_all_close([streamed(path, tokens.split(1, 1)).view(1, 6, 2)], [model.eval()(tokens)], 1e-5)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda: Recurrent(MinGRU(3, 4), reverse=True), "in reverse"),
        (lambda: nn.Sequential(nn.Softmax(0), nn.GRU(3, 4)), "frame by frame"),
        (lambda: nn.Linear(3, 4), "no recurrence"),
    ],
)
def test_a_model_that_needs_the_whole_sequence_is_not_streamed_and_the_file_is_kept(model, words, path):
    path.write_text("earlier")
    with pytest.raises(recurro.UnsupportedError, match=words):
        export(model(), (torch.randn(5, 2, 3),), path, streaming=True)
    assert path.read_text() == "earlier"


class Around(nn.GRU):
    """A layer with `work` before it, which may use a convolution that reaches 100 steps."""

    def __init__(self, work):
        super().__init__(3, 4)
        self.work, self.far = work, nn.Conv1d(3, 3, 3, dilation=100, padding=100)

    def forward(self, x):
        return super().forward(self.work(self, x))[0]


@pytest.mark.parametrize(
    "work",
    [
        lambda net, x: x + nn.functional.pad(x, (0, 0, 0, 0, 100, 0))[:-100],
        lambda net, x: x + torch.cat([torch.zeros_like(x[:100]), x[:-100]]),
        lambda net, x: net.far(x.permute(1, 2, 0)).permute(2, 0, 1),
        lambda net, x: x.cumsum(0),
        lambda net, x: x - x.mean(0),
    ],
    ids=["pad", "cat", "conv", "cumsum", "mean"],
)
@pytest.mark.parametrize("example", [torch.zeros(5, 2, 3), torch.ones(1, 1, 3)], ids=["zeros", "one step"])
def test_work_across_steps_is_not_streamed_though_the_example_hides_it(work, example, path):
    with pytest.raises(recurro.UnsupportedError, match="across steps"):
        export(Around(work), (example,), path, streaming=True)


def test_padding_and_joining_within_a_step_are_streamed_from_an_example_of_zeros(path):
    model = Around(lambda net, x: torch.cat([nn.functional.pad(x[..., :1], (1, 0)), x[..., 2:]], -1))
    x = torch.randn(7, 2, 3)
    export(model, (torch.zeros_like(x),), path, streaming=True)
    assert_all_close([streamed(path, x.split(1)).flatten(0, 1)], [model(x)], 1e-5)


def test_a_size_of_one_stays_fixed_only_where_the_module_needs_it(path):
    class Squeezed(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0].squeeze().softmax(1)

    model, x = Squeezed(1, 4), torch.randn(7, 1, 1)
    export(model, (x[:5],), path)
    assert_all_close(by_onnxruntime(path, x), [model(x)], 1e-5)
    model, args = nn.GRU(1, 4), (torch.randn(7, 3, 1), torch.randn(1, 3, 4))
    export(model, [x[:1, :1] for x in args], path)
    assert_all_close(by_onnxruntime(path, *args), model(*args), 1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_torchs_exporters_take_the_layers(dynamo, path):
    pytest.importorskip("onnxscript")
    model, tokens = Tagger(recurro.torch.LSTM(3, 4)).eval(), torch.randint(9, (3, 2))
    torch.onnx.export(model, (tokens,), path, dynamo=dynamo)
    assert "LSTM" in [node.op_type for node in onnx.load(path).graph.node]
    assert_all_close(by_onnxruntime(path, tokens), [model(tokens)], 1e-5)


@pytest.mark.filterwarnings("ignore")
def test_torchs_exporter_writes_a_cell_as_a_scan_and_torchscript_refuses_it(path):
    pytest.importorskip("onnxscript")
    layer, free = Recurrent(MinGRU(3, 4), reverse=True).eval(), torch.export.Dim.DYNAMIC
    example, lengths = (torch.randn(5, 2, 3), None, torch.tensor([1, 5])), torch.tensor([7, 2])
    torch.onnx.export(layer, example, path, dynamo=True, dynamic_shapes=({0: free}, None, None))
    expected = loop(layer.cell, x := torch.randn(7, 2, 3), None, lengths, reverse=True)
    assert_all_close(by_onnxruntime(path, x, lengths), tree_leaves(expected), 1e-5)
    if hasattr(torch.jit, "trace"):
        with pytest.raises(recurro.UnsupportedError, match=r"use recurro\.torch\.export"):
            torch.jit.trace(layer, x)
