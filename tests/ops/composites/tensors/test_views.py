"""The views agree with NumPy for every size that their guards let through."""

import itertools

import numpy as np
import pytest

from recurro.errors import InputError, ModelError
from support.graphs import parse_model
from support.variants import Variant, floats

FAR = np.iinfo(np.int64).max


def unary(node, *, opset=19, **constants):
    return parse_model(f"g (float[n, 3] x) => (float[] y) {{ y = {node} }}", constants, opset=opset)


def assert_right_wherever_accepted(model, oracle, sizes=(0, 1, 2, 4, 9)):
    for traced in sizes:
        variant = Variant(model, floats(traced, 3))
        for x in (floats(size, 3) for size in {traced, *range(12)}):
            if len(x) == traced or variant.accepts(x):
                variant.assert_gives([x], [oracle(x)])


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_a_slice_clamps_its_bounds(step):
    for start, end in itertools.product([0, 2, -1, -3, FAR], [0, 5, -2, FAR, -FAR]):
        model = unary("Slice(x, a, b, axis, by)", a=[start], b=[end], axis=[0], by=[step])

        def oracle(x, start=start, end=end):
            # Unlike NumPy, ONNX moves a backward slice that starts before the front to the first element.
            return x[max(start, -len(x)) : end : step]

        assert_right_wherever_accepted(model, oracle)


def test_a_slice_to_the_end_suits_every_length():
    variant = Variant(unary("Slice(x, a, b)", a=[1], b=[FAR]), floats(5, 3))
    assert variant.signature.guards == ()


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize(("before", "after"), [(1, 2), (0, 3), (11, 7)])
def test_padding_may_be_longer_than_the_axis(mode, before, after):
    model = unary(f'Pad<mode="{mode}">(x, pads)', pads=[before, 0, after, 1])
    assert_right_wherever_accepted(model, lambda x: np.pad(x, [(before, after), (0, 1)], mode), (1, 2, 4, 9))


def test_negative_padding_may_remove_more_than_the_axis_holds():
    model = unary("Pad(x, pads, value)", pads=[-4, 0, 5, 0], value=np.float32(7))
    assert_right_wherever_accepted(model, lambda x: np.pad(x, [(0, 5), (0, 0)], constant_values=7)[4:])


def test_the_padding_value_may_be_data():
    model = parse_model("g (float[n] x, float v) => (float[] y) { y = Pad(x, pads, v) }", {"pads": [1, 2]})
    x, value = floats(4), np.array(3, np.float32)
    Variant(model, x, value).assert_gives([x, value], [np.pad(x, (1, 2), constant_values=3)])


@pytest.mark.parametrize(
    ("indices", "is_view"),
    [
        (-1, True),
        ([3, 1], True),
        ([[0, 1], [2, 3]], True),
        ([-1, 0], False),
        ([0, 1, 3], False),
        ([1, 1], False),
    ],
)
def test_a_gather_of_evenly_spaced_indices_is_a_slice(indices, is_view):
    model = unary("Gather(x, i)", i=indices)
    assert ("gather" not in Variant(model, floats(5, 3)).ops) == is_view
    for size in (4, 9):
        Variant(model, floats(5, 3)).assert_gives([floats(size, 3)], [floats(size, 3)[np.array(indices)]])


def test_a_constant_index_out_of_range_is_a_fault():
    x = floats(2, 3)
    with pytest.raises(InputError, match="indices: expected values from -2 to 1, got 2"):
        Variant(unary("Gather(x, i)", i=2), x).run(x)


@pytest.mark.parametrize(
    ("node", "constants", "oracle"),
    [
        ("Reshape(x, s)", {"s": [0, 1, -1]}, lambda x: x[:, None]),
        ("Reshape(x, s)", {"s": [3, -1]}, lambda x: x.reshape(3, len(x))),
        ("Flatten<axis=2>(x)", {}, lambda x: x.reshape(x.size, 1)),
        ("Squeeze(x)", {}, np.squeeze),
        ("Unsqueeze(x, a)", {"a": [-1, 0]}, lambda x: x[None, ..., None]),
        ("Transpose(x)", {}, np.transpose),
        ("Tile(x, r)", {"r": [2, 3]}, lambda x: np.tile(x, (2, 3))),
        ("Expand(x, s)", {"s": [2, 1, 1]}, lambda x: np.stack([x, x])),
        ("Concat<axis=-2>(x, x)", {}, lambda x: np.concatenate([x, x])),
    ],
)
def test_a_view_suits_any_length(node, constants, oracle):
    assert_right_wherever_accepted(unary(node, **constants), oracle)


def test_an_uneven_split_has_a_short_last_part():
    model = parse_model(
        "g (float[n] x) => (float[] a, float[] b) { a, b = Split<num_outputs=2>(x) }", opset=18
    )
    variant = Variant(model, floats(5))
    for x in (floats(5), floats(8), floats(9)):
        variant.assert_gives([x], np.array_split(x, 2))


@pytest.mark.parametrize(
    ("node", "constants", "cause"),
    [
        ("Reshape(x, s)", {"s": [-1, -1]}, "cannot be reshaped"),
        ("Reshape(x, s)", {"s": [-1, 5]}, r"\[4, 3\] cannot be reshaped to \[-1, 5\]"),
        ("Squeeze(x, a)", {"a": [1]}, "its size is not 1"),
        ("Unsqueeze(x, a)", {"a": [0, -4]}, "one axis twice"),
        ("Slice(x, z, z, z, z)", {"z": [0]}, "no step may be 0"),
        ("Expand(x, s)", {"s": [-1, 3]}, "no negative size"),
        ("Pad(x, p)", {"p": [1, 1]}, "expected 4 amounts"),
        ("Pad(x, p)", {"p": [-5, 0, 0, 0]}, "outside axis 0"),
    ],
)
def test_a_view_that_does_not_fit_is_refused(node, constants, cause):
    model = parse_model(f"g (float[4, 3] x) => (float[] y) {{ y = {node} }}", constants)
    with pytest.raises(ModelError, match=cause):
        Variant(model, floats(4, 3))
