"""A plan gives the bits of the model that saved it, runs its code only if trusted, and refuses damage."""

import hashlib
import pickle
import struct
import warnings
from pathlib import Path

import numpy as np
import pytest

import recurro
from recurro.plan.container import FORMAT_VERSION
from support.compare import assert_outputs_match
from support.graphs import parse_model
from support.layers import Layer
from support.plans import HEAVY_MODULES, LAYER, MAKES, bits, output_of, start

FEEDS = LAYER.feeds(steps=4, batch=2)
KEPT = Path(__file__).parents[2] / "plan/saved"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The path of a plan with one variant, and the bits that its model gave."""
    path, model = tmp_path_factory.mktemp("plans") / "layer.rcr", recurro.compile(LAYER.model(), threads=1)
    want = bits(model, [FEEDS])
    model.save(path)
    return path, want


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "no engine takes")
        yield


def load_warned(path, reason, **options):
    with pytest.warns(UserWarning, match=reason) as given:
        model = recurro.load(path, **options)
    assert len(given) == 1
    return model


def resealed(data):
    return data[:8] + hashlib.sha256(data[40:]).digest() + data[40:]


@pytest.mark.parametrize("make", MAKES)
def test_a_plan_gives_the_same_bits_with_its_code_and_without(make, native_device, tmp_path, compilations):
    proto, calls = MAKES[make]
    model, path = recurro.compile(proto, device=native_device), tmp_path / "plan.rcr"
    want, compiled = bits(model, calls), compilations()
    model.save(path)

    trusted = recurro.load(path, trusted=True, jit=False)
    assert (bits(trusted, calls), compilations()) == (want, 0)
    assert trusted.explain() == model.explain()
    assert (trusted.inputs, trusted.outputs) == (model.inputs, model.outputs)

    untrusted = load_warned(path, "only with trusted=True")
    assert compilations() == compiled
    assert (bits(untrusted, calls), compilations()) == (want, 0)

    trusted.save(path)
    assert bits(recurro.load(path, trusted=True, jit=False), calls) == want
    assert (bits(pickle.loads(pickle.dumps(model)), calls), compilations()) == (want, 0)


def test_a_plan_has_code_for_other_values_of_the_free_dims(saved, compilations):
    model = recurro.load(saved[0], trusted=True)
    for steps, batch in [(6, 2), (1, 3), (8, 1)]:
        feeds = LAYER.feeds(steps=steps, batch=batch)
        assert_outputs_match(model.run(feeds), LAYER.expected(feeds))
    assert compilations() == 0


def test_a_plan_keeps_its_metadata_and_options(tmp_path):
    proto = LAYER.model()
    proto.metadata_props.add(key="rate", value="16 kHz \x1b")
    placement = {"nodes": [{"op": "LSTM", "engine": "reference"}]}
    recurro.compile(proto, shapes={"X": ("T", 2, 5)}, placement=placement).save(tmp_path / "plan.rcr")
    model = recurro.load(tmp_path / "plan.rcr")
    assert (model.metadata, model.inputs[0].shape) == ({"rate": "16 kHz \x1b"}, ("T", 2, 5))
    assert_outputs_match(model.run(FEEDS), LAYER.expected(FEEDS))
    assert [node["engine"] for node in model.explain().to_dict()["nodes"]] == ["reference"]


def test_a_node_of_the_safety_net_survives_in_a_plan(tmp_path):
    graph = (
        "g (float[2, 2] x) => (float y) { t = Tanh(x) s = Cast<to = 8>(t) f = Cast<to = 1>(s) y = Det(f) }"
    )
    model, calls = recurro.compile(parse_model(graph)), [{"x": np.float32([[1, 2], [3, 4]])}]
    want = bits(model, calls)
    model.save(tmp_path / "plan.rcr")
    assert bits(recurro.load(tmp_path / "plan.rcr", trusted=True, jit=False), calls) == want


def test_without_jit_nothing_is_ever_compiled(saved, cache, compilations):
    load_warned(saved[0], "trusted")
    compilations()
    with pytest.raises(recurro.PlanError, match=r"layer.rcr: .*trusted=True, and jit=False"):
        recurro.load(saved[0], jit=False)
    with pytest.raises(recurro.PlanError, match=r"no code for these feeds \('X': float32\[0, 2, 5\]"):
        recurro.load(saved[0], trusted=True, jit=False).run(LAYER.feeds(steps=0, batch=2))
    assert compilations() == 0


def test_an_untrusted_plans_code_is_not_even_read(saved, tmp_path):
    data = saved[0].read_bytes()
    assert b"\x7fELF" in data
    (tmp_path / "bad.rcr").write_bytes(resealed(data.replace(b"\x7fELF", b"junk").replace(b"ir.", b"no.")))
    assert bits(load_warned(tmp_path / "bad.rcr", "trusted"), [FEEDS]) == saved[1]


def test_code_of_another_release_is_generated_again(saved, monkeypatch):
    monkeypatch.setattr("recurro.compiler.store.code_store.release", lambda: "another")
    assert bits(load_warned(saved[0], "another release", trusted=True), [FEEDS]) == saved[1]


def test_code_that_this_processor_cannot_run_is_generated_again(saved, monkeypatch):
    monkeypatch.setattr("recurro.runtime.machine.offers", frozenset)
    assert bits(load_warned(saved[0], "this machine cannot run", trusted=True), [FEEDS]) == saved[1]


def test_asking_for_more_threads_than_the_code_uses_compiles_unless_that_is_forbidden(saved):
    assert bits(load_warned(saved[0], "1 of the 2 threads", trusted=True, threads=2), [FEEDS]) == saved[1]
    assert bits(recurro.load(saved[0], trusted=True, threads=2, jit=False), [FEEDS]) == saved[1]


def test_a_plan_loads_on_another_device(saved, tmp_path):
    model = recurro.load(saved[0], device="reference")
    assert_outputs_match(model.run(FEEDS), LAYER.expected(FEEDS))
    model.save(tmp_path / "reference.rcr")
    back = load_warned(tmp_path / "reference.rcr", "no code for the cpu", device="cpu", trusted=True)
    assert bits(back, [FEEDS]) == saved[1]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_plan_for_the_gpu_runs_on_the_cpu(saved, tmp_path, precision):
    model = recurro.compile(LAYER.model(), device="cuda", precision=precision)
    want = bits(model, [FEEDS])
    model.save(tmp_path / "gpu.rcr")
    assert bits(recurro.load(tmp_path / "gpu.rcr", trusted=True, jit=False), [FEEDS]) == want
    moved = load_warned(tmp_path / "gpu.rcr", "no code for the cpu", device="cpu", trusted=True)
    assert bits(moved, [FEEDS]) == saved[1]


def test_a_thousand_flipped_bits_are_each_refused(saved, tmp_path):
    data, rng, path = saved[0].read_bytes(), np.random.default_rng(0), tmp_path / "flipped.rcr"
    for bit in [*range(8 * 64), *rng.integers(8 * 64, 8 * len(data), 1000)]:
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        with pytest.raises(recurro.PlanError, match=r"flipped\.rcr"):
            recurro.load(path, trusted=True)


def test_an_untrusted_plan_with_a_forged_checksum_gives_only_recurros_errors(saved, tmp_path):
    data, rng, path = saved[0].read_bytes(), np.random.default_rng(1), tmp_path / "forged.rcr"
    (count,) = struct.unpack_from("<Q", data, 56)
    root, size = struct.unpack_from("<QQ", data, 64 + 16 * (count - 1))
    refused = 0
    for place in rng.integers(root, root + size, 300):
        forged = bytearray(data)
        forged[place] ^= 1 << rng.integers(8)
        path.write_bytes(resealed(bytes(forged)))
        try:
            with warnings.catch_warnings(action="ignore"):
                recurro.load(path, device="reference").run(FEEDS)
        except recurro.RecurroError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:40], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0", "altered"),
        (lambda data: resealed(data[:44] + struct.pack("<I", FORMAT_VERSION + 1) + data[48:]), "newer"),
        (lambda data: resealed(data[:40] + b"GRPH" + data[44:]), "expected a plan, got a graph"),
        (lambda data: LAYER.model().SerializeToString(), "not a recurro plan"),
    ],
)
def test_a_file_that_is_no_sound_plan_is_refused_with_the_reason(saved, tmp_path, harm, message):
    (tmp_path / "bad.rcr").write_bytes(harm(saved[0].read_bytes()))
    with pytest.raises(recurro.PlanError, match=message):
        recurro.load(tmp_path / "bad.rcr")


def test_bad_paths_and_arguments_are_refused_by_name(saved, tmp_path):
    model = recurro.load(saved[0], trusted=True)
    for path in (tmp_path, tmp_path / "absent/plan.rcr"):
        with pytest.raises(recurro.PlanError, match=f"cannot load {path}"):
            recurro.load(path)
        with pytest.raises(recurro.PlanError, match=f"cannot save {path}"):
            model.save(path)
    for name, value in {"trusted": "no", "jit": 0, "device": "tpu", "threads": 0}.items():
        with pytest.raises(recurro.InputError, match=name):
            recurro.load(saved[0], **{name: value})
    with pytest.raises(recurro.ModelError, match=r"recurro\.load"):
        recurro.compile(saved[0])
    assert not list(tmp_path.iterdir())


def test_a_model_outlives_the_replacement_of_its_plan(saved, tmp_path):
    (path := tmp_path / "plan.rcr").write_bytes(saved[0].read_bytes())
    model = recurro.load(path, trusted=True)
    recurro.compile(MAKES["branch"][0]).save(path)
    assert bits(model, [FEEDS]) == saved[1]


@pytest.mark.parametrize("harm", [lambda data: b"", lambda data: bytes(len(data))], ids=["emptied", "zeroed"])
@pytest.mark.parametrize("way", ["small", "large", "large, with no room for a copy"])
def test_writing_into_a_loaded_plan_changes_no_variant(saved, tmp_path, cache, monkeypatch, harm, way):
    if way != "small":
        monkeypatch.setattr("recurro.compiler.store.plans.MAX_HELD_BYTES", 0)
    if "no room" in way:
        monkeypatch.setattr("os.sendfile", lambda *arguments: Path("/dev/full").write_bytes(b"x"))
    (path := tmp_path / "plan.rcr").write_bytes(data := saved[0].read_bytes())
    model, longer = recurro.load(path, trusted=True), LAYER.feeds(steps=6, batch=2)
    path.write_bytes(harm(data))
    assert (str(cache) in Path("/proc/self/maps").read_text()) == (way == "large")
    assert not [file for file in cache.rglob("*") if file.is_file()]
    assert bits(model, [FEEDS]) == saved[1]
    assert_outputs_match(pickle.loads(pickle.dumps(model)).run(longer), LAYER.expected(longer))


def test_a_trusted_plan_runs_without_the_compiler(saved, tmp_path):
    np.savez(tmp_path / "feeds.npz", **FEEDS)
    script = """
model = recurro.load(sys.argv[1], trusted=True)
print(model.run(dict(np.load(sys.argv[2])))["Y"].tobytes().hex(), *sys.modules)
"""
    answer, *modules = output_of(start(script, saved[0], tmp_path / "feeds.npz")).split()
    assert bytes.fromhex(answer) == saved[1][0]["Y"][2]
    assert not {*HEAVY_MODULES, "recurro.ops"} & set(modules)


def test_threaded_code_brings_its_team_to_a_new_process_and_runs_on_fewer_threads(tmp_path):
    layer = Layer("GRU", input_size=64, hidden_size=128)
    model, feeds = recurro.compile(layer.model(), threads=4), layer.feeds(steps=20, batch=16)
    want = hashlib.sha256(model.run(feeds)["Y"]).hexdigest()
    model.save(tmp_path / "plan.rcr")
    np.savez(tmp_path / "feeds.npz", **feeds)
    script = """import hashlib
for threads in (1, 2):
    model = recurro.load(sys.argv[1] + "/plan.rcr", trusted=True, jit=False, threads=threads)
    print(hashlib.sha256(model.run(dict(np.load(sys.argv[1] + "/feeds.npz")))["Y"]).hexdigest())
"""
    assert output_of(start(script, tmp_path)).split() == [want] * 2


def test_an_untrusted_plan_is_compiled_without_onnx(saved):
    modules = output_of(start("recurro.load(sys.argv[1]); print(*sys.modules)", saved[0])).split()
    assert HEAVY_MODULES & set(modules) == {"llvmlite"}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_plan_of_every_format_version_still_opens(version):
    """Each is of `LAYER`, and was saved after calls of 3 and 5 steps in a batch of 2."""
    model = load_warned(KEPT / f"plan-{version}.rcr", "another release", trusted=True)
    assert_outputs_match(model.run(FEEDS), LAYER.expected(FEEDS))
