"""Keeps the traces of one layer's cell, and finds the one that serves a call."""

import logging
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from recurro.bounded import with_item
from recurro.errors import InputError
from recurro.frontends.torch.cell import Arguments, Trace, trace_cell
from recurro.frontends.torch.effects.routes import Interrupted
from recurro.frontends.torch.free_numbers import bound_places
from recurro.frontends.torch.leftovers import Extra
from recurro.frontends.torch.nests import Nest, constants, count
from recurro.frontends.torch.rehearsal import CellCall, Rehearsal
from recurro.frontends.torch.script import Script
from recurro.frontends.torch.sketch import hint_of
from recurro.frontends.torch.survey import Repertoire, Survey
from recurro.torch.repeats import KeptTrace, Repeats
from recurro.torch.running.boundary import Boundary, keyed_source
from recurro.torch.running.programs import LayerProgram, program_for
from recurro.torch.running.sources import RELEASE
from recurro.torch.short_calls import ShortCalls

LOG = logging.getLogger("recurro")
_MAX_TRACES, _MAX_SERVED = 32, 1024
#: So many traces may differ only in their numbers before a warning says so.
_QUIET_TRACES = 3


class Traces:
    """A copy or a pickle of it is empty."""

    def __init__(self) -> None:
        #: The most recently used first.
        self.entries: list[KeptTrace] = []
        #: The program of the latest call that had one.
        self.program: LayerProgram | None = None
        self.repertoire = Repertoire()
        #: Why the latest call ran as a plain loop, if it did, and the reasons that have been logged.
        self.obstacle: str | None = None
        self.logged: set[str] = set()
        #: For each piece of code that `torch.compile` has made, the cell's tensors that no module names.
        self.loose: dict[str, list[torch.Tensor]] = {}
        self.repeats = Repeats()
        #: There are such calls only while the cell needs a rehearsal in each.
        self.short_calls: ShortCalls | None = None
        #: The forms of the calls whose first step was unlike the others, each with the reason.
        self.uneven: dict[Hashable, str] = {}
        #: Whether the cell has been given None for a state, and has returned that.
        self.is_stateless = False
        self._served: dict[tuple[Script, Arguments, tuple[Extra, ...]], KeptTrace] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Traces, ()

    def find(
        self, layer: Any, nest: Nest, tensors: Sequence[torch.Tensor], survey: Survey, steps: int
    ) -> tuple[KeptTrace, Rehearsal]:
        """`nest` holds (x, state, static, lengths). Symbolic sizes get the guards that the trace needs."""
        arguments = arguments_of(layer, nest, tensors)
        given = sum(arguments.counts[:3])
        kinds = tuple(zip(arguments.shapes[:given], arguments.dtypes, strict=False))
        flags = tuple([x.requires_grad for x in tensors[:given]])
        parameters = frozenset([n for n in range(given) if type(tensors[n]) is torch.nn.Parameter])
        step = CellCall(layer.cell, (tuple, None, nest[2][:3]), kinds, flags, tensors[0].device, parameters)
        if not self.repertoire.scripts_for(step):
            self._prepare(step, arguments, tensors)
        chosen = survey.run(step, steps)
        extras = survey.leftovers.extras
        if arguments.counts[3] and any(x.place is not None for x in extras):
            raise Interrupted(
                "a tensor that passes from step to step in an attribute, in a call with lengths"
            )
        if arguments.counts[3] and not survey.leftovers.have_rows(arguments.shapes[0][0]):
            raise Interrupted("a tensor without a batch axis that the cell keeps, in a call with lengths")
        entry = self._served.get(key := (chosen.script, arguments, extras))
        if entry is None:
            entry = self._entry_for(chosen, survey.is_pure, arguments, tensors, extras)
            self._served = with_item(self._served, key, entry, _MAX_SERVED)
        if any(type(x) is not torch.Tensor for x in tensors):
            is_accepted = _accepts(entry.trace, tensors)
            assert is_accepted
        self.use(entry)
        return entry, chosen

    def use(self, entry: KeptTrace) -> None:
        """Hears that this trace serves the latest call."""
        self.obstacle, self.program = None, entry.program
        if not self.entries or entry is not self.entries[0]:
            self.entries = [entry, *(x for x in self.entries if x is not entry)][:_MAX_TRACES]

    def _prepare(self, step: CellCall, arguments: Arguments, tensors: Sequence[torch.Tensor]) -> None:
        """For new sizes, the traces that have them free tell the scripts to expect."""
        if any(isinstance(x, np.ndarray) for x in constants(step.nest)):
            raise InputError("x and static: expected tensors, got a NumPy array")
        for entry in reversed(self._accepting(arguments, tensors)):
            if entry.trace.step_dtypes == tuple(dtype for _, dtype in step.kinds):
                self.repertoire.add(step, entry.trace.script_for(arguments))

    def _entry_for(
        self,
        chosen: Rehearsal,
        is_pure: bool,
        arguments: Arguments,
        tensors: Sequence[torch.Tensor],
        extras: tuple[Extra, ...],
    ) -> KeptTrace:
        for entry in self._accepting(arguments, tensors):
            if entry.trace.extras == extras and entry.trace.script_for(arguments).says_the_same_as(
                chosen.script
            ):
                return entry
        self._warn_of_numbers(chosen.exact_script, arguments)
        trace = trace_cell(chosen, is_pure, arguments, self._varying(arguments), extras)
        program = program_for(f"{trace.identity} {RELEASE}", lambda _: keyed_source(trace.source))
        return KeptTrace(trace, program, Boundary.of(trace.source, trace.input_dtypes, trace.output_dtypes))

    def _warn_of_numbers(self, script: Script, arguments: Arguments) -> None:
        known = [x.trace.script_for(arguments) for x in self.entries if x.trace.arguments == arguments]
        if len(changes := [places for x in known if (places := bound_places(x, script))]) >= _QUIET_TRACES:
            line = str(script.calls[changes[0][0][0]].line)
            if line not in self.logged:
                self.logged.add(line)
                LOG.warning("recurro: a Recurrent compiles again for each new number at %s", line)

    def _accepting(self, arguments: Arguments, tensors: Sequence[torch.Tensor]) -> list[KeptTrace]:
        alike = (x for x in self.entries if x.trace.arguments[:-1] == arguments[:-1])
        return [x for x in alike if _accepts(x.trace, tensors)]

    def _varying(self, arguments: Arguments) -> frozenset[tuple[int, int]]:
        """The sizes that have changed, and not just with the batch, as an attention's length does."""
        return frozenset(
            (n, axis)
            for before in (entry.trace.arguments for entry in self.entries)
            if before.counts == arguments.counts
            and list(map(len, before.shapes)) == list(map(len, arguments.shapes))
            for n, shapes in enumerate(zip(before.shapes, arguments.shapes, strict=True))
            for axis, pair in enumerate(zip(*shapes, strict=True))
            if pair[0] != pair[1] and pair != (before.shapes[0][0], arguments.shapes[0][0])
        )


def arguments_of(layer: Any, nest: Nest, tensors: Sequence[torch.Tensor]) -> Arguments:
    counts, time = tuple(map(count, nest[2])), int(layer.batch_first)
    shapes = [tuple(x.shape if type(x) is torch.Tensor else map(hint_of, x.shape)) for x in tensors]
    sequences = shapes[: counts[0]]
    if any(shape[time : time + 1] != shapes[0][time : time + 1] for shape in sequences):
        raise InputError(f"x: expected sequences of one length, got shapes {list(map(list, sequences))}")
    shapes[: counts[0]] = [shape[:time] + shape[time + 1 :] for shape in sequences]
    dtypes = tuple([x.dtype for x in tensors])
    return Arguments(
        counts, dtypes, layer.reverse, layer.batch_first, torch.get_default_dtype(), tuple(shapes)
    )


def _accepts(trace: Trace, tensors: Sequence[torch.Tensor]) -> bool:
    free: dict[str, Any] = {}
    for dims, tensor in zip(trace.shapes, tensors, strict=True):
        if len(dims) != tensor.ndim:
            return False
        for dim, size in zip(dims, tensor.shape, strict=True):
            if size != (dim if isinstance(dim, int) else free.setdefault(dim, size)):
                return False
    return all(size >= 2 or name == "T" for name, size in free.items())
