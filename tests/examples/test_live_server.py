"""The live server answers each call as if it were alone, and gathers their frames into ticks."""

import asyncio
import re
import subprocess
import sys

import numpy as np
import pytest

import recurro

websockets = pytest.importorskip("websockets")
live_server = pytest.importorskip("live_server")


@pytest.fixture(scope="module")
def model(shared):
    return recurro.compile(shared / "models/silero-vad/model.onnx")


def served(detector, clients):
    """The result of `clients(connect)`, against a server of its own."""

    async def tick_for_ever():
        while True:
            await detector.tick()

    async def main():
        ticking = asyncio.create_task(tick_for_ever())
        async with websockets.serve(detector.serve_call, "127.0.0.1", 0) as server:
            address = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            result = await clients(lambda: websockets.connect(address, proxy=None))
        ticking.cancel()
        return result

    return asyncio.run(asyncio.wait_for(main(), 120))


def test_calls_share_ticks_however_their_samples_are_cut(model, clip):
    speech, detector = np.int16(clip("clean") * 32768), live_server.Detector(model, 8)
    recordings = [speech[4000 * n :][: 512 * 30] for n in range(6)]

    async def call(connect, samples, size):
        async with connect() as connection:
            for start in range(0, len(samples), size):
                await connection.send(samples[start : start + size])
            return [float(await connection.recv()) for _ in range(30)]

    async def dropped(connect):
        connection = await connect()
        await connection.send(speech.tobytes())
        await connection.recv()
        connection.transport.abort()

    async def clients(connect):
        calls = (call(connect, x.tobytes(), 333 + 1001 * n) for n, x in enumerate(recordings))
        return (await asyncio.gather(dropped(connect), *calls))[1:]

    for samples, answers in zip(recordings, served(detector, clients), strict=True):
        stream = model.stream({"stateN": "state"}, context={"input": 64})
        frames = samples.reshape(-1, 1, 512) / np.float32(32768)
        want = [stream.push({"input": frame, "sr": 16000})["output"].item() for frame in frames]
        np.testing.assert_allclose(answers, want, atol=1e-4)
    assert detector.frames > 2 * detector.ticks
    assert len(detector.pool) == 0


def test_a_call_too_many_and_a_text_message_are_turned_away_with_the_reason(model):
    async def clients(connect):
        async with connect() as first, connect() as second:
            with pytest.raises(websockets.ConnectionClosed, match=r"1013.*full"):
                await second.recv()
            await first.send("hello")
            with pytest.raises(websockets.ConnectionClosed, match=r"1003.*binary"):
                await first.recv()

    served(live_server.Detector(model, 1), clients)


def test_the_client_hears_from_the_server_where_the_speech_is(run, clip, save, shared, capsys):
    speech = np.pad(clip("clean")[:32000], (16000, 0))
    paths = save("talk.wav", 44100, speech, speech), save("[quiet].wav", 8000, 0 * speech)
    model = shared / "models/silero-vad/model.onnx"
    command = [sys.executable, live_server.__file__, "--port=0", f"--model={model}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = re.fullmatch(r"Listening on ws://127\.0\.0\.1:(\d+)\n", server.stdout.readline())[1]
            run("live_client", *paths, "--port", port, "--speed", 100)
        finally:
            server.terminate()
    talk, quiet = capsys.readouterr().out.splitlines()[-2:]
    times = np.float64(re.findall(r"([\d.]+) s", talk))
    assert 1 <= times.min() < times.max() - 1 <= 2.01
    assert quiet == "'[quiet].wav': no speech"
