"""Compiles the variants of a segment. Nothing imports it until some code is neither loaded nor cached."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recurro.compiler.pipeline import generated, optimised
from recurro.compiler.segments.segment import TurnedAwayError
from recurro.compiler.variants.history import Read
from recurro.compiler.variants.key import VariantKey
from recurro.compiler.variants.legality import fault_of_value, reason_in, reasons_against
from recurro.compiler.variants.partition import is_stored, reads_only_inputs
from recurro.compiler.variants.variant import Variant, elements_of
from recurro.engines.engine import Engine
from recurro.errors import NeedsDataError, UnsupportedError
from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph
from recurro.ir.signature import Port, Signature
from recurro.ir.source import Source, TensorInfo
from recurro.ops.folding import MAX_DIMS

#: Gives input n of the call, on the host.
Fetch = Callable[[int], Array]


class VariantBuilder:
    """`declared` describes those of the graph's inputs that are the model's own, by position. If the graph is
    only a part of the model, its outputs are `passed_on`."""

    def __init__(
        self,
        graph: IRGraph,
        declared: Mapping[int, TensorInfo],
        output_names: Sequence[str],
        passes: Sequence[str] | None,
        precision: str | None,
        *,
        passed_on: bool = False,
    ) -> None:
        self._passed_on = passed_on
        self._graph, self._declared, self._passes, self._precision = graph, declared, passes, precision
        self._outputs = tuple(TensorInfo(name, np.dtype(object), None) for name in output_names)

    def check_values(self, inputs: Sequence[Any]) -> None:
        """Turns away the nodes that read a value which no engine can hold."""
        faults = dict(zip(self._graph.inputs, map(fault_of_value, inputs), strict=True))
        if any(faults.values()):
            raise TurnedAwayError(reasons_against(self._graph, faults))

    def build(self, recipe: VariantKey, fetch: Fetch | None, engine: Callable[[], Engine]) -> Variant:
        """Without `fetch`, no input's elements may shape the code. A refusal opens no engine."""
        baked = dict[int, Array]()
        read = (lambda position: elements_of(fetch(position), None)) if fetch else None
        while True:
            try:
                graph, signature = self._primitives(recipe, read, baked)
                compiled = generated(graph, signature, engine())
                break
            except UnsupportedError as error:
                if not error.nodes or is_stored(error.nodes[0]):
                    raise
                wanted = self._inputs_to_bake(error, recipe) - baked.keys()
                if not (fetch and wanted):
                    needs_data = isinstance(error, NeedsDataError)
                    raise TurnedAwayError(
                        {error.nodes[0]: [reason_in(error)]}, needs_data=needs_data
                    ) from error
                baked |= {position: fetch(position).copy() for position in wanted}
        ports = compiled.executable.signature.inputs
        pinned = {n: fetch(n).copy() for n, port in enumerate(ports) if fetch and port.values is not None}
        return Variant(compiled, recipe._replace(elements=pinned | baked), sorted(baked))

    def graph_of(self, variant: Variant) -> tuple[IRGraph, Signature]:
        """What an engine was given for the variant."""
        recipe = variant.recipe
        baked = {position: recipe.elements[position] for position in variant.baked}

        def read(position: int) -> list[int]:
            return elements_of(recipe.elements[position], None)

        can_read = bool(recipe.elements.keys() - baked.keys())
        return self._primitives(recipe, read if can_read else None, baked)

    def _primitives(
        self, recipe: VariantKey, read: Read | None, baked: Mapping[int, Array]
    ) -> tuple[IRGraph, Signature]:
        source = self._source(recipe.call)
        graph, signature = optimised(
            source, recipe.ports, recipe.hints, read, baked, self._passes, (), self._precision
        )
        outputs = tuple(replace(port, passed_on=self._passed_on) for port in signature.outputs)
        return graph, replace(signature, outputs=outputs)

    def _inputs_to_bake(self, error: UnsupportedError, recipe: VariantKey) -> set[int]:
        """The few floats, such as a scale, that a node has to know at compile time."""
        if not (isinstance(error, NeedsDataError) and reads_only_inputs(self._graph, error.nodes[0])):
            return set()
        positions = {n for n, port in enumerate(recipe.call) if port.name in error.inputs}
        sizes = [math.prod(d for d in recipe.call[n].shape if isinstance(d, int)) for n in positions]
        return positions if max(sizes, default=0) <= MAX_DIMS and len(sizes) == len(error.inputs) else set()

    def _source(self, call: Sequence[Port]) -> Source:
        inputs = (
            self._declared.get(position) or TensorInfo(port.name, port.dtype.numpy, None)
            for position, port in enumerate(call)
        )
        return Source(self._graph, tuple(inputs), self._outputs)
