"""A script is one step of a cell, as the list of its calls of torch with all their Python arguments.

Values are written as codes, which are hashable and equal only if torch cannot tell the values apart. A
tensor's code is its number, in the order in which the step came by its tensors. Any other is a tuple that
starts with a type, or with a mark for a tensor that appears for the first time.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from recurro.frontends.torch.applying import FunctionModes, intercepted
from recurro.frontends.torch.effects.patches import Callee, callees_of
from recurro.frontends.torch.lines import Line
from recurro.frontends.torch.nests import sequence_of, tensors_in
from recurro.frontends.torch.recorder import active
from recurro.frontends.torch.scalars import NumberTensor, call_with_scalars
from recurro.frontends.torch.sketch import SYMBOLIC

Code: TypeAlias = Any
#: The shape and the dtype of a tensor.
Kind: TypeAlias = tuple[tuple[Any, ...], torch.dtype]
#: The number of a call, and the position or the keyword of one of its arguments.
Place: TypeAlias = tuple[int, int | str]

#: These marks come with a kind: of a real tensor that the cell holds, of a result, and of an operand whose
#: shape the call has changed. The last comes with its number too.
HELD, NEW, RESHAPED = "held", "new", "reshaped"
#: Follows the kind of a result that a mask has picked.
PICKED = "picked"
#: In place of a function, for what `Script.numbered` gives a random call as one more operand.
DRAW = "draw"
#: It comes with int or float, for an argument that may be any such number.
FREE = "free"
_PICKLED, _SYMBOL = "pickled", "symbolic"
_ATOMS = frozenset([int, bool, str, type(None), type(...), torch.dtype, torch.device])


class Key(NamedTuple):
    """A call as the cell made it. If it `stops`, the cell had turned gradients off."""

    function: Any
    args: tuple[Code, ...]
    kwargs: tuple[tuple[str, Code], ...]
    stops: bool
    autocast: torch.dtype | None

    def places(self) -> list[int | str]:
        return [*range(len(self.args)), *(name for name, _ in self.kwargs)]

    def code_at(self, at: int | str) -> Code:
        return self.args[at] if isinstance(at, int) else dict(self.kwargs)[at]


class TorchCall(NamedTuple):
    key: Key
    result: Code
    line: Line
    #: Whether it draws random numbers.
    draws: bool = False


def encoded(value: Any, number: Callable[[torch.Tensor], Code]) -> Code:
    kind = type(value)
    if kind in _ATOMS:
        return kind, value
    if kind is float:
        return float, value.hex()  # It tells the zeros apart, and NaN equals itself.
    if isinstance(value, torch.Tensor):
        return number(value)
    if isinstance(value, tuple | list):
        return kind, tuple([encoded(part, number) for part in value])
    if kind is slice:
        return slice, tuple([encoded(part, number) for part in (value.start, value.stop, value.step)])
    if isinstance(value, dict):
        return dict, tuple([encoded(item, number) for item in value.items()])
    if kind in SYMBOLIC:
        return _SYMBOL, value
    if callable(value) or isinstance(value, enum.Enum) or kind.__module__.startswith("torch"):
        return object, value
    return _PICKLED, pickle.dumps(value)  # An array may have changed by the next call.


def decoded(code: Code, tensor: Callable[[Code], Any]) -> Any:
    if type(code) is int or code[0] in (HELD, NEW, RESHAPED):
        return tensor(code)
    kind, content = code
    if kind in _ATOMS or kind in (object, _SYMBOL, FREE):
        return content
    if kind is float:
        return float.fromhex(content)
    if kind == _PICKLED:
        return pickle.loads(content)
    parts = [decoded(part, tensor) for part in content]
    return slice(*parts) if kind is slice else dict(parts) if kind is dict else sequence_of(kind, parts)


def _with_sizes(sizes: Mapping[Any, int] | None, part: Any) -> Any:
    if type(part) in SYMBOLIC:
        return SYMBOLIC[type(part)](part.node.hint if sizes is None else part.node.expr.xreplace(sizes))
    if type(part) is not tuple:
        return part
    if part and type(part[0]) is str and part[0] == _SYMBOL:
        return encoded(_with_sizes(sizes, part[1]), id)
    return tuple(_with_sizes(sizes, x) for x in part)


def tensors_of(code: Code) -> list[Code]:
    """The codes of the tensors in a value."""
    found: list[Code] = []
    decoded(code, found.append)
    return found


@dataclass(frozen=True, eq=False)
class Script:
    """Its first tensors are those of x_t, the state and `static`. It has `returned` None if it broke off."""

    calls: tuple[TorchCall, ...]
    returned: Code

    def says_the_same_as(self, other: Script) -> bool:
        return self.returned == other.returned and [x[:2] for x in self.calls] == [x[:2] for x in other.calls]

    def run(self, values: list[Any], held: Sequence[torch.Tensor], device: str) -> Any:
        """Makes the calls on `values`, to which it appends each tensor that appears."""
        tensor = operand_finder(values, held)
        for call in self.calls:
            perform(call, values, tensor, device)
        return None if self.returned is None else decoded(self.returned, tensor)

    def sized(self, sizes: Mapping[Any, int] | None) -> Script:
        """The script with numbers for its symbolic sizes, from those of the symbols or else their hints."""
        filled = functools.partial(_with_sizes, sizes)
        calls = (x._replace(key=Key(*filled(tuple(x.key))), result=filled(x.result)) for x in self.calls)
        return Script(tuple(calls), filled(self.returned))

    @functools.cached_property
    def spares(self) -> dict[Any, list[Any]]:
        """The stand-ins of rehearsals that have followed it, which later ones take in place of new ones."""
        return {}

    @functools.cached_property
    def free(self) -> list[Place]:
        """The places that take any number. It runs only once they are filled."""
        return [
            (n, at)
            for n, call in enumerate(self.calls)
            for at in call.key.places()
            if type(code := call.key.code_at(at)) is not int and code[0] == FREE
        ]

    @functools.cached_property
    def callees(self) -> list[Callee]:
        """What its functions may call in turn."""
        return [x for function in {call.key.function for call in self.calls} for x in callees_of(function)]

    @functools.cached_property
    def reshapes(self) -> bool:
        return any(
            type(x) is not int and x[0] == RESHAPED for call in self.calls for x in tensors_of(call.result)
        )

    @functools.cached_property
    def writes(self) -> bool:
        """Whether any call may write to a tensor."""
        names = [getattr(x.key.function, "__name__", "").partition(".")[0] for x in self.calls]
        return any(
            name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))
            for name in names
        ) or any(
            name in ("out", "inplace") and code != (bool, False)
            for x in self.calls
            for name, code in x.key.kwargs
        )

    def numbered(
        self, inputs: Sequence[Any], held: Sequence[Any], name: Callable[..., Any]
    ) -> tuple[list[Any], Any]:
        """Computes with names in place of tensors. `name` makes one from a call, with names for its operands,
        and a result's position. It gives those of all the tensors, and of what is returned."""
        values, before = list(inputs), None
        tensor = operand_finder(values, held)
        draws = itertools.count()
        for key, result, _, is_random in self.calls:
            codes = (*key.args, *(code for _, code in key.kwargs))
            operands = [tensor(x) for code in codes for x in tensors_of(code)]
            # A write may reach any tensor through a view, so each call then depends on the one before it.
            operands += [before] if self.writes and before is not None else []
            if is_random:
                operands.append(name(Key(DRAW, ((int, next(draws)),), (), False, None), [], 0))
            form = key._replace(
                args=tuple(map(_blanked, key.args)), kwargs=tuple((n, _blanked(x)) for n, x in key.kwargs)
            )
            before = name(form, operands, -1)
            values += [name(form, operands, n) for n, x in enumerate(tensors_of(result)) if is_new(x)]
        returned = [] if self.returned is None else list(map(tensor, tensors_of(self.returned)))
        return values, (_blanked(self.returned), returned, before if self.writes else None)


def is_new(code: Code) -> bool:
    return type(code) is not int and code[0] == NEW


def operand_finder(values: list[Any], held: Sequence[Any]) -> Callable[[Code], Any]:
    """Makes the function that finds a tensor by its code, and appends a held one when it first appears."""
    waiting = iter(held)

    def tensor(code: Code) -> Any:
        if type(code) is int:
            return values[code]
        values.append(next(waiting))
        return values[-1]

    return tensor


def perform(call: TorchCall, values: list[Any], tensor: Callable[[Code], Any], device: str) -> None:
    results = tensors_in(called(call.key, call.line, tensor, device))
    values += [y for y, code in zip(results, tensors_of(call.result), strict=True) if is_new(code)]


def called(key: Key, line: Line, tensor: Callable[[Code], Any], device: str) -> Any:
    args, kwargs = [decoded(x, tensor) for x in key.args], {n: decoded(x, tensor) for n, x in key.kwargs}
    with contextlib.ExitStack() as stack:
        if key.stops:
            stack.enter_context(torch.no_grad())
        if key.autocast != autocast_of(device):
            stack.enter_context(autocast_to(device, key.autocast))
        if active.recorder is not None:
            stack.enter_context(active.recorder.at(line))
            stack.enter_context(
                intercepted(FunctionModes())
            )  # The Python of a custom op may apply a Function.
        if any(type(x) is NumberTensor for x in (*args, *kwargs.values())):
            return call_with_scalars(key.function, args, kwargs)
        return key.function(*args, **kwargs)


def autocast_of(device: str) -> torch.dtype | None:
    return (
        torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None
    )


def autocast_to(device: str, dtype: torch.dtype | None) -> Any:
    return torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False)


def _blanked(code: Code) -> Code:
    """The code, without what tells one tensor from another."""
    if code is None or type(code) is int or code[0] == HELD:
        return None
    if type(code[1]) is tuple and code[0] is not object:
        return code[0], tuple(map(_blanked, code[1]))
    return code
