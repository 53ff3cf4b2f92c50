"""Turns the text of an LLVM module into object code for a target."""

import functools

import llvmlite.binding as llvm

from recurro.engines.cpu.llvm.writer import Module
from recurro.engines.cpu.machine.target import Target
from recurro.runtime.uninterrupted import Background, uninterrupted

#: A module's first piece is short, so that LLVM starts early. Each costs a few waits for the GIL.
_FIRST_PIECE_LINES, _PIECE_LINES = 500, 3000


class Assembler(Background[bytes]):
    """Assembles a module in pieces while Python writes the rest. Its results are objects to link.

    Where the pieces end depends only on the text, so the objects are the same in every run.
    """

    _least_lines = _FIRST_PIECE_LINES

    def keep_up_with(self, module: Module) -> None:
        """Takes the module's new functions, if they are enough for a piece."""
        if module.waiting_lines >= self._least_lines:
            self._least_lines = min(2 * self._least_lines, _PIECE_LINES)
            self.take_from(module)

    def take_from(self, module: Module) -> None:
        self.add(functools.partial(_assemble, module.next_piece(), module.target))


def assemble(text: str, target: Target) -> bytes:
    """The object code of a module. The text is explicit already, so it goes through no IR passes."""
    return uninterrupted(lambda: _assemble(text, target))


def _assemble(text: str, target: Target) -> bytes:
    machine, header = _machine(target)
    # Types and constants live as long as their context, so each module gets one of its own.
    with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as module:
        module.verify()
        return bytes(machine.emit_object(module))


@functools.cache
def _machine(target: Target) -> tuple[llvm.TargetMachine, str]:
    """LLVM's code generator, and the lines with which a module for it starts."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    flags = [
        *(f"+{name}" for name in sorted(target.features)),
        *(f"-{name}" for name in sorted(target.absent)),
    ]
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=",".join(flags), opt=target.isa.codegen_level, reloc="pic", codemodel="small"
    )
    return machine, f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
