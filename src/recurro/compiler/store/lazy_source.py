"""A model's source, or a promise of it: saved code runs without the graph being read or the ops imported."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from recurro.ir.source import Source, TensorInfo


class LazySource(NamedTuple):
    """The first four fields repeat the source's own. `source` always gives the same object."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    metadata: Mapping[str, str]
    defaults: Collection[str]
    source: Callable[[], Source]


def lazy_source_of(source: Source) -> LazySource:
    return LazySource(source.inputs, source.outputs, source.metadata, source.defaults, lambda: source)


def once(read: Callable[[], Source]) -> Callable[[], Source]:
    """Threads that race may each read it, but all get the same one."""
    first: dict[None, Source] = {}
    return functools.cache(lambda: first.setdefault(None, read()))
