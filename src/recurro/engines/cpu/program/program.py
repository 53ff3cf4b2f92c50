"""Writes a whole program: its kernels, and the functions that `runtime/abi.py` says it exports."""

import copy
import functools
import operator

from recurro.engines.cpu.llvm.records import Record
from recurro.engines.cpu.llvm.system import float_mode, flush_denormals, set_float_mode
from recurro.engines.cpu.llvm.types import INDEX, POINTER, WORD
from recurro.engines.cpu.llvm.writer import Module, Writer
from recurro.engines.cpu.program.in_place import in_place_pairs
from recurro.engines.cpu.program.kernels import WrittenKernels
from recurro.engines.cpu.program.matching import write_match
from recurro.engines.cpu.program.steps import StepsEmitter, offsets
from recurro.ir.dims import bounds, maximum, symbols_of, total
from recurro.ir.dtype import DType
from recurro.runtime.abi import Context


class ProgramEmitter(WrittenKernels):
    """Writes the module of a whole program, around its written kernels."""

    def whole(self, timed: bool = False) -> Module:
        """The program's module. If `timed`, `run` times its steps, in a table that follows the outputs."""
        module = self.module(timed, exported=True)
        module.define("arena_bytes", self._write_arena_bytes(module), exported=True)
        module.define("in_place", self._write_in_place(module), exported=True)
        module.define("match", write_match(module, self.signature), exported=True)
        return module

    def module(self, timed: bool = False, exported: bool = False) -> Module:
        """A new module with the kernels and `run`, to which a caller may add."""
        module = copy.deepcopy(self._module)
        module.define("steps", StepsEmitter(self, module, timed).code)
        module.define("run", _write_run(module), exported)
        return module

    def _write_in_place(self, module: Module) -> Writer:
        code, found = Writer(module, WORD), in_place_pairs(self.program, self.signature, module.target)
        sizes, output, fed = self.sizes(code.parameter(POINTER)), code.parameter(INDEX), code.parameter(INDEX)
        pairs = [output.equals(y) & fed.equals(x) for y, x in found.pairs if found.is_brief]
        ones = [code.value(sizes(symbol)).equals(1) for symbol in found.single]
        allowed = functools.reduce(
            operator.and_, ones, functools.reduce(operator.or_, pairs, code.flag(False))
        )
        code.leave(code.select(allowed, code.constant(1, DType.I32), 0))
        return code

    def _write_arena_bytes(self, module: Module) -> Writer:
        """Writes `arena_bytes`. After the bins, each thread but the first has a copy of a shared loop's."""
        code, bins = Writer(module, INDEX), self.arena.bins
        copies = []
        for shared in self.shared_loops.values():
            threads = shared.sharing.threads
            is_known = symbols_of(threads) <= set(self.signature.symbols)
            copies.append(
                total(bins[n] for n in shared.bins) * ((threads if is_known else bounds(threads)[1]) - 1)
            )
        sizes = self.sizes(code.parameter(POINTER))
        code.leave(code.value(offsets(code, [*bins, functools.reduce(maximum, [0, *copies])], sizes)[-1]))
        return code


def _write_run(module: Module) -> Writer:
    code = Writer(module, WORD)
    parameters = [code.parameter(POINTER) for _ in range(5)]
    context, mode = Record(Context, parameters[0]), float_mode(code)
    context.store(mode=mode)
    flush_denormals(code)
    code.call_void(code.address_of("steps"), *parameters)
    set_float_mode(code, mode)
    code.leave(code.cast(context.load("status"), DType.I32))
    return code
