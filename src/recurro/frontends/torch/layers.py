"""Records torch's own LSTM, GRU and RNN, which would otherwise unroll along time."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import linear

from recurro.errors import UnsupportedError
from recurro.frontends.torch.nests import tensors_in
from recurro.frontends.torch.recorder import PACKED, Recorder
from recurro.frontends.torch.scans import CellLoop, record_loop
from recurro.frontends.torch.sketch import is_fixed

#: For each of torch's functions: the composite, its attributes, and torch's number for each of its gates.
_COMPOSITES: dict[str, tuple[str, dict[str, Any], tuple[int, ...]]] = {
    "lstm": ("lstm", {}, (0, 3, 1, 2)),
    "gru": ("gru", {"linear_before_reset": True}, (1, 0, 2)),
    "rnn_tanh": ("rnn", {"activations": ["Tanh"]}, (0,)),
    "rnn_relu": ("rnn", {"activations": ["Relu"]}, (0,)),
}


@dataclass(frozen=True)
class _Direction:
    """The weights of one layer in one direction. It is a cell."""

    kind: str
    input: torch.Tensor
    recurrent: torch.Tensor
    biases: Sequence[torch.Tensor]
    projection: torch.Tensor | None

    def __call__(self, x: torch.Tensor, state: list[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        h = state[0]
        from_x, from_h = linear(x, self.input, *self.biases[:1]), linear(h, self.recurrent, *self.biases[1:])
        if self.kind == "lstm":
            i, f, g, o = (from_x + from_h).chunk(4, -1)
            c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            h = h if self.projection is None else linear(h, self.projection)
            return h, [h, c]
        if self.kind == "gru":
            (xr, xz, xn), (hr, hz, hn) = from_x.chunk(3, -1), from_h.chunk(3, -1)
            h = torch.lerp((xn + (xr + hr).sigmoid() * hn).tanh(), h, (xz + hz).sigmoid())
        else:
            h = (from_x + from_h).tanh() if self.kind == "rnn_tanh" else (from_x + from_h).relu()
        return h, [h]


def recorder_for(module: Any, *, exports: bool = False) -> Recorder:
    """A recorder that knows the names of the module's tensors, and takes each of torch's layers whole."""
    recorder = Recorder(named_tensors(module), exports=exports)
    for kind in _COMPOSITES:
        recorder.overrides[getattr(torch, kind)] = functools.partial(_stack, weakref.proxy(recorder), kind)
    return recorder


def named_tensors(module: Any) -> dict[int, str]:
    if not isinstance(module, torch.nn.Module):
        return {}
    return {id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())}


def _stack(recorder: Recorder, kind: str, x: torch.Tensor, state: Any, weights: Any, *settings: Any) -> Any:
    with recorder.labelled(f"aten.{kind}"):
        if not isinstance(settings[0], bool):
            raise UnsupportedError(PACKED)
        has_biases, layers, dropout, training, bidirectional, batch_first = settings
    ways, x = 1 + bidirectional, x.transpose(0, 1) if batch_first else x
    each, plain = len(weights) // (layers * ways), 4 if has_biases else 2
    cells = [
        _Direction(kind, own[0], own[1], own[2:plain], own[plain] if each > plain else None)
        for own in (weights[n : n + each] for n in range(0, len(weights), each))
    ]

    def run(first: list[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        y, last = x, []
        for n in range(0, layers * ways, ways):
            y = torch.dropout(y, dropout, training) if n else y
            y, ends = _layer(recorder, cells[n : n + ways], y, [part[n : n + ways] for part in first])
            last.append(ends)
        return y, [torch.cat(parts) for parts in zip(*last, strict=True)]

    y, last = recorder.recur(tensors_in(state), x.shape[0], bidirectional, run)
    return y.transpose(0, 1) if batch_first else y, *last


def _layer(
    recorder: Recorder, cells: list[_Direction], x: torch.Tensor, first: list[torch.Tensor]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """ONNX has an op for it, unless it is projected. Within a cell, or for one step, plain ops serve best."""
    if recorder.exports and cells[0].projection is None and not (is_fixed(x.shape[0]) and x.shape[0] == 1):
        return _composite(recorder, cells, x, first)
    loops = [CellLoop(cell, x, [part[n] for part in first], reverse=bool(n)) for n, cell in enumerate(cells)]
    ys, last = zip(*(record_loop(recorder, loop) for loop in loops), strict=True)
    return torch.cat(ys, -1), [torch.stack(parts) for parts in zip(*last, strict=True)]


def _composite(
    recorder: Recorder, cells: list[_Direction], x: torch.Tensor, first: list[torch.Tensor]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    op, attributes, order = _COMPOSITES[cells[0].kind]

    def joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat([part.chunk(len(order))[gate] for part in parts for gate in order])

    weights = [
        torch.stack([joined([getattr(cell, name)]) for cell in cells]) for name in ("input", "recurrent")
    ]
    bias = torch.stack([joined(cell.biases) for cell in cells]) if cells[0].biases else None
    hidden = int(first[0].shape[-1])
    with recorder.labelled(f"aten.{cells[0].kind}"):
        operands = [None if v is None else recorder.term(v).wide() for v in (x, *weights, bias, None, *first)]
        terms = recorder.sketch.emit_many(
            op,
            operands,
            [recorder.term(x).dtype.computed_as] * (1 + len(first)),
            hidden_size=hidden,
            direction="bidirectional" if cells[1:] else "forward",
            **{
                key: value * len(cells) if key == "activations" else value
                for key, value in attributes.items()
            },
        )
    y = recorder.tensor(terms[0], (x.shape[0], len(cells), x.shape[1], hidden), x.dtype)
    last = [
        recorder.tensor(term, part.shape, part.dtype) for term, part in zip(terms[1:], first, strict=True)
    ]
    return y.transpose(1, 2).flatten(2), last
