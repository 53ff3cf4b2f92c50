"""Writes the kernel of a register scan."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.jobs import Generated
from recurro.engines.cuda.maps.runs import WIDEST, loads_along
from recurro.engines.cuda.recurrence.registers.form import RegisterScan, Variable
from recurro.engines.cuda.recurrence.registers.linear import ChunkSummary
from recurro.engines.cuda.recurrence.registers.schedule import WARP, ScanSchedule
from recurro.engines.cuda.recurrence.registers.threads import Across, ThreadPoints
from recurro.engines.cuda.recurrence.schedule.prefetch import Access, stateless_parts, track_of
from recurro.engines.cuda.scalars import Scalars, combiner, guards_of
from recurro.engines.cuda.writer import CudaWriter, type_name
from recurro.ir.dims import evaluate
from recurro.lower.kernels import Store
from recurro.lower.offsets import is_multiple, points
from recurro.lower.scalar import Load, Read, Scalar, moving, walk
from recurro.runtime.cuda.commands import Geometry


def generate_scan(
    scan: RegisterScan, summary: ChunkSummary | None, schedule: ScanSchedule, context: CudaContext, note: str
) -> Generated:
    return _Emitter(scan, schedule, context).kernel(summary if schedule.parts > 1 else None, note)


def _runs(accesses: Iterable[Access]) -> Iterator[Sequence[Access]]:
    """Groups accesses into aligned runs of neighbours, which one instruction can make."""
    alike: defaultdict[object, dict[int, Access]] = defaultdict(dict)
    for x in accesses:
        track = track_of(x)
        alike[track, guards_of(x)][evaluate(x.offset - track.offset, {})] = x
    for left in alike.values():
        while left:
            first = min(left)
            buffer, offset = left[first].buffer, left[first].offset
            widths = (
                n for n in (16, 8, 4, 2, 1) if n * buffer.dtype.itemsize <= WIDEST and is_multiple(offset, n)
            )
            width = next(n for n in widths if all(first + k in left for k in range(n)))
            yield [left.pop(first + k) for k in range(width)]


class _Emitter:
    def __init__(self, scan: RegisterScan, schedule: ScanSchedule, context: CudaContext) -> None:
        self._scan, self._schedule, self._points = scan, schedule, ThreadPoints(scan, schedule)
        self._code, self._threads, self._shared_bytes = CudaWriter(), schedule.team * schedule.parts, 0
        #: The register of each variable.
        self._names: dict[Read, str] = {}
        self._scalars = Scalars(
            self._code, context.checks, namespaces=context.namespaces, read=self._names.__getitem__
        )
        self._state, self._stores = self._points.variables(scan.variables), self._points.stores(scan.stores)
        self._work = [*(x.following for x in self._state), *(store.value for store in self._stores)]
        self._fetched = list(_runs(loads_along(self._work, scan.step)))

    def kernel(self, summary: ChunkSummary | None, note: str) -> Generated:
        code, scan, schedule = self._code, self._scan, self._schedule
        tiles = moving(*reversed(self._points.tiles.values()))
        code.bind_flat(tiles, "blockIdx.x")
        lanes = moving(*reversed(self._points.lanes.values()))
        code.bind_flat(lanes, f"threadIdx.x % {points(lanes)}")
        for symbol, value in scan.given:
            code.bind(symbol, self._scalars(self._points.at(value, {})))
        begin, end = (code.let("i64", code.index(self._points.index(x, {}))) for x in (scan.begin, scan.end))
        part = code.let("i32", f"threadIdx.x / {schedule.team}", "part") if summary else "0"
        batch, stride = schedule.batch, schedule.stride

        ahead = [code.array(self._type_of(run), "ahead", batch) for run in self._fetched]
        self._fetch(ahead, f"{begin} + {part} * {batch}", end)
        self._start()
        first = code.name("first")
        passed = [self._declare(x.value, self._names[x.value]) for x in self._state] if summary else []
        code.line("#pragma unroll 1")
        with code.block(f"for (i64 {first} = {begin}; {first} < {end}; {first} += {stride})"):
            now = [code.array(self._type_of(run), "now", batch) for run in self._fetched]
            with code.loop("n", batch, unroll="all") as n:
                for target, source in zip(now, ahead, strict=True):
                    code.line(f"{target}[{n}] = {source}[{n}];")
            own = code.let("i64", f"{first} + {part} * {batch}", "own")
            self._fetch(ahead, f"{own} + {stride}", end)
            if summary:
                self._resume(
                    summary, passed, part, lambda variables: self._steps(variables, (), now, own, end)
                )
            self._steps(self._state, self._stores, now, own, end)
        # The team that took the last step has the state whose outputs were stored.
        last = f"{part} == greatest<i64>({end} - {begin} - 1, 0) / {batch} % {schedule.parts}"
        with code.when(*[last] * bool(summary)):
            self._store(self._points.stores(scan.finals))
        geometry = Geometry(self._threads, self._shared_bytes)
        return code.finish("scan", ["runs"], geometry, points(tiles), note, schedule.resident)

    def _start(self) -> None:
        """Sets the variables, and computes what is the same in every step."""
        step = self._scan.step
        steady = stateless_parts(self._work, lambda x: isinstance(x, Across) or step in x.symbols)
        for run in _runs(loads_along([*steady, *(x.initial for x in self._state)])):
            self._load(run, name := self._code.array(self._type_of(run), "start"))
            self._remember(run, name)
        for x in steady:
            self._scalars(x)
        self._names.update({x.value: self._declare(x.value, self._scalars(x.initial)) for x in self._state})

    def _resume(
        self,
        summary: ChunkSummary,
        passed: Sequence[str],
        part: str,
        steps: Callable[[Sequence[Variable]], None],
    ) -> None:
        """Each team sums up its batch. Each then takes the state that is `passed` through all the summaries,
        and keeps the value that it has before its own."""
        code, scan, team = self._code, self._scan, self._schedule.team
        sums = self._points.variables(summary.variables)
        self._names.update({x.value: self._declare(x.value, self._scalars(x.initial)) for x in sums})
        steps(sums)
        cells = self._publish({x.value: self._names[x.value] for x in sums})
        after = self._points.variables(
            x._replace(following=y) for x, y in zip(scan.variables, summary.after, strict=True)
        )
        with code.loop("other", self._schedule.parts, unroll=4) as other:
            for x, name in zip(self._state, passed, strict=True):
                code.line(f"if ({other} == {part}) {self._names[x.value]} = {name};")
                code.remember(x.value, code.let(type_name(x.value.dtype), name))
            for value, cell in cells.items():
                code.remember(value, code.let("auto", f"{cell}[{other} * {team} + threadIdx.x % {team}]"))
            for x, name in zip(after, passed, strict=True):
                code.line(f"{name} = {self._scalars(x.following)};")

    def _publish(self, values: Mapping[Scalar, str]) -> dict[Scalar, str]:
        """Puts each thread's values in shared memory, and gives the arrays in which the block finds them."""
        code, cells, size = self._code, dict[Scalar, str](), 0
        code.line("__syncthreads();")
        for value, name in values.items():
            cells[value] = code.let("auto", f"({type_name(value.dtype)}*)(shared_memory() + {size})", "cells")
            code.line(f"{cells[value]}[threadIdx.x] = {name};")
            size += self._threads * value.dtype.itemsize
        code.line("__syncthreads();")
        self._shared_bytes = max(self._shared_bytes, size)
        return cells

    def _batch(self, first: str, end: str) -> Iterator[str]:
        """Opens the loop over a batch twice: for a whole one, which has no branches, and for a shorter."""
        code, batch = self._code, self._schedule.batch
        left = code.let("i32", f"least<i64>({end} - ({first}), {batch})", "left")
        for is_whole in (True, False)[: 1 + (batch > 1)]:
            with (
                code.block(f"if ({left} == {batch})" if is_whole else f"else if ({left} > 0)"),
                code.loop("n", batch - (not is_whole), unroll="all") as n,
                code.when(*[f"{n} < {left}"] * (not is_whole)),
            ):
                code.bind(self._scan.step, f"{first} + {n}")
                yield n

    def _fetch(self, arrays: Sequence[str], first: str, end: str) -> None:
        for n in self._batch(first, end):
            for run, array in zip(self._fetched, arrays, strict=True):
                self._load(run, f"{array}[{n}]")

    def _steps(
        self,
        variables: Sequence[Variable],
        stores: Sequence[Store],
        arrays: Sequence[str],
        first: str,
        end: str,
    ) -> None:
        for n in self._batch(first, end):
            for run, array in zip(self._fetched, arrays, strict=True):
                self._remember(run, f"{array}[{n}]")
            self._combine([*(x.following for x in variables), *(store.value for store in stores)])
            following = [self._scalars(x.following) for x in variables]
            self._store(stores)
            for x, value in zip(variables, following, strict=True):
                self._code.line(f"{self._names[x.value]} = {value};")

    def _combine(self, roots: Sequence[Scalar]) -> None:
        """Computes the folds across threads. Those that do not wait for each other share their barriers."""
        code, levels = self._code, dict[Scalar, int]()
        for x in walk(roots):
            levels[x] = max(map(levels.__getitem__, x.children), default=0) + isinstance(x, Across)
        folds = sorted((x for x in levels if isinstance(x, Across)), key=levels.__getitem__)
        for _, level in itertools.groupby(folds, levels.__getitem__):
            wide: dict[Scalar, str] = {}
            for x in level:
                arguments = f"{self._scalars(x.operand)}, {combiner(x.function, x.dtype)}"
                within = f"combine_across<{min(x.count * x.apart, WARP)}, {x.apart}>({arguments})"
                code.remember(x, name := code.let(type_name(x.dtype), within))
                wide |= {x: name} if x.count * x.apart > WARP else {}
            for fold, cells in self._publish(wide).items() if wide else ():
                assert isinstance(fold, Across)
                span = f"{fold.count * fold.apart}, {max(fold.apart, WARP)}"
                total = f"combine_warps<{span}>({cells}, {combiner(fold.function, fold.dtype)})"
                code.remember(fold, code.let(type_name(fold.dtype), total))

    def _store(self, stores: Sequence[Store]) -> None:
        code = self._code
        for run in _runs(stores):
            buffer, ctype = run[0].buffer, type_name(run[0].buffer.dtype)
            values = ", ".join(f"convert<{ctype}>({self._scalars(store.value)})" for store in run)
            place = f"{code.pointer(buffer, stored=True)} + {code.index(run[0].offset)}"
            vector = f"Vector<{ctype}, {len(run)}>{{{values}}}"
            with self._scalars.where(guards_of(run[0])):
                code.line(f"store_run({place}, {vector}, {code.is_aligned(buffer, len(run))});")

    def _declare(self, variable: Read, value: str) -> str:
        name = self._code.name("state")
        self._code.line(f"{type_name(variable.dtype)} {name} = {value};")
        return name

    def _type_of(self, run: Sequence[Load]) -> str:
        return f"Fetched<{type_name(run[0].buffer.dtype)}, {len(run)}, {len(run)}>"

    def _load(self, run: Sequence[Load], array: str) -> None:
        code, buffer = self._code, run[0].buffer
        place = f"{code.pointer(buffer)} + {code.index(run[0].offset)}"
        with self._scalars.where(guards_of(run[0])):
            code.line(f"{array}.load({place}, {code.is_aligned(buffer, len(run))});")

    def _remember(self, run: Sequence[Load], array: str) -> None:
        for n, load in enumerate(run):
            self._code.remember(load, f"{array}[{n}]")
