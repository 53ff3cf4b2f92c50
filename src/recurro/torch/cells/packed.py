"""Runs a `Recurrent` on the real steps of its rows alone, if its cell allows that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.nn.utils.rnn import PackedSequence

from recurro.errors import UnsupportedError
from recurro.frontends.torch.effects.routes import Interrupted
from recurro.frontends.torch.nests import flatten, replacing, tensors_in
from recurro.frontends.torch.scans import require_tensors
from recurro.torch.cells.first_step import holds_numbers
from recurro.torch.cells.packed_sources import packed_source
from recurro.torch.cells.serving import on_one_device, results_of, serve
from recurro.torch.packing import Arrangement, compacted, is_regular, unpadded
from recurro.torch.repeats import SETTLING_STEPS, KeptTrace
from recurro.torch.running.boundary import keyed_source
from recurro.torch.running.programs import LayerProgram, program_for
from recurro.torch.running.tensors import wrt_of

#: Rows with `lengths` are laid end to end if their real steps are at most this part of the padded ones. The
#: padding of x and the states must also have so many elements on each type of device, to pay for the copies.
_MOST_FILLED, _LEAST_PADDING = 0.3, {"cpu": 1 << 17, "cuda": 1 << 23}


def run_packed(layer: Any, x: PackedSequence, state: Any, static: tuple[Any, ...]) -> Any:
    """The results for a PackedSequence, or None if it has to be padded, or needs no padding."""
    if x.data.is_meta or not is_regular(x) or not (rows := unpadded(x, ())).tables:
        return None
    data, steps, time = x.data, min(len(x.batch_sizes), SETTLING_STEPS), int(layer.batch_first)
    sample = torch.stack([data[: rows.batch]] * steps, time)
    _, _, order, back = x
    orders = None if back is None else (back.argsort() if order is None else order, back)
    given = sample, state, static, None
    if (results := _run(layer, given, rows, orders, lambda: [rows.spread(data).flatten(0, 1)])) is None:
        return None
    y, state = results
    return replacing(y, [rows.packed(part, x) for part in tensors_in(y)]), state


def run_compacted(layer: Any, x: Any, state: Any, static: tuple[Any, ...], lengths: Tensor) -> Any:
    """The results for a padded x whose `lengths` are on the host, or None if it is best left as it is."""
    sequences, time = tensors_in(x), int(layer.batch_first)
    leading, device = sequences[0].shape[:2], sequences[0].device
    steps, batch = leading[time], leading[1 - time]
    if steps <= SETTLING_STEPS or lengths.shape != (batch,) or is_functorch_wrapped_tensor(lengths):
        return None
    size = sum(map(Tensor.numel, sequences)) + steps * sum(map(Tensor.numel, tensors_in(state)))
    if device.type not in _LEAST_PADDING or size < _LEAST_PADDING[device.type]:
        return None
    listed = lengths.tolist()
    filled = sum(listed) / (steps * batch)
    if filled > _MOST_FILLED or (1 - filled) * size < _LEAST_PADDING[device.type]:
        return None
    if not 0 < min(listed) <= max(listed) <= steps or any(y.shape[:2] != leading for y in sequences):
        return None
    rows, orders = compacted(listed, (leading[0], leading[1]), layer.batch_first, device)
    sample = replacing(x, [y.narrow(time, 0, SETTLING_STEPS) for y in sequences])
    given = sample, state, static, None
    if (results := _run(layer, given, rows, orders, lambda: list(map(rows.taken, sequences)))) is None:
        return None
    y, state = results
    return replacing(y, [rows.spread(part.flatten(0, 1)) for part in tensors_in(y)]), state


def _run(
    layer: Any,
    sample: tuple[Any, ...],
    rows: Arrangement,
    orders: tuple[Tensor, Tensor] | None,
    entries: Callable[[], list[Tensor]],
) -> Any:
    """A few steps of a `sample` call find the trace. `entries` gives the tensors of x, laid end to end.

    The two `orders` sort the rows by their lengths, and take them back.
    """
    if sample[1] is None or holds_numbers(sample[1]):
        return None
    require_tensors(sample[1])
    tensors: list[Tensor] = []
    try:
        service = serve(layer, sample, flatten(sample, tensors), tensors)
    except Interrupted:
        return None
    entry, trace = service.entry, service.entry.trace
    if service.updates_state or service.leftovers.slots or (program := _program_of(entry)) is None:
        return None
    first, end = trace.arguments.counts[0], sum(trace.arguments.counts[:2])
    axes = [shape.index("B") for shape in trace.shapes[first:end]]

    def permuted(states: list[Tensor], which: int) -> list[Tensor]:
        if orders is None:
            return states
        return [x.index_select(n, orders[which]) for x, n in zip(states, axes, strict=True)]

    xs = [x.unsqueeze(1 - layer.batch_first) for x in entries()]
    inputs = [*xs, *permuted(service.inputs[first:end], 0), *service.inputs[end:], *rows.tables]
    if not _fits(entry, program, entry.boundary.inputs(on_one_device(inputs), with_empty_key=True)):
        return None
    layer._traces.program = program
    y, state = results_of(program.key, entry.boundary, trace.results, inputs)
    return y, replacing(state, permuted(tensors_in(state), 1))


def _program_of(entry: KeptTrace) -> LayerProgram | None:
    if not entry.packed:
        source = packed_source(entry.trace)
        key = f"packed {entry.program.key}"
        entry.packed.append(None if source is None else program_for(key, lambda _: keyed_source(source)))
    return entry.packed[0]


def _fits(entry: KeptTrace, program: LayerProgram, inputs: list[Tensor]) -> bool:
    """Whether the passes fuse, as those of a packed scan must. The backward pass would find out too late."""
    wrt = tuple(wrt_of(inputs))
    if (key := (wrt, inputs[0].device)) not in entry.fits:
        try:
            program.step(inputs, wrt).compile_backward()
        except UnsupportedError:
            entry.fits[key] = False
        else:
            entry.fits[key] = True
    return entry.fits[key]
