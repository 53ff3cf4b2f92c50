"""Spares a call of a `Recurrent` its rehearsal, if nothing that the cell can read has changed since one."""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from recurro.bounded import with_item
from recurro.frontends.torch.cell import Arguments, Trace
from recurro.frontends.torch.effects.footprint import (
    Codes,
    FootprintTest,
    UnboundedError,
    codes_of,
    footprint_test,
)
from recurro.frontends.torch.free_numbers import vector_of
from recurro.frontends.torch.internals import is_in_forward_mode
from recurro.frontends.torch.leftovers import KeptValues
from recurro.frontends.torch.nests import Nest, flatten
from recurro.frontends.torch.precedents import Precedent
from recurro.frontends.torch.rehearsal import Rehearsal
from recurro.frontends.torch.script import Code, autocast_of
from recurro.frontends.torch.survey import Survey
from recurro.torch.running.boundary import Boundary
from recurro.torch.running.programs import LayerProgram
from recurro.torch.running.tensors import types_of

_MAX_REPEATS, _MAX_FORMS = 8, 1024
#: A close look at a cell costs as much as dozens of rehearsals. Where looks have not helped, the rehearsals
#: between two of them double up to this many.
_LONGEST_WAIT = 1024
#: So many close looks in a row get a footprint each, before only some do.
_EAGER_FOOTPRINTS = 8
#: The dtypes of a state settle within this many steps.
SETTLING_STEPS = 4


@dataclass(frozen=True)
class KeptTrace:
    trace: Trace
    program: LayerProgram
    boundary: Boundary
    #: Once it has been asked for, the program for rows that lie end to end, or None if there is none.
    packed: list[LayerProgram | None] = field(default_factory=list)
    #: Whether that program compiles, by the inputs that get gradients and their device.
    fits: dict[Hashable, bool] = field(default_factory=dict)


@dataclass(eq=False)
class KnownCall:
    """While its `test` passes, the trace serves the calls that have one of the `forms`."""

    entry: KeptTrace
    test: FootprintTest
    #: The code that the test covers.
    codes: Codes
    device: str
    leftovers: KeptValues
    #: The input with the script's numbers, if it has any.
    numbers: list[torch.Tensor]
    #: Each with the types of the tensors that the cell held.
    forms: dict[Hashable, Any] = field(default_factory=dict)
    precedents: dict[Hashable, Precedent] = field(default_factory=dict)
    #: It names the calls for `run_again`, whose table must not keep the cell alive.
    token: object = field(default_factory=object)

    def with_numbers(self, inputs: list[torch.Tensor], numbers: list[torch.Tensor]) -> list[torch.Tensor]:
        """The trace's inputs, from those that the test gives."""
        if not numbers:
            return inputs
        trace = self.entry.trace
        at = len(trace.shapes) + trace.places.index(max(trace.places))
        return [*inputs[:at], *numbers, *inputs[at:]]

    def finds(self, cell: Any, given: Any, held: list[torch.Tensor]) -> bool:
        """Whether the test passes, and comes by these very tensors."""
        inputs = self.test(cell, given)
        return inputs is not None and all(map(operator.is_, reversed(inputs), reversed(held)))


class Repeats:
    """What close looks at one layer's cell have shown about its later calls."""

    def __init__(self) -> None:
        #: The most recently used first.
        self.known: list[KnownCall] = []
        self._misses: dict[Hashable, int] = {}
        self._numbers: tuple[Code, ...] = ()
        #: The close looks since a known call was last found.
        self._unserved = 0

    def find(self, cell: Any, given: Any, form: Hashable) -> tuple[KnownCall, list[torch.Tensor]] | None:
        """The known call that serves a call, and the inputs of its program."""
        for repeat in self.known:
            held = repeat.forms.get(form)
            inputs = None if held is None else repeat.test(cell, given)
            if held is not None and inputs and types_of(inputs[len(inputs) - len(held) :]) == held:
                self._prefer(repeat)
                self._unserved = 0
                return repeat, repeat.with_numbers(inputs, repeat.numbers)
        return None

    def find_renumbered(
        self, cell: Any, given: Any, nest: Nest, form: Hashable
    ) -> tuple[KnownCall, list[torch.Tensor]] | None:
        """As `find`, for a cell with slots that has changed only in its numbers."""
        for repeat in self.known:
            precedent, held = repeat.precedents.get(form), repeat.forms.get(form)
            inputs = None if precedent is None else repeat.test(cell, given, any_floats=True)
            if (
                precedent is None
                or held is None
                or not inputs
                or types_of(inputs[len(inputs) - len(held) :]) != held
            ):
                continue
            if (numbers := precedent.numbers(cell, (tuple, None, nest[2][:3]))) is not None:
                self._hear(form, numbers)
                self._unserved = 0
                return repeat, repeat.with_numbers(inputs, [vector_of(numbers, inputs[0].device)])
        return None

    def wants_a_look(self, form: Hashable) -> bool:
        """Counts a call that no known one serves, and tells whether its survey should be a careful one."""
        if form is None:
            return False
        count = self._misses.get(form, 0) + 1
        if count == 1:
            self._misses = with_item(self._misses, form, count, _MAX_FORMS)
        self._misses[form] = count
        return (count > 1 and count.bit_count() == 1) or (count > 0 and count % _LONGEST_WAIT == 0)

    def note(
        self,
        cell: Any,
        given: Any,
        form: Hashable,
        survey: Survey,
        entry: KeptTrace,
        chosen: Rehearsal,
        looks: bool,
    ) -> KnownCall | None:
        """Hears of a rehearsed call, and gives what is then known of those like it, if anything."""
        self._hear(form, chosen.numbers)
        if form is None or not survey.has_seen_all:
            return None
        # Every survey of a cell with slots is a close look, but a footprint costs as much again.
        self._unserved += 1
        if not looks and self._unserved > _EAGER_FOOTPRINTS and self._unserved.bit_count() > 1:
            return None
        held = [chosen.held[n] for n in entry.trace.places if n < len(chosen.held)]
        codes = codes_of(survey.routes)
        device = survey.rehearsals[0].step.device.type
        alike = (
            x
            for x in self.known
            if x.entry is entry and x.device == device and x.leftovers.is_like(survey.leftovers)
        )
        repeat = next(
            (x for x in alike if x.codes.keys() >= codes.keys() and x.finds(cell, given, held)), None
        )
        if repeat is None:
            called = [call.key.function for x in survey.rehearsals for call in x.script.calls]
            try:
                test = footprint_test(
                    cell, flatten(given, []), held, survey.routes, called, survey.leftovers.present()
                )
            except UnboundedError:
                return None
            repeat = KnownCall(
                entry, test, codes, device, survey.leftovers, chosen.operands[len(chosen.held) :]
            )
            if not repeat.finds(cell, given, held):
                return None
        repeat.forms = with_item(repeat.forms, form, types_of(held), _MAX_FORMS)
        if (precedent := Precedent.of(survey)) is not None:
            repeat.precedents = with_item(repeat.precedents, form, precedent, _MAX_FORMS)
        self._prefer(repeat)
        return repeat

    def _hear(self, form: Hashable, numbers: tuple[Code, ...]) -> None:
        """A close look is of no use while the numbers change, and is due as soon as they stay."""
        if numbers != self._numbers:
            self._numbers = numbers
            self._misses = with_item(self._misses, form, -1, _MAX_FORMS)

    def _prefer(self, repeat: KnownCall) -> None:
        self.known = [repeat, *(x for x in self.known if x is not repeat)][:_MAX_REPEATS]


def form_of(arguments: Arguments, tensors: Sequence[torch.Tensor], batch_first: bool) -> Hashable:
    """All that decides what a cell does beside its footprint, or None for tensors that are not real."""
    device, kinds = tensors[0].device, tuple(map(type, tensors))
    if device.type not in ("cpu", "cuda") or not {torch.Tensor, torch.nn.Parameter}.issuperset(kinds):
        return None
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_of(device.type)
    steps = min(tensors[0].shape[batch_first], SETTLING_STEPS)
    return arguments, kinds, device, steps, modes, torch.get_autocast_dtype(device.type), is_in_forward_mode()
