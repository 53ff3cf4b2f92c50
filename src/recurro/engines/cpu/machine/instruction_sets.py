"""One record for each instruction set, with all that the CPU engine writes differently for it."""

from dataclasses import dataclass

from recurro.ir.dtype import DType

#: The size of a row of a matrix unit's register, which is also that of a line of the cache.
ROW_BYTES = 64


@dataclass(frozen=True)
class DotInstruction:
    """A vector instruction that adds a short dot product to each 32-bit lane of a sum.

    In both factors, the terms of a lane lie side by side, and fill it.
    """

    #: Any of the `features` gives the `intrinsic`, in which `{bits}` stands for the vector's width.
    features: frozenset[str]
    intrinsic: str
    operand: DType
    weights: DType
    takes_weights_first: bool = False

    @property
    def depth(self) -> int:
        """The number of terms in a lane."""
        return 4 // self.operand.itemsize

    @property
    def sums(self) -> DType:
        return self.operand.accumulated_as


@dataclass(frozen=True)
class MatrixUnit:
    """A matrix unit has so many `registers`, each of which holds a square of 32-bit words.

    One of its `products` does the work of a `DotInstruction` for each row and each word of an operand's
    square, with a row of the weights' square for each word. The other strings name intrinsics.
    """

    registers: int
    products: tuple[DotInstruction, ...]
    #: The bytes that `configure` is given, so that every register has its full size.
    shapes: tuple[int, ...]
    configure: str
    release: str
    zero: str
    load: str
    load_passing: str
    store: str

    @property
    def side(self) -> int:
        return ROW_BYTES // 4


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
    #: Those that give a multiply-add with a single rounding.
    fma_features: frozenset[str]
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
    #: Its instructions for dot products, with at most one for operands of each size.
    dots: tuple[DotInstruction, ...]
    matrix_unit: MatrixUnit | None = None


_VNNI = frozenset({"avx512vnni", "avxvnni"})
VPDPBUSD = DotInstruction(_VNNI, "llvm.x86.avx512.vpdpbusd.{bits}", DType.U8, DType.I8)
VPDPWSSD = DotInstruction(_VNNI, "llvm.x86.avx512.vpdpwssd.{bits}", DType.I16, DType.I16)
SDOT = DotInstruction(frozenset({"dotprod"}), "llvm.aarch64.neon.sdot.v4i32.v16i8", DType.I8, DType.I8, True)
#: Both of these flush denormals in any mode. x86's rounds each sum to the nearest, and Arm's to odd.
VDPBF16PS = DotInstruction(
    frozenset({"avx512bf16"}), "llvm.x86.avx512bf16.dpbf16ps.{bits}", DType.BF16, DType.BF16, True
)
BFDOT = DotInstruction(
    frozenset({"bf16"}), "llvm.aarch64.neon.bfdot.v4f32.v8bf16", DType.BF16, DType.BF16, True
)
#: Its product of bfloat16 flushes denormals in any mode too, and rounds each sum to the nearest.
AMX = MatrixUnit(
    registers=8,
    products=(
        DotInstruction(frozenset({"amx-bf16"}), "llvm.x86.tdpbf16ps", DType.BF16, DType.BF16),
        DotInstruction(frozenset({"amx-int8"}), "llvm.x86.tdpbusd", DType.U8, DType.I8),
        DotInstruction(frozenset({"amx-int8"}), "llvm.x86.tdpbssd", DType.I8, DType.I8),
    ),
    # Palette 1. Then come the bytes in a row of each of 16 registers, as uint16, and the rows of each.
    shapes=(1, *[0] * 15, *[ROW_BYTES, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8),
    configure="llvm.x86.ldtilecfg",
    release="llvm.x86.tilerelease",
    zero="llvm.x86.tilezero",
    load="llvm.x86.tileloadd64",
    load_passing="llvm.x86.tileloaddt164",
    store="llvm.x86.tilestored64",
)

X86_64 = InstructionSet(
    names=("x86-64", "x86_64", "amd64"),
    triple="x86_64-unknown-linux-gnu",
    default_cpu="x86-64-v3",
    required=frozenset({"sse4.2"}),
    float16_features=frozenset({"f16c"}),
    fma_features=frozenset({"fma"}),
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
    dots=(VPDPBUSD, VPDPWSSD, VDPBF16PS),
    matrix_unit=AMX,
)
AARCH64 = InstructionSet(
    names=("aarch64", "arm64"),
    triple="aarch64-unknown-linux-gnu",
    default_cpu="generic",
    required=frozenset(),
    float16_features=frozenset(),
    fma_features=frozenset(),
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
    dots=(SDOT, BFDOT),
)
INSTRUCTION_SETS = (X86_64, AARCH64)
