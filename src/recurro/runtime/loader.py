"""Links object code into this process.

Importing LLVM takes more memory than running most models does, so x86-64 ELF objects, which need only a few
kinds of relocation, are linked here. LLVM links the others.
"""

import ctypes
import functools
import itertools
import struct
from collections.abc import Iterable, Mapping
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
    """Machine code, which is unloaded when this object goes.

    With `imports` it may use those and the process's own symbols, and without it nothing at all.
    """

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        if is_x86_64_elf(code):
            self._addresses, self._memory = _link_x86_64(code, list(exports), imports)
        else:
            self._addresses, self._memory = uninterrupted(
                lambda: _link_with_llvm(code, list(exports), imports)
            )

    def __getitem__(self, name: str) -> int:
        return self._addresses[name]


def _link_x86_64(
    code: bytes, exports: list[str], imports: Mapping[str, int] | None
) -> tuple[dict[str, int], object]:
    file, starts = ObjectFile(code), {}
    stubs = {symbol: n * _STUB.size for n, symbol in enumerate(file.symbols)}
    end = len(file.symbols) * _STUB.size
    for number, section in file.loaded.items():
        starts[number] = end + -end % max(section.alignment, 1)
        end = starts[number] + section.size
    pages = new_pages(end)
    base = ctypes.addressof(pages)
    for number, section in file.loaded.items():
        struct.pack_into(f"{section.size}s", pages, starts[number], file.contents(section))
    for section_number, offset, type, symbol, addend in file.relocations():
        place, stub = starts[section_number] + offset, stubs[symbol]
        if symbol.section:
            near = starts[symbol.section] + symbol.offset
            address = base + near
        else:
            near, address = stub, _imported(symbol.name, imports)
        _STUB.pack_into(pages, stub, _JUMP, address)
        if type in _ABSOLUTE:
            struct.pack_into("<Q", pages, place, address + addend)
        else:
            assert type in _RELATIVE + _THROUGH_TABLE, f"relocation {type}"
            struct.pack_into("<i", pages, place, (near if type in _RELATIVE else stub + 8) + addend - place)
    make_executable(pages)
    return {x.name: base + starts[x.section] + x.offset for x in file.symbols if x.name in exports}, pages


def _imported(name: str, imports: Mapping[str, int] | None) -> int:
    assert imports is not None, f"the code has the undefined symbol {name}"
    return imports.get(name) or ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, name))


def _link_with_llvm(
    code: bytes, exports: list[str], imports: Mapping[str, int] | None
) -> tuple[dict[str, int], object]:
    import llvmlite.binding as llvm

    builder = llvm.JITLibraryBuilder().add_object_img(code)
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
