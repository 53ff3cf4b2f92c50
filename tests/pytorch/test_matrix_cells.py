"""The example cells with heads and matrix states train, export and stream."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
import onnxruntime  # noqa: E402

import recurro.torch  # noqa: E402
from cells import looped  # noqa: E402
from matrix_cells import MATRIX_CELLS, MLSTM  # noqa: E402
from support.torch_cells import assert_all_close, check_cell, doubles  # noqa: E402

each_cell = pytest.mark.parametrize("kind", MATRIX_CELLS.values(), ids=list(MATRIX_CELLS))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_a_cell_with_three_kinds_of_state_has_the_gradients_of_its_loop():
    check_cell(MLSTM(3, 16, heads=2).double(), doubles(21, 2, 3))


@each_cell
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
