"""The calling convention of generated CPU code, and the records that it shares with Python.

A program exports four functions. It has no mutable globals and no undefined symbols.

    int32 run(Context *, void **weights, char *arena, void **io, int64 *dims)
    int64 arena_bytes(int64 *dims)
    int32 match(int64 **shapes, void **io, int64 *dims, int64 *extents)
    int32 in_place(int64 *dims, int64 output, int64 input)

`io` has the inputs and then the outputs, and `dims` the values of the signature's symbols. `run` returns 0,
`CANCELLED`, or a number from 1 up that picks an entry of the program's faults. `match` says whether the
signature accepts inputs of the right ranks, and if so sets `dims` and all the outputs' extents. `in_place`
says whether `run` may be given that input's memory for that output. Such a call is brief, and can fail only
before it has stored there, so its caller should not let it be cancelled.

Inside a program each kernel is `void task(void **arguments, int64 thread, int64 threads)`.
"""

import ctypes
from ctypes import c_int64, c_void_p, py_object

CANCELLED = -1
#: An arena starts at a multiple of this.
ARENA_ALIGNMENT = 256
#: Memory for an arena has this much more than `arena_bytes`, and may start anywhere.
ARENA_SLACK = 2 * ARENA_ALIGNMENT
#: An arena over this size is freed after its call, unless another call has needed it in the last seconds.
HUGE_ARENA, HUGE_ARENA_SECONDS = 32 << 20, 5
MAX_THREADS = 256
#: Words that different threads write lie this far apart. Processors fetch cache lines in pairs.
LINE = 128
#: A timed program has one more output, a table whose rows are two int64s: a sum of nanoseconds, and the
#: number of laps in it. The first row holds only the clock's latest reading, the second has laps in which
#: nothing was done, and the rest are the steps'.
LATEST_READING, IDLE, FIRST_STEP = range(3)


class Context(ctypes.Structure):
    """The state of one call. `status` starts at 0. Only threaded programs use `spread` and `barrier`."""

    _fields_ = (
        ("status", c_int64),
        # What a failed check found and expected.
        ("value", c_int64),
        ("low", c_int64),
        ("high", c_int64),
        # The caller's floating-point mode, which `run` saves.
        ("mode", c_int64),
        # void poll(Context *) may set the status to CANCELLED. Only the calling thread uses it.
        ("poll", c_void_p),
        # void spread(Context *, task, void **arguments, int64 threads, int64 cycles, int64 meets) runs on at
        # most that many threads. If they never meet, the caller may do the part of a worker that is late.
        ("spread", c_void_p),
        # void barrier(Context *, int64 first, int64 member, int64 members) is for the threads from `first`
        # on. It returns when all of them have come, or the call is cancelled.
        ("barrier", c_void_p),
        # The rest is for those three.
        ("team", c_void_p),
        ("thread_limit", c_int64),
        ("frugal", c_int64),
        ("python_thread", c_void_p),
        ("polled_at", c_int64),
        # Null, or an `OpenMP` whose threads run the tasks in place of the team's workers.
        ("openmp", c_void_p),
    )


class OpenMP(ctypes.Structure):
    """The functions GOMP_parallel, omp_get_thread_num and omp_get_num_threads of the caller's runtime.

    Its threads spin for milliseconds after each region, and would starve workers of our own.
    """

    _fields_ = (("parallel", c_void_p), ("thread", c_void_p), ("threads", c_void_p))


class Worker(ctypes.Structure):
    """A worker's mailbox. It sleeps by taking `lock`, which is always held."""

    _fields_ = (
        ("state", c_int64),
        ("sleep", c_int64),
        ("lock", c_void_p),
        ("team", c_void_p),
        ("task", c_void_p),
        ("arguments", c_void_p),
        ("thread", c_int64),
        ("threads", c_int64),
        ("frugal", c_int64),
        ("_padding", ctypes.c_char * (LINE - 72)),
    )


class Arrivals(ctypes.Structure):
    """How many barriers of this task a thread has come to, the nanoseconds that it waited there, and those
    that its whole part took."""

    _fields_ = (
        ("count", c_int64),
        ("stalled", c_int64),
        ("took", c_int64),
        ("_padding", ctypes.c_char * (LINE - 24)),
    )


class TeamRecord(ctypes.Structure):
    """All zeros is a team with no workers yet."""

    _fields_ = (
        ("busy", c_int64),
        ("size", c_int64),
        # Until this time, tasks run alone. `credit` is the nanoseconds that threads have lately saved.
        ("paused_until", c_int64),
        ("credit", c_int64),
        # What they saved on the last task that they shared.
        ("last_gain", c_int64),
        # When the last task ended, and the cycles of all those that led up to it in quick succession.
        ("last_used", c_int64),
        ("demand", c_int64),
        # Those of the burst of tasks before that.
        ("earlier_demand", c_int64),
        ("_padding", ctypes.c_char * (LINE - 64)),
        ("arrivals", Arrivals * MAX_THREADS),
        ("workers", Worker * (MAX_THREADS - 1)),
    )


class PortRecord(ctypes.Structure):
    """`updates` is the position of the input that an output changes in place, and `feeds` that of the input
    which it is the next state of. Each is -1 if there is none.

    `memory` is None, or a function that gives an array of so many bytes for the output to lie in.
    """

    _fields_ = (
        *((name, py_object) for name in ("name", "dtype", "memory")),
        *((name, c_int64) for name in ("rank", "itemsize", "updates", "feeds")),
    )


class EntryRecord(ctypes.Structure):
    """What the entry from Python needs to know of a program."""

    _fields_ = (
        ("run", c_void_p),
        ("arena_bytes", c_void_p),
        ("match", c_void_p),
        ("in_place", c_void_p),
        ("weights", c_void_p),
        ("ports", c_void_p),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("symbols", c_int64),
        ("extents", c_int64),
        ("spread", c_void_p),
        ("barrier", c_void_p),
        ("team", c_void_p),
        # Saved code may have been written for more threads than this.
        ("thread_limit", c_int64),
        # If it is not 0, workers sleep as soon as their task is done, and do not spin for the next.
        ("frugal", c_int64),
        # A list of the bytearrays that no call is using, and its `pop`, which is atomic even without a GIL.
        ("arenas", py_object),
        ("pop_arena", py_object),
        # The address of the time, in seconds, at which a call last needed a huge arena.
        ("huge_needed_at", c_void_p),
        # Called with the bytes of a context that failed, to raise the error.
        ("fail", py_object),
        ("dict_type", py_object),
        ("array_type", py_object),
        ("byte_dtype", py_object),
    )
