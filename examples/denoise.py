"""Denoises every recording of a folder with DTLN or GTCRN. Each channel is a stream of one pool.

A clean file has the name, format, rate, channels and length of the noisy one. The models work at 16 kHz, so
it holds nothing above 8 kHz.
"""

import argparse
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from rich.progress import Progress

import recurro
from audio_files import AudioError, Floats, audio_files, exit_with, in_frames, read, write
from denoisers import STATE, Denoiser, add_model_arguments, chosen_denoiser

#: Recordings are opened until there are this many streams. One may bring up to 1,024 channels.
STREAMS, MOST_CHANNELS = 64, 1024


class Job:
    """A recording on its way through the pool. Each frame is replaced by the clean one that comes out."""

    def __init__(self, path: Path, denoiser: Denoiser, pool: recurro.Pool) -> None:
        self.path, self.recording, self.delay = path, read(path), denoiser.delay
        self.frames = in_frames(np.pad(self.recording.channels, ((0, 0), (0, self.delay))), denoiser.hop)
        self.ids, self.done = [pool.open() for _ in self.frames], 0

    @property
    def left(self) -> int:
        return int(self.frames.shape[1]) - self.done

    @property
    def clean(self) -> Floats:
        channels, length = self.recording.channels.shape
        return self.frames.reshape(channels, -1)[:, self.delay : self.delay + length]


def tick(pool: recurro.Pool, jobs: Sequence[Job]) -> None:
    """Advances every channel of every job by a frame, in one native call."""
    noisy = np.concatenate([job.frames[:, job.done] for job in jobs])
    clean = pool.push([id for job in jobs for id in job.ids], {"samples": noisy})["clean"]
    for job in jobs:
        job.frames[:, job.done], clean = clean[: len(job.ids)], clean[len(job.ids) :]
        job.done += 1


def denoised(
    paths: Sequence[Path], denoiser: Denoiser, pool: recurro.Pool, failures: list[AudioError]
) -> Iterator[Job]:
    """Gives each job as it ends. Another recording then takes its place."""
    waiting, jobs = deque(paths), list[Job]()
    with Progress() as progress:
        bar = progress.add_task("Denoising", total=len(paths))
        while waiting or jobs:
            while waiting and len(pool) < STREAMS:
                try:
                    jobs.append(Job(waiting.popleft(), denoiser, pool))
                except AudioError as error:
                    failures.append(error)
            for _ in range(min([100, *(job.left for job in jobs)]) if jobs else 0):
                tick(pool, jobs)
            for job in [job for job in jobs if not job.left]:
                pool.close(job.ids)
                jobs.remove(job)
                yield job
            left = len(waiting) + sum(job.left / (job.left + job.done) for job in jobs)
            progress.update(bar, completed=len(paths) - left)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of WAV, FLAC, Ogg or MP3 files, of any rate and channels")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the folder for the clean files")
    add_model_arguments(parser)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    arguments = parser.parse_args()
    folder, output = arguments.folder.resolve(), arguments.output.resolve()
    if folder.is_relative_to(output):
        parser.error("the output folder is or holds the noisy one, whose files could be overwritten")
    if not (paths := [path for path in audio_files(folder) if not path.is_relative_to(output)]):
        parser.error(f"{arguments.folder} is not a folder with audio files")
    try:
        denoiser = chosen_denoiser(arguments)
        pool = recurro.compile(denoiser.graph, device=arguments.device).pool(STREAMS + MOST_CHANNELS, STATE)
    except recurro.RecurroError as error:
        parser.error(str(error))

    failures: list[AudioError] = []
    for job in denoised(paths, denoiser, pool, failures):
        try:
            write(output / job.path.relative_to(folder), job.clean, like=job.recording)
        except AudioError as error:
            failures.append(error)
    print(f"Wrote {len(paths) - len(failures)} clean recordings to {arguments.output}")
    exit_with(failures)


if __name__ == "__main__":
    main()
