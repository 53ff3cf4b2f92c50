"""The character model learns, and follows torch's loss curve."""

import pytest

pytest.importorskip("torch")
pytest.importorskip("matplotlib")
import learn_characters


def test_both_models_learn_alike_and_their_curves_are_drawn(tmp_path):
    (text := tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 9)
    options = ["--hidden", "16", "--steps", "25", "--device", "cpu"]
    own, torchs = learn_characters.main([str(text), *options, "-o", str(tmp_path / "losses.svg")]).values()
    assert type(own.model.layer).__module__.startswith("recurro.")
    assert own.losses == pytest.approx(torchs.losses, abs=1e-3) and own.losses[-1] < 0.7 * own.losses[0]
    assert "recurro" in (tmp_path / "losses.svg").read_text()
