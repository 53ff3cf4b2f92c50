"""The commands print what they promise, and exit with 0, 1 for a failed verification or 2 for bad input."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.compare import assert_outputs_match
from support.graphs import parse_model
from support.layers import Layer
from support.plans import LAYER

COMMANDS = ("run", "verify", "bench", "explain")
EXACT = ("--atol", 0, "--rtol", 0)


def document(done, status=0):
    assert (done.status, done.err) == (status, "")
    return json.loads(done.out, parse_constant=pytest.fail)


def test_run_writes_the_right_outputs(command, device):
    done = command("run", "layer.onnx", "--inputs", "feeds.npz", "--device", device, "-o", "out.npz")
    assert (done.status, done.err) == (0, "")
    assert "float32[6, 1, 3, 7]" in done.out
    with np.load("out.npz") as saved:
        assert_outputs_match(dict(saved), LAYER.expected(LAYER.feeds(steps=6, batch=3)))


def test_run_generates_the_inputs_that_are_not_given_and_says_so(command):
    report = document(command("run", "layer.onnx", "--shape", "X=9,2,5", "--json"))
    assert report["inputs"][1] == {
        "name": "initial_h",
        "dtype": "float32",
        "shape": [1, 2, 7],
        "generated": True,
    }
    assert [output["shape"] for output in report["outputs"]] == [[9, 1, 2, 7], [1, 2, 7], [1, 2, 7]]


@pytest.mark.parametrize("flags", [("--value", "X=nan"), ("--shape", "X=0,2,5")], ids=["nan", "empty"])
def test_json_has_null_where_there_is_no_number(command, flags):
    report = document(command("run", "layer.onnx", "--device", "reference", "--json", *flags))
    assert report["outputs"][0]["mean"] is None


@pytest.mark.parametrize("against", ["reference", "onnxruntime"])
def test_verify_passes_a_right_engine(command, against):
    report = document(command("verify", "layer.onnx", "--against", against, "--json"))
    assert (report["ok"], report["against"]) == (True, against)
    assert [output["name"] for output in report["outputs"]] == ["Y", "Y_h", "Y_c"]


def test_verify_fails_with_1_past_the_tolerance(command):
    done = command("verify", "layer.onnx", *EXACT)
    assert done.status == 1
    assert "FAILED: cpu differs from reference" in done.out
    assert not document(command("verify", "layer.onnx", "--json", *EXACT), status=1)["ok"]


def test_verify_says_so_when_onnx_runtime_refuses_the_model(command):
    onnx.save(Layer("GRU", attributes={"layout": 1}, dtype="float64").model(), "refused.onnx")
    done = command("verify", "refused.onnx", "--against", "onnxruntime", "--device", "reference")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert "ONNX Runtime cannot run" in done.err


def test_bench_races_the_installed_peers(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    report = document(command("bench", "layer.onnx", "--rounds", 2, "--json"))
    assert [contestant["name"] for contestant in report["contestants"]] == ["recurro", "onnxruntime"]
    assert report["left_out"] == {"openvino": "openvino is not installed"}
    assert (report["rounds"], report["fastest_peer"]) == (2, "onnxruntime")
    assert "as fast as onnxruntime" in command("bench", "layer.onnx", "--rounds", 1).out


def test_bench_does_not_time_a_wrong_answer(command):
    done = command("bench", "layer.onnx", *EXACT)
    assert (done.status, done.out) == (1, "")
    assert "differs from reference" in done.err


def test_explain_shows_the_recurrence(command):
    report = document(command("explain", "layer.onnx", "--json"))
    assert [(node["name"], node["engine"]) for node in report["nodes"]] == [("layer", "cpu")]
    assert "recurrence" in [kernel["kind"] for kernel in report["kernels"]]
    assert "recurrence" in command("explain", "layer.onnx").out


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.onnx"], "absent.onnx"),
        (["feeds.npz"], "onnx"),
        (["layer.onnx", "--inputs", "absent.npz"], "absent.npz"),
        (["layer.onnx", "--inputs", "layer.onnx"], "not an .npz"),
        (["layer.onnx", "--shape", "X=4,2,6"], "generated 'x': float32[4, 2, 6]"),
        (["layer.onnx", "--device", "abacus"], "abacus"),
        (["layer.onnx", "--precision", "fp3"], "fp3"),
        (["layer.onnx", "--threads", "0"], "--threads"),
    ],
)
def test_bad_input_is_one_message_and_status_2(command, name, arguments, words):
    done = command(name, *arguments)
    assert (done.status, done.out) == (2, "")
    assert words in done.err.lower()
    assert done.err.lower().count("error:") == 1


def test_a_failed_run_writes_nothing(command, tmp_path):
    assert command("run", "layer.onnx", "--shape", "X=4,2,6", "-o", "out.npz").status == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["feeds.npz", "layer.onnx"]


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("op", ["Tanh", "Un\x1b[2Jknown"])
def test_a_models_names_stay_text(command, name, op):
    odd = "[/bold]\x1b[2J\x9b\u202e\r"
    model = parse_model("g (float[4] x) => (float[4] y) { y = Tanh(x) }")
    (node,) = model.graph.node
    node.op_type, node.name = op, f"n{odd}"
    node.input[0] = model.graph.input[0].name = f"x{odd}"
    node.output[0] = model.graph.output[0].name = f"y{odd}"
    onnx.save(model, "odd.onnx")
    done = command(name, "odd.onnx", *(["--rounds", 1] if name == "bench" else []))
    assert done.status == (0 if op == "Tanh" else 2)
    assert "[/bold]" in done.out + done.err
    assert (done.out + done.err).replace("\n", "").isprintable()


def test_the_module_runs_as_a_program_and_shows_no_traceback(tmp_path):
    arguments = [sys.executable, "-m", "recurro", "run", tmp_path / "absent.onnx"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def save_chain(last="Tanh"):
    graph = f"""g (float[8, 8] x) => (float[?] y) {{
        [flip] a = Neg(x)
        [rectify] b = Relu(a)
        [bend] c = Sigmoid(b)
        [turn] d = Transpose(c)
        [last] y = {last}(d)
    }}"""
    onnx.save(parse_model(graph), "chain.onnx")


@pytest.mark.parametrize("against", ["reference", "onnxruntime"])
def test_bisect_names_the_first_node_that_differs(command, against):
    save_chain()
    arguments = ("verify", "chain.onnx", "--against", against, "--bisect")
    culprit = document(command(*arguments, "--json", *EXACT), status=1)["first_node"]
    assert (culprit["name"], culprit["op"]) == ("bend", "Sigmoid")
    assert "the first node that differs is 'bend'" in command(*arguments, *EXACT).out
    assert document(command(*arguments, "--json"))["first_node"] is None


def test_profile_times_each_kernel_with_its_nodes(command, device):
    kernels = document(command("bench", "layer.onnx", "--profile", "--device", device, "--json"))["kernels"]
    explained = document(command("explain", "layer.onnx", "--device", device, "--json"))["kernels"]
    assert sorted(kernel["name"] for kernel in kernels) == sorted(kernel["name"] for kernel in explained)
    assert all(kernel["seconds"] >= 0 for kernel in kernels)
    assert "layer" in command("bench", "layer.onnx", "--profile", "--rounds", 1, "--device", device).out


def test_profile_accounts_for_the_whole_call_across_segments(command):
    save_chain("Det")
    done = command("bench", "chain.onnx", "--profile", "--rounds", 1, "--json")
    assert done.status == 0 and done.err.count("warning") == 1
    report = json.loads(done.out)
    assert report["call_seconds"] > 0 and {x["engine"] for x in report["kernels"]} == {"cpu", "fallback"}
    assert "a call takes" in command("bench", "chain.onnx", "--profile", "--rounds", 1).out


def test_profile_gives_a_cpu_kernel_its_floor_and_the_limit_that_sets_it(command):
    kernels = document(command("bench", "layer.onnx", "--profile", "--json"))["kernels"]
    (recurrence,) = (kernel for kernel in kernels if kernel["kind"] == "recurrence")
    assert recurrence["floor_seconds"] > 0
    assert recurrence["limit"] in ("arithmetic", "reading from L1")


def test_passes_prints_the_ir_after_just_those(command):
    onnx.save(parse_model("g (float[4] x) => (float[4] y) { a = Neg(x) y = Neg(a) }"), "twice.onnx")
    texts = [
        command("explain", "twice.onnx", "--passes", names).out
        for names in ("specialise", "simplify,combine")
    ]
    assert [text.count("'neg'") for text in texts] == [2, 0]
    assert "recurrence" in command("explain", "layer.onnx", "--passes", "simplify,lower").out
    refused = command("explain", "twice.onnx", "--passes", "polish")
    assert (refused.status, "'polish'" in refused.err, "simplify" in refused.err) == (2, True, True)


def test_unsupported_lists_only_what_was_turned_away(command):
    save_chain("Det")
    done = command("explain", "chain.onnx", "--unsupported", "--json")
    assert [(node["name"], node["engine"]) for node in json.loads(done.out)["nodes"]] == [
        ("last", "fallback")
    ]
    assert done.err.count("warning:") == 1
    assert command("run", "chain.onnx", "--no-fallback").status == 2
    assert "no node" in command("explain", "layer.onnx", "--unsupported").out


def test_a_saved_placement_can_be_edited_and_used(command, tmp_path):
    save_chain()
    assert command("explain", "chain.onnx", "--save-placement", "places.json").status == 0
    placement = json.loads((tmp_path / "places.json").read_text())
    placement["nodes"][1]["engine"] = "reference"
    (tmp_path / "places.json").write_text(json.dumps(placement))
    nodes = document(command("explain", "chain.onnx", "--placement", "places.json", "--json"))["nodes"]
    assert [node["engine"] for node in nodes] == ["cpu", "reference", "cpu", "cpu", "cpu"]


@pytest.mark.parametrize("victim", ["layer.onnx", "feeds.npz"])
@pytest.mark.parametrize("flags", [("run", "-o"), ("compile", "-o"), ("explain", "--save-placement")])
def test_no_command_writes_over_a_file_that_it_reads(command, flags, victim):
    before = Path(victim).read_bytes()
    done = command(flags[0], "layer.onnx", "--inputs", "feeds.npz", flags[1], victim)
    assert (done.status, "it is the model or its inputs" in done.err) == (2, True)
    assert Path(victim).read_bytes() == before


def test_an_object_is_never_compiled_for_sizes_that_were_made_up(command):
    done = command("compile", "layer.onnx", "--emit", "object")
    assert (done.status, "give --shape for 'X'" in done.err) == (2, True)
