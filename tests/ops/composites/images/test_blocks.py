"""Blocks move between channels and space in the right order."""

from support.nodes import Case, cases, fed


@cases(
    *(Case("DepthToSpace", fed("n", 8, "t", 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    Case("SpaceToDepth", fed("n", 2, 6, 9), blocksize=3),
    Case("Col2Im", fed("n", 12, 10), [5, 6], [2, 3], strides=[1, 2], dilations=[1, 2], pads=[1, 1, 0, 0]),
)
def test_it_agrees_with_onnx_runtime(case, device):
    case.check(device)
