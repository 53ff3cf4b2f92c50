"""Writes the code of the team of workers: the `spread` and `barrier` that `abi.Context` describes.

Threads and locks are Python's portable ones, which need no GIL.
"""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

from recurro.engines.cpu.llvm.indexes import quotient
from recurro.engines.cpu.llvm.records import Record
from recurro.engines.cpu.llvm.system import clock, float_mode, flush_denormals, pause, set_float_mode
from recurro.engines.cpu.llvm.types import INDEX, POINTER, WORD
from recurro.engines.cpu.llvm.writer import Index, LlvmValue, Module, Writer
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dtype import DType
from recurro.runtime.abi import CANCELLED, Context, OpenMP, TeamRecord, Worker

_IDLE, _POSTED, _RUNNING = range(3)
_AWAKE, _ASLEEP, _ROUSED = range(3)
#: In nanoseconds: the gap between tasks that a worker stays awake for, and the time that waking may take.
_QUICK_SUCCESSION, _WAKING = 150_000, 300_000
#: A pause takes 20 to 40 ns. After this many a waiting thread gives way to others, in case the thread that it
#: waits for has no processor.
_SPINS_TO_YIELD = 128
#: A worker sleeps after this many, which is some hundreds of microseconds.
_SPINS_TO_SLEEP = 8192
#: A burst of tasks is long once it has this many times the work that one task waits for.
_LONG_BURST = 16
_MOST_CREDIT, _LONGEST_PAUSE = 2 * 10**7, 10**9
_PAUSE_PER_LOSS, _PAUSE_PER_REPEATED_LOSS = 4, 20


class _Region(ctypes.Structure):
    """A region is a task for OpenMP's threads. The first of them records in it how many took part."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("team", "openmp", "task", "arguments")),
        *((name, ctypes.c_int64) for name in ("wanted", "threads")),
    )


class _Task(NamedTuple):
    """A task is a function that the threads of a team each call with the same arguments."""

    team: Record
    function: LlvmValue
    arguments: LlvmValue


def write_team(target: Target) -> str:
    module = Module(target)
    module.define("serve", _serve(Writer(module)))
    module.define("take_part", _take_part(Writer(module)))
    module.define("spread", _spread(Writer(module)), exported=True)
    module.define("barrier", _barrier(Writer(module)), exported=True)
    return module.text()


def _spread(code: Writer) -> Writer:
    """Writes `spread`, which runs a task on the workers or on OpenMP's threads, or alone if they are busy."""
    context = Record(Context, code.parameter(POINTER))
    function, arguments = code.parameter(POINTER), code.parameter(POINTER)
    wanted, cycles, meets = code.parameter(INDEX), code.parameter(INDEX), code.parameter(INDEX).differs(0)
    team = Record(TeamRecord, context.fixed("team"))
    with code.when(~code.swap_if(team.address("busy"), 0, 1)):
        code.call_void(function, arguments, 0, 1)
        code.leave()
    task, start = _Task(team, function, arguments), clock(code)
    paused = start < team.load("paused_until")
    wanted = code.select(paused, 1, code.minimum(wanted, context.fixed("thread_limit")))
    with code.when(meets), code.loop(0, wanted) as each:
        team.element("arrivals", each.index).store(count=0, stalled=0)
    openmp = context.fixed("openmp")
    threads, posted, excused = code.either(
        openmp.equals(code.constant(0, None)),
        lambda: _on_workers(context, task, wanted, cycles, meets, start),
        lambda: _on_openmp(openmp, task, wanted, cycles, context.load("mode")),
    )
    end = clock(code)
    team.store(last_used=end)
    with code.when(threads > 1):
        own = team.element("arrivals", 0).load("took")
        (part,) = code.either(meets, lambda: [_least_busy(team, threads, own)], lambda: [own])
        # Parts are uneven, and this may be the least.
        gain = (part * threads * 3 >> 1) - (end - posted)
        _account(team, gain + excused, end)
    code.store_atomic(0, team.address("busy"))
    return code


def _on_workers(
    context: Record, task: _Task, wanted: LlvmValue, cycles: LlvmValue, meets: LlvmValue, start: LlvmValue
) -> list[LlvmValue]:
    """Runs a task on the team's workers.

    It gives how many threads took part, when they began, and the time allowed for waking them.
    """
    code, team = context.code, task.team
    running, roused = _muster(team, wanted - 1, cycles, start)
    # Workers that a long burst of tasks never waited for could fall asleep again during each of them.
    patient, frugal = code.target.costs.patient_cycles, context.fixed("frugal")
    waits = (cycles >= patient) | ((team.load("demand") >= _LONG_BURST * patient) & frugal.equals(0))
    threads = code.select(waits, roused, running) + 1
    with code.loop(1, threads) as each:
        worker = team.element("workers", each.index - 1)
        worker.store(team=team.pointer, task=task.function, arguments=task.arguments)
        worker.store(thread=each.index, threads=threads, frugal=frugal)
        code.update_atomic("xchg", worker.address("state"), _POSTED)
        _wake(worker)
    posted = clock(code)
    _do_part(task, 0, threads)
    with code.loop(1, threads) as each:
        state = team.element("workers", each.index - 1).address("state")
        late = ~meets & code.load_atomic(state).equals(_POSTED)
        with code.when(late), code.when(code.swap_if(state, _POSTED, _IDLE)):
            code.call_void(task.function, task.arguments, each.index, threads)
        _spin(code, lambda _: code.load_atomic(state).equals(_IDLE))
    return [threads, posted, code.select(threads > running + 1, _WAKING, 0)]


def _on_openmp(
    openmp: LlvmValue, task: _Task, wanted: LlvmValue, cycles: LlvmValue, callers_mode: LlvmValue
) -> list[LlvmValue]:
    """Runs a task on OpenMP's threads, and gives what `_on_workers` does.

    The region has its usual size, since libgomp ends the threads that one leaves out. It starts in the
    caller's floating-point mode, which any new threads inherit and keep.
    """
    code = openmp.code
    wanted = code.select(cycles < code.target.costs.cycles_per_region, 1, wanted)
    region, posted = Record(_Region, code.stack(DType.U8, ctypes.sizeof(_Region), 8)), clock(code)
    region.store(
        team=task.team.pointer, openmp=openmp, task=task.function, arguments=task.arguments, wanted=wanted
    )

    def alone() -> list[LlvmValue]:
        code.call_void(task.function, task.arguments, 0, 1)
        return [code.constant(1)]

    def together() -> list[LlvmValue]:
        parallel, usual = Record(OpenMP, openmp).fixed("parallel"), code.constant(0, DType.I32)
        mode = float_mode(code)
        set_float_mode(code, callers_mode)
        code.call_void(parallel, code.address_of("take_part"), region.pointer, usual, usual)
        set_float_mode(code, mode)
        return [region.load("threads")]

    return [*code.either(wanted > 1, together, alone), posted, code.constant(_WAKING)]


def _take_part(code: Writer) -> Writer:
    """Writes what each thread of an OpenMP region does. Its floating-point mode is left as it was."""
    region = Record(_Region, code.parameter(POINTER))
    team, openmp, function, arguments = map(region.fixed, ("team", "openmp", "task", "arguments"))
    thread, present = (
        code.cast(code.call(Record(OpenMP, openmp).fixed(name), WORD), DType.I64)
        for name in ("thread", "threads")
    )
    threads = code.minimum(present, region.fixed("wanted"))
    with code.when(thread.equals(0)):
        region.store(threads=threads)
    with code.when(thread < threads):
        mode = float_mode(code)
        flush_denormals(code)
        _do_part(_Task(Record(TeamRecord, team), function, arguments), thread, threads)
        set_float_mode(code, mode)
    return code


def _muster(
    team: Record, wanted: LlvmValue, cycles: LlvmValue, now: LlvmValue
) -> tuple[LlvmValue, LlvmValue]:
    """How many of the first `wanted` workers are running, and how many are or soon will be.

    Waking one costs the caller microseconds, and it comes late. So that is done only for a burst of tasks in
    quick succession that is long enough to pay for it, or that follows such a burst.
    """
    code, demand = team.code, team.address("demand")
    recent = now - team.load("last_used") < _QUICK_SUCCESSION
    before, costs = code.load(demand, DType.I64), code.target.costs
    total = code.minimum(code.select(recent, before, 0) + cycles, 1 << 60)
    earlier = code.select(recent, team.load("earlier_demand"), before)
    team.store(demand=total, earlier_demand=earlier)
    expected = code.maximum(total, earlier)
    worth = code.select(expected < costs.patient_cycles, 0, quotient(code, expected, costs.cycles_per_waking))
    worth = code.minimum(wanted, worth)
    workers = code.minimum(wanted, _hire(team, worth))
    with code.loop(0, workers, carried=[workers, workers]) as each:
        worker, paid = team.element("workers", each.index), each.index < worth
        with code.when(paid):
            _wake(worker)
        sleep = code.load_atomic(worker.address("sleep"))
        absent = (sleep.differs(_AWAKE), sleep.equals(_ASLEEP))
        each.values = [
            code.select(is_absent, code.minimum(count, each.index), count)
            for is_absent, count in zip(absent, each.values, strict=True)
        ]
    return each.values[0], each.values[1]


def _do_part(task: _Task, thread: Index, threads: LlvmValue) -> None:
    code, start = threads.code, clock(threads.code)
    code.call_void(task.function, task.arguments, thread, threads)
    took = clock(code) - start
    task.team.element("arrivals", thread).store(took=took)


def _least_busy(team: Record, threads: LlvmValue, own: LlvmValue) -> LlvmValue:
    """The shortest time that one of the threads spent outside barriers.

    That thread had a processor, so its time was work.
    """
    code = team.code
    with code.loop(0, threads, carried=[own]) as each:
        count, stalled, took = map(team.element("arrivals", each.index).load, ("count", "stalled", "took"))
        each.values = [code.minimum(each.values[0], code.select(count > 0, took - stalled, own))]
    return each.values[0]


def _account(team: Record, gain: LlvmValue, now: LlvmValue) -> None:
    """Adds the time that threads gained on a task to the team's credit, and pauses the team if that runs out.

    On a busy machine threads can be slower than one. When they have lost more than they recently gained,
    tasks run alone for a while: if that goes on, for so long that the next try costs little on average.
    """
    code = team.code
    credit = code.minimum(team.load("credit") + gain, _MOST_CREDIT)
    with code.when(credit < 0):
        lost_before = team.load("last_gain") < 0
        idle = credit * code.select(lost_before, -_PAUSE_PER_REPEATED_LOSS, -_PAUSE_PER_LOSS)
        team.store(paused_until=now + code.minimum(idle, _LONGEST_PAUSE))
    team.store(credit=code.maximum(credit, 0), last_gain=gain)


def _barrier(code: Writer) -> Writer:
    """Writes `barrier`.

    Each thread writes a cache line of its own and reads the others', so no line waits for several writers.
    """
    context = Record(Context, code.parameter(POINTER))
    first, member, members = (code.parameter(INDEX) for _ in range(3))
    team = Record(TeamRecord, context.fixed("team"))
    own = team.element("arrivals", first + member)
    goal = own.load("count") + 1
    code.store_atomic(goal, own.address("count"))

    def is_over() -> LlvmValue:
        with code.loop(first, first + members, carried=[goal], nonempty=True) as each:
            count = code.load_atomic(team.element("arrivals", each.index).address("count"))
            each.values = [code.minimum(each.values[0], count)]
        return each.values[0].equals(goal) | code.load_atomic(context.address("status")).equals(CANCELLED)

    with code.when(~is_over()):
        start, stalled = clock(code), own.address("stalled")
        _spin(code, lambda _: is_over())
        code.store(code.load(stalled, DType.I64) + clock(code) - start, stalled)
    return code


def _serve(code: Writer) -> Writer:
    """Writes a worker's loop, which spins and then sleeps until it is given a task."""
    worker = Record(Worker, code.parameter(POINTER))
    state, asleep = worker.address("state"), worker.address("sleep")
    flush_denormals(code)
    code.store_atomic(_AWAKE, asleep)

    def work() -> None:
        task = _Task(Record(TeamRecord, worker.load("team")), worker.load("task"), worker.load("arguments"))
        _do_part(task, worker.load("thread"), worker.load("threads"))
        code.store_atomic(_IDLE, state)

    def sleep() -> None:
        # Whoever ends _ASLEEP decides: a caller that does so releases the lock, which must then be taken.
        code.update_atomic("xchg", asleep, _ASLEEP)
        posted = code.load_atomic(state, "seq_cst").equals(_POSTED)
        with code.when(posted, [posted]) as stays_awake:
            stays_awake[0] = code.swap_if(asleep, _ASLEEP, _AWAKE)
        with code.when(~stays_awake[0]):
            _take(worker.load("lock"))
            code.store_atomic(_AWAKE, asleep)

    with code.repeat() as forever:
        most = code.select(code.load_atomic(worker.address("frugal")).equals(0), _SPINS_TO_SLEEP, 0)
        spins = _spin(code, lambda spins: code.load_atomic(state).equals(_POSTED) | (spins >= most))
        with code.when(spins >= most):
            sleep()
        with code.when(code.swap_if(state, _POSTED, _RUNNING)):
            work()
        forever.again = code.flag(True)
    return code


def _hire(team: Record, wanted: LlvmValue) -> LlvmValue:
    """Starts workers until there are `wanted`, or the system refuses one. Returns how many there are."""
    code, size = team.code, team.address("size")
    with code.loop(code.load(size, DType.I64), wanted) as each:
        none_refused = code.load(size, DType.I64).equals(each.index)
        with code.when(none_refused):
            worker, lock = team.element("workers", each.index), code.call("PyThread_allocate_lock", POINTER)
            with code.when(lock.differs(code.constant(0, None))):
                _take(lock)
                worker.store(lock=lock, sleep=_ROUSED)
                serve = code.address_of("serve")
                started = code.call("PyThread_start_new_thread", INDEX, serve, worker.pointer)
                code.either(
                    started.equals(-1),
                    lambda: code.call_void("PyThread_free_lock", lock),
                    lambda: code.store(code.value(each.index + 1), size),
                )
    return code.load(size, DType.I64)


def _wake(worker: Record) -> None:
    code, asleep = worker.code, worker.address("sleep")
    sleeps = code.load_atomic(asleep, "seq_cst").equals(_ASLEEP)
    with code.when(sleeps), code.when(code.swap_if(asleep, _ASLEEP, _ROUSED)):
        code.call_void("PyThread_release_lock", worker.load("lock"))


def _spin(code: Writer, done: Callable[[LlvmValue], LlvmValue]) -> LlvmValue:
    """Waits until `done`, which is given the count of spins so far. Returns that count."""
    with code.repeat([code.constant(0)]) as waiting:
        (spins,) = waiting.values
        waiting.again = ~done(spins)
        with code.when(waiting.again):
            pause(code)
            with code.when(((spins + 1) & _SPINS_TO_YIELD - 1).equals(0)):
                code.call("sched_yield", WORD)
        waiting.values = [spins + 1]
    return waiting.values[0] - 1


def _take(lock: LlvmValue) -> None:
    lock.code.call("PyThread_acquire_lock", WORD, lock, lock.code.constant(1, DType.I32))
