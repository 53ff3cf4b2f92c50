"""Races a pool's push of a few streams against as many calls of `Stream.push`, on either device.

The streams are scattered over a pool that has room for many more. The models are the stream models in
$RECURRO_SHARED/models.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import recurro
from harness.command import argument_parser, models_folder, select
from harness.scoreboard import Score, Scoreboard
from problems.streams import StreamProblem, stream_problems
from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import Contestant, contest
from recurro.compiler.transfers import on_host

COUNTS = (1, 2, 3, 4, 8)
CAPACITY, SPACING = 512, 50
STREAMS = "stream.push"


def score(
    problem: StreamProblem, model: recurro.Model, count: int, place: Callable[[Any], Any], rounds: int
) -> Score:
    """`place` puts frames where the caller keeps them."""
    frames, fixed, output = problem.frames(count), problem.fixed, problem.output

    def enter_streams() -> Contestant:
        pushes = [(model.stream(problem.pairs), {problem.input: place(x), **fixed}) for x in frames]

        def call() -> Any:
            for stream, feeds in pushes:
                last = stream.push(feeds)
            return last

        return Contestant(
            call, lambda: {output: np.stack([on_host(s.push(x)[output], None) for s, x in pushes])}
        )

    pool = model.pool(CAPACITY, problem.pairs)
    ids = [pool.open() for _ in range(CAPACITY)][::SPACING][:count]
    push = functools.partial(pool.push, ids, {problem.input: place(frames)}, fixed)
    own, want = Contestant(push, lambda: {output: on_host(push()[output], None)}), enter_streams().answer()
    return Score(
        contest(own, {STREAMS: enter_streams}, lambda got: compare(got, want, Tolerance()), rounds=rounds)
    )


def on_gpu(frames: Any) -> Any:
    import torch

    return torch.from_numpy(frames).cuda()


def main() -> None:
    parser = argument_parser(__doc__, "'silero*'", threads=True)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--gpu-frames", action="store_true", help="the frames are torch tensors on the GPU")
    arguments = parser.parse_args()
    if arguments.page:
        parser.error("this suite has no page")
    problems, board = stream_problems(models_folder()), Scoreboard()
    models = {
        name: recurro.compile(problems[name].path, device=arguments.device, threads=arguments.threads)
        for name in select(problems, arguments.rows)
    }
    rows = {
        f"{name}, {count}": (problems[name], model, count)
        for name, model in models.items()
        for count in COUNTS
    }
    place = on_gpu if arguments.gpu_frames else np.asarray
    title = f"A few streams on {arguments.device}: microseconds for all of them"
    board.run(title, list(rows), lambda row: score(*rows[row], place, arguments.rounds), [STREAMS])
    board.exit_if_failed()


if __name__ == "__main__":
    main()
