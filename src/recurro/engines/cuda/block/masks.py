"""Turns the constant masks that a task loads into a word for each thread, with a bit for each turn."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from recurro.engines.cuda.block.spread import BITS, field
from recurro.engines.cuda.block.steps import loads_in, most_points, padded_flat, rewritten
from recurro.engines.cuda.block.tasks import Part, Passes, Task
from recurro.ir.dims import substitute
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Recurrence, Store
from recurro.lower.precompute import precompute
from recurro.lower.scalar import Apply, Buffer, Convert, Load, Number, Position, Rewriter, Scalar, moving

_WORD = 32
_MOST_WORDS = 2


class MaskWord(Load):
    """The load of a thread's word of a mask. A kernel makes it once, at its start."""


def with_masks_in_bits(parts: Sequence[Part]) -> list[Part]:
    return _changed(parts, {})


def _changed(parts: Sequence[Part], tables: dict[bytes, Buffer]) -> list[Part]:
    result: list[Part] = []
    for part in parts:
        if isinstance(part, Passes):
            part = replace(part, parts=tuple(_changed(part.parts, tables)))
        elif isinstance(part, Task):
            masks = (x for x in loads_in(part.kernel.scalars) if x.buffer.dtype is DType.BOOL)
            if given := {
                x: bit for x in masks if x.buffer.data is not None and (bit := _bit(part, x, tables))
            }:
                part = replace(
                    part, kernel=rewritten(part.kernel, Rewriter(given=dict[Scalar, Scalar](given.items())))
                )
        result.append(part)
    return result


def _bit(task: Task, mask: Load, tables: dict[bytes, Buffer]) -> Scalar | None:
    spread, time = task.spread, [task.kernel.time] if isinstance(task.kernel, Recurrence) else []
    load, bits = Load(mask.buffer, substitute(mask.offset, spread.places)), spread.threads.bit_length() - 1
    turns = [x for x in moving(*spread.rounds, *time, *spread.turns) if x in load.symbols]
    axes, count = (*reversed(BITS[:bits]), *turns), most_points(turns)
    if count > _WORD * _MOST_WORDS:
        return None
    store = Store(Buffer(DType.BOOL, most_points(axes)), padded_flat(axes), load)
    if (data := precompute(Map(axes, (store,)))) is None:
        return None
    dtype = DType.U32 if count <= _WORD else DType.U64
    places = np.arange(count, dtype=dtype.numpy)
    words = (data.reshape(-1, count).astype(dtype.numpy) << places).sum(axis=1, dtype=dtype.numpy)
    table = tables.setdefault(
        words.tobytes() + dtype.name.encode(), Buffer(dtype, words.size, "constant", data=words)
    )
    shift = Convert(Position(padded_flat(turns)), dtype)
    bit = Apply("and", (MaskWord(table, field(0, bits)), Apply("shl", (Number(1, dtype), shift))))
    return Apply("lt", (Number(0, dtype), bit))
