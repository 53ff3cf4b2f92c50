"""The models of the suite of unedited loops give their own loops' results on recurro's kernels."""

import logging
from functools import partial

import pytest

torch = pytest.importorskip("torch")
from problems.loop_steps import LoopStep, differences, in_value  # noqa: E402
from problems.rewritten_loops import REWRITES  # noqa: E402
from problems.unedited_loops import PROBLEMS, TINY, jelly  # noqa: E402

compiled = partial(torch.compile, backend="recurro")


def rows(*quick):
    return [pytest.param(row, marks=() if row in quick else pytest.mark.slow) for row in PROBLEMS]


def installed(row):
    if not (problem := PROBLEMS[row]).is_installed:
        pytest.skip(f"{problem.package} is not installed: make loops")
    torch.compiler.reset()
    torch.manual_seed(0)
    return problem


def wrong(found):
    return [str(difference) for difference in found if not difference.ok]


def ops_run(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    return [event.name for event in profile.events() if event.name.startswith(("aten::", "recurro::"))]


# The suite itself checks every row on a GPU, where some take half a minute to compile.
@pytest.mark.parametrize(
    ("row", "device"),
    [
        *(pytest.param(*row.values, "cpu", marks=row.marks) for row in rows("indexed-writes")),
        *(pytest.param(row, "cuda", marks=pytest.mark.gpu) for row in ("snntorch-leaky", "norse-lif", "lru")),
    ],
)
def test_the_back_end_gives_the_loops_results_and_leaves_no_step_to_torch(row, device, caplog):
    problem, counts = installed(row), []
    own, right = LoopStep(problem, TINY, device, compiled), LoopStep(problem, TINY, device)
    with caplog.at_level(logging.WARNING, "recurro"):
        for size in (TINY, TINY._replace(steps=TINY.steps + 8)):
            own.feed(size)
            right.feed(size)
            assert wrong(differences(own, right)) == []
            ops = ops_run(own)
            assert "recurro::forward" in ops
            counts.append(len(ops))
    assert [record.getMessage() for record in caplog.records if record.name == "recurro"] == []
    assert counts[1] - counts[0] < 8


@pytest.mark.slow
def test_a_loop_within_a_custom_op_gives_its_own_results():
    installed("spikingjelly-lif")
    assert wrong(differences(LoopStep(jelly("m"), TINY, wrap=compiled), LoopStep(jelly("m"), TINY))) == []


@pytest.mark.slow
def test_tacotrons_decoder_gives_the_same_values_once_its_loop_draws_nothing():
    problem, results = installed("tacotron2"), []
    for wrap in (compiled, None):
        step = LoopStep(problem, TINY, wrap=wrap)
        step.module.attention_dropout = step.module.decoder_dropout = 0.0
        step()
        torch.manual_seed(1)  # for the prenet, which comes before the loop
        results.append(step())
    assert wrong(in_value(*results)) == []


@pytest.mark.parametrize("row", rows())
def test_the_rewrite_for_recurrent_gives_the_loops_results_on_kernels(row):
    problem = installed(row)
    rewritten = LoopStep(problem, TINY, wrap=REWRITES[row])
    assert wrong(differences(rewritten, LoopStep(problem, TINY))) == []
    assert "recurro::forward" in ops_run(rewritten)


def _without_draws(module):
    """It takes the mean of each latent in place of a sample."""
    observe = module.observe

    def mean(*arguments):
        h, _, prior, logits = observe(*arguments)
        return h, logits.unflatten(-1, (module.classes, -1)).softmax(-1).flatten(1), prior, logits

    module.observe = mean
    return module


def _shifted(module):
    return lambda *inputs: [y + 1 for y in module(*inputs)]


@pytest.mark.parametrize(
    ("row", "fault", "named"),
    [
        ("fed-back", _shifted, "output"),
        ("dreamer-latent", _shifted, "mean"),
        ("dreamer-latent", _without_draws, "variances"),
    ],
)
def test_the_check_finds_a_wrong_value_mean_or_variance(row, fault, named):
    problem = installed(row)
    assert named in " ".join(
        wrong(differences(LoopStep(problem, TINY, wrap=fault), LoopStep(problem, TINY), 6))
    )
