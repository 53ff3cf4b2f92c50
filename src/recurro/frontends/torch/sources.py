"""Makes a source graph of what a recorder has recorded, and finds for which sizes it holds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from recurro.frontends.torch.parts import stored_shape
from recurro.frontends.torch.recorder import Recorder
from recurro.frontends.torch.sketch import Size, dtype_of, hint_of, is_fixed
from recurro.ir.source import Source, TensorInfo

#: A size, or the name of a free one.
Dims: TypeAlias = tuple[int | str, ...]


def declared(shape: Sequence[Size], named: Mapping[str, Size]) -> Dims:
    """A size that is still free goes by the first of its names."""
    names = {str(size): name for name, size in reversed(list(named.items())) if not is_fixed(size)}
    return tuple(names.get(str(size)) or hint_of(size) for size in shape)


def recorded_source(
    recorder: Recorder,
    given: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    named: Mapping[str, Size],
) -> Source:
    """`given` has a fake tensor for each input."""
    graph = recorder.sketch.finish([recorder.term(y).to(dtype_of(y.dtype)) for y in results])
    inputs = [
        TensorInfo(value.name, dtype_of(x.dtype).numpy, declared(stored_shape(x), named))
        for value, x in zip(graph.inputs, given, strict=True)
    ]
    outputs = [TensorInfo(f"result_{n}", dtype_of(y.dtype).numpy, None) for n, y in enumerate(results)]
    return Source(graph, tuple(inputs), tuple(outputs))


def pinned_symbols(recorder: Recorder, sizes: Iterable[Size]) -> dict[Any, int]:
    """Values for some symbols, with which torch's guards hold whatever the others are.

    A reshape compares products of all its sizes, but only some of them matter, such as a width that is
    divided among heads. So the guards with the fewest symbols go first, and may settle the rest.
    """
    shapes, hints = recorder.shapes, {size.node.expr: hint_of(size) for size in sizes if not is_fixed(size)}
    narrowed = {s for s, span in shapes.var_to_range.items() if span.lower > 2 or span.upper.is_Integer}
    pinned = {s: hints[s] for s in narrowed & hints.keys()}
    for guard in sorted(shapes.get_nontrivial_guards(), key=lambda guard: len(guard.free_symbols)):
        left = guard.subs(pinned)
        if left.free_symbols and not shapes.bound_sympy(left).lower:
            pinned |= {s: hints[s] for s in left.free_symbols & hints.keys()}
    return pinned
