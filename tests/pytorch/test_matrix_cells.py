"""The example cells with heads and matrix states train, export and stream."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
import onnxruntime  # noqa: E402

import recurro.torch  # noqa: E402
from cells import looped  # noqa: E402
from matrix_cells import MATRIX_CELLS  # noqa: E402
from support.torch_cells import assert_all_close, check_cell, doubles  # noqa: E402


def cells(*quick):
    """The others are marked `slow`."""
    marks = {name: () if name in quick else pytest.mark.slow for name in MATRIX_CELLS}
    return pytest.mark.parametrize(
        "kind", [pytest.param(MATRIX_CELLS[x], id=x, marks=marks[x]) for x in marks]
    )


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@cells()
def test_a_cell_has_the_gradients_of_its_loop(kind):
    check_cell(kind(3, 32).double(), doubles(21, 2, 3))


@cells()
def test_an_exported_sequence_runs_in_onnx_runtime_and_in_recurro(kind, tmp_path):
    cell, x, path = kind(3, 32), torch.randn(21, 3, 3), tmp_path / "net.onnx"
    recurro.torch.export(recurro.torch.Recurrent(cell), (x[:4, :2],), path)
    feeds = {"x": x.numpy()}
    got = [onnxruntime.InferenceSession(path).run(["y"], feeds)[0], recurro.compile(path).run(feeds)["y"]]
    assert_all_close(list(map(torch.tensor, got)), [looped(cell, x)[0]] * 2, 1e-5)


@cells("GLA")
def test_an_exported_frame_streams_as_the_loop_runs(kind, tmp_path):
    cell, x, path = kind(3, 8), torch.randn(7, 2, 3), tmp_path / "frame.onnx"
    recurro.torch.export(recurro.torch.Recurrent(cell), (x[:3],), path, streaming=True)
    expected, frames = looped(cell, x)[0], x.numpy()[:, None]
    model = recurro.compile(path, device="reference")
    stream, pool = model.stream(), model.pool(2)
    first = stream.push({"x": frames[0]})["y"]
    ids, state = [pool.open(stream.state), pool.open()], stream.state
    pooled = pool.push(ids, {"x": frames[[1, 0]]})["y"][::-1, 0]
    rest = stream.push_many({"x": frames[1:]})["y"][:, 0]
    (peers,) = onnxruntime.InferenceSession(path).run(["y"], {"x": frames[1], **state})
    got = [torch.tensor(y.copy()) for y in (np.concatenate([first, rest]), pooled, peers)]
    assert_all_close(got, [expected, expected[:2], expected[1:2]], 1e-5)
