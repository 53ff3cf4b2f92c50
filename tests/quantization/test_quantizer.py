"""`quantize` writes standard ONNX that recurro runs in integers, within the error that it promises."""

import re

import numpy as np
import onnx
import pytest

import recurro
from recurro.quantization.editing import graphs_of
from support import float_models
from support.compare import kernel_kinds
from support.float_models import normal, weights
from support.graphs import parse_model
from support.peer import onnxruntime_runner

FEEDS = [{"X": normal(6, 3, 12, seed=n)} for n in range(4)]
FORMS = ["layers", "loop", "scan", "products"]


def error(got, want):
    return np.linalg.norm(np.subtract(got, want)) / np.linalg.norm(want)


def stored_types(model):
    """Of the matrices."""
    tensors = (x for graph in graphs_of(model.graph) for x in graph.initializer if np.prod(x.dims) > 64)
    return {onnx.numpy_helper.to_array(x).dtype.name for x in tensors}


def forms(report):
    """How each layer runs, by its name."""
    return {
        row[0]: row[-1] for line in report.split("\n\n")[0].splitlines()[1:] if (row := re.split("  +", line))
    }


def product_notes(model):
    kernels = model.explain().to_dict()["kernels"]
    return [tiles for kernel in kernels for tiles in kernel["note"].split("; ") if tiles.startswith("tiles")]


@pytest.mark.parametrize("form", FORMS)
def test_every_product_runs_in_integers_and_onnx_runtime_agrees(form, capsys):
    original = getattr(float_models, form)()
    before = original.SerializeToString()
    small = recurro.quantize(original, calibration=FEEDS, precision="int8", max_error=0.05)
    report = capsys.readouterr().out
    assert original.SerializeToString() == before
    onnx.checker.check_model(small)
    assert (small.graph.input, small.graph.output) == (original.graph.input, original.graph.output)
    assert set(forms(report).values()) == {"int8"} and stored_types(small) == {"int8"}

    model = recurro.compile(small, fallback=False)
    right, peer = (onnxruntime_runner(x.SerializeToString()) for x in (original, small))
    got, want, theirs = ([run(x)["Y"] for x in FEEDS] for run in (model.run, right, peer))
    assert error(got, want) == pytest.approx(float(re.search(r"\nY +([\d.]+)", report)[1]), abs=1e-4)
    assert 0 < error(got, want) <= 0.05 and error(theirs, want) <= 0.3  # Its products may saturate.
    assert all("in integers" in note for note in product_notes(model)) and product_notes(model)
    assert kernel_kinds(model).count("recurrence") == {"layers": 2, "products": 0}.get(form, 1)


@pytest.mark.parametrize("form", ["layers", "loop", "products"])
def test_without_data_only_the_weights_are_int8(form, device, capsys):
    original = getattr(float_models, form)().SerializeToString()
    small = recurro.quantize(original)
    assert set(forms(capsys.readouterr().out).values()) == {"int8 weights"}
    assert stored_types(small) == {"int8"} and "QuantizeLinear" not in {x.op_type for x in small.graph.node}
    model = recurro.compile(small, device=device, fallback=False)
    runs = (model.run, onnxruntime_runner(small.SerializeToString()), onnxruntime_runner(original))
    got, theirs, want = (run(FEEDS[0])["Y"] for run in runs)
    assert error(got, want) < 0.025 and error(theirs, want) < 0.05
    assert all("int8 weights" in note for note in product_notes(model))


def test_the_layer_that_costs_most_is_named_first_and_stays_in_float(capsys):
    """One huge feature, which the first product ignores, takes all the range of its operand."""
    text = "g (float[N, 12] x) => (float[N, 8] y) { first = MatMul(x, a) y = MatMul(first, b) }"
    stored, x = weights(a=(12, 16), b=(16, 8)), normal(50, 12)
    stored["a"][0], x[:, 0] = 0, 300
    model = parse_model(text, stored)
    small = recurro.quantize(model, [{"x": x}])
    assert list(forms(capsys.readouterr().out).items()) == [
        ("first", "int8 weights: max_error"),
        ("y", "int8"),
    ]
    assert error(recurro.compile(small).run({"x": x})["y"], x @ stored["a"] @ stored["b"]) <= 0.025
    assert stored_types(recurro.quantize(model, [{"x": x}], max_error=0)) == {"float32"}
    assert set(forms(capsys.readouterr().out).values()) == {"float: max_error"}


def test_an_operand_whose_level_the_model_makes_up_for_stays_in_float(capsys):
    text = """g (float[N, 12] x) => (float[N, 16] y) {
        sums = MatMul(x, a)
        y = LayerNormalization(sums, ones)
    }"""
    recurro.quantize(
        parse_model(text, weights(a=(12, 16)) | {"ones": np.ones(16, "f")}), [{"x": normal(50, 12)}]
    )
    assert forms(capsys.readouterr().out)["sums"].startswith("int8 weights: on feeds 16 times weaker")


def test_what_is_left_in_float_is_listed_with_its_reason(capsys):
    text = """g (float[2, 4, 6] x, bool flag) => (float[2, 4, 6] y) {
        apart = Conv <group = 4> (x, depthwise)
        floats = DequantizeLinear(codes, scale)
        again = MatMul(apart, floats)
        y = If (flag) <
            then_branch = yes () => (float[2, 4, 6] taken) { taken = MatMul(again, a) },
            else_branch = no () => (float[2, 4, 6] idle) {
                broken = MatMul(again, nan)
                idle = MatMul(broken, a)
            }>
    }"""
    stored = weights(depthwise=(4, 1, 1), a=(6, 6)) | {"nan": np.full((6, 6), np.nan, "f")}
    model = parse_model(text, stored | {"codes": np.eye(6, dtype=np.int8), "scale": np.float32(2)})
    recurro.quantize(model, {"x": normal(2, 4, 6), "flag": np.array(True)})
    assert forms(capsys.readouterr().out) == {
        "taken": "int8",
        "apart": "float: it is depthwise, which int8 does not make faster",
        "broken": "float: the weight 'nan' is empty, or holds NaN or infinity",
        "idle": "float: calibration never ran it",
    }


def test_onnx_runtime_runs_a_product_with_a_stack_of_weights():
    stored, feeds = weights(w=(6, 12, 7)), FEEDS[0]
    model = parse_model("g (float[6, 3, 12] X) => (float[6, 3, 7] Y) { Y = MatMul(X, w) }", stored)
    small = recurro.quantize(model, feeds, verbose=False)
    assert "QuantizeLinear" in [x.op_type for x in small.graph.node]
    assert error(recurro.compile(small).run(feeds)["Y"], feeds["X"] @ stored["w"]) < 0.025
    theirs = onnxruntime_runner(small.SerializeToString())(feeds)["Y"]
    assert error(theirs, feeds["X"] @ stored["w"]) < 0.3  # Its products may saturate.


def test_a_quantized_model_is_not_reported_as_float(capsys):
    small = recurro.quantize(float_models.layers(), verbose=False)
    assert recurro.quantize(small) == small
    assert capsys.readouterr().out.startswith("Nothing was quantized")


def test_a_model_without_weights_comes_back_and_says_so(capsys):
    small = recurro.quantize(
        parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }"), [{"x": normal(2)}]
    )
    assert [x.op_type for x in small.graph.node] == ["Relu"] and "Nothing" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"calibration": []}, r"calibration is empty.*\['X'\]"),
        ({"calibration": iter([[]])}, r"calibration is empty.*\['X'\]"),
        ({"calibration": [{"X": normal(0, 3, 12)}]}, r"calibration\[0\]: input 'X' is empty"),
        ({"calibration": [*FEEDS, {"X": FEEDS[0]["X"] * np.nan}]}, r"calibration\[4\]: input 'X' holds NaN"),
        (
            {"calibration": [[{"X": FEEDS[0]["X"] * np.inf}]]},
            r"calibration\[0\]\[0\]: input 'X' holds infinity",
        ),
        ({"calibration": [{}]}, "input 'X' is missing"),
        (
            {"calibration": [{"audio": normal(2)}]},
            r"calibration\[0\]: 'audio' is not among the model's inputs",
        ),
        ({"calibration": [{"X": normal(6, 3, 5)}]}, r"calibration\[0\]: input 'X': expected shape"),
        ({"calibration": "feeds.npz"}, "expected dicts of input name to array, got str"),
        ({"calibration": [FEEDS[0]["X"]]}, r"calibration\[0\]: expected dicts"),
        ({"precision": "int4"}, "precision: expected 'int8'"),
        ({"max_error": float("nan")}, "max_error: expected a number"),
        ({"state": {"Y": "X"}}, "there are none"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    with pytest.raises(recurro.InputError, match=message):
        recurro.quantize(float_models.scan(), **arguments)


def test_a_shared_operand_stays_in_bytes_and_a_pool_gives_a_streams_bits():
    text = """g (float[1, 12] x, float[1, 16] h) => (float[1, 5] out, float[1, 16] h_next) {
        from_x = MatMul(x, w)
        from_h = MatMul(h, r)
        sums = Add(from_x, from_h)
        h_next = Tanh(sums)
        out = MatMul(h, dense)
    }"""
    original, frames = parse_model(text, weights(w=(12, 16), r=(16, 16), dense=(16, 5))), normal(9, 1, 12)
    small = recurro.quantize(original, [{"x": x} for x in frames], max_error=0.05)
    model, judge = (recurro.compile(small, device=device) for device in ("cpu", "reference"))
    alone, want = (x.stream().push_many({"x": frames})["out"] for x in (model, judge))
    np.testing.assert_allclose(alone, want, atol=1e-6)
    pool = model.pool()
    ids = [pool.open() for _ in range(3)]
    np.testing.assert_array_equal(
        [pool.push(ids, {"x": np.stack([-x, x, x])})["out"][1] for x in frames], alone
    )
    assert {way for note in product_notes(model) for way in note.split(", ")[1:]} == {"int8 in integers"}
