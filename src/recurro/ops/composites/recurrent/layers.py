"""The op behind `recurro.RNN` and the PyTorch layers: one layer, with torch.nn's weight layout and gate
order.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

from recurro.errors import ModelError
from recurro.ir.dtype import DType
from recurro.ops.array import (
    bounded,
    cast,
    full,
    join,
    move_axis,
    narrow,
    split,
    squeeze,
    stack,
    unsqueeze,
    where,
)
from recurro.ops.builder import Tensor, broadcast_to, pointwise
from recurro.ops.composite import composite
from recurro.ops.composites.quantized.data_codes import DataCodes
from recurro.ops.composites.quantized.quantization import dequantized
from recurro.ops.composites.recurrent import cells
from recurro.ops.composites.recurrent.packed import checked_spans
from recurro.ops.control import scan

#: Each cell's step, and the order of its gates in torch.nn.
_CELLS: Mapping[str, tuple[cells.CellStep, str]] = {
    "rnn": (cells.rnn_step, "h"),
    "lstm": (cells.lstm_step, "ifgo"),
    "gru": (cells.gru_step, "rzn"),
    "linear_before_reset_gru": (cells.linear_before_reset_gru_step, "rzn"),
}
_MATRICES = ("weight_ih", "weight_hh", "weight_hr")
_FUNCTIONS: Mapping[str, cells.Function] = {
    "sigmoid": lambda x: pointwise("sigmoid", x),
    "tanh": lambda x: pointwise("tanh", x),
    # Its gradient at 0 is 0, where that of a maximum is a half.
    "relu": lambda x: where(x <= 0, 0, x),
}


@composite("layer", method=None)
def layer(
    x: Tensor,
    lengths: Tensor | None = None,
    attention: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    *weights: Tensor,
    cell: Literal["rnn", "lstm", "gru", "linear_before_reset_gru"],
    roles: tuple[str, ...],
    reverse: tuple[bool, ...],
    merge: Literal["concat", "sum", "none"],
    index: int,
    activations: tuple[str, ...],
    scales: tuple[float, ...] = (),
    data_scale: float | None = None,
    data_shift: int = 0,
    signed: bool = False,
    rounds_state: bool = False,
    packed: bool = False,
) -> list[Tensor]:
    """Runs one recurrent layer. It gives y, and the final states in the dtype of sums.

    x is [T, B, I], or [T, G, B, I] from a layer that did not merge its directions. The initial states are
    those of all the layers, of which this is number `index`. `weights` has each direction's, by `roles`.
    `scales` take the place of the activations.

    If its scan is `packed`, x is [N, 1, I] and `lengths` are the spans. After the weights then comes a tensor
    that is as long as the longest row.

    With a `data_scale`, x is `data_codes` and y is float32. Matrices are int8, and each has a role "step_"
    for its channels. Products take codes with their shift left in, less 128 if `signed`; the biases make up
    for that. If it `rounds_state`, h is kept as what its code stands for.
    """
    weights, longest = (weights[:-1], weights[-1]) if packed else (weights, None)
    _check(x, weights, cell, roles, len(reverse), merge, activations, scales)
    codes = None if data_scale is None else DataCodes(data_scale, data_shift, signed)
    dtype = DType.F32 if codes else x.dtype
    groups, steps, batch, wide = len(reverse), x.shape[0], x.shape[-2], dtype.computed_as
    p = {role: _stacked(weights[n :: len(roles)], dtype, bool(codes)) for n, role in enumerate(roles)}
    if codes:
        x, p = codes.taken(x), p | {role: _in_steps(p, role) for role in _MATRICES if role in p}
    functions = [_scaling(scale) for scale in scales] or [_FUNCTIONS[name] for name in activations]
    hidden = p["weight_hr"].shape[1] if "weight_hr" in p else p["weight_hh"].shape[1]
    widths = [p["weight_hh"].shape[1], *[hidden] * (cell == "lstm")]
    batch = batch if longest is None or lengths is None else lengths.shape[-1]
    states = [
        full(x.builder, (groups, batch, width), 0, wide)
        if given is None
        else cast(narrow(given, 0, index * groups, groups), wide)
        for width, given in zip(widths, (initial_h, initial_c), strict=False)
    ]
    if attention is not None and cell in ("rnn", "lstm"):
        raise ModelError(f"attention: the cell {cell} takes none")
    sequences = [x, *([] if attention is None else [unsqueeze(attention, 2)])]
    sequences = [s if s.rank == 4 else unsqueeze(s, 1) for s in sequences]
    sequences = [broadcast_to(s, (steps, groups, *s.shape[2:])) for s in sequences]
    equations, order = _CELLS[cell]
    own = cells.Cell(
        *(p["weight_ih"], p["weight_hh"], p.get("bias_ih"), p.get("bias_hh"), order, functions),
        rounded=codes.coded if codes else lambda h: h,
        peepholes=split(p["weight_peephole"], 3) if "weight_peephole" in p else (),
        projection=p.get("weight_hr"),
        projection_bias=p.get("bias_hr"),
    )

    def step(state: list[Tensor], now: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        h, *others = equations(own, codes.operand(now[0]) if codes else now[0], *state, *now[1:])
        return [codes.rounded(h) if codes and rounds_state else h, *others], [cast(h, dtype)]

    if longest is None or lengths is None:
        ends = (
            None if lengths is None else broadcast_to(bounded(lengths, 0, steps, "lengths"), (groups, batch))
        )
        finals, (y,) = scan(x.builder, step, states, sequences, steps, reverse=reverse, lengths=ends)
    else:
        most = longest.shape[0]
        spans = checked_spans(lengths, steps, most)
        states = [unsqueeze(move_axis(state, 1, 0), 2) for state in states]
        finals, (y,) = scan(
            x.builder, step, states, sequences, steps, reverse=reverse, lengths=spans, longest=most
        )
        finals = [move_axis(squeeze(state, 2), 0, 1) for state in finals]
    if merge == "sum":
        forward, backward = (cast(squeeze(part, 1), wide) for part in split(y, 2, 1))
        y = cast(forward + backward, dtype)
    return [join(move_axis(y, 1, 0), -1) if merge == "concat" else y, *finals]


def _check(
    x: Tensor,
    weights: Sequence[Tensor],
    cell: str,
    roles: Sequence[str],
    groups: int,
    merge: str,
    activations: Sequence[str],
    scales: Sequence[float],
) -> None:
    """Checks a layer's ranks and options. The ops that it expands into check the sizes."""
    ranks = [2 if role in _MATRICES else 1 for role in roles] * groups
    if not set(_MATRICES[:2]) <= set(roles) or [w.rank for w in weights] != ranks:
        raise ModelError(f"weights: expected the matrices and vectors {list(roles)} for each direction")
    if x.rank not in (3, 4) or groups not in (1, 2) or (merge == "sum" and groups != 2):
        raise ModelError(f"x of rank {x.rank} and {groups} directions do not suit the merge {merge!r}")
    count = {"rnn": 1, "lstm": 5}.get(cell, 3)
    if len(scales or activations) != count or not _FUNCTIONS.keys() >= set(activations):
        raise ModelError(f"activations: expected {count} of {list(_FUNCTIONS)}, got {list(activations)}")


def _stacked(directions: Sequence[Tensor], dtype: DType, in_bytes: bool) -> Tensor:
    """Stacks one weight of all directions. Matrices get the data's `dtype` unless `in_bytes`, and vectors
    that of sums.
    """
    if directions[0].rank == 1:
        return unsqueeze(stack([cast(v, dtype.computed_as) for v in directions], 0), 1)
    return move_axis(stack([cast(w, DType.I8 if in_bytes else dtype) for w in directions], 0), 1, 2)


def _in_steps(p: Mapping[str, Tensor], role: str) -> Tensor:
    if (steps := p.get(role.replace("weight", "step"))) is None:
        raise ModelError(f"weights: expected the steps of {role}")
    return dequantized(p[role], steps, None)


def _scaling(scale: float) -> cells.Function:
    return lambda x: x * scale
