"""Reads a plan as far as is needed to run its code. Its graph is left until it is asked for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from recurro.compiler.options import ENGINES, Options, Rule
from recurro.compiler.store.lazy_source import LazySource, once
from recurro.errors import PlanError
from recurro.frontends.model_file import other_format
from recurro.ir.source import Source
from recurro.plan.cache import has_a_name, nameless_copy
from recurro.plan.container import Container, Kind, checked_size, map_open_file, open_regular, read_open_file
from recurro.plan.tables import Record, decode
from recurro.plan.tensors import unpack_extents, unpack_info

#: A larger plan is mapped from a copy, since about half of it is plain weights, which only compiling reads.
MAX_HELD_BYTES = 8 << 20


class Place(NamedTuple):
    """Names a segment: the stored tensors that feeds replace, and a key, which is "" for the whole graph."""

    replaced: tuple[str, ...]
    key: str


class Plan:
    """An open plan file, with its `PlanSegment` records by place. `name` is for messages."""

    def __init__(self, container: Container, name: str) -> None:
        record = decode("Plan", container.root)
        self.container, self.name, self.release = container, name, record["release"]
        self.options = _options(record["options"])
        self.segments = {Place(tuple(x["replaced"]), x["key"]): x for x in record["segments"]}
        declared = (
            tuple(map(unpack_info, record["inputs"])),
            tuple(map(unpack_info, record["outputs"])),
            {entry["key"]: entry["value"] for entry in record["metadata"]},
            dict.fromkeys(record["defaults"]),
        )
        # With no cycle through `self`, a dropped model's weights are freed at once.
        read = once(lambda: _read_source(container, record["source"], declared))
        self.declared = LazySource(*declared, read)
        if not all(name in self.declared.defaults for place in self.segments for name in place.replaced):
            raise PlanError("it is malformed: a segment is fed a tensor that the model does not store")


def _read_source(container: Container, section: int, declared: tuple[Any, ...]) -> Source:
    from recurro.frontends.origin import OnnxOrigin
    from recurro.plan.source import unpack_source

    source = unpack_source(container.section(section), container, OnnxOrigin)
    inputs, outputs, _, defaults = declared
    if (source.inputs, source.outputs, set(source.defaults)) != (inputs, outputs, set(defaults)):
        raise PlanError("it is malformed: it declares other inputs or outputs than its graph does")
    return source


def open_plan(path: str | os.PathLike[str]) -> Plan:
    """Opens a plan so that nothing done to its file later matters."""
    with open_regular(path) as file:
        start = file.peek()
        try:
            size = checked_size(file, Kind.PLAN)
        except PlanError:
            if other := other_format(start):
                raise PlanError(f"it is not a recurro plan but {other}") from None
            raise
        if size > MAX_HELD_BYTES and has_a_name(file.fileno()):
            with suppress(OSError), nameless_copy(file, size) as copy:
                return Plan(map_open_file(copy, Kind.PLAN), os.fspath(path))
        return Plan(read_open_file(file, Kind.PLAN), os.fspath(path))


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turns the errors of reading a plan into a PlanError that starts with the plan's name."""
    try:
        yield
    except (OSError, PlanError) as error:
        reason = error.strerror if isinstance(error, OSError) else str(error)
        raise PlanError(f"cannot load {name}: {reason}") from None


def _options(record: Record) -> Options:
    rules = tuple(Rule(**rule) for rule in record["placement"])
    if not all(rule.engine in ENGINES for rule in rules):
        raise PlanError("it is malformed: its placement names an unknown engine")
    shapes = {shape["name"]: unpack_extents(shape["dims"]) for shape in record["shapes"]}
    device, threads, precision = map(record.get, ("device", "threads", "precision"))
    return Options(str(device), threads, precision, shapes, rules, record["fallback"])
