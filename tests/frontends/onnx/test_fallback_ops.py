"""Only the ops that these tests show right against ONNX Runtime run through `onnx.reference`."""

import collections
import locale

import numpy as np
import onnxruntime
import pytest

import recurro
from recurro.frontends.onnx.fallback_ops import ALLOWED
from support.fallback_cases import ROWS
from support.graphs import parse_model

pytestmark = pytest.mark.filterwarnings("ignore:no engine takes")

BY_OP = collections.defaultdict(list)
for _row in ROWS:
    BY_OP[_row.op].append(_row)
#: The ops of which some forms are refused: by their entries, or as not implemented in onnx.reference.
PARTLY_REFUSED = {
    "RegexFullMatch",
    *(f"ai.onnx.ml.{name}" for name in ("LabelEncoder", "LinearClassifier", "LinearRegressor")),
    *(f"ai.onnx.ml.{name}{task}" for name in ("SVM", "TreeEnsemble") for task in ("Classifier", "Regressor")),
    "ai.onnx.ml.TreeEnsemble",
}


@pytest.mark.parametrize("op", sorted(ALLOWED.keys() | BY_OP.keys()))
def test_an_allowed_op_gives_what_onnx_runtime_does_or_refuses(op):
    options, answered = onnxruntime.SessionOptions(), 0
    options.intra_op_num_threads = 1
    for row in BY_OP[op]:
        proto, placement = row.model(), {"nodes": [{"name": "node", "engine": "fallback"}]}
        model = recurro.compile(proto, device="reference", placement=placement)
        try:
            results = model.run(row.feeds).values()
        except recurro.UnsupportedError as error:
            assert op in PARTLY_REFUSED, row
            assert "differs from ONNX Runtime" in str(error) or "not implemented" in str(error), row
            continue
        wanted = onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, row.feeds)
        for got, want in zip(results, wanted, strict=True):
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, 1e-4, 1e-5, err_msg=repr(row), strict=True)
            else:
                np.testing.assert_array_equal(got, want, err_msg=repr(row), strict=True)
        assert [node.engine for node in model.explain().nodes if node.name == "node"] == ["fallback"]
        answered += 1
    assert answered >= 2


POOL = "MaxRoiPool <pooled_shape = [1, 1]> (x, x)"


@pytest.mark.parametrize(
    ("opset", "text", "words"),
    [
        (17, f"y = {POOL}", "MaxRoiPool"),
        (17, f'y = Loop(n, "") <body = b (i, go) => (go, z) {{ z = {POOL} }}>', "MaxRoiPool"),
        (
            17,
            f"y = If(c) <then_branch = a () => (p) {{ p = {POOL} }}, else_branch = b () => (x) {{}}>",
            "MaxRoiPool",
        ),
        (
            17,
            f"s = SplitToSequence(x)  y = SequenceMap(s) <body = b (e) => (z) {{ z = {POOL} }}>",
            "MaxRoiPool",
        ),
        (17, "s = Cast <to = 8> (x)  y = Trilu(s)", "Trilu"),
        (6, "y = Add <broadcast = 1> (x, x)", "this form of Add"),
    ],
)
def test_any_other_op_is_refused_by_name_wherever_it_stands(opset, text, words):
    model = parse_model(f"g (float[2, 2] x, int64 n, bool c) => (y) {{ {text} }}", opset=opset)
    feeds = {"x": np.ones((2, 2), "f"), "n": np.array(2), "c": np.array(True)}
    with pytest.raises(recurro.UnsupportedError, match=f"cannot be trusted with {words}"):
        recurro.compile(model, device="reference").run(feeds)


def test_the_locale_of_the_process_is_left_alone():
    before, row = locale.setlocale(locale.LC_ALL), BY_OP["StringNormalizer"][0]
    recurro.compile(row.model()).run(row.feeds)
    assert locale.setlocale(locale.LC_ALL) == before
