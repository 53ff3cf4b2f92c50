"""Finds the line of the user's code that called the op being traced."""

import contextlib
import linecache
import sys
import sysconfig
import typing
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType

import numpy as np
import sympy  # type: ignore[import-untyped]
import torch
import typing_extensions

_TORCH, _OURS = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])
_LIBRARIES = (
    _TORCH + "/",
    _OURS + "/",
    *np.__path__,
    *sympy.__path__,
    contextlib.__file__,
    # These only build types. torch imports the second, which puts its own functions into the first.
    typing.__file__,
    typing_extensions.__file__,
    "<frozen importlib",
)
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")
#: These parts of torch keep a state in Python, so they are watched as the standard library is.
_STATEFUL = tuple(str(Path(_TORCH, part)) for part in ("optim", "random.py", "utils/data"))
_INSTALLED = ("site-packages", "dist-packages")
_MODULES = str(Path(_TORCH, "nn"))
LIBRARY, STANDARD, USER = "torch, NumPy, SymPy or recurro", "the standard library", "anyone else"


class _Origins(dict[str, str]):
    def __missing__(self, path: str) -> str:
        if path.startswith(_LIBRARIES):
            self[path] = STANDARD if path.startswith(_STATEFUL) else LIBRARY
        else:
            self[path] = (
                STANDARD if path.startswith(_STANDARD) and not any(x in path for x in _INSTALLED) else USER
            )
        return self[path]


#: Whose code a file holds, by its path.
origins = _Origins()


@dataclass(frozen=True)
class Line:
    """A line of Python. If the op is a part of a `torch.autograd.Function`, `function` names that."""

    path: str
    number: int
    function: str | None = None

    @property
    def suffix(self) -> str:
        return f"@{Path(self.path).name}:{self.number}" if self.path else ""

    def __str__(self) -> str:
        text = linecache.getline(self.path, self.number).strip()
        return f"{self.path}:{self.number}" + (f" (line {self.number}: {text})" if text else "")


def calling_line(entry: FrameType | None) -> Line:
    """The innermost line below `entry` that is the user's, or else the outermost in torch.nn."""
    frame: FrameType | None = sys._getframe(1)
    user, fallback = None, ("", 0)
    function = "an autograd.Function" if in_autograd_function() else None
    forwards = _forwards(torch.autograd.Function) if function else {}
    while frame is not None and frame is not entry:
        path = frame.f_code.co_filename
        if frame.f_code in forwards:
            function, user = f"the autograd.Function {forwards[frame.f_code]}", None
        elif origins[path] is USER:
            user = user or (path, frame.f_lineno)
        elif path.startswith(_MODULES) and frame.f_code.co_name == "forward":
            fallback = path, frame.f_lineno
        frame = frame.f_back
    return Line(*(user or fallback), function)


def in_autograd_function() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running.

    Its `apply` may have no Python frame, but it turns forward-mode gradients off, which `no_grad` does not.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _forwards(base: type) -> dict[CodeType | None, str]:
    """The name of each class that derives from `base`, by the code of its `forward`."""
    found: dict[CodeType | None, str] = {}
    kind: type
    for kind in base.__subclasses__():
        found |= _forwards(kind)
        found[getattr(getattr(kind, "forward", None), "__code__", None)] = kind.__name__
    return found
