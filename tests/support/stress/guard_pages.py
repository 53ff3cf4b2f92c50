"""Runs native code with each of its buffers against a page that may not be touched."""

import contextlib
import ctypes
import mmap
from unittest import mock

import numpy as np

from recurro.runtime import abi, native

_PROTECT = ctypes.CDLL(None).mprotect
_PROTECT.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def guarded(array, at_end, alignment=1):
    """A copy that ends where a forbidden page starts, or starts where one ends."""
    inner = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE), np.uint8)
    for offset in (0, mmap.PAGESIZE + inner):
        assert _PROTECT(pages.ctypes.data + offset, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inner - array.nbytes) // alignment * alignment * at_end
    copy = np.ndarray(array.shape, array.dtype, pages, start)
    copy[...] = array
    return copy


@contextlib.contextmanager
def guard_pages(at_end):
    """For models that are compiled and run inside it. Scratch and outputs start as NaN, so that a kernel
    which reads what nothing wrote shows too."""
    load = native.NativeLoader._link

    def guarded_load(*arguments, **keywords):
        *rest, program = arguments
        weights = tuple(guarded(x, at_end, 64) for x in program.weights)
        _, *functions = load(*rest, program._replace(weights=weights), **keywords)
        return (lambda feeds: None), *functions

    def guarded_run(self, inputs, sizes, out, stream):
        outputs = self._outputs(sizes, out)
        # The entry starts the arena at the next multiple of its alignment, so the rest of the slack is spare.
        room = self.workspace_size(sizes) - abi.ARENA_ALIGNMENT
        workspace = guarded(np.full(room, 0xFF, np.uint8), at_end, abi.ARENA_ALIGNMENT)
        blanks = [np.full(y.nbytes, 0xFF, np.uint8).view(y.dtype).reshape(y.shape) for y in outputs]
        fed, filled = ([guarded(x, at_end) for x in side] for side in (inputs, blanks))
        self.run_in(workspace, fed, sizes, filled, stream)
        assert all(x.tobytes() == copy.tobytes() for x, copy in zip(inputs, fed, strict=True))
        for y, copy in zip(outputs, filled, strict=True):
            y[...] = copy
        return outputs

    with (
        mock.patch.object(native.NativeLoader, "_link", guarded_load),
        mock.patch.object(native.NativeExecutable, "run", guarded_run),
    ):
        yield
