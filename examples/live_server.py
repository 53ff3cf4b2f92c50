"""A WebSocket server on loopback that finds the speech in many live calls, with one pool call per tick.

A client sends 16 kHz, 16-bit, little-endian mono samples, in binary messages of any size. For each 512
samples it gets a text message with their probability of speech. examples/live_client.py is such a client.
"""

import argparse
import asyncio
import contextlib
from pathlib import Path

import numpy as np
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

import recurro
from silero import CONTEXT, FIXED, FRAME, MODEL_HELP, STATE, packaged_model

HOST, PORT = "127.0.0.1", 8765
FRAME_BYTES = 2 * FRAME
#: How long a frame waits for those of other calls.
TICK_SECONDS = 0.004


class Detector:
    """A call has at most one frame waiting, so a fast sender is held back and delays no other."""

    def __init__(self, model: recurro.Model, capacity: int) -> None:
        self.pool = model.pool(capacity, STATE, context={"input": CONTEXT})
        self.ticks = self.frames = 0
        self._waiting: asyncio.Queue[tuple[int, bytes, asyncio.Future[float]]] = asyncio.Queue()
        self._push([], b"")  # It compiles now, and not during the first call.

    async def serve_call(self, connection: ServerConnection) -> None:
        if len(self.pool) == self.pool.capacity:
            await connection.close(CloseCode.TRY_AGAIN_LATER, "the server is full")
            return
        id = self.pool.open()
        try:
            with contextlib.suppress(ConnectionClosed):
                await self._answer(connection, id)
        finally:
            self.pool.close(id)

    async def tick(self) -> None:
        first = await self._waiting.get()
        await asyncio.sleep(TICK_SECONDS)
        others = [self._waiting.get_nowait() for _ in range(self._waiting.qsize())]
        ids, frames, answers = zip(first, *others, strict=True)
        # The pool releases the GIL, so the sockets are served meanwhile.
        probabilities = await asyncio.to_thread(self._push, list(ids), b"".join(frames))
        for answer, probability in zip(answers, probabilities, strict=True):
            answer.set_result(probability)
        self.ticks, self.frames = self.ticks + 1, self.frames + len(ids)

    async def _answer(self, connection: ServerConnection, id: int) -> None:
        samples = bytearray()
        async for message in connection:
            if isinstance(message, str):
                await connection.close(CloseCode.UNSUPPORTED_DATA, "expected samples, in binary messages")
                return
            samples += message
            while len(samples) >= FRAME_BYTES:
                answer = asyncio.get_running_loop().create_future()
                self._waiting.put_nowait((id, bytes(samples[:FRAME_BYTES]), answer))
                del samples[:FRAME_BYTES]
                await connection.send(f"{await answer:.5f}")

    def _push(self, ids: list[int], samples: bytes) -> list[float]:
        frames = np.frombuffer(samples, "<i2").reshape(-1, 1, FRAME) / np.float32(32768)
        return list(self.pool.push(ids, {"input": frames}, FIXED)["output"].ravel().tolist())


async def run(detector: Detector, port: int) -> None:
    columns = TextColumn("Calls"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    server = await serve(detector.serve_call, HOST, port, compression=None)
    print(f"Listening on ws://{HOST}:{server.sockets[0].getsockname()[1]}", flush=True)
    with Progress(*columns) as progress:
        bar = progress.add_task("", total=detector.pool.capacity)
        while True:
            await detector.tick()
            served = f"{detector.frames:,} frames in {detector.ticks:,} ticks"
            progress.update(bar, completed=len(detector.pool), description=served)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=PORT, help="0 takes any that is free")
    parser.add_argument("--capacity", type=int, default=1024, help="the most calls at a time")
    parser.add_argument("--model", type=Path, help=MODEL_HELP)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    arguments = parser.parse_args()
    try:
        model = recurro.compile(arguments.model or packaged_model(), device=arguments.device)
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(run(Detector(model, arguments.capacity), arguments.port))
    except (recurro.RecurroError, OSError, OverflowError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
