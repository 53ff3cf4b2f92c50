"""Takes the tensors out of tuples, lists and dicts, and puts others in their places."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

#: None for a tensor, (type, keys, children) for a container, and (None, value, ()) for anything else.
Nest: TypeAlias = Any


def flatten(given: Any, tensors: list[torch.Tensor]) -> Nest:
    """Appends to `tensors`."""
    if isinstance(given, torch.Tensor):
        tensors.append(given)
        return None
    if isinstance(given, (tuple, list)):
        return type(given), None, tuple([flatten(part, tensors) for part in given])
    if isinstance(given, dict):
        return dict, tuple(given), tuple([flatten(part, tensors) for part in given.values()])
    if type(given) in (int, float) and torch.compiler.is_dynamo_compiling():
        given = guard_scalar(given)  # It may have been made symbolic.
    return None, given, ()


def rebuild(nest: Nest, tensors: Iterator[Any]) -> Any:
    if nest is None:
        return next(tensors)
    kind, keys, children = nest
    if kind is None:
        return keys
    parts = [next(tensors) if child is None else rebuild(child, tensors) for child in children]
    if kind is tuple:
        return tuple(parts)
    return dict(zip(keys, parts, strict=True)) if kind is dict else sequence_of(kind, parts)


def in_order_of(model: Any, given: Any) -> Any:
    """`given`, with the keys of its dicts in the order that they have in `model`."""
    if isinstance(model, dict) and isinstance(given, dict):
        return {key: in_order_of(model[key], given[key]) for key in model if key in given} | {
            key: part for key, part in given.items() if key not in model
        }
    if isinstance(model, (tuple, list)) and isinstance(given, (tuple, list)) and len(model) == len(given):
        return sequence_of(type(given), [in_order_of(*pair) for pair in zip(model, given, strict=True)])
    return given


def overwritten(container: Any, parts: Any) -> Any:
    """The list or the dict, with the items of another in place of its own."""
    for key in parts if isinstance(parts, dict) else range(len(parts)):
        container[key] = parts[key]
    return container


def sequence_of(kind: Any, parts: list[Any]) -> Any:
    return kind(*parts) if hasattr(kind, "_fields") else kind(parts)


def matches(given: Any, nest: Nest, tensors: Iterator[Any]) -> bool:
    """Whether it still is what `rebuild` has made."""
    if nest is None:
        return given is next(tensors)
    kind, keys, children = nest
    if kind is None:
        return given is keys
    if type(given) is not kind or len(given) != len(children) or (kind is dict and tuple(given) != keys):
        return False
    for part, child in zip(given.values() if kind is dict else given, children, strict=True):
        if not (part is next(tensors) if child is None else matches(part, child, tensors)):
            return False
    return True


def count(nest: Nest) -> int:
    """Of its tensors."""
    return 1 if nest is None else sum(map(count, nest[2]))


def constants(nest: Nest) -> list[Any]:
    """All that it holds beside tensors and containers."""
    if nest is None:
        return []
    return [nest[1]] if nest[0] is None else [x for child in nest[2] for x in constants(child)]


def tensors_in(given: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    flatten(given, tensors)
    return tensors


def replacing(given: Any, tensors: list[Any]) -> Any:
    """`given`, with these in place of its own tensors."""
    return tensors[0] if isinstance(given, torch.Tensor) else rebuild(flatten(given, []), iter(tensors))
