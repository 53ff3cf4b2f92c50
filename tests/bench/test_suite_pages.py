"""A suite's page shows the scores that it is given. These are made up, so that no GPU is needed."""

import importlib

import pytest

import overview
from harness.page import Machine, mean_speedup, read_summary, relative_cost
from harness.scoreboard import Score
from recurro.bench.contest import OWN, Outcome
from recurro.runtime.race import Race

MACHINE = Machine("A GPU", "torch 1.0")


def suite(name):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    return importlib.import_module(name)


def score(speedup, *peers, **extras):
    """recurro takes one microsecond for each of ten steps, and has half the error of its peers."""
    race = Race({OWN: [1e-5]} | {peer: [speedup * 1e-5] for peer in peers})
    return Score(Outcome(race, {OWN: 1.0} | dict.fromkeys(peers, 2.0), {}), extras, steps=10)


def written(page, folder):
    """The page's text, and its comparisons as the overview reads them."""
    path = page.write(folder, "python benchmarks/suite.py --page")
    summary = read_summary(path)
    assert summary.hardware == MACHINE.hardware
    assert summary.comparisons == [x for x in page.comparisons if x.rows]
    return path.read_text(encoding="utf-8"), {(x.measure, x.peer): x for x in summary.comparisons}


@pytest.mark.parametrize(
    ("ratios", "mean", "lowest", "losses"),
    [
        ({"a": 2, "b": 8}, "4.00x", "2.00x, a", "none"),
        ({"a": 0.5, "b": 0.999, "c": 16}, "2.00x", "0.50x, a", "a (0.50x)"),
        ({"a": 0.8, "b": 0.2}, "0.40x", "0.20x", "all 2 rows, 0.20x to 0.80x"),
    ],
)
def test_a_mean_is_geometric_and_the_slower_rows_are_losses(ratios, mean, lowest, losses):
    found = mean_speedup("layers", "torch", ratios)
    assert (found.result, found.lowest, found.losses) == (mean, lowest, losses)


def test_a_cost_above_the_peers_is_a_loss():
    found = relative_cost("starting", "torch", "as long", {"a": 1.5, "b": 0.5})
    assert (found.result, found.losses) == ("0.50 to 1.50 times as long", "a")


def test_the_gpu_layers_page_has_every_table_and_its_loss_reaches_the_overview(tmp_path):
    layers = suite("gpu_layers")
    scores = {row: score(2, *peers) for row, (_, peers) in layers.ROWS.items()}
    scores["odd-gru-256x3x100"] = score(0.5, "torch")
    text, found = written(layers.page(MACHINE, scores), tmp_path)
    assert found["fp16 layers", "cuDNN's best algorithm"][2:4] == (26, "2.00x")
    assert text.count("| lstm-256x1x128 | 1.00 | 2.00 | 2.00 | 2.00x | 2.00x |") == 2
    assert "| basecaller-1000x256x384 | 1.00 | 2.00 | 2.00x |" in text
    assert "at most 0.50 times cuDNN's" in text
    assert "(gpu-layers.svg)" in text and "2.00x" in (tmp_path / "gpu-layers.svg").read_text()
    table = overview.overview(overview.read_pages(tmp_path))
    assert "gru-256x3x100 (0.50x)" in table and "large layers" not in table


def test_a_page_of_a_few_rows_leaves_out_the_empty_tables_and_the_chart(tmp_path):
    page = suite("gpu_layers").page(MACHINE, {"odd-gru-256x3x100": score(3, "torch")})
    text, found = written(page, tmp_path)
    assert list(found) == [("odd sizes, fp16", "torch")]
    assert "## Odd sizes" in text and "## fp16 layers" not in text and ".svg" not in text
    assert [path.name for path in tmp_path.iterdir()] == ["gpu-layers.md"]


def test_a_row_that_lost_its_peer_stops_the_page():
    with pytest.raises(SystemExit, match="lacks its peer"):
        suite("gpu_layers").page(MACHINE, {"fp16-gru-256x1x128": score(3, "cuDNN")})


def test_the_gpu_training_page_has_times_and_memory(tmp_path):
    training = suite("gpu_training")
    scores = {row: score(4, peer, memory="0.50") for row, (_, peer) in training.ROWS.items()}
    text, found = written(training.page(MACHINE, scores), tmp_path)
    assert found["custom cells, bf16", "the cell in a torch loop"][2:4] == (30, "4.00x")
    assert found["peak memory", "cuDNN"].result == "0.50 times the memory, with a mean of 0.50"
    assert "| bf16-gru-256x16x128 | 1.00 | 4.0x | 0.50 |" in text
    assert "| cell-slstm-256x16x128 | 1.00 | 4.0x |" in text


def test_the_gpu_linear_page_leaves_a_row_with_no_peer_out_of_its_means(tmp_path):
    linear = suite("gpu_linear")
    scores = {
        row: score(4, peer, memory="0.50", **{"peer's error": "1"}) for row, (_, peer) in linear.ROWS.items()
    }
    scores["mamba2-8x2048x8x64-training"] = score(1)
    text, found = written(linear.page(MACHINE, scores), tmp_path)
    assert found["linear recurrences, bf16", linear.LIBRARY][2:4] == (19, "4.00x")
    assert found["peak memory in training", linear.LIBRARY][2:4] == (9, "0.50 times the memory")
    assert "| mamba2-8x2048x8x64-training | 1.00 | - | - | - |" in text


def test_the_gpu_eager_page_has_both_times_of_each_row(tmp_path):
    eager = suite("gpu_eager")
    text, found = written(eager.page(MACHINE, {row: score(4, "cuDNN") for row in eager.ROWS}), tmp_path)
    assert found["LSTM, float32, eager", "cuDNN"][2:4] == (7, "4.00x")
    assert "| 48x32x8x64x2x1 | 1.00 | 4.00 | 4.00x |" in text


def test_the_gpu_int8_page_names_its_losses(tmp_path):
    page = suite("gpu_int8").page(MACHINE, {"small": score(0.5, "fp16"), "large": score(2, "fp16")})
    text, found = written(page, tmp_path)
    assert found["int8 layers", "recurro in fp16"].losses == "small (0.50x)"
    assert "| large | 2.00 | 1.00 | 2.00x |" in text


def test_the_gpu_streams_page_has_a_row_for_each_precision(tmp_path):
    ticks = {("vad", "fp32"): [2, 1, 3, 4, 5], ("vad", "tf32"): [1, 1, 1, 1, 1]}
    text, found = written(suite("gpu_streams").page(MACHINE, 5000, ticks), tmp_path)
    assert found["a tick of 5,000 streams", ""].result == "1.00 to 2.00 ms"
    assert "| vad | fp32 | 2.00 | 1.00 | 3.00 | 4.00 | 5.00 |" in text
