"""A `ChunkScan` that is fitted to a GPU gives what it gave, from kernels that fill the GPU."""

import pytest

from recurro.engines.reference import ReferenceEngine
from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.passes.fit import splitting
from recurro.passes.fit.fitting import fit_to_gpu
from support.chunked import Training, widths
from support.random_graphs import engine_for


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(splitting, "_ROWS", 4)
    monkeypatch.setattr(splitting, "_COLUMNS", 2)
    monkeypatch.setattr(splitting, "_ALIGNMENT", 1)


def fitted(blocks, dtype=DType.F32, room=1 << 20, keys=8, **form):
    training = Training(7, (2,), widths(keys, 4, **form), 4, dtype, for_gpu=True)
    training.rewrite(lambda graph, guards: fit_to_gpu(graph, guards, blocks, room))
    return training


def kernels(graph):
    """The items of each scan, with whether it is sequential."""
    scans = (op for node in graph.nodes if isinstance(op := p.primitive_of(node), p.ChunkScan))
    return [(op.items, op.carries > 0) for op in scans]


@pytest.mark.parametrize(
    ("blocks", "form"),
    [(4, {"gate": "head", "value_gate": True}), (64, {"gate": "head", "delta": "channel"})],
    ids=str,
)
def test_both_passes_still_match_the_loop(form, blocks):
    fitted(blocks, **form).check(ReferenceEngine())


def test_yields_stay_with_carries_whose_pieces_fill_the_gpu():
    training = fitted(4, gate="head", delta="head")
    training.check(ReferenceEngine())
    forward, backward = map(kernels, training.graphs)
    assert forward == [((2,), False), ((2, 2), True)]
    assert backward == [((2,), False), ((2, 2), True), ((2,), False)]


def test_few_items_leave_only_the_cycle_in_the_sequential_kernel():
    training = fitted(64, DType.BF16, gate="head")
    for graph in training.graphs:
        assert kernels(graph) == [((2,), False), ((2, 2, 2), True), ((2,), False)]
        (cycle,) = (node for node in graph.nodes if node.attributes.get("carries"))
        assert sum(node.op == p.Matmul.name for node in cycle.regions[0].nodes) == 1
        assert [y.dtype for y in cycle.outputs] == [DType.F32, DType.BF16]
    training.check(ReferenceEngine(), 1e-2)


def test_a_body_that_is_too_large_computes_its_keys_gradients_in_pieces():
    training = fitted(4, room=3000, keys=32, gate="channel", delta="head", logs=True)
    (whole, _), (pieces, _) = kernels(training.graphs[1])[-2:]
    assert whole == (2,) and len(pieces) == 2
    training.check(ReferenceEngine())


def test_columns_that_are_no_power_of_two_are_split_too():
    training = Training(7, (2,), widths(4, 9, delta="head"), 4, for_gpu=True)
    training.rewrite(lambda graph, guards: fit_to_gpu(graph, guards, 8, 1 << 20))
    assert all(((2, 3), True) in kernels(graph) for graph in training.graphs)
    training.check(ReferenceEngine())


def test_the_engines_run_the_pieces(native_device):
    fitted(64).check(engine_for(native_device))
