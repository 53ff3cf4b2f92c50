"""Each way in which the CPU engine schedules a recurrence gives the oracle's answer."""

import pytest

import recurro
from recurro.engines.cpu.machine.target import host_target
from support.compare import assert_outputs_match
from support.layers import Layer

STATES = ("B", "initial_h")


def notes_after_checking(layer, sizes, threads=1, **options):
    model = recurro.compile(layer.model(), threads=threads, fallback=False, **options)
    for steps, batch in sizes:
        feeds = layer.feeds(steps, batch)
        assert_outputs_match(model.run(feeds), layer.expected(feeds))
    return str(model.explain())


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("inputs", "hidden"), [(128, 128), (70, 139), (210, 100)])
def test_one_row_hides_the_inputs_product_in_its_steps(inputs, hidden, direction):
    layer = Layer("GRU", inputs, hidden, {"direction": direction, "linear_before_reset": 1}, STATES)
    sizes = [(50, 1), (2, 1), (23, 1), (24, 1), (49, 1), (72, 1), (131, 1)]
    assert "hidden inside the steps" in notes_after_checking(layer, sizes)


def test_one_row_with_a_length_is_right():
    layer = Layer(
        "GRU", 128, 128, {"direction": "bidirectional", "linear_before_reset": 1}, ("sequence_lens",)
    )
    notes_after_checking(layer, [(60, 1), (75, 1), (99, 1), (30, 1)])


@pytest.mark.parametrize("threads", [1, 2])
def test_many_rows_are_cut_into_blocks_and_chunks(threads):
    layer = Layer("LSTM", 9, 40, {"direction": "bidirectional"}, STATES)
    assert "a chunk of steps at a time" in notes_after_checking(layer, [(5, 301), (40, 7), (3, 130)], threads)


@pytest.mark.parametrize("threads", [1, 2])
def test_rows_stop_at_their_lengths(threads):
    layer = Layer("LSTM", 24, 48, {"direction": "bidirectional"}, (*STATES, "sequence_lens"))
    assert "stop at their lengths" in notes_after_checking(layer, [(20, 150), (33, 9), (4, 2)], threads)


def test_threads_share_the_units_of_large_weights():
    layer = Layer("LSTM", 16, 700, optional=STATES)
    assert "1 x 2 threads" in notes_after_checking(layer, [(9, 1), (6, 1)], threads=2)


@pytest.mark.parametrize("threads", [6, 7])
@pytest.mark.parametrize("op", ["LSTM", "GRU"])
def test_each_direction_gets_a_thread_group_of_its_own(op, threads, set_costs):
    set_costs(barrier_cycles=300)  # So that it pays on any machine.
    layer = Layer(op, 40, 190, {"direction": "bidirectional"}, (*STATES, "sequence_lens"))
    assert "2 x 3 threads" in notes_after_checking(layer, [(20, 1)], threads)
    notes_after_checking(layer, [(20, 5), (9, 2), (2, 31)], threads)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("optional", [STATES, (*STATES, "sequence_lens")])
def test_deep_weights_are_taken_in_pieces(optional, threads, small_l2):
    layer = Layer("LSTM", 290, 270, {"direction": "bidirectional"}, optional)
    assert "of the depth at a time" in notes_after_checking(layer, [(4, 19), (3, 30), (5, 2)], threads)


@pytest.mark.parametrize(("dtype", "hidden"), [("float32", 2), ("float16", 5), ("float16", 16)])
@pytest.mark.parametrize("fed", [(), ("W", "R")])
def test_a_narrow_state_takes_a_wide_input(fed, dtype, hidden):
    layer = Layer("GRU", 131, hidden, optional=(*STATES, "sequence_lens"), fed=fed, dtype=dtype)
    notes_after_checking(layer, [(23, 9)])


@pytest.mark.parametrize(("op", "steps", "batch"), [("LSTM", 9, 7), ("GRU", 9, 3), ("LSTM", 1, 5)])
def test_a_layer_in_bfloat16_multiplies_a_rounded_copy_of_its_state(op, steps, batch, set_costs):
    set_costs(has_quick_bfloat16=True)
    layer = Layer(op, 21, 35, {"direction": "bidirectional"}, (*STATES, "sequence_lens"), dtype="bfloat16")
    model, feeds = recurro.compile(layer.model(), threads=1), layer.feeds(steps, batch)
    assert_outputs_match(model.run(feeds), layer.expected(feeds), atol=1e-2, rtol=1e-2)
    assert ("bfloat16 weights" in str(model.explain())) != ("avx512bf16" in host_target().features)
