"""The benchmark suites run, check their answers and print their tables. No time is judged."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from harness.host import host_machine
from harness.page import read_summary
from support.layers import Layer

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def run_suite(script, *arguments):
    """The exit status, the output, and the cells of each row by its name."""
    command = [sys.executable, BENCHMARKS / script, "--rounds", "1", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("|")]
    return (
        done.returncode,
        done.stdout + done.stderr,
        {r[0]: dict(zip(rows[0], r, strict=False)) for r in rows},
    )


@pytest.mark.slow
def test_the_cpu_layer_suite_races_the_rows_asked_for_and_replaces_its_whole_page(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    stale = tmp_path / f"cpu-layers-{re.sub(r'[ -]', '', host_machine().vectors.lower())}.md"
    stale.write_text("An old figure.")
    status, output, rows = run_suite("cpu_layers.py", "*-1x33x16", "--page", tmp_path)
    assert status == 0, output
    assert "Geometric mean of 2 rows" in output
    for row in ("lstm-1x33x16", "gru-1x33x16"):
        assert all(float(rows[row][column]) > 0 for column in ("recurro", "onnxruntime", "torch", "floor"))
    text = stale.read_text(encoding="utf-8")
    assert "\n    python benchmarks/cpu_layers.py --rounds 1 '*-1x33x16' --page\n" in text
    assert "\n| gru-1x33x16 | " in text and "An old figure" not in text
    assert read_summary(stale).comparisons[0].rows == 2 and stale.with_suffix(".svg").exists()


def test_a_pattern_after_page_is_refused_before_anything_is_measured():
    status, output, rows = run_suite("ragged.py", "--page", "lstm-*")
    assert status == 2 and "is not a folder" in output and not rows


@pytest.mark.gpu
def test_the_gpu_layer_suite_races_cudnn_and_torch():
    pytest.importorskip("torch")
    status, output, rows = run_suite("gpu_layers.py", "fp16-*-256x1x128")
    assert status == 0, output
    for row in ("fp16-lstm-256x1x128", "fp16-gru-256x1x128"):
        assert all(float(rows[row][column]) > 0 for column in ("recurro", "cuDNN", "torch"))


@pytest.mark.gpu
def test_the_gpu_training_suite_races_cudnn_and_a_loop():
    pytest.importorskip("torch")
    wanted = {"bf16-gru-256x16x128": "cuDNN", "cell-mingru-256x16x128": "loop"}
    for row, peer in wanted.items():
        status, output, rows = run_suite("gpu_training.py", row)
        assert status == 0, output
        assert all(float(rows[row][column]) > 0 for column in ("recurro", peer))


@pytest.mark.gpu
def test_the_gpu_linear_suite_races_a_loop():
    pytest.importorskip("torch")
    status, output, rows = run_suite("gpu_linear.py", "mamba-*", "--rounds", "1")
    assert status == 0, output
    assert float(rows["mamba-8x256x512x16-training"]["error"]) < 1e-5


@pytest.mark.gpu
def test_the_eager_suite_races_cudnn():
    pytest.importorskip("torch")
    status, output, rows = run_suite("gpu_eager.py", "1x*")
    assert status == 0, output
    assert float(rows["1x64x128x128x1x1"]["error"]) < 2e-3 < float(rows["1x64x128x128x1x1"]["cuDNN"])


def test_the_model_suite_goes_on_past_a_failure_and_then_fails(tmp_path):
    layer = Layer("GRU")
    for name, model in [("broken", onnx.ModelProto()), ("sound", layer.model())]:
        (tmp_path / name).mkdir()
        onnx.save(model, tmp_path / name / "model.onnx")
        np.savez(tmp_path / name / "inputs.npz", **layer.feeds(steps=3, batch=2))
    manifest = [{"name": "broken", "kind": "stream"}, {"name": "sound", "kind": "sequence"}]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    status, output, rows = run_suite("models.py", "--folder", tmp_path)
    assert status == 1, output
    assert rows["broken"]["recurro"] == "failed"
    assert float(rows["sound"]["speed-up"]) > 0


@pytest.mark.slow
def test_the_suite_of_unedited_loops_races_three_ways_and_writes_its_page(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    options = ["--tiny", "--processes", "2", "--page", tmp_path]
    status, output, rows = run_suite("unedited_loops.py", "fed-back", "indexed-*", *options)
    assert status == 0, output
    for row in ("fed-back", "indexed-writes"):
        assert all(float(rows[row][x]) > 0 for x in ("recurro", "torch", "Recurrent", "first call, s"))
    (page,) = tmp_path.glob("*-unedited*.md")
    assert [comparison.rows for comparison in read_summary(page).comparisons] == [2, 2, 2]
