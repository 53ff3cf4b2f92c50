"""Finds what only Python's cyclic garbage collector would free."""

import gc
import types
from collections import Counter

import numpy as np


def cyclic_garbage(work):
    """Runs `work` with the collector off. Counts, by name, the objects that it leaves in or behind reference
    cycles and that are recurro's or hold an array. Libraries leave a few others, such as ctypes' classes."""
    gc.collect()
    gc.disable()
    try:
        work()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        return Counter(_name(x) for x in gc.garbage if _name(x).startswith("recurro") or _holds_an_array(x))
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


def _name(x):
    if type(x) is types.FrameType:
        return f"{x.f_globals.get('__name__')}.{x.f_code.co_qualname}"
    named = x if type(x) is types.FunctionType else type(x)
    return f"{named.__module__}.{named.__qualname__}"


def _holds_an_array(x):
    return any(type(y) is np.ndarray for y in gc.get_referents(x))
