"""Finds the line of the user's code that called the op being traced."""

import contextlib
import linecache
import sys
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch

_TORCH, _OURS = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])
LIBRARIES = (_TORCH + "/", _OURS + "/")
_MODULES, _FUNCTION = str(Path(_TORCH, "nn")), torch.autograd.Function.apply.__func__.__code__


@dataclass(frozen=True)
class Line:
    """`function` names the `torch.autograd.Function` that the op is a part of, if there is one."""

    path: str
    number: int
    function: str | None

    @property
    def suffix(self) -> str:
        return f"@{Path(self.path).name}:{self.number}" if self.path else ""

    def __str__(self) -> str:
        text = linecache.getline(self.path, self.number).strip()
        return f"{self.path}:{self.number}" + (f" (line {self.number}: {text})" if text else "")


def calling_line(entry: FrameType | None) -> Line:
    """The innermost line below `entry` that is the user's, or else the outermost in torch.nn."""
    frame: FrameType | None = sys._getframe(1)
    user, fallback, function = None, ("", 0), None
    while frame is not None and frame is not entry:
        path = frame.f_code.co_filename
        if frame.f_code is _FUNCTION:
            function, user = frame.f_locals["cls"].__name__, None
        elif not path.startswith((*LIBRARIES, contextlib.__file__)):
            user = user or (path, frame.f_lineno)
        elif path.startswith(_MODULES) and frame.f_code.co_name == "forward":
            fallback = path, frame.f_lineno
        frame = frame.f_back
    return Line(*(user or fallback), function)
