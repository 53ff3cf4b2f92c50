"""Tells which modules are recurrent layers, and why recurro's `forward` cannot stand in for that of some."""

import dis
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.nn.utils import parametrize

#: Torch's `forward` calls these, and recurro's does their work without them.
_HELPERS = """check_input check_hidden_size check_forward_args get_expected_hidden_size get_expected_cell_size
    permute_hidden _update_flat_weights _weights_have_changed""".split()  # noqa: SIM905
_STANDARD = (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)
_BACK_END = 'torch.compile(model, backend="recurro") compiles'


def standard_base(layer: torch.nn.Module) -> type | None:
    return next((kind for kind in _STANDARD if isinstance(layer, kind)), None)


def is_recurrent(module: torch.nn.Module) -> bool:
    if _is_scripted(module):
        return hasattr(module, "weight_hh_l0") or hasattr(module, "weight_hh") or _is_packed_script(module)
    return isinstance(module, torch.nn.RNNBase | torch.nn.RNNCellBase) or _is_quantized(module)


def obstacle(layer: torch.nn.Module) -> str | None:
    """Why a recurrent layer must stay as it is, or None if it need not."""
    if _is_scripted(layer):
        return "it is scripted or traced, so no Python runs in it. Call replace on the model before that"
    if _is_quantized(layer):
        return "it is one of torch's quantized layers. recurro.quantize takes the float model's ONNX file"
    if isinstance(layer, torch.nn.RNNCellBase):
        return f"it is a cell, and the loop over time is its caller's. {_BACK_END} such loops"
    if "forward" in vars(layer):
        return "a forward was set on the object, which hides that of any class. Call replace before that"
    if (base := standard_base(layer)) is None:
        return f"it derives from none of nn.LSTM, nn.GRU and nn.RNN. {_BACK_END} loops in a forward"
    ancestors = parametrize.type_before_parametrizations(layer).__mro__
    own = [kind for kind in ancestors[: ancestors.index(base)] if kind.__module__ != base.__module__]
    for kind, name in itertools.product(own, _HELPERS):
        if name in vars(kind):
            return f"it overrides {name}, which torch's forward calls and recurro's does not"
    if any(_names_its_class_late(code) for kind in own for x in vars(kind).values() for code in _codes(x)):
        return "it calls super(type(self), self) or the like, which never ends in a subclass. Write super()"
    if not _reaches_base(own, own):
        return f"its forward does not call torch's through super(). {_BACK_END} loops in a forward"
    return None


def _is_scripted(module: torch.nn.Module) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def _is_packed_script(module: torch.nn.Module) -> bool:
    """Whether it was one of the quantized layers, whose weights have other names."""
    return hasattr(module, "_all_weight_values") or hasattr(module, "_packed_weight_hh")


def _is_quantized(module: torch.nn.Module) -> bool:
    homes = (kind.__module__ for kind in type(module).__mro__)
    return any(home.startswith("torch.ao.nn.") and home.endswith(".rnn") for home in homes)


def _reaches_base(own: Sequence[type], left: Sequence[type]) -> bool:
    """Whether each `forward` in the classes that are `left` may hand over to the next, judging by the names
    in its code and in that of the methods that it names."""
    for position, kind in enumerate(left):
        if "forward" not in vars(kind):
            continue
        waiting, seen = list(_codes(vars(kind)["forward"])), {"forward"}
        while waiting:
            names = set(waiting.pop().co_names)
            if {"super", "forward"} <= names:
                return _reaches_base(own, left[position + 1 :])
            waiting += [
                code for name in names - seen for each in own for code in _codes(vars(each).get(name))
            ]
            seen |= names
        return False
    return True


def _codes(method: Any) -> Iterator[CodeType]:
    """The code of a method, of the functions that it defines, and of those that its decorators wrap."""
    waiting, seen = [method], set()
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, CodeType):
            yield item
            waiting += item.co_consts
        elif isinstance(item, FunctionType):
            waiting += [item.__code__, *map(_contents, item.__closure__ or ())]
        if callable(item):
            waiting.append(getattr(item, "__dict__", {}).get("__wrapped__"))


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _names_its_class_late(code: CodeType) -> bool:
    """Whether the code has `super(type(self), ...)` or `super(self.__class__, ...)`. An `__init__` may."""
    if "super" not in code.co_names or code.co_name == "__init__":
        return False
    loads = [x for x in dis.get_instructions(code) if x.opname.startswith("LOAD_")]
    return any(
        first.argval == "super"
        and (second.argval == "type" or (third.opname, third.argval) == ("LOAD_ATTR", "__class__"))
        for first, second, third in zip(loads, loads[1:], loads[2:], strict=False)
    )
