"""Runs each family of generated kernels at odd sizes, in every schedule, and checks it against the reference.

On the CPU every buffer lies against a guard page. On a GPU, run it under `compute-sanitizer`.
"""

import contextlib

import numpy as np

import recurro
from support.stress.guard_pages import guard_pages, guarded


class _Draft:
    def __init__(self, seed, dtype):
        self.rng, self.buffers, self.dtype = np.random.default_rng(seed), {}, dtype
        self.g = recurro.Graph(io_dtype=dtype, intermediate_dtype=dtype, compute_dtype=dtype)

    def size(self, about):
        return int(about * self.rng.uniform(1, 1.5)) | 1

    def fed(self, array):
        self.buffers[len(self.buffers)] = array
        return self.g.tensor(len(self.buffers) - 1, array.shape, dtype=array.dtype)

    def floats(self, *shape):
        return self.fed(self.rng.uniform(-1, 1, shape).astype(self.dtype))

    def weights(self, *shape, fan_in=None):
        return (self.rng.uniform(-1, 1, shape) / (fan_in or shape[-1]) ** 0.5).astype(self.dtype)

    def layer(self, op, gates, hidden, batch, directions=1):
        hidden, batch, width = self.size(hidden), self.size(batch), self.size(8)
        weights = (self.weights(directions, gates * hidden, n) for n in (width, hidden))
        lengths = self.fed(self.rng.integers(6, size=batch, dtype=np.int32))
        direction = "bidirectional" if directions == 2 else "forward"
        return op(self.floats(5, batch, width), *weights, None, lengths, direction=direction)[0]


def _bytes(d):
    rows, depth, width = d.size(20), d.size(70), d.size(40)
    x = d.fed(d.rng.integers(256, size=(rows, depth), dtype=np.uint8))
    return d.g.matmul_integer(x, d.rng.integers(-128, 128, (depth, width), dtype=np.int8))


def _product(d, rows, depth, width):
    depth = d.size(depth)
    return d.g.relu(d.g.matmul(d.floats(d.size(rows), depth), d.weights(depth, d.size(width), fan_in=depth)))


def _convolution(d, side, channels, depthwise=False):
    channels = d.size(channels)
    w = d.weights(channels, 1 if depthwise else channels, 3, 3, fan_in=9 * channels)
    x, padding = d.floats(1, channels, d.size(side), d.size(side)), (1, 1)
    return d.g.conv(x, w, pre_padding=padding, post_padding=padding, groups=channels if depthwise else 1)


def _indexing(d):
    rows, width = d.size(6), d.size(20)
    x, at = d.floats(rows, width), d.fed(d.rng.integers(-width, width, (rows, 5)))
    return d.g.scatter_elements(x, at, d.g.gather_elements(x, at, axis=1), axis=1, reduction="add")


def _loop(d):
    def mix_rows(x, h):
        h = d.g.tanh(d.g.add(x, d.g.matmul(d.weights(rows, rows), h)))
        return h, h

    rows, width = d.size(4), d.size(10)
    return d.g.scan(mix_rows, d.floats(4, rows, width), d.floats(rows, width))[0]


FAMILIES = {
    "small recurrence": lambda d: d.layer(d.g.lstm, 4, 12, 3, directions=2),
    "recurrence of two stages": lambda d: d.layer(d.g.gru, 3, 70, 1),
    "large recurrence": lambda d: d.layer(d.g.lstm, 4, 150, 14),
    "loop": _loop,
    "small product": lambda d: _product(d, 3, 20, 20),
    "large product": lambda d: _product(d, 150, 300, 150),
    "product of bytes": _bytes,
    "convolution": lambda d: _convolution(d, 24, 48),
    "depthwise convolution": lambda d: _convolution(d, 6, 12, depthwise=True),
    "map": lambda d: d.g.softmax(d.g.transpose(d.floats(d.size(30), d.size(40)))),
    "long fold": lambda d: d.g.reduce_mean(d.floats(d.size(100_000))),
    "indexing": _indexing,
    "sort": lambda d: d.g.top_k(d.floats(3, d.size(2500)), np.array([7]))[0],
}


def trial(device, seed):
    """Rounds through the families alternate the side of the guard page, and every third is in float16."""
    turn, number = divmod(seed, len(FAMILIES))
    (name, family), dtype = list(FAMILIES.items())[number], "float16" if turn % 3 == 2 else "float32"
    draft, at_end = _Draft(seed, dtype), turn % 2 == 0
    g, uid = draft.g, 99
    y = g.output(family(draft), uid)
    g.validate()

    def result(plan, guards=False):
        buffers = draft.buffers | {uid: np.zeros(int(np.prod(y.dims)), y.dtype)}
        workspace = None
        if guards:
            buffers = {uid: guarded(x, at_end) for uid, x in buffers.items()}
            workspace = guarded(np.full(plan.workspace_size, 0xFF, np.uint8), at_end)
        plan.execute(buffers, workspace)
        return buffers[uid].astype(float)

    want = result(g.build("reference"))
    for schedule in g.schedules(device):
        with guard_pages(at_end) if device == "cpu" else contextlib.nullcontext():
            got = result(g.build(device, schedule=schedule), guards=device == "cpu")
        if not (error := np.abs(got - want).max()) <= (2e-2 if dtype == "float16" else 1e-4):
            return f"FAULT {name} in {dtype}, with the schedule {schedule.name}, differs by {error:.3g}"
    return None
