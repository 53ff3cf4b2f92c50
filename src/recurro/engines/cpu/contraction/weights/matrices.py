"""Recognises weights that arrive at run time as plain matrices, and reads them there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from recurro.engines.cpu.kernel.accesses import Accesses
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.kernel.scalars import ScalarEmitter
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Symbol, bounds, stride_of, symbols_of, total
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Product, sums_of
from recurro.lower.offsets import points, strides
from recurro.lower.scalar import Buffer, Choose, Convert, Load, Scalar, extent, walk


@dataclass(frozen=True)
class FedMatrix:
    """How the weights of each of a product's sums lie.

    Every weight is `form`: the `load`, perhaps converted, whose buffer stands for the address of the first
    element that is wanted.
    """

    form: Scalar
    load: Load
    summed: tuple[Symbol, ...]
    unit: Symbol

    @property
    def along_depth(self) -> bool:
        """Whether neighbours in memory belong to one unit, and else to one step of the depth."""
        return stride_of(self.load.offset, self.unit) != 1

    @property
    def is_rounded(self) -> bool:
        size = self.load.buffer.dtype.itemsize
        return any(isinstance(x, Convert) and x.type.itemsize < size for x in walk([self.form]))

    def values(self, frame: Frame, start: LlvmValue, at: Sequence[Point]) -> list[LlvmValue]:
        """The weights at some points, which are counted from the element at `start`."""
        frame.bind(self.load.buffer, start)
        return ScalarEmitter(frame).values(self.form, at)


def matrix_of(kernel: Contraction, term: Product, lanes: int) -> FedMatrix | None:
    """None unless the weights are floats, of which whole vectors lie along the units or along the depth."""
    loads = [x for x in walk(term.weights.values()) if isinstance(x, Load)]
    units, depth = extent(kernel.unit), points(term.axes)
    if (
        not loads
        or any(x.buffer.role == "constant" for x in loads)
        or not all(
            x.dtype.is_float and x.dtype is loads[0].dtype for x in (*sums_of(kernel.scalars), term.operand)
        )
        or not (isinstance(units, int) and isinstance(depth, int) and units >= lanes > 1)
    ):
        return None
    buffer, axes = Buffer(loads[0].buffer.dtype, loads[0].buffer.size), (*term.axes, kernel.unit)
    form, *others = {_form(weight, axes, buffer) for weight in term.weights.values()}
    if form is None or others:
        return None
    (load,) = (x for x in walk([form]) if isinstance(x, Load))
    matrix = FedMatrix(form, load, term.axes, kernel.unit)
    has_runs = len(term.axes) == 1 == stride_of(load.offset, term.axes[-1]) and depth >= lanes
    return matrix if has_runs or not matrix.along_depth else None


def is_cached(term: Product, target: Target) -> bool:
    """Whether its weights come from small buffers that earlier kernels have filled."""
    return all(
        x.role in ("scratch", "output") and bounds(x.size)[1] * x.dtype.itemsize <= target.l2_bytes // 2
        for x in term.weight_buffers
    )


def address_of_weight(frame: Frame, weight: Scalar, point: Point) -> LlvmValue:
    """Where a matrix's weight lies, in the first lane of a point."""
    accesses, code = Accesses(frame), frame.code
    if isinstance(weight, Convert):
        return address_of_weight(frame, weight.operand, point)
    if isinstance(weight, Load):
        return accesses.address(frame.pointer(weight.buffer), weight.buffer.dtype, weight.offset, point)
    assert isinstance(weight, Choose)
    holds = accesses.all_nonnegative(weight.conditions, point)
    if isinstance(holds, bool):
        return address_of_weight(frame, weight.inside if holds else weight.outside, point)
    return code.select(holds, *(address_of_weight(frame, x, point) for x in (weight.inside, weight.outside)))


@contextmanager
def each_address(addresses: Sequence[LlvmValue]) -> Iterator[tuple[Index, LlvmValue]]:
    """A loop over some addresses, with their numbers."""
    code = addresses[0].code
    table = code.stack(DType.I64, len(addresses), 8)
    for n, address in enumerate(addresses):
        code.store(address, code.at(table, n, DType.I64))
    with code.loop(0, len(addresses)) as each:
        yield each.index, code.load(code.at(table, each.index, DType.I64), None)


def _form(weight: Scalar, axes: tuple[Symbol, ...], matrix: Buffer) -> Scalar | None:
    """The weight as a load from `matrix`, if it only chooses among matrices that lie alike."""
    match weight:
        case Load(buffer, offset) if buffer.dtype is matrix.dtype and (steps := strides(offset, axes)):
            return Load(matrix, total(step * axis.dim for step, axis in zip(steps, axes, strict=True)))
        case Convert(operand, dtype) if inner := _form(operand, axes, matrix):
            return Convert(inner, dtype)
        case Choose(conditions, inside, outside) if all(symbols_of(x).isdisjoint(axes) for x in conditions):
            first, second = (_form(side, axes, matrix) for side in (inside, outside))
            return first if first is second else None
    return None
