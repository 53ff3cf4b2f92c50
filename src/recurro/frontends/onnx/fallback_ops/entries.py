"""The table of the ops that the fallback takes, and the form of an entry."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from recurro.errors import UnsupportedError
from recurro.ir.dtype import Array

#: Runs the node through `onnx.reference`, on these operands. Keywords replace its attributes.
Reference: TypeAlias = Callable[..., list[Array]]
#: Takes a `Reference`, the node's operands, and its attributes as keywords. Gives its results.
Entry: TypeAlias = Callable[..., Sequence[Any]]
E = TypeVar("E", bound=Entry)

#: By "Op" or "domain.Op".
ALLOWED: dict[str, Entry] = {}


def allowed(*ops: str) -> Callable[[E], E]:
    def register(entry: E) -> E:
        ALLOWED.update(dict.fromkeys(ops, entry))
        return entry

    return register


def allow_as_they_are(*ops: str) -> None:
    allowed(*ops)(lambda reference, /, *operands, **_: reference(*operands))


def refuse_if(is_wrong: object, form: str) -> None:
    if is_wrong:
        raise UnsupportedError(f"it differs from ONNX Runtime for {form}")
