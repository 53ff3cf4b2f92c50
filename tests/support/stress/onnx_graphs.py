"""Random ONNX models. A node is proposed loosely, and kept if ONNX Runtime gives tame values for it."""

from typing import NamedTuple

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as peer_errors

SIZES = (0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 5, 6, 7, 8, 8, 9, 12, 16, 17, 24, 33)
OPSET = 21
REFUSALS = tuple(x for x in vars(peer_errors).values() if isinstance(x, type) and issubclass(x, Exception))


class Tensor(NamedTuple):
    """`values` has its elements in each call. If it is `exact`, no rounding has touched them, so that it may
    be compared, sorted or truncated."""

    name: str
    values: list
    exact: bool

    @property
    def shape(self):
        """With None for a size that differs between the calls."""
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self.shapes, strict=True)]

    @property
    def shapes(self):
        return [x.shape for x in self.values]

    @property
    def rank(self):
        return self.values[0].ndim

    @property
    def dtype(self):
        return self.values[0].dtype


def random_model(seed):
    """A model, and the feeds of its calls. If there are several, some sizes differ between them."""
    draft = _Draft(seed)
    return draft.model(), [{x.name: x.values[n] for x in draft.inputs} for n in range(draft.calls)]


def peer_outputs(model, calls):
    """ONNX Runtime's outputs for each call, or None if it refuses any."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
        return [session.run(None, feeds) for feeds in calls]
    except REFUSALS:
        return None


def model_of(nodes, inputs, outputs, stored):
    graph = helper.make_graph(
        nodes, "g", inputs, list(map(helper.make_empty_tensor_value_info, outputs)), stored
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])


def declared(x):
    return helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)


class _Draft:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.calls = self.pick([1, 1, 1, 2, 3])
        self.inputs, self.stored, self.nodes, self.count = [], [], [], 0
        shape = [self.pick(SIZES) for _ in range(self.pick([0, 1, 2, 2, 3, 3, 3, 4, 4]))]
        shape = [n if np.prod(shape[:place]) < 200 else min(n, 3) for place, n in enumerate(shape)]
        varies = [self.rng.random() < 0.5 for _ in shape]
        later = (
            [self.pick(SIZES[:-3]) if v else n for n, v in zip(shape, varies, strict=True)]
            for _ in range(self.calls - 1)
        )
        dtype = self.pick(["float32"] * 9 + ["float64", "int32", "int64"])
        self.tensors = [self.operand([shape, *later], dtype, fed=True)]
        moves, wanted = (
            [getattr(self, name) for name in dir(self) if name.startswith("add_")],
            self.rng.integers(3, 11),
        )
        for _ in range(40):
            x = self.tensors[-1] if self.rng.random() < 0.75 else self.pick(self.tensors)
            if len(self.tensors) < wanted and (y := self.pick(moves)(x)) is not None:
                self.tensors.append(y)

    def model(self):
        last = self.node("Identity", self.tensors[-1]) if len(self.tensors) == 1 else self.tensors[-1]
        outputs = [x.name for x in self.tensors[1:-1] if self.rng.random() < 0.25] + [last.name]
        return model_of(self.nodes, list(map(declared, self.inputs)), outputs, self.stored)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def axis(self, x):
        return int(self.rng.integers(-x.rank, x.rank)) if x.rank else 0

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def operand(self, shapes, dtype, scale=1.0, fed=False):
        """Multiples of a quarter, unless it is scaled."""
        is_float = np.dtype(dtype).kind == "f"
        arrays = [self.rng.integers(-8, 9, shape) * (scale / 4 if is_float else 1) for shape in shapes]
        return self.given([np.asarray(x).astype(dtype) for x in arrays], scale == 1, fed)

    def weights(self, x, *shape):
        return self.operand([shape] * self.calls, x.dtype, scale=max(np.prod(shape[1:] or shape), 4) ** -0.5)

    def given(self, arrays, exact=True, fed=False):
        if fed or len({x.shape for x in arrays}) > 1 or self.rng.random() < 0.2:
            self.inputs.append(Tensor(self.name(), arrays, exact))
            return self.inputs[-1]
        return self.constant(arrays[0])._replace(exact=exact)

    def constant(self, value, dtype=None):
        array = np.asarray(value, dtype)
        self.stored.append(numpy_helper.from_array(array, self.name()))
        return Tensor(self.stored[-1].name, [array] * self.calls, True)

    def ints(self, values):
        return self.constant(values, np.int64)

    def indices(self, x, axis, shapes):
        sizes = [shape[axis] for shape in x.shapes]
        if min(sizes):
            return self.given([self.rng.integers(-min(sizes), min(sizes), shape) for shape in shapes])
        return False

    def node(self, op, *operands, exact=True, outputs=1, captured=(), **attributes):
        """One of its results, or None. An operand that is None has failed, and one that is "" is absent."""
        if not all(x or x == "" for x in operands):
            return None
        names = [self.name() for _ in range(outputs)]
        node = helper.make_node(op, [x and x.name for x in operands], names, **attributes)
        used = {x.name: x for x in (*operands, *captured) if x}
        calls = [{name: x.values[n] for name, x in used.items()} for n in range(self.calls)]
        results = peer_outputs(model_of([node], list(map(declared, used.values())), names, []), calls)
        chosen = self.rng.integers(outputs)
        values = [call[chosen] for call in results or ()]
        if not values or len({y.ndim for y in values}) > 1 or not all(map(_is_tame, values)):
            return None
        self.nodes.append(node)
        is_exact = (
            exact and all(x.exact for x in used.values()) and all((y * 64 % 1 == 0).all() for y in values)
        )
        return Tensor(names[chosen], values, is_exact or values[0].dtype.kind != "f")

    def partner(self, x):
        """Something that broadcasts with `x`."""
        alike = [y for y in self.tensors if y.dtype == x.dtype and y.shapes == x.shapes]
        if self.rng.random() < 0.4:
            return self.pick(alike or [x])
        kept, start = self.rng.random(x.rank) < 0.6, self.pick([0, 0, self.rng.integers(x.rank + 1)])
        return self.operand([np.where(kept, shape, 1).astype(int)[start:] for shape in x.shapes], x.dtype)

    def add_smooth(self, x):
        op = self.pick(
            ["Tanh", "Sigmoid", "Softplus", "Erf", "Sin", "Elu", "HardSigmoid", "Gelu", "Softsign"]
        )
        return self.node(op, x, exact=False)

    def add_piecewise(self, x):
        op = self.pick(["Relu", "Abs", "Neg", "Identity", *["Floor", "Sign", "Round"] * x.exact])
        return self.node(op, x)

    def add_clip(self, x):
        return self.node("Clip", x, self.pick(["", self.constant(-1, x.dtype)]), self.constant(1, x.dtype))

    def add_binary(self, x):
        operands = [x, self.partner(x)][:: self.pick([1, -1])]
        return self.node(self.pick(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"]), *operands)

    add_another_binary = add_binary

    def add_quotient(self, x):
        divisor = self.node("Add", self.node("Abs", self.partner(x)), self.constant(1, x.dtype))
        return self.node("Div" if x.dtype.kind == "f" else self.pick(["Div", "Mod"]), x, divisor, exact=False)

    def add_where(self, x):
        other = self.partner(x)
        if not (x.exact and other.exact):
            return self.node("Where", self.operand(other.shapes, bool), x, other)
        condition = self.node(self.pick(["Less", "Equal", "GreaterOrEqual"]), x, other)
        return self.node("Where", condition, self.partner(x), x)

    def add_cast(self, x):
        kinds = [TensorProto.FLOAT] + [TensorProto.INT32, TensorProto.INT64, TensorProto.DOUBLE] * x.exact
        return self.node("Cast", x, to=self.pick(kinds))

    def add_transpose(self, x):
        return self.node("Transpose", x, perm=self.rng.permutation(x.rank).tolist()) if x.rank else None

    def add_reshape(self, x):
        kept = self.rng.integers(x.rank + 1)
        tail = self.pick([[-1], [-1, 2], [2, -1], [3, -1], [-1, 4], [1, -1], [-1, 1]])
        return self.node("Reshape", x, self.ints([0] * kept + tail))

    def add_reshape_by_shape(self, x):
        order = self.ints(self.rng.permutation(x.rank))
        return self.node("Reshape", x, self.node("Gather", self.node("Shape", x), order), allowzero=1)

    def add_axis(self, x):
        ones = [n for n, size in enumerate(x.shape) if size == 1]
        if ones and self.rng.random() < 0.6:
            return self.node("Squeeze", x, self.ints([self.pick(ones)]))
        return self.node("Unsqueeze", x, self.ints([self.axis(x)]))

    def add_expand(self, x):
        if self.rng.random() < 0.5:
            return self.node("Tile", x, self.ints([self.pick([1, 1, 2, 3]) for _ in x.shape]))
        return self.node(
            "Expand", x, self.ints([self.pick([1, 2, 5]) if n == 1 else 1 for n in [1, *x.shape]])
        )

    def add_slice(self, x):
        step = self.pick([1, 1, 1, 2, 3, -1, -2])
        ends = [self.pick([0, 0, 1, 2, -3, -100]), self.pick([100, 100, -1, -2, 4])][:: 1 if step > 0 else -1]
        return self.node("Slice", x, *(self.ints([n]) for n in (*ends, self.axis(x), step)))

    def add_split(self, x):
        count = self.pick([2, 3])
        return self.node("Split", x, outputs=count, num_outputs=count, axis=self.axis(x))

    def add_concat(self, x):
        if not x.rank:
            return None
        axis, size = self.axis(x) % x.rank, self.pick(SIZES[:12])
        other = self.operand([(*shape[:axis], size, *shape[axis + 1 :]) for shape in x.shapes], x.dtype)
        alike = [y for y in self.tensors if y.dtype == x.dtype and y.shapes == x.shapes]
        parts = [x, *(self.pick([other, self.pick(alike)]) for _ in range(self.pick([1, 1, 2, 4])))]
        return self.node("Concat", *parts[:: self.pick([1, -1])], axis=axis)

    def add_pad(self, x):
        mode = self.pick(["constant", "constant", "edge", "reflect", "wrap"])
        least = min((n for shape in x.shapes for n in shape), default=0)
        amounts = [0, 0, 1, 2, *[-1] * (mode == "constant" and least > 1)]
        if x.rank and least > (0 if mode in ("constant", "edge") else 2):
            pads = self.ints([self.pick(amounts) for _ in range(2 * x.rank)])
            return self.node("Pad", x, pads, self.constant(1, x.dtype), mode=mode)
        return None

    def add_reduce(self, x):
        op = self.pick(
            ["Sum", "Sum", "Max", "Min", "SumSquare", "L1", *["Mean", "LogSumExp"] * (x.dtype.kind == "f")]
        )
        axes = sorted({self.axis(x) % x.rank for _ in range(2)}) if x.rank else []
        if op not in ("Sum", "L1", "SumSquare") and not all(y.size for y in x.values):
            return None
        return self.node(
            f"Reduce{op}",
            x,
            self.ints(axes),
            keepdims=self.pick([0, 1]),
            exact=op not in ("Mean", "LogSumExp"),
        )

    def add_softmax(self, x):
        return self.node(self.pick(["Softmax", "LogSoftmax"]), x, axis=self.axis(x), exact=False)

    def add_norm(self, x):
        if not x.rank or not x.shape[-1]:
            return None
        scale, bias = (self.weights(x, x.shape[-1]) for _ in range(2))
        return self.node("LayerNormalization", x, scale, bias, epsilon=0.5, exact=False)

    def add_cumulative(self, x):
        flags = {"exclusive": self.pick([0, 1]), "reverse": self.pick([0, 1])}
        return self.node("CumSum", x, self.ints(self.axis(x)), **flags)

    def add_order(self, x):
        if not (x.exact and x.rank and all(y.size for y in x.values)):
            return None
        if self.rng.random() < 0.5:
            return self.node(
                self.pick(["ArgMax", "ArgMin"]), x, axis=self.axis(x), select_last_index=self.pick([0, 1])
            )
        return self.node(
            "TopK",
            x,
            self.ints([self.pick([1, 2, 3])]),
            outputs=2,
            axis=self.axis(x),
            largest=self.pick([0, 1]),
        )

    def add_gather(self, x):
        if not x.rank:
            return None
        axis, shape = self.axis(x), self.pick([(), (1,), (3,), (9,), (2, 2), (0,)])
        return self.node("Gather", x, self.indices(x, axis, [shape] * self.calls), axis=axis)

    def add_elements(self, x):
        if not x.rank:
            return None
        axis = self.axis(x)
        indices = self.indices(x, axis, x.shapes)
        if self.rng.random() < 0.5:
            return self.node("GatherElements", x, indices, axis=axis)
        return self.node("ScatterElements", x, indices, x, axis=axis, reduction=self.pick(["add", "max"]))

    def add_selection(self, x):
        if not (x.exact and x.rank):
            return None
        flat = self.node("Reshape", x, self.ints([-1]))
        return self.node("Compress", flat, self.node("Less", flat, self.constant(0, x.dtype)))

    def add_matmul(self, x):
        if not x.rank or not all(y.size for y in x.values):
            return None
        width, batched = self.pick(SIZES[1:]), self.rng.random() < 0.3
        shapes = [(*shape[:-2] * batched, shape[-1], width) for shape in x.shapes]
        return self.node("MatMul", x, self.operand(shapes, x.dtype, scale=0.3), exact=False)

    add_another_matmul = add_matmul

    def add_gemm(self, x):
        if x.rank != 2 or not x.shape[0]:
            return None
        width = self.pick(SIZES[1:])
        operands = self.weights(x, width, x.shape[0]), self.weights(x, width)
        return self.node("Gemm", x, *operands, transA=1, transB=1, alpha=0.5, beta=2.0, exact=False)

    def window(self, x):
        """The attributes of a window that fits in every call, or None."""
        space = range(x.rank - 2)
        taps, strides, dilations = (
            [self.pick(n) for _ in space] for n in ((1, 2, 3, 3), (1, 1, 2), (1, 1, 2))
        )
        pads = [int(self.rng.integers(n)) for n in taps * 2]
        reach = (np.array(taps) - 1) * dilations + 1
        if x.rank in (3, 4) and all(np.prod(shape) and (shape[2:] >= reach).all() for shape in x.shapes):
            return {"kernel_shape": taps, "strides": strides, "dilations": dilations, "pads": pads}
        return None

    def add_conv(self, x):
        if not ((window := self.window(x)) and (channels := x.shape[1])):
            return None
        groups = self.pick([n for n in (1, 1, 2, channels) if channels % n == 0])
        width = self.pick([1, 2, 8, 19])
        op, shape = self.pick(
            [("Conv", (groups * width, channels // groups))] * 3 + [("ConvTranspose", (channels, width))]
        )
        operands = self.weights(x, *shape, *window["kernel_shape"]), self.weights(x, groups * width)
        return self.node(op, x, *operands, group=groups, exact=False, **window)

    add_another_conv = add_conv

    def add_pool(self, x):
        window = self.window(x)
        return window and self.node(self.pick(["MaxPool", "AveragePool"]), x, exact=False, **window)

    def add_layer(self, x):
        if x.rank != 3 or not x.shape[2] or not all(y.size for y in x.values):
            return None
        (op, gates), hidden = self.pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)]), self.pick(SIZES[1:])
        direction = self.pick(["forward", "reverse", "bidirectional"])
        rows = (1 + (direction == "bidirectional"), gates * hidden)
        operands = [
            self.weights(x, *rows, x.shape[2]),
            self.weights(x, *rows, hidden),
            self.weights(x, rows[0], 2 * rows[1]),
        ]
        if self.rng.random() < 0.4:
            lengths = [self.rng.integers(shape[0], size=shape[1], dtype=np.int32) + 1 for shape in x.shapes]
            operands.append(self.given(lengths, fed=True))
        own = {"linear_before_reset": self.pick([0, 1])} if op == "GRU" else {}
        return self.node(
            op, x, *operands, outputs=2, exact=False, hidden_size=hidden, direction=direction, **own
        )

    def cell(self, state, row, inputs, before=(), heads=()):
        """A body that takes a state and a row to the next state, twice."""
        names = [self.name() for _ in range(4)]
        op, stored = self.pick(["Neg", "Softmax", "MatMul"] if row.ndim else ["Neg"]), []
        if op == "MatMul":
            weights = self.rng.normal(size=row.shape[-1:] * 2) * 0.5 * row.shape[-1] ** -0.5
            stored = [numpy_helper.from_array(weights.astype(row.dtype), self.name())]
        nodes = [
            *before,
            helper.make_node(op, [state, *(w.name for w in stored)], names[:1]),
            helper.make_node(self.pick(["Add", "Mul", "Max"]), [names[0], f"{state}_row"], names[1:2]),
            helper.make_node("Tanh", names[1:2], names[2:3]),
            helper.make_node("Identity", [self.pick([state, *names[:3]])], names[3:4]),
        ]
        return helper.make_graph(
            nodes,
            "body",
            inputs,
            list(map(helper.make_empty_tensor_value_info, [*heads, *names[2:4]])),
            stored,
        )

    def add_loop(self, x):
        if not (
            x.rank and x.dtype.kind == "f" and None not in x.shape[1:][-1:] and all(y.size for y in x.values)
        ):
            return None
        first, state = self.operand([shape[1:] for shape in x.shapes], x.dtype), self.name()
        inputs, row = (
            [declared(first._replace(name=name)) for name in (state, f"{state}_row")],
            x.values[0][0],
        )
        if self.rng.random() < 0.5:
            directions = {f"scan_{side}_directions": [self.pick([0, 1])] for side in ("input", "output")}
            body = self.cell(state, row, inputs)
            return self.node(
                "Scan", first, x, outputs=2, exact=False, body=body, num_scan_inputs=1, **directions
            )
        step, going, again = (self.name() for _ in range(3))
        scalars = [
            helper.make_tensor_value_info(*pair, [])
            for pair in ((step, TensorProto.INT64), (going, TensorProto.BOOL))
        ]
        before = [
            helper.make_node("Gather", [x.name, step], [f"{state}_row"]),
            helper.make_node("Identity", [going], [again]),
        ]
        trips = self.node("Gather", self.node("Shape", x), self.ints(0))
        body = self.cell(state, row, [*scalars, inputs[0]], before, [again])
        return self.node(
            "Loop", trips, self.constant(True), first, outputs=2, exact=False, captured=[x], body=body
        )

    def add_branch(self, x):
        def arm():
            node = helper.make_node(
                self.pick(["Neg", "Abs", "Identity", "Transpose"]), [x.name], [self.name()]
            )
            return helper.make_graph([node], "arm", [], [helper.make_empty_tensor_value_info(node.output[0])])

        condition = self.given(
            [np.array(self.rng.random() < 0.5) for _ in range(self.calls)], fed=self.rng.random() < 0.7
        )
        return self.node("If", condition, captured=[x], then_branch=arm(), else_branch=arm())


def _is_tame(array):
    return array.size < 20_000 and array.ndim < 7 and bool((np.abs(array.astype(float)) < 100).all())
