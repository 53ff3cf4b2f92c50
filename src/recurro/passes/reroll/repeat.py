"""Describes a block of nodes that a graph repeats."""

from __future__ import annotations

from dataclasses import dataclass

from recurro.ir.graph import IRGraph, Node, Value


@dataclass(eq=False)
class Repeat:
    """A loop that lies unrolled in a graph."""

    #: A copy of the last step. It takes the carries, the sequences' entries and what is shared, and gives the
    #: next carries and the results.
    body: IRGraph
    #: The nodes of each step, in order. Those at one position do the work of the body's node there.
    steps: list[tuple[Node, ...]]
    #: Of each, step t reads entry t and leaves entry t + 1.
    carries: list[list[Value]]
    #: Values from outside, of which step t reads entry t.
    sequences: list[list[Value]]
    #: Values from outside that every step reads.
    shared: list[Value]
    #: The same result of each step, wherever something outside reads at least one.
    results: list[list[Value]]

    @property
    def inputs(self) -> list[Value]:
        """All that it reads from outside."""
        return [*(x[0] for x in self.carries), *(x for each in self.sequences for x in each), *self.shared]

    @property
    def outputs(self) -> list[Value]:
        return [x for each in self.results for x in each]

    def after(self, count: int) -> Repeat:
        """The repeat without its first steps."""
        steps, carries = self.steps[count:], [x[count:] for x in self.carries]
        sequences, results = [x[count:] for x in self.sequences], [x[count:] for x in self.results]
        return Repeat(self.body, steps, carries, sequences, self.shared, results)
