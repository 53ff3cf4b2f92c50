"""A decoder that attends over a memory is one recurrence in each pass, which keeps its batch as rows."""

import pytest

torch = pytest.importorskip("torch")
from problems.attention import DECODERS, DecoderProblem  # noqa: E402
from recurro.torch import Recurrent  # noqa: E402
from support.schedules import force  # noqa: E402
from support.torch_cells import assert_all_close, check_cell, doubles, loop  # noqa: E402


def trained(problem, tolerance):
    """The shapes of the recurrences, once the results are known to be those of a loop in float64."""
    layers = []
    got = problem.step(lambda cell: layers.append(Recurrent(cell)) or layers[0], problem.dtype)()
    for name, want in problem.peer("float64")().items():
        assert (got[name] - want).norm() <= tolerance * want.norm(), name
    return [x["shape"] for x in layers[0].explain().to_dict()["kernels"] if x["kind"] == "recurrence"]


def test_the_rows_share_their_weights_and_no_carry_holds_the_memory_s_gradient():
    shapes = trained(DecoderProblem("bahdanau", 3, 5, 20, 4, "cpu", "float64"), 1e-9)
    assert len(shapes) == 2
    for shape in shapes:
        assert "rows=5" in shape and int(shape.partition("state=")[2]) < 20 * 4


def test_rows_may_end_early_while_a_state_as_long_as_the_memory_covers_it():
    def cell(x, state, memory):
        h, covered = state
        weights = ((memory * h[:, None]).sum(-1) - covered).log_softmax(-1).exp()
        h = (x + (weights[..., None] * memory).sum(1)).tanh()
        return h, (h, covered + weights)

    state, lengths = (doubles(4, 3), doubles(4, 6)), torch.tensor([3, 0, 2, 1])
    layer = check_cell(cell, doubles(3, 4, 3), state, lengths, static=(doubles(4, 6, 3),))
    assert all(entry.fused for entry in layer.explain().recurrences)


def test_a_memory_of_a_new_length_compiles_nothing(compilations):
    def cell(x, h, memory, bias):
        weights = (torch.bmm(memory, h[..., None])[..., 0] + bias).softmax(-1)
        h = (x + (weights[..., None] * memory).sum(1)).tanh()
        return h, h

    layer = None
    for length in (4, 7, 2, 19):
        static = doubles(4, length, 3), doubles(4, length)
        is_first, layer = (
            layer is None,
            check_cell(cell, doubles(3, 4, 3), doubles(4, 3), static=static, layer=layer),
        )
        assert bool(compilations()) == is_first


def test_a_memory_may_have_its_positions_first_and_be_joined_to_the_state():
    def cell(x, h, memory, w):
        scores = (torch.cat([h.repeat(len(memory), 1, 1), memory], -1) @ w).tanh().sum(-1)
        h = (x + torch.bmm(scores.T.softmax(-1)[:, None], memory.transpose(0, 1))[:, 0]).tanh()
        return h, h

    layer = check_cell(cell, doubles(3, 4, 3), doubles(4, 3), static=(doubles(5, 4, 3), doubles(6, 2)))
    assert all(entry.fused for entry in layer.explain().recurrences)


def test_a_memory_s_width_stays_fixed_when_heads_divide_it():
    def cell(x, h, memory):
        parts = memory.view(*memory.shape[:2], 2, memory.shape[2] // 2).transpose(1, 2)
        h = (x + ((h.view(-1, 2, 1, 3) @ parts.mT).softmax(-1) @ parts).flatten(1)).tanh()
        return h, h

    layer = Recurrent(cell)
    with torch.no_grad():
        x, h, memory = doubles(3, 4, 6), doubles(4, 6), doubles(4, 5, 6)
        assert_all_close(layer(x, h, static=(memory,)), loop(cell, x, h, static=(memory,)))
    assert layer.explain().recurrences[0].fused


def test_a_reshape_into_heads_leaves_the_memory_s_length_free(compilations):
    def cell(x, h, memory):
        parts = memory.unflatten(-1, (2, -1))
        weights = torch.einsum("bsnh,bnh->bns", parts, h.unflatten(-1, (2, -1))).softmax(-1)
        h = (x + torch.einsum("bns,bsnh->bnh", weights, parts).flatten(1)).tanh()
        return h, h

    layer = Recurrent(cell)
    for length in (5, 9, 2, 6):
        with torch.no_grad():
            x, h, memory = doubles(3, 4, 6), doubles(4, 6), doubles(4, length, 6)
            assert_all_close(layer(x, h, static=(memory,)), loop(cell, x, h, static=(memory,)))
        assert bool(compilations()) == (length == 5)


@pytest.mark.gpu
@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize(
    ("wanted", "dtype", "hidden"),
    [
        ({}, "float32", 128),
        ({"exchange": "block", "rows": 4}, "float32", 37),
        ({"exchange": "cluster", "rows": 8, "tiles": 2}, "bfloat16", 64),
        ({"exchange": "cluster", "rows": 2, "owners": 4}, "bfloat16", 128),
        ({"exchange": "grid", "rows": 4, "tiles": 3}, "float32", 72),
    ],
    ids=str,
)
def test_a_forced_schedule_trains_a_decoder(decoder, wanted, dtype, hidden, monkeypatch):
    force(monkeypatch, **wanted)
    problem = DecoderProblem(decoder, 12, 19, 45, hidden, "cuda", dtype)
    assert len(trained(problem, 1e-4 if dtype == "float32" else 5e-2)) == 2
