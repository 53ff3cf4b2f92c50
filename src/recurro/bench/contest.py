"""Checks every contestant's answer, then races recurro against the peers that were right."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from recurro.bench.agreement import Difference
from recurro.runtime.race import ROUNDS, Call, Race, Timer, race, wall_time

OWN = "recurro"

Outputs = Mapping[str, Any]
Judge = Callable[[Outputs], list[Difference]]


class WrongAnswerError(Exception):
    """recurro's own answer is wrong, so there is nothing to time."""


@dataclass(frozen=True)
class Contestant:
    call: Call  # what is timed: the runtime's public call, with nothing around it
    answer: Callable[[], Outputs]  # the same call, with its outputs named


@dataclass(frozen=True)
class Outcome:
    race: Race
    errors: Mapping[str, float]  # each finisher's largest difference from the right answer
    left_out: Mapping[str, str]  # the reason, for each peer that did not race

    @property
    def fastest_peer(self) -> str | None:
        return self.race.fastest(name for name in self.race.samples if name != OWN)

    @property
    def speedup(self) -> float | None:
        return self.race.speedup(OWN, over=self.fastest_peer) if self.fastest_peer else None


def contest(
    own: Contestant,
    peers: Mapping[str, Callable[[], Contestant]],
    judge: Judge,
    *,
    rounds: int = ROUNDS,
    threads: int = 1,
    timer: Timer = wall_time,
) -> Outcome:
    """A peer that is not installed, refuses the model or answers wrongly is left out, with the reason."""
    errors = {OWN: _checked_error(own, judge)}
    finishers, left_out = {OWN: own}, {}
    for name, enter in peers.items():
        try:
            peer = enter()
            errors[name] = _checked_error(peer, judge)
            finishers[name] = peer
        except Exception as failure:  # noqa: BLE001 - the peers' errors share no base class
            left_out[name] = failure_reason(failure)
    calls = {name: finisher.call for name, finisher in finishers.items()}
    return Outcome(race(calls, rounds=rounds, timer=timer, settle=threads > 1), errors, left_out)


def failure_reason(failure: Exception) -> str:
    """A peer's error on one line."""
    if isinstance(failure, ModuleNotFoundError):
        return f"{failure.name} is not installed"
    return " ".join(str(failure).split()) or type(failure).__name__


def _checked_error(contestant: Contestant, judge: Judge) -> float:
    differences = judge(contestant.answer())
    for difference in differences:
        if not difference.ok:
            raise WrongAnswerError(str(difference))
    return max((difference.error for difference in differences), default=0.0)
