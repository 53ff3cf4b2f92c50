"""Compiles a graph of primitives into one native call."""

import functools
import threading

from recurro.engines.cpu.entry import write_entry
from recurro.engines.cpu.program import ProgramEmitter
from recurro.engines.cpu.target import Target, assemble, host_target
from recurro.engines.cpu.team import write_team
from recurro.engines.cpu.weights import Weights
from recurro.engines.engine import Compiled
from recurro.ir.graph import Graph
from recurro.ir.signature import Signature
from recurro.lower.kernels import Program
from recurro.lower.program import lower
from recurro.runtime.abi import MAX_THREADS
from recurro.runtime.native import Entry, NativeExecutable, NativeProgram
from recurro.runtime.threads import Team, available_threads

_TEAM_LOCK = threading.Lock()


class CpuEngine:
    """It uses up to `threads`, by default as many as the process may. `target` is this machine, or one whose
    code runs on it."""

    name = "cpu"

    def __init__(self, threads: int | None = None, target: Target | None = None) -> None:
        self._threads = min(threads or available_threads(), MAX_THREADS)
        self._target = target or host_target()
        self._weights = Weights()
        self._arenas: list[bytearray] = []

    def compile(self, graph: Graph, signature: Signature) -> Compiled:
        return self.compile_program(lower(graph, signature), signature)

    def compile_program(self, program: Program, signature: Signature) -> Compiled:
        emitter = ProgramEmitter(program, signature, self._target, self._weights, self._threads)
        weights, faults = tuple(emitter.constants.values()), tuple(fault.what for fault in emitter.faults)
        text = emitter.text()

        def build(text: str) -> NativeProgram:
            return NativeProgram(assemble(text, self._target), weights, faults)

        with _TEAM_LOCK:
            team = _team() if emitter.threaded else None
        executable = NativeExecutable(
            signature,
            build(text),
            _entry(),
            team,
            self._arenas,
            lambda: build(emitter.text(timed=True)),
            len(emitter.steps),
        )
        return Compiled(executable, emitter.reports, text)


@functools.cache
def _entry() -> Entry:
    return Entry(assemble(write_entry(host_target()), host_target()))


@functools.cache
def _team() -> Team:
    return Team(assemble(write_team(host_target()), host_target()))
