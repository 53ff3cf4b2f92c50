"""Loops whose sizes follow the data or the trips need no host, as long as a known size bounds them."""

import numpy as np
import pytest

import recurro
from recurro.compiler.segments.host.entries import appended
from support.compare import assert_outputs_match, kernel_kinds
from support.loops import (
    COUNTED,
    HALVE,
    MASKED,
    OPEN_ENDED,
    ROWS,
    STEP,
    UNEVEN,
    feeds,
    list_model,
    loop_model,
)
from support.peer import onnxruntime_runner

LOOPS = MASKED | COUNTED | OPEN_ENDED


def host_loops(model):
    return [kernel.name for kernel in model.explain().kernels if kernel.name.startswith("host_loop")]


def check(source, device, *calls):
    model, oracle = recurro.compile(source, device=device), onnxruntime_runner(source.SerializeToString())
    for call in calls:
        assert_outputs_match(model.run(call), oracle(call))
    return model


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_with_bounded_sizes_is_one_native_call(name, native_device):
    model = check(
        LOOPS[name], native_device, feeds(), feeds(lens=(0, 0, 0, 0), seed=1), feeds(lens=(5, 5, 5, 5))
    )
    assert not host_loops(model)
    assert name in OPEN_ENDED or "host" not in kernel_kinds(model)


@pytest.mark.parametrize("name", UNEVEN)
def test_a_loop_over_entries_of_unequal_sizes_is_one_native_call(name):
    calls = feeds(), feeds(lens=(0, 0, 0, 0), seed=1), feeds(9, (9, 2, 7) * 7), feeds(lens=(4, 1, 2, 2))
    assert not host_loops(check(UNEVEN[name], "reference", *calls))


def test_generated_code_reads_entries_of_unequal_sizes(native_device):
    calls = feeds(), feeds(9, (9, 2, 7) * 7)
    assert not host_loops(check(UNEVEN["reads-its-last-rows"], native_device, *calls))


def test_entries_that_differ_along_two_axes_are_left_to_the_host():
    body = """rows = Compress<axis=0>(x_t, live)  across = Transpose(rows)  gram = MatMul(rows, across)
        next = SequenceInsert(h, gram)"""
    assert host_loops(check(list_model(body, after="y = SequenceAt(final, two)"), "reference", feeds()))


@pytest.mark.parametrize("any_device", ["emulated"], indirect=True)
def test_the_gpu_reads_a_measured_size_between_its_launches(any_device):
    assert not host_loops(check(MASKED["first-rows"], any_device, feeds()))


def test_a_loop_that_reads_only_its_last_entries_is_a_fused_recurrence():
    assert "recurrence" in kernel_kinds(check(COUNTED["last"], "cpu", feeds()))


def test_nan_in_rows_that_have_ended_stays_out_of_the_results():
    call = feeds()
    call["x"][1:][np.arange(1, 5)[:, None] >= call["lens"]] = np.nan
    model = check(MASKED["reductions-over-rows"], "reference", call)
    assert np.isfinite(model.run(call)["y"]).all()


def test_a_loop_that_outgrows_its_room_gets_more_without_compiling(compilations):
    small, large = feeds(), feeds()
    large["x"] *= 1e30
    model = check(OPEN_ENDED["until-small"], "cpu", small)
    compilations()
    y = model.run(large)["y"]
    assert len(y) > 100
    np.testing.assert_array_equal(y, large["x"][0] * np.float32(0.5) ** np.arange(len(y))[:, None, None])
    assert len(model.run(small)["y"]) < 16 and compilations() == 0


def test_a_plan_holds_a_loop_with_room(tmp_path):
    model = check(OPEN_ENDED["until-small"], "cpu", feeds())
    model.save(tmp_path / "plan")
    loaded = recurro.load(tmp_path / "plan", trusted=True, jit=False)
    assert_outputs_match(loaded.run(feeds()), model.run(feeds()))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (list_model(f"place = Add(t, t)  previous = SequenceAt(h, place)  {STEP}"), "position"),
        (list_model(HALVE, before="l0 = SequenceEmpty()", trips="never"), "position"),
        (
            list_model(
                "next = SequenceInsert(h, x_t)  all = ConcatFromSequence<axis=0>(h)"
                "  most = ReduceMax<keepdims=0>(all)  on = Greater(most, nought)",
                before="l0 = SequenceEmpty()",
            ),
            "sequence",
        ),
        (loop_model(f"{ROWS}  first = Gather(rows, zero)  next = Add(h, first)"), "indices"),
        (loop_model(f"{ROWS}  best = ArgMax(rows)  f = Cast<to=1>(best)  next = Add(h, f)"), "axis 0"),
    ],
    ids=["past-the-end", "last-of-none", "joining-none", "first-of-no-rows", "best-of-no-rows"],
)
def test_what_is_not_there_cannot_be_read(source, message):
    with pytest.raises(recurro.InputError, match=message):
        recurro.compile(source, device="reference").run(feeds())


@pytest.mark.parametrize(("x", "shape"), [("across", "count, flat"), ("rows", "at1, count, flat")])
def test_a_reshape_to_a_measured_0_copies_the_size_of_its_input(x, shape, device):
    body = f"""rows = Compress<axis=0>(x_t, live)  count = Shape<end=1>(rows)  across = Transpose(rows)
        sizes = Concat<axis=0>({shape})  shaped = Reshape({x}, sizes)
        rank = Size(sizes)  axis = Sub(rank, at1)  sums = ReduceSum(shaped, axis)
        ones = Exp(sums)  total = ReduceSum<keepdims=0>(ones)  next = Add(h, total)"""
    model = check(loop_model(body), device, feeds(lens=(5, 2, 0, 1)), feeds(), feeds(lens=(1, 5, 5, 1)))
    assert not host_loops(model)


@pytest.mark.parametrize("any_device", ["emulated"], indirect=True)
def test_a_check_that_fails_in_the_last_trip_on_a_gpu_is_acted_on_in_that_call(any_device):
    body = """rows = Compress<axis=0>(x_t, live)  count = Shape<end=1>(rows)  across = Transpose(rows)
        sizes = Concat<axis=0>(count, flat)  shaped = Reshape(across, sizes)  sums = ReduceSum(shaped, at1)
        ones = Exp(sums)  total = ReduceSum<keepdims=0>(ones)  next = Add(h, total)"""
    assert host_loops(check(loop_model(body), any_device, feeds(lens=(3, 0, 1, 4))))


def test_a_reshape_to_a_measured_0_gives_that_size_to_a_shape_too():
    body = """rows = Compress<axis=0>(x_t, live)  count = Shape<end=1>(rows)  across = Transpose(rows)
        sizes = Concat<axis=0>(count, flat)  shaped = Reshape(across, sizes)  size = Shape<end=1>(shaped)
        number = Cast<to=1>(size)  next = Add(h, number)"""
    check(loop_model(body), "reference", feeds())


def test_a_reshape_to_a_measured_0_that_cannot_fit_needs_no_host():
    body = """rows = Compress<axis=0>(x_t, live)  count = Shape<end=1>(rows)  width = Shape<start=1>(rows)
        sizes = Concat<axis=0>(width, count)  shaped = Reshape(rows, sizes)  total = ReduceSum(shaped)
        next = Add(h, total)"""
    model = check(loop_model(body), "reference", feeds(lens=(5, 2, 0, 1)))
    assert "host" not in kernel_kinds(model)
    with pytest.raises(recurro.InputError, match="size 1 of the new shape"):
        model.run(feeds())


def test_a_size_that_nothing_bounds_is_left_to_the_host():
    body = """count = Gather(lens, zero)  numbers = Range(zero, count, one)  total = ReduceSum(numbers)
        scale = Cast<to=1>(total)  entry = SequenceAt(h, last)  previous = Mul(entry, scale)"""
    assert host_loops(
        check(list_model(f"{body}  {STEP}".replace("lens, zero", "lens, t")), "reference", feeds(4))
    )


def test_appending_to_a_sequence_twice_gives_two_sequences():
    a, b, c = (np.array(n) for n in range(3))
    common = appended([], a)
    assert [list(appended(common, x)) for x in (b, c)] == [[a, b], [a, c]]
    assert list(common) == [a]
