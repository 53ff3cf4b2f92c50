"""The table of one state of a pool, on the host or on a GPU."""

from typing import Any

import numpy as np

from recurro.api.streaming.slots import INITIAL_ROW
from recurro.compiler.transfers import DTYPE_NAMES, is_on_gpu
from recurro.errors import InputError
from recurro.ir.dtype import Array, DType


def new_table(name: str, initial: Array, rows: int, gpu: int | None) -> Any:
    """Its other rows hold anything."""
    shape = (rows, *initial.shape)
    if gpu is not None and initial.dtype.name in DTYPE_NAMES:
        from recurro.runtime.cuda.arrays import empty_on_gpu

        table: Any = empty_on_gpu(DType.of(initial.dtype), shape, gpu)
    else:
        try:
            table = np.empty(shape, initial.dtype)
        except MemoryError:
            size = f"{rows * initial.nbytes:,} bytes"
            raise InputError(f"capacity: the state {name!r} would take {size}, which is too much") from None
    write_row(table, INITIAL_ROW, initial)
    return table


def read_row(table: Any, row: int) -> Array:
    return np.asarray(table.row(row).to_host(None) if is_on_gpu(table) else table[row, ...].copy())


def write_row(table: Any, row: int, state: Array) -> None:
    if is_on_gpu(table):
        table.row(row).assign(state, None)
    else:
        table[row] = state
