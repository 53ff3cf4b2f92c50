"""Runs the passes of a training step on torch's tensors, in torch's memory and on its current stream."""

import ctypes
import itertools
from typing import Any

import torch

from recurro.compiler.training.jobs import Job
from recurro.compiler.training.passes import PassKind
from recurro.compiler.training.trainable import Trainable
from recurro.errors import InputError
from recurro.ir.graph import TensorType
from recurro.runtime.abi import OpenMP
from recurro.torch.running.precision import precision_by, switches_of
from recurro.torch.running.tensors import Allocator, Tensors, Type, bytes_of, dense, given_among, require

_ALIGNMENT = 256
_address_of = torch.Tensor.data_ptr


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
            require(info.name, wanted, given)
        self.count = len(trainable.source.outputs)
        saved = self._forward.outputs[self.count :]
        # The gaps keep arrays of one size from falling in the same cache sets.
        sizes = (bytes_of(x) + -bytes_of(x) % _ALIGNMENT + _ALIGNMENT for x in saved)
        *self._offsets, size = itertools.accumulate(sizes, initial=0)
        packed = [*self._forward.outputs[: self.count], ((size,), torch.uint8, self.device)]
        self._results = {False: self._forward.results, True: Allocator(packed, self.device)}
        # These are no cached properties, whose lock in Python 3.11 a fork can leave held.
        unread = trainable.unread(self._shapes) if self.wrt else ()
        #: The positions of the results, the outputs and the inputs that no backward pass reads.
        self.unread = frozenset(n - len(types) for n in unread)
        self.unread_outputs = self.unread & frozenset(range(self.count))
        self.unread_inputs = [n for n in unread if n < len(types)]

    def forward(self, inputs: Tensors) -> list[torch.Tensor]:
        return self.run_forward(list(map(dense, inputs)), False)

    def run_forward(self, inputs: Tensors, packed: bool) -> list[torch.Tensor]:
        """As `forward`, for inputs that are `dense` already."""
        results = self._results[packed].allocate()
        addresses = list(map(_address_of, (*inputs, *results)))
        if packed:
            self._unpack(addresses, len(addresses) - 1)
        (self._pass(self._kind) if self._switches else self._forward).run(addresses)
        return results

    def backward(
        self, inputs: Tensors, results: Tensors, seeds: Tensors, packed: bool = False
    ) -> list[torch.Tensor]:
        """Gives the gradients. Each of the outputs' `seeds` may be None, and so may an `unread` result."""
        # Autograd has zeros that own no memory.
        seeded = tuple([n for n, seed in enumerate(seeds) if seed is not None and not seed._is_zerotensor()])
        found = self._pass("backward", seeded)
        given = [*inputs, *results, *[seeds[n] for n in seeded]]
        wanted = (*self.types, *self._results[packed].types, *found.inputs[len(found.inputs) - len(seeded) :])
        for n, (x, kind) in enumerate(zip(given, wanted, strict=True)):
            if x is not None or n - len(inputs) not in self.unread:
                require("a tensor for backward", kind, x if x is None else (x.shape, x.dtype, x.device))
        return self.run_backward([inputs[0] if x is None else dense(x) for x in given], seeded, packed)

    def run_backward(self, given: Tensors, seeded: tuple[int, ...], packed: bool) -> list[torch.Tensor]:
        """As `backward`, for the inputs, the results and the seeds at `seeded`, all checked and `dense`.

        Any tensor may stand for one that is unread.
        """
        found = self._pass("backward", seeded)
        gradients = found.results.allocate()
        addresses = list(map(_address_of, (*given, *gradients)))
        if packed:
            self._unpack(addresses, len(self.types) + self.count)
        found.run(addresses)
        return gradients

    def compile_backward(self) -> None:
        """Compiles now the backward pass in which every output has a gradient, if there is such a pass."""
        if self.wrt:
            self._trainable.job("backward", self._shapes)

    def result_count(self, packed: bool) -> int:
        return len(self._results[packed].types)

    def unreached(self, seeds: Tensors) -> frozenset[int]:
        """The positions of the inputs that autograd would give no gradient."""
        return self._derivative.unreached(given_among(seeds))

    def unpacked(self, results: Tensors) -> list[torch.Tensor]:
        saved = zip(self._offsets, self._forward.outputs[self.count :], strict=True)
        views = [results[-1][at : at + bytes_of(x)].view(x[1]).view(x[0]) for at, x in saved]
        return [*results[:-1], *views]

    def _pass(self, kind: PassKind, seeded: tuple[int, ...] | None = None) -> "_Pass":
        """As in torch, each pass has the precision that the switches ask for when it runs."""
        key = seeded, precision_by(self._switches) if self._switches else None
        if (found := self._passes.get(key)) is None:
            found = self._passes[key] = _Pass(
                self._trainable.job(kind, self._shapes, None, *key), self.device
            )
        self.jobs[kind] = found.job
        return found

    def _unpack(self, addresses: list[int], at: int) -> None:
        """Replaces the address of the packed tensor with those of its parts."""
        addresses[at : at + 1] = map(addresses[at].__add__, self._offsets)


class _Pass:
    def __init__(self, job: Job, device: torch.device) -> None:
        def typed(x: TensorType) -> Type:
            return tuple(map(int, x.shape)), getattr(torch, x.dtype.value), device  # type: ignore[arg-type]

        self.job, self._gpu = job, device.index if device.type == "cuda" else None
        self.inputs, self.outputs = list(map(typed, job.inputs)), list(map(typed, job.outputs))
        self.results = Allocator(self.outputs, device)
        executable: Any = job.executable
        if self._gpu is None:
            self._run = executable.bound_at(job.sizes, _OPENMP_AT)
        else:
            self._run = executable.run_at
            self._scratch = Allocator([((job.scratch_size,), torch.uint8, device)], device)

    def run(self, addresses: list[int]) -> None:
        if not all(addresses):
            self._require_memory(addresses)
        if self._gpu is None:
            self._run(*addresses)
        else:
            (scratch,), stream = self._scratch.allocate(), torch._C._cuda_getCurrentRawStream(self._gpu)
            self._run(scratch.data_ptr(), addresses, self.job.sizes, stream)

    def _require_memory(self, addresses: list[int]) -> None:
        for n, port in enumerate(self.job.executable.signature.inputs):
            if not addresses[n] and bytes_of(self.inputs[n]) and n not in self.job.unread:
                raise InputError(f"{port.name}: expected a tensor with data, but its storage has been freed")
