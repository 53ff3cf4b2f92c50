"""The sweep's draws repeat from their text, and its races catch a wrong answer. No time is judged."""

import itertools

import pytest

from draws.draw import CAPS, INTERFACES, Draw, draws, read_pins


def test_draws_follow_the_seed_and_the_pins_and_their_text_repeats_them():
    drawn = list(itertools.islice(draws(1, {}), 100))
    assert drawn == list(itertools.islice(draws(1, {}), 100)) != list(itertools.islice(draws(2, {}), 100))
    assert {x.interface for x in drawn} == set(INTERFACES) and all(map(CAPS["cpu"].admits, drawn))
    for draw in drawn:
        assert Draw(**{name: x for name, (x,) in read_pins(str(draw).split()).items()}) == draw
    pinned = itertools.islice(draws(1, read_pins(["training=1", "hidden=3,5"])), 30)
    assert {(x.training, x.hidden) for x in pinned} == {(1, 3), (1, 5)}


def test_a_draw_is_raced_only_if_its_answer_is_right(monkeypatch, capsys):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxruntime")
    from draws import in_onnx, racing, running

    draw = Draw("model", cell="gru", steps=3, batch=2, inputs=3, hidden=4, threads=torch.get_num_threads())
    timing = running.Timing(1, lambda call, count: 1.0, float("inf"))
    assert running.run([draw], timing)[draw].speedup() == 1
    monkeypatch.setattr(
        in_onnx, "enter_model", lambda problem, _: racing.Entrant(list, lambda _: [torch.zeros(3, 2, 4)])
    )
    assert running.run([draw], timing) == {draw: running.FAILED}
    assert "differs by" in capsys.readouterr().out
