"""Turns the constant masks that a task loads into a word for each thread, with a bit for each turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from recurro.engines.cuda.block.spread import BITS, field
from recurro.engines.cuda.block.steps import loads_in, most_points, padded_flat, rewritten
from recurro.engines.cuda.block.tasks import Part, Passes, Task
from recurro.engines.cuda.scalars import Scalars
from recurro.ir.dims import Dim, substitute
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Recurrence, Store
from recurro.lower.precompute import precompute
from recurro.lower.scalar import Buffer, Load, Rewriter, Scalar, moving

_WORD = 32
_MOST_WORDS = 4


@dataclass(frozen=True, eq=False)
class MaskBit(Scalar):
    """The bit of this number in a thread's words, which a kernel loads once at its start."""

    words: tuple[Load, ...]
    number: Dim

    @cached_property
    def dtype(self) -> DType:
        return DType.BOOL


class MaskedScalars(Scalars):
    def _compute(self, scalar: Scalar) -> str:
        if not isinstance(scalar, MaskBit):
            return super()._compute(scalar)
        number, words = self.code.index(scalar.number), list(map(self, scalar.words))
        choice = "".join(f"{number} < {_WORD * n} ? {word} : " for n, word in enumerate(words[:-1], 1))
        return f"has_bit({choice}{words[-1]}, {number} % {_WORD})"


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
    rows = np.pad(data.reshape(-1, count), ((0, 0), (0, -count % _WORD)))
    words = []
    for column in np.packbits(rows, axis=1, bitorder="little").view(np.uint32).T:
        table = Buffer(DType.U32, column.size, "constant", data=column.copy())
        words.append(Load(tables.setdefault(column.tobytes(), table), field(0, bits)))
    return MaskBit(tuple(words), padded_flat(turns))
