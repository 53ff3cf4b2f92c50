"""Trials of damaged files. Each reads and runs one, and may raise a `RecurroError` but nothing else."""

import functools
import hashlib
import runpy
import struct
import tempfile
from pathlib import Path

import numpy as np

import recurro
from recurro.ir.text import to_text
from recurro.plan import container
from recurro.plan.tables import decode, encode
from support.graph_ops import EXAMPLES, example_graph
from support.ir_parser import from_text
from support.random_graphs import RandomGraph
from support.stress.corpus import TESTS, pick, sound_model
from support.stress.mutations import mutate_model, mutate_record, mutated_bytes, mutated_text

#: Mutants share their originals, which take longer to make than most mutants take to refuse.
_MUTANTS_OF_ONE = 10


def mutated_model(seed):
    rng = np.random.default_rng([seed, 1])
    model, feeds = sound_model(rng)
    if rng.random() < 0.1:
        return mutated_bytes(rng, model.SerializeToString()), feeds
    for _ in range(pick(rng, [1, 1, 1, 2, 2, 3])):
        mutate_model(rng, model)
    return model.SerializeToString(), feeds


def model_trial(seed):
    data, feeds = mutated_model(seed)
    _use(recurro.compile(data, device="cpu" if seed % 8 else "reference", threads=1), feeds)


def plan_trial(seed):
    data, feeds = _sound_plan(seed // _MUTANTS_OF_ONE)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mutant.rcr")
        path.write_bytes(_forged(np.random.default_rng([seed, 2]), data, container.Kind.PLAN, "Plan"))
        _use(recurro.load(path), feeds)


def graph_trial(seed):
    data, buffers = _sound_graph(seed // _MUTANTS_OF_ONE)
    forged = _forged(np.random.default_rng([seed, 3]), data, container.Kind.GRAPH, "DescribedGraph")
    recurro.Graph.from_bytes(forged).build().execute(buffers)


def text_trial(seed):
    to_text(from_text(mutated_text(np.random.default_rng([seed, 4]), _sound_text(seed // _MUTANTS_OF_ONE))))


def _use(model, feeds):
    """The feeds follow what the mutant declares, so that a change there is not the end of it."""
    fitted = {}
    for info in model.inputs:
        given = np.asarray(feeds.get(info.name, 1))
        shape = given.shape if info.shape is None else info.shape
        sizes = [
            d if isinstance(d, int) else own for d, own in zip(shape, given.shape + (2,) * 64, strict=False)
        ]
        if len(sizes) <= 32 and np.prod([max(n, 1) for n in sizes], dtype=object) < 10**6:
            with np.errstate(all="ignore"):
                fitted[info.name] = np.resize(given.astype(info.dtype), sizes)
    repr(model)
    model.run(fitted)
    str(model.explain())


@functools.lru_cache(maxsize=1)
def _sound_plan(number):
    """Its variants are the reference engine's. An untrusted plan's code is never read, so it needs none."""
    model, feeds = sound_model(np.random.default_rng([number, 5]))
    compiled = recurro.compile(model, device="reference", threads=1)
    compiled.prepare(feeds)
    compiled.core.options = type(compiled.core.options)(**vars(compiled.core.options) | {"device": "cpu"})
    with tempfile.TemporaryDirectory() as folder:
        compiled.save(Path(folder, "sound.rcr"))
        return Path(folder, "sound.rcr").read_bytes(), feeds


@functools.lru_cache(maxsize=1)
def _sound_graph(number):
    if number % 4:
        graph, buffers, _ = example_graph(pick(np.random.default_rng(number), sorted(EXAMPLES)), padded=True)
        return graph.to_bytes(), buffers
    graph = runpy.run_path(TESTS / "api/graph/test_saved.py")["example"]()
    return graph.to_bytes(), {
        1: np.ones((3, 2), np.float32),
        2: np.array([0, 4, 6]),
        3: np.empty(4, np.float16),
    }


@functools.lru_cache(maxsize=1)
def _sound_text(number):
    draft = RandomGraph(number)
    return to_text(draft.finish(draft.outputs)[0], max_elements=None)


def _forged(rng, data, kind, root):
    """A saved file with a changed field or byte, and with its checksum put right."""
    opened = container.from_bytes(data, kind)
    sections = [*map(bytes, opened._sections), bytes(opened.root)]
    tables = {len(sections) - 1: root}
    if root == "Plan":
        tables[decode(root, opened.root)["source"]] = "Source"
    way = rng.random()
    if way < 0.1:
        forged = mutated_bytes(rng, data, start=40)
        return forged[:8] + hashlib.sha256(forged[40:]).digest() + forged[40:]
    number = pick(rng, [*tables, min(tables)]) if way > 0.3 else rng.integers(len(sections))
    if way < 0.45:
        sections[number] = mutated_bytes(rng, sections[number])
    else:
        sections[number] = _with_changed_field(rng, tables[number], sections[number])
    writer = container.SectionWriter(kind)
    writer._sections = list(map(memoryview, sections[:-1]))
    return writer.to_bytes(sections[-1])


def _with_changed_field(rng, root, data):
    while True:
        record = decode(root, data)
        mutate_record(rng, record)
        try:
            return encode(root, record)
        except (TypeError, KeyError, AttributeError, AssertionError, OverflowError, struct.error):
            continue  # The schema cannot hold the change.
