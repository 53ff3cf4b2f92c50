"""The layer that runs a cell of the user's own."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo.comptime import comptime
from torch.nn.utils.rnn import PackedSequence

from recurro.api.arrays import require_flag
from recurro.compiler.segments.report import Explanation, NodeEntry, RecurrenceEntry
from recurro.errors import InputError, out_of_range
from recurro.frontends.torch import internals
from recurro.frontends.torch.effects.routes import FirstStepDiffers, Interrupted
from recurro.frontends.torch.exported import record_checked, taken_back
from recurro.frontends.torch.nests import Nest, flatten, overwritten, replacing, tensors_in
from recurro.frontends.torch.recorder import active, is_exporting
from recurro.frontends.torch.scans import CellLoop, require_tensors
from recurro.frontends.torch.standard import initial_state
from recurro.torch.cells.compiling import EAGER, UNROLLED, compiled_calls, trace_for_dynamo, traced_for_dynamo
from recurro.torch.cells.first_step import after_first_step, holds_numbers
from recurro.torch.cells.keeping import leaving, leaving_copiable
from recurro.torch.cells.packed import run_compacted, run_packed
from recurro.torch.cells.scanning import looped, scanned
from recurro.torch.cells.serving import repeated, results_of, serve
from recurro.torch.layers import GRU, LSTM, RNN
from recurro.torch.packing import padded
from recurro.torch.traces import Traces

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

        Without a `state`, it starts from `cell.initial_state(batch)`, or else from None. Past its entry in
        `lengths`, a row keeps its state and yields zeros. `static` is the same at every step.
        """
        static = tuple(static) if isinstance(static, (tuple, list)) else (static,)
        if isinstance(x, PackedSequence):
            return self._packed(x, state, lengths, static)
        sequences = [x] if isinstance(x, torch.Tensor) else tensors_in(x)
        if not sequences or sequences[0].ndim < 2:
            got = list(sequences[0].shape) if sequences else type(x).__name__
            raise InputError(f"x: expected a tensor with a time axis and a batch axis, got {got}")
        if state is None:
            state = initial_state(self.cell, sequences[0].shape[0 if self.batch_first else 1])
        first = sequences[0]
        is_plain = _is_plain(first)
        if lengths is not None:
            given_lengths = torch.as_tensor(lengths)
            _require_integers(given_lengths)
            if (
                is_plain
                and given_lengths.is_cpu
                and (results := run_compacted(self, x, state, static, given_lengths))
            ):
                return results[0], results[1]
            lengths = _moved(given_lengths, first.shape[self.batch_first], first.device)
        given = x, state, static, lengths
        if is_plain and (results := self._quick(first, given)):
            return results[0], results[1]
        if (holds_numbers(state) or (state is None and not self._traces.is_stateless)) and not is_exporting():
            return self._apart(given)
        return self._checked(given, True)

    def _apart(self, given: tuple[Any, ...]) -> tuple[Any, Any]:
        """Leaves the first step to torch."""
        is_eager = not torch.compiler.is_compiling()
        if is_eager:
            self._traces.obstacle = "a single step, from a state that it has to widen"
        y, last = after_first_step(self._loop(given), self._rest)
        require_tensors(last)
        if is_eager and given[1] is None:
            self._traces.is_stateless = last is None
        return y, last

    def _rest(self, loop: CellLoop) -> tuple[Any, Any]:
        given, first = (loop.x, loop.state, loop.static, loop.lengths), tensors_in(loop.x)[0]
        if _is_plain(first) and (results := self._quick(first, given)):
            return results[0], results[1]
        return self._checked(given, False)

    def _checked(self, given: tuple[Any, ...], is_first: bool) -> tuple[Any, Any]:
        """Runs a call whose cell may have changed. Unless it `is_first`, torch has run a step of it."""
        require_tensors(given[1])
        tensors: list[torch.Tensor] = []
        nest = flatten(given, tensors)
        if torch.compiler.is_dynamo_compiling():
            comptime(trace_for_dynamo)
            name = traced_for_dynamo()
            if name == UNROLLED:
                return looped(self._loop(given))
            if name != EAGER:
                call = getattr(compiled_calls, name)
                # Compiled code is guarded only by what it has looked at itself.
                assert self.reverse == call.reverse and self.batch_first == call.batch_first
                if (held := call.tensors(self)) is not None:
                    y, state = results_of(call.key, call.boundary, call.results, tensors + held)
                    return y, state
        elif is_exporting():
            loop = self._loop(given)
            if active.is_rehearsing:
                return looped(loop)
            return scanned(loop) if active.recorder is None else record_checked(active.recorder, loop)
        y, state = self._eager(given, nest, tensors, is_first)
        return y, state

    def explain(self) -> Explanation:
        """The kernels of the latest call's passes, and where each op of the cell went."""
        if self._traces.obstacle is not None:
            reason = f"it runs as a plain loop because of {self._traces.obstacle}"
            node = NodeEntry("cell", "Recurrent", "torch", [], [reason], "")
            return Explanation([node], [], [RecurrenceEntry("cell", "", False, reason, [])])
        program = self._traces.program
        if program is None or program.latest is None:
            raise InputError("there is nothing to explain yet: call the layer first")
        return program.explain()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}=True" for name in ("reverse", "batch_first") if getattr(self, name))

    def _quick(self, first: torch.Tensor, given: tuple[Any, ...]) -> Any:
        """The results of a call that is just like an earlier one, or is better off in a plain loop."""
        results, short_calls = repeated(self, given), self._traces.short_calls
        if (
            results is None
            and short_calls
            and given[3] is None
            and short_calls.prefers_loop(first, self.batch_first)
        ):
            self._traces.obstacle = "a call with too few steps to pay for the check of its cell"
            return looped(self._loop(given), checks=False)
        return results

    @torch.compiler.disable
    def _eager(
        self, given: tuple[Any, ...], nest: Nest, tensors: list[torch.Tensor], is_first: bool
    ) -> tuple[Any, Any]:
        try:
            entry, inputs, name, updates_state, leftovers = serve(self, given, nest, tensors, is_first)
        except Interrupted as interruption:
            obstacle, is_uneven = str(interruption), isinstance(interruption, FirstStepDiffers)
        else:
            results = results_of(entry.program.key, entry.boundary, entry.trace.results, inputs, name)
            y, last = leaving(leftovers, results)
            return y, overwritten(given[1], last) if updates_state else last
        if not (loop := self._loop(given)).steps:
            raise InputError(f"x: expected at least one step, since {obstacle} needs a plain loop")
        if is_uneven and is_first and not isinstance(tensors[0], internals.TRACED):
            return self._apart(given)
        if obstacle not in self._traces.logged:
            self._traces.logged.add(obstacle)
            LOG.warning("recurro: a Recurrent runs as a plain loop because of %s", obstacle)
        with taken_back() if isinstance(tensors[0], internals.TRACED) else leaving_copiable():
            return looped(loop)

    def _loop(self, given: tuple[Any, ...]) -> CellLoop:
        x, state, static, lengths = given
        return CellLoop(self.cell, x, state, static, lengths, self.reverse, self.batch_first)

    def _packed(self, x: PackedSequence, state: Any, lengths: Any, static: Any) -> tuple[Any, Any]:
        if lengths is not None:
            raise InputError("lengths: expected None, since a PackedSequence has its own")
        if _is_plain(x.data):
            state = initial_state(self.cell, int(x.batch_sizes[0])) if state is None else state
            if results := run_packed(self, x, state, static):
                return results[0], results[1]
        rows = padded(x, self.batch_first)
        y, state = self.forward(rows.spread(x.data), state, rows.tables[0], static)
        return replacing(y, [rows.packed(part, x) for part in tensors_in(y)]), state


def _is_plain(x: torch.Tensor) -> bool:
    """Whether the call is an eager one on real tensors, and nothing is compiling the frames that it calls."""
    is_traced = is_exporting() or torch.compiler.is_compiling() or isinstance(x, internals.TRACED)
    return not is_traced and get_eval_frame_callback() is None


def _require_integers(lengths: torch.Tensor) -> None:
    if lengths.is_floating_point() or lengths.dtype is torch.bool:
        raise InputError(f"lengths: expected integers, got {lengths.dtype}")


def _moved(lengths: torch.Tensor, steps: int, device: torch.device) -> torch.Tensor:
    """On the device. A GPU would report a length that is out of range only at the next call."""
    if device.type == "cuda" and lengths.is_cpu and not torch.compiler.is_compiling():
        for length in lengths.flatten().tolist():
            if not 0 <= length <= steps:
                raise out_of_range("lengths", length, 0, steps)
    return lengths.to(device)
