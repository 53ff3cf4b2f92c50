"""A source graph as a sequence of segments, which is cut further whenever an engine turns a node away."""

import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from recurro.compiler.options import Shapes
from recurro.compiler.segments.engine_segment import EngineSegment
from recurro.compiler.segments.host.control import HOST_DRIVEN, HostDriven, HostLoop
from recurro.compiler.segments.host.fallback import FallbackSegment
from recurro.compiler.segments.host.roomy_loop import ROOM_SHAPE, RoomyLoop
from recurro.compiler.segments.host.sequences import HOST_OPS, HostOp
from recurro.compiler.segments.placement import eliminate_transfers
from recurro.compiler.segments.segment import ModelCall, Outline, PlacedKernel, Segment, distinct_names
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.store.plans import Place
from recurro.compiler.transfers import DTYPE_NAMES, copied, is_on_gpu, is_sequence
from recurro.compiler.variants.free_sizes import FreeSizes, Handover, Link, has_free_dims
from recurro.compiler.variants.legality import fault_of_declared, fault_of_value, reasons_against
from recurro.compiler.variants.partition import (
    FALLBACK,
    HOST,
    Piece,
    cut_before,
    fixed_values,
    is_stored,
    partition,
    reads_only_inputs,
    with_constants_inside,
)
from recurro.compiler.variants.refusal import TurnedAwayError
from recurro.errors import PlanError, UnsupportedError
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ir.source import TensorInfo
from recurro.ops.composite import describe
from recurro.plan.cache import digest_of
from recurro.printable import printable
from recurro.runtime.locks import CompileLock

#: A segment, its inputs and outputs, and the values that nothing after it needs.
_Stage = tuple[Segment, Sequence[Value], Sequence[Value], set[Value]]


@dataclass
class ChainContext:
    """What the chains of one source share: its main graph's, and those of the bodies that the host drives."""

    store: CodeStore
    replaced: tuple[str, ...]
    #: The engine of each node that the user's placement names.
    chosen: dict[Node, str]
    declared: Mapping[Value, TensorInfo]
    #: Why each node that the default engine does not run was turned away.
    reasons: dict[Node, list[str]] = field(default_factory=dict)
    notes: dict[Node, str] = field(default_factory=dict)
    segments: list[EngineSegment] = field(default_factory=list)
    refusals: dict[Segment, TurnedAwayError] = field(default_factory=dict)
    warned: bool = False
    handover: Handover = field(init=False)

    def __post_init__(self) -> None:
        self.handover = Handover(has_free_dims(self.declared.values()))

    def object_to(self, node: Node, reasons: Sequence[str]) -> None:
        self.reasons[node] = list(dict.fromkeys([*self.reasons.get(node, ()), *reasons]))

    def engine_segment(self, engine: str, graph: IRGraph, shapes: Shapes | None = None) -> EngineSegment:
        """`shapes` names dims of its inputs, as the user's do."""
        outline = Outline(
            distinct_names([x.name for x in graph.inputs]),
            distinct_names([x.name for x in graph.outputs]),
            {n: self.declared[x] for n, x in enumerate(graph.inputs) if x in self.declared},
        )
        place = Place(self.replaced, _key_of(graph, outline))
        link = Link(self.handover, place, graph.inputs, graph.outputs)
        policy = FreeSizes(outline.declared, {**self.store.options.shapes, **(shapes or {})}, link)
        return EngineSegment(place, engine, outline, lambda: graph, self.store, policy)

    def roomy_segment(self, engine: str, graph: IRGraph) -> EngineSegment:
        """The segment of a `RoomyLoop`, which is never cut."""
        segment = self.engine_segment(
            engine, graph, {distinct_names([x.name for x in graph.inputs])[0]: ROOM_SHAPE}
        )
        self.segments.append(segment)
        if self.store.split(segment.place) is None:
            segment.restore()
        else:
            self.refusals[segment] = TurnedAwayError({})
        return segment


class Chain:
    """Runs a graph as a sequence of segments, and moves their values between the host and the GPU.

    For as long as one engine takes the whole graph, `whole` is the only segment. The chain of a model's main
    graph is given that segment, which may have run already.
    """

    def __init__(
        self, graph: IRGraph, default: str, context: ChainContext, whole: EngineSegment | None = None
    ) -> None:
        graph = graph.pruned()
        self.graph, self.context = graph, context
        self._stored = {n.outputs[0]: n.attributes["value"] for n in graph.nodes if is_stored(n)}
        self._parts: dict[Segment, list[Segment]] = {}
        self._stages: tuple[_Stage, ...] = ()
        self._lock = CompileLock()
        self._default = default
        faults = {x: fault_of_value(array) for x, array in self._stored.items()}
        faults |= {x: fault_of_declared(context.declared[x]) for x in graph.inputs if x in context.declared}
        places = {node: place for node in graph.nodes if (place := self._chosen_place(node)) != default}
        places |= self._turn_away(reasons_against(graph, faults))
        is_whole = not places and not any(faults.values())
        self.whole = (whole or context.engine_segment(default, graph)) if is_whole else None
        self._segments: list[Segment]
        if self.whole:
            self._segments = [self.whole]
            context.segments.append(self.whole)
            self._resume(self.whole)
        else:
            self._segments = list(map(self._segment, self._partition(graph, default, places)))

    def run(self, inputs: Sequence[Any], call: ModelCall) -> list[Any]:
        """Gives the graph's outputs, which may alias the inputs, the stored tensors and each other."""
        values = {x: [given] for x, given in zip(self.graph.inputs, inputs, strict=True)}
        moves = self.context.store.engines.gpu is not None
        self._stages = self._stages or self._staged(self._segments)
        pending = list(self._stages)
        while pending:
            segment, taken, made, spent = pending.pop()
            try:
                copies = [values.get(x) or self._copies(values, x) for x in taken]
                results = segment.run(
                    [self._operand(segment, x, call) if moves else x[0] for x in copies], call
                )
            except TurnedAwayError as refusal:
                self.split(segment, refusal)
                self._stages, pending = (), list(self._staged([segment, *(x[0] for x in reversed(pending))]))
                continue
            for value, result in zip(made, results, strict=True):
                values[value] = [result]
            for value in spent:
                del values[value]
        return [self._copies(values, x)[0] for x in self.graph.outputs]

    def split(self, segment: Segment, refusal: TurnedAwayError) -> None:
        """Replaces a segment that its engine refused by smaller ones, in this call and all later ones."""
        assert isinstance(segment, EngineSegment)
        graph, place = segment.graph, segment.engine
        with self._lock:
            if segment in self._parts:
                return
            first = next(iter(refusal.reasons), None)
            if first is not None and refusal.needs_data and not reads_only_inputs(graph, first):
                self.context.notes[first] = "starts a segment, since it needs a size that depends on the data"
                pieces = cut_before(graph, place, first)
            else:
                pieces = self._partition(graph, place, self._turn_away(refusal.reasons))
            parts = list(map(self._segment, pieces))
            kept = TurnedAwayError(refusal.reasons, needs_data=refusal.needs_data)  # It has no traceback.
            # One statement, so that no Ctrl-C comes between its stores.
            self._parts[segment], self.context.refusals[segment], self.whole = parts, kept, None
            self._stages = ()

    def kernels(self) -> Iterator[PlacedKernel]:
        return (kernel for segment in self._uncut(self._segments) for kernel in segment.kernels())

    def _uncut(self, segments: Sequence[Segment]) -> Iterator[Segment]:
        """The segments in order, with its parts in the place of each that has been split."""
        pending = deque(segments)
        while pending:
            segment = pending.popleft()
            if segment in self._parts:
                pending.extendleft(reversed(self._parts[segment]))
            else:
                yield segment

    def _staged(self, segments: Sequence[Segment]) -> tuple[_Stage, ...]:
        """The stages that run these segments, from the last to the first."""
        needed, stages = set(self.graph.outputs), []
        for segment in reversed(list(self._uncut(segments))):
            graph = segment.graph
            stages.append((segment, graph.inputs, graph.outputs, set(graph.inputs) - needed))
            needed.update(graph.inputs)
        return tuple(stages)

    def _copies(self, values: dict[Value, list[Any]], value: Value) -> list[Any]:
        """Lists the copies of a value: the one that was made, then any that a transfer made of it."""
        if value not in values:
            self._stored[value] = np.require(self._stored[value], requirements=["C", "A"])
            values[value] = [self._stored[value]]
        return values[value]

    def _operand(self, segment: Segment, copies: list[Any], call: ModelCall) -> Any:
        """Finds or makes the copy that suits a segment. Integers often set sizes, so none goes to the GPU."""
        first = copies[0]
        if isinstance(segment, HostDriven) or first is None or is_sequence(first):
            return first
        to_gpu = isinstance(segment, EngineSegment) and segment.engine == "cuda"
        if is_on_gpu(first) == to_gpu or (
            to_gpu and (first.dtype.kind == "i" or first.dtype.name not in DTYPE_NAMES)
        ):
            return first
        if len(copies) == 1:
            copies.append(copied(first, self.context.store.engines.gpu if to_gpu else None, call.stream))
        return copies[1]

    def _partition(self, graph: IRGraph, default: str, places: Mapping[Node, str]) -> list[Piece]:
        moved = eliminate_transfers(graph, default, places, self.context.chosen)
        for node, place in moved.items():
            self.context.notes[node] = f"stays on {place} with its neighbours, which saves transfers"
        return partition(graph, default, {**places, **moved})

    def _turn_away(self, reasons: Mapping[Node, Sequence[str]]) -> dict[Node, str]:
        for node, found in reasons.items():
            self.context.object_to(node, found)
        return {node: HOST if node.op in HOST_DRIVEN or node.op in HOST_OPS else FALLBACK for node in reasons}

    def _chosen_place(self, node: Node) -> str:
        chosen = self.context.chosen
        place = chosen.get(node, self._default)
        if place != self._default:
            self.context.object_to(node, [f"the placement sends it to {place}"])
        if any(chosen.get(inner, place) != place for region in node.regions for inner in region.walk()):
            self.context.object_to(node, ["the placement sends nodes inside it elsewhere"])
            return HOST
        return place

    def _segment(self, piece: Piece) -> Segment:
        context, node = self.context, piece.graph.nodes[0]
        if piece.place == HOST or (piece.place == FALLBACK and node.op in HOST_OPS):
            engine = context.chosen.get(node, self._default)
            engine = self._default if engine == FALLBACK else engine
            if node.op in HOST_OPS:
                return HostOp(piece.graph, engine)
            return self._driven(piece.graph, engine)
        if piece.place != FALLBACK:
            segment = context.engine_segment(piece.place, piece.graph)
            context.segments.append(segment)
            self._resume(segment)
            return segment
        cause = f"no engine takes the {describe(node)}: {'; '.join(context.reasons[node])}"
        if not context.store.options.fallback:
            raise UnsupportedError(f"{cause}. fallback=False forbids running it through onnx.reference")
        try:
            fallback = FallbackSegment(piece.graph)
        except UnsupportedError as error:
            raise UnsupportedError(f"{cause}; and {error}") from None
        if not context.warned:
            context.warned = True
            advice = "It falls back to onnx.reference, which is slow. explain() lists every node that does"
            warnings.warn(printable(f"{cause}. {advice}"), stacklevel=1)
        return fallback

    def _driven(self, graph: IRGraph, engine: str) -> HostDriven:
        context, (original,) = self.context, graph.nodes
        usable = (
            n
            for n in self.graph.nodes
            if n.op in HOST_OPS or not (n in context.reasons or n in context.chosen)
        )
        node = with_constants_inside(original, fixed_values(usable))
        inside = [inner for region in original.regions for inner in region.walk()]
        placed = {inner.sources: context.chosen[inner] for inner in inside if inner in context.chosen}
        copies = (inner for region in node.regions for inner in region.walk())
        context.chosen |= {inner: placed[inner.sources] for inner in copies if inner.sources in placed}
        piece = IRGraph(node.operands, (node,), graph.outputs)
        segment = HOST_DRIVEN[node.op](piece, engine, lambda body: Chain(body, engine, context))
        if isinstance(segment, HostLoop) and set(placed.values()) <= {engine}:
            segment.whole = RoomyLoop(node, partial(context.roomy_segment, engine), context.refusals)
        return segment

    def _resume(self, segment: EngineSegment) -> None:
        """Brings a new segment to where it was when the plan was saved."""
        if (split := self.context.store.split(segment.place)) is None:
            segment.restore()
            return
        nodes = segment.graph.nodes
        if any(objection["node"] >= len(nodes) for objection in split["objections"]):
            raise PlanError("it is malformed: it is cut at a node that it does not have")
        reasons = {nodes[objection["node"]]: objection["reasons"] for objection in split["objections"]}
        self.split(segment, TurnedAwayError(reasons, needs_data=split["needs_data"]))


def _key_of(graph: IRGraph, outline: Outline) -> str:
    """A digest that tells a piece from the others of its source, and is the same in every process."""
    numbers = {value: n for n, value in enumerate(graph.values())}
    nodes = [(sorted(node.sources), [numbers[x] for x in node.operands]) for node in graph.nodes]
    return digest_of(nodes, [numbers[x] for x in graph.outputs], outline.input_names, outline.output_names)
