"""Writes the entry from Python: builtin functions that go from NumPy arrays to a program's `run` and back.

One copy serves every program. A function's `self` is a tuple that starts with an `EntryRecord`'s address.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from recurro.engines.cpu.llvm.records import Record
from recurro.engines.cpu.llvm.system import float_mode, set_float_mode
from recurro.engines.cpu.llvm.types import FLAG, INDEX, POINTER, WORD, type_of
from recurro.engines.cpu.llvm.writer import Index, LlvmValue, Module, Operand, Writer
from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.program.steps import idle_poll
from recurro.ir.dtype import DType
from recurro.runtime.abi import (
    ARENA_ALIGNMENT,
    ARENA_SLACK,
    CANCELLED,
    HUGE_ARENA,
    HUGE_ARENA_SECONDS,
    Context,
    EntryRecord,
    PortRecord,
)

# The layout of an object, and of NumPy 2's PyArrayObject_fields.
_TYPE = object.__basicsize__ - 8
_DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = (object.__basicsize__ + offset for offset in (0, 8, 16, 40, 48))
_CONTIGUOUS_AND_ALIGNED, _WRITABLE = 0x101, 0x400


def write_entry(target: Target) -> str:
    """`try_run(feeds)` and `try_fill(buffers, keys, workspace)` are the executable's. `run(dims, *arrays)`
    trusts its arguments, and returns None. So does `run_in(workspace, dims, *arrays)`, whose first array
    holds the arena, and `run_at(openmp, *dims, *addresses)`, which takes only integers.
    `try_advance((feeds, states))` is what `NativeExecutable.in_place` calls."""
    module = Module(target)
    module.define("poll", _poll(Writer(module)))
    module.define("invoke", _invoke(Writer(module, FLAG)))
    module.define("answer", _answer(Writer(module, POINTER)))
    module.define("advance", _answer(Writer(module, POINTER), in_place=True))
    module.define("idle", idle_poll(module))
    module.define("fill", _fill(Writer(module, POINTER)))
    module.define("try_run", _holding(Writer(module, POINTER), "answer", 1), exported=True)
    module.define("try_advance", _holding(Writer(module, POINTER), "advance", 1), exported=True)
    module.define("try_fill", _holding(Writer(module, POINTER), "fill", 3), exported=True)
    module.define("run", _run(Writer(module, POINTER)), exported=True)
    module.define("run_in", _run(Writer(module, POINTER), has_workspace=True), exported=True)
    module.define("run_at", _run_at(Writer(module, POINTER)), exported=True)
    return module.text()


def _holding(code: Writer, work: str, argument_count: int) -> Writer:
    """A method that calls the function `work`, and then releases the arrays that its `_Call` holds."""
    variant, arguments, count = _method(code)
    _decline_unless(count.equals(argument_count))
    ports = variant.fixed("inputs") + variant.fixed("outputs")
    held = code.stack(DType.I64, ports + 1, 8)
    with code.loop(0, ports + 1) as each:
        code.store(_null(code), _slot(held, each.index))
    result = code.call(code.address_of(work), POINTER, variant.pointer, arguments, held)
    with code.repeat([held]) as release:
        array = code.load(release.values[0], None)
        code.call_void("Py_DecRef", array)
        release.values, release.again = [_slot(release.values[0], 1)], ~_is_null(array)
    code.leave(result)
    return code


class _Call:
    """A call whose first argument is a user's dict of arrays. At any misfit, its function returns None.

    It puts each array that it takes a reference to in `held`.
    """

    def __init__(self, code: Writer) -> None:
        self.variant = variant = Record(EntryRecord, code.parameter(POINTER))
        self.arguments, self.held = code.parameter(POINTER), code.parameter(POINTER)
        self.inputs, self.ports = variant.fixed("inputs"), variant.fixed("inputs") + variant.fixed("outputs")
        counts = (self.ports, self.ports, variant.fixed("symbols"), variant.fixed("extents"))
        self.shapes, self.io, self.dims, self.extents = (code.stack(DType.I64, n, 8) for n in counts)

    def argument(self, n: int) -> LlvmValue:
        return self.variant.code.load(_slot(self.arguments, n), None)

    def take(self, given: LlvmValue, count: LlvmValue, keys: LlvmValue | None = None) -> None:
        """Takes the arrays of the first ports, by their names or a tuple of `keys`, and matches them."""
        variant, code = self.variant, self.variant.code
        _decline_unless(code.member(given, _TYPE).equals(variant.fixed("dict_type")))
        _decline_unless(code.call("PyDict_Size", INDEX, given).equals(count))
        with _ports(variant, 0, count) as (n, name, dtype, rank):
            key = name if keys is None else code.call("PyTuple_GetItem", POINTER, keys, n)
            # Without a GIL, a borrowed reference may be dead before it can be counted.
            array = code.call("PyObject_GetItem", POINTER, given, key)
            with code.when(_is_null(array)):
                code.call_void("PyErr_Clear")
                code.leave(_none(code))
            code.store(array, _slot(self.held, n))
            self.check(array, dtype, rank, is_written=code.value(n) >= self.inputs)
            code.store(code.member(array, _SHAPE), _slot(self.shapes, n))
            code.store(code.member(array, _DATA), _slot(self.io, n))
        match = variant.fixed("match")
        _decline_unless(code.call(match, WORD, self.shapes, self.io, self.dims, self.extents).differs(0))

    def check(self, array: LlvmValue, dtype: LlvmValue, rank: Operand, is_written: LlvmValue) -> None:
        code = self.variant.code
        _decline_unless(code.member(array, _TYPE).equals(self.variant.fixed("array_type")))
        with code.when(code.member(array, _DTYPE).differs(dtype)):
            same = code.call("PyArray_EquivTypes", type_of(DType.U8, 1), code.member(array, _DTYPE), dtype)
            _decline_unless(same.differs(0))
        needed = code.select(is_written, code.constant(_WRITABLE, DType.I32), 0) | _CONTIGUOUS_AND_ALIGNED
        has_flags = (code.member(array, _FLAGS, DType.I32) & needed).equals(needed)
        _decline_unless(has_flags & code.member(array, _RANK, DType.I32).equals(rank))


def _fill(code: Writer) -> Writer:
    """The work of `try_fill`."""
    call = _Call(code)
    variant, ends = call.variant, code.stack(DType.I64, call.ports, 8)
    call.take(call.argument(0), call.ports, keys=call.argument(1))

    def decline_if_overlapped(start: LlvmValue, end: LlvmValue, ports: Index) -> None:
        with code.loop(0, ports) as other:
            their_start, their_end = (code.load(_slot(x, other.index), None) for x in (call.io, ends))
            _decline_unless((end <= their_start) | (their_end <= start))

    with code.loop(0, call.ports, 1, [call.extents]) as each:
        n, port = code.value(each.index), _port(variant, each.index)
        shape, start = (code.load(_slot(words, n), None) for words in (call.shapes, call.io))
        with code.loop(0, port.load("rank"), 1, [port.load("itemsize"), *each.values]) as axis:
            size, (total, extents) = code.load(_slot(shape, axis.index), DType.I64), axis.values
            with code.when(n >= call.inputs, [extents]) as following:
                _decline_unless(size.equals(code.load(extents, DType.I64)))
                following[0] = _slot(extents, 1)
            axis.values = [total * size, *following]
        end, each.values = code.at(start, axis.values[0]), axis.values[1:]
        code.store(end, _slot(ends, n))
        decline_if_overlapped(start, end, code.select(n >= call.inputs, n, 0))

    workspace, none = call.argument(2), code.address_of("_Py_NoneStruct", outside=True)
    with code.when(workspace.differs(none), [_null(code)]) as memory:
        call.check(workspace, variant.fixed("byte_dtype"), 1, is_written=code.flag(True))
        memory[0], size = code.member(workspace, _DATA), code.load(code.member(workspace, _SHAPE), DType.I64)
        _decline_unless(size >= code.call(variant.fixed("arena_bytes"), INDEX, call.dims) + ARENA_SLACK)
        decline_if_overlapped(memory[0], code.at(memory[0], size), call.ports)
    _invoke_or_raise(variant, call.io, call.dims, memory[0], _null(code))
    code.leave(code.call("PyBool_FromLong", POINTER, 1))
    return code


def _answer(code: Writer, *, in_place: bool = False) -> Writer:
    """The work of `try_run`, or of `try_advance`. Its result leaves out the outputs that update an input.

    All that can fail comes before the program runs, since that may change a state.
    """
    call = _Call(code)
    variant, held, io = call.variant, call.held, call.io
    feeds = states = call.argument(0)
    if in_place:
        feeds, states = (code.call("PyTuple_GetItem", POINTER, call.argument(0), n) for n in range(2))
    call.take(feeds, call.inputs)

    next_extents, poll = code.stack(DType.I64, 1, 8), code.stack(DType.I64, 1, 8)
    code.store(call.extents, next_extents)
    code.store(code.address_of("poll"), poll)
    with _ports(variant, call.inputs, call.ports) as (n, _, _, rank):
        shape, updates = code.load(next_extents, None), _port(variant, n).load("updates")
        if in_place:
            updates = _taking_place(call, n, updates, poll)

        def given() -> list[LlvmValue]:
            code.call_void("Py_IncRef", array := code.load(_slot(held, updates), None))
            return [array]

        (array,) = code.either(updates >= 0, given, lambda: [_new_array(variant, _port(variant, n), shape)])
        _raise_if(_is_null(array))
        code.store(array, _slot(held, n))
        code.store(code.member(array, _DATA), _slot(io, n))
        code.store(_slot(shape, code.cast(rank, DType.I64)), next_extents)
    result = code.call("PyDict_New", POINTER)
    _raise_if(_is_null(result))

    def raise_if(failed: LlvmValue) -> None:
        with code.when(failed):
            code.call_void("Py_DecRef", result)
            code.leave(_null(code))

    with (
        _ports(variant, call.inputs, call.ports) as (n, name, _, _),
        code.when(_port(variant, n).load("updates") < 0),
    ):
        place = [result, name]
        if in_place:
            with code.when((fed := _port(variant, n).load("feeds")) >= 0, place) as place:
                place[:] = [states, _port(variant, fed).load("name")]
        raise_if(code.call("PyDict_SetItem", WORD, *place, code.load(_slot(held, n), None)) < 0)
    raise_if(~_invoked(variant, io, call.dims, _null(code), _null(code), code.load(poll, None)))
    code.leave(result)
    return code


def _new_array(variant: Record, port: Record, shape: LlvmValue) -> LlvmValue:
    """A new reference to an output, or null. The function returns if its port's `memory` raises."""
    code, rank, memory, null = variant.code, port.load("rank"), port.load("memory"), _null(variant.code)
    has_memory = memory.differs(code.address_of("_Py_NoneStruct", outside=True))
    with code.when(has_memory, [null, null, code.constant(0, DType.I32)]) as taken:
        with code.loop(0, rank, 1, [port.load("itemsize")]) as axis:
            axis.values = [axis.values[0] * code.load(_slot(shape, axis.index), DType.I64)]
        _raise_if(_is_null(size := code.call("PyLong_FromSsize_t", POINTER, axis.values[0])))
        block = code.call("PyObject_CallOneArg", POINTER, memory, size)
        code.call_void("Py_DecRef", size)
        _raise_if(_is_null(block))
        taken[:] = [block, code.member(block, _DATA), code.constant(_WRITABLE, DType.I32)]
    base, data, flags = taken
    code.call_void("Py_IncRef", dtype := port.load("dtype"))
    layout = (code.cast(rank, DType.I32), shape, null, data, flags)
    array = code.call("PyArray_NewFromDescr", POINTER, variant.fixed("array_type"), dtype, *layout, null)
    with code.when(_is_null(array)):
        code.call_void("Py_DecRef", base)
    with code.when(has_memory & ~_is_null(array)):
        code.call("PyArray_SetBaseObject", WORD, array, base)
    return array


def _taking_place(call: _Call, n: Index, table: LlvmValue, poll: LlvmValue) -> LlvmValue:
    """The input whose array the output at port `n` takes, or -1. If there is one, the call will not `poll`.

    The caller has chosen the same rows of a `table` to read and to write, so it declines unless they may be.
    """
    variant, code = call.variant, call.variant.code
    fed = code.select(table >= 0, table, _port(variant, n).load("feeds"))
    is_shared = code.call(variant.fixed("in_place"), WORD, call.dims, n - call.inputs, fed).differs(0)
    _decline_unless(is_shared | (table < 0))
    with code.when(is_shared):
        code.store(code.address_of("idle"), poll)
    return code.select(is_shared, fed, -1)


def _run(code: Writer, *, has_workspace: bool = False) -> Writer:
    variant, arguments, count = _method(code)
    data = code.stack(DType.I64, count, 8)
    with code.loop(0, count) as each:
        code.store(code.member(code.load(_slot(arguments, each.index), None), _DATA), _slot(data, each.index))
    workspace = code.load(data, None) if has_workspace else _null(code)
    dims = _slot(data, int(has_workspace))
    _invoke_or_raise(variant, _slot(dims, 1), code.load(dims, None), workspace, _null(code))
    code.leave(_none(code))
    return code


def _run_at(code: Writer) -> Writer:
    variant, arguments, count = _method(code)
    words = code.stack(DType.I64, count, 8)
    with code.loop(0, count) as each:
        word = code.call("PyLong_AsVoidPtr", POINTER, code.load(_slot(arguments, each.index), None))
        code.store(word, _slot(words, each.index))
    dims = _slot(words, 1)
    io = _slot(dims, variant.fixed("symbols"))
    _invoke_or_raise(variant, io, dims, _null(code), code.load(words, None))
    code.leave(_none(code))
    return code


def _invoke_or_raise(variant: Record, *arguments: LlvmValue) -> None:
    _raise_if(~_invoked(variant, *arguments, variant.code.address_of("poll")))


def _invoked(variant: Record, *arguments: LlvmValue) -> LlvmValue:
    return variant.code.call(variant.code.address_of("invoke"), FLAG, variant.pointer, *arguments)


def _invoke(code: Writer) -> Writer:
    """Calls `run` without the GIL, in a workspace or else an arena of its own. False means an exception."""
    variant = Record(EntryRecord, code.parameter(POINTER))
    io, dims, workspace, openmp, poll = (code.parameter(POINTER) for _ in range(5))
    run, measure, weights, arenas, fail = map(
        variant.fixed, ("run", "arena_bytes", "weights", "arenas", "fail")
    )
    with code.when(_is_null(workspace), [_null(code), workspace, code.flag(False)]) as memory:
        pop = variant.fixed("pop_arena")
        taken = _take_arena(pop, code.call(measure, INDEX, dims) + ARENA_SLACK)
        with code.when(_is_null(taken)):
            code.leave(code.flag(False))
        memory[:] = [
            taken,
            code.call("PyByteArray_AsString", POINTER, taken),
            _is_in_demand(variant, taken, dims),
        ]
    owner, start, in_demand = memory
    arena = code.at(start, -code.reinterpret(start, DType.I64) & ARENA_ALIGNMENT - 1)

    context = Record(Context, code.stack(DType.U8, ctypes.sizeof(Context), 16))
    for name in ("spread", "barrier", "team", "thread_limit", "frugal"):
        code.store(variant.fixed(name), context.address(name))
    context.store(status=0, polled_at=0, openmp=openmp, poll=poll)
    thread = code.call("PyEval_SaveThread", POINTER)
    context.store(python_thread=thread)
    status = code.call(run, WORD, context.pointer, weights, arena, io, dims)
    code.call_void("PyEval_RestoreThread", thread)

    with code.when(~_is_null(owner)):
        _is_in_demand(variant, owner, dims)  # A long call needs its arena until it ends.
        # A call that has changed a state must not fail, and can do without keeping its arena.
        with code.when(in_demand):
            is_lost = code.call("PyList_Append", WORD, arenas, owner).differs(0)
            with code.when(is_lost & status.differs(CANCELLED)):
                code.call_void("PyErr_Clear")
        code.call_void("Py_DecRef", owner)
    with code.when(status > 0):
        fault = code.call("PyBytes_FromStringAndSize", POINTER, context.pointer, ctypes.sizeof(Context))
        with code.when(~_is_null(fault)):
            code.call("PyObject_CallOneArg", POINTER, fail, fault)
            code.call_void("Py_DecRef", fault)
    code.leave(status.equals(0))
    return code


def _take_arena(pop: LlvmValue, size: LlvmValue) -> LlvmValue:
    """A new reference to the last free bytearray, or else to a new one. It is null if memory has run out.

    One that is too small is resized, which keeps its pages: fresh ones would each cost the call a fault.
    """
    code = pop.code
    # The slack spares inputs that keep growing a new size on every call.
    roomy, last = size + (size >> 3), code.call("PyObject_CallNoArgs", POINTER, pop)
    with code.when(_is_null(last), [last]) as taken:
        code.call_void("PyErr_Clear")
        taken[0] = code.call("PyByteArray_FromStringAndSize", POINTER, _null(code), roomy)
    with code.when(~_is_null(last), [code.flag(False)]) as is_small:
        is_small[0] = code.call("PyByteArray_Size", INDEX, last) < size
    with code.when(is_small[0], [code.flag(False)]) as failed:
        failed[0] = code.call("PyByteArray_Resize", WORD, last, roomy).differs(0)
    with code.when(failed[0], taken) as arena:
        code.call_void("Py_DecRef", last)
        arena[0] = _null(code)
    return arena[0]


def _is_in_demand(variant: Record, arena: LlvmValue, dims: LlvmValue) -> LlvmValue:
    """Whether an arena is small, or was needed lately. It notes the time if this call needs much of it."""
    code = variant.code
    size = code.call("PyByteArray_Size", INDEX, arena)
    with code.when(size > HUGE_ARENA, [code.flag(True)]) as answer:
        stamp = variant.fixed("huge_needed_at")
        now = code.call("time", INDEX, _null(code))
        answer[0] = now - code.load_atomic(stamp) <= HUGE_ARENA_SECONDS
        measure = variant.fixed("arena_bytes")
        with code.when(code.call(measure, INDEX, dims) * 4 > size):
            code.store_atomic(now, stamp)
    return answer[0]


def _poll(code: Writer) -> Writer:
    """Lets Python handle signals each time the clock's second changes. A handler's error cancels the call."""
    context = Record(Context, code.parameter(POINTER))
    now, before = code.call("time", INDEX, _null(code)), context.load("polled_at")
    with code.when(now.equals(before)):
        code.leave()
    context.store(polled_at=now)
    with code.when(before.differs(0)):
        own = float_mode(code)
        set_float_mode(code, context.load("mode"))
        code.call_void("PyEval_RestoreThread", context.load("python_thread"))
        with code.when(code.call("PyErr_CheckSignals", WORD) < 0):
            code.store_atomic(CANCELLED, context.address("status"))
        code.call("PyEval_SaveThread", POINTER)
        set_float_mode(code, own)
    return code


def _method(code: Writer) -> tuple[Record, LlvmValue, LlvmValue]:
    """The variant, the arguments and their count."""
    owner, arguments, count = code.parameter(POINTER), code.parameter(POINTER), code.parameter(INDEX)
    address = code.call("PyLong_AsVoidPtr", POINTER, code.call("PyTuple_GetItem", POINTER, owner, 0))
    return Record(EntryRecord, address), arguments, count


@contextmanager
def _ports(
    variant: Record, start: Index, stop: Index
) -> Iterator[tuple[Index, LlvmValue, LlvmValue, LlvmValue]]:
    """A loop that gives each port's number, name, dtype and rank."""
    code = variant.code
    with code.loop(start, stop) as each:
        port = _port(variant, each.index)
        yield each.index, port.load("name"), port.load("dtype"), code.cast(port.load("rank"), DType.I32)


def _port(variant: Record, n: Index) -> Record:
    return Record(PortRecord, variant.code.at(variant.fixed("ports"), n * ctypes.sizeof(PortRecord)))


def _slot(words: LlvmValue, n: Index) -> LlvmValue:
    return words.code.at(words, n, DType.I64)


def _null(code: Writer) -> LlvmValue:
    return code.constant(0, None)


def _is_null(pointer: LlvmValue) -> LlvmValue:
    return pointer.equals(_null(pointer.code))


def _none(code: Writer) -> LlvmValue:
    """A new reference to None."""
    none = code.address_of("_Py_NoneStruct", outside=True)
    code.call_void("Py_IncRef", none)
    return none


def _decline_unless(condition: LlvmValue) -> None:
    with condition.code.when(~condition):
        condition.code.leave(_none(condition.code))


def _raise_if(failed: LlvmValue) -> None:
    """Returns from a function whose result is an object, with the exception that is set."""
    with failed.code.when(failed):
        failed.code.leave(_null(failed.code))
