"""Finds the dtypes that torch's own LSTM, GRU and RNN return under autocast.

They follow no one rule: they turn on the cell, the device, the processor and torch's version. So torch is
asked, by running a tiny layer once.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch


def autocast_dtype(weight: torch.Tensor) -> torch.dtype | None:
    """The dtype of the products with this weight, if autocast chooses it. It leaves float64 alone."""
    kind = "cpu" if weight.is_cpu else "cuda" if weight.is_cuda else None
    is_on = kind is not None and torch.is_autocast_enabled(kind) and weight.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_on else None


@torch.compiler.assume_constant_result
def result_dtypes(
    mode: str,
    is_projected: bool,
    is_ragged: bool | None,
    device: torch.device,
    autocast: torch.dtype,
    *given: torch.dtype,
) -> tuple[torch.dtype, ...]:
    """The dtypes of y and of the last states. `given` are those of the weights, x and the first states.

    `is_ragged` says whether the rows of a PackedSequence differ in length, and is None for a tensor.
    """
    return _asked(mode, is_projected, is_ragged, device, autocast, given, settings())


def settings() -> tuple[bool, ...]:
    """torch's switches that the dtypes may depend on."""
    return torch.is_grad_enabled(), torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled


@functools.cache
def _asked(
    mode: str,
    is_projected: bool,
    is_ragged: bool | None,
    device: torch.device,
    autocast: torch.dtype,
    given: tuple[torch.dtype, ...],
    switches: tuple[bool, ...],
) -> tuple[torch.dtype, ...]:
    def run() -> tuple[torch.dtype, ...]:
        def zeros(dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        units, shown = 2 * {"LSTM": 4, "GRU": 3}.get(mode, 1), 1 if is_projected else 2
        shapes = [(units, 1), (units, shown), *[(1, 2)] * is_projected]
        weights = [zeros(given[0], *shape) for shape in shapes]
        states = [zeros(dtype, 1, 2, size) for dtype, size in zip(given[2:], (shown, 2), strict=False)]
        options = [False, 1, 0.0, False, False]
        if is_ragged is None:
            x, options = [zeros(given[1], 2, 2, 1)], [*options, False]
        else:
            x = [zeros(given[1], 4 - is_ragged, 1), torch.tensor([2, 2 - is_ragged], device="cpu")]
        with torch.autocast(device.type, autocast), torch.set_grad_enabled(switches[0]):
            results = getattr(torch, mode.lower())(*x, states if states[1:] else states[0], weights, *options)
        return tuple(y.dtype for y in results)

    # No mode, transform, hook or profiler of the caller's is active in a new thread.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(run).result()
        except RuntimeError:  # oneDNN has no 16-bit LSTM on many processors. Where it has, it gives these.
            return (autocast,) * (len(given) - 1)
