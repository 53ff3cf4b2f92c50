"""The layer that runs a cell of the user's own."""

import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo.comptime import comptime
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.rnn import PackedSequence

from recurro.api.arrays import require_flag
from recurro.compiler.segments.report import Explanation, NodeEntry, RecurrenceEntry
from recurro.errors import InputError, out_of_range
from recurro.frontends.torch import internals
from recurro.frontends.torch.effects.routes import Interrupted
from recurro.frontends.torch.exported import record_checked, taken_back
from recurro.frontends.torch.nests import Nest, flatten, overwritten, rebuild, replacing, tensors_in
from recurro.frontends.torch.parametrizations import parametrized
from recurro.frontends.torch.recorder import active, is_exporting
from recurro.frontends.torch.rehearsal import Rehearsal
from recurro.frontends.torch.scans import CellLoop, require_tensors
from recurro.frontends.torch.sketch import hint_of
from recurro.frontends.torch.standard import initial_state
from recurro.frontends.torch.survey import Survey
from recurro.torch.compiling import EAGER, UNROLLED, compiled_calls, trace_for_dynamo, traced_for_dynamo
from recurro.torch.eager import run, run_again
from recurro.torch.keeping import fill_kept, leaving_copiable, take_back
from recurro.torch.layers import GRU, LSTM, RNN
from recurro.torch.packing import padded
from recurro.torch.repeats import KeptTrace, Repeat, form_of
from recurro.torch.scanning import looped, scanned
from recurro.torch.short_calls import ShortCalls
from recurro.torch.traces import Traces, arguments_of

LOG = logging.getLogger("recurro")


class Recurrent(torch.nn.Module):
    """Runs `cell(x_t, state, *static) -> (y_t, state)` along a sequence, compiled forward and backward.

    Each call checks whether anything that the cell reads has changed, and if so traces it again.
    A cell with side effects runs as a plain loop.
    """

    def __init__(self, cell: Callable[..., Any], *, reverse: bool = False, batch_first: bool = False) -> None:
        super().__init__()
        if not callable(cell) or isinstance(cell, type):
            got = f"the class {cell.__name__} itself" if isinstance(cell, type) else type(cell).__name__
            raise InputError(f"cell: expected a module or a function, got {got}")
        if type(cell) in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN, LSTM, GRU, RNN):
            name = type(cell).__name__
            raise InputError(f"cell: expected one step, such as {name}Cell, but {name} runs a whole sequence")
        require_flag("reverse", reverse)
        require_flag("batch_first", batch_first)
        self.cell, self.reverse, self.batch_first = cell, reverse, batch_first
        self._traces = Traces()

    def forward(self, x: Any, state: Any = None, lengths: Any = None, static: Any = ()) -> tuple[Any, Any]:
        """Runs the cell along `x`, and returns `y` and the last state. Each of the three may be a tuple.

        Without a `state`, it starts from `cell.initial_state(batch)`. Past its entry in `lengths`, a row
        keeps its state and yields zeros. `static` is the same at every step.
        """
        if isinstance(x, PackedSequence):
            return self._packed(x, state, lengths, static)
        sequences = tensors_in(x)
        if not sequences or sequences[0].ndim < 2:
            got = list(sequences[0].shape) if sequences else type(x).__name__
            raise InputError(f"x: expected a tensor with a time axis and a batch axis, got {got}")
        if state is None:
            state = initial_state(self.cell, sequences[0].shape[0 if self.batch_first else 1])
        device = sequences[0].device
        if lengths is not None:
            lengths = _checked(torch.as_tensor(lengths), sequences[0].shape[self.batch_first], device)
        static = tuple(static) if isinstance(static, (tuple, list)) else (static,)
        given, is_exported = (x, state, static, lengths), is_exporting()
        is_eager = not (is_exported or torch.compiler.is_compiling())
        # Where Dynamo has left a frame to Python, it would still compile those that the frame calls.
        if is_eager and get_eval_frame_callback() is None and (results := self._quick(sequences[0], given)):
            return results
        require_tensors(state)
        tensors: list[torch.Tensor] = []
        nest = flatten(given, tensors)
        if torch.compiler.is_dynamo_compiling():
            comptime(trace_for_dynamo)
            name = traced_for_dynamo()
            if name == UNROLLED:
                return looped(self._loop(x, state, lengths, static))
            if name != EAGER:
                call = getattr(compiled_calls, name)
                # Compiled code is guarded only by what it has looked at itself.
                assert self.reverse == call.reverse and self.batch_first == call.batch_first
                if (held := call.tensors(self)) is not None:
                    return _results(call.key, call.results, tensors + held)
        elif is_exported:
            loop = self._loop(x, state, lengths, static)
            if active.is_rehearsing:
                return looped(loop)
            return scanned(loop) if active.recorder is None else record_checked(active.recorder, loop)
        y, state = self._eager(nest, tensors, given)
        return y, state

    def explain(self) -> Explanation:
        """The kernels of the latest call's passes, and where each op of the cell went."""
        if self._traces.obstacle is not None:
            reason = f"it runs as a plain loop because of {self._traces.obstacle}"
            node = NodeEntry("cell", "Recurrent", "torch", [], [reason], "")
            return Explanation([node], [], [RecurrenceEntry("cell", "", False, reason, [])])
        program = self._traces.entries[0].program if self._traces.entries else None
        if program is None or program.latest is None:
            raise InputError("there is nothing to explain yet: call the layer first")
        return program.explain()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}=True" for name in ("reverse", "batch_first") if getattr(self, name))

    def _quick(self, first: torch.Tensor, given: tuple[Any, ...]) -> tuple[Any, Any] | None:
        """The results of a call that is just like an earlier one, or is better off in a plain loop."""
        traces = self._traces
        cell = self._modules.get("cell")
        cell = self.cell if cell is None else cell
        for repeat in traces.repeats.known:
            if not (inputs := repeat.test(cell, given)):
                continue
            name = self._name(repeat)
            if results := run_again(name, inputs) or run_again(name, _distinct(inputs)):
                traces.use(repeat.entry)
                return rebuild(repeat.entry.trace.results, iter(results))  # type: ignore[no-any-return]
        x, state, static, lengths = given
        if (
            lengths is None
            and traces.short_calls
            and traces.short_calls.prefers_loop(first, self.batch_first)
        ):
            traces.obstacle = "a call with too few steps to pay for the check of its cell"
            return looped(self._loop(x, state, None, static), checks=False)
        return None

    def _name(self, repeat: Repeat) -> Hashable:
        """With the types of its tensors, this decides the form of a call."""
        autocast = torch.get_autocast_dtype(repeat.device)
        return repeat.token, self.reverse, self.batch_first, torch.get_default_dtype(), autocast

    def _repeated(self, repeat: Repeat, inputs: list[torch.Tensor]) -> tuple[Any, Any]:
        self._traces.use(repeat.entry)
        self._traces.short_calls = None
        return _results(
            repeat.entry.program.key, repeat.entry.trace.results, _distinct(inputs), self._name(repeat)
        )

    @torch.compiler.disable
    def _eager(self, nest: Nest, tensors: list[torch.Tensor], given: tuple[Any, ...]) -> tuple[Any, Any]:
        traces, (x, state, static, lengths) = self._traces, given
        form = form_of(arguments_of(self, nest, tensors), tensors, self.batch_first)
        if (found := traces.repeats.find(self.cell, given, form)) is not None:
            return self._repeated(*found)
        self._initialise(nest, tensors)
        # Under torch.export the tensors are fake, and so would be any that the cell kept.
        is_fake = isinstance(tensors[0], internals.TRACED)
        try:
            with parametrized(self.cell):
                survey, entry, chosen = self._traced(
                    nest, tensors, is_fake, traces.repeats.wants_a_look(form)
                )
        except Interrupted as interruption:
            obstacle = traces.obstacle = str(interruption)
            traces.short_calls = None
        else:
            held = [chosen.held[n] for n in entry.trace.places]
            if repeat := traces.repeats.note(self.cell, given, form, survey, entry, held):
                return self._repeated(repeat, tensors + held)
            if not is_fake and (traces.short_calls is None or traces.short_calls.key != entry.program.key):
                traces.short_calls = ShortCalls(entry.program.key, held, len(chosen.script.calls))
            y, last = _results(entry.program.key, entry.trace.results, tensors + held)
            return y, overwritten(state, last) if chosen.updates_state else last
        if not (loop := self._loop(x, state, lengths, static)).steps:
            raise InputError(f"x: expected at least one step, since {obstacle} needs a plain loop")
        if obstacle not in self._traces.logged:
            self._traces.logged.add(obstacle)
            LOG.warning("recurro: a Recurrent runs as a plain loop because of %s", obstacle)
        with taken_back() if is_fake else leaving_copiable():
            return looped(loop)

    def _traced(
        self, nest: Nest, tensors: list[torch.Tensor], is_fake: bool, looks: bool
    ) -> tuple[Survey, KeptTrace, Rehearsal]:
        steps = hint_of(tensors[0].shape[self.batch_first])
        # Once a cache is filled the cell reads from it, as it will if a checkpoint runs this call again.
        for _ in range(2):
            survey = Survey(self._traces.repertoire, careful=is_fake or looks)
            try:
                found = self._traces.find(self, nest, tensors, survey, steps)
            except BaseException:
                take_back(survey)
                raise
            if is_fake:
                take_back(survey)
            survey.commit()
            fill_kept(survey.rehearsals)
            if is_fake or not survey.has_filled_a_cache:
                break
        return survey, *found

    def _loop(self, x: Any, state: Any, lengths: Any, static: Any) -> CellLoop:
        return CellLoop(self.cell, x, state, static, lengths, self.reverse, self.batch_first)

    def _initialise(self, nest: Nest, tensors: list[torch.Tensor]) -> None:
        """Lazy modules make their weights in a step with data."""
        if not self._traces.entries and any(
            isinstance(x, LazyModuleMixin) and x.has_uninitialized_params() for x in self.modules()
        ):
            x, state, static, _ = rebuild(nest, iter(tensors))
            with torch.no_grad():
                self.cell(
                    replacing(x, [y.select(int(self.batch_first), 0) for y in tensors_in(x)]), state, *static
                )

    def _packed(self, x: PackedSequence, state: Any, lengths: Any, static: Any) -> tuple[Any, Any]:
        if lengths is not None:
            raise InputError("lengths: expected None, since a PackedSequence has its own")
        rows = padded(x, self.batch_first)
        y, state = self.forward(rows.spread(x.data), state, rows.tables[0], static)
        return replacing(y, [rows.packed(part) for part in tensors_in(y)]), state


def _results(key: str, results: Nest, inputs: list[torch.Tensor], name: Hashable = None) -> tuple[Any, Any]:
    # As in torch's own ops, a scalar on the host may meet tensors anywhere.
    device = inputs[0].device
    y, state = rebuild(results, iter(run(key, [x if x.ndim else x.to(device) for x in inputs], name)))
    return y, state


def _distinct(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A call is remembered only if no tensor comes twice, as one often does in a first state."""
    first = {id(x): n for n, x in reversed(list(enumerate(tensors)))}
    return [x if first[id(x)] == n else x.view_as(x) for n, x in enumerate(tensors)]


def _checked(lengths: torch.Tensor, steps: int, device: torch.device) -> torch.Tensor:
    """On the device. A GPU would report a length that is out of range only at the next call."""
    if lengths.is_floating_point() or lengths.dtype is torch.bool:
        raise InputError(f"lengths: expected integers, got {lengths.dtype}")
    if device.type == "cuda" and lengths.is_cpu and not torch.compiler.is_compiling():
        for length in lengths.flatten().tolist():
            if not 0 <= length <= steps:
                raise out_of_range("lengths", length, 0, steps)
    return lengths.to(device)
