"""Moves a large model's plain weights out of memory, into a file that only this process can reach.

Kernels read the packed weights. The plain ones are needed again only to compile another variant or to save a
plan, so they are mapped from that file, and their pages are dropped after each use.
"""

import contextlib
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph, Node
from recurro.ir.source import Source
from recurro.plan.cache import nameless_file
from recurro.plan.container import ALIGNMENT
from recurro.runtime.os import drop_pages, is_mapped, map_file
from recurro.runtime.weights import aligned_copy, flat_bytes


def spilled(source: Source) -> Source:
    """Replaces the source's stored tensors by mapped copies, unless they are. Its nodes are changed in place.

    If the cache takes no file, the copies are in memory, so they never keep a model's bytes alive.
    """
    nodes = [node for node in _stored(source.graph) if not is_mapped(node.attributes["value"])]
    arrays = {id(x): x for x in (node.attributes["value"] for node in nodes)}
    copies = dict(
        zip(arrays, _mapped_copies(list(arrays.values())) or map(aligned_copy, arrays.values()), strict=True)
    )
    for node in nodes:
        node.attributes = {**node.attributes, "value": copies[id(node.attributes["value"])]}
    return replace(source, defaults={name: copies.get(id(x), x) for name, x in source.defaults.items()})


def _mapped_copies(arrays: Sequence[Array]) -> list[Array] | None:
    """Read-only copies that take memory only while they are in use, or None if the cache takes no file."""
    with contextlib.suppress(OSError), nameless_file() as file:
        starts = []
        for array in arrays:
            starts.append(file.seek(file.tell() + -file.tell() % ALIGNMENT))
            file.write(flat_bytes(array).data)
        file.flush()
        view = map_file(file.fileno(), file.tell())
        places = zip(arrays, starts, strict=True)
        return [np.frombuffer(view, x.dtype, x.size, start).reshape(x.shape) for x, start in places]
    return None


def drop_stored(graph: IRGraph) -> None:
    """Gives back the memory of its `mapped_weights`."""
    for array in mapped_weights(graph):
        drop_pages(array)


def mapped_weights(graph: IRGraph) -> list[Array]:
    """The stored tensors that are mapped from a file."""
    return [x for x in (node.attributes["value"] for node in _stored(graph)) if is_mapped(x)]


def _stored(graph: IRGraph) -> Iterator[Node]:
    """The constants that hold numbers, and that take at least a page."""
    for node in graph.walk():
        value = node.attributes.get("value") if node.op == "constant" else None
        if isinstance(value, np.ndarray) and value.nbytes >= mmap.PAGESIZE and value.dtype.kind not in "OU":
            yield node
