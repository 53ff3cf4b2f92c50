"""The settings that all the kernels of one program are generated with."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from recurro.ir.dims import Dim, bounds, evaluate, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Product
from recurro.lower.scalar import Choose, Convert, Load, Number, Scalar
from recurro.lower.translate.block import Integers, LoweringOptions
from recurro.runtime.cuda.commands import GpuTarget

HALVES = (DType.F16, DType.BF16)
#: A size that is not known is scheduled for as if it were this.
_TYPICAL_SIZE = 64
#: Tensor cores and cuBLASLt multiply signed bytes.
LOWERING_OPTIONS = LoweringOptions(
    gathers=True, directions_inside_rows=True, integers=Integers(bytes=DType.I8, halves=True)
)


@dataclass(frozen=True)
class CudaContext:
    """The GPU and the options that one program is generated for.

    `precision` is that of the operands of float32 products, or None for the model's own.
    """

    target: GpuTarget
    precision: str | None = None
    #: The values that some fields of each recurrence's schedule must have.
    choices: Mapping[str, object] = field(default_factory=dict)
    #: Where to find the scalar functions that are not the exact ones.
    namespaces: Mapping[str, str] = field(default_factory=dict)
    #: Whether the compiler may fuse a recurrence's products into sums, as it sees fit in each kernel.
    fuses: bool = True
    #: Whether a recurrence's sigmoid reaches a logarithm or a divisor, which a quick one's zeros would spoil.
    exact_sigmoids: bool = False
    #: The same for its exponentials, which a register scan takes quickly.
    exact_exponentials: bool = False
    #: The same for the sigmoids after a loop's products.
    exact_loop_sigmoids: bool = False
    #: The number of each thing whose range is checked.
    checks: dict[str, int] = field(default_factory=dict)

    def multiplied_as(self, factors: list[Scalar], dtype: DType) -> DType:
        """The type in which to hold the factors of a product that sums in `dtype`."""
        if dtype is DType.I32 and all(factor.dtype is DType.I8 for factor in factors):
            return DType.I8
        if dtype is not DType.F32:
            return dtype
        asked = {"fp32": DType.F32, "fp16": DType.F16, "bf16": DType.BF16}.get(self.precision or "")
        return asked or _common(factors, dtype)

    @property
    def splits(self) -> bool:
        """Whether float32 products may go to tensor cores in parts. That takes sm_90's groups of warps."""
        return self.precision in (None, "tf32-conv") and self.target.capability == 90

    def recurrence_namespaces(self, cores: DType | None) -> Mapping[str, str]:
        """Where a recurrence whose state is multiplied as `cores` finds its scalar functions."""
        gates = dict.fromkeys(("sigmoid", "tanh"), "rough" if cores in HALVES else "quick")
        namespaces = {"mul": "quick", **gates} if self.fuses else self.namespaces
        return {**namespaces, "sigmoid": "op"} if self.exact_sigmoids else namespaces

    def allows_tf32(self, product: Product) -> bool:
        return self.precision == "tf32" or (self.precision == "tf32-conv" and product.convolves)


def typical(dim: Dim, size: int = _TYPICAL_SIZE) -> int:
    """The value of `dim` to schedule for, where a symbol with no likely value is `size`."""
    sizes = {s: min(max(s.likely or size, s.low), bounds(s.dim)[1]) for s in symbols_of(dim)}
    return max(evaluate(dim, sizes), 1)


def _common(scalars: list[Scalar], otherwise: DType) -> DType:
    """The 16-bit type that holds all their values exactly, if there is one."""
    found = {_storage(x) for x in scalars if not (isinstance(x, Number) and x.value == 0)}
    return found.pop() if len(found) == 1 and found <= set(HALVES) else otherwise


def _storage(scalar: Scalar) -> DType:
    match scalar:
        case Load(buffer):
            return buffer.dtype
        case Convert(operand, dtype):
            return _storage(operand) if dtype is DType.F32 else dtype
        case Choose(_, inside, outside):
            return _common([inside, outside], scalar.dtype)
    return scalar.dtype
