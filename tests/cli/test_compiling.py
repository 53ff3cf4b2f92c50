"""`recurro compile` writes plans that every command takes, and objects that C programs link."""

import json
import platform
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import recurro
from support.c_programs import STRICT, stepped, tool
from support.compare import assert_outputs_match
from support.graphs import parse_model
from support.plans import LAYER, MAKES, bits

FEEDS = LAYER.feeds(steps=6, batch=3)
OBJECT = ("--emit", "object", "--name", "net")
SIZED_OBJECT = ("layer.onnx", *OBJECT, "--shape", "X=1,3,5")
LAYER_OBJECT = (*SIZED_OBJECT, "--state", "Y_h=initial_h")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs code for x86-64")


@pytest.fixture
def compiled(command):
    def run(*arguments):
        done = command("compile", *arguments, "--json")
        assert (done.status, done.err) == (0, "")
        return json.loads(done.out)

    return run


def saved(graph, weights=None):
    onnx.save(parse_model(graph, weights), "model.onnx")
    return "model.onnx"


def test_every_command_takes_a_plan(command, compiled):
    assert compiled("layer.onnx", "--inputs", "feeds.npz", "--threads", 1)["plan"] == "layer.rcr"
    Path("layer.rcr").rename("plan")
    for name, *more in (["run"], ["verify"], ["explain"], ["bench", "--rounds=1"], ["bench", "--profile"]):
        done = command(name, "plan", "--inputs", "feeds.npz", "--trusted", *more)
        assert (done.status, done.err) == (0, ""), name
    done = command("run", "plan", "--inputs", "feeds.npz", "-o", "out.npz")
    assert (done.status, done.err.count("trusted=True")) == (0, 1)
    assert_outputs_match(dict(np.load("out.npz")), LAYER.expected(FEEDS))


def test_a_name_in_a_shape_is_a_free_size_and_compiling_a_plan_adds_to_it(compiled):
    compiled("layer.onnx", "--shape", "X=T:9,B,5")
    compiled("layer.rcr", "--shape", "X=1,4,5", "--trusted")
    model = recurro.load("layer.rcr", trusted=True, jit=False)
    for steps, batch in ((2, 7), (40, 3), (1, 2)):
        feeds = LAYER.feeds(steps=steps, batch=batch)
        assert_outputs_match(model.run(feeds), LAYER.expected(feeds))


@on_x86
def test_a_plan_for_several_cpus_runs_the_best_code_that_the_machine_can(compiled, monkeypatch):
    from recurro.engines.cpu.machine.target import named_target
    from recurro.runtime import machine, native

    cpus = ["x86-64-v2", "x86-64-v3", "x86-64-v4"]
    assert compiled("layer.onnx", "--inputs", "feeds.npz", "--cpu", ",".join(cpus))["cpus"] == cpus
    loaded, load = [], native.NativeLoader.load
    monkeypatch.setattr(
        native.NativeLoader, "load", lambda *given: loaded.append(given[2].target) or load(*given)
    )
    possible = [cpu for cpu in cpus if named_target(None, cpu).needs <= machine.offers()]
    for cpu in possible:
        monkeypatch.setattr(machine, "offers", lambda cpu=cpu: named_target(None, cpu).needs)
        model = recurro.load("layer.rcr", trusted=True, jit=False)
        assert_outputs_match(model.run(FEEDS), LAYER.expected(FEEDS))
    assert list(dict.fromkeys(loaded)) == possible != []


@on_x86
@pytest.mark.parametrize("cpus", [[], ["--cpu", "x86-64-v2,generic"], ["--cpu", "x86-64-v2,native"]])
def test_a_plan_that_is_compiled_again_keeps_its_cpus(compiled, cpus):
    first = compiled("layer.onnx", "--inputs", "feeds.npz", *cpus)
    again = compiled("layer.rcr", "--trusted", "--inputs", "feeds.npz")
    assert again["cpus"] == first["cpus"] and len(first["cpus"]) == len(cpus)


@on_x86
@pytest.mark.parametrize("make", ["branch", "baked floats", "segments"])
def test_code_for_a_named_cpu_covers_every_kind_of_variant(compiled, make):
    proto, (feeds, *_) = MAKES[make]
    onnx.save(proto, "model.onnx")
    np.savez("call.npz", **feeds)
    compiled("model.onnx", "--inputs", "call.npz", "--cpu", "x86-64-v2")
    got = recurro.load("model.rcr", trusted=True, jit=False).run(feeds)
    assert_outputs_match(got, recurro.compile(proto, device="reference").run(feeds))


@on_x86
def test_a_plan_from_another_architecture_runs_by_generating_its_code_again(compiled):
    compiled("layer.onnx", "--inputs", "feeds.npz", "--target", "aarch64")
    with pytest.warns(UserWarning, match="this machine cannot run"):
        model = recurro.load("layer.rcr", trusted=True)
    assert bits(model, [FEEDS]) == bits(recurro.compile("layer.onnx"), [FEEDS])


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        (None, ()),
        pytest.param(None, ("--cpu", "x86-64-v2"), marks=on_x86),
        ("aarch64", ("--target", "aarch64-linux-gnu", "--cpu", "cortex-a72")),
    ],
)
def test_an_object_streams_as_the_layer_does(compiled, target, flags):
    report = compiled(*LAYER_OBJECT, *flags, "-o", "made/here")
    assert report["ram_bytes"] == report["state_bytes"] + report["scratch_bytes"]
    assert 0 < report["weight_bytes"] < report["rom_bytes"] < Path(report["object"]).stat().st_size
    frames, h = LAYER.feeds(steps=20, batch=3)["X"][:, None], np.zeros((1, 3, 7), np.float32)
    steps = []
    for x in frames:
        steps.append(LAYER.expected({"X": x, "initial_h": h}))
        h = steps[-1].pop("Y_h")
    statuses, got = stepped(Path("made/here").absolute(), [{"X": x} for x in frames], steps[0], target)
    assert statuses == [0] * 20
    assert_outputs_match(got, {name: np.stack([step[name] for step in steps]) for name in steps[0]})


def test_a_bad_index_fails_the_step_and_leaves_the_state(compiled, tmp_path):
    graph = """g (int32[1] i, double[1] sum) => (double[1] y, double[1] next) {
        picked = Gather(table, i)  next = Add(sum, picked)  y = Identity(next)
    }"""
    compiled(saved(graph, {"table": np.float64([1, 10, 100])}), *OBJECT, "--state", "next=sum")
    statuses, got = stepped(tmp_path, [{"i": np.int32([i])} for i in (0, 1, 3, 2)], {"y": np.zeros(1)})
    assert ([status > 0 for status in statuses], got["y"][[0, 1, 3], 0].tolist()) == (
        [0, 0, 1, 0],
        [1, 11, 111],
    )


def test_the_metadata_names_the_states_and_a_value_becomes_a_constant(compiled, tmp_path):
    graph = """g (float[3] x, float gain, float[3] h) => (float[3] y, float[3] n) {
        y = Mul(h, gain)  n = Add(h, x)
    }"""
    proto = parse_model(graph)
    proto.metadata_props.add(key="recurro.state", value='{"n": "h"}')
    recurro.compile(proto).save("model.rcr")
    assert compiled("model.rcr", *OBJECT, "--value", "gain=0.5")["fixed"] == ["gain"]
    ones = np.ones(3, np.float32)
    assert stepped(tmp_path, [{"x": ones}] * 3, {"y": ones})[1]["y"][:, 0].tolist() == [0, 0.5, 1]


def test_two_objects_link_into_a_cpp_library_and_work_in_place(compiled):
    compiled(*LAYER_OBJECT)
    compiled(saved("g (float[70] x) => (float[70] y) { s = ReduceSum(x) y = Add(x, s) }"), "--emit", "object")
    Path("both.cpp").write_text("""
        #include "net.h"
        #include "model.h"
        #include "model.h"
        alignas(NET_ALIGN) static char state[NET_STATE_BYTES], scratch[MODEL_SCRATCH_BYTES];
        int main() {
            float x[MODEL_X_DIM0] = {1, 2};
            net_reset(state);
            return model_step(nullptr, scratch, x, x) || x[0] != 4 || x[69] != 3;
        }""")
    link = [tool("g++"), *STRICT, "-fPIC", "-Wl,--fatal-warnings,-z,text", "both.cpp", "net.o", "model.o"]
    subprocess.run([*link, "-shared", "-o", "both.so"], check=True)
    subprocess.run([*link, "-o", "both"], check=True)
    assert subprocess.run("./both").returncode == 0
    symbols = subprocess.run([tool("nm"), "net.o"], capture_output=True, text=True, check=True).stdout
    kinds = [line.split()[-2:] for line in symbols.splitlines()]
    assert [kind for kind in kinds if kind[0] not in "tr"] == [["T", "net_reset"], ["T", "net_step"]]


def test_any_names_give_a_header_that_compiles(compiled):
    names = ["state", "int", "class", "*/ evil /*\n#error", "0", "é", "x.y", "X/Y", "NULL", "linux", "int8_t"]
    inputs = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT8, [2]) for name in names]
    output = onnx.helper.make_tensor_value_info("scratch", onnx.TensorProto.INT8, [2])
    graph = onnx.helper.make_graph([onnx.helper.make_node("Max", names, ["scratch"])], "g", inputs, [output])
    onnx.save(onnx.helper.make_model(graph), "9 lives.onnx")
    header = compiled("9 lives.onnx", "--emit", "object")["header"]
    for language in ("c", "c++"):
        subprocess.run([tool("gcc"), *STRICT, "-fsyntax-only", "-x", language, header], check=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*LAYER_OBJECT, "--target", "riscv64"), "x86-64 or aarch64"),
        ((*LAYER_OBJECT, "--target", "aarch64-apple-darwin"), "x86-64 or aarch64"),
        ((*LAYER_OBJECT, "--target", "aarch64", "--cpu", "x86-64-v3"), "cortex-a72"),
        ((*LAYER_OBJECT, "--cpu", "x86-64-v3,x86-64-v4"), "a second --cpu"),
        ((*LAYER_OBJECT, "--name", "../x"), "C identifier"),
        ((*LAYER_OBJECT, "--device", "cuda"), "--device"),
        ((*LAYER_OBJECT, "--precision", "tf32"), "precision"),
        ((*LAYER_OBJECT, "--value", "initial_h=0"), "cannot be a state"),
        (("layer.onnx", *OBJECT, "--shape", "X=T,1,5"), "a name in --shape"),
        ((*SIZED_OBJECT, "--state", "Y=initial_h"), "but input 'initial_h' is"),
        ((*SIZED_OBJECT, "--state", "Y_h=h"), "'h' is not among"),
        ((*SIZED_OBJECT, "--state", "Y_h"), "OUTPUT=INPUT"),
        (("branch.onnx", *OBJECT, "--shape", "x=4"), "input 'rate' shapes the code"),
        (("segments.onnx", *OBJECT, "--shape", "x=4"), "every size to be fixed"),
        (("layer.onnx", "--state", "Y_h=initial_h"), "is for --emit object"),
        (("layer.onnx", "--cpu", "z80"), "x86-64-v3"),
        (("layer.onnx", "--cpu", "generic", "--device", "reference"), "needs the device cpu"),
        (("layer.onnx", "--shape", "X=T,-1,5"), "sizes and names"),
        (("layer.onnx", "-o", "layer.onnx"), "it is the model"),
        (("layer.onnx", "-o", "absent/layer.rcr"), "no folder"),
        (("cut.rcr",), "truncated"),
        (("cut.rcr", "--no-fallback"), "a plan keeps"),
    ],
)
def test_bad_input_is_one_message_and_no_file(command, arguments, message):
    for make in ("branch", "segments"):
        onnx.save(MAKES[make][0], f"{make}.onnx")
    Path("cut.rcr").write_bytes(b"\x89RCR")
    before = sorted(Path().iterdir())
    done = command("compile", *arguments)
    assert (done.status, done.out, sorted(Path().iterdir())) == (2, "", before)
    assert message in done.err
