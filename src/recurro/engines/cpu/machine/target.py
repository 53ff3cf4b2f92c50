"""The machines that code can be written for: this one, and a table of CPU levels for shipping to others."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import llvmlite.binding as llvm

from recurro.engines.cpu.machine.choices import Choices
from recurro.engines.cpu.machine.instruction_sets import (
    AARCH64,
    INSTRUCTION_SETS,
    X86_64,
    DotInstruction,
    InstructionSet,
)
from recurro.engines.cpu.machine.microarchitectures import Microarchitecture, microarchitecture_of
from recurro.errors import UnsupportedError
from recurro.ir.dtype import DType
from recurro.lower.translate.block import Integers
from recurro.runtime.machine import PYTHON_BUILD, offers
from recurro.runtime.os import cache_sizes
from recurro.runtime.uninterrupted import uninterrupted

#: What may follow the instruction set in a triple.
_LINUX = re.compile(r"(-unknown|-pc)?-linux(-gnu|-musl)?\Z")


@dataclass(frozen=True)
class Target:
    """A target is the machine that code is written for: what it can run, and what that costs."""

    isa: InstructionSet
    triple: str
    #: LLVM's names for the processor and for its features.
    cpu: str
    features: frozenset[str]
    #: What a machine must offer to run the code, in the words of `runtime.machine.offers`.
    needs: frozenset[str]
    costs: Microarchitecture
    #: The other processors for which this level is the best choice.
    serves: tuple[str, ...] = ()
    #: Features that LLVM must not use. A virtual machine may hide some that its processor's name implies.
    absent: frozenset[str] = frozenset()
    #: The sizes of one core's caches.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    #: The user's choices reach every schedule with the machine, but do not make it another one.
    choices: Choices = field(default=Choices(), compare=False, repr=False)

    @functools.cached_property
    def vector_bytes(self) -> int:
        return 64 if "avx512vl" in self.features else 32 if "avx2" in self.features else 16

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if self.vector_bytes == 64 else self.isa.registers

    @property
    def fuses_multiply_adds(self) -> bool:
        return self.isa.fma_features <= self.features

    @property
    def converts_float16(self) -> bool:
        return self.isa.float16_features <= self.features

    @functools.cached_property
    def dots(self) -> Mapping[DType, DotInstruction]:
        """Its instructions for dot products, by the dtype of their operand."""
        return {x.operand: x for x in self.isa.dots if x.features & self.features}

    @functools.cached_property
    def matrix_products(self) -> Mapping[DType, DotInstruction]:
        """The instructions of its matrix unit, by the dtype of their operand."""
        products = self.isa.matrix_unit.products if self.isa.matrix_unit else ()
        return {x.operand: x for x in products if x.features & self.features}

    @property
    def dotted_bytes(self) -> DType | None:
        """The operand of the instruction that adds four products with signed bytes, if there is one."""
        return next((dtype for dtype in self.dots if dtype.itemsize == 1), None)

    @property
    def dots_bfloat16(self) -> bool:
        """Whether products of two bfloat16 factors had better use their own instruction."""
        return DType.BF16 in self.dots and self.costs.has_quick_bfloat16

    def keeping_denormals(self) -> "Target":
        """The machine without the instructions that flush denormals in any mode."""
        flushing = (
            x.features for x in (*self.dots.values(), *self.matrix_products.values()) if x.sums.is_float
        )
        return replace(self, features=self.features.difference(*flushing))

    def without_matrix_unit(self) -> "Target":
        """The machine as it is for code that has not asked the operating system for the unit."""
        own = {feature for x in self.matrix_products.values() for feature in x.features}
        return replace(self, features=self.features - own)

    def for_precision(self, precision: str | None) -> "Target":
        splitting = replace(self.choices, split_floats=True)
        return replace(self, choices=splitting) if precision == "fp32-split" else self

    @property
    def integers(self) -> Integers:
        dotted, pairs = self.dotted_bytes, self.isa.multiplies_pairs
        return Integers(dotted or (DType.I8 if pairs else None), dotted is not None, pairs)

    def read_rate(self, size: float) -> float:
        """Roughly, the bytes a cycle at which one core can read `size` bytes over and over."""
        if size <= self.l1_bytes:
            return self.costs.loads_per_cycle * self.vector_bytes
        return self.costs.l2_rate if size <= self.costs.l2_usable * self.l2_bytes else self.costs.l3_rate

    def lanes(self, dtype: DType) -> int:
        """How many elements fill a register, once they are in the type that arithmetic on them uses."""
        return self.vector_bytes // dtype.computed_as.itemsize


def _level(isa: InstructionSet, cpu: str, features: str, needs: str, serves: str = "") -> Target:
    has, asks = frozenset(features.split()), frozenset({PYTHON_BUILD, *needs.split()})
    return Target(isa, isa.triple, cpu, has, asks, microarchitecture_of(cpu), tuple(serves.split()))


_AVX2 = "sse4.2 avx2 fma f16c"
_V2 = "linux-x86_64 SSSE3 SSE42 POPCNT"
_V3 = f"{_V2} AVX2 FMA3 F16C bmi1 bmi2 abm movbe"
_V4 = f"{_V3} AVX512_SKX AVX512F AVX512BW AVX512DQ AVX512VL"
_ARM82 = "linux-aarch64 ASIMD ASIMDHP ASIMDDP atomics lrcpc"
#: The levels that code can be shipped for. The needs of one are all that LLVM may use for it, by NumPy's
#: names or Linux's. A faster level has more of them, since that is how a plan's code is chosen.
TARGETS: Mapping[str, Target] = {
    "sse": _level(
        X86_64, "x86-64-v2", "sse4.2", _V2, "nehalem westmere sandybridge ivybridge goldmont tremont"
    ),
    "avx2": _level(X86_64, "x86-64-v3", _AVX2, _V3, "haswell broadwell skylake znver1 znver2 znver3"),
    "avx2-vnni": _level(X86_64, "alderlake", f"{_AVX2} avxvnni", f"{_V3} avx_vnni gfni"),
    "avx512": _level(X86_64, "x86-64-v4", f"{_AVX2} avx512vl", _V4, "skylake-avx512"),
    "avx512-vnni": _level(
        X86_64,
        "cascadelake",
        f"{_AVX2} avx512vl avx512vnni",
        f"{_V4} AVX512_CLX",
        "icelake-server",
    ),
    # It is tuned for AMD's cores. Others lack SSE4a, so a plan gives them the level above.
    "avx512-bf16": replace(
        _level(
            X86_64,
            "znver4",
            f"{_AVX2} avx512vl avx512vnni avx512bf16",
            f"{_V4} AVX512_CLX AVX512_ICL gfni sse4a avx512_bf16",
            "znver5",
        ),
        costs=microarchitecture_of("znver"),
    ),
    "amx": replace(
        _level(
            X86_64,
            "sapphirerapids",
            f"{_AVX2} avx512vl avx512vnni avx512bf16 amx-tile amx-bf16 amx-int8",
            f"{_V4} AVX512_CLX AVX512_ICL gfni avx512_bf16 avx512_fp16 amx_tile amx_bf16 amx_int8",
            "emeraldrapids graniterapids",
        ),
        l1_bytes=48 << 10,
        l2_bytes=2 << 20,
    ),
    "neon": _level(AARCH64, "generic", "neon", "linux-aarch64 ASIMD", "cortex-a53 cortex-a57 cortex-a72"),
    "neon-dot": _level(AARCH64, "neoverse-n1", "neon dotprod", _ARM82, "cortex-a55 cortex-a76 cortex-a78"),
    "neon-bf16": replace(
        _level(
            AARCH64,
            "neoverse-v1",
            "neon dotprod bf16",
            f"{_ARM82} ASIMDFHM fcma flagm ilrcpc i8mm bf16",
            "neoverse-n2 neoverse-v2",
        ),
        absent=frozenset({"sve", "sha3"}),  # A machine with one of these cores may lack them.
    ),
}


def with_stand_ins(targets: Sequence[Target]) -> list[Target]:
    """The targets, and a level for where the operating system refuses AMX if one of them is for that."""
    return list(dict.fromkeys([*targets, *[TARGETS["avx512-vnni"]] * (TARGETS["amx"] in targets)]))


def named_target(machine: str | None, cpu: str | None) -> Target:
    """The target that a user names. `machine` is an instruction set or a Linux triple.

    With neither name, or the `cpu` "native", it is this machine.
    """
    isa = None if machine is None else _named_isa(_LINUX.sub("", machine))
    if machine is not None and isa is None:
        names = " or ".join(x.names[0] for x in INSTRUCTION_SETS)
        raise UnsupportedError(f"expected the target {names}, on Linux; got {machine!r:.80}")
    if cpu is None:
        cpu = isa.default_cpu if isa else "native"
    known = {name: x for x in TARGETS.values() for name in (x.cpu, *x.serves)} | {"native": host_target()}
    fitting = {name: x for name, x in known.items() if isa in (None, x.isa)}
    if cpu not in fitting:
        what = "a CPU" if machine is None else f"a CPU of {machine}"
        raise UnsupportedError(f"expected {what}, one of {', '.join(fitting)}; got {cpu!r:.80}")
    return fitting[cpu]


def _named_isa(name: str) -> InstructionSet | None:
    return next((isa for isa in INSTRUCTION_SETS if name in isa.names), None)


@functools.cache
def host_target() -> Target:
    return uninterrupted(_read_host)


def _read_host() -> Target:
    triple, cpu, found = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    isa, features = _named_isa(triple.partition("-")[0]), frozenset(filter(found.get, found))
    if isa is None or not isa.required <= features:
        options = ", or ".join(" with ".join([x.names[0], *sorted(x.required)]) for x in INSTRUCTION_SETS)
        raise UnsupportedError(f"the CPU engine needs {options}; this is {triple}")
    costs, absent = microarchitecture_of(cpu), frozenset(found) - features
    caches: dict[str, Any] = {f"l{level}_bytes": size for level, size in cache_sizes().items() if level <= 2}
    host = Target(isa, triple, cpu, features, offers(), costs, absent=absent, **caches)
    return host if "amx_tile" in host.needs else host.without_matrix_unit()
