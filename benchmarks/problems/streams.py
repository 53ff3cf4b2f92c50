"""A stream model with frames to push, and its peers in the loops that their users write."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from problems.real_models import model_feeds, model_path
from recurro.bench.contestants import onnxruntime_session, openvino_request

Array = NDArray[Any]
Feeds = dict[str, Array]
#: Runs one frame, puts the new state in the feeds, and gives the other output.
Step = Callable[[Feeds], Array]


@dataclass(frozen=True)
class StreamProblem:
    """`feeds` are those of one frame, with a state of zeros."""

    path: Path
    pairs: dict[str, str]
    input: str
    output: str
    feeds: Feeds
    #: For each input that the file lets have a batch, the axis.
    batch_axes: dict[str, int]

    @property
    def fixed(self) -> Feeds:
        return {k: x for k, x in self.feeds.items() if k != self.input and k not in self.pairs.values()}

    @property
    def is_batchable(self) -> bool:
        return {self.input, *self.pairs.values()} <= self.batch_axes.keys()

    def frames(self, count: int) -> Array:
        """The real frame at many gains, with noise."""
        frame, rng = self.feeds[self.input], np.random.default_rng(0)
        gains = rng.uniform(0.1, 2, (count, *(1 for _ in frame.shape))).astype(frame.dtype)
        return np.asarray(frame * gains * (0.7 + 0.6 * rng.random((count, *frame.shape), frame.dtype)))

    def batched(self, frames: Array) -> Feeds:
        """The feeds of a stream for each frame, in the file's own batch."""
        feeds = {
            k: np.repeat(x, len(frames), self.batch_axes[k])
            for k, x in self.feeds.items()
            if k in self.batch_axes
        }
        return self.feeds | feeds | {self.input: np.concatenate(list(frames), self.batch_axes[self.input])}

    def onnxruntime(self, feeds: Feeds) -> Step:
        run, names = onnxruntime_session(self.path, 1).run, [self.output, *self.pairs]
        return self._step(lambda feeds: run(names, feeds))

    def openvino(self, feeds: Feeds) -> Step:
        request, inputs = openvino_request(self.path, feeds, 1)
        ports = [port.names for port in request.model_outputs]
        order = [next(n for n, own in enumerate(ports) if y in own) for y in (self.output, *self.pairs)]

        def run(feeds: Feeds) -> list[Array]:
            results = request.infer([feeds[name] for name in inputs], share_inputs=True).to_tuple()
            return [results[n] for n in order]

        return self._step(run)

    def _step(self, run: Callable[[Feeds], Sequence[Array]]) -> Step:
        states = list(self.pairs.values())

        def step(feeds: Feeds) -> Array:
            output, *following = run(feeds)
            feeds.update(zip(states, following, strict=True))
            return output

        return step


def stream_problems(folder: Path) -> dict[str, StreamProblem]:
    problems = {}
    for entry in json.loads((folder / "manifest.json").read_text()):
        if entry["kind"] == "stream":
            (output,) = {y["name"] for y in entry["outputs"]} - entry["state"].keys()
            open_axes = {
                x["name"]: [n for n, d in enumerate(x["shape"]) if not isinstance(d, int)]
                for x in entry["inputs"]
            }
            problems[entry["name"]] = StreamProblem(
                model_path(folder, entry),
                entry["state"],
                entry["frame_input"],
                output,
                model_feeds(folder, entry),
                {name: axes[0] for name, axes in open_axes.items() if axes},
            )
    return problems
