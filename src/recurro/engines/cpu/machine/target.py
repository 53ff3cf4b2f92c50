"""The machine that code is written for, and the assembler that turns IR text into its object code."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from recurro.engines.cpu.machine.choices import Choices
from recurro.errors import UnsupportedError
from recurro.ir.dtype import DType
from recurro.lower.translate.block import Integers
from recurro.runtime.uninterrupted import uninterrupted

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@dataclass(frozen=True)
class Target:
    """`features` lists what the processor has, in LLVM's words. Cache sizes are one core's, in bytes."""

    triple: str
    cpu: str
    features: frozenset[str]
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    #: They reach every schedule with the machine, but do not make it another one.
    choices: Choices = field(default=Choices(), compare=False, repr=False)

    @functools.cached_property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @functools.cached_property
    def vector_bytes(self) -> int:
        return 64 if "avx512vl" in self.features else 32 if "avx2" in self.features else 16

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def converts_float16(self) -> bool:
        return not self.is_x86 or "f16c" in self.features

    @property
    def float16_lanes(self) -> int:
        """With so many, float16 is widened fastest. Zen 4 is a third slower with 16 than with twice 8."""
        return 8 if self.cpu == "znver4" else self.lanes(DType.F32)

    @property
    def dotted_bytes(self) -> DType | None:
        """The operand of the instruction that adds four products with signed bytes, if there is one."""
        if not self.features.isdisjoint({"avx512vnni", "avxvnni"}):
            return DType.U8
        return DType.I8 if "dotprod" in self.features else None

    @property
    def integers(self) -> Integers:
        dotted = self.dotted_bytes
        return Integers(dotted or (DType.I8 if self.is_x86 else None), dotted is not None, self.is_x86)

    @property
    def has_quick_l3(self) -> bool:
        """AMD's is read nearly as fast as L2, and that of Intel's servers at a fifth of the rate."""
        return self.cpu.startswith("znver")

    def read_rate(self, size: float) -> float:
        """Roughly, the bytes a cycle at which one core can read `size` bytes over and over."""
        if size <= self.l1_bytes:
            return 2 * self.vector_bytes
        return 32 if size <= 0.9 * self.l2_bytes else 14

    def lanes(self, dtype: DType) -> int:
        """How many elements fill a register, once they are in the type that arithmetic on them uses."""
        return self.vector_bytes // dtype.computed_as.itemsize


_AVX2 = frozenset({"sse4.2", "avx2", "fma", "f16c"})
TARGETS: Mapping[str, Target] = {
    "sse": Target(_X86, "x86-64-v2", frozenset({"sse4.2"})),
    "avx2": Target(_X86, "x86-64-v3", _AVX2),
    "avx2-vnni": Target(_X86, "alderlake", _AVX2 | {"avxvnni"}),
    "avx512": Target(_X86, "x86-64-v4", _AVX2 | {"avx512vl"}),
    "avx512-vnni": Target(_X86, "cascadelake", _AVX2 | {"avx512vl", "avx512vnni"}),
    "neon": Target(_ARM, "generic", frozenset({"neon"})),
    "neon-dot": Target(_ARM, "neoverse-n1", frozenset({"neon", "dotprod"})),
}


@functools.cache
def host_target() -> Target:
    return uninterrupted(_read_host)


def _read_host() -> Target:
    triple = llvm.get_process_triple()
    features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    if not (
        triple.startswith(("aarch64", "arm64")) or (triple.startswith("x86_64") and "sse4.2" in features)
    ):
        raise UnsupportedError(f"the CPU engine needs x86-64 with SSE4.2, or aarch64; this is {triple}")
    return Target(triple, llvm.get_host_cpu_name(), features, **_cache_sizes())


def assemble(text: str, target: Target) -> bytes:
    """The object code of a module. The text is explicit already, so it goes through no IR passes."""
    return uninterrupted(lambda: _assemble(text, target))


def _assemble(text: str, target: Target) -> bytes:
    machine = _machine(target)
    # Types and constants live as long as their context, so each module gets one of its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        return bytes(machine.emit_object(module))


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # A virtual machine may hide features that its processor's name implies.
    hidden = set(llvm.get_host_cpu_features()) - target.features if target == host_target() else set()
    flags = [*(f"+{name}" for name in sorted(target.features)), *(f"-{name}" for name in sorted(hidden))]
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=",".join(flags), opt=2, reloc="pic", codemodel="small"
    )


def _cache_sizes() -> dict[str, Any]:
    """Linux publishes them. Elsewhere the defaults stand."""
    sizes = {}
    for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        level, kind = (size.with_name(name).read_text().strip() for name in ("level", "type"))
        if level in ("1", "2") and kind != "Instruction":
            sizes[f"l{level}_bytes"] = int(size.read_text().strip().removesuffix("K")) << 10
    return sizes
