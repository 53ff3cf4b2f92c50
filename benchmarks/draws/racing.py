"""Checks recurro's answer to a draw, and races it against the draw's peer."""

import importlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from draws import in_onnx
from draws.draw import ONNX_INTERFACES, Draw
from draws.in_rnn import enter_rnn
from draws.in_torch import enter_torch
from draws.onnx_file import onnx_model
from draws.problem import Entrant, Problem, as_tensor
from harness.scoreboard import Score
from recurro.bench.agreement import Tolerance
from recurro.bench.contest import OWN, Outcome, WrongAnswerError, failure_reason
from recurro.runtime.race import Call, Race, Timer, race

#: A row under the first speed-up is raced again. A slow one over the second is timed only once.
_CLOSE, _CLEAR = 1.25, 4
#: About how long the first race of a row may last, which leaves slow rows fewer rounds.
_SECONDS, _FEWEST_ROUNDS = 1.0, 3
#: Rounding may put a ReLU's input on either side of 0 if it is this near, and so change the gradients.
_KINK = 2e-7
_DEFAULT_THREADS = torch.get_num_threads()


class NoPeerError(Exception):
    """The peer cannot run the draw, so there is nothing to compare with."""


def cpu_time(call: Call, count: int) -> float:
    start = time.process_time()
    for _ in range(count):
        call()
    return time.process_time() - start


class Heat:
    """A draw that is ready to be timed. Making it compiles, and checks recurro's answer."""

    def __init__(self, draw: Draw) -> None:
        self._draw, problem = draw, Problem(draw)
        with tempfile.TemporaryDirectory() as folder, settings_of(draw):
            enter_own, enter_peer = entries(problem, Path(folder))
            try:
                peer = enter_peer()
                want = theirs = peer.results(peer.run())
            except Exception as failure:  # noqa: BLE001 - the peers' errors share no base class
                raise NoPeerError(failure_reason(failure)) from None
            if draw.peer == "torch":
                exact = enter_torch(problem, exact=True)
                want = exact.results(exact.run())
            own, nudges = enter_own(), (-_KINK, _KINK) if draw.cell == "rnn-relu" and draw.training else ()
            sides = (enter_torch(problem, exact=True, nudge=x) for x in nudges)
            others = [theirs, *(side.results(side.run()) for side in sides)]
            self._error = _checked_error(draw, own.results(own.run()), others, want)
        self._calls = {OWN: own.run, draw.peer: peer.run}

    def score(self, rounds: int, timer: Timer) -> Score:
        calls, peer, settle = self._calls, self._draw.peer, self._draw.threads != 1
        with settings_of(self._draw):
            result = Race({name: [timer(call, 1)] for name, call in calls.items()})
            seconds = 2 * sum(map(result.median, calls))
            if seconds * _FEWEST_ROUNDS < _SECONDS or result.speedup(OWN, peer) < _CLEAR:
                rounds = min(rounds, max(_FEWEST_ROUNDS, int(_SECONDS / seconds)))
                result = race(calls, rounds=rounds, timer=timer, settle=settle)
            if result.speedup(OWN, peer) < _CLOSE:
                again = race(calls, rounds=2 * rounds, timer=timer, settle=settle)
                result = Race({name: result.samples[name] + again.samples[name] for name in calls})
        return Score(Outcome(result, {OWN: self._error}, {}))


def settings_of(draw: Draw) -> Any:
    """Sets torch's threads, and gives the context that sets whether it records gradients."""
    torch.set_num_threads(draw.threads or _DEFAULT_THREADS)
    return torch.set_grad_enabled(bool(draw.training))


def entries(problem: Problem, folder: Path) -> tuple[Callable[[], Entrant], Callable[[], Entrant]]:
    """What enters recurro, and what enters its peer. An ONNX file is written into `folder`."""
    draw, in_torch, path = problem.draw, partial(enter_torch, problem), folder / "model.onnx"
    if draw.interface not in ONNX_INTERFACES:
        return partial(enter_rnn, problem) if draw.interface == "rnn" else partial(
            in_torch, replaced=True
        ), in_torch
    path.write_bytes(onnx_model(problem))
    own = partial(getattr(in_onnx, f"enter_{draw.interface}"), problem, path)
    if draw.peer == "torch":
        return own, in_torch
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return own, partial(in_onnx.enter_session, problem, path, importlib.import_module(draw.peer))


def _checked_error(
    draw: Draw, ours: Sequence[Any], others: Sequence[Sequence[Any]], want: Sequence[Any]
) -> float:
    """An error may pass the dtype's tolerance only if another answer's is as large, as the peer's is in a
    chaotic recurrence."""
    tolerance = Tolerance(precision="tf32" if draw.device != "cpu" and draw.dtype == "float32" else None)
    errors = []
    # A stream or a pool gives no states, since it keeps them.
    for n, (own, right, *theirs) in enumerate(zip(ours, want, *others, strict=False)):
        right = as_tensor(right).double()
        error, *peers = (_distance(as_tensor(x).to(right), right) for x in (own, *theirs))
        limit = max(tolerance.limit(draw.dtype, right.abs().max().item()), 4 * max(peers))
        if not error <= limit or math.isinf(error):
            raise WrongAnswerError(f"result {n} differs by {error:.2g}, where {limit:.2g} is allowed")
        errors.append(error)
    return max(errors)


def _distance(got: Any, right: Any) -> float:
    return float((got - right).abs().max()) if got.shape == right.shape else math.inf
