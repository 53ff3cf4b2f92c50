"""What a variant assumes of its symbols, and the record of those assumptions as they are made."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from recurro.errors import UnsupportedError
from recurro.ir.dims import Dim, Symbol, evaluate, provably_nonnegative, symbols_of, terms_of


class UndecidedError(UnsupportedError):
    """A choice depends on a size that has no value at compile time."""


@dataclass(frozen=True)
class Guard:
    """`dim` stands in `relation` to zero."""

    dim: Dim
    relation: Literal["==", "!=", ">="]

    def holds(self, sizes: Mapping[Symbol, int]) -> bool:
        value = evaluate(self.dim, sizes)
        return value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "==")

    @property
    def truth(self) -> bool | None:
        """Whether it holds, if that is provably the same for all values of its symbols."""
        above, below = provably_nonnegative(self.dim), provably_nonnegative(-self.dim - 1)
        if self.relation == ">=":
            return above if above or below else None
        is_zero = above and provably_nonnegative(-self.dim)
        is_known = is_zero or below or provably_nonnegative(self.dim - 1)
        return is_zero == (self.relation == "==") if is_known else None

    def __str__(self) -> str:
        return f"{self.dim} {self.relation} 0"


class Guards:
    """Answers questions about dims. What cannot be proved is settled by the hints, and becomes a guard.

    `hints` are the symbols' values in the call being compiled for.
    """

    #: Whether the ops being built never run, as in a loop of no trips. Only their shapes then matter.
    is_idle = False

    def __init__(self, hints: Mapping[Symbol, int] | None = None, given: Iterable[Guard] = ()) -> None:
        self.hints = dict(hints or {})
        self._recorded = dict.fromkeys(given)

    @property
    def recorded(self) -> tuple[Guard, ...]:
        return tuple(self._recorded)

    def equal(self, a: Dim, b: Dim) -> bool:
        gap = _oriented(a - b)
        if isinstance(gap, int):
            return gap == 0
        if provably_nonnegative(gap - 1) or provably_nonnegative(-gap - 1):
            return False
        for symbol in gap.symbols - self.hints.keys():
            # Multiples of a size that has no value yet are equal if their other factors are.
            if gap % symbol.dim == 0 and self.equal(gap // symbol.dim, 0):
                return True
        return self._decide(Guard(gap, "=="), Guard(gap, "!="))

    def at_least(self, a: Dim, b: Dim) -> bool:
        gap = a - b
        if provably_nonnegative(gap):
            return True
        if provably_nonnegative(-gap - 1):
            return False
        return self._decide(Guard(gap, ">="), Guard(-gap - 1, ">="))

    def same_shape(self, a: tuple[Dim, ...], b: tuple[Dim, ...]) -> bool:
        return a == b or (len(a) == len(b) and all(map(self.equal, a, b)))

    def fix(self, dim: Dim) -> int:
        """The value of `dim` in this call, to which the variant is then tied."""
        value = self.hint(dim)
        self.equal(dim, value)
        return value

    def hint(self, dim: Dim) -> int:
        if not self.has_hint(dim):
            raise UndecidedError(f"the size {dim} is not known at compile time")
        return evaluate(dim, self.hints)

    def agree(self, a: Dim, b: Dim) -> bool:
        """Whether the two are known to be equal in this call. It records nothing."""
        return a == b or (self.has_hint(a - b) and self.hint(a - b) == 0)

    def has_hint(self, dim: Dim) -> bool:
        return symbols_of(dim) <= self.hints.keys()

    def show(self, shape: Iterable[Dim]) -> str:
        """A shape for a message, in the sizes of this call where they are known."""
        return f"[{', '.join(str(self.hint(dim)) if self.has_hint(dim) else '?' for dim in shape)}]"

    def _decide(self, claim: Guard, denial: Guard) -> bool:
        if claim in self._recorded or denial in self._recorded:
            return claim in self._recorded
        self.hint(claim.dim)
        holds = claim.holds(self.hints)
        self._recorded[claim if holds else denial] = None
        return holds


def _oriented(gap: Dim) -> Dim:
    """`gap` or its negative, so that a == b and b == a are one guard."""
    return -gap if gap != 0 and terms_of(gap)[0][1] < 0 else gap
