"""A job is the code of one pass for one call's sizes and strides, which runs in the caller's memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from recurro.compiler.training.passes import PassInterface
from recurro.engines.engine import Compiled
from recurro.ir.dims import Dim, Shape, Symbol, evaluate
from recurro.ir.graph import TensorType
from recurro.ir.signature import Port, Signature
from recurro.ir.strides import dense_strides, stride_order

Shapes: TypeAlias = tuple[tuple[int, ...], ...]
#: For each input and then each output, its strides in elements, or None if it is row-major.
Strides: TypeAlias = tuple[tuple[int, ...] | None, ...]


class Job:
    """Compiled code with the values of its symbols. It never looks at the inputs at `unread`."""

    def __init__(self, compiled: Compiled, sizes: Mapping[Symbol, int], unread: frozenset[int]) -> None:
        self.executable, self.kernels = compiled.executable, compiled.kernels
        self.sizes, self.unread = sizes, unread
        #: The job that packs the steady inputs into this one's last inputs.
        self.setup: Job | None = Job(compiled.setup, {}, frozenset()) if compiled.setup else None
        signature = self.executable.signature
        self.inputs, self.outputs = types_of(signature.inputs, sizes), types_of(signature.outputs, sizes)
        self.scratch_size = self.executable.workspace_size(sizes)

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any, stream: int | None) -> None:
        """Runs it, and checks nothing. No output may overlap another array."""
        self.executable.run_in(scratch, inputs, self.sizes, outputs, stream)


def types_of(ports: Sequence[Port], sizes: Mapping[Symbol, int]) -> tuple[TensorType, ...]:
    return tuple(TensorType(x.dtype, tuple(evaluate(dim, sizes) for dim in x.shape)) for x in ports)


def with_strides(interface: PassInterface, sizes: Mapping[Symbol, int], strides: Strides | None) -> Signature:
    """The pass's signature for arrays that have these strides."""
    signature, count = interface.signature, len(interface.signature.inputs)
    ports = (*signature.inputs, *signature.outputs)
    laid = [
        port if given is None or n in interface.unread else _laid_out(port, sizes, given)
        for n, (port, given) in enumerate(zip(ports, strides or [None] * len(ports), strict=True))
    ]
    return Signature(tuple(laid[:count]), tuple(laid[count:]), signature.guards)


def _laid_out(port: Port, sizes: Mapping[Symbol, int], given: Sequence[int]) -> Port:
    """A stride that just spans the finer axes is written in their sizes, so new lengths compile nothing."""
    shape = [evaluate(dim, sizes) for dim in port.shape]
    dense: Shape = dense_strides(port.shape, range(len(shape)))
    strides: list[Dim] = list(dense)
    reach: Dim = 1
    for axis in reversed(stride_order(shape, given)):
        if shape[axis] != 1:
            strides[axis] = reach if evaluate(reach, sizes) == given[axis] else given[axis]
            reach = strides[axis] * port.shape[axis] if given[axis] else reach
    return port if 0 in shape or tuple(strides) == dense else replace(port, strides=tuple(strides))
