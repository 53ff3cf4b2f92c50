"""Checks of one op of the Graph API, which follow from its spec."""

import itertools
import zlib
from typing import Literal, get_args, get_origin

import numpy as np
import pytest

import recurro
from recurro.ir.dtype import DType
from recurro.ops import composites  # noqa: F401
from recurro.ops.composite import COMPOSITES

SCALARS = {
    bool: lambda rng: bool(rng.integers(2)),
    int: lambda rng: int(rng.integers(-(1 << 63), 1 << 63) >> rng.integers(64)),
    float: lambda rng: float(rng.choice([rng.normal() * 1e-7, rng.normal(), -0.0, np.inf, np.nan])),
    str: lambda rng: str(rng.choice(["", "forward", "é\n\"'"])),
    DType: lambda rng: str(rng.choice([dtype.value for dtype in DType])),
}
F, I, B, U = "float32", "int32", "bool", "uint8"  # noqa: E741
X, IMAGE, ONE = ((2, 3, 4), F), ((2, 4, 5, 6), F), np.float32(0.5)
LAYER = {"rnn": 1, "gru": 3, "lstm": 4}
#: The operands and attributes of ops that do not take any floats of one shape. A tuple is an input.
EXAMPLES = {
    **{op: ([X, ((1, 5 * n, 4), F), ((1, 5 * n, 5), F)], {}) for op, n in LAYER.items()},
    **{f"{op}_pool": ([IMAGE], {"kernel_shape": (2, 3)}) for op in ("max", "average", "lp")},
    **{op: ([X, ((4,), F)], {}) for op in ("layer_norm", "rms_norm")},
    **{op: ([X, 1], {}) for op in ("cumsum", "cumprod", "gather")},
    **{op: ([X, [[[1]]]], {}) for op in ("gather_elements", "gather_nd")},
    **{op: ([((2, 3), F), ((3, 4), F)], {}) for op in ("matmul", "gemm")},
    **{op: ([IMAGE, ((4, 4, 2, 3), F)], {}) for op in ("convolution", "conv_transpose")},
    "batch_norm": ([X, *[((3,), F)] * 4], {}),
    "bit_shift": ([((2, 3), U), 1], {"direction": "LEFT"}),
    "cast": ([X], {"to": "float16"}),
    "causal_conv": ([X, ((3, 1, 2), F)], {}),
    "col2im": ([((1, 8, 4), F), [3, 3], [2, 2]], {}),
    "compress": ([X, [True, False]], {"axis": 0}),
    "concat": ([X, X], {"axis": 1}),
    "constant_of_shape": ([[2, 3]], {}),
    "conv_integer": ([((1, 2, 4, 4), U), ((3, 2, 2, 2), U)], {}),
    "depth_to_space": ([IMAGE], {"blocksize": 2}),
    "dequantize": ([((2, 3), U), ONE], {}),
    "dft": ([((2, 8, 2), F)], {}),
    "einsum": ([X, X], {"equation": "abc,adc->bda"}),
    "expand": ([X, [2, 1, 1, 1]], {}),
    "eye_like": ([((3, 4), F)], {}),
    "grid_sample": ([IMAGE, ((2, 3, 3, 2), F)], {}),
    "group_norm": ([IMAGE, ((4,), F), ((4,), F)], {"num_groups": 2}),
    "instance_norm": ([X, ((3,), F), ((3,), F)], {}),
    "linear_attention": ([X, X, X], {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear"}),
    "local_response_norm": ([IMAGE], {"size": 3}),
    "matmul_integer": ([((2, 3), U), ((3, 4), U)], {}),
    "max_unpool": ([((1, 1, 2), F), [[[0, 3]]]], {"kernel_shape": (2,), "strides": (2,)}),
    "mean_variance_norm": ([IMAGE], {}),
    "mel_weight_matrix": ([4, 16, 8000, 0.0, 4000.0], {}),
    "nonzero": ([[[1, 0], [2, 3]]], {}),
    "one_hot": ([((2, 3), I), 4, [0.0, 1.0]], {}),
    "pad": ([X, [0, 1, 2, 0, 1, 0]], {}),
    "quantize": ([X, ONE], {}),
    "quantized_conv": ([((1, 2, 4, 4), U), *(Q := [ONE, np.uint8(1)]), ((3, 2, 2, 2), U), *Q, *Q], {}),
    "quantized_matmul": ([((2, 3), U), *Q, ((3, 4), U), *Q, *Q], {}),
    "range": ([1, 9, 2], {}),
    "reshape": ([X, [6, -1]], {}),
    "resize": ([IMAGE, None, None, [2, 4, 7, 9]], {"mode": "linear"}),
    "reverse_sequence": ([X, [2, 1, 2]], {}),
    "scatter_elements": ([X, [[[1]]], ((1, 1, 1), F)], {}),
    "scatter_nd": ([X, [[1]], ((1, 3, 4), F)], {}),
    "slice": ([X, [1], [3], [2]], {}),
    "space_to_depth": ([((1, 2, 4, 6), F)], {"blocksize": 2}),
    "split": ([X], {"outputs": 2}),
    "stft": ([((1, 16, 1), F), 4, None, 8], {}),
    "tensor_scatter": ([X, ((2, 1, 4), F)], {}),
    "tile": ([X, [1, 2, 1]], {}),
    "top_k": ([X, 2], {}),
    "unique": ([[3, 1, 3]], {}),
    "unsqueeze": ([X, [1]], {}),
    "where": ([((2, 3, 4), B), X, X], {}),
}


def drawn(hint, rng):
    if get_origin(hint) is tuple:
        return tuple(drawn(get_args(hint)[0], rng) for _ in range(rng.integers(4)))
    if get_origin(hint) is Literal:
        return get_args(hint)[rng.integers(len(get_args(hint)))]
    return SCALARS[hint](rng) if hint in SCALARS else rng.normal(size=rng.integers(3, size=2))


def applied(g, op, operands, attributes):
    """The node's results, as a tuple."""
    spec = COMPOSITES[op]
    results = getattr(g, spec.title)(*operands, **attributes)
    return results if isinstance(results, tuple) else (results,)


def random_graph(op, rng, **overrides):
    spec = COMPOSITES[op]
    g, uids = recurro.Graph(drawn(str, rng), *(drawn(DType, rng) for _ in range(3))), itertools.count(-1)

    def layout():
        dims = tuple([3, 0, "T", 1 << 12][n] for n in rng.integers(4, size=rng.integers(4)))
        strides = tuple(rng.integers(100, size=len(dims))) if rng.integers(2) else None
        dtype = drawn(DType, rng) if rng.integers(2) else None
        return {"dims": dims, "strides": strides, "dtype": dtype, "name": drawn(str, rng)}

    offsets = g.tensor(next(uids), (4,), dtype="int64")
    operands = []
    for operand in spec.given_operands:
        for _ in range(rng.integers(3) if operand.variadic else 1):
            choices = [
                lambda: g.tensor(next(uids), **layout()),
                lambda: g.tensor(next(uids), **layout(), ragged_offsets=offsets),
                lambda: g.constant(rng.normal(size=(2, 3)).astype(np.float16), name="weights"),
                lambda: [1, 2],
                lambda: None,
            ]
            operands.append(choices[rng.integers(4 + operand.optional)]())
    for place in overrides.pop("without", ()):
        operands[place] = None
    attributes = {
        x.name: None if x.optional and rng.integers(3) == 0 else drawn(x.type, rng)
        for x in spec.attributes.values()
        if x.required or rng.integers(4)
    }
    attributes |= {"outputs": 2} if spec.method.results is ... else {}
    attributes |= {"name": "the node", "compute_dtype": drawn(DType, rng) if rng.integers(2) else None}
    for result in applied(g, op, operands, attributes | overrides):
        g.output(result, next(uids), **layout())
    return g


def fields_of(g):
    """All that a graph holds, with floats as text so that NaN and -0.0 count."""
    numbers = {None: None} | {tensor: n for n, tensor in enumerate(g.tensors)}

    def plain(value):
        return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)

    def body(nodes):
        return [
            (
                (node.op, node.name, node.compute_dtype, type(node.attributes), node.feeds),
                {name: plain(value) for name, value in node.attribute_values.items()},
                [[numbers[x] for x in side] for side in (node.inputs, node.outputs)],
                node.body
                and ([numbers[x] for x in node.body.inputs + node.body.outputs], body(node.body.nodes)),
                node.model
                and (node.model.inputs, node.model.outputs, [x.op for x in node.model.graph.walk()]),
            )
            for node in nodes
        ]

    tensors = [
        (
            x.uid,
            x.name,
            x.dtype,
            x.dims,
            x.strides,
            x.is_virtual,
            numbers[x.ragged_offsets],
            x.declared,
            x.literal,
            plain(x.value),
        )
        for x in g.tensors
    ]
    return g.name, g.io_dtype, g.intermediate_dtype, g.compute_dtype, tensors, body(g.nodes)


@np.errstate(invalid="ignore")
def check_round_trip(op):
    rng = np.random.default_rng(zlib.crc32(op.encode()))
    for _ in range(8):
        g = random_graph(op, rng)
        data = g.to_bytes()
        again = recurro.Graph.from_bytes(data)
        assert fields_of(again) == fields_of(g)
        assert again.to_bytes() == data


def check_refusals(op):
    spec, rng = COMPOSITES[op], np.random.default_rng(0)
    for place, operand in enumerate(spec.given_operands):
        if not (operand.optional or operand.variadic):
            with pytest.raises(recurro.ModelError, match=f"'the node': the input {operand.name} is missing"):
                random_graph(op, rng, without=[place]).validate()
    for name in spec.attributes:
        with pytest.raises(recurro.ModelError, match=f"'the node': attribute {name}: expected"):
            random_graph(op, rng, **{name: object()}).validate()


def example_graph(op, *, padded):
    """With `padded`, every tensor has its axes in reverse order, and a gap after each of them."""
    spec, rng = COMPOSITES[op], np.random.default_rng(0)
    dtype = B if op.startswith("logical") else I if op.startswith("bitwise") else F
    operands, attributes = EXAMPLES.get(
        op, ([((2, 3, 4), dtype) for x in spec.operands if not x.optional], {})
    )
    g, buffers = recurro.Graph(), {}

    def buffer(shape, dtype):
        memory = np.zeros([n + 1 for n in shape] if padded else shape, dtype, "F" if padded else "C")
        array = buffers[len(buffers)] = memory[(*map(slice, shape), ...)]
        return array, {"uid": len(buffers) - 1, "strides": [by // array.itemsize for by in array.strides]}

    def given(shape, dtype):
        array, layout = buffer(shape, dtype)
        array[...] = rng.uniform(0.1, 0.9, shape) if dtype == F else rng.integers(3, size=shape)
        return g.tensor(dims=shape, dtype=dtype, **layout)

    results = applied(g, op, [given(*x) if isinstance(x, tuple) else x for x in operands], attributes)
    for n, result in enumerate(results):
        g.output(result, len(buffers) + n)
    g.validate()
    for result in results:
        result.declared.strides = buffer(result.dims, result.dtype)[1]["strides"]
    return g, buffers, results


def run_example(op, device, *, padded):
    g, buffers, results = example_graph(op, padded=padded)
    g.build(device).execute(buffers)
    return [buffers[result.uid] for result in results]


def check_example(op, device):
    for got, want in zip(
        run_example(op, device, padded=True), run_example(op, "reference", padded=False), strict=True
    ):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=2e-5, atol=2e-5)
