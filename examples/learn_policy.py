"""Trains a recurrent policy with PPO to remember a sign in a T-maze, with recurro and with torch.

The sign at the start of the corridor tells which way to turn at its end, so a policy with no memory is right
half of the time. Episodes end at any step of a rollout, and a mask resets the LSTM's state there.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from side_by_side import Run, both_runs, draw_curve, parse, train

State = tuple[Tensor, Tensor]
MAZES, EPOCHS, CLIP, DISCOUNT, TRACE = 32, 4, 0.2, 0.98, 0.9
OBSERVATIONS, ACTIONS = 4, 3
ONWARD = 2  # The actions 0 and 1 turn left and right.


class Policy(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(OBSERVATIONS, hidden)
        self.actor, self.critic = nn.Linear(hidden, ACTIONS), nn.Linear(hidden, 1)

    def forward(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, Tensor, State]:
        """The log of each action's chance and the value at each step, and the last state."""
        outputs = []
        for observation, start in zip(observations, starts, strict=True):
            keep = (1 - start).view(1, -1, 1)
            y, state = self.lstm(observation.unsqueeze(0), (keep * state[0], keep * state[1]))
            outputs.append(y)
        y = torch.cat(outputs)
        return self.actor(y).log_softmax(-1), self.critic(y).squeeze(-1), state


class Mazes:
    """Corridors of random lengths. An agent sees the sign at its first step only, and then noise."""

    def __init__(self, longest: int, generator: torch.Generator) -> None:
        self._longest, self._options = longest, {"generator": generator, "device": generator.device}
        self._sign, self._left = self._new()
        self.starts = torch.ones(MAZES, device=generator.device)

    def _new(self) -> tuple[Tensor, Tensor]:
        signs = torch.randint(2, (MAZES,), **self._options)
        return signs, torch.randint(1, self._longest + 1, (MAZES,), **self._options)

    def observe(self) -> Tensor:
        sign, noise = self.starts * (2 * self._sign - 1), torch.randn(MAZES, **self._options)
        return torch.stack([sign, self._left > 0, self._left == 0, noise / 2], dim=1)

    def act(self, actions: Tensor) -> Tensor:
        """Gives the rewards: 1 or -1 for the turn that ends an episode, and -0.1 for walking into a wall."""
        moves, turns = (self._left > 0) & (actions == ONWARD), (self._left == 0) & (actions != ONWARD)
        rewards = torch.where(turns, 2.0 * (actions == self._sign) - 1, -0.1 * ~moves)
        sign, length = self._new()
        self._sign = torch.where(turns, sign, self._sign)
        self._left = torch.where(turns, length, self._left - moves.long())
        self.starts = turns.float()
        return rewards


class Rollout(NamedTuple):
    state: State
    observations: Tensor
    starts: Tensor
    actions: Tensor
    log_chances: Tensor
    values: Tensor
    rewards: Tensor
    advantages: Tensor


class Player:
    """Plays in its mazes a step at a time, which leaves no loop to compile. Episodes span its rollouts."""

    def __init__(self, run: Run, longest: int) -> None:
        self._policy, self._generator, self._mazes = run.model, run.generator, Mazes(longest, run.generator)
        zeros = run.model.actor.weight.new_zeros(1, MAZES, run.model.lstm.hidden_size)
        self._state = zeros, zeros.clone()

    @torch.no_grad()
    def play(self, length: int) -> Rollout:
        first, steps, mazes = self._state, [], self._mazes
        for _ in range(length):
            observation, start = mazes.observe(), mazes.starts
            (logs,), (value,), self._state = self._policy(observation[None], start[None], self._state)
            action = torch.multinomial(logs.exp(), 1, generator=self._generator)
            steps.append((observation, start, action, logs.gather(1, action), value, mazes.act(action[:, 0])))
        _, (later,), _ = self._policy(mazes.observe()[None], mazes.starts[None], self._state)
        ended, advantages = mazes.starts, [torch.zeros_like(later)]
        for _, start, _, _, value, reward in reversed(steps):
            advantages.append(reward + DISCOUNT * (1 - ended) * (later + TRACE * advantages[-1]) - value)
            ended, later = start, value
        return Rollout(first, *map(torch.stack, (*zip(*steps, strict=True), advantages[:0:-1])))


def ppo_loss(forward: Callable[..., Any], rollout: Rollout) -> Tensor:
    logs, values, _ = forward(rollout.observations, rollout.starts, rollout.state)
    ratios = (logs.gather(2, rollout.actions) - rollout.log_chances).exp().squeeze(2)
    gains = (rollout.advantages - rollout.advantages.mean()) / (rollout.advantages.std() + 1e-8)
    gain = torch.minimum(ratios * gains, ratios.clamp(1 - CLIP, 1 + CLIP) * gains).mean()
    entropy = -(logs.exp() * logs).sum(2).mean()
    return 0.5 * (values - rollout.values - rollout.advantages).square().mean() - gain - 0.02 * entropy


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    turns, rewards = figure.subplots(1, 2)
    turns.axhline(0.5, color="gray", linewidth=1, label="with no memory")
    draw_curve(turns, runs, "correct turns", "rollout")
    draw_curve(rewards, runs, "reward a step", "rollout")
    figure.suptitle("A recurrent policy learns a T-maze")
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> dict[str, Run]:
    options = parse(__doc__, arguments, "policy.png", rollouts=100, hidden=64, length=64, corridor=20)
    runs = both_runs(Policy(options.hidden).to(options.device), 3e-3, options.seed)
    players = {run: Player(run, options.corridor) for run in runs.values()}

    def step(run: Run) -> dict[str, float]:
        rollout = players[run].play(options.length)
        for _ in range(EPOCHS):
            run.learn(ppo_loss, rollout)
        correct, wrong = (int((rollout.rewards == reward).sum()) for reward in (1, -1))
        return {
            "correct turns": correct / max(correct + wrong, 1),
            "reward a step": float(rollout.rewards.mean()),
        }

    train(runs, step, options.rollouts)
    plot(runs, options.plot)
    print(f"The curves are in {options.plot}.")
    return runs


if __name__ == "__main__":
    main()
