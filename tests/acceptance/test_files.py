"""A file as people really have it gives the clean result, or a message that names what it is."""

import gzip
import io
import json
import pickle
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest

import recurro
from recurro.cli import main
from support.graphs import parse_model

X = np.arange(6, dtype=np.float32).reshape(2, 3)
MODEL = "g (float[2, 3] x, int32 n) => (float[] y) { s = Cast <to = 1> (n) z = Mul(x, s) y = Add(z, w) }"


@pytest.fixture
def folder(tmp_path):
    """It holds a model with external data."""
    folder = tmp_path / "mes modèles (neu) 模型"
    folder.mkdir()
    external = {"save_as_external_data": True, "location": "poids é.bin", "size_threshold": 0}
    onnx.save(parse_model(MODEL, {"w": X}), folder / "détecteur vocal.onnx", **external)
    return folder


def command(*arguments):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    return exit.value.code


def test_spaces_and_accents_work_in_models_plans_and_the_cache(folder, monkeypatch):
    monkeypatch.setenv("RECURRO_CACHE", str(folder / "mémoire cache"))
    feeds = {"x": X, "n": np.int32(2)}
    for _ in range(2):
        model = recurro.compile(folder / "détecteur vocal.onnx")
        np.testing.assert_array_equal(model.run(feeds)["y"], 3 * X)
    model.save(folder / "prêt à porter.rcr")
    np.testing.assert_array_equal(
        recurro.load(folder / "prêt à porter.rcr", trusted=True).run(feeds)["y"], 3 * X
    )


@pytest.mark.parametrize(
    ("put", "words"),
    [
        (lambda path, real: None, "is missing: it must lie beside the model"),
        (lambda path, real: path.symlink_to(real), "is a link.*cp -rL"),
        (lambda path, real: path.write_text("version https://git-lfs"), "git lfs pull"),
    ],
)
def test_weights_that_are_not_beside_the_model_are_named_with_the_remedy(folder, put, words):
    put(folder / "poids é.bin", (folder / "poids é.bin").rename(folder / "blob"))
    with pytest.raises(recurro.ModelError, match=f"'poids é.bin' .*{words}"):
        recurro.compile(folder / "détecteur vocal.onnx")


def test_inputs_saved_in_another_form_are_refused_with_the_remedy(folder, capsys):
    np.save(folder / "x.npy", X)
    np.savez(folder / "dict.npz", {"x": X})
    for name in ("x.npy", "dict.npz"):
        assert command("run", folder / "détecteur vocal.onnx", "--inputs", folder / name) == 2
        assert "NAME=array" in capsys.readouterr().err


def test_a_private_plan_stays_private_when_it_is_saved_again(folder):
    (folder / "net.rcr").touch(0o600)
    recurro.compile(folder / "détecteur vocal.onnx").save(folder / "net.rcr")
    assert (folder / "net.rcr").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "x", [X.astype("f8"), np.asfortranarray(X), X.astype(">f4"), X.astype(">f8").T.copy().T]
)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_inputs_may_be_saved_in_numpys_defaults_in_any_order_and_read_only(folder, x, save):
    save(folder / "entrées.npz", x=x, n=2)
    (folder / "entrées.npz").chmod(0o444)
    flags = ("--inputs", folder / "entrées.npz", "--device", "reference", "-o", folder / "out.npz")
    assert command("run", folder / "détecteur vocal.onnx", *flags) == 0
    np.testing.assert_array_equal(np.load(folder / "out.npz")["y"], 3 * X, strict=True)


@pytest.mark.parametrize(
    ("x", "n", "words"), [(X, 2**40, "'n' is int32"), (X.astype("f8") * 1e300, 2, "'x' is float32")]
)
def test_inputs_that_their_dtype_cannot_hold_are_refused(folder, capsys, x, n, words):
    np.savez(folder / "in.npz", x=x, n=n)
    assert command("run", folder / "détecteur vocal.onnx", "--inputs", folder / "in.npz") == 2
    assert words in capsys.readouterr().err


def test_a_float64_feed_is_refused_with_the_remedy(folder):
    with pytest.raises(recurro.InputError, match=r"expected dtype float32, got float64.*astype"):
        recurro.compile(folder / "détecteur vocal.onnx").run({"x": X.astype("f8"), "n": np.int32(2)})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_placement_may_be_saved_on_windows(tmp_path, encoding):
    model = parse_model("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")
    model.graph.node[0].name = "négation"
    text = json.dumps({"nodes": [{"name": "négation", "engine": "reference"}]}, indent=2, ensure_ascii=False)
    (tmp_path / "placement.json").write_text(text, encoding, newline="\r\n")
    if encoding == "cp1252":
        with pytest.raises(recurro.InputError, match="save it as UTF-8"):
            recurro.compile(model, placement=tmp_path / "placement.json")
    else:
        report = recurro.compile(model, placement=tmp_path / "placement.json").explain().to_dict()
        assert report["nodes"][0]["engine"] == "reference"


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(name):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(name, "{}")

    return written(write)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (
            b"version https://git-lfs.github.com/spec/v1\r\noid sha256:4d7a\r\nsize 2327524\r\n",
            "git lfs pull",
        ),
        (b"\x1c\0\0\0TFL3" + bytes(40), "TensorFlow Lite"),
        (b"\x89HDF\r\n\x1a\n" + bytes(40), "Keras or HDF5"),
        (zipped("metadata.json"), "Keras"),
        (zipped("model.onnx"), "unpack it"),
        (gzip.compress(b"model", mtime=0), "unpack it"),
        (written(lambda file: np.savez(file, x=X)), "NumPy arrays"),
        (pickle.dumps({"w": 1}), "a pickle"),
        (b'\x02\0\0\0\0\0\0\0{"w": {}}', "safetensors"),
        (b"\n\n<!DOCTYPE html>\n<html>", "a web page"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_another_kind_of_file_is_named_for_what_it_is(tmp_path, data, words):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(recurro.ModelError, match=words):
        recurro.compile(tmp_path / "model.onnx")
    with pytest.raises(recurro.PlanError, match=words):
        recurro.load(tmp_path / "model.onnx")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pytorch_file_is_named_for_what_it_is(zipped):
    torch = pytest.importorskip("torch")
    data = written(lambda file: torch.save({"w": torch.ones(2)}, file, _use_new_zipfile_serialization=zipped))
    with pytest.raises(recurro.ModelError, match=r"PyTorch.*torch\.onnx\.export"):
        recurro.compile(data)


def test_an_ort_file_is_named_for_what_it_is(folder, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 3
    onnxruntime.InferenceSession(folder / "détecteur vocal.onnx", options)
    with pytest.raises(recurro.ModelError, match=r"own \.ort format"):
        recurro.compile(tmp_path / "model.ort")


@pytest.mark.parametrize("take", [recurro.compile, recurro.quantize, recurro.InferenceSession])
def test_a_plan_given_as_a_model_is_named_for_what_it_is(folder, take):
    recurro.compile(folder / "détecteur vocal.onnx").save(folder / "plan.rcr")
    with pytest.raises(recurro.ModelError, match="load reads plans"):
        take(folder / "plan.rcr")
