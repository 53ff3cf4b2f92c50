"""Links object code into this process."""

import functools
import itertools
from collections.abc import Iterable, Mapping

import llvmlite.binding as llvm

_numbers = itertools.count()


class Library:
    """Machine code, which is unloaded when this object goes.

    With `imports` it may use those and the process's own symbols, and without it nothing at all.
    """

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code)
        for name in exports:
            builder.export_symbol(name)
        if imports is not None:
            builder.add_current_process()
            for name, address in imports.items():
                builder.import_symbol(name, address)
        self._linker = _linker()
        self._linked = builder.link(self._linker, f"recurro{next(_numbers)}")

    def __getitem__(self, name: str) -> int:
        return int(self._linked[name])


@functools.cache
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()
