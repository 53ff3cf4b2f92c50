"""Sampling on a grid is right in every mode, inside and outside the image."""

from support.nodes import Case, cases, fed


@cases(
    *(
        Case(
            "GridSample",
            fed("n", 2, "t", 5),
            fed("n", 4, 3, 2),
            mode=mode,
            padding_mode=padding,
            align_corners=(m + n) % 2,
        )
        for m, mode in enumerate(["nearest", "linear", "cubic"])
        for n, padding in enumerate(["zeros", "border", "reflection"])
    ),
    Case("GridSample", fed("n", 2, 3, 4, 5), fed("n", 2, "t", 2, 3)),
)
def test_it_agrees_with_onnx_runtime(case, device):
    case.check(device)
