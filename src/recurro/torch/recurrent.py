"""The layer that runs a cell of the user's own."""

import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.rnn import PackedSequence

from recurro.api.arrays import require_flag
from recurro.compiler.report import Explanation
from recurro.errors import InputError, out_of_range
from recurro.frontends.torch.nests import Nest, flatten, rebuild, replacing, tensors_in
from recurro.frontends.torch.reads import found_again
from recurro.frontends.torch.recorder import active, is_exporting
from recurro.frontends.torch.scans import Loop, record_loop
from recurro.frontends.torch.standard import initial_state
from recurro.torch.eager import run
from recurro.torch.layers import GRU, LSTM, RNN
from recurro.torch.packing import Padded
from recurro.torch.scanning import scanned
from recurro.torch.traces import Entry, Traces


class Recurrent(torch.nn.Module):
    """Runs `cell(x_t, state, *static) -> (y_t, state)` along a sequence, compiled forward and backward.

    The cell is traced at the first call, and again when `training` or an attribute that it read changes.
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
        """Gives `y` and the last state. `x`, `y` and `state` may be tuples of tensors.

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
        tensors: list[torch.Tensor] = []
        nest = flatten((x, state, static, lengths), tensors)
        if torch.compiler.is_dynamo_compiling():
            comptime(_trace_for_dynamo)
            entry = getattr(_compiled_in, _traced_for_dynamo())
            found, traced = found_again(entry.trace.reads, self), entry.trace.arguments
            # Compiled code is guarded only by what it has looked at itself.
            assert self.reverse == traced.reverse and self.batch_first == traced.batch_first
        elif is_exporting():
            loop = Loop(self.cell, x, state, static, lengths, self.reverse, self.batch_first)
            return scanned(loop) if active.recorder is None else record_loop(active.recorder, loop)
        else:
            entry, found = self._find(nest, tensors)
        assert found is not None
        # As in torch's own ops, a scalar on the host may meet tensors anywhere.
        inputs = [y if y.ndim else y.to(device) for y in tensors + [found[n] for n in entry.trace.places]]
        y, state = rebuild(entry.trace.results, iter(run(entry.program.key, inputs)))
        return y, state

    def explain(self) -> Explanation:
        """The kernels of the latest call's passes, and where each op of the cell went."""
        program = self._traces.entries[0].program if self._traces.entries else None
        if program is None or program.latest is None:
            raise InputError("there is nothing to explain yet: call the layer first")
        return program.explain()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}=True" for name in ("reverse", "batch_first") if getattr(self, name))

    def _find(self, nest: Nest, tensors: Sequence[torch.Tensor]) -> tuple[Entry, list[Any]]:
        if not self._traces.entries and any(
            isinstance(x, LazyModuleMixin) and x.has_uninitialized_params() for x in self.modules()
        ):
            x, state, static, _ = rebuild(nest, iter(tensors))
            with torch.no_grad():
                self.cell(
                    replacing(x, [y.select(self.batch_first, 0) for y in tensors_in(x)]), state, *static
                )
        return self._traces.find(self, nest, tensors)

    def _packed(self, x: PackedSequence, state: Any, lengths: Any, static: Any) -> tuple[Any, Any]:
        if lengths is not None:
            raise InputError("lengths: expected None, since a PackedSequence has its own")
        padded = Padded(x, self.batch_first)
        y, state = self.forward(padded.data, state, padded.lengths, static)
        return replacing(y, [padded.packed(part) for part in tensors_in(y)]), state


def _checked(lengths: torch.Tensor, steps: int, device: torch.device) -> torch.Tensor:
    """On the device. A GPU would report a length that is out of range only at the next call."""
    if lengths.is_floating_point() or lengths.dtype is torch.bool:
        raise InputError(f"lengths: expected integers, got {lengths.dtype}")
    if device.type == "cuda" and lengths.is_cpu and not torch.compiler.is_compiling():
        for length in lengths.flatten().tolist():
            if not 0 <= length <= steps:
                raise out_of_range("lengths", length, 0, steps)
    return lengths.to(device)


class _Handover(threading.local):
    name: str


_handover = _Handover()
#: Compiled code names its programs by their keys alone, so these are kept for good. `torch.compile` guards
#: only the attributes that it reads, and a new one therefore recompiles nothing.
_compiled_in = types.SimpleNamespace()


def _trace_for_dynamo(context: Any) -> None:
    """Runs once, while `torch.compile` reads `Recurrent.forward`, and looks at that frame's variables."""
    layer = context.get_local("self")._i_will_not_complain_if_bc_breaks_VariableTracker().value
    tensors = [proxy.node.meta["example_value"] for proxy in context.get_local("tensors").as_proxy()]
    entry, _ = layer._traces.find(layer, context.get_local("nest").as_python_constant(), tensors)
    _handover.name = f"entry_{id(entry)}"
    setattr(_compiled_in, _handover.name, entry)


@torch.compiler.assume_constant_result
def _traced_for_dynamo() -> str:
    return _handover.name
