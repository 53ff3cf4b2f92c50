"""The ways in which a tile multiplies: how its weights are stored, and the instructions of one step.

Every way is exact for integers. x86's `pmaddubsw` saturates, so it gets only factors with which it cannot.
"""

from dataclasses import dataclass, field
from typing import ClassVar

from recurro.engines.cpu.llvm.conversions import convert, stored_as, widen
from recurro.engines.cpu.llvm.functions import across_lanes
from recurro.engines.cpu.llvm.types import type_of
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.engines.cpu.machine.instruction_sets import DotInstruction
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim, power_of_two, stride_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Product
from recurro.lower.offsets import nominal
from recurro.lower.scalar import Let, Load, Read, Scalar, Widened, extent, walk
from recurro.lower.storage import storage_of
from recurro.runtime.abi import LINE

#: The instructions that add several products at once have no form with fewer lanes.
_LEAST_DOT_LANES = 4
#: From this many rows on, widening the weights costs more than reading them wide.
_MANY_ROWS = 16
#: Even in a large model, weights that fit L1 are packed as suits each variant.
_MAX_UNSHARED_BYTES = 32 << 10
#: A product needs this many steps of `DepthRuns` to pay for adding up their lanes.
_LEAST_RUNS = 6


@dataclass(frozen=True)
class Multiplier:
    """Writes the loads and the multiply-add of one step of a tile.

    This plain one takes one element of the operand in each step, and widens the weights in registers.
    """

    operand: DType
    weights: DType
    sums: DType

    #: How many neighbouring elements of the operand a step takes. A lane has as many weights, side by side.
    depth: int = 1
    #: The model's own dtype of the weights, if they are packed in a wider one.
    origin: DType | None = None

    #: The registers that a step needs besides those of a product of floats.
    spare_registers: ClassVar[int] = 0
    #: Whether the addition to a sum waits for the product, so that many sums must be in flight.
    has_latency: ClassVar[bool] = True
    #: Whether the weights are loaded again for each row, which takes fewer registers.
    reloads: ClassVar[bool] = False

    @property
    def least_lanes(self) -> int:
        return _LEAST_DOT_LANES if self.depth > 1 and self.sums.is_integer else 1

    @property
    def widens_operand(self) -> bool:
        """Whether it converts an operand of 16-bit floats an element at a time."""
        return self.operand is not self.operand.computed_as and type(self) in (Multiplier, _Widening, _Halves)

    def left(self, address: LlvmValue, lanes: int) -> tuple[LlvmValue, ...]:
        """A step's operand in one row."""
        raw = address.code.load(address, stored_as(self.operand))
        return (convert(widen(raw, self.operand), self.sums),)

    def right(self, address: LlvmValue, lanes: int) -> LlvmValue:
        """A step's weights for one vector."""
        raw = address.code.load(address, stored_as(self.weights), lanes)
        return convert(widen(raw, self.weights), self.sums)

    def add(self, left: tuple[LlvmValue, ...], right: LlvmValue, total: LlvmValue) -> LlvmValue:
        return total.code.fma(left[0], right, total)

    def without_first(self, left: tuple[LlvmValue, ...], count: int) -> tuple[LlvmValue, ...]:
        """The operand of a last step that has moved back. The elements that it meets again have weights of
        zero, which is enough for integers. An infinity would give NaN."""
        return left

    def opened(self, start: LlvmValue) -> LlvmValue:
        """A vector's sums in the form that `add` takes."""
        return start

    def closed(self, total: LlvmValue) -> LlvmValue:
        return total

    def operations(self, height: int, columns: int) -> float:
        """How many multiply-adds would take as long as one step's arithmetic."""
        return columns * max(height, 2 * (self.weights is not self.sums))

    def loads(self, height: int, columns: int) -> int:
        return height + columns

    def __str__(self) -> str:
        """Empty for a plain product of floats."""
        if self.sums.is_integer:
            return f"{self.weights} in integers"
        if self.origin:
            return f"{self.origin} weights, packed as {self.weights}"
        return "" if self.weights is self.sums else f"{self.weights} weights"


class _Widening(Multiplier):
    """Multiplies floats by narrow weights, whose loads cannot be folded into the multiply-adds."""

    spare_registers = 1

    def operations(self, height: int, columns: int) -> float:
        return columns * max(height + 0.5, 2)


class _Halves(Multiplier):
    """Multiplies by bfloat16 weights, two to a word. A shift widens one and a mask the other."""

    spare_registers = 2

    def left(self, address: LlvmValue, lanes: int) -> tuple[LlvmValue, ...]:
        following = address.code.at(address, 1, self.operand)
        return (*super().left(address, lanes), *super().left(following, lanes))

    def right(self, address: LlvmValue, lanes: int) -> LlvmValue:
        return address.code.load(address, DType.U32, lanes)

    def add(self, left: tuple[LlvmValue, ...], right: LlvmValue, total: LlvmValue) -> LlvmValue:
        for x, bits in zip(left, (right << 16, right & 0xFFFF0000), strict=True):
            total = total.code.fma(x, total.code.reinterpret(bits, DType.F32), total)
        return total

    def without_first(self, left: tuple[LlvmValue, ...], count: int) -> tuple[LlvmValue, ...]:
        return left[0].code.constant(0, DType.F32), left[1]

    def operations(self, height: int, columns: int) -> float:
        return 2 * height * columns

    def loads(self, height: int, columns: int) -> int:
        return 2 * height + columns


@dataclass(frozen=True)
class Dotted(Multiplier):
    """Adds several products to each sum at once, by following the record of an instruction for that.

    Weights may be stored narrower than the instruction takes them.
    """

    instruction: DotInstruction = field(kw_only=True)

    @staticmethod
    def of(instruction: DotInstruction, weights: DType) -> "Dotted":
        return Dotted(
            instruction.operand, weights, instruction.sums, instruction.depth, instruction=instruction
        )

    @property
    def least_lanes(self) -> int:
        return _LEAST_DOT_LANES

    def left(self, address: LlvmValue, lanes: int) -> tuple[LlvmValue, ...]:
        return (_spread(address, lanes, DType.U32),)

    def right(self, address: LlvmValue, lanes: int) -> LlvmValue:
        raw = address.code.load(address, stored_as(self.weights), self.depth * lanes)
        return address.code.cast(raw, stored_as(self.instruction.weights))

    def add(self, left: tuple[LlvmValue, ...], right: LlvmValue, total: LlvmValue) -> LlvmValue:
        code, dot = total.code, self.instruction
        x, w = code.regroup(left[0], dot.operand), code.regroup(right, dot.weights)
        name = dot.intrinsic.format(bits=32 * total.lanes)
        return code.instruction(name, total.type, total, *((w, x) if dot.takes_weights_first else (x, w)))

    def without_first(self, left: tuple[LlvmValue, ...], count: int) -> tuple[LlvmValue, ...]:
        return left if self.sums.is_integer else (left[0] & 0xFFFF0000,)

    def operations(self, height: int, columns: int) -> float:
        return (height + (self.weights is not self.instruction.weights) / 2) * columns

    def __str__(self) -> str:
        return super().__str__() if self.sums.is_integer else f"pairs of {self.operand}"


class DepthRuns(Multiplier):
    """Fills a vector that has room for more units than there are with a run of the depth for each unit.

    Each unit then has as many partial sums, which are added at the end.
    """

    def left(self, address: LlvmValue, lanes: int) -> tuple[LlvmValue, ...]:
        raw = address.code.load(address, stored_as(self.operand), self.depth)
        run = convert(widen(raw, self.operand), self.sums)
        return (address.code.shuffle(run, run, [*range(self.depth)] * lanes),)

    def right(self, address: LlvmValue, lanes: int) -> LlvmValue:
        return super().right(address, lanes * self.depth)

    def without_first(self, left: tuple[LlvmValue, ...], count: int) -> tuple[LlvmValue, ...]:
        (x,), code = left, left[0].code
        is_new = code.sequence([n % self.depth >= count for n in range(x.lanes)], DType.BOOL)
        return (code.select(is_new, x, 0),)

    def opened(self, start: LlvmValue) -> LlvmValue:
        code, lanes = start.code, start.lanes
        picks = [lanes if n else unit for unit in range(lanes) for n in range(self.depth)]
        return code.shuffle(start, code.constant(0, self.sums, lanes), picks)

    def closed(self, total: LlvmValue) -> LlvmValue:
        for _ in range(self.depth.bit_length() - 1):
            even, odd = (total.code.shuffle(total, total, range(n, total.lanes, 2)) for n in (0, 1))
            total = even + odd
        return total

    def __str__(self) -> str:
        return ", ".join(filter(None, [super().__str__(), f"runs of {self.depth} along the depth"]))


class _Pairs(Multiplier):
    """Multiplies 16-bit integers as x86 can, adding neighbouring products in 32 bits."""

    spare_registers, has_latency = 1, False

    def left(self, address: LlvmValue, lanes: int) -> tuple[LlvmValue, ...]:
        return (_spread(address, lanes, self.operand),)

    def right(self, address: LlvmValue, lanes: int) -> LlvmValue:
        return address.code.cast(address.code.load(address, self.weights, 2 * lanes), DType.I16)

    def add(self, left: tuple[LlvmValue, ...], right: LlvmValue, total: LlvmValue) -> LlvmValue:
        return total.code.settled(total + _pair_sums(left[0], right))

    def operations(self, height: int, columns: int) -> float:
        return (2 * height + (self.weights is not DType.I16)) * columns / 2


@dataclass(frozen=True)
class Magnitudes(Multiplier):
    """Multiplies signed bytes without VNNI. |x| is at most 128, so a pair of its products fits 16 bits.

    Where x is negative the weight's bits are flipped: |x| (-w - 1) = x w - |x|. Each row is first `expand`ed
    into its magnitudes, its signs, and the sum of |x| that this loses.
    """

    count: int = field(kw_only=True)

    spare_registers, has_latency, reloads = 2, False, True

    @property
    def row_bytes(self) -> int:
        return 2 * self._padded + LINE

    def expand(self, source: LlvmValue, row: LlvmValue, lanes: int) -> None:
        code, width = source.code, 4 * lanes

        def lost(x: LlvmValue, k: Index, size: int) -> LlvmValue:
            parts = code.instruction(f"llvm.abs.{x.type.suffix}", x.type, x, code.flag(False)), x >> 7
            for part, start in zip(parts, (0, self._padded), strict=True):
                code.store(code.shuffle(part, part, range(size)), code.at(row, k + start))
            return _quad_sums(*parts)

        whole, total = self.count - self.count % width, code.constant(0, DType.I32)
        if whole:
            with code.loop(0, whole, width, [code.constant(0, DType.I32, lanes)]) as each:
                run = code.load(code.at(source, each.index), DType.I8, width)
                each.values = [each.values[0] + lost(run, each.index, width)]
            total = across_lanes("add", each.values[0])
        for k in range(whole, self.count, 4):
            quad = _spread(code.at(source, min(k, self.count - 4)), _LEAST_DOT_LANES, DType.I8)
            total = total + code.lane(lost(quad, k, 4), 0)
        code.store(-total, code.at(row, 2 * self._padded))

    def shortfall(self, row: LlvmValue) -> LlvmValue:
        """What each sum of an expanded row lacks."""
        return row.code.load(row.code.at(row, 2 * self._padded), DType.I32)

    def left(self, address: LlvmValue, lanes: int) -> tuple[LlvmValue, ...]:
        return tuple(_spread(address.code.at(address, at), lanes, DType.I8) for at in (0, self._padded))

    def right(self, address: LlvmValue, lanes: int) -> LlvmValue:
        return address.code.load(address, DType.I8, 4 * lanes)

    def add(self, left: tuple[LlvmValue, ...], right: LlvmValue, total: LlvmValue) -> LlvmValue:
        return total.code.settled(total + _quad_sums(left[0], right ^ left[1]))

    def operations(self, height: int, columns: int) -> float:
        return 2 * height * columns

    def loads(self, height: int, columns: int) -> int:
        return height * (2 + columns)

    @property
    def _padded(self) -> int:
        return -(-self.count // LINE) * LINE


def is_shared(term: Product) -> bool:
    """Whether a product's weights are packed in strips, which must not depend on the number of rows."""
    buffers = term.weight_buffers
    return all(x.digest for x in buffers) and any(
        nominal(x.size) * x.dtype.itemsize > _MAX_UNSHARED_BYTES for x in buffers
    )


def stored_dtype(operand: Scalar) -> DType:
    """The dtype in which a product's operand lies in memory."""
    return _access(operand)[0]


def packed_dtype(term: Product, sums: DType, target: Target) -> DType:
    """The dtype of a product's weights, or that of its sums if the machine is slow to widen them."""
    weights = storage_of(term.weights.values(), sums)
    return sums if weights is DType.F16 and not target.converts_float16 else weights


def multiplier_of(term: Product, sums: DType, target: Target, rows: int, units: Dim) -> Multiplier:
    """The quickest way for a product that has about so many `rows`."""
    dtype, run, weights = stored_dtype(term.operand), _run(term), packed_dtype(term, sums, target)
    widened = [x.operand for x in walk(term.weights.values()) if isinstance(x, Widened)]
    lanes, origin = lanes_for(units, target.lanes(sums)), storage_of(widened, sums) if widened else None
    is_dotted = target.dots_bfloat16 and sums is DType.F32 and dtype is weights is DType.BF16 and run >= 2
    if sums.is_float and dtype.is_float and weights.is_float:
        depth = min(target.lanes(sums) // lanes, 1 << max(0, (run // _LEAST_RUNS).bit_length() - 1))
        if depth > 1 + is_dotted:
            return DepthRuns(dtype, weights, sums, depth, origin)
    if is_dotted:
        return Dotted.of(target.dots[dtype], weights)
    if weights is DType.BF16 and sums is DType.F32 and run >= 2:
        return _Halves(dtype, weights, sums, 2)
    if sums is DType.I32 and weights is DType.I8 and run >= 4:
        if dtype is target.dotted_bytes:
            return Dotted.of(target.dots[dtype], weights)
        if dtype is DType.I8 and target.isa.multiplies_pairs and len(term.axes) == 1 and not term.valid:
            return Magnitudes(dtype, weights, sums, 4, count=run)
    if dtype is DType.I16 and weights.itemsize <= 2 and weights is not DType.U16 and run >= 2:
        stored = DType.I16 if rows >= _MANY_ROWS and not is_shared(term) else weights
        if dtype in target.dots:
            return Dotted.of(target.dots[dtype], stored)
        if target.isa.multiplies_pairs:
            return _Pairs(dtype, stored, sums, 2)
    return (_Widening if sums.is_float and weights is not sums else Multiplier)(
        dtype, weights, sums, 1, origin
    )


def lanes_for(units: Dim, most: int) -> int:
    """The lanes of the shortest vector that holds all the units, or else `most`."""
    return min(most, power_of_two(units)) if isinstance(units, int) else most


def _access(operand: Scalar) -> tuple[DType, Dim]:
    while isinstance(operand, Let):
        operand = operand.body
    assert isinstance(operand, Load | Read)
    return (
        (operand.buffer.dtype, operand.offset)
        if isinstance(operand, Load)
        else (operand.slot.dtype, operand.unit)
    )


def _run(term: Product) -> int:
    """How many elements of the operand are known to lie side by side along the depth."""
    count, offset = extent(term.axes[-1]), _access(term.operand)[1]
    return count if isinstance(count, int) and stride_of(offset, term.axes[-1]) == 1 else 1


def _spread(address: LlvmValue, lanes: int, dtype: DType) -> LlvmValue:
    """The four bytes at `address` in each of so many 32-bit lanes, as elements of `dtype`."""
    code = address.code
    return code.regroup(code.splat(code.load(address, DType.U32, aligned=False), lanes), dtype)


def _pair_sums(a: LlvmValue, b: LlvmValue) -> LlvmValue:
    name = {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[a.lanes]
    return a.code.instruction(f"llvm.x86.{name}", type_of(DType.I32, a.lanes // 2), a, b)


def _quad_sums(unsigned: LlvmValue, signed: LlvmValue) -> LlvmValue:
    code = signed.code
    name = {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}[signed.lanes]
    pairs = code.instruction(f"llvm.x86.{name}", type_of(DType.I16, signed.lanes // 2), unsigned, signed)
    return _pair_sums(pairs, code.constant(1, DType.I16, pairs.lanes))
