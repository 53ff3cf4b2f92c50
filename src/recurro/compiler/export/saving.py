"""Writes a plan: a model's source and options, and each variant that it has so far."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from recurro.compiler.options import Options
from recurro.compiler.segments.engine_segment import EngineSegment
from recurro.compiler.segments.runner import Runner
from recurro.compiler.store.code_store import SavedCode, saved_code
from recurro.compiler.variants.key import pack_key
from recurro.compiler.variants.refusal import TurnedAwayError
from recurro.compiler.variants.variant import SavedVariant, Variant
from recurro.ir.source import Source
from recurro.plan.container import SectionWriter
from recurro.plan.disposable import Packer
from recurro.plan.release import look_again, release
from recurro.plan.source import pack_interface, pack_source
from recurro.plan.tables import Record, encode
from recurro.plan.tensors import pack_extents

if TYPE_CHECKING:
    from recurro.engines.cpu.machine.target import Target


def pack_plan(
    writer: SectionWriter,
    source: Source,
    options: Options,
    runners: Iterable[Runner],
    cpus: Sequence[Target] = (),
    *,
    with_graph: bool = True,
) -> bytes:
    """Adds a plan's sections to `writer`, and gives its root.

    Code for `cpus`, if any are given, takes the place of this processor's.
    """
    packer = _SegmentPacker(writer, options, cpus)
    look_again()
    record = {
        "source": writer.add(pack_source(writer, source) if with_graph else b""),
        **pack_interface(source),
        "options": _options(options),
        "release": release(),
        "segments": [packer.segment(*pair) for runner in runners for pair in runner.engine_segments()],
    }
    return encode("Plan", record)


def _options(options: Options) -> Record:
    return {
        "device": options.device,
        "threads": options.threads,
        "precision": options.precision,
        "shapes": [{"name": name, "dims": pack_extents(dims)} for name, dims in options.shapes.items()],
        "placement": [rule._asdict() for rule in options.placement],
        "fallback": options.fallback,
    }


class _SegmentPacker:
    """Makes the `PlanSegment` records of one plan, whose variants share their weights."""

    def __init__(self, writer: SectionWriter, options: Options, cpus: Sequence[Target]) -> None:
        self._writer, self._packer = writer, Packer(writer)
        self._engines = []
        if cpus:
            from recurro.engines.cpu import CpuEngine
            from recurro.engines.cpu.machine.target import with_stand_ins

            self._engines = [
                CpuEngine(options.threads, x, precision=options.precision) for x in with_stand_ins(cpus)
            ]

    def segment(self, segment: EngineSegment, refusal: TurnedAwayError | None) -> Record:
        record: Record = {
            "key": segment.place.key,
            "replaced": segment.place.replaced,
            "inputs": segment.outline.input_names,
            "variants": []
            if refusal
            else [self._variant(segment, variant) for variant in segment.cache.variants],
        }
        if refusal:
            places = {node: place for place, node in enumerate(segment.graph.nodes)}
            objections = [{"node": places[node], "reasons": why} for node, why in refusal.reasons.items()]
            record["split"] = {"objections": objections, "needs_data": refusal.needs_data}
        return record

    def _variant(self, segment: EngineSegment, variant: Variant) -> Record:
        codes = [
            {
                "engine": segment.engine,
                "target": code.image.target,
                "needs": sorted(code.image.needs),
                "threads": code.image.threads,
                "section": self._writer.add(
                    self._packer.pack(SavedVariant(variant.key, variant.baked, code, variant.companion))
                ),
            }
            for code in self._codes(segment, variant)
        ]
        return {"inputs": pack_key(self._writer, variant.key), "codes": codes}

    def _codes(self, segment: EngineSegment, variant: Variant) -> Iterator[SavedCode]:
        if self._engines and segment.engine == "cpu":
            for engine in self._engines:
                unit = segment.builder.lowered_for(variant, engine)
                assert unit.program is not None
                yield SavedCode(variant.signature, *engine.cross_compile(unit.program, unit.signature))
        elif variant.compiled.image:
            yield saved_code(variant.compiled)
