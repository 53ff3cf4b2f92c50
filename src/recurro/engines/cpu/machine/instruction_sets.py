"""One record for each instruction set, with all that the CPU engine writes differently for it."""

from dataclasses import dataclass

from recurro.ir.dtype import DType


@dataclass(frozen=True)
class InstructionSet:
    """An instruction set is a family of processors that one back end of LLVM writes code for.

    Features and intrinsics have LLVM's names.
    """

    #: The names by which users and triples call it, the usual one first.
    names: tuple[str, ...]
    #: The triple of code for other machines, and the CPU that such code is for unless one is named.
    triple: str
    default_cpu: str
    #: The optional features without which the engine cannot run, and those that converting float16 takes.
    required: frozenset[str]
    float16_features: frozenset[str]
    #: The number of vector registers, unless vectors have 64 bytes, and inline assembly's letter for one.
    registers: int
    register_constraint: str
    #: LLVM's level of code generation. On x86-64 the next adds only a second scheduling of the instructions,
    #: which takes a tenth of the time and which the processor does anyway.
    codegen_level: int
    #: The intrinsic that marks a spin loop, and its int32 arguments.
    pause: str
    pause_arguments: tuple[int, ...]
    #: The intrinsics that read and set the floating-point mode. It is an int32 that they reach through a
    #: pointer if `mode_in_memory`, and otherwise an int64 in a register.
    read_mode: str
    write_mode: str
    mode_in_memory: bool
    #: The two modes that kernels run in. Both round to nearest and never trap.
    flushing_denormals: int
    keeping_denormals: int
    #: Whether it has `pmaddwd` and `pmaddubsw`, which multiply integers and add neighbouring products.
    multiplies_pairs: bool
    #: Any of `dot_features` gives the intrinsic `dot`, which adds four products of `dot_operand`s and signed
    #: bytes to each lane of a sum. `{bits}` stands for the vector's width.
    dot_features: frozenset[str]
    dot: str
    dot_operand: DType
    dot_takes_weights_first: bool
    #: `bfloat16_feature` gives the intrinsic `bfloat16_dot`, which adds two products of bfloat16 to each lane
    #: of a sum, and flushes denormals in any mode. Both are empty where the engine uses no such instruction.
    bfloat16_feature: str = ""
    bfloat16_dot: str = ""


X86_64 = InstructionSet(
    names=("x86-64", "x86_64", "amd64"),
    triple="x86_64-unknown-linux-gnu",
    default_cpu="x86-64-v3",
    required=frozenset({"sse4.2"}),
    float16_features=frozenset({"f16c"}),
    registers=16,
    register_constraint="v",
    codegen_level=1,
    pause="llvm.x86.sse2.pause",
    pause_arguments=(),
    read_mode="llvm.x86.sse.stmxcsr",
    write_mode="llvm.x86.sse.ldmxcsr",
    mode_in_memory=True,
    flushing_denormals=0x9FC0,
    keeping_denormals=0x1F80,
    multiplies_pairs=True,
    dot_features=frozenset({"avx512vnni", "avxvnni"}),
    dot="llvm.x86.avx512.vpdpbusd.{bits}",
    dot_operand=DType.U8,
    dot_takes_weights_first=False,
    bfloat16_feature="avx512bf16",
    bfloat16_dot="llvm.x86.avx512bf16.dpbf16ps.{bits}",
)
AARCH64 = InstructionSet(
    names=("aarch64", "arm64"),
    triple="aarch64-unknown-linux-gnu",
    default_cpu="generic",
    required=frozenset(),
    float16_features=frozenset(),
    registers=32,
    register_constraint="w",
    codegen_level=2,
    pause="llvm.aarch64.isb",
    pause_arguments=(15,),
    read_mode="llvm.aarch64.get.fpcr",
    write_mode="llvm.aarch64.set.fpcr",
    mode_in_memory=False,
    flushing_denormals=1 << 24,
    keeping_denormals=0,
    multiplies_pairs=False,
    dot_features=frozenset({"dotprod"}),
    dot="llvm.aarch64.neon.sdot.v4i32.v16i8",
    dot_operand=DType.I8,
    dot_takes_weights_first=True,
)
INSTRUCTION_SETS = (X86_64, AARCH64)
