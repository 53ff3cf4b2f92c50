"""Interrupts the calls of a stream and of a pool with real signals, from their first compilation on.

The trial counts the calls that returned. The states have to agree with those counts, as another thread sees
them, while a third keeps pushing streams of its own.
"""

import random
import signal
import threading

import numpy as np

from support.counters import CONTEXT, PAIRS, SPLIT, compiled, frames_after, state_after
from support.interrupting import in_another_thread

INTERRUPTS, CAPACITY = 60, 8
#: Longer streams would take their sums beyond what float32 holds exactly.
LONGEST = 300


class _User:
    """Each count changes right after its call returns, where no signal is delivered."""

    def __init__(self, model, rng):
        self.stream, self.pool = (
            model.stream(PAIRS, context=CONTEXT),
            model.pool(CAPACITY, PAIRS, context=CONTEXT),
        )
        self.count, self.counts, self._rng = 0, {}, rng

    def use_stream(self):
        stream, choice, length = self.stream, self._rng.random(), self._rng.randint(0, 3)
        if choice < 0.05 or self.count > LONGEST:
            stream.reset()
            self.count = 0
        elif choice < 0.1:
            stream.state, self.count = state_after(length), length
        elif choice < 0.3:
            stream.push_many({"x": frames_after(self.count, length + 1)})
            self.count += length + 1
        else:
            stream.push({"x": frames_after(self.count, 1)[0]})
            self.count += 1

    def use_pool(self):
        pool, counts, choice = self.pool, self.counts, self._rng.random()
        ids = self._rng.sample(list(counts), min(len(counts), self._rng.randint(1, 3)))
        if not ids or (choice < 0.2 and len(counts) < CAPACITY - 1):
            start = self._rng.randint(0, 2)
            counts[pool.open(state_after(start) if start else None)] = start
        elif choice < 0.3 or max(counts[id] for id in ids) > LONGEST:
            others = {id: count for id, count in counts.items() if id not in ids}
            pool.close(ids)
            self.counts = others
        elif choice < 0.4:
            zeros = dict.fromkeys(ids, 0)
            pool.reset(ids)
            counts |= zeros
        else:
            advanced = {id: counts[id] + 1 for id in ids}
            pool.push(ids, {"x": np.float32([[count] for count in advanced.values()])})
            counts |= advanced

    def states(self):
        return len(self.pool) - 1, self.stream.state, {id: self.pool.state(id) for id in self.counts}

    def expected(self):
        return (
            len(self.counts),
            state_after(self.count),
            {id: state_after(n) for id, n in self.counts.items()},
        )


def trial(device, seed):
    rng = random.Random(seed)
    user = _User(compiled(device, placement=SPLIT if seed % 4 == 3 else None), rng)
    own, stop, pushed = user.pool.open(), threading.Event(), []

    def push_own():
        while not stop.wait(1e-4) and len(pushed) < LONGEST:
            pushed.append(user.pool.push([own], {"x": frames_after(len(pushed), 1)}))

    neighbour = threading.Thread(target=push_own, daemon=True)
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for number in range(INTERRUPTS):
            if number == INTERRUPTS // 2:
                neighbour.start()
            try:
                signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-4.5, -1.5))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    user.use_stream() if rng.random() < 0.5 else user.use_pool()
            except KeyboardInterrupt:
                np.testing.assert_equal(in_another_thread(user.states), user.expected())
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
        stop.set()
    in_another_thread(neighbour.join)
    np.testing.assert_equal(user.pool.state(own), state_after(len(pushed)))
    # Another thread can still compile.
    in_another_thread(
        lambda: compiled(device).stream(PAIRS, context=CONTEXT).push({"x": frames_after(0, 1)[0]})
    )
