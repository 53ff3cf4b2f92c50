"""The spiking classifier and the recurrent policy learn through the back end, as they do in eager torch."""

import logging
from statistics import mean

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("matplotlib")
import learn_policy  # noqa: E402
import learn_spikes  # noqa: E402


@pytest.fixture
def run(tmp_path, caplog):
    """Gives the curves of recurro and of torch, and checks that the loop was taken and the plot drawn."""

    def curves(example, options):
        torch.compiler.reset()
        with caplog.at_level(logging.INFO, "recurro"):
            runs = example.main([*options.split(), "--device", "cpu", "-o", str(tmp_path / "plot.svg")])
        assert "runs as one scan" in caplog.text and "recurro" in (tmp_path / "plot.svg").read_text()
        return runs["recurro"].curves, runs["torch"].curves

    return curves


def test_the_spiking_classifier_follows_torchs_loss(run):
    own, torchs = run(learn_spikes, "--steps 4 --hidden 8 --length 8")
    assert own["loss"] == pytest.approx(torchs["loss"], abs=1e-3)


@pytest.mark.slow
def test_the_spiking_classifier_learns(run):
    for curves in run(learn_spikes, "--steps 200 --length 30"):
        assert mean(curves["accuracy"][-10:]) > 0.7


@pytest.mark.slow
def test_the_policy_learns_what_needs_a_memory(run):
    own, torchs = run(learn_policy, "--rollouts 60 --length 16 --corridor 4 --hidden 32")
    assert own["reward a step"][:5] == pytest.approx(torchs["reward a step"][:5], abs=1e-3)
    assert mean(own["correct turns"][-5:]) > 0.9 and mean(torchs["correct turns"][-5:]) > 0.9


@pytest.mark.parametrize("example", [learn_spikes, learn_policy])
@pytest.mark.parametrize("option", ["--length=0", "--plot=plot.txt"])
def test_a_bad_option_is_refused_by_name(example, option, capsys):
    with pytest.raises(SystemExit):
        example.main([option])
    assert f"error: {option.split('=')[0]}" in capsys.readouterr().err
