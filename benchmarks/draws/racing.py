"""Checks recurro's answer to a draw, and races it against the draw's peer."""

import contextlib
import importlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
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

#: A row under this speed-up is raced again, for more rounds.
CLOSE = 1.25
#: About how long the first race of a row may last, which leaves slow rows fewer rounds.
_SECONDS = 1.0
_DEFAULT_THREADS = torch.get_num_threads()


class NoPeerError(Exception):
    """The peer cannot run the draw, so there is nothing to compare with."""


def cpu_time(call: Call, count: int) -> float:
    start = time.process_time()
    for _ in range(count):
        call()
    return time.process_time() - start


def gpu_time(call: Call, count: int) -> float:
    """By the host's clock, so that the time to launch counts as it does for an eager user."""
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


@contextlib.contextmanager
def entrants(draw: Draw) -> Iterator[tuple[Callable[[], Entrant], Callable[[], Entrant], Problem]]:
    """What enters recurro, and what enters its peer."""
    problem = Problem(draw)
    torch.set_num_threads(draw.threads or _DEFAULT_THREADS)
    own, peer = partial(enter_torch, problem, replaced=True), partial(enter_torch, problem)
    with tempfile.TemporaryDirectory() as folder, torch.set_grad_enabled(bool(draw.training)):
        if draw.interface in ONNX_INTERFACES:
            path = Path(folder, "model.onnx")  # only a model that has a path is kept in the disk cache
            path.write_bytes(onnx_model(problem))
            own = partial(getattr(in_onnx, f"enter_{draw.interface}"), problem, path)
            if draw.peer == "onnxruntime":
                os.environ["ORT_DISABLE_TELEMETRY"] = "1"
                peer = partial(in_onnx.enter_session, problem, path, importlib.import_module(draw.peer))
        yield partial(enter_rnn, problem) if draw.interface == "rnn" else own, peer, problem


def warm(draw: Draw) -> None:
    """Leaves the draw's code in the disk cache. A failure is left for `score` to report."""
    with contextlib.suppress(Exception), entrants(draw) as (enter, _, _):
        enter().run()


def score(draw: Draw, rounds: int, timer: Timer) -> Score:
    with entrants(draw) as (enter_own, enter_peer, problem):
        try:
            peer = enter_peer()
            theirs = peer.results(peer.run())
        except Exception as failure:  # noqa: BLE001 - the peers' errors share no base class
            raise NoPeerError(failure_reason(failure)) from None
        exact = enter_torch(problem, exact=True) if draw.peer == "torch" else None
        own = enter_own()
        error = _checked_error(
            draw, own.results(own.run()), theirs, exact.results(exact.run()) if exact else theirs
        )
        del exact, theirs
        calls = {OWN: own.run, draw.peer: peer.run}
        seconds = 2 * sum(timer(call, 1) for call in calls.values())
        rounds = max(min(rounds, 3), min(rounds, int(_SECONDS / seconds)))
        result = race(calls, rounds=rounds, timer=timer, settle=draw.threads != 1)
        if result.speedup(OWN, draw.peer) < CLOSE:
            again = race(calls, rounds=2 * rounds, timer=timer, settle=draw.threads != 1)
            result = Race({name: result.samples[name] + again.samples[name] for name in calls})
    return Score(Outcome(result, {OWN: error}, {}))


def _checked_error(draw: Draw, ours: Sequence[Any], theirs: Sequence[Any], want: Sequence[Any]) -> float:
    """An error may pass the dtype's tolerance only if the peer's is as large, as in a chaotic recurrence."""
    tolerance = Tolerance(precision="tf32" if draw.device != "cpu" and draw.dtype == "float32" else None)
    errors = []
    # A stream or a pool gives no states, since it keeps them.
    for n, (own, peer, right) in enumerate(zip(ours, theirs, want, strict=False)):
        right = as_tensor(right).double()
        error, peers = (_distance(as_tensor(x).to(right), right) for x in (own, peer))
        limit = max(tolerance.limit(draw.dtype, right.abs().max().item()), 4 * peers)
        if not error <= limit or math.isinf(error):
            raise WrongAnswerError(f"result {n} differs by {error:.2g}, where {limit:.2g} is allowed")
        errors.append(error)
    return max(errors)


def _distance(got: Any, right: Any) -> float:
    return float((got - right).abs().max()) if got.shape == right.shape else math.inf
