"""The work that a profile's floors rest on is what the textbook counts."""

import numpy as np

import recurro
from recurro.api.inspection import twin_of
from support.graphs import parse_model
from support.layers import Layer


def works(source, *calls):
    model = twin_of(recurro.compile(source, threads=1), profiled=True)
    for feeds in calls:
        runner, inputs = model.core.checked_feeds(feeds, None)
        _, spent = runner.profile(inputs)
    return [x.work for x in spent]


def test_a_product_counts_its_multiply_adds_and_its_operands_at_the_sizes_of_the_call():
    text = "g (float[M, 40] x) => (float[M, 24] y) { y = MatMul(x, w) }"
    source = parse_model(text, {"w": np.ones((40, 24), np.float32)})
    (work,) = works(source, *({"x": np.ones((rows, 40), np.float32)} for rows in (3, 5, 11)))
    assert (work.flops, work.bytes_read, work.steps) == (2 * 11 * 40 * 24, 4 * 40 * (11 + 24), 0)


def test_a_recurrence_reads_only_the_weights_of_its_state_in_each_step():
    layer = Layer("LSTM", 100, 200, {"direction": "bidirectional"})
    work = max(works(layer.model(), layer.feeds(steps=9, batch=2)), key=lambda work: work.flops)
    assert (work.bytes_per_step, work.steps) == (4 * 4 * 200 * 200, 2 * 9)
    assert 1 < work.flops / (2 * 2 * 9 * 2 * 4 * 200 * 300) < 1.1
