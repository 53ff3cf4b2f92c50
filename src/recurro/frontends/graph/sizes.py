"""Stands symbols for a graph's named dims, and sizes for those symbols to try the graph with."""

import re
from collections.abc import Iterator, Mapping, Sequence

from recurro.errors import UnsupportedError
from recurro.ir.dims import Dim, Shape, Symbol, as_symbol, substitute, symbols_of, terms_of
from recurro.ir.guards import Guards
from recurro.ops.descriptors import Description, Extent

#: Multiples of most strides and group counts, and then one for a tensor that those would make too large.
_TRIAL_SIZES = (48, 240, 5040, 2)
_TRIAL_STEPS = 256


def named_dims(graph: Description) -> list[str]:
    """The names among the inputs' dims, but for those of ragged offsets, whose first dim is always B + 1."""
    offsets = {x.ragged_offsets for x in graph.tensors}
    dims = (dim for x in graph.main.inputs if x not in offsets for dim in x.declared.dims or ())
    return list(dict.fromkeys(dim for dim in dims if isinstance(dim, str)))


def trials(names: Sequence[str]) -> Iterator[dict[str, int]]:
    """Gives sets of sizes to try. Each name has its own size, so that no node takes two names for one."""
    for size in _TRIAL_SIZES[: None if names else 1]:
        yield {name: size * (n + 1) for n, name in enumerate(names)}


class Sizes:
    """The symbols of a graph's named dims, with their values in one trial."""

    def __init__(self, trial: Mapping[str, int]) -> None:
        self.trial = trial
        self._symbols = {name: Symbol(f"n{n}") for n, name in enumerate(trial)}
        self._names = {symbol.name: name for name, symbol in self._symbols.items()}
        self.guards = Guards({self._symbols[name]: size for name, size in trial.items()})

    def shape(self, dims: Sequence[Extent]) -> Shape:
        return tuple(self._symbols[dim].dim if isinstance(dim, str) else dim for dim in dims)

    def steps(self) -> Dim:
        """A new symbol, for the number of steps in a ragged tensor's buffer."""
        symbol = Symbol(f"steps{len(self.guards.hints)}")
        self.guards.hints[symbol] = _TRIAL_STEPS
        return symbol.dim

    def shown(self, shape: Sequence[Dim]) -> tuple[Extent, ...]:
        return tuple(
            dim if isinstance(dim, int) else re.sub(r"\bn\d+\b", lambda m: self._names[m[0]], str(dim))
            for dim in shape
        )

    def agrees(self, declared: Extent, dim: Dim) -> bool:
        """Whether a declared dim is the inferred one. A name that no input has fits any symbolic dim."""
        if isinstance(declared, str) and declared not in self._symbols:
            return not isinstance(dim, int)
        return self.shape([declared])[0] == dim

    def refuse_fixed(self, culprit: str) -> None:
        """Refuses a node that ties a named dim to one value, since the inferred dims would be the trial's."""
        for guard in self.guards.recorded:
            symbols = symbols_of(guard.dim)
            is_linear = all(not m or as_symbol(m[0].dim) for m, _ in terms_of(guard.dim))
            if guard.relation == "==" and is_linear and len(symbols) == 1:
                (symbol,) = symbols
                if symbol.name in self._names and substitute(guard.dim, {symbol: 0}) != 0:
                    name = self._names[symbol.name]
                    raise UnsupportedError(f"{culprit}: it needs the dim {name!r} to be a number")
