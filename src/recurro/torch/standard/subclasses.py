"""Puts recurro's layer between a user's subclass and the layer of torch's that it derives from.

A new class derives from both, so the user's methods come first, and their `super().forward` finds recurro's.
"""

import copyreg
import weakref
from functools import partialmethod
from typing import Any

import torch

from recurro.torch.standard.likeness import Alike

#: By the identity of the user's class, which lives as long as the class that derives from it.
_made: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class _Ancestors(tuple[type, ...]):
    """A class's `__mro__`, in which a class is found by its identity."""

    def index(self, kind: Any, *bounds: Any) -> int:
        return [id(each) for each in self].index(id(kind), *bounds)


class _Spliced(Alike):
    """The metaclass of the new classes.

    For `super()`, `torch.compile` looks the user's class up in `__mro__`. It would stop at the new class,
    which equals that, and so call the user's method again.
    """

    @property  # type: ignore[misc]
    def __mro__(cls) -> tuple[type, ...]:
        return _Ancestors(vars(type)["__mro__"].__get__(cls))


def _reduced(layer: Any, own: Any, ours: type, protocol: int) -> Any:
    """Pickles a layer under the name of the user's class, since no name leads to the new one."""
    # The older protocols differ only in how they make the empty object.
    reduced, kind = own.__reduce_ex__(layer, max(protocol, 2)), spliced(own, ours)
    if isinstance(reduced, str) or type(layer) is not kind:
        return reduced
    make, arguments, *rest = reduced
    if make is copyreg.__newobj__:  # type: ignore[attr-defined]
        return empty_layer, (own, ours, *arguments[1:]), *rest
    return own if make is kind else make, tuple(own if x is kind else x for x in arguments), *rest


def spliced(own: type, ours: type) -> type:
    """The class that stands in for `own`, with `ours` just before torch's class among its ancestors."""
    if (kind := _made.get(id(own))) is None:
        meta: Any = _Spliced
        if not issubclass(meta, type(own)):
            meta = type(meta.__name__, (meta, type(own)), {})
        names = {name: getattr(own, name) for name in ("__module__", "__qualname__", "__doc__")}
        names["__reduce_ex__"] = partialmethod(_reduced, own, ours)
        kind = _made[id(own)] = meta(own.__name__, (own, ours), names, of=own)
    return kind


def empty_layer(own: type, ours: type, *arguments: Any) -> Any:
    """What a pickle fills with a layer's state. Pickles hold this function's name."""
    kind: Any = spliced(own, ours)
    return kind.__new__(kind, *arguments)


# `torch.load` gives this only the classes that its caller has allowed.
torch.serialization.add_safe_globals([empty_layer])
