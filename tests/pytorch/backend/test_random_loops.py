"""Random loops that write in place, also through views and to arguments, do what they do in eager torch."""

import random

import pytest

torch = pytest.importorskip("torch")

from support.compiled_loops import check, observed  # noqa: E402

STEPS = 5
#: {a}, {b} and {c} are variables, and {t} is an index.
PURE = (
    "{a} = torch.tanh({b} @ w + x[{t}])",
    "{a} = {b} * 0.5 + {c}.sin()",
    "{a} = {b} - x[{t}] * t",
    "{a} = {b}",
    "{a} = {b}.view(2, 3)",
    "{a} = {b}.detach() * 0.7",
    "{a} = {b}.t().contiguous().t()",
    "{a} = ys[-1] * 0.3 if ys else {b}",
    "{a} = out[{t}] * 0.5",
    "{a} = out[t - 1].clone()",
    "ys.append({a})",
    "ys.insert(0, {a} * 2)",
    "total = total + {a}.sum()",
    "with torch.no_grad(): {a} = {b} * 0.9",
    "if t == 0: {a} = {b} + 1",
    "if t == STEPS - 1: {a} = {b} * {c}",
)
WRITING = (
    "{a} += x[{t}]",
    "{a}.mul_(0.8)",
    "{a}[0] = 0.25",
    "{a}[:, 1].add_(x[{t}, :, 0])",
    "{a}.copy_({b} * 0.5)",
    "out[{t}] = {a}",
    "out[{t}].copy_({a})",
    "out[{t}] += {a}",
    "total += {a}.mean()",
    "if t == 2: {a}.add_(1)",
)
ENDINGS = (
    "pass",
    "pass",
    "a.add_(1)",
    "b.zero_()",
    "out.mul_(2)",
    "if ys: ys[0].neg_()",
    "if ys: ys = torch.stack(ys, 1)",
)


def random_loop(draw):
    def line():
        text = draw.choice(WRITING if draw.random() < 0.3 else PURE)
        return text.format(
            t=draw.choice(["t", "t", "-1 - t"]), **{name: draw.choice("abc") for name in "abc"}
        )

    body = ["a = torch.tanh(a @ w + b)", *(line() for _ in range(draw.randint(3, 6)))]
    draw.shuffle(body)
    start = draw.choice(["b, c = a * 2, a + 1", "b = c = torch.zeros_like(a)", "b, c = given, a + 1"])
    lines = [f"ys, total, out = [], 0, {draw.choice(['x * 1', 'torch.zeros_like(x)'])}", "a = a * 1", start]
    lines += ["for t in range(STEPS):", *(f"    {x}" for x in body), draw.choice(ENDINGS)]
    return "def loop(x, w, a, given):\n" + "".join(
        f"    {x}\n" for x in (*lines, "return a, b, c, ys, total, out")
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 20))])
def test_a_random_loop_does_what_it_does_in_eager_torch(seed):
    draw, generator, scans = random.Random(seed), torch.Generator().manual_seed(seed), 0
    for trial in range(5):
        text, space = random_loop(draw), {"torch": torch, "STEPS": STEPS}
        exec(text, space)
        inputs = [
            torch.randn(shape, generator=generator) for shape in ((STEPS, 2, 3), (3, 3), (2, 3), (2, 3))
        ]
        tracked = [x.clone().requires_grad_(n < 3) for n, x in enumerate(inputs)]
        try:
            observed(space["loop"], tracked)
        except RuntimeError:  # Autograd refuses many of these writes.
            tracked = inputs
        try:
            scans += len(check(space["loop"], *tracked).scans)
        except Exception as error:
            error.add_note(f"trial {trial}:\n{text}")
            raise
    assert scans
