"""A layer can follow another only if they meet in nothing but the elements of one time."""

import pytest

from recurro.ir.dtype import DType
from recurro.lower.footprint import Footprint
from recurro.lower.kernels import Map, Recurrence, Stage, Store
from recurro.lower.recurrences.ordering import brought_together
from recurro.lower.recurrences.stacks import can_follow
from recurro.lower.scalar import Buffer, Load, new_axis

TIME, GROUP, ROW, UNIT = (new_axis(*x) for x in [("time", 10), ("group", 1), ("row", 3), ("unit", 4)])
TIME_FIRST = (TIME.dim * 3 + ROW.dim) * 4 + UNIT.dim
BATCH_FIRST = (ROW.dim * 10 + TIME.dim) * 4 + UNIT.dim
FLIPPED = ((9 - TIME.dim) * 3 + ROW.dim) * 4 + UNIT.dim
A, B, C, D, E = (Buffer(DType.F32, 120) for _ in range(5))


def layer(source, result, load=TIME_FIRST, store=TIME_FIRST, reverse=False):
    stage = Stage(UNIT, (), (), (Store(result, store, Load(source, load)),))
    return Recurrence(TIME, GROUP, ROW, (reverse,), (), (stage,))


def copy(source, result):
    return Map((UNIT,), (Store(result, UNIT.dim, Load(source, UNIT.dim)),))


@pytest.mark.parametrize("offset", [TIME_FIRST, BATCH_FIRST], ids=["time first", "batch first"])
def test_a_layer_follows_the_one_whose_step_it_loads(offset):
    assert can_follow(layer(B, C, load=offset), [layer(A, B, store=offset)])


@pytest.mark.parametrize("offset", [BATCH_FIRST, FLIPPED, TIME_FIRST + 1, UNIT.dim], ids=str)
def test_a_layer_that_loads_other_times_cannot_follow(offset):
    assert not can_follow(layer(B, C, load=offset), [layer(A, B)])
    assert not can_follow(layer(B, C, load=offset), [layer(A, B), layer(A, D)])


def test_directions_must_agree_only_where_layers_share_a_buffer():
    assert not can_follow(layer(B, C, reverse=True), [layer(A, B)])
    assert can_follow(layer(A, C, reverse=True), [layer(A, B)])


def test_a_layer_may_not_overwrite_what_the_one_below_has_yet_to_load():
    assert not can_follow(layer(B, A), [layer(A, B, load=FLIPPED)])
    assert not can_follow(layer(C, A, reverse=True), [layer(A, B)])
    assert can_follow(layer(B, A), [layer(A, B)])


def test_steps_between_layers_go_before_them_unless_they_need_one():
    first, free, needy, next_needy, second = layer(A, B), copy(A, C), copy(B, D), copy(D, E), layer(B, A)
    found = brought_together([first, free, needy, next_needy, second], can_follow, reach=4)
    assert list(found) == [free, [first, second], needy, next_needy]


def test_layers_stay_apart_if_a_step_must_come_between_or_they_are_out_of_reach():
    first, second = layer(A, B), layer(C, D)
    for between, reach in ((copy(B, C), 2), (copy(A, E), 1)):
        found = brought_together([first, between, second], can_follow, reach)
        assert list(found) == [[first], between, [second]]


def test_the_search_passes_a_recurrence_that_cannot_join_only_if_asked():
    def is_independent(kernel, others):
        return not Footprint.of(*others).conflicts(Footprint.of(kernel))

    steps = first, above, beside = layer(A, B), layer(B, C), layer(A, D)
    assert list(brought_together(steps, is_independent, 2)) == [[first], [above, beside]]
    assert list(brought_together(steps, is_independent, 2, past_recurrences=True)) == [
        [first, beside],
        [above],
    ]
