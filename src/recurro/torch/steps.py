"""Runs the passes of a training step on torch's tensors, in torch's memory and on its current stream."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from recurro.compiler.variants.jobs import Job
from recurro.compiler.variants.passes import PassKind
from recurro.compiler.variants.training import Trainable
from recurro.errors import InputError
from recurro.ir.graph import TensorType
from recurro.runtime.abi import OpenMP
from recurro.runtime.os import prefer_huge_pages
from recurro.torch.precision import precision_by, switches_of

#: Tensors, of which some may be None where a function says so.
Tensors: TypeAlias = Sequence[Any]
#: A shape, a dtype and a device.
Type: TypeAlias = tuple[tuple[int, ...], torch.dtype, torch.device]

_ALIGNMENT = 256
#: From this size on glibc reuses no memory, so each call pays for the first touch of every page.
_ALWAYS_FRESH = 32 << 20


def _torchs_openmp() -> OpenMP | None:
    """The OpenMP runtime that torch uses. A library's handle also finds the symbols of its dependencies."""
    if not torch.backends.openmp.is_available():
        return None
    library, names = (
        ctypes.CDLL(torch._C.__file__),
        ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"),
    )
    return OpenMP(*(ctypes.cast(library[name], ctypes.c_void_p) for name in names))


_OPENMP = _torchs_openmp()
_OPENMP_AT = 0 if _OPENMP is None else ctypes.addressof(_OPENMP)


def types_of(tensors: Tensors) -> tuple[Type, ...]:
    return tuple([(x.shape, x.dtype, x.device) for x in tensors])


def given_among(seeds: Tensors) -> tuple[int, ...]:
    return tuple([n for n, seed in enumerate(seeds) if seed is not None])


class Step:
    """The passes for inputs of given types.

    The forward pass's results are its outputs and then the values that it saves. If they are `packed`, those
    lie in one tensor of bytes, which the allocator is far less likely to hand back to the system each time.
    """

    def __init__(self, trainable: Trainable, types: tuple[Type, ...]) -> None:
        self.wrt, self.types, self.device = trainable.wrt, types, types[0][2]
        self._trainable, self._shapes = trainable, tuple(tuple(shape) for shape, _, _ in types)
        self._switches = switches_of(trainable.source) if self.device.type == "cuda" else frozenset()
        self._kind: PassKind = "forward" if self.wrt else "inference"
        #: The jobs that last ran.
        self.jobs: dict[PassKind, Job] = {}
        self._passes: dict[tuple[tuple[int, ...] | None, str | None], _Pass] = {}
        self._forward = self._pass(self._kind)
        self._derivative = trainable.derivative(self._shapes)
        for info, wanted, given in zip(trainable.source.inputs, self._forward.inputs, types, strict=True):
            _require(info.name, wanted, given)
        self.count = len(trainable.source.outputs)
        saved = self._forward.outputs[self.count :]
        # The gaps keep arrays of one size from falling in the same cache sets.
        sizes = (_bytes_of(x) + -_bytes_of(x) % _ALIGNMENT + _ALIGNMENT for x in saved)
        *self._offsets, size = itertools.accumulate(sizes, initial=0)
        packed = [*self._forward.outputs[: self.count], ((size,), torch.uint8, self.device)]
        self._results = {False: self._forward.outputs, True: packed}
        # These are no cached properties, whose lock in Python 3.11 a fork can leave held.
        unread = trainable.unread(self._shapes) if self.wrt else ()
        #: The positions of the results, the outputs and the inputs that no backward pass reads.
        self.unread = frozenset(n - len(types) for n in unread)
        self.unread_outputs = self.unread & frozenset(range(self.count))
        self.unread_inputs = [n for n in unread if n < len(types)]

    def forward(self, inputs: Tensors, packed: bool = False) -> list[torch.Tensor]:
        results = _allocated(self._results[packed])
        inputs = list(map(_dense, inputs))
        self._pass(self._kind).run([x.data_ptr() for x in inputs] + self._addresses(results, packed))
        return results

    def backward(
        self, inputs: Tensors, results: Tensors, seeds: Tensors, packed: bool = False
    ) -> list[torch.Tensor]:
        """Gives the gradients. Each of the outputs' `seeds` may be None, and so may an `unread` result."""
        # Autograd has zeros that own no memory.
        seeded = tuple([n for n, seed in enumerate(seeds) if seed is not None and not seed._is_zerotensor()])
        found = self._pass("backward", seeded)
        given = [*inputs, *results, *[seeds[n] for n in seeded]]
        wanted = (*self.types, *self._results[packed], *found.inputs[len(found.inputs) - len(seeded) :])
        for n, (x, kind) in enumerate(zip(given, wanted, strict=True)):
            if x is not None or n - len(inputs) not in self.unread:
                _require("a tensor for backward", kind, x if x is None else (x.shape, x.dtype, x.device))
        given = [inputs[0] if x is None else _dense(x) for x in given]
        gradients, last = _allocated(found.outputs), len(given) - len(seeded)
        found.run(self._addresses(given[:last], packed) + [x.data_ptr() for x in given[last:] + gradients])
        return gradients

    def unreached(self, seeds: Tensors) -> frozenset[int]:
        """The positions of the inputs that autograd would give no gradient."""
        return self._derivative.unreached(given_among(seeds))

    def unpacked(self, results: Tensors) -> list[torch.Tensor]:
        saved = zip(self._offsets, self._forward.outputs[self.count :], strict=True)
        views = [results[-1][at : at + _bytes_of(x)].view(x[1]).view(x[0]) for at, x in saved]
        return [*results[:-1], *views]

    def _pass(self, kind: PassKind, seeded: tuple[int, ...] | None = None) -> "_Pass":
        """As in torch, each pass has the precision that the switches ask for when it runs."""
        key = seeded, precision_by(self._switches)
        if (found := self._passes.get(key)) is None:
            found = self._passes[key] = _Pass(
                self._trainable.job(kind, self._shapes, None, *key), self.device
            )
        self.jobs[kind] = found.job
        return found

    def _addresses(self, tensors: Tensors, packed: bool) -> list[int]:
        addresses = [x.data_ptr() for x in tensors]
        if packed:
            start = addresses.pop()
            addresses += [start + offset for offset in self._offsets]
        return addresses


class _Pass:
    def __init__(self, job: Job, device: torch.device) -> None:
        def typed(x: TensorType) -> Type:
            return tuple(map(int, x.shape)), getattr(torch, x.dtype.value), device  # type: ignore[arg-type]

        self.job, self._gpu = job, device if device.type == "cuda" else None
        self.inputs, self.outputs = list(map(typed, job.inputs)), list(map(typed, job.outputs))
        self._run_at = job.executable.run_at  # type: ignore[attr-defined]

    def run(self, addresses: list[int]) -> None:
        if 0 in addresses:
            self._require_memory(addresses)
        if self._gpu is None:
            self._run_at(0, addresses, self.job.sizes, _OPENMP_AT)
        else:
            scratch = torch.empty(self.job.scratch_size, dtype=torch.uint8, device=self._gpu)
            stream = torch._C._cuda_getCurrentRawStream(self._gpu.index)
            self._run_at(scratch.data_ptr(), addresses, self.job.sizes, stream)

    def _require_memory(self, addresses: list[int]) -> None:
        for n, port in enumerate(self.job.executable.signature.inputs):
            if not addresses[n] and _bytes_of(self.inputs[n]) and n not in self.job.unread:
                raise InputError(f"{port.name}: expected a tensor with data, but its storage has been freed")


def _dense(x: torch.Tensor) -> torch.Tensor:
    """A row-major tensor whose memory holds its values. A view such as `z.conj().imag` holds them negated."""
    return (x.resolve_neg() if x.is_neg() else x).contiguous()


def _allocated(types: Sequence[Type]) -> list[torch.Tensor]:
    tensors = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in types]
    for x in tensors:
        if x.is_cpu and x.nbytes >= _ALWAYS_FRESH:
            prefer_huge_pages(x.data_ptr(), x.nbytes)
    return tensors


def _bytes_of(kind: Type) -> int:
    return math.prod(kind[0]) * int(kind[1].itemsize)


def _require(name: str, wanted: Type, given: Type | None) -> None:
    if given == wanted:
        return
    if given is not None and given[2] != wanted[2]:
        raise InputError(f"{name}: expected a tensor on {wanted[2]}, got one on {given[2]}")
    expected, got = (x and f"{str(x[1]).removeprefix('torch.')}{list(x[0])}" for x in (wanted, given))
    raise InputError(f"{name}: expected {expected}, got {got}")
