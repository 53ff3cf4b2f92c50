"""Random models give the same on every engine as in ONNX Runtime, and touch no memory but their own."""

import faulthandler
import functools

import numpy as np
import pytest

import recurro
from recurro.lower.kernels import Map, Store
from recurro.lower.scalar import Load, new_axis
from support.layers import Layer, optional_operands
from support.programs import Sketch
from support.random_graphs import RandomGraph, engine_for
from support.stress import campaign, differential, kernel_families
from support.stress.guard_pages import guard_pages
from support.stress.onnx_graphs import random_model


def test_random_models_agree_on_the_cpu():
    assert not campaign.faults(functools.partial(differential.trial, "cpu"), range(25))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(10))
def test_a_random_model_agrees_on_the_gpu(seed):
    assert not differential.trial("cuda", seed)


def test_a_failure_shrinks_to_the_node_at_fault():
    def fails(model, calls):
        return any(node.op_type == "MatMul" for node in model.graph.node)

    model, calls = next(x for x in map(random_model, range(99)) if fails(*x) and len(x[0].graph.node) > 6)
    model, calls = differential.shrunk(model, calls, fails)
    assert ([node.op_type for node in model.graph.node], len(calls)) == (["MatMul"], 1)


@pytest.mark.parametrize(("at_end", "shift"), [(True, 1), (False, -1)])
def test_guard_pages_catch_a_kernel_that_reads_one_element_outside(at_end, shift):
    def trial(shift):
        faulthandler.disable()
        sketch, i = Sketch(), new_axis("i", 37)
        x, y = sketch.input(37), sketch.output(37)
        with guard_pages(at_end):
            compiled = sketch.compile(Map((i,), (Store(y, i.dim, Load(x, i.dim + shift)),)))
            compiled.executable.run([np.ones(37, np.float32)], {}, [None], None)

    assert campaign.faults(trial, [0, shift]) == {shift: "FAULT SIGSEGV"}


def test_fused_kernels_and_recurrences_of_odd_sizes_stay_inside_their_buffers():
    def trial(seed):
        draft = RandomGraph(1000 + seed)
        op, threads = ("RNN", "GRU", "LSTM")[seed % 3], 1 + seed // 6
        layer = Layer(op, 5, 19 + 64 * (threads - 1), {"direction": "bidirectional"}, optional_operands(op))
        feeds = layer.feeds(steps=7, batch=1 + 2 * seed)
        with guard_pages(at_end=seed % 2):
            draft.check(draft.outputs, engine_for("cpu"))
            got = recurro.compile(layer.model(), threads=threads).run(feeds)
        np.testing.assert_allclose(got["Y"], layer.expected(feeds)["Y"], atol=1e-5)

    assert set(dict(campaign.outcomes(trial, range(3, 9))).values()) == {campaign.RAN}


def test_each_family_of_kernels_stays_inside_its_buffers_in_every_schedule():
    seeds = range(len(kernel_families.FAMILIES))
    found = dict(campaign.outcomes(functools.partial(kernel_families.trial, "cpu"), seeds))
    assert found == dict.fromkeys(seeds, campaign.RAN)
