"""Measures one core's peak FMA rate and its read bandwidth, which bound how fast a layer can be."""

import ctypes
import functools
import operator
from collections.abc import Callable

import numpy as np

from recurro.engines.cpu.llvm.assembler import assemble
from recurro.engines.cpu.llvm.types import INDEX, POINTER
from recurro.engines.cpu.llvm.writer import Module, Writer
from recurro.engines.cpu.machine.target import host_target
from recurro.ir.dtype import DType
from recurro.runtime.loader import Library
from recurro.runtime.race import Call, race

ROUNDS = 7
FMA_TRIPS = 100_000
READ_BYTES = 32 << 20  # in each call, so that the call's own cost vanishes
LOADS_PER_TRIP = 8


def fma_rate() -> float:
    """FLOPs a second, in float32."""
    lanes, chains = host_target().lanes(DType.F32), host_target().registers * 3 // 4
    return 2 * lanes * chains * FMA_TRIPS / _best_time(fma_chains(chains))


def read_rate(size: int) -> float:
    """Bytes a second, reading `size` bytes over and over from whichever cache holds that many."""
    call, count = reading(size)
    return count / _best_time(call)


@functools.cache
def fma_chains(chains: int) -> Call:
    """A call that does `FMA_TRIPS` multiply-adds to each of so many vectors."""
    code, lanes = Writer(Module(host_target())), host_target().lanes(DType.F32)
    cells = code.parameter(POINTER)
    places = [code.at(cells, n * lanes, DType.F32) for n in range(chains + 2)]
    a, b, *sums = (code.load(place, DType.F32, lanes) for place in places)
    with code.loop(0, FMA_TRIPS, carried=sums) as each:
        each.values = [code.fma(a, b, total) for total in each.values]
    for total, place in zip(each.values, places[2:], strict=True):
        code.store(total, place)
    function, zeros = linked(code), np.zeros(len(places) * lanes, np.float32)
    return lambda: function(zeros.ctypes.data)


def reading(size: int) -> tuple[Call, int]:
    """A call that reads about `size` bytes over and over, and how many it reads in all."""
    trip = LOADS_PER_TRIP * host_target().vector_bytes
    size = max(1, size // trip) * trip
    function, memory, passes = _reader(), np.ones(size + trip, np.uint8), max(1, READ_BYTES // size)
    skipped = -memory.ctypes.data % trip
    return lambda: function(memory.ctypes.data + skipped, size, passes), passes * size


def linked(code: Writer) -> Callable[..., None]:
    """A written function whose arguments are pointers and int64s. It runs without the GIL."""
    code.module.define("probe", code, exported=True)
    library = Library([assemble(code.module.text(), code.target)], ["probe"])
    return lambda *words: ctypes.CFUNCTYPE(None)(library["probe"])(*map(ctypes.c_void_p, words))


@functools.cache
def _reader() -> Callable[..., None]:
    """The loaded vectors are combined and stored, so that LLVM must load them."""
    code, width = Writer(Module(host_target())), host_target().vector_bytes
    data, size, passes = (code.parameter(type) for type in (POINTER, INDEX, INDEX))
    with code.loop(0, passes, carried=[code.constant(0, DType.U8, width)] * LOADS_PER_TRIP) as outer:
        with code.loop(0, size, LOADS_PER_TRIP * width, outer.values) as trip:
            places = (code.at(data, trip.index + n * width) for n in range(LOADS_PER_TRIP))
            trip.values = [
                x ^ code.load(at, DType.U8, width) for x, at in zip(trip.values, places, strict=True)
            ]
        outer.values = trip.values
    code.store(functools.reduce(operator.xor, outer.values), data)
    return linked(code)


def _best_time(call: Call) -> float:
    return min(race({"probe": call}, rounds=ROUNDS).samples["probe"])
