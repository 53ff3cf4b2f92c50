"""The code for each instruction set is right. Objects for aarch64 run under qemu."""

import numpy as np
import onnx
import pytest

import recurro
from problems.real_models import model_feeds, model_path
from recurro.cli import main
from recurro.compiler.pipeline import Request, run_passes
from recurro.engines.cpu import CpuEngine
from recurro.engines.cpu.llvm.assembler import assemble
from recurro.engines.cpu.machine.instruction_sets import X86_64
from recurro.engines.cpu.machine.target import TARGETS, host_target
from recurro.engines.cpu.program.program import ProgramEmitter
from recurro.frontends.onnx import import_model
from recurro.ir.dtype import DType
from recurro.ir.signature import Port
from recurro.runtime.weights import WeightStore
from support.c_programs import stepped
from support.compare import assert_outputs_match
from support.graphs import parse_model
from support.layers import Layer
from support.quantized import LAYERS, integer_products
from support.random_layers import random_layer


def x86(name):
    runs = TARGETS[name].needs <= host_target().needs
    marks = pytest.mark.skipif(not runs, reason=f"needs {name}")
    return pytest.param((None, "--cpu", TARGETS[name].cpu), id=name, marks=marks)


NEON = pytest.param(("aarch64", "--target", "aarch64"), id="neon")
NEON_DOT = pytest.param(("aarch64", "--target", "aarch64", "--cpu", "neoverse-n1"), id="neon-dot")
NEON_BF16 = pytest.param(("aarch64", "--target", "aarch64", "--cpu", "neoverse-v1"), id="neon-bf16")
#: These differ in their integer products too.
every_set = pytest.mark.parametrize(
    "run_object",
    [*(x86(name) for name, x in TARGETS.items() if x.isa is X86_64 and not x.dots_bfloat16), NEON, NEON_DOT],
    indirect=True,
)


@pytest.fixture(params=[x86("sse"), x86("avx512"), NEON])
def run_object(request, tmp_path, capfd):
    """Compiles a model for the shapes of its feeds, and gives its outputs, which are shaped as `like`."""
    emulated, *flags = request.param

    def run(path, feeds, like, *options):
        np.savez(tmp_path / "feeds.npz", **feeds)
        arguments = [
            path,
            "--inputs",
            tmp_path / "feeds.npz",
            "--emit",
            "object",
            "--name",
            "net",
            *flags,
            *options,
        ]
        with pytest.raises(SystemExit) as stop:
            main(["compile", *map(str, arguments), "-o", str(tmp_path)])
        assert stop.value.code == 0, capfd.readouterr().err
        statuses, outputs = stepped(tmp_path, [feeds], like, emulated)
        assert statuses == [0]
        return {name: frames[0] for name, frames in outputs.items()}

    return run


@pytest.mark.parametrize("seed", range(100, 108))
@pytest.mark.sampled
def test_a_random_layer_agrees_with_the_oracle(run_object, seed, tmp_path):
    layer = random_layer(seed)
    feeds = layer.feeds(steps=(3, 30)[seed % 2], batch=(1, 2, 5, 13)[seed // 2 % 4])
    onnx.save(layer.model(), tmp_path / "layer.onnx")
    want = layer.expected(feeds)
    assert_outputs_match(run_object(tmp_path / "layer.onnx", feeds, want), want)


@pytest.mark.parametrize("name", ["deepfilternet3-erb-dec", "fastenhancer-b"])
@pytest.mark.sampled
def test_a_real_model_gives_what_it_gives_on_this_machine(run_object, shared, name, warm_cache):
    path, feeds = (find(shared / "models", {"name": name}) for find in (model_path, model_feeds))
    want = recurro.compile(path).run(feeds)
    assert_outputs_match(run_object(path, feeds, want), want, atol=1e-4, rtol=1e-4)


@every_set
def test_integer_products_equal_numpys(run_object, tmp_path):
    model, feeds, want = integer_products()
    onnx.save(model, tmp_path / "products.onnx")
    assert_outputs_match(run_object(tmp_path / "products.onnx", feeds, want), want)


@every_set
def test_a_quantized_layer_rounds_as_it_says(run_object, tmp_path):
    layer, feeds = LAYERS["lstm"], LAYERS["lstm"].feeds(6, 2)
    onnx.save(layer.model(), tmp_path / "layer.onnx")
    like = recurro.compile(layer.model(), device="reference").run(feeds)
    y = run_object(tmp_path / "layer.onnx", feeds, like)["Y"]
    np.testing.assert_allclose(y, layer.expected(feeds, y), atol=1e-5)


@pytest.mark.parametrize("run_object", [x86("avx512-bf16"), NEON_BF16], indirect=True)
def test_a_layer_in_bf16_rounds_both_factors(run_object, tmp_path):
    layer = Layer("GRU", 33, 37)
    feeds = layer.feeds(3, 5)
    want = layer.expected_in_bf16(feeds)
    onnx.save(layer.model(), tmp_path / "layer.onnx")
    like = {name: y.astype(np.float32) for name, y in want.items()}
    errors = np.abs(run_object(tmp_path / "layer.onnx", feeds, like, "--precision", "bf16")["Y"] - want["Y"])
    assert np.median(errors) < 1e-6 and errors.max() < 2e-3  # A state at a tie may round the other way.


@pytest.mark.parametrize("run_object", [NEON_BF16], indirect=True)
def test_bfdot_rounds_its_sums_to_odd_and_flushes_denormals(run_object, tmp_path):
    """Each row's sum has two terms that are not zero, so its value does not depend on their order."""
    x, w = np.zeros((5, 35), np.float32), np.ones((35, 9), np.float32)
    x[:, 0], x[:, -1] = [1, -1, 3, 0, 1], [2**-30, -(2**-30), 2**-7, 2**-130, np.inf]
    want = np.float32([1 + 2**-23, -1 - 2**-23, 3 + 2**-7, 0, np.inf])[:, None] * w[:1]
    model = parse_model("g (float[5, 35] x) => (float[5, 9] y) { y = MatMul(x, w) }", {"w": w})
    onnx.save(model, tmp_path / "product.onnx")
    y = run_object(tmp_path / "product.onnx", {"x": x}, {"y": want}, "--precision", "bf16")["y"]
    np.testing.assert_array_equal(y, want)


@pytest.mark.parametrize(
    ("name", "instructions"),
    [("avx2-vnni", "vpdpbusd"), ("avx512-vnni", "vpdpbusd"), ("avx2", "pmadd.ub"), ("neon-dot", "sdot")],
)
def test_bytes_are_multiplied_four_at_a_time(name, instructions):
    model, feeds, _ = integer_products()
    ports = [Port(name, DType.of(x.dtype), x.shape) for name, x in feeds.items()]
    engine = CpuEngine(1, TARGETS[name])
    unit = run_passes(Request(import_model(model), ports, {}), engine=lambda: engine, emits=False)
    text = ProgramEmitter(unit.program, unit.signature, TARGETS[name], WeightStore(), 1).whole().text()
    assert instructions in text
    assert assemble(text, TARGETS[name])
