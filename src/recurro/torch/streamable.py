"""Checks that a module's frames give what its sequence does.

Work across steps outside a recurrence, such as a convolution along time, would be lost without a word.
"""

from collections.abc import Sequence

import numpy as np

from recurro.api.core import ModelCore
from recurro.api.model import Model
from recurro.compiler.options import Options
from recurro.compiler.pipeline import Request, run_passes
from recurro.errors import RecurroError, UnsupportedError
from recurro.frontends.torch.module import Traced
from recurro.ir.dims import Symbol, symbols_of
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import Node
from recurro.ir.signature import Port
from recurro.ops import primitives as p
from recurro.ops.primitives.views import replaced

#: The frames are compared with the sequence on at most this many steps.
_CHECKED_STEPS = 64
#: The graph is read as it would be for a sequence of this many.
_LONG = 1 << 16
_ADVICE = "Work across steps, such as a convolution along time, must be in a cell."


def require_streamable(whole: Traced, frame: Traced, example: list[Array]) -> None:
    _compare(whole, frame, example)
    _refuse_shifts(whole, example)


def on_reference(traced: Traced) -> Model:
    return Model(ModelCore(traced.source, Options("reference", None, None, {}, (), False)))


def agree(got: Array, expected: Array) -> bool:
    tolerance = 1e-3 if got.dtype.itemsize > 2 else 1e-1
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return got.shape == expected.shape and np.allclose(got, expected, 0, tolerance * scale, equal_nan=True)


def _compare(whole: Traced, frame: Traced, example: list[Array]) -> None:
    names = [info.name for info in whole.source.inputs]
    length = next(x.shape[axis] for x, axis in zip(example, whole.time, strict=True) if axis is not None)
    steps, rng = range(min(max(length, 8), _CHECKED_STEPS)), np.random.default_rng(0)
    feeds = {
        name: x if axis is None else _varied(x.take(steps, axis, mode="wrap"), axis, rng)
        for name, x, axis in zip(names, example, whole.time, strict=True)
    }
    states = {name: x for name, x in feeds.items() if name in frame.pairs.values()}

    def at(step: int) -> dict[str, Array]:
        given = zip(feeds.items(), whole.time, strict=True)
        return {k: x if axis is None else x.take([step], axis) for (k, x), axis in given if k not in states}

    stream = on_reference(frame).stream(initial=states)
    frames, expected = [stream.push(at(step)) for step in steps], on_reference(whole).run(feeds)
    for info in whole.source.outputs:
        if info.name in frames[0] and info.shape is not None:
            got, wanted = [outputs[info.name] for outputs in frames], expected[info.name]
            # A size without a name follows from others, as when the steps and the batch have been flattened.
            axes = [info.shape.index(size) for size in ("T", None) if size in info.shape]
            joined = np.concatenate(got, axes[0]) if axes and got[0].shape != wanted.shape else got[-1]
            if not agree(joined, wanted):
                raise UnsupportedError(
                    f"cannot stream the module: frame by frame, its output {info.name!r} is not what the "
                    f"sequence gives. {_ADVICE}"
                )


def _varied(x: Array, axis: int, rng: np.random.Generator) -> Array:
    """An example of zeros, or of one step, would hide what passes from one step to another."""
    if (x != x.take([0], axis)).any():
        return x
    if DType.of(x.dtype).is_float:
        return (x + rng.random(x.shape)).astype(x.dtype)
    return np.where(rng.random(x.shape) < 0.5, x, x == 0).astype(x.dtype)


def _refuse_shifts(whole: Traced, example: list[Array]) -> None:
    """A module may look further back than the comparison's steps reach."""
    steps = Symbol("T", 2)
    ports = [
        Port(info.name, DType.of(x.dtype), x.shape if axis is None else replaced(x.shape, axis, steps.dim))
        for info, x, axis in zip(whole.source.inputs, example, whole.time, strict=True)
    ]
    try:
        request = Request(whole.source, ports, {steps: _LONG})
        graph = run_passes(request, simplifying=("simplify", "dead-code")).graph
    except RecurroError as error:
        raise UnsupportedError(f"cannot stream the module: it takes no long sequence: {error}") from None
    if (node := next(filter(_shifts, graph.nodes), None)) is not None:
        names = [x.name for n, x in enumerate(whole.source.graph.walk()) if n in node.sources]
        raise UnsupportedError(f"cannot stream the module: {names[0]} moves data in time. {_ADVICE}")


def _shifts(node: Node) -> bool:
    """Whether it moves elements along an axis that grows with the sequence."""

    def along_time(*extents: Sequence[bool]) -> bool:
        sizes = node.operands[0].shape[-len(extents[0]) :]
        return any(symbols_of(size) and any(flags) for size, *flags in zip(sizes, *extents, strict=True))

    match p.primitive_of(node):
        case p.Conv(before=before):
            return along_time([n != 1 for n in node.operands[1].shape[2:]], [n != 0 for n in before])
        case p.Window(sizes):
            return along_time([n != 1 for n in sizes])
        case p.Pad() | p.Concat() | p.Slice():
            pairs = (pair for x in node.operands for pair in zip(x.shape, node.outputs[0].shape, strict=True))
            return any(a != b and symbols_of(a) and symbols_of(b) for a, b in pairs)
    return False
