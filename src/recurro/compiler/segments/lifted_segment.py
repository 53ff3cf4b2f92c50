"""The segment that runs many frames of a model in one native call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from recurro.compiler.segments.engine_segment import EngineSegment
from recurro.compiler.segments.lifts import Lift
from recurro.compiler.segments.segment import Outline, distinct_names
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.store.plans import Place
from recurro.compiler.variants.cache import MAX_VARIANTS
from recurro.compiler.variants.policies import History
from recurro.compiler.variants.refusal import TurnedAwayError
from recurro.engines.engine import Compiled
from recurro.errors import UnsupportedError
from recurro.ir.dims import Symbol
from recurro.ir.graph import Node
from recurro.ir.signature import Port
from recurro.runtime.uninterrupted import import_whole

if TYPE_CHECKING:
    from recurro.compiler.variants.building import VariantBuilder

#: Stands for the number of frames, and of a table's rows, in all that names a variant. The code takes any.
_ANY_COUNT = 2


class LiftedSegment(EngineSegment):
    """The lifted form of a segment that is a whole model."""

    def __init__(self, whole: EngineSegment, lift: Lift, store: CodeStore) -> None:
        own = whole.outline
        tails = [f"{own.input_names[n]} (its context)" for n, _ in lift.context]
        rows = ["rows to read", "rows to write"] if lift.across == "streams" else []
        inputs, outputs = [*own.input_names, *tails, *rows], [*own.output_names, *tails]
        outline = Outline(distinct_names(inputs), distinct_names(outputs), own.declared)
        super().__init__(
            Place(whole.place.replaced, repr(lift)), whole.engine, outline, whole._graph, store, History()
        )
        self._lift, self._own, self.checked = lift, own, whole.checked
        self._refusals: dict[tuple[Port, ...], str] = {}

    def select(self, inputs: Sequence[Any], stream: int | None) -> tuple[Compiled, dict[Symbol, int]]:
        """Finds or compiles the code, or raises an UnsupportedError if the frames must run one at a time."""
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

        return LiftBuilder(
            self.graph, self._own, self.outline, self._lift, self._store.options, self.engine, self.checked
        )

    def _ports(self, inputs: Sequence[Any]) -> list[Port]:
        ports = super()._ports(inputs)
        for n in self._lift.stacked(len(self._own.input_names)):
            ports[n] = replace(ports[n], shape=(_ANY_COUNT, *ports[n].shape[1:]))
        return ports


def refusal_text(reasons: Mapping[Node, Sequence[str]]) -> str:
    """Says what keeps the first of these nodes out of a single native call."""
    from recurro.ops.composite import describe

    texts = (f"the {describe(node)}: {'; '.join(why)}" for node, why in reasons.items())
    return next(texts, "the model is not one native call")
