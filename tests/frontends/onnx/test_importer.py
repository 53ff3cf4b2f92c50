"""The importer takes what files hold, and refuses faulty ones with their cause."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

from recurro.errors import ModelError, UnsupportedError
from recurro.frontends.onnx import import_model
from recurro.frontends.onnx.files import summary_of
from recurro.frontends.onnx.structure import MAX_NESTING
from support.graphs import parse_model
from support.variants import Variant, floats

X, W = floats(3), np.float32([0, 2, 0])


def model_of(nodes, **weights):
    return parse_model(f"g (float[3] x) => (float[3] y) {{ {nodes} }}", weights)


def with_functions(nodes, *functions):
    header = '<domain: "my", opset_import: ["" : 17, "my" : 1]>'
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17, "my" : 1]> g (float[3] x) => (float[3] y) {{ {nodes} }}'
        + "".join(f"{header} {function}" for function in functions)
    )


def saved_with_external_data(folder, location="w.bin"):
    model = model_of("y = Mul(x, w)", w=W)
    folder.mkdir()
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    model.graph.initializer[0].external_data[0].value = str(location)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_declarations_and_metadata_are_kept_and_the_proto_is_not_changed():
    model = parse_model("g (float[n, 3, ?] x, float[3] w) => (float[] y) { y = Mul(x, w) }", {"w": W})
    model.graph.input[0].type.tensor_type.shape.dim.add().dim_value = -1
    helper.set_model_props(model, {"rate": "16000"})
    before = model.SerializeToString()
    source = import_model(model)
    assert [(info.name, info.shape) for info in source.inputs] == [("x", ("n", 3, None, None))]
    assert source.outputs[0].shape is None and source.metadata == {"rate": "16000"}
    np.testing.assert_array_equal(source.defaults["w"], W)
    assert model.SerializeToString() == before


def test_nodes_may_come_in_any_order():
    Variant(model_of("y = Neg(a)  a = Abs(x)"), X).assert_gives([X], [-abs(X)])


@pytest.mark.parametrize("indices", [[1], [[1]]])
def test_a_sparse_tensor_is_made_dense(indices):
    model = model_of("y = Mul(x, w)")
    values, places = numpy_helper.from_array(np.float32([2]), "w"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [3]))
    Variant(model, X).assert_gives([X], [X * W])


def test_external_data_is_read_from_the_models_folder(tmp_path):
    Variant(saved_with_external_data(tmp_path / "model"), X).assert_gives([X], [X * W])


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    outside = tmp_path / "outside.bin"
    outside.write_bytes(W.tobytes())
    location = {"parent": "../outside.bin", "absolute": outside, "link": "link.bin"}[way]
    path = saved_with_external_data(tmp_path / "model", location)
    (path.parent / "link.bin").symlink_to(outside)
    with pytest.raises(ModelError, match="external data"):
        import_model(path)


def test_external_data_needs_a_path(tmp_path):
    with pytest.raises(ModelError, match="given by its path"):
        import_model(saved_with_external_data(tmp_path / "model").read_bytes())


def test_local_functions_are_inlined_with_their_attributes_and_omitted_inputs():
    model = with_functions(
        "a = my.outer<slope=0.5>(x)  y = my.outer(a)",
        "outer <slope: float = 0.25> (p) => (q) { q = my.inner<alpha: float = @slope>(p) }",
        "inner <alpha> (p, low) => (q) { c = Clip(p, low)  q = LeakyRelu<alpha: float = @alpha>(c) }",
    )
    Variant(model, X).assert_gives([X], [np.where(X < 0, X / 8, X)])


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(ModelError, match=f"limit of {MAX_NESTING}"):
        import_model(with_functions("y = my.f(x)", "f (p) => (q) { q = my.f(p) }"))


def test_functions_that_multiply_without_bound_are_refused():
    doubling = [f"f{n} (p) => (q) {{ a = my.f{n + 1}(p)  q = my.f{n + 1}(a) }}" for n in range(30)]
    with pytest.raises(ModelError, match="functions expand to more than"):
        import_model(with_functions("y = my.f0(x)", *doubling, "f30 (p) => (q) { q = Neg(p) }"))


@pytest.mark.parametrize(
    ("nodes", "fault", "cause"),
    [
        ("y = Neg(ghost)", ModelError, "'ghost', which nothing defines"),
        ("z = Neg(x)", ModelError, "nothing defines the output 'y'"),
        ("y = Neg(x)  y = Abs(x)", ModelError, "'y' is defined twice"),
        ("a = Add(x, y)  y = Neg(a)", ModelError, "cycle"),
        ("y = Neg<speed=1>(x)", ModelError, "unknown attribute 'speed'"),
        ("y = Add(x)", ModelError, "is missing"),
        ("y = If(x)", ModelError, "subgraph then_branch is missing"),
        ("y = other.Neg(x)", ModelError, "no opset of the domain 'other'"),
        ("y = Frobnicate(x)", UnsupportedError, "Frobnicate is unknown"),
    ],
)
def test_a_faulty_graph_is_refused(nodes, fault, cause):
    with pytest.raises(fault, match=cause):
        import_model(model_of(nodes))


def test_a_tensor_with_too_few_bytes_is_refused():
    model = model_of("y = Mul(x, w)", w=W)
    model.graph.initializer[0].dims[0] = 1 << 40
    with pytest.raises(ModelError, match=r"'w' of shape .* is damaged"):
        import_model(model)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b"\x08\x08", "no graph"), (b"\xff" * 9, "parse"), (b"version https://git-lfs", "LFS")],
)
def test_bytes_that_are_no_model_are_refused(data, cause):
    with pytest.raises(ModelError, match=cause):
        import_model(data)


def test_a_path_that_is_no_file_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "missing.onnx"):
        with pytest.raises(ModelError, match="cannot read"):
            import_model(path)


LOOP = "y = Loop(n, , x) <body = b (int64 t, bool on, float a) => (bool on, float c) { c = Neg(a) }>"
BRANCH = "y = If(flag) <then_branch = t () => (float y) {{ {} }}, else_branch = e () => (float x) {{}}>"


@pytest.mark.parametrize(
    ("nodes", "function", "has_loop"),
    [
        (LOOP, "y = Neg(x)", True),
        (BRANCH.format(LOOP), "y = Neg(x)", True),
        ("y = own.F(n, x)", LOOP, True),
        ('y = Constant <value_string = "Loop"> ()', "y = Neg(x)", False),
    ],
)
def test_the_summary_finds_a_loop_wherever_it_stands(nodes, function, has_loop):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "own": 1]>
        g (int64 n, bool flag, float x) => (float y) {{ {nodes} }}
        <domain: "own", opset_import: ["": 21]> F (n, x) => (y) {{ {function} }}""")
    assert summary_of(model, ()).has_loop == has_loop
