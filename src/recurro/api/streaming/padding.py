"""Rounds a tick on a GPU up to one of a few sizes, by running its first streams twice."""

from typing import Any

from recurro.compiler.transfers import is_on_gpu
from recurro.ir.dtype import DType

#: So many more streams take a GPU next to no time. Above it, a tick grows by at most a sixteenth.
_FREE_STREAMS = 512


def rounded_count(count: int) -> int:
    """It is less than twice the count."""
    power = 1 << count.bit_length() >> 1
    return count + -count % max(min(power, _FREE_STREAMS), power >> 4, 1)


def padded(frames: Any, count: int, gpu: int) -> Any:
    """A copy on the GPU, in which the first frames come again at the end."""
    from recurro.runtime.cuda.arrays import empty_on_gpu

    dtype, (given, *shape) = DType.of(frames.dtype), frames.shape
    whole = empty_on_gpu(dtype, (count, *shape), gpu)
    first_frames(whole, given).assign(frames, None)
    whole.part(frames.nbytes, dtype, (count - given, *shape)).assign(first_frames(whole, count - given), None)
    return whole


def first_frames(frames: Any, count: int) -> Any:
    return (
        frames.part(0, DType.of(frames.dtype), (count, *frames.shape[1:]))
        if is_on_gpu(frames)
        else frames[:count]
    )
