"""Lets the tests, in all their processes, share the results of compilers that are not recurro's own."""

import hashlib
import os
import threading


def remembered(folder, key, make):
    """The path of a file that `make(path)` has written, now or for an earlier test with an equal `key`."""
    path = folder / hashlib.sha256(repr(key).encode()).hexdigest()
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}-{threading.get_native_id()}")
        make(draft)
        draft.replace(path)
    return path


def remembering_assembler(assemble, folder):
    """LLVM's code depends only on the text and the target, and many tests write the same functions."""

    def remembering(text, target):
        key = (text, target.triple, target.cpu, sorted(target.features), sorted(target.absent))
        return remembered(folder, key, lambda path: path.write_bytes(assemble(text, target))).read_bytes()

    return remembering
