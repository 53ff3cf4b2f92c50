"""The Fourier transforms, which are built as products with stored matrices.

A signal is [..., n, parts]: one part if it is real, and two if it is complex.
"""

import math

import numpy as np

from recurro.errors import ShapeError
from recurro.ir.dims import maximum
from recurro.ir.dtype import Array
from recurro.ops.array import axis_of, flip, move_axis, narrow, pad, unsqueeze
from recurro.ops.builder import Tensor, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.network.sliding import Sliding
from recurro.ops.composites.precision import rounded_once
from recurro.ops.composites.tensors.linear import dot

#: Up to this length one product is quicker than two with a twiddle between them.
MAX_DIRECT = 128
#: A prime length up to this still gets its whole matrix.
MAX_DIRECT_PRIME = 512
#: The stored tables grow with the length.
MAX_LENGTH = 1 << 22


@composite("dft", onnx="DFT")
@rounded_once
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    guards = x.guards
    along = axis_of(-2 if axis is None else guards.fix(axis.dim("axis")), x.rank)
    if along == x.rank - 1:
        raise ShapeError("axis: the last axis holds the real and imaginary parts")
    signal = move_axis(_checked(x, {1, 2} if not onesided else {2} if inverse else {1}), along, -2)
    given = signal.shape[-2]
    n = (2 * (given - 1) if inverse and onesided else given) if length is None else length.dim("dft_length")
    n = _checked_length(guards.fix(n))
    bins = n // 2 + 1 if onesided else n
    if not inverse:
        y = _transform(_fitted(signal, n), bins, -1)
    elif not onesided:
        y = _transform(_fitted(signal, n), n, 1) / n
    else:
        # A bin and its mirror image, which is left out, add up to twice the bin's real part.
        k = np.arange(bins)[:, None]
        weights = x.builder.constant(np.where((k == 0) | (2 * k == n), 1, 2) / n, x.dtype)
        y = narrow(_transform(_fitted(_fitted(signal, bins) * weights, n), n, 1), -1, 0, 1)
    return move_axis(y, -2, along)


@composite("stft", onnx="STFT")
@rounded_once
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: bool = True,
) -> Tensor:
    guards = signal.guards
    signal = _checked(unsqueeze(signal, 2) if signal.rank == 2 else signal, {1} if onesided else {1, 2})
    step = guards.fix(frame_step.dim("frame_step"))
    if signal.rank != 3 or step < 1:
        raise ShapeError(f"cannot cut frames from shape {guards.show(signal.shape)} at a step of {step}")
    default = signal.shape[1] if window is None else window.type.size
    n = _checked_length(guards.fix(default if frame_length is None else frame_length.dim("frame_length")))
    frames = move_axis(Sliding((n,), (step,), (1,), (0,), (0,)).windows(move_axis(signal, 2, 1), 0), 1, 3)
    if window is not None:
        frames = frames * reshape(window, (n, 1))
    return _transform(frames, n // 2 + 1 if onesided else n, -1)


def _transform(x: Tensor, bins: int, sign: int) -> Tensor:
    """Gives, for each k below `bins`, the sum over t of x[t] * exp(sign * 2 pi i * t * k / n)."""
    n = x.guards.fix(x.shape[-2])
    factor = max(d for d in range(1, math.isqrt(n) + 1) if n % d == 0)
    if n <= (MAX_DIRECT_PRIME if factor == 1 else MAX_DIRECT):
        return _direct(x, n, bins, sign)
    return _by_chirps(x, n, bins, sign) if factor == 1 else _by_factors(x, factor, n // factor, bins, sign)


def _direct(x: Tensor, n: int, bins: int, sign: int) -> Tensor:
    parts = x.guards.fix(x.shape[-1])
    roots = _roots(sign * np.outer(np.arange(n), np.arange(bins)), n)
    matrix = _pairs(np.stack([roots, 1j * roots][:parts], 1)).reshape(n * parts, bins * 2)
    y = dot(reshape(x, (*x.shape[:-2], n * parts)), x.builder.constant(matrix, x.dtype))
    return reshape(y, (*x.shape[:-2], bins, 2))


def _by_factors(x: Tensor, rows: int, columns: int, bins: int, sign: int) -> Tensor:
    """Transforms by Cooley and Tukey's method: the columns of the signal as a table, a twiddle, then the
    rows.
    """
    leading, n = x.shape[:-2], rows * columns
    y = _transform(move_axis(reshape(x, (*leading, rows, columns, x.shape[-1])), -2, -3), rows, sign)
    y = _times(y, _roots(sign * np.outer(np.arange(columns), np.arange(rows)), n))
    y = _transform(move_axis(y, -2, -3), math.ceil(bins / rows), sign)
    return narrow(reshape(move_axis(y, -2, -3), (*leading, y.shape[-2] * rows, 2)), -2, 0, bins)


def _by_chirps(x: Tensor, n: int, bins: int, sign: int) -> Tensor:
    """Transforms by Bluestein's method.

    2tk = t^2 + k^2 - (k - t)^2 makes the sum a convolution, which any longer transform can do.
    """
    size = 1 << (2 * n - 2).bit_length()
    chirp = _roots(sign * np.arange(n) ** 2, 2 * n)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()
    spectrum = _times(_transform(_fitted(_times(x, chirp), size), size, -1), np.fft.fft(kernel) / size)
    return _times(_transform(spectrum, bins, 1), chirp[:bins])


def _times(x: Tensor, factors: Array) -> Tensor:
    """Multiplies a signal by stored complex numbers."""
    if x.shape[-1] == 1:
        return x * x.builder.constant(_pairs(factors), x.dtype)
    real, imaginary = factors.real[..., None], factors.imag[..., None] * [-1, 1]
    return x * x.builder.constant(real, x.dtype) + flip(x, -1) * x.builder.constant(imaginary, x.dtype)


def _roots(powers: Array, n: int) -> Array:
    """Gives the roots of unity exp(2 pi i * powers / n).

    The sine of pi is left at its 1e-16. Vocoders take a phase as the arctangent of imaginary / real, and
    would get 0 / 0 in the last bin whenever its real part cancels.
    """
    return np.asarray(np.exp(2j * np.pi * (powers % n) / n))


def _pairs(numbers: Array) -> Array:
    return np.stack([numbers.real, numbers.imag], -1)


def _fitted(x: Tensor, n: int) -> Tensor:
    """Cuts a signal, or pads it with zeros, to length `n`."""
    missing = maximum(n - x.shape[-2], 0)
    return narrow(pad(x, (0,) * x.rank, (*[0] * (x.rank - 2), missing, 0)), -2, 0, n)


def _checked(x: Tensor, parts: set[int]) -> Tensor:
    if x.rank < 2 or x.guards.fix(x.shape[-1]) not in parts:
        expected = " or ".join(map(str, sorted(parts)))
        raise ShapeError(
            f"expected a signal whose last axis has size {expected}, got {x.guards.show(x.shape)}"
        )
    return reshape(x, (*x.shape[:-1], x.guards.fix(x.shape[-1])))


def _checked_length(n: int) -> int:
    if not 1 <= n <= MAX_LENGTH:
        raise ShapeError(f"expected a transform of length 1 to {MAX_LENGTH:,}, got {n}")
    return n
