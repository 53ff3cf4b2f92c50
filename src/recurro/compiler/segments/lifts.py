"""A model of one frame, compiled for many: those of a recording, or one from each of many streams."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from recurro.compiler.segments.engine_segment import MAX_VARIANTS, EngineSegment, Outline, distinct_names
from recurro.compiler.segments.segment import TurnedAwayError
from recurro.compiler.store.code_store import CodeStore, Place
from recurro.compiler.variants.history import History
from recurro.engines.engine import Compiled
from recurro.errors import InputError, UnsupportedError
from recurro.ir.dims import Symbol
from recurro.ir.graph import IRGraph, Node
from recurro.ir.signature import Port
from recurro.runtime.uninterrupted import import_whole

if TYPE_CHECKING:
    from recurro.compiler.variants.building import VariantBuilder

Across: TypeAlias = Literal["time", "streams"]
#: Stands for the number of frames, and of a table's rows, in all that names a variant. The code takes any.
_ANY_COUNT = 2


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
        """The pairs, with those of the tails, for a model that has so many inputs and outputs."""
        return [*self.pairs, *((outputs + n, inputs + n) for n in range(len(self.context)))]

    def stacked(self, inputs: int) -> list[int]:
        """The inputs of the lifted call that have a leading axis."""
        if self.across == "time":
            return list(self.frames)
        return [*self.frames, *(x for _, x in self.pairs), *range(inputs, inputs + len(self.context) + 2)]


class UnsteadyStateError(InputError):
    """A state comes out of the model in another shape than it went in."""


class LiftedSegment(EngineSegment):
    """The lifted form of a segment that is a whole model."""

    def __init__(
        self, whole: EngineSegment, lift: Lift, graph: Callable[[], IRGraph], supply: CodeStore
    ) -> None:
        own = whole.outline
        tails = [f"{own.input_names[n]} (its context)" for n, _ in lift.context]
        rows = ["rows to read", "rows to write"] if lift.across == "streams" else []
        inputs, outputs = [*own.input_names, *tails, *rows], [*own.output_names, *tails]
        outline = Outline(distinct_names(inputs), distinct_names(outputs), own.declared)
        super().__init__(Place(whole.place.replaced, repr(lift)), whole.engine, outline, graph, supply)
        self._lift, self._own, self._history = lift, own, History()
        self._refusals: dict[tuple[Port, ...], str] = {}

    def select(self, inputs: Sequence[Any], stream: int | None) -> tuple[Compiled, dict[Symbol, int]]:
        """Raises an UnsupportedError if the frames have to run one at a time."""
        if not self._refusals or (reason := self._refusals.get(tuple(self._ports(inputs)))) is None:
            try:
                return super().select(inputs, stream)
            except TurnedAwayError as refusal:
                reason = refusal_text(refusal.reasons)
            except UnsupportedError as error:
                reason = str(error)
            if len(self._refusals) < MAX_VARIANTS:
                self._refusals[tuple(self._ports(inputs))] = reason
        raise UnsupportedError(reason)

    @property
    def builder(self) -> VariantBuilder:
        import_whole("recurro.compiler.segments.lifting")
        from recurro.compiler.segments.lifting import LiftBuilder

        passes = self._supply.options.passes
        precision = self._supply.options.precision_on(self.engine)
        return LiftBuilder(self.graph, self._own, self.outline, self._lift, self.engine, passes, precision)

    def _ports(self, inputs: Sequence[Any]) -> list[Port]:
        ports = super()._ports(inputs)
        for n in self._lift.stacked(len(self._own.input_names)):
            ports[n] = replace(ports[n], shape=(_ANY_COUNT, *ports[n].shape[1:]))
        return ports


def refusal_text(reasons: Mapping[Node, Sequence[str]]) -> str:
    """What keeps the first of these nodes out of a single native call."""
    from recurro.ops.composite import describe

    texts = (f"the {describe(node)}: {'; '.join(why)}" for node, why in reasons.items())
    return next(texts, "the model is not one native call")
