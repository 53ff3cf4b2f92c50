"""Raises KeyboardInterrupt at a chosen one of the places where CPython could deliver a signal."""

import dis
import functools
import inspect
import itertools
import sys
import threading

PATIENCE_SECONDS = 20


@functools.cache
def _operations(code):
    return {x.offset: x.opname for x in dis.get_instructions(code)}


class _Tracer:
    """The places are a function's start, a jump back, and the end of a call that was not plain Python."""

    def __init__(self, chosen, opaque):
        self.left, self.place, self._pending = chosen, None, {}
        self._opaque, self._is_inside = opaque, False

    def _wait_for_return(self, frame, event, _):
        self._is_inside = event != "return"
        return self._wait_for_return

    def __call__(self, frame, event, _):
        if self._is_inside:
            return None
        if frame.f_code.co_filename == self._opaque:
            return self._wait_for_return(frame, event, _)
        if event == "call":
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
            # A generator that is resumed only to be closed runs no instruction, and so takes no signal.
            self._pending[frame] = "RESUME"
            is_plain = not frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_code.co_name != "__init__"
            if is_plain and self._pending.get(frame.f_back) in ("CALL", "CALL_KW"):
                del self._pending[frame.f_back]
            if is_plain:
                del self._pending[frame]
                self._count(frame)
        elif event == "opcode":
            last = self._pending.pop(frame, "")
            if last in ("RESUME", "CALL", "CALL_KW", "CALL_FUNCTION_EX") or "BACKWARD" in last:
                self._count(frame)
            self._pending[frame] = _operations(frame.f_code).get(frame.f_lasti, "")
        else:
            self._pending.pop(frame, None)
        return self

    def _count(self, frame):
        self.left -= 1
        if self.left == -1:
            self.place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            self._pending.clear()
            raise KeyboardInterrupt


def at_every_place(prepare, step=1, opaque=None):
    """For each place, it interrupts the function that `prepare` gives, and yields the place's name.

    The exception is kept meanwhile, with its frames, as an interactive session keeps it. Functions in the
    file `opaque` stand for C, in which there is no such place.
    """
    for chosen in itertools.count(0, step):
        work, tracer, usual = prepare(), _Tracer(chosen, opaque), sys.gettrace()
        try:
            sys.settrace(tracer)
            work()
        except KeyboardInterrupt:
            sys.settrace(usual)
            yield tracer.place
        else:
            sys.settrace(usual)
            assert tracer.place is None, f"the interrupt at {tracer.place} was lost"
            assert chosen, "there was no place to interrupt"
            return
        finally:
            sys.settrace(usual)


def in_another_thread(work):
    """What `work` gives. A reentrant lock that was left held would let only its own thread pass."""
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    if thread.is_alive():
        raise AssertionError("another thread waits for ever")
    return results[0]
