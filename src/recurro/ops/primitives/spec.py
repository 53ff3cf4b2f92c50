"""What every primitive declares."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from recurro.ir.dims import Expr, Symbol, evaluate, map_dims
from recurro.ir.dtype import Array
from recurro.ir.graph import Node, TensorType

PRIMITIVES: dict[str, type["Primitive"]] = {}


@dataclasses.dataclass(frozen=True)
class Primitive:
    """An op that engines implement. A subclass's fields are the op's attributes."""

    name: ClassVar[str]

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name
        PRIMITIVES[name] = cls

    def infer(self, *args: Any, **kwargs: Any) -> TensorType | list[TensorType]:
        """Takes the guards, any regions, then the operands' types. Checks them; gives the result types."""
        raise NotImplementedError

    def evaluate(self, *args: Any, **kwargs: Any) -> Array | list[Array]:
        """The op's meaning in NumPy. Takes any regions as functions, then the operands, and changes none."""
        raise NotImplementedError

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(vars(self))

    @property
    def symbols(self) -> set[Symbol]:
        """Those in its attributes."""
        found: set[Symbol] = set()
        pending = list(vars(self).values())
        for value in pending:
            if isinstance(value, tuple):
                pending += value
            elif isinstance(value, Expr):
                found |= value.symbols
        return found

    @property
    def is_symbolic(self) -> bool:
        return bool(self.symbols)

    def with_sizes(self, sizes: Mapping[Symbol, int]) -> Self:
        """The op with the symbols in its attributes replaced by their values, as `evaluate` needs it."""
        resolve = functools.partial(evaluate, values=sizes)
        return type(self)(**{key: map_dims(resolve, value) for key, value in self.attributes.items()})


def primitive_of(node: Node) -> Primitive:
    return PRIMITIVES[node.op](**node.attributes)
