"""Makes a subclass of a torch.nn layer pass for that layer wherever torch or a model looks at its class."""

import functools
from abc import ABCMeta
from typing import Any

import torch
from torch._dynamo.variables.builder import VariableBuilder


class Alike(ABCMeta):
    """The metaclass of a class that compares and hashes as the class `of`, which it stands in for.

    Models choose an initialisation by `type(m) == nn.LSTM`, and `quantize_dynamic` looks `type(m)` up in a
    dict. Both would pass over a plain subclass without a word. It derives from `ABCMeta` so that a user's
    subclass can be abstract too.
    """

    def __new__(cls, *arguments: Any, of: type | None = None, **keywords: Any) -> "Alike":
        name, bases, namespace = arguments
        return super().__new__(cls, name, bases, {**namespace, "_stands_for": of}, **keywords)

    def __eq__(cls, other: object) -> bool:
        return cls is other or (other is not None and cls._stands_for is other)  # type: ignore[attr-defined]

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_stands_for") or cls)

    # Those of `ABCMeta` remember their answers by equality.
    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__


def make_leaf(layer: torch.nn.Module) -> None:
    """Has torch.fx keep the layer as one node, as it does any object whose `__module__` is in torch.nn."""
    vars(layer)["__module__"] = torch.nn.RNNBase.__module__


def let_compile_read(kind: type) -> None:
    """Has `torch.compile` trace the instances of `kind`, though it breaks its graph at torch's own layers.

    Its only switch, `allow_rnn`, would have it unroll those too. So the switch is on only while it meets one
    of ours. In a torch without this method, the graph breaks at our layers as it does at torch's.
    """
    if (wrap := getattr(VariableBuilder, "wrap_module", None)) is None:
        return

    @functools.wraps(wrap)
    def wrap_module(builder: Any, value: Any, *others: Any, **keywords: Any) -> Any:
        if not isinstance(value, kind):
            return wrap(builder, value, *others, **keywords)
        with torch._dynamo.config.patch(allow_rnn=True):
            return wrap(builder, value, *others, **keywords)

    VariableBuilder.wrap_module = wrap_module
