"""A loop that has been rolled up again, as the function that a compiled graph calls in its place."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from recurro.errors import InputError
from recurro.frontends.torch.lines import Line
from recurro.frontends.torch.scalars import NumberTensor
from recurro.frontends.torch.scans import CellLoop
from recurro.torch.backend.looping.body import Refusal, StepBody, reason_of
from recurro.torch.backend.looping.recording import STEPS, Input, RecordedLoop, record
from recurro.torch.backend.reading.layouts import Layout
from recurro.torch.backend.reports import report_left
from recurro.torch.cells.scanning import looped
from recurro.torch.running.eager import run


class Role(enum.Enum):
    CARRY, SEQUENCE, SHARED, CONSTANT = range(4)


class BodyInput(NamedTuple):
    """Where an input of the body comes from. `source` is a constant, or the position of an input."""

    role: Role
    source: Any
    layout: Layout = Layout()
    #: int or float, if it is a Python number that has become a tensor.
    number: type | None = None


class Output(NamedTuple):
    """An output of the body, by its position: of all steps in a layout, or without one of the last step."""

    position: int
    layout: Layout | None


class RolledLoop:
    """It takes the `inputs`, and gives the `outputs`. Whoever makes one adds those, and then records it."""

    def __init__(self, body: StepBody, steps: int, device: torch.device, line: Line) -> None:
        self.body, self.steps, self.device, self.line = body, steps, device, line
        self.inputs: list[Input] = []
        #: One for each input of the body, whose first outputs are the next values of its carries.
        self.bindings: list[BodyInput] = []
        self.outputs: list[Output] = []
        self._recordings: list[RecordedLoop] = []
        self._is_refused = self._has_run = False

    def record(self, shapes: Sequence[Sequence[int]]) -> RecordedLoop:
        self._recordings.append(record(self._results, self.inputs, shapes))
        return self._recordings[-1]

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if not self._is_refused:
            try:
                program, boundary, _ = self._recording_for(inputs)
                tensors = [x.contiguous() for x in inputs if type(x) is not int]
                results, self._has_run = boundary.outputs(run(program.key, boundary.inputs(tensors))), True
                return results
            except (InputError, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                if self._has_run and not isinstance(error, Refusal):
                    raise
                self._is_refused = True  # The first call compiles, which may find what recording did not.
                report_left(self.line, reason_of(error))
        return [y.contiguous() for y in self._results(inputs, looped)]

    def _recording_for(self, inputs: Sequence[Any]) -> RecordedLoop:
        for each in self._recordings:
            if not each.pinned or all(_shape_of(inputs[n])[axis] == size for n, axis, size in each.pinned):
                return each
        return self.record(list(map(_shape_of, inputs)))

    def _results(self, inputs: Sequence[Any], run_loop: Callable[[CellLoop], Any]) -> list[torch.Tensor]:
        carried, taken = (
            [n for n, x in enumerate(self.bindings) if x.role is role] for role in (Role.CARRY, Role.SEQUENCE)
        )
        given = [x.source if x.role is Role.CONSTANT else inputs[x.source] for x in self.bindings]
        yielded = list(dict.fromkeys(x.position for x in self.outputs if x.position not in carried))

        def step(current: list[torch.Tensor], state: list[torch.Tensor]) -> tuple[Any, Any]:
            own = list(given)
            for n, x in zip((*carried, *taken), (*state, *current[1:]), strict=True):
                own[n] = x
            results = self.body(
                [
                    NumberTensor(x, y.number) if y.number else x
                    for x, y in zip(own, self.bindings, strict=True)
                ]
            )
            return [results[n] for n in yielded], [results[n] for n in carried]

        # A `CellLoop` takes the length and the batch from its first sequence. This one has no batch.
        steps = next(
            x.shape[y.names.index(STEPS)]
            for x, y in zip(inputs, self.inputs, strict=True)
            if STEPS in y.names
        )
        sequences = [torch.zeros(steps, 0), *(self.bindings[n].layout.in_order(given[n]) for n in taken)]
        stacks, last = run_loop(CellLoop(step, sequences, [given[n] for n in carried]))

        def output(position: int, layout: Layout | None) -> torch.Tensor:
            if position in carried:
                return last[carried.index(position)]
            stack: torch.Tensor = stacks[yielded.index(position)]
            return stack[-1] if layout is None else layout.arranged(stack)

        return [output(*x) for x in self.outputs]


def _shape_of(x: Any) -> Sequence[int]:
    return (x,) if type(x) is int else tuple(x.shape)
