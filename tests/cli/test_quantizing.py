"""`recurro quantize` writes an ONNX file, and reports on it."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.float_models import frame, normal
from support.graphs import parse_model


def test_it_calibrates_on_recordings_and_writes_a_model_that_runs(command):
    onnx.save(frame(), "cell.onnx")
    np.savez("a.npz", x=normal(9, 2, 8).astype(np.float64))
    np.savez("b.npz", x=normal(4, 2, 8))
    inputs = ("--inputs", "a.npz", "--inputs", "b.npz", "--state", "h_next=h", "--context", "x=4")
    done = command("quantize", "cell.onnx", *inputs, "--max-error", 0.04, "--json")
    assert (done.status, done.err) == (0, "")
    report = json.loads(done.out)
    assert (report["feeds"], report["states"], report["integer_products"]) == (13, {"h_next": "h"}, 1)
    assert [y["name"] for y in report["outputs"]] == ["out", "h_next"]
    assert 0 < report["outputs"][0]["error"] <= 0.04
    sizes = [Path(name).stat().st_size for name in ("cell.onnx", "cell.int8.onnx")]
    assert [report["bytes_before"], report["bytes"]] == sizes
    speed = report["speed"]
    assert speed["shapes"] == {"x": [2, 12], "h": [2, 16]} and min(speed["before"], speed["after"]) > 0
    assert command("verify", "cell.int8.onnx").status == 0


def test_without_inputs_it_quantizes_the_weights(command):
    done = command("quantize", "layer.onnx", "-o", "small.onnx")
    assert done.status == 0 and "100% of the weights are int8, and 0% are multiplied" in done.out
    before, after = (Path(name).stat().st_size for name in ("layer.onnx", "small.onnx"))
    assert after < before and f"size: {before:,} bytes before, {after:,} bytes after" in done.out
    assert "us a call before" in done.out and "generated inputs" in done.out


def test_a_model_that_refuses_generated_inputs_is_written_but_not_timed(command):
    text = "g (float[N] x) => (float[1, 4] y) { row = Reshape(x, shape) y = MatMul(row, w) }"
    onnx.save(parse_model(text, {"shape": np.array([1, 7]), "w": normal(7, 4)}), "net.onnx")
    report = json.loads(command("quantize", "net.onnx", "--json").out)
    assert report["speed"] is None and "Reshape" in report["not_timed"] and Path("net.int8.onnx").exists()


@pytest.mark.parametrize(
    ("arrays", "flags", "message"),
    [
        ({"x": np.full((3, 2, 12), np.nan)}, (), "input 'x' holds NaN"),
        ({"x": np.zeros((0, 2, 12))}, (), "is empty: it has no feed for the inputs ['x']"),
        ({"z": np.zeros(3)}, (), "names 'z'"),
        ({"x": np.zeros((3, 2, 12)), "h": np.zeros((4, 2, 16))}, (), "as many feeds"),
        ({"x": np.zeros((2, 12))}, ("-o", "cell.onnx"), "it is the model"),
        ({"x": np.zeros((2, 12))}, ("--context", "x=many"), "must be a count"),
    ],
)
def test_bad_input_is_one_message_and_no_file(command, arrays, flags, message):
    onnx.save(frame(), "cell.onnx")
    np.savez("bad.npz", **arrays)
    done = command("quantize", "cell.onnx", "--inputs", "bad.npz", *flags)
    assert done.status == 2 and message in done.err and not Path("cell.int8.onnx").exists()
