"""Sorting ops break ties by position."""

import pytest

import recurro
from support.nodes import Case, cases, exactly, fed, integers


@cases(
    Case("TopK", integers(0, 4, "n", "t", dtype="float32"), [5], outputs=2),
    Case("TopK", integers(0, 4, "t", 3), exactly([4], "int64"), axis=0, largest=0, outputs=2),
    Case("TopK", fed("t"), k=2, outputs=2, opset=9),
    Case("Unique", integers(0, 9, "n", "t"), outputs=4),
    Case("Unique", integers(0, 9, "t", dtype="float32"), sorted=0, outputs=4),
    Case("Unique", integers(0, 2, 3, "t"), axis=1, outputs=4),
)
def test_it_agrees_with_onnx_runtime(case, device):
    case.check(device)


def test_more_elements_than_there_are_cannot_be_chosen():
    with pytest.raises(recurro.ModelError, match="k is"):
        Case("TopK", fed(3), [4], outputs=2).run("reference")
