"""Random graphs of primitives, in which views, products, reductions and scans meet in every order."""

import numpy as np

from recurro.compiler.pipeline import generate
from recurro.engines.cpu import CpuEngine
from recurro.engines.reference import ReferenceEngine
from recurro.ir.dims import Expr, Symbol, evaluate
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ir.signature import Port, Signature
from recurro.ops import array as a
from recurro.ops import primitives as p
from recurro.ops.builder import Builder, broadcast_to, pointwise, reshape
from recurro.ops.control import branch, scan

SIZES = (1, 2, 3, 4, 5, 8, 9, 12, 16, 20, 33)


class Draft:
    """A graph under construction, with an array for each of its inputs."""

    def __init__(self, seed=0, sizes=None):
        self.rng = np.random.default_rng(seed)
        self.sizes = sizes or {}
        self.builder = Builder(Guards(self.sizes))
        self.ports, self.feeds = [], []

    def size(self, dim):
        return evaluate(dim, self.sizes)

    def numbers(self, shape, scale=1.0):
        return np.asarray(self.rng.normal(size=[self.size(dim) for dim in shape]) * scale, np.float32)

    def input(self, *shape, values=None):
        self.feeds.append(self.numbers(shape) if values is None else values)
        dtype = DType.of(self.feeds[-1].dtype)
        self.ports.append(Port(f"in{len(self.ports)}", dtype, shape))
        return self.builder.input(TensorType(dtype, shape))

    def weights(self, *shape, scale=1.0):
        return self.builder.constant(self.numbers(shape, scale))

    def finish(self, outputs):
        """The graph and its signature."""
        ports = tuple(Port(f"out{n}", x.dtype, x.shape) for n, x in enumerate(outputs))
        return self.builder.finish(outputs), Signature(tuple(self.ports), ports, self.builder.guards.recorded)

    def check(self, outputs, engine, tolerance=2e-5, rewrite=lambda graph, guards: graph):
        """The engine gives what NumPy does. It compiles the graph after `rewrite`. Returns its code."""
        graph, signature = self.finish(outputs)
        reference = generate(graph, signature, ReferenceEngine())
        compiled = generate(rewrite(graph, self.builder.guards), signature, engine)
        sizes = {symbol: self.sizes[symbol] for symbol in signature.symbols}
        want, got = (
            x.executable.run(self.feeds, sizes, [None] * len(outputs), None) for x in (reference, compiled)
        )
        for actual, expected in zip(got, want, strict=True):
            atol = tolerance * np.abs(expected).max(initial=1)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, strict=True)
        return compiled


def engine_for(device):
    if device == "cpu":
        return CpuEngine()
    from recurro.engines.cuda import CudaEngine

    return CudaEngine(0, None)


class RandomGraph(Draft):
    def __init__(self, seed):
        self.symbols = [Symbol("n"), Symbol("m")][: seed % 3]
        super().__init__(seed, dict(zip(self.symbols, (2 + seed % 11, 2 + seed % 17), strict=False)))
        shape = [symbol.dim for symbol in self.symbols]
        shape += [self.pick(SIZES) for _ in range(self.rng.integers(1, 5 - len(shape)))]
        self.tensors = [self.input(*(shape[n] for n in self.rng.permutation(len(shape))))]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        while len(self.tensors) < 10:
            x = self.tensors[-1] if self.rng.random() < 0.7 else self.pick(self.tensors)
            y = self.pick(moves)(x)
            if y is not None and y.rank and 0 < self.size(y.type.size) < 20_000:
                self.tensors.append(y)
        self.outputs = [x for x in self.tensors[:-1] if self.rng.random() < 0.2] + self.tensors[-1:]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def axis(self, x):
        return int(self.rng.integers(x.rank))

    def operand(self, *shape, scale=1.0):
        if any(isinstance(dim, Expr) for dim in shape) or self.rng.random() < 0.25:
            return self.input(*shape, values=self.numbers(shape, scale))
        return self.weights(*shape, scale=scale)

    def add_function(self, x):
        return pointwise(self.pick(["tanh", "sigmoid", "abs", "neg"]), x)

    def add_sum(self, x):
        return x + self.pick([y for y in self.tensors if y.shape == x.shape])

    def add_scale(self, x):
        return x * self.operand(*(dim if self.rng.random() < 0.5 else 1 for dim in x.shape))

    def add_transpose(self, x):
        return a.transpose(x, map(int, self.rng.permutation(x.rank)))

    def add_flatten(self, x):
        n = self.axis(x)
        return reshape(x, (*x.shape[: n - 1], x.shape[n - 1] * x.shape[n], *x.shape[n + 1 :])) if n else None

    def add_unflatten(self, x):
        n, by = self.axis(x), self.pick([1, 2, 3, 4])
        if x.rank < 5 and x.shape[n] % by == 0:
            return reshape(
                x, (*x.shape[:n], *[(by, x.shape[n] // by), (x.shape[n] // by, by)][n % 2], *x.shape[n + 1 :])
            )
        return None

    def add_slice(self, x):
        n, step = self.axis(x), self.pick([1, 1, 2])
        return (
            a.narrow(x, n, 1, (x.shape[n] - 2) // step + 1, step)
            if self.size(x.shape[n]) > 2
            else a.flip(x, n)
        )

    def add_gates(self, x):
        n, count = self.pick([x.rank - 1, self.axis(x)]), self.pick([2, 3, 4])
        if x.shape[n] % count != 0:
            return None
        first, *others = a.split(x, count, n)
        return sum((first * pointwise("sigmoid", y) for y in others), first)

    def add_concat(self, x):
        n = self.axis(x)
        alike = [
            y
            for y in self.tensors
            if y.rank == x.rank and (*y.shape[:n], *y.shape[n + 1 :]) == (*x.shape[:n], *x.shape[n + 1 :])
        ]
        return a.concat([self.pick(alike), x], n)

    def add_pad(self, x):
        before, after = ([self.pick([0, 0, 1, 2]) for _ in x.shape] for _ in range(2))
        return a.pad(x, before, after, 0.5)

    def add_reduce(self, x):
        function, axes = self.pick(["add", "max"]), {self.axis(x), self.axis(x)}
        y = a.reduce(function, x, axes) * (0.1 if function == "add" else 1)
        return x - y if self.rng.random() < 0.5 else y

    def add_pool(self, x):
        if self.size(x.shape[-1]) < 3:
            return None
        return a.reduce(
            "max", self.builder.emit(p.Window((3,), (self.pick([1, 2]),), (1,)), x), [-1], keep=False
        )

    def add_gather(self, x):
        n, count = self.axis(x), self.pick(SIZES)
        indices = self.input(count, values=self.rng.integers(self.size(x.shape[n]), size=count))
        picked = a.gather(x, [indices], n, "indices")
        return picked if self.rng.random() < 0.6 else a.scatter(x, picked, [indices], n, "indices", "add")

    def add_matmul(self, x):
        if x.rank < 2:
            return None
        batch = x.shape[:-2] if self.rng.random() < 0.3 else ()
        if self.rng.random() < 0.2:
            return (
                self.operand(*batch, self.pick(SIZES), x.shape[-2], scale=self.size(x.shape[-2]) ** -0.5) @ x
            )
        return x @ self.operand(*batch, x.shape[-1], self.pick(SIZES), scale=self.size(x.shape[-1]) ** -0.5)

    add_another_matmul = add_matmul

    def add_gram(self, x):
        return x @ a.move_axis(x, -1, -2) / x.shape[-1] if x.rank > 1 else None

    def add_conv(self, x):
        if x.rank < 3 or isinstance(x.shape[1], Expr):
            return None
        channels, space = x.shape[1], x.shape[2:]
        groups = self.pick([n for n in (1, 1, 2, channels) if channels % n == 0])
        taps, strides, dilations, before, after = (
            tuple(self.pick(options) for _ in space)
            for options in ((1, 2, 3), (1, 1, 2), (1, 1, 2), (0, 1, 2), (0, 1))
        )
        if any(
            self.size(n) + b + c <= (k - 1) * d
            for n, b, c, k, d in zip(space, before, after, taps, dilations, strict=True)
        ):
            return None
        shape = (groups * self.pick([1, 2, 8, 19]), channels // groups, *taps)
        weights = self.operand(*shape, scale=np.prod(shape[1:]) ** -0.5)
        return self.builder.emit(p.Conv(strides, dilations, before, after, groups), x, weights)

    add_another_conv = add_conv

    def add_branch(self, x):
        condition = self.input(values=np.array(self.rng.random() < 0.5))
        return branch(condition, lambda: [pointwise("tanh", x)], lambda: [a.flip(x, 0)])[0]

    def add_scan(self, x):
        if x.rank < 3 or isinstance(x.shape[-1], Expr):
            return None
        steps, *rows, depth = x.shape
        width, gates = self.pick(SIZES), self.pick([1, 2])
        w, r = (
            self.operand(depth, gates * width, scale=depth**-0.5),
            self.operand(width, gates * width, scale=0.7 * width**-0.5),
        )
        mix = self.pick([lambda h: h, lambda h: h, lambda h: h - a.reduce("max", h, [-1]), with_rows_flipped])
        before = self.pick([lambda y: y, abs_of])

        def step(carries, current):
            parts = a.split(before(current[0]) @ w + carries[0] @ r, gates)
            h = mix(pointwise("tanh", parts[0]) * pointwise("sigmoid", parts[-1]))
            return [h], [h]

        two_way = rows[0] == 2 and self.rng.random() < 0.7
        lengths = None
        if self.rng.random() < 0.4:
            values = self.rng.integers(self.size(steps) + 1, size=self.size(rows[0]))
            lengths = a.bounded(self.input(rows[0], values=values), 0, steps, "lengths")
            x = zero_padded(x, lengths) if mix is with_rows_flipped else x
        first = broadcast_to(self.operand(width), (*rows, width))
        reverse = (False, True) if two_way else (bool(self.rng.random() < 0.3),)
        finals, stacks = scan(self.builder, step, [first], [x], steps, reverse=reverse, lengths=lengths)
        return self.pick([finals[0], stacks[0], stacks[0]])


def abs_of(x):
    return pointwise("abs", x)


def with_rows_flipped(x):
    return a.flip(x, 0)


def zero_padded(x, lengths):
    """A body that mixes its rows has a gradient under lengths only for padding that is zero."""
    running = a.unsqueeze(a.iota(x.builder, x.shape[0]), 1) < a.unsqueeze(lengths, 0)
    return a.where(reshape(running, (*x.shape[:2], *[1] * (x.rank - 2))), x, 0)
