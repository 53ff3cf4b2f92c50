"""Runs a model over many recordings on a Dask cluster. Dask does the scheduling and the retries."""

import functools
import logging
import os
import uuid
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import Any, NamedTuple

import distributed
from rich.console import Console
from rich.progress import track

from recurro.api.model import Model
from recurro.api.opening import compile
from recurro.errors import InputError
from recurro.printable import printable

__all__ = ["Result", "map_recordings"]


class Result(NamedTuple):
    """What became of one recording: the `value` that the work gave, or else the `error` that stopped it."""

    recording: Any
    value: Any
    error: Exception | None


#: Results as they come, each with its recording's place.
_Finished = Generator[tuple[int, Result], None, None]


def map_recordings(
    work: Callable[[Model, Any], Any],
    model: Model | str | os.PathLike[str] | Callable[[], Model],
    recordings: Iterable[Any],
    *,
    client: distributed.Client | None = None,
    retries: int = 0,
    progress: bool = True,
) -> list[Result]:
    """Calls `work(model, recording)` on the cluster's workers, and gives one result for each, in order.

    A worker compiles the model once, for all its tasks. `model` is a `Model`; or an ONNX file on this
    machine, which gets one thread for each task; or a function that each worker calls to make its own.

    A recording whose work raises is tried `retries` more times, is then logged and given an `error`, and
    stops no other. Work that is lost with its worker is done again. `client` is by default the current one.
    """
    if not callable(work):
        raise InputError(f"work: expected a function of a model and a recording, got {work!r:.80}")
    if isinstance(recordings, str | bytes) or not isinstance(recordings, Iterable):
        raise InputError(f"recordings: expected a list, got {recordings!r:.80}")
    if type(retries) is not int or retries < 0:
        raise InputError(f"retries: expected an int from 0 up, got {retries!r:.80}")
    if not isinstance(model, Model) and not callable(model):
        model = compile(model, threads=1)
    client, name = client or distributed.Client.current(), f"recurro-{uuid.uuid4().hex}"
    try:
        client.register_plugin(_Resident(work, model), name)
        return _gathered(client, name, list(recordings), retries, progress)
    finally:
        if client.status == "running":
            client.unregister_worker_plugin(name)


class _Resident(distributed.WorkerPlugin):
    """Every worker gets a plugin, a late one too. Scattered data would die with its worker."""

    def __init__(self, work: Callable[[Model, Any], Any], model: Model | Callable[[], Model]) -> None:
        self._work, self._model = work, model

    def setup(self, worker: distributed.Worker) -> None:
        self.run = functools.partial(self._work, self._model() if callable(self._model) else self._model)


def _run(recording: Any, resident: str) -> Any:
    try:
        return distributed.get_worker().plugins[resident].run(recording)
    except SystemExit as leaving:  # Dask would end the worker, and then each that it tried next.
        raise RuntimeError(f"the work called sys.exit({leaving.code!r})") from leaving


def _gathered(
    client: distributed.Client, name: str, recordings: list[Any], retries: int, progress: bool
) -> list[Result]:
    results, console = {}, Console(stderr=True)
    finished = _blamed_rightly(
        functools.partial(_finished, client, name, retries), dict(enumerate(recordings))
    )
    with closing(finished):
        for n, result in track(
            finished, "Recordings", len(recordings), console=console, disable=not progress
        ):
            results[n] = result
            if result.error is not None:
                report = f"{result.recording!s:.200} failed: {result.error!r}"
                logging.getLogger("recurro").warning("%s", printable(report))
    return [results[n] for n in range(len(recordings))]


def _blamed_rightly(run: Callable[[dict[int, Any]], _Finished], recordings: dict[int, Any]) -> _Finished:
    """Dask gives up on all the tasks that were on a worker when it kept dying. So each then goes alone."""
    suspects = []
    for n, result in run(recordings):
        if isinstance(result.error, distributed.KilledWorker):
            suspects.append(n)
        else:
            yield n, result
    for n in suspects:
        yield from run({n: recordings[n]})


def _finished(client: distributed.Client, name: str, retries: int, recordings: dict[int, Any]) -> _Finished:
    """A future is dropped as soon as its value is here, so that the workers do not keep them all."""
    batch = uuid.uuid4().hex
    numbers = {f"recording-{batch}-{n}": n for n in recordings}
    futures = distributed.as_completed(
        client.map(_run, list(recordings.values()), key=list(numbers), retries=retries, resident=name)
    )
    try:
        for future in futures:
            n, value, failure = numbers[future.key], None, None
            try:
                value = future.result()
            except Exception as error:  # noqa: BLE001 - The work is the user's, and may raise anything.
                failure = error
            yield n, Result(recordings[n], value, failure)
    finally:
        client.cancel(list(futures.futures))
