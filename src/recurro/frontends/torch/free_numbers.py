"""Leaves places in a script free for the Python numbers that change from call to call.

A trace of such a script takes those numbers as one more input.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from recurro.frontends.torch.recorder import unrecorded_calls
from recurro.frontends.torch.scalars import NumberTensor, takes_scalar
from recurro.frontends.torch.script import FREE, Code, Key, Place, Script, decoded


def fits(known: Key, given: Key) -> bool:
    """Whether the call is the known one, with some numbers in its free places."""
    if known == given:
        return True
    differing = _differing(known, given)
    return differing is not None and all(
        known.code_at(at)[0] == FREE and _may_be_free(given, at) for at in differing
    )


def _changing_places(known: Script, given: Script) -> list[Place] | None:
    """Those that are free in either script or have other numbers. It is None if anything else differs."""
    if known.returned != given.returned or len(known.calls) != len(given.calls):
        return None
    places = dict.fromkeys(known.free)
    for n, (a, b) in enumerate(zip(known.calls, given.calls, strict=True)):
        if a.result != b.result or (differing := _differing(a.key, b.key)) is None:
            return None
        places |= dict.fromkeys((n, at) for at in differing)
    return list(places)


def generalised(given: Script, known: Iterable[Script]) -> Script:
    """A script that serves this one's numbers and those of a known one, or else itself."""
    for script in known:
        places = _changing_places(script, given)
        if places and all(_may_be_free(given.calls[n].key, at) for n, at in places):
            return script if set(places) == set(script.free) else freed(given, places)
    return given


def bound_places(known: Script, given: Script) -> list[Place]:
    """Where the scripts differ only in numbers, the places of those for which no tensor can stand."""
    places = _changing_places(known, given) or ()
    return [(n, at) for n, at in places if not _may_be_free(given.calls[n].key, at)]


def freed(script: Script, places: Sequence[Place]) -> Script:
    return _replaced(script, {(n, at): (FREE, _kind(script.calls[n].key.code_at(at))) for n, at in places})


def numbers_at(places: Sequence[Place], keys: Mapping[int, Key] | Sequence[Key]) -> tuple[Code, ...]:
    """Their codes, in the calls as they were made."""
    return tuple([keys[n].code_at(at) for n, at in places])


def filled(script: Script, numbers: Sequence[Code]) -> Script:
    return _replaced(script, dict(zip(script.free, numbers, strict=True)))


def reading(script: Script, vector: torch.Tensor) -> Script:
    """The script to trace, whose numbers are the elements of a tensor."""
    kinds = [script.calls[n].key.code_at(at)[1] for n, at in script.free]
    return filled(script, [(object, NumberTensor(vector[n], kind)) for n, kind in enumerate(kinds)])


def vector_of(numbers: Sequence[Code], device: torch.device) -> torch.Tensor:
    """A real tensor, whatever modes are on. A copy from the host would wait for a GPU, unlike a fill."""
    values = [decoded(code, id) for code in numbers]
    with unrecorded_calls(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
        if device.type == "cpu":
            return torch.tensor(values, dtype=torch.float64, device=device)
        made = {x: torch.full((1,), decoded(x, id), dtype=torch.float64, device=device) for x in set(numbers)}
        return torch.cat([made[x] for x in numbers])


def _differing(a: Key, b: Key) -> list[int | str] | None:
    """The places where both have numbers of one kind, but not the same, or None if anything else differs."""
    if a == b:
        return []
    if a.function != b.function or a[3:] != b[3:] or a.places() != b.places():
        return None
    places = [at for at in a.places() if a.code_at(at) != b.code_at(at)]
    kinds = [(_kind(a.code_at(at)), _kind(b.code_at(at))) for at in places]
    return places if all(x is y is not None for x, y in kinds) else None


def _kind(code: Code) -> Any:
    """int or float for a number or a free place, and else None."""
    kind = None if type(code) is int else code[1] if code[0] == FREE else code[0]
    return kind if kind in (int, float) else None


def _may_be_free(key: Key, at: int | str) -> bool:
    return takes_scalar(key.function, at, decoded(key.code_at(at), id), [name for name, _ in key.kwargs])


def _replaced(script: Script, codes: Mapping[Place, Code]) -> Script:
    if not codes:
        return script
    calls = list(script.calls)
    for n in {n for n, _ in codes}:
        key = calls[n].key
        args = tuple(codes.get((n, at), x) for at, x in enumerate(key.args))
        kwargs = tuple((at, codes.get((n, at), x)) for at, x in key.kwargs)
        calls[n] = calls[n]._replace(key=key._replace(args=args, kwargs=kwargs))
    return Script(tuple(calls), script.returned)
