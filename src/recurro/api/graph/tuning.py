"""Times a graph's schedules and knobs on made-up buffers, and remembers the winner."""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from recurro.api.graph.built import BuiltGraph
from recurro.compiler.transfers import copied
from recurro.compiler.variants.strided import GraphVariants, shapes_for
from recurro.engines.schedule import Schedule
from recurro.errors import InputError, UnsupportedError
from recurro.frontends.graph.boundary import Terminal
from recurro.ir.dims import evaluate
from recurro.ir.dtype import Array
from recurro.ir.strides import span
from recurro.plan.cache import DiskCache, digest_of
from recurro.runtime.race import Call, race, wall_time

#: Two candidates take turns for this many rounds, in bursts of about this length.
_ROUNDS, _BURST_SECONDS = 5, 0.002
#: A challenger must be this much faster, so that noise does not unseat the cost model's choice.
_MARGIN = 0.97
#: A knob with more values than this is tried at its powers of two.
_MOST_VALUES = 5

Choice: TypeAlias = tuple[Schedule, dict[str, int]]
#: The winners of this process, for when the disk cache cannot keep them.
_winners: dict[str, tuple[str, dict[str, int]]] = {}


def tuned(
    identity: object,
    schedules: Sequence[Schedule],
    fixed: Mapping[str, int],
    build: Callable[[Choice], BuiltGraph],
) -> Choice:
    """Finds the fastest form of a graph, by racing its schedules and then each knob that is not `fixed`.

    `identity` names the graph and the machine, and is the key under which the winner is remembered.
    """
    key = digest_of("tuning", identity, [x.name for x in schedules], sorted(fixed.items()))
    cache = DiskCache()
    if key not in _winners and (entry := cache.get(key)) is not None:
        name, knobs = json.loads(bytes(entry.root))
        _winners[key] = name, knobs
    if key in _winners:
        name, knobs = _winners[key]
        return next(x for x in schedules if x.name == name), knobs

    best = _Best(build, (schedules[0], dict(fixed)))
    for schedule in schedules[1:]:
        best.challenge((schedule, dict(fixed)))
    for knob in best.choice[0].knobs:
        for value in knob.values if knob.name not in fixed else ():
            if value != knob.default and (len(knob.values) <= _MOST_VALUES or value.bit_count() <= 1):
                best.challenge((best.choice[0], best.choice[1] | {knob.name: value}))
    schedule, knobs = best.choice
    _winners[key] = schedule.name, knobs
    cache.put(key, lambda _: json.dumps(_winners[key]).encode())
    return best.choice


class _Best:
    """The fastest candidate so far. Each challenger is raced against it."""

    def __init__(self, build: Callable[[Choice], BuiltGraph], first: Choice) -> None:
        self._build, self.choice, self.built = build, first, build(first)
        self._buffers = _made_up(self.built._variants)
        self._tried = {self.built._first.code}

    def challenge(self, choice: Choice) -> None:
        try:
            built = self._build(choice)
        except UnsupportedError:  # Its knobs ask for a kernel that does not fit the device.
            return
        if built._first.code in self._tried:
            return
        self._tried.add(built._first.code)
        try:
            if _speedup(built, self.built, self._buffers) * _MARGIN > 1:
                self.choice, self.built = choice, built
        except InputError as error:
            raise InputError(f"tune: made-up buffers do not suit the graph: {error}") from None


def _speedup(challenger: BuiltGraph, holder: BuiltGraph, buffers: Mapping[int, Any]) -> float:
    graphs = {"challenger": challenger, "holder": holder}

    def timer(call: Call, count: int) -> float:
        """On a GPU a call only queues its work, so a burst lasts until that work is done."""
        return wall_time(call, count) + sum(wall_time(x.synchronize, 1) for x in graphs.values())

    calls = {name: functools.partial(x.execute, buffers) for name, x in graphs.items()}
    return race(calls, rounds=_ROUNDS, burst=_BURST_SECONDS, timer=timer).speedup("challenger", "holder")


def _made_up(variants: GraphVariants) -> dict[int, Any]:
    """Makes buffers to time with: small floats, lengths and offsets of whole rows, and else zeros."""
    translation, rng = variants.translation, np.random.default_rng(0)
    shapes = shapes_for(translation, translation.trial)
    compiled, sizes = variants.select(shapes)
    results = [tuple(evaluate(dim, sizes) for dim in x.shape) for x in compiled.executable.signature.outputs]
    ports = zip((*translation.inputs, *translation.outputs), (*shapes, *results), strict=True)
    terminals = {x: shape for x, shape in ports if isinstance(x, Terminal)}
    rows = {
        x.tensor.ragged_offsets: x.given[0] * (translation.trial[steps] if isinstance(steps, str) else steps)
        for x in terminals
        if x.given
        for steps in x.extents[1:]
    }
    buffers: dict[int, Any] = {}
    for x, shape in terminals.items():
        size = evaluate(span(shape, x.strides(shape)), {})
        memory: Array = np.full(size, translation.steps.get(x.tensor, 0))
        if x.dtype.is_float:
            memory = rng.uniform(0.01, 0.1, size)
        elif x.tensor in rows:
            memory = np.arange(size) // max(size // math.prod(shape), 1) * rows[x.tensor]
        assert x.tensor.uid is not None
        buffers[x.tensor.uid] = memory.astype(x.dtype.numpy)
    return {uid: copied(memory, variants.store.engines.gpu, None) for uid, memory in buffers.items()}
