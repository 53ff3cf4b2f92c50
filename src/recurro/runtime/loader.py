"""Links object code into this process.

Importing LLVM takes more memory than running most models does, so x86-64 ELF objects, which need only a few
kinds of relocation, are linked here. LLVM links the others.
"""

import ctypes
import functools
import itertools
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from recurro.runtime.elf import ObjectFile, is_x86_64_elf
from recurro.runtime.os import make_executable, new_pages
from recurro.runtime.uninterrupted import uninterrupted

#: Relocations, as the System V ABI for x86-64 numbers them.
_ABSOLUTE, _RELATIVE, _THROUGH_TABLE = (1,), (2, 4), (9, 41, 42)
#: `jmp [rip + 2]`, then the address that it jumps to, which is also the symbol's entry in the offset table.
_STUB = struct.Struct("<8sQ")
_JUMP = b"\xff\x25\x02\x00\x00\x00"

_numbers = itertools.count()


class Library:
    """The machine code of some objects, which may call each other. It is unloaded when this goes.

    With `imports` it may use those and the process's own symbols, and without it nothing else.
    """

    def __init__(
        self, objects: Sequence[bytes], exports: Iterable[str], imports: Mapping[str, int] | None = None
    ) -> None:
        if is_x86_64_elf(objects[0]):
            self._addresses, self._memory = _link_x86_64(objects, list(exports), imports)
        else:
            self._addresses, self._memory = uninterrupted(
                lambda: _link_with_llvm(objects, list(exports), imports)
            )

    def __getitem__(self, name: str) -> int:
        return self._addresses[name]


def _link_x86_64(
    objects: Sequence[bytes], exports: list[str], imports: Mapping[str, int] | None
) -> tuple[dict[str, int], object]:
    files, starts = list(map(ObjectFile, objects)), {}
    symbols = [(file, symbol) for file in files for symbol in file.symbols]
    stubs = {key: n * _STUB.size for n, key in enumerate(symbols)}
    end = len(symbols) * _STUB.size
    for file in files:
        for number, section in file.loaded.items():
            starts[file, number] = end + -end % max(section.alignment, 1)
            end = starts[file, number] + section.size
    defined = {x.name: starts[file, x.section] + x.offset for file, x in symbols if x.is_global and x.section}
    pages = new_pages(end)
    base = ctypes.addressof(pages)
    for file in files:
        for number, section in file.loaded.items():
            struct.pack_into(f"{section.size}s", pages, starts[file, number], file.contents(section))
        for section_number, offset, type, symbol, addend in file.relocations():
            place, stub = starts[file, section_number] + offset, stubs[file, symbol]
            own = starts[file, symbol.section] + symbol.offset if symbol.section else defined.get(symbol.name)
            near, address = (stub, _imported(symbol.name, imports)) if own is None else (own, base + own)
            _STUB.pack_into(pages, stub, _JUMP, address)
            if type in _ABSOLUTE:
                struct.pack_into("<Q", pages, place, address + addend)
            else:
                assert type in _RELATIVE + _THROUGH_TABLE, f"relocation {type}"
                target = near if type in _RELATIVE else stub + 8
                struct.pack_into("<i", pages, place, target + addend - place)
    make_executable(pages)
    return {name: base + defined[name] for name in exports}, pages


def _imported(name: str, imports: Mapping[str, int] | None) -> int:
    assert imports is not None, f"the code has the undefined symbol {name}"
    return imports.get(name) or ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, name))


def _link_with_llvm(
    objects: Sequence[bytes], exports: list[str], imports: Mapping[str, int] | None
) -> tuple[dict[str, int], object]:
    import llvmlite.binding as llvm

    builder = llvm.JITLibraryBuilder()
    for code in objects:
        builder.add_object_img(code)
    for name in exports:
        builder.export_symbol(name)
    if imports is not None:
        builder.add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
    linked = builder.link(_linker(), f"recurro{next(_numbers)}")
    return {name: int(linked[name]) for name in exports}, (linked, _linker())


@functools.cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()
