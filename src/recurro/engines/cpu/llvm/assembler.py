"""Turns the text of an LLVM module into object code for a target."""

import functools

import llvmlite.binding as llvm

from recurro.engines.cpu.machine.target import Target
from recurro.runtime.uninterrupted import uninterrupted


def assemble(text: str, target: Target) -> bytes:
    """The object code of a module. The text is explicit already, so it goes through no IR passes."""
    return uninterrupted(lambda: _assemble(text, target))


def _assemble(text: str, target: Target) -> bytes:
    machine = _machine(target)
    # Types and constants live as long as their context, so each module gets one of its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        return bytes(machine.emit_object(module))


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    flags = [
        *(f"+{name}" for name in sorted(target.features)),
        *(f"-{name}" for name in sorted(target.absent)),
    ]
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=",".join(flags), opt=target.isa.codegen_level, reloc="pic", codemodel="small"
    )
