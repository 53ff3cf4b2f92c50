"""Keeps each source graph under a key, with the training steps that have been compiled from it."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import torch

from recurro.bounded import with_item
from recurro.compiler.options import Options
from recurro.compiler.segments.report import Explanation, explain_passes
from recurro.compiler.store.code_store import CodeStore
from recurro.compiler.training.jobs import Shapes
from recurro.compiler.training.passes import Differentiation
from recurro.compiler.training.trainable import Trainable
from recurro.errors import InputError
from recurro.frontends.derivatives import Derivation, derived_source
from recurro.frontends.torch.sketch import hint_of
from recurro.ir.dims import as_symbol, evaluate
from recurro.ir.source import Source
from recurro.runtime.locks import CompileLock
from recurro.torch.running.steps import Step
from recurro.torch.running.tensors import Tensors, given_among, types_of

#: A source with this in its metadata gives outputs that the caller may write to, on any device.
OWN_OUTPUTS = "own outputs"
#: So many programs outlive their layers, for the next layer that is like one of them.
_KEPT_PROGRAMS = 32
_MAX_STEPS = 1024

_lock = CompileLock()
_programs: weakref.WeakValueDictionary[str, LayerProgram] = weakref.WeakValueDictionary()
_recent: deque[LayerProgram] = deque(maxlen=_KEPT_PROGRAMS)
#: What eager calls remember, by name. A new program empties it, so that it keeps none that `_recent` drops.
remembered: dict[Hashable, Any] = {}


def program_for(key: str, source: Callable[[str], Source]) -> LayerProgram:
    """Finds or makes the program that `key` names. The ops take that key as their first argument."""
    if (program := _programs.get(key)) is None:
        with _lock:
            program = _programs.setdefault(key, LayerProgram(key, source(key)))
            _recent.append(program)
            remembered.clear()
    return program


class LayerProgram:
    """A layer's source graph, with a `Step` for each set of input types that it has met."""

    def __init__(self, key: str, source: Source) -> None:
        self.key, self.source = key, source
        #: The step that was last asked for.
        self.latest: Step | None = None
        self._trainables: dict[tuple[Any, ...], Trainable] = {}
        self._steps: dict[tuple[Any, ...], Step] = {}
        self._derived: dict[Derivation, LayerProgram] = {}

    def derived(self, how: Derivation) -> LayerProgram:
        """The program of one of its derivatives, which lives as long as this one."""
        if how not in self._derived:
            self._derived[how] = program_for(how.key(self.key), lambda _: derived_source(self.source, how))
        return self._derived[how]

    def step(self, inputs: Tensors, wrt: tuple[int, ...]) -> Step:
        """The step for these inputs, of which those at the positions `wrt` get gradients."""
        key = (wrt, types_of(inputs), _threads(inputs))
        if (step := self._steps.get(key)) is None:
            step = Step(self._trainable(inputs, wrt), key[1])
            self._steps = with_item(self._steps, key, step, _MAX_STEPS)
        self.latest = step
        return step

    def blank_results(self, inputs: Tensors, wrt: tuple[int, ...]) -> list[torch.Tensor]:
        """Empty tensors like the forward pass's results, for inputs whose sizes may be symbolic."""
        derivative = self._trainable(inputs, wrt).derivative(_hints(inputs))
        signature = derivative.signature
        dims = [
            pair
            for port, x in zip(signature.inputs, inputs, strict=True)
            for pair in zip(port.shape, x.shape, strict=True)
        ]
        sizes: dict[Any, Any] = {as_symbol(dim): size for dim, size in reversed(dims)}
        # Asking these of symbolic sizes makes them guards of torch's too.
        if not all(evaluate(dim, sizes) == size for dim, size in dims) or not signature.holds(sizes):
            raise InputError(f"the shapes {_hints(inputs)} do not suit the layer")
        return [
            inputs[0].new_empty(
                [evaluate(dim, sizes) for dim in port.shape], dtype=getattr(torch, port.dtype.value)
            )
            for port in (*signature.outputs, *derivative.saved)
        ]

    def unread(self, inputs: Tensors, wrt: tuple[int, ...]) -> frozenset[int]:
        """The positions of the forward pass's inputs and results that no backward pass reads."""
        return _unread(self._trainable(inputs, wrt), _hints(inputs))

    def unreached(self, inputs: Tensors, wrt: tuple[int, ...], seeds: Tensors) -> frozenset[int]:
        """As `Step.unreached`, for tensors whose sizes may be symbolic."""
        return self._trainable(inputs, wrt).derivative(_hints(inputs)).unreached(given_among(seeds))

    def flops(self, inputs: Tensors, wrt: tuple[int, ...], seeds: Tensors | None) -> int:
        """The arithmetic in the products of the forward pass, or with `seeds` of the backward pass."""
        shapes, seeded = _hints(inputs), None if seeds is None else given_among(seeds)
        return self._trainable(inputs, wrt).flops(shapes, seeded)

    def explain(self) -> Explanation:
        assert self.latest is not None
        passes = ((kind, job.kernels) for kind, job in self.latest.jobs.items())
        return explain_passes(self.source.graph, self.latest.device.type, passes)

    def _trainable(self, inputs: Tensors, wrt: tuple[int, ...]) -> Trainable:
        key = _, device, threads = wrt, inputs[0].device, _threads(inputs)
        if key not in self._trainables:
            if device.type not in ("cpu", "cuda", "meta"):
                raise InputError(f"expected tensors on the CPU or a CUDA device, got one on {device}")
            name = str(device) if device.type == "cuda" else "cpu"
            # Torch's CPU layers let the caller write to y before the backward pass, and cuDNN's do not.
            how = Differentiation(wrt, copies_outputs=name == "cpu" or OWN_OUTPUTS in self.source.metadata)
            self._trainables.setdefault(
                key, Trainable(self.source, how, CodeStore(Options(name, threads), self.key))
            )
        return self._trainables[key]


@functools.lru_cache(_MAX_STEPS)
def _unread(trainable: Trainable, shapes: Shapes) -> frozenset[int]:
    return trainable.unread(shapes)


def _threads(inputs: Tensors) -> int | None:
    return None if inputs[0].is_cuda else torch.get_num_threads()


def _hints(tensors: Tensors) -> Shapes:
    return tuple([tuple(map(hint_of, x.shape)) for x in tensors])
