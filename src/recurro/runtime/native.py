"""Runs a program of generated CPU code from Python."""

import ctypes
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from recurro.errors import out_of_range
from recurro.ir.dims import Symbol, bounds, evaluate, product
from recurro.ir.dtype import Array
from recurro.ir.signature import Signature
from recurro.runtime import abi
from recurro.runtime.huge_pages import HugePages
from recurro.runtime.interrupts import Unchecked
from recurro.runtime.loader import Library
from recurro.runtime.locks import CompileLock
from recurro.runtime.os import available_threads
from recurro.runtime.threads import Team
from recurro.runtime.uninterrupted import import_whole
from recurro.runtime.weights import WeightStore

_METH_FASTCALL = 0x80
#: A profile repeats a call for about this long, but at most so many times.
_PROFILED_SECONDS, _MOST_PROFILED_CALLS = 2e-3, 32
#: From this size on, a state's memory is kept for later calls.
_RECYCLED_BYTES = 1 << 17
_METHODS = ("try_run", "try_fill", "run", "run_in", "run_at", "try_advance")
#: Places in NumPy's table of C functions, which is part of its ABI.
_NUMPY_FUNCTIONS = {"PyArray_NewFromDescr": 94, "PyArray_EquivTypes": 182, "PyArray_SetBaseObject": 282}


class NativeProgram(NamedTuple):
    """Objects that, linked, follow `abi`. `faults` names what each of their checks looks at."""

    objects: tuple[bytes, ...]
    weights: tuple[Array, ...]
    faults: tuple[str, ...]


class NativeImage(NamedTuple):
    """A program, with the code of the entry from Python and, if it is threaded, of the team."""

    program: NativeProgram
    entry: bytes
    team: bytes | None
    target: str
    needs: frozenset[str]
    threads: int
    #: The entries of `WeightStore.layouts` for its weights, which spare a later variant their packing.
    layouts: dict[str, str]


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Entry:
    """The way from Python into any program: builtin functions that read a `Variant` record."""

    def __init__(self, code: bytes) -> None:
        capsule = sys.modules["numpy._core._multiarray_umath"]._ARRAY_API
        table = _python("PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_void_p))(
            ctypes.py_object(capsule), None
        )
        imports = {name: table[place] for name, place in _NUMPY_FUNCTIONS.items()}
        library = Library([code], _METHODS, imports)
        self._methods = {n: _MethodDef(n.encode(), library[n], _METH_FASTCALL, None) for n in _METHODS}
        # A builtin function reads its definition even as it is freed, which may be as the interpreter ends.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, self._methods)))

    def bind(self, name: str, variant: abi.EntryRecord, *needed: object) -> Callable[..., Any]:
        """The function keeps `variant` and `needed` alive."""
        owner = ctypes.py_object((ctypes.addressof(variant), variant, needed))
        new = _python("PyCFunction_NewEx", ctypes.py_object)
        function: Callable[..., Any] = new(ctypes.byref(self._methods[name]), owner, None)
        return function


class NativeLoader:
    """Makes executables that share their arenas and weights.

    They use up to `threads`: by default, as many as they may. Without `spinning`, their workers sleep
    between tasks.
    """

    _lock = CompileLock()
    #: The first image to need either one gives the process its only copy.
    _entry: ClassVar[Entry | None] = None
    _team: ClassVar[Team | None] = None

    def __init__(self, threads: int | None, spinning: bool = True) -> None:
        self._spinning = spinning
        self.threads = min(threads or available_threads(), abi.MAX_THREADS)
        self.weights = WeightStore()
        self._arenas: list[bytearray] = []
        self._huge_needed_at = ctypes.c_int64()
        self._pages = HugePages()
        self._output_memory: dict[str, Callable[[int], Array]] = {}

    def load(
        self, signature: Signature, image: NativeImage, steps: int, timed: Callable[[], NativeProgram] | None
    ) -> "NativeExecutable":
        with self._lock:
            NativeLoader._entry = self._entry or Entry(image.entry)
            NativeLoader._team = self._team or (Team(image.team) if image.team else None)
        self.weights.layouts.update(image.layouts)
        link = functools.partial(self._link, signature)
        return NativeExecutable(signature, image.program, link, timed, steps)

    def _recycled(self, signature: Signature) -> dict[str, Callable[[int], Array]]:
        """The source of memory for each large state, if there are several. The C library recycles one."""
        fed = {(x.dtype, x.shape) for x in signature.inputs}
        states = (y for y in signature.outputs if (y.dtype, y.shape) in fed and not y.passed_on)
        names = [y.name for y in states if bounds(product(y.shape))[0] * y.dtype.itemsize >= _RECYCLED_BYTES]
        if len(names) < 2:
            return {}
        import_whole("recurro.runtime.recycled_outputs")
        from recurro.runtime.recycled_outputs import OutputMemory

        return {name: self._output_memory.setdefault(name, OutputMemory().take) for name in names}

    def _link(
        self, signature: Signature, program: NativeProgram, imports: Mapping[str, int] | None = None
    ) -> tuple[Callable[..., Any], ...]:
        """Gives the entry's methods bound to the program, its `arena_bytes`, and a maker of `try_advance`."""
        entry, team, arenas = self._entry, self._team, self._arenas
        assert entry is not None
        library = Library(program.objects, ("run", "arena_bytes", "match", "in_place"), imports)
        placed = self._pages.placed(program.weights)
        weights = np.array([array.ctypes.data for array in placed], np.uintp)
        recycled = self._recycled(signature)
        records = [
            abi.PortRecord(
                sys.intern(p.name),
                p.dtype.numpy,
                recycled.get(p.name),
                len(p.shape),
                p.dtype.itemsize,
                -1 if p.updates is None else p.updates,
                -1,
            )
            for p in (*signature.inputs, *signature.outputs)
        ]
        ports = (abi.PortRecord * len(records))(*records)
        variant = abi.EntryRecord(
            run=library["run"],
            arena_bytes=library["arena_bytes"],
            match=library["match"],
            in_place=library["in_place"],
            weights=weights.ctypes.data,
            ports=ctypes.addressof(ports),
            inputs=len(signature.inputs),
            outputs=len(signature.outputs),
            symbols=len(signature.symbols),
            extents=sum(len(port.shape) for port in signature.outputs),
            thread_limit=self.threads,
            frugal=not self._spinning,
            arenas=arenas,
            pop_arena=arenas.pop,
            huge_needed_at=ctypes.addressof(self._huge_needed_at),
            fail=functools.partial(_fail, program.faults),
            dict_type=dict,
            array_type=np.ndarray,
            byte_dtype=np.dtype(np.uint8),
        )
        if team is not None:
            variant.spread, variant.barrier, variant.team = team.spread, team.barrier, team.address
        needed = (library, program.weights, placed, weights, ports, records, self._huge_needed_at)
        arena_bytes = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(library["arena_bytes"])
        methods = (entry.bind(name, variant, needed) for name in _METHODS[:-1])
        return *methods, arena_bytes, functools.partial(_advancing, entry, variant, ports, needed)


class NativeExecutable:
    """`timed` makes the same program with a last output, in which it counts the time of each of its
    `steps`. Only code that was compiled for a profile has it.

    `try_fill(buffers, keys, workspace)` is the short way in for a caller that has the outputs' buffers too.
    `keys` is a tuple with the key in `buffers` of each port, and `workspace` is None or an array of bytes. It
    returns True, or None where `try_run` would decline, or if an array that it would write overlaps another.
    """

    def __init__(
        self,
        signature: Signature,
        program: NativeProgram,
        load: Callable[..., tuple[Callable[..., Any], ...]],
        timed: Callable[[], NativeProgram] | None,
        steps: int,
    ) -> None:
        self.signature, self._load = signature, load
        self.try_run, self.try_fill, self._run, self._run_in, self._run_at, *rest = load(program)
        self._arena_bytes, self._advancing = rest
        self._symbols = signature.symbols
        self._timed, self._steps = timed, steps

    def run(
        self, inputs: Sequence[Any], sizes: Mapping[Symbol, int], out: Sequence[Any], stream: int | None
    ) -> list[Any]:
        outputs = self._outputs(sizes, out)
        self._run(self._dims(sizes), *inputs, *outputs)
        return outputs

    def in_place(self, pairs: Mapping[str, str]) -> Unchecked:
        """Gives a way in for which the outputs in `pairs` are the next states of those inputs.

        `way[feeds, states]` is as `try_run(feeds)`, but it puts the next states in the dict `states`, by
        their inputs' names. Where the code allows, such a state is the input's own array, changed in place.
        For a pool, it gives None unless each stream may write the rows that it reads.
        """
        inputs = [port.name for port in self.signature.inputs]
        fed = [inputs.index(pairs[y.name]) if y.name in pairs else -1 for y in self.signature.outputs]
        return Unchecked(self._advancing(fed))

    def workspace_size(self, sizes: Mapping[Symbol, int]) -> int:
        dims = self._dims(sizes)
        return int(self._arena_bytes(dims.ctypes.data)) + abi.ARENA_SLACK

    def run_in(
        self,
        workspace: Any,
        inputs: Sequence[Any],
        sizes: Mapping[Symbol, int],
        out: Sequence[Any],
        stream: int | None,
    ) -> None:
        self._run_in(workspace, self._dims(sizes), *inputs, *out)

    def bound_at(self, sizes: Mapping[Symbol, int], openmp: int) -> Callable[..., None]:
        """A function that runs as `run` does, given the addresses of the inputs and outputs.

        `openmp` is the address of an `abi.OpenMP`, or 0 for recurro's own threads.
        """
        return functools.partial(self._run_at, openmp, *[sizes[symbol] for symbol in self._symbols])

    def profile(self, inputs: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[float]:
        """A short call is repeated, so that the caches and the branch predictors are as warm as in a run of
        calls. What the clock itself costs is taken off each lap. A loop gets none of its steps' time."""
        arguments = self._dims(sizes), *inputs, *self._outputs(sizes, [None] * len(self.signature.outputs))

        def seconds_per_call(calls: int) -> Array:
            table = np.zeros((abi.FIRST_STEP + self._steps, 2), np.int64)
            for _ in range(calls):
                self._run_timed(*arguments, table)
            nanoseconds, laps = table.T
            net: Array = np.maximum(nanoseconds - laps * nanoseconds[abi.IDLE] / laps[abi.IDLE], 0)
            return net[abi.FIRST_STEP :] * 1e-9 / calls

        seconds = seconds_per_call(1)
        if calls := int(_PROFILED_SECONDS / max(seconds.sum(), _PROFILED_SECONDS / _MOST_PROFILED_CALLS)):
            seconds_per_call(calls)
            seconds = seconds_per_call(calls)
        return list(map(float, seconds))

    def synchronize(self) -> None:
        """Nothing is left in flight."""

    @functools.cached_property
    def _run_timed(self) -> Callable[..., Any]:
        assert self._timed is not None
        return self._load(self._timed(), imports={})[_METHODS.index("run")]

    def _dims(self, sizes: Mapping[Symbol, int]) -> Array:
        return np.array([sizes[symbol] for symbol in self._symbols], np.int64)

    def _outputs(self, sizes: Mapping[Symbol, int], out: Sequence[Any]) -> list[Any]:
        return [
            np.empty([evaluate(dim, sizes) for dim in port.shape], port.dtype.numpy)
            if given is None
            else given
            for port, given in zip(self.signature.outputs, out, strict=True)
        ]


def _advancing(
    entry: Entry, variant: abi.EntryRecord, ports: Any, needed: object, fed: Sequence[int]
) -> Callable[..., Any]:
    """Binds `try_advance` to a copy of the variant, in which each output feeds the input at `fed`."""
    own, own_ports = abi.EntryRecord.from_buffer_copy(variant), type(ports).from_buffer_copy(ports)
    for n, position in enumerate(fed, variant.inputs):
        own_ports[n].feeds = position
    own.ports = ctypes.addressof(own_ports)
    return entry.bind("try_advance", own, own_ports, variant, needed)


def _fail(faults: Sequence[str], context: bytes) -> None:
    fault = abi.Context.from_buffer_copy(context)
    raise out_of_range(faults[fault.status - 1], fault.value, fault.low, fault.high)


def _python(name: str, result: Any) -> Any:
    """A function of Python's C API. It is looked up anew, since others set the shared one's types."""
    function = ctypes.pythonapi[name]
    function.restype = result
    return function
