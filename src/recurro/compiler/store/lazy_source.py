"""Puts off reading a model's graph, so that saved code runs without it and without importing the ops."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from recurro.ir.source import Source, TensorInfo


class LazySource(NamedTuple):
    """A model's declared interface, and a function that reads its `Source` once and then gives that again."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    metadata: Mapping[str, str]
    defaults: Collection[str]
    source: Callable[[], Source]


def lazy_source_of(source: Source) -> LazySource:
    return LazySource(source.inputs, source.outputs, source.metadata, source.defaults, lambda: source)


def once(read: Callable[[], Source]) -> Callable[[], Source]:
    """Remembers what `read` gives. Threads that race may each call it, but all get the same result."""
    first: dict[None, Source] = {}
    return functools.cache(lambda: first.setdefault(None, read()))
