"""Reads the 64-bit, little-endian ELF objects that LLVM writes for us."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_SYMTAB, _RELA = 2, 4
_ALLOC = 2
_LOCAL = 0
_X86_64 = 62


class Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class ElfSymbol(NamedTuple):
    """`section` is 0 for a symbol that the object does not define."""

    name: str
    section: int
    offset: int
    #: Whether other objects may refer to it.
    is_global: bool


class Relocation(NamedTuple):
    section: int
    offset: int
    type: int
    symbol: ElfSymbol
    addend: int


def is_x86_64_elf(code: bytes) -> bool:
    return code.startswith(b"\x7fELF\x02\x01") and code[18] == _X86_64


class ObjectFile:
    """`loaded` holds the sections that a program needs in memory, by number."""

    def __init__(self, code: bytes) -> None:
        self._code = code
        start, count = struct.unpack_from("<40xQ12xH", code)
        headers = struct.iter_unpack("<IIQQQQIIQQ", code[start : start + 64 * count])
        self._sections = [Section(*header) for header in headers]
        self.loaded = {n: section for n, section in enumerate(self._sections) if section.flags & _ALLOC}
        table = next(section for section in self._sections if section.type == _SYMTAB)
        names = self.contents(self._sections[table.link])
        self.symbols = [
            ElfSymbol(names[name : names.index(0, name)].decode(), section, offset, info >> 4 != _LOCAL)
            for name, info, section, offset in struct.iter_unpack("<IBxHQ8x", self.contents(table))
        ]

    @property
    def undefined(self) -> list[str]:
        return [symbol.name for symbol in self.symbols if symbol.name and not symbol.section]

    def contents(self, section: Section) -> bytes:
        return self._code[section.offset : section.offset + section.size]

    def relocations(self) -> Iterator[Relocation]:
        for table in self._sections:
            if table.type == _RELA and table.info in self.loaded:
                for offset, type, symbol, addend in struct.iter_unpack("<QIIq", self.contents(table)):
                    yield Relocation(table.info, offset, type, self.symbols[symbol], addend)
