"""Finds the instructions that could tell a stand-in from the tensor that it stands for.

A stand-in has that tensor's shape, dtype and device, but not its identity, attributes or any own subclass.
"""

from collections.abc import Callable
from typing import Any

import torch

from recurro.frontends.torch.effects.operands import CALLS, UNKNOWN, Operands

_ON_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
_BY_NAME = (getattr, hasattr, setattr, delattr)


def question(operands: Operands, is_stand_in: Callable[[Any], bool]) -> str | None:
    """Names what the next instruction asks of a stand-in, if a stand-in cannot answer it. Otherwise gives
    None.
    """
    assert operands.instruction is not None
    name, attribute, owner = operands.instruction.opname, None, None
    if name == "IS_OP":
        pair = operands.top(), operands.top(1)
        if any(map(is_stand_in, pair)) and all(x is UNKNOWN or isinstance(x, torch.Tensor) for x in pair):
            return "a tensor's identity"
    elif name in _ON_ATTRIBUTES:
        attribute, owner = operands.instruction.argval, operands.top()
    elif name in CALLS:
        function, owner = operands.call()
        if function is id and is_stand_in(owner):
            return "a tensor's identity"
        if function is vars or any(function is x for x in _BY_NAME):
            attribute = "__dict__" if function is vars else operands.second_argument()
    if attribute is None or not is_stand_in(owner):
        return None
    is_torchs = isinstance(attribute, str) and attribute != "__dict__" and hasattr(torch.Tensor, attribute)
    return None if is_torchs else "an attribute of the user's own on a tensor"


def names_a_subclass(value: Any) -> bool:
    """Tells whether `value` is a subclass of Tensor, such as `nn.Parameter`, which a cell loads to test a
    tensor against.
    """
    return isinstance(value, type) and value is not torch.Tensor and issubclass(value, torch.Tensor)
