"""Validation fills in what is unset, and names the tensor or node at fault."""

import dataclasses

import numpy as np
import pytest

import recurro
from recurro import Graph, ModelError, UnsupportedError


def conv_graph(x_dims=(2, 3, 8, 8), x_strides=None, w_dims=(4, 3, 3, 3), output=None, **attributes):
    g = Graph()
    x, w = g.tensor(1, x_dims, x_strides, name="x"), g.tensor(2, w_dims, name="w")
    return g, g.output(g.conv(x, w, name="first", **attributes), **{"uid": 3, "name": "y", **(output or {})})


@pytest.mark.parametrize(
    ("dims", "strides", "want"),
    [
        ((2, 3, 8, 8), None, (144, 36, 6, 1)),
        ((2, 3, 8, 8), (192, 1, 24, 3), (144, 1, 24, 4)),
        ((2, 3, 8, 8), (400, 1, 50, 4), (144, 1, 24, 4)),
        ((2, 3, 8, 8), (0, 1, 24, 3), (144, 1, 24, 4)),
        ((2, 1, 8, 8), (64, 1, 8, 1), (144, 1, 24, 4)),
        ((1, 1, 8, 8), (64, 64, 8, 1), (144, 36, 6, 1)),
    ],
)
def test_unset_strides_follow_the_order_of_the_first_input(dims, strides, want):
    g, y = conv_graph(dims, strides, (4, dims[1], 3, 3))
    assert (y.dims, y.strides, y.dtype) == (None, None, None)
    g.validate()
    assert (y.dims, y.strides, y.dtype) == ((dims[0], 4, 6, 6), want, np.float32)


def test_strides_follow_the_operand_that_the_spec_names_or_else_are_row_major():
    g = Graph()
    x, mask = g.tensor(1, (2, 3), (1, 2)), g.tensor(2, (2, 3), dtype="bool")
    chosen, wider = g.output(g.where(mask, x, 0), 3), g.output(g.unsqueeze(x, [0]), 4)
    g.validate()
    assert (chosen.strides, wider.strides) == ((1, 2), (6, 3, 1))


def test_named_dims_are_inferred_as_expressions():
    g, y = conv_graph(("B", 3, "T", 8))
    g.validate()
    assert (y.dims[:2], y.dims[3], y.strides[2:]) == (("B", 4), 6, (6, 1))
    assert eval(y.dims[2], {"T": 11}) == 9


def test_every_dim_of_a_tensor_of_high_rank_may_be_named():
    g = Graph()
    y = g.output(g.transpose(g.tensor(1, tuple("ABCDEFG"))), 2)
    g.validate()
    assert y.dims == tuple("GFEDCBA")


def test_defaults_apply_to_floats_and_give_way_to_what_is_declared():
    g = Graph(io_dtype="float16", intermediate_dtype="bfloat16")
    x = g.tensor(1, (2, 3))
    usual, own, cast, index = g.exp(x), g.exp(x), g.cast(x, to="float64"), g.arg_max(x)
    own.dtype = "float32"
    outputs = g.output(g.add(usual, own), 2), g.output(g.neg(cast), 3, dtype="float64"), g.output(index, 4)
    g.validate()
    dtypes = [t.dtype.name for t in (x, usual, own, cast, *outputs)]
    assert dtypes == ["float16", "bfloat16", "float32", "float64", "float16", "float64", "int64"]
    assert [t.is_virtual for t in (x, usual, index)] == [False, True, False]


def test_a_node_computes_in_its_own_dtype(device):
    g = Graph(io_dtype="float64")
    x = g.tensor(1, (1,))
    g.output(g.add(x, 1), 2), g.output(g.add(x, 1, compute_dtype="float64"), 3)
    buffers = {uid: np.full(1, 2.0**-40) for uid in (1, 2, 3)}
    g.build(device).execute(buffers)
    assert (buffers[2][0], buffers[3][0]) == (1, 1 + 2.0**-40)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"w_dims": (4, 2, 3, 3)}, r"conv node 'first'.*\[2, 3, 8, 8\].*\[4, 2, 3, 3\]"),
        ({"w_dims": (4, 3, 3)}, "conv node 'first': expected x and w of one rank"),
        ({"stride": (0, 1)}, "conv node 'first': stride: expected 2 values of at least 1"),
        ({"pre_padding": (1,)}, "conv node 'first': pre_padding: expected 2 values"),
        ({"post_padding": (-1, 0)}, "conv node 'first': post_padding"),
        ({"groups": 0}, "conv node 'first': groups"),
        ({"mode": "wrap"}, "conv node 'first': attribute mode: expected one of"),
        ({"x_strides": (1, 2)}, r"tensor 'x' \(uid 1\): expected a stride for each"),
        ({"x_strides": (1, 2, 3, -4)}, "tensor 'x'.*strides"),
        ({"x_dims": (2, 3, -8, 8)}, "tensor 'x'.*dims"),
        ({"x_dims": (1 << 30,) * 4}, "tensor 'x'.*limit"),
        ({"x_dims": None}, "tensor 'x'.*dims are missing"),
        ({"output": {"dims": (2, 4, 8, 8)}}, r"'first': tensor 'y'.*\(2, 4, 8, 8\).*\(2, 4, 6, 6\)"),
        ({"output": {"strides": (1, 1)}}, "tensor 'y'.*a stride for each"),
        ({"output": {"strides": (144, 0, 6, 1)}}, "tensor 'y'.*overlap"),
        ({"output": {"uid": 1}}, "uid 1 is not unique: tensor 'x'.*tensor 'y'"),
        ({"output": {"uid": "y"}}, "tensor 'y'.*integer as its uid"),
    ],
)
def test_a_fault_is_named(arguments, message):
    g, _ = conv_graph(**arguments)
    for attempt in (g.validate, g.build, g.schedules, lambda: recurro.compile(g)):
        with pytest.raises(ModelError, match=message):
            attempt()


def test_a_graph_needs_nodes_and_outputs():
    g = Graph("block")
    x = g.tensor(1, (2,))
    for attempt in (g.validate, g.build, g.to_bytes):
        with pytest.raises(ModelError, match="'block' is empty"):
            attempt()
    g.relu(x)
    with pytest.raises(ModelError, match="'block' has no outputs"):
        g.validate()


def test_a_cycle_and_a_foreign_tensor_are_named():
    g = Graph()
    y = g.output(g.relu(g.tanh(g.tensor(1, (2,)), name="early")), 2, name="y")
    for operand in (y, Graph().tensor(1, (2,), name="y")):
        g.nodes[0].inputs = (operand,)
        with pytest.raises(ModelError, match=r"tanh node 'early': the input x is tensor 'y'.*cycle"):
            g.validate()


@pytest.mark.parametrize("dtype", ["complex64", "floaty", None, 3])
def test_an_unknown_dtype_is_refused(dtype):
    with pytest.raises(ModelError, match="io_dtype: expected one of"):
        Graph(io_dtype=dtype)


def test_a_number_that_an_integer_tensor_cannot_hold_is_refused():
    g = Graph()
    g.output(g.mul(g.tensor(1, (2,), dtype="int32"), 0.5, name="half"), 2)
    with pytest.raises(ModelError, match=r"mul node 'half'.*0\.5.*int32"):
        g.validate()


def test_a_size_that_depends_on_data_or_ties_a_named_dim_is_refused():
    g = Graph()
    g.output(g.nonzero(g.tensor(1, (2,)), name="where"), 2)
    with pytest.raises(UnsupportedError, match=r"'where'.*depends on the data"):
        g.validate()
    with pytest.raises(UnsupportedError, match="'first': it needs the dim 'K' to be a number"):
        conv_graph((1, 3, 99, 99), None, (4, 3, "K", 3))[0].validate()


@pytest.mark.parametrize("count", [-1, 9])
def test_a_scan_cannot_claim_more_sequences_than_it_has_operands(count):
    g = recurro.Graph()
    ys, _ = g.scan(
        lambda x, h: (g.add(x, h),) * 2, g.tensor(uid=1, dims=(5, 2, 3)), g.tensor(uid=2, dims=(2, 3))
    )
    g.output(ys, uid=3)
    (scan,) = g.nodes
    scan.attributes = dataclasses.replace(scan.attributes, sequences=count)
    with pytest.raises(recurro.ModelError, match=f"cannot have {count} sequences"):
        g.validate()
