"""The ways in which a tile multiplies: how its weights are stored, and the instructions of one step.

Every way is exact for integers. x86's `pmaddubsw` saturates, so it gets only factors with which it cannot.
"""

from dataclasses import dataclass
from typing import ClassVar

from recurro.engines.cpu.conversions import convert, stored_as, widen
from recurro.engines.cpu.functions import across_lanes
from recurro.engines.cpu.target import Target
from recurro.engines.cpu.writer import Value, type_of
from recurro.ir.dims import stride_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Product
from recurro.lower.scalar import Let, Load, Read, extent
from recurro.lower.storage import storage_of

#: The integer instructions have no form with fewer lanes.
LEAST_INTEGER_LANES = 4
#: From this many rows on, widening the weights costs more than reading them wide.
_MANY_ROWS = 16


@dataclass(frozen=True)
class Multiplier:
    """Takes one element of the operand in each step. The weights are widened in registers, if need be."""

    operand: DType
    weights: DType
    sums: DType

    #: How many neighbouring elements of the operand a step takes. A lane has as many weights, side by side.
    depth: ClassVar[int] = 1
    #: The registers that a step needs besides those of a product of floats.
    spare_registers: ClassVar[int] = 0
    #: Whether the addition to a sum waits for the product, so that many sums must be in flight.
    has_latency: ClassVar[bool] = True

    def left(self, address: Value, lanes: int) -> tuple[Value, ...]:
        """A step's operand in one row."""
        raw = address.code.load(address, stored_as(self.operand))
        return (convert(widen(raw, self.operand), self.sums),)

    def right(self, address: Value, lanes: int) -> Value:
        """A step's weights for one vector."""
        raw = address.code.load(address, stored_as(self.weights), lanes)
        return convert(widen(raw, self.weights), self.sums)

    def add(self, left: tuple[Value, ...], right: Value, total: Value) -> Value:
        return total.code.fma(left[0], right, total)

    def shortfall(self, start: Value, count: int, lanes: int) -> Value | None:
        """What each sum of a row lacks, after the steps over `count` elements of the operand."""
        return None

    def cycles(self, height: int, columns: int) -> float:
        """The least time of one step's arithmetic."""
        return max(height * columns / 2, columns * (self.weights is not self.sums))

    def _spread(self, address: Value, lanes: int) -> Value:
        """The four bytes at `address`, in every lane."""
        code = address.code
        return code.regroup(code.splat(code.load(address, DType.I32, aligned=False), lanes), self.operand)


class _Pairs(Multiplier):
    """x86 multiplies 16-bit integers, and adds neighbouring products in 32 bits."""

    depth, spare_registers, has_latency = 2, 1, False

    def left(self, address: Value, lanes: int) -> tuple[Value, ...]:
        return (self._spread(address, lanes),)

    def right(self, address: Value, lanes: int) -> Value:
        return address.code.cast(address.code.load(address, self.weights, 2 * lanes), DType.I16)

    def add(self, left: tuple[Value, ...], right: Value, total: Value) -> Value:
        return total.code.settled(total + _pair_sums(left[0], right))

    def cycles(self, height: int, columns: int) -> float:
        return (2 * height + (self.weights is not DType.I16)) * columns / 4


class _FusedPairs(_Pairs):
    """VNNI also adds them to the sum."""

    spare_registers, has_latency = 0, True

    def add(self, left: tuple[Value, ...], right: Value, total: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpwssd.{32 * total.lanes}"
        return total.code.instruction(name, total.type, total, left[0], right)


class _Quads(Multiplier):
    """VNNI and NEON's `sdot` add four products of bytes to a sum."""

    depth = 4

    def left(self, address: Value, lanes: int) -> tuple[Value, ...]:
        return (self._spread(address, lanes),)

    def right(self, address: Value, lanes: int) -> Value:
        return address.code.load(address, DType.I8, 4 * lanes)

    def add(self, left: tuple[Value, ...], right: Value, total: Value) -> Value:
        code = total.code
        if code.target.is_x86:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
            return code.instruction(name, total.type, total, left[0], right)
        return code.instruction("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, right, left[0])

    def cycles(self, height: int, columns: int) -> float:
        return height * columns / 2


class _Magnitudes(_Quads):
    """Signed bytes without VNNI. |x| is at most 128, so a pair of its products fits 16 bits.

    Where x is negative the weight's bits are flipped: |x| (-w - 1) = x w - |x|.
    """

    spare_registers, has_latency = 3, False

    def left(self, address: Value, lanes: int) -> tuple[Value, ...]:
        return _magnitudes_and_signs(self._spread(address, lanes))

    def add(self, left: tuple[Value, ...], right: Value, total: Value) -> Value:
        return total.code.settled(total + _quad_sums(left[0], right ^ left[1]))

    def shortfall(self, start: Value, count: int, lanes: int) -> Value:
        """The sum of |x| where x is negative: what the same steps lose with weights of zero."""
        code, width = start.code, 4 * lanes
        whole, zero = count - count % width, code.constant(0, DType.I32, lanes)
        lost = code.constant(0, DType.I32)
        if whole:
            with code.loop(0, whole, width, [zero]) as each:
                run = code.load(code.at(start, each.index), DType.I8, width)
                each.values = [each.values[0] + _quad_sums(*_magnitudes_and_signs(run))]
            lost = across_lanes("add", each.values[0])
        for k in range(whole, count, 4):
            lost = lost + _quad_sums(*self.left(code.at(start, min(k, count - 4)), lanes))
        return -lost

    def cycles(self, height: int, columns: int) -> float:
        return height * (columns + 0.5)


def multiplier_of(term: Product, sums: DType, target: Target, rows: int) -> Multiplier:
    """The quickest way for a product that has about so many `rows`."""
    operand = term.operand
    while isinstance(operand, Let):
        operand = operand.body
    assert isinstance(operand, Load | Read)
    dtype, offset = (
        (operand.buffer.dtype, operand.offset)
        if isinstance(operand, Load)
        else (operand.slot.dtype, operand.unit)
    )
    weights = storage_of(term.weights.values(), sums)
    if weights is DType.F16 and not target.converts_float16:
        weights = sums
    count = extent(term.axes[-1])
    run = count if isinstance(count, int) and stride_of(offset, term.axes[-1]) == 1 else 1
    if sums is DType.I32 and weights is DType.I8 and run >= _Quads.depth:
        if dtype is target.dotted_bytes:
            return _Quads(dtype, weights, sums)
        if dtype is DType.I8 and target.is_x86:
            return _Magnitudes(dtype, weights, sums)
    if dtype is DType.I16 and weights.itemsize <= 2 and weights is not DType.U16:
        if target.dotted_bytes is DType.U8 and run >= _Pairs.depth:
            return _FusedPairs(dtype, DType.I16 if rows >= _MANY_ROWS else weights, sums)
        if target.is_x86 and run >= _Pairs.depth:
            return _Pairs(dtype, DType.I16 if rows >= _MANY_ROWS else weights, sums)
    return Multiplier(dtype, weights, sums)


def _magnitudes_and_signs(x: Value) -> tuple[Value, Value]:
    code = x.code
    return code.instruction(f"llvm.abs.{x.type.suffix}", x.type, x, code.flag(False)), x >> 7


def _pair_sums(a: Value, b: Value) -> Value:
    name = {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[a.lanes]
    return a.code.instruction(f"llvm.x86.{name}", type_of(DType.I32, a.lanes // 2), a, b)


def _quad_sums(unsigned: Value, signed: Value) -> Value:
    code = signed.code
    name = {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}[signed.lanes]
    pairs = code.instruction(f"llvm.x86.{name}", type_of(DType.I16, signed.lanes // 2), unsigned, signed)
    return _pair_sums(pairs, code.constant(1, DType.I16, pairs.lanes))
