"""Writes a program's `match`, which is `Signature.match` in machine code."""

import functools
import operator

from recurro.engines.cpu.llvm.conversions import stored_as, widen
from recurro.engines.cpu.llvm.indexes import index_of
from recurro.engines.cpu.llvm.types import POINTER, WORD
from recurro.engines.cpu.llvm.writer import LlvmValue, Module, Writer
from recurro.ir.dims import Dim, Symbol, as_symbol
from recurro.ir.dtype import DType
from recurro.ir.signature import Signature

_RELATIONS = {"==": LlvmValue.equals, "!=": LlvmValue.differs, ">=": operator.ge}


def write_match(module: Module, signature: Signature) -> Writer:
    code = Writer(module, WORD)
    shapes, io, dims, extents = (code.parameter(POINTER) for _ in range(4))

    def element(table: LlvmValue, row: int, n: int, dtype: DType) -> LlvmValue:
        raw = code.load(code.at(code.field(table, 8 * row, None), n, dtype), stored_as(dtype))
        return code.cast(widen(raw, dtype), DType.I64)

    def require(conditions: list[LlvmValue]) -> None:
        if conditions:
            with code.when(~functools.reduce(operator.and_, conditions)):
                code.leave(code.constant(0, DType.I32))

    found: list[tuple[Dim, LlvmValue]] = []
    for position, port in enumerate(signature.inputs):
        shape = [(dim, element(shapes, position, n, DType.I64)) for n, dim in enumerate(port.shape)]
        require([size.equals(dim) for dim, size in shape if isinstance(dim, int)])
        found += [(dim, size) for dim, size in shape if not isinstance(dim, int)]
        found += [(dim, element(io, position, n, port.dtype)) for n, dim in enumerate(port.values or ())]
    sizes: dict[Symbol, LlvmValue] = {}
    for dim, size in found:
        if (symbol := as_symbol(dim)) is not None:
            sizes.setdefault(symbol, size)

    def value(dim: Dim) -> LlvmValue:
        return code.value(index_of(code, dim, sizes.__getitem__))

    require([(size >= symbol.low) & (size <= value(symbol.high)) for symbol, size in sizes.items()])
    require([_RELATIONS[guard.relation](value(guard.dim), 0) for guard in signature.guards])
    require([size.equals(value(dim)) for dim, size in found if value(dim) is not size])
    for n, symbol in enumerate(signature.symbols):
        code.store(sizes[symbol], code.at(dims, n, DType.I64))
    for n, dim in enumerate(dim for port in signature.outputs for dim in port.shape):
        code.store(value(dim), code.at(extents, n, DType.I64))
    code.leave(code.constant(1, DType.I32))
    return code
