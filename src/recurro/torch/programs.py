"""Runs the passes of a source graph on torch's tensors, in torch's memory and on its current stream."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from recurro.compiler.jobs import Job, Shapes
from recurro.compiler.report import Explanation, explain
from recurro.compiler.segment import PlacedKernel
from recurro.compiler.training import Kind, Trainable
from recurro.errors import InputError
from recurro.frontends.torch.sketch import hint_of
from recurro.ir.dims import as_symbol, evaluate
from recurro.ir.source import Source
from recurro.runtime.locks import CompileLock

#: So many programs outlive their layers, for the next layer that is like one of them.
_KEPT_PROGRAMS = 32
_MAX_PASSES = 1024

_lock = CompileLock()
_programs: weakref.WeakValueDictionary[str, Program] = weakref.WeakValueDictionary()
_recent: deque[Program] = deque(maxlen=_KEPT_PROGRAMS)


def program_for(key: str, source: Callable[[str], Source]) -> Program:
    """`key` names the source, here and as the first argument of the ops."""
    if (program := _programs.get(key)) is None:
        with _lock:
            program = _programs.setdefault(key, Program(key, source(key)))
            _recent.append(program)
    return program


class Program:
    def __init__(self, key: str, source: Source) -> None:
        self.key, self.source = key, source
        #: The passes that last ran, by kind.
        self.latest: dict[Kind, Job] = {}
        self._engine = ""
        self._trainables: dict[tuple[Any, ...], Trainable] = {}
        self._passes: dict[tuple[Any, ...], _Pass] = {}

    def run(
        self, kind: Kind, tensors: Sequence[Any], wrt: tuple[int, ...], seeded: tuple[int, ...] | None = None
    ) -> list[torch.Tensor]:
        """`tensors` are those of `Trainable`, with None for one that the pass does not read."""
        types = [x if x is None else (x.shape, x.dtype, x.device) for x in tensors]
        key = (kind, wrt, seeded, torch.get_num_threads(), *types)
        if (found := self._passes.get(key)) is None:
            inputs = tensors[: len(self.source.inputs)]
            job = self._trainable(inputs, wrt).job(kind, _hints(inputs), None, seeded)
            found = _Pass(job, tensors)
            self._passes = dict([*self._passes.items(), (key, found)][-_MAX_PASSES:])
        self.latest = {**self.latest, kind: found.job} if kind == "backward" else {kind: found.job}
        self._engine = found.device.type
        return found.run(tensors)

    def blank_results(self, inputs: Sequence[torch.Tensor], wrt: tuple[int, ...]) -> list[torch.Tensor]:
        """Like those of the forward pass, for tensors whose sizes may be symbolic."""
        derivative = self._trainable(inputs, wrt).derivative(_hints(inputs))
        signature = derivative.signature
        dims = [
            pair
            for port, x in zip(signature.inputs, inputs, strict=True)
            for pair in zip(port.shape, x.shape, strict=True)
        ]
        sizes: dict[Any, Any] = {as_symbol(dim): size for dim, size in reversed(dims)}
        # Asking these of symbolic sizes makes them guards of torch's too.
        if not all(evaluate(dim, sizes) == size for dim, size in dims) or not all(
            x.holds(sizes) for x in signature.guards
        ):
            raise InputError(f"the shapes {_hints(inputs)} do not suit the layer")
        return [
            inputs[0].new_empty(
                [evaluate(dim, sizes) for dim in port.shape], dtype=getattr(torch, port.dtype.value)
            )
            for port in (*signature.outputs, *derivative.saved)
        ]

    def unread(self, inputs: Sequence[torch.Tensor], wrt: tuple[int, ...]) -> frozenset[int]:
        """The positions of the forward pass's inputs and results that no backward pass reads."""
        return _unread(self._trainable(inputs, wrt), _hints(inputs))

    def explain(self) -> Explanation:
        kernels = [
            PlacedKernel(self._engine, replace(kernel, name=f"{kind}:{kernel.name}"))
            for kind, job in self.latest.items()
            for kernel in job.kernels
        ]
        return explain(self.source.graph, kernels, {}, {})

    def _trainable(self, inputs: Sequence[torch.Tensor], wrt: tuple[int, ...]) -> Trainable:
        key = (wrt, inputs[0].device, torch.get_num_threads())
        if key not in self._trainables:
            device = key[1]
            if device.type not in ("cpu", "cuda", "meta"):
                raise InputError(f"expected tensors on the CPU or a CUDA device, got one on {device}")
            name, threads = (str(device), None) if device.type == "cuda" else ("cpu", key[2])
            self._trainables.setdefault(key, Trainable(self.source, wrt, device=name, threads=threads))
        return self._trainables[key]


class _Pass:
    """A job, for tensors that have been checked once to be of its types."""

    def __init__(self, job: Job, tensors: Sequence[Any]) -> None:
        self.job, self.device = job, tensors[0].device
        self._results = [(x.shape, getattr(torch, x.dtype.value)) for x in job.outputs]
        for n, (port, wanted, x) in enumerate(
            zip(job.executable.signature.inputs, job.inputs, tensors, strict=True)
        ):
            if x is None and n in job.unread:
                continue
            if x is not None and x.device != self.device:
                raise InputError(f"{port.name}: expected a tensor on {self.device}, got one on {x.device}")
            if x is None or (x.shape, x.dtype) != (wanted.shape, getattr(torch, wanted.dtype.value)):
                got = None if x is None else f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
                raise InputError(f"{port.name}: expected {wanted}, got {got}")

    def run(self, tensors: Sequence[Any]) -> list[torch.Tensor]:
        job, device = self.job, self.device
        inputs = [tensors[0] if x is None else x.contiguous() for x in tensors]
        results = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self._results]
        if device.type == "cpu":
            job.executable.run(list(map(_on_host, inputs)), job.sizes, list(map(_on_host, results)), None)
        else:
            scratch = torch.empty(job.scratch_size, dtype=torch.uint8, device=device)
            addresses = [x.data_ptr() for x in (*inputs, *results)]
            stream = torch._C._cuda_getCurrentRawStream(device.index)
            job.executable.run_at(scratch.data_ptr(), addresses, job.sizes, stream)  # type: ignore[attr-defined]
        return results


@functools.lru_cache(_MAX_PASSES)
def _unread(trainable: Trainable, shapes: Shapes) -> frozenset[int]:
    return trainable.unread(shapes)


def _on_host(tensor: torch.Tensor) -> Any:
    """Only its address counts, and NumPy has no bfloat16."""
    return (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def _hints(tensors: Sequence[torch.Tensor]) -> Shapes:
    return tuple([tuple(map(hint_of, x.shape)) for x in tensors])
