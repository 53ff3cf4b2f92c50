"""Describes how a model of one frame is compiled for many: those of a recording, or one from each stream."""

from typing import Literal, NamedTuple, TypeAlias

from recurro.errors import InputError

Across: TypeAlias = Literal["time", "streams"]


class Lift(NamedTuple):
    """How the calls of a model are gathered into one. Numbers are positions among its inputs and outputs.

    The lifted call has the model's inputs, and then a tail for each context. It has the model's outputs, and
    then the new tails. Frames, and outputs that are no states, have a leading axis. Across "streams" each
    state and tail is a table with a row for a stream, which is changed in place; two last inputs then name
    each stream's row to read and its row to write.
    """

    across: Across
    #: Each state's output and input.
    pairs: tuple[tuple[int, int], ...]
    #: Each input that has a context, with its count.
    context: tuple[tuple[int, int], ...]
    frames: tuple[int, ...]

    def states(self, inputs: int, outputs: int) -> list[tuple[int, int]]:
        """The (output, input) of each state and context, for a model that has so many inputs and outputs."""
        return [*self.pairs, *((outputs + n, inputs + n) for n in range(len(self.context)))]

    def stacked(self, inputs: int) -> list[int]:
        """The inputs of the lifted call that have a leading axis."""
        if self.across == "time":
            return list(self.frames)
        return [*self.frames, *(x for _, x in self.pairs), *range(inputs, inputs + len(self.context) + 2)]


class UnsteadyStateError(InputError):
    """A state comes out of the model in another shape than it went in."""
