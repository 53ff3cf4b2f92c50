"""A model checks what it is given, takes arrays in any layout, and gives arrays that the caller owns."""

import importlib.metadata
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import recurro
from support.compare import assert_outputs_match
from support.graphs import parse_model

GRAPH = """g (float[N, 3] x, float[N, 3] h) => (float[N, 3] y, float[N, 3] same) {
    [add] s = Add(x, h)
    y = Mul(s, w)
    same = Identity(x)
}"""
W = np.array([1, 2, 3], np.float32)


def compiled(device="reference", **options):
    return recurro.compile(parse_model(GRAPH, {"w": W}), device=device, **options)


def feeds_of(rows):
    x, h = np.random.default_rng(rows).normal(size=(2, rows, 3)).astype(np.float32)
    return {"x": x, "h": h}


def expected(feeds):
    return {"y": (feeds["x"] + feeds["h"]) * W, "same": feeds["x"].copy()}


class DlpackOnly:
    def __init__(self, array):
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options):  # NumPy 2.0 looks for it on the class.
        return self._array.__dlpack__(**options)


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


LAYOUTS = {
    "column-major": np.asfortranarray,
    "reversed": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": unaligned,
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "dlpack": lambda x: DlpackOnly(np.asfortranarray(x)),
}


def test_the_public_names_all_exist():
    assert all(hasattr(recurro, name) for name in recurro.__all__)
    assert recurro.__version__ == importlib.metadata.version("recurro")


def test_a_model_describes_its_inputs_outputs_and_metadata():
    proto = parse_model(GRAPH, {"w": W})
    onnx.helper.set_model_props(proto, {"rate": "16000"})
    model = recurro.compile(proto, device="reference", shapes={"h": (5, 3)})
    assert [(x.name, x.dtype, x.shape) for x in model.inputs] == [
        ("x", "float32", ("N", 3)),
        ("h", "float32", (5, 3)),
    ]
    assert [y.name for y in model.outputs] == ["y", "same"]
    assert model.metadata == {"rate": "16000"}


def test_an_input_may_have_any_layout(device):
    model, feeds = compiled(device), feeds_of(4)
    model.run(feeds)
    for layout in LAYOUTS.values():
        assert_outputs_match(model.run(feeds | {"x": layout(feeds["x"])}), expected(feeds))


def test_the_caller_owns_the_outputs(device):
    model, feeds = compiled(device), feeds_of(4)
    arrays = [*model.run(feeds).values(), *model.run(feeds).values(), feeds["x"]]
    assert all(array.flags.writeable for array in arrays)
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": np.zeros((4, 3))}, "'x': expected dtype float32, got float64"),
        ({"x": np.zeros((4, 2), "f")}, r"'x': expected shape \[N, 3\], got \[4, 2\]"),
        ({"x": np.zeros(3, "f")}, r"'x': expected shape \[N, 3\], got \[3\]"),
        ({"x": np.zeros((5, 3), "f")}, r"Add node 'add'.*\[5, 3\] and \[4, 3\]"),
        ({"x": [[1.0, 2.0, 3.0]]}, "'x': expected a NumPy or DLPack array, got list"),
        ({"x": None}, "'x': expected a NumPy or DLPack array, got NoneType"),
        ({"z": W}, "'z' is not among the model's inputs"),
    ],
)
def test_a_wrong_feed_is_refused_by_name_even_after_a_right_one(change, words, device):
    model, feeds = compiled(device), feeds_of(4)
    model.run(feeds)
    with pytest.raises(recurro.InputError, match=words):
        model.run(feeds | change)
    assert_outputs_match(model.run(feeds), expected(feeds))


@pytest.mark.parametrize(("feeds", "words"), [({"x": W[None]}, "'h' is missing"), ([W], "expected a dict")])
def test_feeds_are_a_dict_of_all_the_inputs(feeds, words):
    with pytest.raises(recurro.InputError, match=words):
        compiled().run(feeds)


@pytest.mark.parametrize("buffer", ["plain", "strided", "the input"])
@pytest.mark.parametrize("calls_before", [0, 1])
def test_out_is_filled_and_returned(buffer, calls_before, device):
    model, feeds = compiled(device), feeds_of(4)
    for _ in range(calls_before):
        model.run(feeds)
    want = expected(feeds)
    y = {"plain": np.zeros((4, 3), "f"), "strided": np.zeros((3, 4), "f").T, "the input": feeds["x"]}[buffer]
    got = model.run(feeds, out={"y": y})
    assert got["y"] is y
    assert_outputs_match(got, want)


@pytest.mark.parametrize(
    ("out", "words"),
    [
        ({"y": np.zeros((5, 3), "f")}, r"expected float32\[4, 3\], got float32\[5, 3\]"),
        ({"y": np.zeros((3, 4)).T}, r"expected float32\[4, 3\], got float64\[4, 3\]"),
        ({"y": np.broadcast_to(W, (4, 3))}, "read-only"),
        ({"y": 1.0}, "got float"),
        ({"z": W}, "'z' is not among the model's outputs"),
    ],
)
def test_a_wrong_buffer_is_refused_by_name(out, words, device):
    model = compiled(device)
    for _ in range(2):
        with pytest.raises(recurro.InputError, match=words):
            model.run(feeds_of(4), out=out)
        model.run(feeds_of(4))


@pytest.mark.parametrize("stream", [0, "fast"])
def test_a_stream_is_refused_without_a_gpu(stream):
    with pytest.raises(recurro.InputError, match="stream: expected"):
        compiled().run(feeds_of(4), stream=stream)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "cuda:x"}, "device"),
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"precision": "int3"}, "precision"),
        ({"fallback": "no"}, "fallback"),
        ({"shapes": {"z": (1,)}}, "'z'"),
        ({"shapes": {"x": (1, 4)}}, "declared as"),
        ({"shapes": {"x": (-1, 3)}}, "sizes and names"),
        ({"shapes": [1]}, "dict"),
    ],
)
def test_a_wrong_option_is_refused_by_name(options, words):
    with pytest.raises(recurro.InputError, match=words):
        compiled(**options)


def test_a_precision_that_the_device_lacks_is_refused():
    with pytest.raises(recurro.UnsupportedError, match="tf32"):
        compiled("cpu", precision="tf32")


def test_a_feed_may_replace_a_stored_tensor_that_is_listed_as_an_input(device):
    proto = parse_model(GRAPH.replace("h)", "h, float[3] w)", 1), {"w": W})
    model, feeds = recurro.compile(proto, device=device), feeds_of(2)
    for scale in (None, 5, 7, None):
        extra = {} if scale is None else {"w": W * scale}
        np.testing.assert_allclose(
            model.run(feeds | extra)["y"], expected(feeds)["y"] * (scale or 1), rtol=1e-6
        )


def test_a_feed_leaves_a_functions_constant_of_the_same_name_alone(device):
    text = """g (float[3] x, float[3] w) => (float[3] y) { t = local.f(x) y = Add(t, w) }
        <domain: "local", opset_import: ["" : 17]>
        f (a) => (b) { w = Constant <value = float[3] {10, 10, 10}> () b = Mul(a, w) }"""
    proto = parse_model(text, {"w": W})
    proto.opset_import.append(onnx.helper.make_opsetid("local", 1))
    model = recurro.compile(proto, device=device)
    for each in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(each.run({"x": W})["y"], 11 * W)
        np.testing.assert_array_equal(each.run({"x": W, "w": 2 * W})["y"], 12 * W)


def test_a_model_pickles(device):
    model, feeds = compiled(device, shapes={"x": ("N", 3)}), feeds_of(4)
    model.run(feeds)
    assert_outputs_match(pickle.loads(pickle.dumps(model)).run(feeds), expected(feeds))


def test_threads_share_a_model_while_it_compiles(device):
    model, calls = compiled(device), [feeds_of(rows % 7) for rows in range(100)]
    with ThreadPoolExecutor(8) as pool:
        for feeds, got in zip(calls, pool.map(model.run, calls), strict=True):
            assert_outputs_match(got, expected(feeds))


def test_explain_needs_a_call_or_shapes():
    with pytest.raises(recurro.InputError, match="prepare"):
        compiled().explain()
    report = compiled(shapes={"x": ("N", 3)}).explain()
    engines = [(node["name"], node["op"], node["engine"]) for node in report.to_dict()["nodes"]]
    assert engines == [("add", "Add", "reference"), ("y", "Mul", "reference"), ("same", "Identity", "folded")]
    assert "Identity" in report.text(full=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "placement", [None, {"nodes": [{"op": "Add", "engine": "cpu"}]}], ids=["whole", "split"]
)
def test_gpu_arrays_stay_on_the_gpu_and_may_be_overwritten_in_place(placement):
    torch = pytest.importorskip("torch")
    model, feeds = compiled("cuda", placement=placement), feeds_of(4)
    tensors = {name: torch.from_numpy(array).cuda() for name, array in feeds.items()}
    got = model.run(tensors, out={"y": tensors["x"]})
    model.synchronize()
    assert all(torch.from_dlpack(array).is_cuda for array in got.values())
    assert_outputs_match({n: torch.from_dlpack(x).cpu().numpy() for n, x in got.items()}, expected(feeds))
