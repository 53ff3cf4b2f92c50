"""The one way from a source graph to machine code. `run_passes` lists every pass, in order."""

import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from recurro.compiler.debug import CODE, GRAPHS, PASSES, trace
from recurro.compiler.devices import Engine
from recurro.engines.engine import RECURRENT_KINDS, Compiled, KernelReport
from recurro.engines.reference import ReferenceEngine
from recurro.ir.dims import Symbol, forget_answers
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph
from recurro.ir.guards import Guards
from recurro.ir.signature import Port, ReadDims, Signature
from recurro.ir.source import Source
from recurro.ir.text import to_text
from recurro.lower.kernels import Program, all_steps
from recurro.lower.program import fuse, translate_graph
from recurro.lower.text import describe
from recurro.lower.translate.block import LoweringOptions
from recurro.lower.verify import verify_program
from recurro.ops.primitives import ChunkScan
from recurro.ops.verify import verify
from recurro.passes.convolved import in_place_operands
from recurro.passes.dead_code import remove_dead_code
from recurro.passes.differentiate import derive, has_derivatives
from recurro.passes.fit.fitting import fit_to_cpu, fit_to_gpu
from recurro.passes.hoist.linear import ChunkTarget, ChunkVerdict, chunk_linear_scans
from recurro.passes.ranges import narrow_ranges
from recurro.passes.reroll.walking import rolled_scans
from recurro.passes.rules.combine import COMBINE
from recurro.passes.rules.narrow import WEIGHT_DTYPES, narrow_weights
from recurro.passes.rules.rounding import has_bfloat16_factors, round_factors
from recurro.passes.rules.simplify import SIMPLIFY
from recurro.passes.single_steps import with_single_steps_inlined
from recurro.passes.specialise import specialise

#: The passes that take a graph of primitives to a simpler one, by the names that `--passes` takes.
GRAPH_PASSES: Mapping[str, Callable[[IRGraph, Guards], IRGraph]] = {
    "simplify": SIMPLIFY.apply,
    "dead-code": remove_dead_code,
    "combine": COMBINE.apply,
    "convolved": in_place_operands,
}
#: Combining comes after the passes that settle how often each value is used.
DEFAULT_PASSES = ("simplify", "dead-code", "combine", "convolved")
ELEMENTS_SHOWN = 8
#: Whether each scan was chunked, by the scan's sources.
Verdicts: TypeAlias = Mapping[frozenset[int], ChunkVerdict]
_NONE: Verdicts = MappingProxyType({})


class Request(NamedTuple):
    """A source graph and the call to compile it for. The fields are the arguments of `specialise`."""

    source: Source
    ports: Sequence[Port]
    hints: Mapping[Symbol, int]
    read: ReadDims | None = None
    baked: Mapping[int, Array] | None = None
    varying: Collection[int] = ()
    checked: list[IRGraph] | None = None


class Unit(NamedTuple):
    """One variant on its way through the pipeline: a graph of primitives, and what has been made of it.

    `guards` gathers what the passes assume about the symbols. The signature repeats that after each pass.
    """

    graph: IRGraph
    signature: Signature
    guards: Guards
    program: Program | None = None
    compiled: Compiled | None = None
    verdicts: Verdicts = _NONE

    @property
    def code(self) -> Compiled:
        assert self.compiled is not None
        return self.compiled


Pass: TypeAlias = Callable[[Unit], Unit]


def run_passes(
    start: Request | Unit,
    *,
    ranges: bool = False,
    differentiate: Pass | None = None,
    simplifying: Sequence[str] | None = None,
    chunks_for: ChunkTarget | None = None,
    precision: str | None = None,
    lift: tuple[str, Pass] | None = None,
    lay_out: Callable[[Signature], Signature] | None = None,
    engine: Callable[[], Engine] | None = None,
    emits: bool = True,
) -> Unit:
    """Takes a request through the passes that the arguments ask for. A `Unit` goes on from an earlier run.

    With `ranges`, the signature has new symbols, whose ranges are as narrow as the guards allow.
    `simplifying` names graph passes in place of the usual ones. Linear recurrences are chunked for the
    `engine`, or without one as `chunks_for` says. A `precision` of 16 bits rounds the
    weights, and an engine that multiplies bfloat16 faster has the other factor of such weights rounded too.
    `lift` is `hoist` or `batch`, with its name. `lay_out` says how the caller holds the inputs and outputs.
    Without an `engine` the run ends with the graph, and unless it `emits` code, with the lowered program.
    """
    watch = _Watch()
    if isinstance(start, Request):
        graph, signature = specialise(*start)
        unit = watch.graph("specialise", Unit(graph, signature, Guards(start.hints, signature.guards)))
        watch.note_rolled(rolled_scans(graph))
        del graph  # Each graph is freed, with the weights that it folded, once the next pass has replaced it.
    else:
        unit = start
    if has_derivatives(unit.graph):
        unit = watch.graph("derive", unit._replace(graph=derive(unit.graph, unit.guards)))
    if ranges and unit.signature.symbols:
        unit = watch.graph("ranges", Unit(*narrow_ranges(*unit[:3])))
    if differentiate:
        unit = watch.graph("differentiate", differentiate(unit))
    names = DEFAULT_PASSES if simplifying is None else simplifying
    unit = _simplified(unit, names, watch)
    target = engine() if engine else None
    lowering = LoweringOptions() if target is None or isinstance(target, ReferenceEngine) else target.lowering
    if lowering.weights_in_place and isinstance(start, Request) and not (lift or differentiate):
        graph = with_single_steps_inlined(unit.graph, unit.guards)
        unit = unit if graph is unit.graph else watch.graph("single-steps", unit._replace(graph=graph))
    if target and not isinstance(target, ReferenceEngine):
        chunks_for = ChunkTarget(target.name)
    if chunks_for and isinstance(start, Request):
        graph, verdicts = chunk_linear_scans(unit.graph, unit.guards, chunks_for)
        unit = unit._replace(verdicts=verdicts)
        if graph is not unit.graph:
            unit = _simplified(watch.graph("chunk", unit._replace(graph=graph)), names, watch)
    if (dtype := WEIGHT_DTYPES.get(precision)) and isinstance(start, Request):
        fed = lowering.keeps_narrow(dtype)
        graph = narrow_weights(unit.graph, unit.guards, dtype, start.source.graph, fed=fed)
        unit = watch.graph("narrow", unit._replace(graph=graph))
    if lowering.keeps_narrow(DType.BF16) and has_bfloat16_factors(unit.graph):
        graph = round_factors(unit.graph, unit.guards, lowering.bfloat16_rows)
        unit = watch.graph("round", unit._replace(graph=graph))
    if lift:
        unit = watch.graph(lift[0], lift[1](unit))
    if target and any(node.op == ChunkScan.name for node in unit.graph.walk()):
        on_gpu = partial(fit_to_gpu, blocks=lowering.blocks, room=lowering.block_bytes)
        on_cpu = partial(fit_to_cpu, threads=lowering.threads, narrow=lowering.keeps_narrow(DType.BF16))
        fit = on_gpu if lowering.blocks else on_cpu
        unit = watch.graph("fit", unit._replace(graph=fit(unit.graph, unit.guards)))
    if lay_out:
        unit = unit._replace(signature=lay_out(unit.signature))
    if target is None:
        return unit

    if isinstance(target, ReferenceEngine):
        return watch.code(target, unit, target.compile(unit.graph, unit.signature))
    program = watch.program("lower", translate_graph(unit.graph, unit.signature, target.lowering))
    program = watch.program("fuse", fuse(program))
    for name, rewrite in target.rewrites.items():
        program = watch.program(name, replace(program, steps=tuple(rewrite(program.steps))))
    if not emits:
        return unit._replace(program=program)
    compiled = target.compile(program, unit.signature)
    # The kernels are kept for profiling, but not their plain constants, which folding makes for each variant.
    for buffer in program.constants:
        buffer.data = None
    forget_answers()
    return watch.code(target, unit, compiled)


def _simplified(unit: Unit, names: Sequence[str], watch: "_Watch") -> Unit:
    for name in names:
        unit = watch.graph(name, unit._replace(graph=GRAPH_PASSES[name](unit.graph, unit.guards)))
    return unit


def _with_verdict(kernel: KernelReport, verdicts: Verdicts) -> KernelReport:
    found = max((x for sources, x in verdicts.items() if sources & kernel.sources), default=None)
    return (
        kernel if found is None or kernel.chunk else replace(kernel, chunk=found.size, unchunked=found.reason)
    )


def _with_origins(
    kernels: Sequence[KernelReport], rolled: Mapping[frozenset[int], int]
) -> list[KernelReport]:
    """Notes which loop each repeat has become: the one that does the work of most of its nodes."""
    noted, loops = list(kernels), [n for n, x in enumerate(kernels) if x.kind in RECURRENT_KINDS]
    for sources, steps in rolled.items():
        shares = {n: len(sources & kernels[n].sources) for n in loops}
        if any(shares.values()):
            kernel = kernels[n := max(shares, key=shares.__getitem__)]
            noted[n] = replace(kernel, note=f"rolled from {steps:,} steps; {kernel.note}".removesuffix("; "))
    return noted


def generate(graph: IRGraph, signature: Signature, engine: Engine, verdicts: Verdicts = _NONE) -> Compiled:
    """Gives an engine's code for a graph of primitives that needs no more passes."""
    unit = Unit(graph, signature, Guards(), verdicts=verdicts)
    return run_passes(unit, simplifying=(), engine=lambda: engine).code


def graph_text(graph: IRGraph) -> str:
    return to_text(graph, max_elements=ELEMENTS_SHOWN)


class _Watch:
    """Sees the result of each pass: it prints it for RECURRO_DEBUG, and checks it for RECURRO_VERIFY."""

    def __init__(self) -> None:
        self._start, self._verifies = time.perf_counter(), os.environ.get("RECURRO_VERIFY") == "1"
        self._rolled: Mapping[frozenset[int], int] = {}

    def note_rolled(self, steps: Mapping[frozenset[int], int]) -> None:
        """Takes the steps of the scans that were made of repeats, by their sources."""
        self._rolled = steps
        if steps:
            scans = ", ".join(
                f"{len(sources):,} nodes in {count:,} steps" for sources, count in steps.items()
            )
            trace(PASSES, lambda: f"recurro: reroll: {scans}")

    def graph(self, name: str, unit: Unit) -> Unit:
        """Also brings the signature's outputs and guards up to date."""
        graph, signature, guards = unit[:3]
        self._say(name, lambda: f"{sum(1 for _ in graph.walk())} nodes", lambda: graph_text(graph))
        if self._verifies:
            verify(graph, Guards(guards.hints, guards.recorded))
        outputs = (replace(x, shape=y.shape) for x, y in zip(signature.outputs, graph.outputs, strict=True))
        return unit._replace(signature=Signature(signature.inputs, tuple(outputs), guards.recorded))

    def program(self, name: str, program: Program) -> Program:
        self._say(
            name, lambda: f"{sum(1 for _ in all_steps(program.steps))} steps", lambda: describe(program)
        )
        if self._verifies:
            verify_program(program)
        return program

    def code(self, engine: Engine, unit: Unit, compiled: Compiled) -> Unit:
        guards = ", ".join(map(str, unit.signature.guards)) or "none"
        self._say(engine.name, lambda: f"{len(compiled.kernels)} kernels", lambda: f"guards: {guards}")
        trace(CODE, lambda: compiled.code)
        kernels = tuple(
            _with_verdict(x, unit.verdicts) for x in _with_origins(compiled.kernels, self._rolled)
        )
        return unit._replace(compiled=compiled._replace(kernels=kernels))

    def _say(self, name: str, size: Callable[[], str], text: Callable[[], str]) -> None:
        milliseconds = (time.perf_counter() - self._start) * 1e3
        trace(PASSES, lambda: f"recurro: {name}: {size()}, {milliseconds:.1f} ms")
        trace(GRAPHS, text)
        self._start = time.perf_counter()
