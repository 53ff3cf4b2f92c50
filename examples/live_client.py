"""Plays recordings to examples/live_server.py as calls at the same time, and prints the speech in each."""

import argparse
import asyncio
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from audio_files import AudioError
from live_server import HOST, PORT
from silero import FRAME_SECONDS, read_frames, speech_segments


async def call(path: Path, port: int, speed: float, progress: Progress) -> list[float]:
    """The probability of speech in each frame."""
    frames = np.clip(np.rint(read_frames(path) * 32768), -32768, 32767).astype("<i2")
    bar, probabilities = progress.add_task(repr(path.name), total=len(frames)), []
    async with connect(f"ws://{HOST}:{port}", proxy=None) as connection:
        clock = asyncio.get_running_loop().time
        start = clock()
        for n, frame in enumerate(frames):
            await asyncio.sleep(start + n * FRAME_SECONDS / speed - clock())
            await connection.send(frame.tobytes())
            probabilities.append(float(await connection.recv()))
            progress.advance(bar)
    return probabilities


async def calls(paths: Sequence[Path], port: int, speed: float) -> list[list[float]]:
    with Progress(
        TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    ) as progress:
        return await asyncio.gather(*(call(path, port, speed, progress) for path in paths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", type=Path, nargs="+", help="WAV, FLAC, Ogg or MP3 files")
    parser.add_argument("--port", type=int, default=PORT)
    parser.add_argument("--speed", type=float, default=1, help="1 is real time")
    arguments = parser.parse_args()
    if not arguments.speed > 0:
        parser.error("--speed must be above 0")
    try:
        answers = asyncio.run(calls(arguments.audio, arguments.port, arguments.speed))
    except (AudioError, OSError, WebSocketException) as error:
        parser.error(str(error))
    for path, probabilities in zip(arguments.audio, answers, strict=True):
        spans = ", ".join(f"{start:.2f} s to {end:.2f} s" for start, end in speech_segments(probabilities))
        print(f"{path.name!r}: {spans or 'no speech'}")


if __name__ == "__main__":
    main()
