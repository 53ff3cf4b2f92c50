"""The form in which a linear matrix state is known: its gates, its updates and its reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from recurro.ir.graph import Value
from recurro.passes.linear.analysis.expressions import Formula, Leaf
from recurro.passes.linear.analysis.labels import Labels


class LinearUpdate(NamedTuple):
    """An outer product that a step adds. `feedback` has each vector that reads, and its factor if any."""

    key: Formula
    value: Formula | None
    feedback: tuple[tuple[Formula, Formula | None], ...]


class StepResult(NamedTuple):
    """A value of the body that needs the state, with its labels and its formula."""

    value: Value
    labels: Labels
    formula: Formula


@dataclass(frozen=True)
class LinearCarry:
    """A carry in the form that `ChunkOfSteps` takes. Its `labels` are `items`, `keys` and `values`.

    Its formulas hold the state only as `StateRead`s.
    """

    labels: Labels
    keys: Labels
    values: Labels
    key_gate: Formula | None
    value_gate: Formula | None
    updates: tuple[LinearUpdate, ...]
    results: tuple[StepResult, ...]
    #: The labels of the steps, which the leaves from around the scan have.
    time: Labels
    #: The items that have lengths of their own.
    rows: Labels
    #: Whether the cell itself rounds the state to bfloat16 for its products.
    rounds_state: bool

    @property
    def items(self) -> Labels:
        return tuple(x for x in self.labels if x not in (*self.keys, *self.values))

    @property
    def has_column_systems(self) -> bool:
        """Whether each column of the state needs a triangular system of its own."""
        scales = [scale for x in self.updates for _, scale in x.feedback]
        return bool(scales) and any(x and x.meets(self.values) for x in (self.value_gate, *scales))

    @property
    def leaves(self) -> list[Leaf]:
        return list(
            dict.fromkeys(x for root in self._formulas() for x in root.nodes() if isinstance(x, Leaf))
        )

    def own_labels(self, x: Formula) -> Labels:
        """The labels along which a formula varies within one step of one item."""
        return tuple(label for label in x.varies if label not in (*self.time, *self.items))

    def _formulas(self) -> Iterator[Formula]:
        yield from filter(None, (self.key_gate, self.value_gate))
        for key, value, feedback in self.updates:
            yield from filter(None, (key, value, *(x for pair in feedback for x in pair)))
        yield from (x.formula for x in self.results)
