"""Compiles the variants of a segment. Nothing imports it until some code is neither loaded nor cached."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recurro.compiler.devices import Engine
from recurro.compiler.options import Options
from recurro.compiler.pipeline import Pass, Request, Unit, run_passes
from recurro.compiler.transfers import elements_of
from recurro.compiler.variants.companions import companion_symbols
from recurro.compiler.variants.key import VariantKey
from recurro.compiler.variants.legality import fault_of_value, reason_in, reasons_against
from recurro.compiler.variants.partition import is_stored, reads_only_inputs
from recurro.compiler.variants.refusal import TurnedAwayError
from recurro.compiler.variants.variant import Variant
from recurro.errors import NeedsDataError, UnsupportedError
from recurro.ir.dims import MAX_DIMS, MAX_SIZE, Dim
from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph
from recurro.ir.signature import Port, ReadDims, Signature
from recurro.ir.source import Source, TensorInfo
from recurro.plan.spilling import drop_stored, mapped_weights
from recurro.runtime.uninterrupted import Background
from recurro.runtime.weights import array_digest

#: Gives input n of the call, on the host.
Fetch = Callable[[int], Array]


class VariantBuilder:
    """Takes one segment's graph through the pipeline, for an engine of that name.

    `declared` describes those of the graph's inputs that are the model's own, by position. If the graph is
    only a part of the model, its outputs are `passed_on`. `checked` is for `specialise`.
    """

    #: Whether the symbols' ranges are narrowed to what the guards allow.
    _narrows = True

    def __init__(
        self,
        graph: IRGraph,
        declared: Mapping[int, TensorInfo],
        output_names: Sequence[str],
        options: Options,
        engine: str,
        *,
        passed_on: bool = False,
        checked: list[IRGraph] | None = None,
    ) -> None:
        self._graph, self._declared, self._passed_on, self._checked = graph, declared, passed_on, checked
        self._engine, self._passes, self._precision = engine, options.passes, options.precision_on(engine)
        # The user's names ask for symbols, and a part of a model seldom sees the same sizes twice.
        is_named = any(isinstance(dim, str) for shape in options.shapes.values() for dim in shape)
        self._may_have_companion = self._narrows and not (passed_on or is_named)
        self._outputs = tuple(TensorInfo(name, np.dtype(object), None) for name in output_names)

    def check_values(self, inputs: Sequence[Any]) -> None:
        """Turns away the nodes that read a value which no engine can hold."""
        faults = dict(zip(self._graph.inputs, map(fault_of_value, inputs), strict=True))
        if any(faults.values()):
            raise TurnedAwayError(reasons_against(self._graph, faults))

    def build(self, key: VariantKey, fetch: Fetch | None, engine: Callable[[], Engine]) -> Variant:
        """Compiles a variant. Without `fetch`, no input's elements shape it. A refusal opens no engine."""
        baked = dict[int, Array]()
        hints, ports = dict(key.hints), list(key.ports)

        def read(position: int) -> list[Dim]:
            """The input's elements, or the symbols that are on offer for them."""
            assert fetch is not None
            elements = elements_of(fetch(position), None)
            dims = [
                x.dim if x and x.low <= n <= MAX_SIZE and hints.setdefault(x, n) == n else n
                for x, n in zip(key.offers.get(position, [None] * len(elements)), elements, strict=True)
            ]
            if dims != elements:
                ports[position] = replace(key.call[position], values=tuple(dims))
            return dims

        while True:
            try:
                with Background[str]() as hashing:
                    # The CPU engine will ask for these digests, by which it finds what it has packed before.
                    for weights in mapped_weights(self._graph) if self._engine == "cpu" else ():
                        hashing.add(functools.partial(array_digest, weights.reshape(-1)))
                    unit = self._run(
                        key._replace(hints=hints), read if fetch else None, baked, engine, emits=True
                    )
                break
            except UnsupportedError as error:
                if not error.nodes or is_stored(error.nodes[0]):
                    raise
                wanted = self._inputs_to_bake(error, key) - baked.keys()
                if not (fetch and wanted):
                    needs_data = isinstance(error, NeedsDataError)
                    raise TurnedAwayError(
                        {error.nodes[0]: [reason_in(error)]}, needs_data=needs_data
                    ) from error
                baked |= {position: fetch(position).copy() for position in wanted}
            finally:
                drop_stored(self._graph)
        own = unit.code.executable.signature.inputs
        pinned = {n: fetch(n).copy() for n, port in enumerate(own) if fetch and port.values is not None}
        built = VariantKey(key.call, ports, hints, pinned | baked)
        return Variant(
            unit.code, built, baked, companion_symbols(unit, built) if self._may_have_companion else None
        )

    def lowered_for(self, variant: Variant, engine: Engine) -> Unit:
        """The variant's program again, as another engine takes it."""
        key = variant.key
        baked = {position: key.elements[position] for position in variant.baked}
        read = key.read if key.elements.keys() - baked.keys() else None
        return self._run(key, read, baked, lambda: engine, emits=False)

    def _run(
        self,
        key: VariantKey,
        read: ReadDims | None,
        baked: Mapping[int, Array],
        engine: Callable[[], Engine],
        *,
        emits: bool,
    ) -> Unit:
        def lay_out(signature: Signature) -> Signature:
            outputs = tuple(replace(port, passed_on=self._passed_on) for port in signature.outputs)
            return replace(signature, outputs=outputs)

        request, lift = self._request(key, read, baked)
        return run_passes(
            request._replace(checked=self._checked),
            ranges=self._narrows,
            simplifying=self._passes,
            precision=self._precision,
            lift=lift,
            lay_out=lay_out,
            engine=engine,
            emits=emits,
        )

    def _request(
        self, key: VariantKey, read: ReadDims | None, baked: Mapping[int, Array]
    ) -> tuple[Request, tuple[str, Pass] | None]:
        """What the pipeline starts from, and the pass that lifts it to many frames, if any."""
        return Request(self._source(key.call), key.ports, key.hints, read, baked), None

    def _inputs_to_bake(self, error: UnsupportedError, key: VariantKey) -> set[int]:
        """The positions of small inputs, such as a scale, that the refused node must know at compile time."""
        if not (isinstance(error, NeedsDataError) and reads_only_inputs(self._graph, error.nodes[0])):
            return set()
        positions = {n for n, port in enumerate(key.call) if port.name in error.inputs}
        sizes = [math.prod(d for d in key.call[n].shape if isinstance(d, int)) for n in positions]
        return positions if max(sizes, default=0) <= MAX_DIMS and len(sizes) == len(error.inputs) else set()

    def _source(self, call: Sequence[Port]) -> Source:
        inputs = (
            self._declared.get(position) or TensorInfo(port.name, port.dtype.numpy, None)
            for position, port in enumerate(call)
        )
        return Source(self._graph, tuple(inputs), self._outputs)
