"""Reads and writes the members of C structures, whose layouts ctypes gives."""

import ctypes
from typing import Any

from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.ir.dtype import DType


class Record:
    """A record is the structure at `pointer`. Each member that is loaded is an int64 or a pointer."""

    def __init__(self, layout: type[ctypes.Structure], pointer: LlvmValue) -> None:
        self.code, self.pointer, self._layout = pointer.code, pointer, layout
        self._types: dict[str, Any] = {member[0]: member[1] for member in layout._fields_}

    def address(self, name: str) -> LlvmValue:
        return self.code.at(self.pointer, getattr(self._layout, name).offset)

    def load(self, name: str) -> LlvmValue:
        """Loads what a member holds now."""
        return self.code.load(self.address(name), self._dtype(name))

    def fixed(self, name: str) -> LlvmValue:
        """Loads a member that never changes. That is done once, where the pointer becomes known."""
        return self.code.field(self.address(name), 0, self._dtype(name))

    def store(self, **members: Index) -> None:
        for name, x in members.items():
            self.code.store(self.code.value(x), self.address(name))

    def call(self, name: str, *arguments: Index) -> None:
        """Calls the function in a member, whose first argument is the record."""
        self.code.call_void(self.load(name), self.pointer, *arguments)

    def element(self, name: str, n: Index) -> "Record":
        """One of the records in a member that is an array."""
        layout = self._types[name]._type_
        return Record(layout, self.code.at(self.address(name), n * ctypes.sizeof(layout)))

    def _dtype(self, name: str) -> DType | None:
        return DType.I64 if self._types[name] is ctypes.c_int64 else None
