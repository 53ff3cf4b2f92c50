"""Races a ragged LSTM batch against the same batch padded, on one CPU thread.

The lengths average a quarter of the longest, so the real steps are a quarter of the padded ones.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import recurro
from harness.command import argument_parser, positive, publish
from harness.host import host_machine
from harness.page import Machine, Page, markdown_table, relative_cost
from recurro.ir.dtype import Array
from recurro.runtime.race import Race, race

#: The most that the ragged batch may take, as a share of the padded one's time.
LIMIT = 0.4


def quarter_lengths(spread: str, batch: int, steps: int, rng: np.random.Generator) -> Array:
    """Draws lengths of which one is `steps`, and whose mean is a quarter of that."""
    draws = {"even": np.ones(batch), "uniform": rng.random(batch), "long-tailed": rng.exponential(1, batch)}
    weights = draws[spread][1:]
    lengths = np.zeros(batch - 1, np.int64)
    while (left := batch * steps // 4 - steps - lengths.sum()) > 0:
        room = np.where(lengths < steps, weights, 0)
        lengths = np.minimum(lengths + rng.multinomial(left, room / room.sum()), steps)
    return rng.permutation(np.append(lengths, steps))


def layer(x: Array, weights: list[Array], lengths: Array | None) -> tuple[Callable[[], Any], Array]:
    """Returns the layer's call and the buffer of its Y. Given lengths, both X and Y are packed."""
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


def shares(races: Mapping[tuple[int, str], Race]) -> dict[str, float]:
    return {f"{steps} {spread}": x.speedup("padded", over="ragged") for (steps, spread), x in races.items()}


def page(machine: Machine, batch: int, hidden: int, races: Mapping[tuple[int, str], Race]) -> Page:
    rows = []
    for ((steps, spread), result), share in zip(races.items(), shares(races).values(), strict=True):
        padded, ragged = (f"{1e3 * result.median(name):.1f}" for name in ("padded", "ragged"))
        rows.append([str(steps), spread, padded, ragged, f"{share:.2f}"])
    line = relative_cost("a ragged batch", "recurro with padding", "as long", shares(races), is_headline=True)
    table = markdown_table(["longest", "lengths", "padded, ms", "ragged, ms", "ratio"], rows)
    return Page("ragged", machine, [line], {"batch": batch, "hidden": hidden, "rows": table})


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--batch", type=positive, default=64)
    parser.add_argument("--hidden", type=positive, default=256)
    parser.add_argument("--steps", type=positive, nargs="+", default=[32, 128])
    arguments = parser.parse_args()
    rng, hidden, races = np.random.default_rng(0), arguments.hidden, {}
    shapes = ((1, 4 * hidden, hidden), (1, 4 * hidden, hidden), (1, 8 * hidden))
    weights = [rng.uniform(-0.06, 0.06, shape).astype(np.float32) for shape in shapes]
    for steps in arguments.steps:
        x = rng.standard_normal((arguments.batch, steps, hidden), np.float32)
        padded, want = layer(x, weights, None)
        for spread in ("even", "uniform", "long-tailed"):
            lengths = quarter_lengths(spread, arguments.batch, steps, rng)
            ragged, got = layer(x, weights, lengths)
            np.testing.assert_allclose(got, want[np.arange(steps) < lengths[:, None]], atol=1e-5)
            races[steps, spread] = race({"padded": padded, "ragged": ragged}, rounds=arguments.rounds)
    publish(page(host_machine(), arguments.batch, hidden, races), arguments.page)
    if max(shares(races).values()) > LIMIT:
        raise SystemExit(f"a ragged batch took more than {LIMIT} of the padded batch's time")


if __name__ == "__main__":
    main()
