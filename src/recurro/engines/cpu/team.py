"""Writes the code of the team of workers: the `spread` and `barrier` that `abi.Context` describes.

Threads and locks are Python's portable ones, which need no GIL.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from recurro.engines.cpu.target import Target
from recurro.engines.cpu.writer import INDEX, POINTER, WORD, Index, Module, Value, Writer
from recurro.ir.dtype import DType
from recurro.runtime.abi import CANCELLED, Arrivals, Context, Sharing, Team, Worker

_IDLE, _POSTED, _RUNNING = range(3)
#: A pause takes 20 to 40 ns. After this many a waiting thread gives way to others, in case the thread that it
#: waits for has no processor.
_SPINS_TO_YIELD = 128
#: A worker sleeps after this many, which is some hundreds of microseconds.
_SPINS_TO_SLEEP = 8192
#: A pause is up to 2 ** strikes times as long as the task that caused it, and at most this many nanoseconds.
_MOST_STRIKES, _LONGEST_PAUSE = 7, 2 * 10**9


def write_team(target: Target) -> str:
    module = Module(target)
    module.define("serve", _serve(Writer(module)))
    module.define("spread", _spread(Writer(module)), exported=True)
    module.define("barrier", _barrier(Writer(module)), exported=True)
    return module.text()


def _spread(code: Writer) -> Writer:
    context, task, arguments = (code.parameter(POINTER) for _ in range(3))
    wanted, sharing = code.parameter(INDEX), code.parameter(INDEX)
    wanted = code.minimum(wanted, code.field(context, Context.thread_limit.offset))
    team = code.field(context, Context.team.offset, None)
    meets = sharing.differs(int(Sharing.APART))
    with code.when(meets, [code.constant(0)]) as clock:
        clock[0] = code.now()
    paused = meets & (clock[0] < code.load_atomic(_at(team, Team.paused_until)))
    with code.when(~paused, [code.flag(False)]) as taken:
        taken[0] = code.swap_if(_at(team, Team.busy), 0, 1)
    with code.when(~taken[0]):
        code.call_void(task, arguments, 0, 1)
        code.leave()
    workers = code.minimum(wanted - 1, _hire(team, wanted - 1))
    with code.when(sharing.equals(int(Sharing.AWAKE)), [workers]) as ready:
        with code.loop(0, workers, carried=ready) as each:
            woken = _wake(_worker(team, each.index))
            each.values = [code.select(woken, code.minimum(each.values[0], each.index), each.values[0])]
        ready[:] = each.values
    threads = ready[0] + 1
    with code.when(meets), code.loop(0, threads) as each:
        for field in (Arrivals.count, Arrivals.stalled):
            code.store(code.constant(0), _at(_arrivals(team, each.index), field))
    with code.loop(1, threads) as each:
        worker = _worker(team, each.index - 1)
        job = {
            Worker.task: task,
            Worker.arguments: arguments,
            Worker.thread: each.index,
            Worker.threads: threads,
        }
        for field, value in job.items():
            code.store(code.value(value), _at(worker, field))
        code.update_atomic("xchg", _at(worker, Worker.state), _POSTED)
        _wake(worker)
    code.call_void(task, arguments, 0, threads)
    with code.loop(1, threads) as each:
        state = _at(_worker(team, each.index - 1), Worker.state)
        late = sharing.equals(int(Sharing.APART)) & code.load_atomic(state).equals(_POSTED)
        with code.when(late), code.when(code.swap_if(state, _POSTED, _IDLE)):
            code.call_void(task, arguments, each.index, threads)
        _spin(code, lambda _: code.load_atomic(state).equals(_IDLE))
    with code.when(meets & (threads > 1)):
        _judge(team, threads, clock[0])
    code.store_atomic(0, _at(team, Team.busy))
    return code


def _judge(team: Value, threads: Value, start: Value) -> None:
    """On a busy machine, threads stall at barriers for one that has no processor. If they stalled for so long
    that one thread would have been quicker, such tasks run alone for a while: longer, each time in a row."""
    code, end, strikes = team.code, team.code.now(), _at(team, Team.strikes)
    with code.loop(0, threads, carried=[code.constant(0)]) as each:
        stalled = code.load(_at(_arrivals(team, each.index), Arrivals.stalled), DType.I64)
        each.values = [each.values[0] + stalled]
    lost, before = (
        each.values[0] * threads > (end - start) * (threads - 1) * (threads - 1),
        code.load(strikes, DType.I64),
    )
    with code.when(lost):
        pause = code.minimum(end - start << before, _LONGEST_PAUSE)
        code.store_atomic(end + pause, _at(team, Team.paused_until))
    code.store(
        code.select(lost, code.minimum(before + 2, _MOST_STRIKES), code.maximum(before - 1, 0)), strikes
    )


def _barrier(code: Writer) -> Writer:
    """Each thread writes a line of its own and reads the others', so no line waits for several writers."""
    context = code.parameter(POINTER)
    first, member, members = (code.parameter(INDEX) for _ in range(3))
    team = code.field(context, Context.team.offset, None)
    own = _arrivals(team, first + member)
    goal = code.load(_at(own, Arrivals.count), DType.I64) + 1
    code.store_atomic(goal, _at(own, Arrivals.count))

    def is_over() -> Value:
        with code.loop(first, first + members, carried=[goal], nonempty=True) as each:
            count = code.load_atomic(_at(_arrivals(team, each.index), Arrivals.count))
            each.values = [code.minimum(each.values[0], count)]
        return each.values[0].equals(goal) | code.load_atomic(_at(context, Context.status)).equals(CANCELLED)

    with code.when(~is_over()):
        start, stalled = code.now(), _at(own, Arrivals.stalled)
        with code.when(_spin(code, lambda _: is_over()) >= _SPINS_TO_YIELD):
            code.store(code.load(stalled, DType.I64) + code.now() - start, stalled)
    return code


def _serve(code: Writer) -> Writer:
    worker = code.parameter(POINTER)
    state, asleep = _at(worker, Worker.state), _at(worker, Worker.asleep)
    code.flush_denormals()

    def work() -> None:
        task, arguments = (code.load(_at(worker, field), None) for field in (Worker.task, Worker.arguments))
        place = (code.load(_at(worker, field), DType.I64) for field in (Worker.thread, Worker.threads))
        code.call_void(task, arguments, *place)
        code.store_atomic(_IDLE, state)

    def sleep() -> None:
        # Whoever clears `asleep` decides: a caller that does so releases the lock, which must then be taken.
        code.update_atomic("xchg", asleep, 1)
        posted = code.load_atomic(state, "seq_cst").equals(_POSTED)
        with code.when(posted, [posted]) as stays_awake:
            stays_awake[0] = code.swap_if(asleep, 1, 0)
        with code.when(~stays_awake[0]):
            _take(code.load(_at(worker, Worker.lock), None))

    with code.repeat() as forever:
        spins = _spin(
            code, lambda spins: code.load_atomic(state).equals(_POSTED) | (spins >= _SPINS_TO_SLEEP)
        )
        with code.when(spins >= _SPINS_TO_SLEEP):
            sleep()
        with code.when(code.swap_if(state, _POSTED, _RUNNING)):
            work()
        forever.again = code.flag(True)
    return code


def _hire(team: Value, wanted: Value) -> Value:
    """Starts workers until there are `wanted`, or the system refuses one. Returns how many there are."""
    code, size = team.code, _at(team, Team.size)
    with code.loop(code.load(size, DType.I64), wanted) as each:
        none_refused = code.load(size, DType.I64).equals(each.index)
        with code.when(none_refused):
            worker, lock = _worker(team, each.index), code.call("PyThread_allocate_lock", POINTER)
            with code.when(lock.differs(code.constant(0, None))):
                _take(lock)
                code.store(lock, _at(worker, Worker.lock))
                started = code.call("PyThread_start_new_thread", INDEX, code.address_of("serve"), worker)
                code.either(
                    started.equals(-1),
                    lambda: code.call_void("PyThread_free_lock", lock),
                    lambda: code.store(code.value(each.index + 1), size),
                )
    return code.load(size, DType.I64)


def _wake(worker: Value) -> Value:
    """Says whether it was asleep."""
    code, asleep = worker.code, _at(worker, Worker.asleep)
    sleeps = code.load_atomic(asleep, "seq_cst").equals(1)
    with code.when(sleeps), code.when(code.swap_if(asleep, 1, 0)):
        code.call_void("PyThread_release_lock", code.load(_at(worker, Worker.lock), None))
    return sleeps


def _spin(code: Writer, done: Callable[[Value], Value]) -> Value:
    """Waits until `done`, which is given the count of spins so far. Returns that count."""
    with code.repeat([code.constant(0)]) as waiting:
        (spins,) = waiting.values
        waiting.again = ~done(spins)
        with code.when(waiting.again):
            code.pause()
            with code.when(((spins + 1) & _SPINS_TO_YIELD - 1).equals(0)):
                code.call("sched_yield", WORD)
        waiting.values = [spins + 1]
    return waiting.values[0] - 1


def _take(lock: Value) -> None:
    lock.code.call("PyThread_acquire_lock", WORD, lock, lock.code.constant(1, DType.I32))


def _worker(team: Value, n: Index) -> Value:
    return team.code.at(_at(team, Team.workers), n * ctypes.sizeof(Worker))


def _arrivals(team: Value, thread: Index) -> Value:
    return team.code.at(_at(team, Team.arrivals), thread * ctypes.sizeof(Arrivals))


def _at(record: Value, field: Any) -> Value:
    return record.code.at(record, field.offset)
