"""Random cells, unrolled over time in the many ways that exporters spell a Python loop."""

import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

BATCH, WIDTH = 3, 4
READS = ("gather", "negative", "slice", "split", "chunks", "strided", "inputs")
WRITES = ("stack", "concat", "scatter-nd", "scatter-elements", "read-back", "growing", "list", "last")
WEIGHTS = ("shared", "copies", "identity", "transposed", "fed")
FIRST_STATES = ("fed", "zeros", "scalar", "row", "none")
WORK = ("product", "gate", "swap", "reshape", "mask", "decay", "table", "earlier", "norm", "branch", "token")


class Unrolled:
    """A model with its feeds. The options that are not given are drawn from the seed."""

    def __init__(self, seed=0, **options):
        self._random, self._rng = random.Random(seed), np.random.default_rng(seed)
        choose = self._random.choice
        self.options = {
            "steps": self._random.randint(14, 24),
            "layers": choose([1, 1, 2]),
            "directions": choose([(1,), (1,), (-1,), (1, -1)]),
            "read": choose(READS),
            "write": choose(WRITES),
            "weights": choose(WEIGHTS),
            "first": choose(FIRST_STATES),
            "axis": choose([0, 1]),
            "is_free": choose([False, True]),
            "shares_constants": choose([False, True]),
            "work": self._random.choices(WORK, k=self._random.randint(0, 4)),
            "odd_steps": self._random.sample([0, 1, -1], self._random.randint(0, 2)),
            "peeks": choose([0, 0, 2]),
            "shuffles": choose([False, True]),
        } | options
        vars(self).update(self.options)
        self.feeds, self._declared, self._stored, self._nodes, self._made = {}, {}, {}, [], {}
        self.model = self._build()

    def __repr__(self):
        return str(self.options)

    def _build(self):
        passes = [self._pass(way) for way in self.directions]
        made = passes[0][0]
        if len(passes) > 1:
            made = [self._add("Sub", *pair) for pair in zip(made, passes[1][0], strict=True)]
            passes[0] = (made, None)
        outputs = [passes[0][1] or self._written(made), made[-1]]
        inner = [x.output[0] for x in self._nodes if x.op_type in ("Tanh", "Sigmoid", "MatMul")]
        outputs += self._random.sample(inner, self.peeks)
        outputs = [onnx.ValueInfoProto(name=self._add("Identity", x)) for x in outputs]
        stored = [numpy_helper.from_array(x, name) for name, x in self._stored.items()]
        nodes = self._shuffled() if self.shuffles else self._nodes
        graph = helper.make_graph(nodes, "unrolled", list(self._declared.values()), outputs, stored)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])

    def _pass(self, way):
        """The result of each step, in the order of time, and their stack if the steps need one."""
        states, made = [[self._first_state()] * 2 for _ in range(self.layers)], {}
        out = self._zeros(self.steps) if self.write == "read-back" else None
        for count, t in enumerate(range(self.steps)[::way]):
            x = self._entry(t)
            if out and count:
                states[-1][-1] = self._add("Gather", out, self._constant(t - way), axis=self.axis)
            for layer, history in enumerate(states):
                x = self._step(f"{way}_{layer}", t, x, history)
                if count in self.odd_steps or count - self.steps in self.odd_steps:
                    x = self._add("Softsign", x)
                history.append(x)
            made[t] = x
            out = out and self._stored_at(out, t, x, "scatter-elements" if self.axis else "scatter-nd")
        return [made[t] for t in sorted(made)], out

    def _step(self, key, t, x, history):
        add, h = self._add, history[-1]
        y = add("MatMul", x, self._weights(f"{key}_input"))
        if h and (self.first in ("scalar", "row")):
            y = add("MatMul", add("Add", y, h), self._weights(f"{key}_state"))
        elif h:
            y = add("Add", y, add("MatMul", h, self._weights(f"{key}_state")))
        for n, work in enumerate(self.work):
            y = self._work(work, f"{key}_{n}", t, y, history[-2] or y)
        return add("Tanh", y)

    def _work(self, work, key, t, y, earlier):
        add, constant = self._add, self._constant
        match work:
            case "product":
                return add("MatMul", y, self._weights(key))
            case "gate":
                return add("Mul", add("Sigmoid", y), y)
            case "swap":
                return add("Concat", *reversed(add("Split", y, axis=1, count=2)), axis=1)
            case "reshape":
                rows = add("Unsqueeze", add("Gather", add("Shape", y), constant(0)), constant([0]))
                square = add("Reshape", y, add("Concat", rows, constant([2, -1]), axis=0))
                return add("Reshape", add("Transpose", square, perm=[0, 2, 1]), add("Shape", y))
            case "mask":
                lengths = self._fed("lengths", self._rng.integers(0, self.steps, (BATCH, 1)), 0)
                return add("Where", add("Less", constant(t), lengths), y, earlier)
            case "decay":
                return add("Mul", y, constant(np.float32(1 - 1 / (t + 2))))
            case "table":
                table = self._once(key, lambda: self._store(self._floats(self.steps, WIDTH)))
                return add("Add", y, add("Gather", table, constant(t)))
            case "earlier":
                return add("Sub", y, add("Mul", earlier, constant(np.float32(0.5))))
            case "norm":
                return add("Softmax", y)
            case "branch":
                test = self._fed("switch", np.array(self._rng.random() < 0.5), None)
                arms = {name: self._arm(op, y) for name, op in (("then", "Neg"), ("else", "Sin"))}
                return add("If", test, then_branch=arms["then"], else_branch=arms["else"])
        table = self._once(key, lambda: self._store(self._floats(WIDTH, WIDTH)))
        return add("Add", y, add("Gather", table, add("ArgMax", y, axis=1, keepdims=0)))

    def _arm(self, op, x):
        result = helper.make_tensor_value_info(f"{op}_{x}", onnx.TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op, [x], [result.name])], op, [], [result])

    def _entry(self, t):
        add, constant, axis, steps = self._add, self._constant, self.axis, self.steps
        if self.read == "inputs":
            return self._fed(f"x{t}", self._floats(BATCH, WIDTH), 0)
        if self.read == "chunks":
            x = self._fed("x", self._floats(BATCH, steps * WIDTH), 0)
            return add("Slice", x, constant([t * WIDTH]), constant([(t + 1) * WIDTH]), constant([1]))
        whole = self._floats(2 * steps if self.read == "strided" else steps, BATCH, WIDTH)
        x = self._fed("x", np.ascontiguousarray(whole.swapaxes(0, axis)), 1 - axis)
        if self.read == "split":
            part = self._once("split", lambda: add("Split", x, axis=axis, count=steps))[t]
        elif self.read == "slice":
            end = t + 1 if t + 1 < steps else 2**63 - 1
            part = add("Slice", x, constant([t]), constant([end]), constant([axis]))
        else:
            index = {"gather": t, "negative": t - steps, "strided": 2 * t + 1}[self.read]
            return add("Gather", x, constant(index), axis=axis)
        return add("Squeeze", part, constant([axis]))

    def _written(self, made):
        add, axis = self._add, self.axis
        if self.write == "last":
            return made[-1]
        if self.write == "concat":
            return add("Concat", *made, axis=axis)
        if self.write == "stack":
            return add("Concat", *(add("Unsqueeze", x, self._constant([axis])) for x in made), axis=axis)
        if self.write == "growing":
            out = made[0]
            for x in made[1:]:
                out = add("Concat", out, x, axis=axis)
            return out
        if self.write == "list":
            out = add("SequenceEmpty")
            for x in made:
                out = add("SequenceInsert", out, x)
            return add("ConcatFromSequence", out, axis=axis, new_axis=1)
        out = add("Add", self._zeros(self.steps + 3), self._constant(np.float32(7)))
        for t, x in enumerate(made):
            out = self._stored_at(out, t + 1, x, self.write)
        return out

    def _stored_at(self, out, t, x, how):
        add, constant = self._add, self._constant
        slab = add("Unsqueeze", x, constant([self.axis]))
        if how != "scatter-nd":
            return add(
                "ScatterElements", out, add("Expand", constant(t), add("Shape", slab)), slab, axis=self.axis
            )
        if self.axis == 0:
            return add("ScatterND", out, constant([[t]]), slab)
        count = add("Gather", add("Shape", out), constant(0))
        rows = add("Reshape", add("Range", constant(0), count, constant(1)), constant([-1, 1, 1]))
        places = add("Concat", rows, add("Expand", constant(t), add("Shape", rows)), axis=2)
        return add("ScatterND", out, places, slab)

    def _first_state(self):
        if self.first == "fed":
            return self._fed("h", self._floats(BATCH, WIDTH), 0)
        if self.first == "zeros":
            return self._zeros()
        return (
            None if self.first == "none" else self._store(self._floats(*[1, WIDTH] * (self.first == "row")))
        )

    def _zeros(self, steps=None):
        sizes = [self._add("Shape", self._entry(0), end=1), self._constant([WIDTH])]
        sizes[self.axis : self.axis] = [self._constant([steps])] if steps else []
        return self._add("ConstantOfShape", self._add("Concat", *sizes, axis=0))

    def _weights(self, key):
        array = self._once(f"array_{key}", lambda: self._floats(WIDTH, WIDTH) / 3)
        if self.weights == "fed":
            return self._fed(f"w{key}".replace("-", "r"), array, None)
        if self.weights == "copies":
            return self._store(array.copy())
        name = self._once(f"weights_{key}", lambda: self._store(array))
        op = {"identity": "Identity", "transposed": "Transpose"}.get(self.weights)
        return self._add(op, name) if op else name

    def _floats(self, *shape):
        return np.asarray(self._rng.standard_normal(shape), np.float32)

    def _once(self, key, make):
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _fed(self, name, array, batch_axis):
        shape = ["B" if self.is_free and n == batch_axis else size for n, size in enumerate(array.shape)]
        self.feeds.setdefault(name, array)
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        self._declared[name] = helper.make_tensor_value_info(name, dtype, shape)
        return name

    def _store(self, array):
        self._stored[name := f"stored{len(self._stored)}"] = array
        return name

    def _constant(self, value):
        if self.shares_constants:
            return self._once(repr(value), lambda: self._store(np.array(value)))
        return self._add("Constant", value=numpy_helper.from_array(np.array(value)))

    def _add(self, op, *inputs, count=None, **attributes):
        outputs = [f"v{len(self._nodes)}_{n}" for n in range(count or 1)]
        self._nodes.append(helper.make_node(op, inputs, outputs, **attributes))
        return outputs if count else outputs[0]

    def _shuffled(self):
        """Any order in which each node follows those that it reads."""
        times = {}
        for node in self._nodes:
            inner = (y for x in node.attribute for arm in x.g.node for y in arm.input)
            latest = max((times.get(x, 0) for x in (*node.input, *inner)), default=0)
            times.update(dict.fromkeys(node.output, latest + self._random.expovariate(1) ** 3 + 1e-9))
        return sorted(self._nodes, key=lambda node: times[node.output[0]])
