"""Trainable layers find their code in the disk cache, as models do."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import recurro
from recurro.api.rnn import rnn as module
from recurro.compiler import pipeline
from recurro.passes.differentiate import halves
from recurro.passes.differentiate.saving import saved_values
from support.forking import exit_code_of_fork_while_compiling
from support.rnn_calls import Call, leaves

TRAINING = """
import hashlib, torch, recurro.torch
class Cell(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = torch.nn.Linear(12, 12)
    def forward(self, x, h):
        z, n = self.gates(torch.cat([x, h], -1)).chunk(2, -1)
        h = torch.lerp(h, n.tanh(), z.sigmoid() * %s)
        return h, h
torch.manual_seed(0)
x, gru, own = torch.randn(7, 3, 6), recurro.torch.GRU(6, 6), recurro.torch.Recurrent(Cell())
own(gru(x)[0], torch.zeros(3, 6))[0].sum().backward()
gradients = torch.cat([w.grad.ravel() for layer in (gru, own) for w in layer.parameters()])
print(hashlib.sha256(gradients.numpy().tobytes()).hexdigest())
"""
FORKING = """
import os, signal, threading, torch, recurro.torch
from recurro.compiler.training.trainable import Trainable
torch.set_num_threads(1)
layer, x, unread = recurro.torch.RNN(2, 2), torch.ones(3, 2, 2), Trainable.unread
arrived, forked = threading.Event(), threading.Event()
def held_up(*arguments):
    arrived.set()
    forked.wait()
    return unread(*arguments)
Trainable.unread = held_up
threading.Thread(target=layer, args=(x,)).start()
arrived.wait()
child = os.fork()
Trainable.unread = unread
if not child:
    signal.alarm(60)
    layer(x)
    os._exit(0)
forked.set()
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture
def restart(cache, monkeypatch, capsys):
    """Forgets the code in memory, and gives what was printed of the passes since the last restart."""
    monkeypatch.setenv("RECURRO_DEBUG", "1")

    def forget():
        module._passes.cache_clear()
        return capsys.readouterr().err

    forget()
    yield forget
    forget()


@pytest.mark.parametrize(
    "any_device", ["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_a_second_start_runs_no_pass_and_gives_the_same_bits(restart, any_device):
    call = Call.of(recurro.RNN("lstm", 4, 8, device=any_device), ragged=True)
    first = call.trained()
    assert " kernels, " in restart()
    second = call.trained()
    assert " ms" not in restart()
    call.assert_close(second, call.expected())
    for a, b in zip(leaves(first), leaves(second), strict=True):
        np.testing.assert_array_equal(a, b)


def test_a_start_with_another_length_generates_no_code(restart):
    rnn = recurro.RNN("gru", 4, 8)
    Call.of(rnn, steps=5).trained()
    restart()
    call = Call.of(rnn, steps=9)
    call.assert_close(call.trained(), call.expected())
    assert " kernels, " not in restart()


def test_a_new_backward_pass_reads_what_a_cached_forward_pass_saved(restart):
    call = Call.of(recurro.RNN("lstm", 4, 8, layers=2))
    call.rnn.forward(call.rnn.pack(call.weights), call.x, call.state, None, call.workspace())
    restart()
    call.assert_close(call.trained(), call.expected())
    assert restart().count(" kernels, ") == 1


@pytest.mark.parametrize("other", [{"activation": "relu"}, {"direction": "r2l"}, {"recompute_gates": True}])
def test_layers_that_differ_in_one_option_share_no_code(restart, other):
    Call.of(recurro.RNN("rnn", 4, 8)).trained()
    restart()
    call = Call.of(recurro.RNN("rnn", 4, 8, **other))
    call.assert_close(call.trained(), call.expected())
    assert "found in the cache" not in restart()


def test_a_new_length_that_has_code_leaves_the_heap_alone(restart, monkeypatch):
    rnn, trims = recurro.RNN("gru", 4, 8), []
    Call.of(rnn, steps=5).trained()
    call = Call.of(rnn, steps=9)
    packed = rnn.pack(call.weights)
    rnn.forward(packed, call.x[:5], call.state, None, call.workspace())
    monkeypatch.setattr("recurro.runtime.locks.trim_heap", lambda: trims.append(None))
    rnn.forward(packed, call.x, call.state, None, call.workspace())
    assert not trims


def test_a_pass_that_chooses_by_the_length_gets_its_own_code_whatever_the_cache_holds(restart, monkeypatch):
    def pad_if_long(graph, guards):
        spare = graph.nodes[-1].copied({x: x for x in graph.nodes[-1].operands})
        return replace(graph, nodes=(*graph.nodes, spare)) if max(guards.hints.values()) > 5 else graph

    monkeypatch.setitem(pipeline.GRAPH_PASSES, "combine", pad_if_long)
    rnn = recurro.RNN("rnn", 4, 8)
    Call.of(rnn, steps=5).trained()
    restart()
    call = Call.of(rnn, steps=9)
    call.assert_close(call.trained(), call.expected())
    assert " kernels, " in restart()


def test_numpys_print_options_do_not_change_the_digest_of_a_forward_pass(restart):
    call = Call.of(recurro.RNN("rnn", 4, 8, test_scales=[0.12345678]))
    call.rnn.forward(call.rnn.pack(call.weights), call.x, call.state, None, call.workspace())
    restart()
    with np.printoptions(legacy="1.13"):
        call.assert_close(call.trained(), call.expected())


def test_a_cached_forward_pass_never_meets_a_backward_pass_that_reads_other_values(restart, monkeypatch):
    call = Call.of(recurro.RNN("lstm", 4, 8))
    call.rnn.forward(call.rnn.pack(call.weights), call.x, call.state, None, call.workspace())
    restart()
    monkeypatch.setattr(halves, "saved_values", lambda *given: saved_values(*given)[::-1])
    with pytest.raises(recurro.RecurroError, match="delete the cache's folder"):
        call.trained()


def test_a_layers_weights_stay_out_of_the_cache(restart, cache):
    call = Call.of(recurro.RNN("gru", 4, 8))
    call.weights = {name: np.full_like(x, 0.1234) for name, x in call.weights.items()}
    call.trained()
    files = [path.read_bytes() for path in cache.rglob("*") if path.is_file()]
    assert files
    assert not any(np.float32(0.1234).tobytes() in data for data in files)


@pytest.mark.slow
def test_a_second_process_of_torch_compiles_nothing_until_its_cell_changes(cache):
    def train(scale, seed):
        settings = os.environ | {"RECURRO_DEBUG": "1", "PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", TRAINING % scale]
        done = subprocess.run(command, env=settings, capture_output=True, text=True, check=True)
        return done.stdout, done.stderr.count(" kernels, ")

    (first, _), second, (changed, compiled) = train("1.0", "1"), train("1.0", "2"), train("0.5", "3")
    assert second == (first, 0)
    assert (changed != first, compiled) == (True, 2)


@pytest.mark.slow
def test_a_child_that_is_forked_while_a_torch_layer_builds_its_backward_pass_can_train():
    subprocess.run([sys.executable, "-c", FORKING], check=True)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_is_forked_while_a_layer_compiles_can_train_it(monkeypatch):
    def in_child():
        call.assert_close(call.trained(), expected)

    module._passes.cache_clear()
    call = Call.of(recurro.RNN("gru", 3, 5, threads=1))
    expected = call.expected()
    assert exit_code_of_fork_while_compiling(monkeypatch, call.trained, in_child) == 0
