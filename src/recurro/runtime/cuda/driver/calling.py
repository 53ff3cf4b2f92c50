"""Calls the GPU's driver, in a context that is current for as long as the calls take."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from recurro.errors import DeviceError
from recurro.runtime.interrupts import sure_exit

RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_DEFAULT_MODE = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


def call(function: Any, *arguments: Any) -> Any:
    """The first of the function's results after its status, or None."""
    results = function(*arguments)
    if results[0]:
        raise failure(function, results[0])
    return results[1] if len(results) > 1 else None


def results_of(function: Any, *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise failure(function, status)
    return list(results)


def failure(function: Any, status: Any) -> DeviceError:
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return DeviceError("the GPU is out of memory")
    return DeviceError(f"the CUDA driver failed in {function.__name__}: {status.name}")


class DriverContext:
    """A context of the driver's, which must be current for every call on it."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def current(self) -> "Current":
        return Current(self._context)

    def destroy(self, function: Any, handle: Any) -> None:
        """Calls `function` on the handle. If the context has failed, its next use will say so."""
        with self.current():
            function(handle)


class Current:
    """Makes a context the thread's for one `with`, and puts the thread back as it was even after Ctrl-C.

    The relaxed mode lets the thread load code and free memory while some stream is being captured.
    """

    __slots__ = ("_context", "_other_context", "_other_mode")

    def __init__(self, context: Any) -> None:
        self._context = context
        self._other_context: Any = None
        self._other_mode: Any = None

    def __enter__(self) -> None:
        if int(other := call(driver.cuCtxGetCurrent)) != int(self._context):
            self._other_context = other
            call(driver.cuCtxSetCurrent, self._context)
        self._other_mode = _DEFAULT_MODE  # In case Ctrl-C comes before the driver's answer is stored.
        _, self._other_mode = driver.cuThreadExchangeStreamCaptureMode(RELAXED)

    @property
    def __exit__(self) -> Callable[..., None]:  # noqa: PLE0302
        return sure_exit(self._leave)

    def _leave(self) -> None:
        if self._other_mode is not None:
            driver.cuThreadExchangeStreamCaptureMode(self._other_mode)
        if self._other_context is not None:
            driver.cuCtxSetCurrent(self._other_context)
