"""Measures one core's peak FMA rate and its read bandwidth, which bound how fast a layer can be."""

import ctypes
import functools
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from recurro.runtime.race import Call, race

ROUNDS = 7
FMA_TRIPS = 100_000
READ_BYTES = 32 << 20  # in each call, so that the call's own cost vanishes
LOADS_PER_TRIP = 8


def fma_rate() -> float:
    """FLOPs a second, in float32."""
    lanes, chains = _vector_unit()
    buffer = np.zeros((chains + 2) * lanes, np.float32)
    probe = _probe("fma")
    return 2 * lanes * chains * FMA_TRIPS / _best_time(lambda: probe(buffer.ctypes.data, FMA_TRIPS, 0))


def read_rate(size: int) -> float:
    """Bytes a second, reading `size` bytes over and over from whichever cache holds that many."""
    trip_bytes = LOADS_PER_TRIP * 4 * _vector_unit()[0]
    trips, passes = max(1, size // trip_bytes), max(1, READ_BYTES // size)
    buffer = np.ones((trips + 1) * trip_bytes, np.uint8)
    aligned = buffer.ctypes.data + -buffer.ctypes.data % trip_bytes
    probe = _probe("read")
    return passes * trips * trip_bytes / _best_time(lambda: probe(aligned, trips, passes))


def _best_time(call: Call) -> float:
    return min(race({"probe": call}, rounds=ROUNDS).samples["probe"])


def _vector_unit() -> tuple[int, int]:
    """The float32 lanes of a register, and how many independent sums keep the FMA units busy."""
    features = llvm.get_host_cpu_features()
    if features.get("avx512f"):
        return 16, 24
    if features.get("avx"):
        return 8, 12
    return 4, 24 if features.get("neon") else 12


def _probe(name: str) -> Any:
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    return signature(_engine().get_function_address(f"probe_{name}"))


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=3
    )
    lanes, chains = _vector_unit()
    engine = llvm.create_mcjit_compiler(
        llvm.parse_assembly(_fma_ir(lanes, chains) + _read_ir(lanes)), machine
    )
    engine.finalize_object()
    return engine


def _for_each(count: int, template: str) -> str:
    return "\n".join(template.replace("#", str(index)) for index in range(count))


def _fma_ir(lanes: int, chains: int) -> str:
    vector, fma = f"<{lanes} x float>", f"@llvm.fmuladd.v{lanes}f32"
    factors = f"{vector} %start{chains}, {vector} %start{chains + 1}"
    return f"""
        declare {vector} {fma}({vector}, {vector}, {vector})
        define void @probe_fma(ptr %buffer, i64 %trips, i64 %unused) {{
        entry:
            {_for_each(chains + 2, f"%at# = getelementptr {vector}, ptr %buffer, i64 #")}
            {_for_each(chains + 2, f"%start# = load {vector}, ptr %at#, align 4")}
            br label %loop
        loop:
            %trip = phi i64 [0, %entry], [%next_trip, %loop]
            {_for_each(chains, f"%sum# = phi {vector} [%start#, %entry], [%next#, %loop]")}
            {_for_each(chains, f"%next# = call {vector} {fma}({factors}, {vector} %sum#)")}
            %next_trip = add i64 %trip, 1
            %more = icmp ult i64 %next_trip, %trips
            br i1 %more, label %loop, label %done
        done:
            {_for_each(chains, f"store {vector} %next#, ptr %at#, align 4")}
            ret void
        }}
    """


def _read_ir(lanes: int) -> str:
    vector = f"<{lanes} x float>"
    return f"""
        define void @probe_read(ptr %buffer, i64 %trips, i64 %passes) {{
        entry:
            br label %outer
        outer:
            %pass = phi i64 [0, %entry], [%next_pass, %passed]
            br label %inner
        inner:
            %trip = phi i64 [0, %outer], [%next_trip, %inner]
            %block = getelementptr [{LOADS_PER_TRIP} x {vector}], ptr %buffer, i64 %trip
            {_for_each(LOADS_PER_TRIP, f"%at# = getelementptr {vector}, ptr %block, i64 #")}
            {_for_each(LOADS_PER_TRIP, f"%value# = load volatile {vector}, ptr %at#")}
            %next_trip = add i64 %trip, 1
            %more_trips = icmp ult i64 %next_trip, %trips
            br i1 %more_trips, label %inner, label %passed
        passed:
            %next_pass = add i64 %pass, 1
            %more_passes = icmp ult i64 %next_pass, %passes
            br i1 %more_passes, label %outer, label %done
        done:
            ret void
        }}
    """
