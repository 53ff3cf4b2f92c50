"""Many sizes make few variants."""

import numpy as np
import pytest

import recurro
from support.graphs import parse_model

ADD = "g (float[T, B, 2] x, float[B, 2] h) => (float[T, B, 2] y) { y = Add(x, h) }"
HEAD = "g (float[50] x, int64[1] n) => (float[?] y) { y = Slice(x, zero, n) }"


def assert_adds(model, steps, batch):
    x = np.arange(steps * batch * 2, dtype=np.float32).reshape(steps, batch, 2)
    np.testing.assert_array_equal(model.run({"x": x, "h": np.ones((batch, 2), "f")})["y"], x + 1)


@pytest.mark.parametrize("first", [(1, 1), (7, 7)])
def test_the_first_call_compiles_for_all_lengths_and_batches_but_empty_ones(compilations, device, first):
    model = recurro.compile(parse_model(ADD), device=device)
    for sizes in [first, (1, 5), (5, 1), *np.random.default_rng(0).integers(1, 40, (10, 2)).tolist()]:
        assert_adds(model, *sizes)
    assert compilations() == 1
    for sizes in [(0, 5), (0, 7)]:
        assert_adds(model, *sizes)
    assert compilations() == 1


def test_a_named_dim_is_symbolic_from_the_start_in_every_input_that_has_it(compilations):
    model = recurro.compile(parse_model(ADD), device="reference", shapes={"x": ("steps", "rows", 2)})
    for sizes in [(3, 3), (4, 9), (8, 2)]:
        assert_adds(model, *sizes)
    assert compilations() == 1


def test_after_prepare_a_call_compiles_nothing(compilations):
    model = recurro.compile(parse_model(ADD), device="reference")
    model.prepare({"x": np.zeros((3, 4, 2), "f"), "h": np.zeros((4, 2), "f")})
    assert compilations() == 1
    assert_adds(model, 3, 4)
    assert compilations() == 0


def test_an_integer_that_sets_a_size_becomes_a_symbol(compilations, device):
    model, x = recurro.compile(parse_model(HEAD, {"zero": [0]}), device=device), np.arange(50, dtype="f")
    for n in range(2, 40):
        np.testing.assert_array_equal(model.run({"x": x, "n": np.array([n])})["y"], x[:n])
    assert compilations() == 2
    for n in (-3, 0, 1, 99, 2**63 - 1, 7):
        np.testing.assert_array_equal(model.run({"x": x, "n": np.array([n])})["y"], x[:n])


def test_the_oldest_variant_makes_room(compilations, monkeypatch):
    monkeypatch.setattr("recurro.compiler.variants.cache.MAX_VARIANTS", 2)
    model = recurro.compile(parse_model(ADD), device="reference")
    for sizes in [(0, 0), (0, 1), (1, 1), (0, 1), (0, 0)]:
        assert_adds(model, *sizes)
    assert compilations() == 4


def test_fed_scales_are_baked_into_a_variant_and_checked_at_each_call(device):
    graph = 'g (float[1, 3] x, float[2] scales) => (float[?, ?] y) { y = Resize(x, "", scales) }'
    model, x = recurro.compile(parse_model(graph), device=device, fallback=False), np.float32([[1, 2, 3]])
    for scale in (2, 3, 2):
        np.testing.assert_array_equal(
            model.run({"x": x, "scales": np.float32([1, scale])})["y"], x.repeat(scale, 1)
        )


@pytest.mark.parametrize(
    ("level", "shown", "hidden"),
    [(1, "simplify", "def main"), (2, "def main", "define "), (3, "define ", "\x1b")],
)
def test_the_debug_dial_prints_passes_then_graphs_then_code(monkeypatch, capsys, level, shown, hidden):
    monkeypatch.setenv("RECURRO_DEBUG", str(level))
    assert_adds(recurro.compile(parse_model(ADD)), 2, 2)
    printed = capsys.readouterr()
    assert (printed.out, shown in printed.err, hidden in printed.err) == ("", True, False)
