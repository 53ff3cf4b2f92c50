"""Writes the instructions of a matrix unit, by following its record. Registers are named by number."""

from recurro.engines.cpu.llvm.writer import Index, LlvmValue, Writer
from recurro.engines.cpu.machine.instruction_sets import DotInstruction
from recurro.ir.dtype import DType


class MatrixRegisters:
    """The registers of the target's matrix unit. A thread must `open` them first, and `release` them."""

    def __init__(self, code: Writer) -> None:
        assert code.target.isa.matrix_unit is not None
        self._code, self.unit = code, code.target.isa.matrix_unit

    def open(self) -> None:
        code, shapes = self._code, self.unit.shapes
        record = code.stack(DType.U8, len(shapes))
        code.store(code.sequence(shapes, DType.U8), record)
        code.call_void(self.unit.configure, record)

    def release(self) -> None:
        """The operating system then need not save them whenever it switches threads."""
        self._code.call_void(self.unit.release)

    def zero(self, register: int) -> None:
        self._code.call_void(self.unit.zero, self._name(register))

    def load(self, register: int, start: LlvmValue, pitch: int, *, passing: bool = False) -> None:
        """Rows lie `pitch` bytes apart. Data that is only `passing` pushes nothing out of L1."""
        name = self.unit.load_passing if passing else self.unit.load
        self._code.call_void(name, self._name(register), start, pitch)

    def store(self, register: int, start: LlvmValue, pitch: Index) -> None:
        self._code.call_void(self.unit.store, self._name(register), start, pitch)

    def multiply(self, instruction: DotInstruction, sums: int, operand: int, weights: int) -> None:
        self._code.call_void(instruction.intrinsic, *map(self._name, (sums, operand, weights)))

    def _name(self, register: int) -> LlvmValue:
        return self._code.constant(register, DType.U8)
