"""External data is read through the links of Hugging Face and Kubernetes, and through no others."""

import os

import numpy as np
import onnx
import pytest

import recurro
from recurro.compiler.export import importing
from recurro.frontends.onnx.files import load
from support.graphs import parse_model

ONES = {"x": np.ones(3, np.float32)}


def saved(folder, scale=2, location="w.bin"):
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    nodes = f"s = Constant <value_float = {scale}.0> () t = Mul(x, s) y = Add(t, w)"
    graph = f"g (float[3] x) => (float[3] y) {{ {nodes} }}"
    model = parse_model(graph, {"w": np.full(3, 10 * scale, np.float32)})
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location=location, size_threshold=0)
    return folder / "m.onnx"


def move(path, target):
    """Leaves a relative link in its place."""
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    path.symlink_to(os.path.relpath(target, path.parent))


def hugging_face(root, subfolder="", location="w.bin", shared=False):
    repository = root / "hub/models--maker--name"
    path = saved(repository / "snapshots/rev" / subfolder, location=location)
    for file, name in ((path, "a1" * 32), (path.parent / location, "b2" * 32)):
        move(file, repository / "blobs" / name)
        if shared:
            move(repository / "blobs" / name, root / "hub/blobs" / name[:2] / name)
    return path


def publish(volume, scale=2, subfolder="", location="w.bin"):
    """Writes a version as the kubelet does."""
    version = volume / f"..2027_01_0{scale}_10_00_00.123"
    saved(version / subfolder, scale, location)
    (volume / "..data_tmp").symlink_to(version.name)
    (volume / "..data_tmp").replace(volume / "..data")
    for entry in version.iterdir():
        if not (volume / entry.name).is_symlink():
            (volume / entry.name).symlink_to(f"..data/{entry.name}")
    return volume / subfolder / "m.onnx"


def result(path):
    return recurro.compile(path, device="reference").run(ONES)["y"][0]


@pytest.mark.parametrize(
    "layout", [hugging_face, lambda root, **how: hugging_face(root, **how, shared=True), publish]
)
@pytest.mark.parametrize("how", [{}, {"subfolder": "onnx/int8"}, {"location": "weights/w.bin"}])
def test_a_linked_layout_loads_and_is_cached(tmp_path, cache, layout, how, monkeypatch):
    (tmp_path / "root").mkdir()
    (tmp_path / "link").symlink_to("root")
    monkeypatch.chdir(tmp_path)
    path = "link" / layout(tmp_path / "root", **how).relative_to(tmp_path / "root")
    assert result(path) == result(load(path)) == 22
    monkeypatch.delattr(importing.CachedImport, "source")
    assert result(path) == 22


def test_an_update_of_the_volume_during_a_load_mixes_no_versions(tmp_path, monkeypatch):
    path, read = publish(tmp_path), importing.read_model_file
    with monkeypatch.context() as patch:
        patch.setattr(importing, "read_model_file", lambda file: (read(file), publish(tmp_path, 3))[0])
        assert result(path) == 22
    assert result(path) == 33


@pytest.mark.parametrize(
    ("layout", "moved", "target"),
    [
        (hugging_face, "hub/*/blobs/b2*", "secret"),
        (hugging_face, "hub/*/blobs/b2*", "hub/blobs/secret"),
        (hugging_face, "hub/*/blobs", "elsewhere/blobs"),
        (hugging_face, "hub/*/snapshots/rev/w.bin", "hub/models--other/blobs/b2"),
        (publish, "..2027*/w.bin", "secret"),
        (publish, "..2027*", "../elsewhere"),
        (saved, "w.bin", "../blobs/b2"),
    ],
)
def test_a_link_from_such_a_layout_to_anywhere_else_is_refused(tmp_path, cache, layout, moved, target):
    path = layout(root := tmp_path / "root")
    assert result(path) == 22
    (file,) = root.glob(moved)
    if file.is_symlink():
        file.resolve().replace(file)
    move(file, root / target)
    assert (path.parent / "w.bin").read_bytes() == np.full(3, 20, np.float32).tobytes()
    with pytest.raises(recurro.ModelError, match=r"'w\.bin' is a link"):
        result(path)
