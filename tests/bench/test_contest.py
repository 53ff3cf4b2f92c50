"""Only right answers are timed, and the peers really run the model."""

import importlib
from functools import partial

import numpy as np
import pytest

from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import Contestant, WrongAnswerError, contest
from recurro.bench.contestants import onnx_peers
from support.compare import assert_outputs_match
from support.layers import Layer


def contestant(seconds, answer=1.0):
    return Contestant(lambda: seconds, lambda: {"y": np.array(answer)})


def run_contest(own, peers):
    judge = partial(compare, want={"y": np.array(1.0)}, tolerance=Tolerance())
    return contest(own, peers, judge, rounds=3, timer=lambda call, count: call() * count)


def refuse():
    raise RuntimeError("no such\n  op")


def test_the_speedup_is_against_the_fastest_peer_that_is_right():
    peers = {
        "slow": lambda: contestant(8),
        "quick": lambda: contestant(6),
        "wrong": lambda: contestant(1, answer=3.0),
        "refusing": refuse,
        "absent": lambda: importlib.import_module("absent_runtime"),
    }
    result = run_contest(contestant(2), peers)
    assert (result.fastest_peer, result.speedup) == ("quick", 3)
    assert result.left_out == {
        "wrong": "output 'y' differs by 2, where 1.1e-10 is allowed",
        "refusing": "no such op",
        "absent": "absent_runtime is not installed",
    }


def test_without_peers_there_is_a_time_but_no_speedup():
    result = run_contest(contestant(2), {})
    assert (result.race.median("recurro"), result.speedup) == (2, None)


def test_a_wrong_answer_of_our_own_ends_the_contest():
    with pytest.raises(WrongAnswerError, match="'y' differs by 1"):
        run_contest(contestant(1, answer=2.0), {})


@pytest.mark.parametrize("peer", ["onnxruntime", "openvino"])
def test_a_peer_gives_right_and_fresh_outputs(peer):
    if not importlib.util.find_spec(peer):
        pytest.skip(f"{peer} is not installed")
    layer = Layer("LSTM", optional=("B", "initial_h", "initial_c"))
    feeds = layer.feeds(steps=4, batch=3)
    entered = onnx_peers(layer.model().SerializeToString(), feeds, threads=1)[peer]()
    first, second = entered.answer(), entered.answer()
    assert_outputs_match(first, layer.expected(feeds))
    assert not np.shares_memory(first["Y"], second["Y"])
