"""Gathers and scatters reach the right places, and refuse those outside."""

import numpy as np
import pytest

import recurro
from support.compare import kernel_kinds
from support.nodes import Case, cases, exactly, fed, integers, refusals

BOX = np.moveaxis(np.mgrid[1:3, 2:5], 0, -1)


@cases(
    Case("GatherElements", fed("n", "t", 4), integers(-5, "t", "n", 6, 3), axis=1),
    Case("GatherND", fed("t", 4, 3), integers(-4, 4, "n", 5, 2)),
    Case("GatherND", fed("n", "t", 3), integers(0, "t", "n", 5, 1), batch_dims=1),
    *(
        Case("ScatterElements", fed("n", "t"), integers(-3, 3, "n", 5), fed("n", 5), axis=1, reduction=how)
        for how in ("add", "mul", "min", "max")
    ),
    Case("ScatterND", fed("t", 3), integers(-3, 3, 5, 1), fed(5, 3), reduction="add"),
    Case("ScatterND", fed(4, 6, "t"), BOX, fed(2, 3, "t")),
    Case("ScatterND", fed(4, 6, "t"), BOX[:, [0, 2]], fed(2, 2, "t")),
    Case("ScatterND", fed(4, 6), BOX.swapaxes(0, 1), fed(3, 2)),
    Case("ScatterND", fed(4, 6), BOX - 3, fed(2, 3)),
    Case("TensorScatter", fed("n", "t", 2), fed("n", 3, 2), integers(0, 8, "n"), opset=24),
    Case("TensorScatter", fed("n", "t", 2), fed("n", 3, 2), integers(9, 30, "n"), mode="circular", opset=24),
    Case("ReverseSequence", fed("t", "n", 2), integers(1, "t", "n")),
    Case("ReverseSequence", fed("n", "t"), integers(1, "t", "n"), batch_axis=0, time_axis=1),
)
def test_it_agrees_with_onnx_runtime(case, device):
    case.check(device)


def test_an_assignment_to_a_slice_needs_no_scatter_kernel(native_device):
    case = Case("ScatterND", fed(4, 6, 5), BOX, fed(2, 3, 5))
    model = recurro.compile(case.model(), device=native_device)
    model.run(case.feeds({}))
    assert set(kernel_kinds(model)) == {"map"}


@refusals(
    (Case("GatherElements", fed(3), exactly([3], "int64")), "from -3 to 2, got 3"),
    (Case("GatherND", fed(3), exactly([[-4]], "int64")), "from -3 to 2, got -4"),
    (Case("ScatterND", fed(3), exactly([[3]], "int64"), fed(1)), "from -3 to 2, got 3"),
    (Case("ScatterND", fed(3), np.array([[2], [3]]), fed(2)), "from -3 to 2, got 3"),
    (Case("ReverseSequence", fed(3, 1), exactly([4], "int64")), "sequence_lens"),
)
def test_an_index_out_of_range_is_an_input_error(case, words, device):
    with pytest.raises(recurro.InputError, match=words):
        case.run(device)
