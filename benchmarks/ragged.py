"""Races a ragged LSTM batch against the same batch padded, on one CPU thread.

The lengths average a quarter of the longest, so the real steps are a quarter of the padded ones.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import recurro
from recurro.ir.dtype import Array
from recurro.runtime.race import race

#: The most that the ragged batch may take, as a share of the padded one's time.
LIMIT = 0.4


def quarter_lengths(spread: str, batch: int, steps: int, rng: np.random.Generator) -> Array:
    """One row is whole, and the others bring the mean to a quarter of it."""
    draws = {"even": np.ones(batch), "uniform": rng.random(batch), "long-tailed": rng.exponential(1, batch)}
    weights = draws[spread][1:]
    lengths = np.zeros(batch - 1, np.int64)
    while (left := batch * steps // 4 - steps - lengths.sum()) > 0:
        room = np.where(lengths < steps, weights, 0)
        lengths = np.minimum(lengths + rng.multinomial(left, room / room.sum()), steps)
    return rng.permutation(np.append(lengths, steps))


def layer(x: Array, weights: list[Array], lengths: Array | None) -> tuple[Callable[[], Any], Array]:
    """The call, and the buffer of its Y. With lengths, both X and Y are packed."""
    g, buffers, offsets = recurro.Graph(), {1: x}, None
    if lengths is not None:
        offsets = g.tensor(4, (len(x) + 1,), dtype="int64")
        buffers = {1: x[np.arange(x.shape[1]) < lengths[:, None]], 4: np.cumsum([0, *lengths]) * x.shape[2]}
    y, h, _ = g.lstm(g.tensor(1, x.shape, ragged_offsets=offsets), *weights, layout=1)
    g.output(y, 2, ragged_offsets=offsets)
    g.output(h, 3)
    buffers |= {2: np.empty(buffers[1].size, np.float32), 3: np.empty(x[:, 0].size, np.float32)}
    plan = g.build(knobs={"threads": 1})
    call = functools.partial(plan.execute, buffers, np.empty(plan.workspace_size, np.uint8))
    call()
    return call, buffers[2].reshape(buffers[1].shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--steps", type=int, nargs="+", default=[32, 128])
    arguments = parser.parse_args()
    rng, hidden, worst = np.random.default_rng(0), arguments.hidden, 0.0
    shapes = ((1, 4 * hidden, hidden), (1, 4 * hidden, hidden), (1, 8 * hidden))
    weights = [rng.uniform(-0.06, 0.06, shape).astype(np.float32) for shape in shapes]
    print("| longest | lengths | padded, ms | ragged, ms | ratio |\n| --- | --- | --- | --- | --- |")
    for steps in arguments.steps:
        x = rng.standard_normal((arguments.batch, steps, hidden), np.float32)
        padded, want = layer(x, weights, None)
        for spread in ("even", "uniform", "long-tailed"):
            lengths = quarter_lengths(spread, arguments.batch, steps, rng)
            ragged, got = layer(x, weights, lengths)
            np.testing.assert_allclose(got, want[np.arange(steps) < lengths[:, None]], atol=1e-5)
            result = race({"padded": padded, "ragged": ragged})
            ratio = result.speedup("padded", "ragged")
            times = " | ".join(f"{1e3 * result.median(name):.1f}" for name in ("padded", "ragged"))
            print(f"| {steps} | {spread} | {times} | {ratio:.2f} |")
            worst = max(worst, ratio)
    sys.exit(int(worst > LIMIT))


if __name__ == "__main__":
    main()
