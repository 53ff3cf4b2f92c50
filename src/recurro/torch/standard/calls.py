"""Runs one call of an LSTM, GRU or RNN on compiled code, and gives its results the form that torch's have."""

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from recurro.frontends.torch.internals import has_saved_tensor_hooks
from recurro.torch.packing import Arrangement, is_regular, unpadded
from recurro.torch.running.eager import hold_their_elements, run, run_again
from recurro.torch.running.sources import FLOATS, layer_key
from recurro.torch.standard.autocasting import autocast_dtype, result_dtypes, settings
from recurro.torch.standard.rounded_weights import kept_weights, may_keep
from recurro.torch.standard.scripting import permuted

#: Autocast converts among these.
_CAST = (torch.float32, torch.float16, torch.bfloat16)
#: For one step of at most so many rows, a CPU would lose more by rounding the weights than it gains after.
_WIDE_ROWS = 12
_MAX_CASTS = 4096
#: With the tensors' types, these decide a call's program.
_options_of = operator.attrgetter(
    "mode", "input_size", "hidden_size", "num_layers", "proj_size", "bias", "bidirectional"
)


class _Casts(NamedTuple):
    """How a call under autocast ran: its program, the dtype that it gave x, and those of the results."""

    key: str
    x: torch.dtype
    results: tuple[torch.dtype, ...]

    def run_again(self, x: Tensor, states: list[Tensor], weights: list[Tensor]) -> list[Tensor] | None:
        inputs = map(_cast, (x, *states), (self.x, *self.results[1:]))
        if (found := run_again(self.key, [*inputs, *weights])) is None:
            return None
        return [_cast(found[0], self.results[0]), *found[1 : len(self.results)]]


#: By all that decides them. The program's own guard checks the rest of a call.
_casts: dict[Hashable, _Casts] = {}


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


def call_layer(layer: Any, input: Any, hx: Any) -> Any:
    """The results of `layer.forward`, or None for a call that is left to torch: a bad one, or one on
    tensors that the kernels cannot read, such as complex ones or those of another device."""
    is_pair, is_packed = layer.mode == "LSTM", isinstance(input, PackedSequence)
    x, states = input.data if is_packed else input, [] if hx is None else list(hx) if is_pair else [hx]
    for given in (x, *states):
        if not isinstance(given, Tensor):
            name = "input" if given is x else "hx"
            raise TypeError(f"{layer.mode}: expected {name} to be a tensor, got {type(given).__name__}")
    if x.ndim not in (2, 3):
        return None
    if (results := (_packed if is_packed else _dense)(layer, input, states)) is None:
        return None
    return results[0], (results[1], results[2]) if is_pair else results[1]


def _dense(layer: Any, x: Tensor, states: list[Tensor]) -> Any:
    if x.ndim == 2:
        if any(state.ndim != 2 for state in states):
            return None
        results = _time_first(layer, x.unsqueeze(1), [state.unsqueeze(1) for state in states], None)
        return results and [y.squeeze(1) for y in results]
    results = _time_first(layer, x.transpose(0, 1) if layer.batch_first else x, states, None)
    if results and layer.batch_first:
        # Torch's y lies time first in memory too. It is no view, so `detach_` takes it. Ours must be one
        # where the backward pass reads it, or a checkpoint may have kept it.
        is_free = x.is_cpu and not torch.compiler.is_compiling() and not has_saved_tensor_hooks()
        results[0] = results[0].transpose_(0, 1) if is_free else results[0].transpose(0, 1)
    return results


def _packed(layer: Any, sequence: PackedSequence, states: list[Tensor]) -> Any:
    """As in torch, the two orders are used as they are given, and neither need be the other's inverse."""
    if sequence.data.ndim != 2 or any(state.ndim != 3 for state in states) or not is_regular(sequence):
        return None
    states = [permuted(state, sequence.sorted_indices) for state in states]
    rows = unpadded(sequence, states)
    results = _time_first(layer, rows.spread(sequence.data), states, rows)
    return results and [
        rows.packed(results[0], sequence),
        *[permuted(y, sequence.unsorted_indices) for y in results[1:]],
    ]


def _time_first(layer: Any, x: Tensor, states: list[Tensor], rows: Arrangement | None) -> list[Tensor] | None:
    """y and the last states, for an x of [T, B, I], or one that `rows` has arranged."""
    count, weights, name = 2 if layer.mode == "LSTM" else 1, _weights(layer), None
    drops = layer.training and layer.dropout > 0 and layer.num_layers > 1
    is_eager = x.layout is torch.strided and not torch.compiler.is_compiling()
    is_swapped, tables = (
        is_eager and rows is None and _lies_batch_first(layer, x),
        rows.tables if rows else (),
    )
    if is_eager and not drops:
        x, name = (
            x if is_swapped else x.contiguous(),
            (_options_of(layer), len(states), is_swapped, len(tables)),
        )
        laid = x.transpose(0, 1) if is_swapped else x
        if (results := run_again(name, [laid, *states, *weights, *tables])) is not None:
            return list(results[: 1 + count])
    autocast, casting = autocast_dtype(weights[0]), None
    if autocast and name and rows is None:
        casting = (
            name,
            x.shape,
            x.device,
            *[t.dtype for t in (x, *states, weights[0])],
            autocast,
            settings(),
        )
        if (casts := _casts.get(casting)) and (results := casts.run_again(laid, states, weights)):
            return results
    ways, sizes = 2 if layer.bidirectional else 1, (layer.proj_size or layer.hidden_size, layer.hidden_size)
    steps, batch, width = x.shape
    batch = rows.batch if rows else batch
    if steps == 0 or width != layer.input_size or (states and len(states) != count):
        return None
    for state, size in zip(states, sizes, strict=False):
        if state.shape != (layer.num_layers * ways, batch, size):
            return None
    if not _are_readable([x, *states], weights, autocast):
        return None
    if autocast is None:
        dtypes = (x.dtype,) * (1 + count)
    else:
        if any(w.dtype != weights[0].dtype for w in weights):
            weights = [w.float() for w in weights]
        given = [weights[0].dtype, x.dtype, *([state.dtype for state in states] or [x.dtype] * count)]
        is_ragged = None if rows is None else len(tables) > 0
        dtypes = result_dtypes(layer.mode, layer.proj_size > 0, is_ragged, x.device, autocast, *given)
        operands = autocast if dtypes[0] == torch.float32 else dtypes[0]
        is_short = is_eager and rows is None and steps == 1 and batch <= _WIDE_ROWS
        if is_eager and may_keep(x, states, weights):
            weights, casting = kept_weights(weights, states[0], operands), None
        if is_short and x.is_cpu and weights[0].dtype == torch.float32:
            operands = torch.float32
        x = x.to(operands, memory_format=torch.preserve_format if is_swapped else torch.contiguous_format)
        states = [state.to(dtype) for state, dtype in zip(states, dtypes[1:], strict=False)]
    inputs = [x.transpose(0, 1) if is_swapped else x.contiguous(), *states, *weights, *tables]
    if drops:
        inputs += [_mask(layer.dropout, x, sizes[0] * ways, rows) for _ in range(layer.num_layers - 1)]
    key = layer_key(
        layer, (x.dtype, weights[0].dtype, *dtypes[1:]), len(states) > 0, len(tables) > 0, drops, is_swapped
    )
    if casting:
        if len(_casts) >= _MAX_CASTS:
            _casts.clear()
        _casts[casting] = _Casts(key, x.dtype, dtypes)
    y, *states = run(key, inputs, name if autocast is None else None)[: 1 + count]
    return [y if autocast is None else y.to(dtypes[0]), *states]


def _lies_batch_first(layer: Any, x: Tensor) -> bool:
    """Whether the kernels should read an x of [T, B, I] from memory that is [B, T, I], which saves a copy.

    A backward pass would lose more than that, since it takes steps and rows as one axis.
    """
    if not (layer.batch_first and x.is_cpu) or torch.is_grad_enabled() or x.is_contiguous():
        return False
    steps, _, width = x.shape
    return bool(x.stride() == (width, steps * width, 1))


def _weights(layer: Any) -> list[Tensor]:
    """The weights that torch's `forward` would use. Its own search for changed ones is slow, so that is
    skipped if they are just the parameters."""
    weights: list[Tensor] = layer._flat_weights
    if all(map(operator.is_, weights, map(layer._parameters.get, layer._flat_weights_names))):
        return weights
    layer._update_flat_weights()
    return list(layer._flat_weights)


def _are_readable(data: list[Tensor], weights: list[Tensor], autocast: torch.dtype | None) -> bool:
    """Whether the kernels can take these tensors together."""
    dtype, device = weights[0].dtype, weights[0].device
    for x in data:
        if x.device != device or (x.dtype != dtype and (autocast is None or x.dtype not in _CAST)):
            return False
    is_known = weights[0].is_cpu or weights[0].is_cuda or weights[0].is_meta
    return is_known and dtype in FLOATS and hold_their_elements(data + weights)


def _mask(rate: float, x: Tensor, width: int, rows: Arrangement | None) -> Tensor:
    """Dropout's factors between two layers. They are drawn in the layout in which torch draws them."""
    mask = torch.dropout(x.new_ones(x.shape[0], x.shape[1], width), rate, True)
    return mask if rows is None else rows.spread(mask.flatten(0, 1))
