"""An unrolled loop becomes a scan, and gives what ONNX Runtime gives."""

import logging

import numpy as np
import onnx
import pytest

import recurro
from problems.unrolled_cells import FORMS, UnrolledProblem
from recurro.frontends.onnx import import_model
from recurro.passes.specialise import check_declared
from support.compare import assert_outputs_match, kernel_kinds
from support.graphs import parse_model
from support.peer import onnxruntime_runner
from support.unrolled import FIRST_STATES, READS, WEIGHTS, WORK, WRITES, Unrolled

PLAIN = {
    "steps": 12,
    "layers": 1,
    "directions": (1,),
    "read": "gather",
    "write": "stack",
    "weights": "shared",
    "first": "fed",
    "axis": 0,
    "is_free": False,
    "work": [],
    "odd_steps": [],
    "peeks": 0,
}
rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, np.float32) / 2


def checked(proto, feeds, device="reference"):
    model = recurro.compile(proto, device=device, threads=1, fallback=False)
    assert_outputs_match(model.run(feeds), onnxruntime_runner(proto.SerializeToString())(feeds), atol=1e-4)
    return model


def rolled(model):
    """The steps of each recurrence that the report says was rolled."""
    return [int(x.note.split()[2]) for x in model.explain().kernels if x.note.startswith("rolled from")]


def chain(steps, step, inputs, outputs="float[] y", end=None, **stored):
    """`step` makes h{n} from h{t}, and has t{n} for its number."""
    nodes = " ".join(
        f"t{t + 1} = Constant<value_int={t}>() " + step.format(t=t, n=t + 1) for t in range(steps)
    )
    return parse_model(f"g({inputs}) => ({outputs}) {{ {nodes} {end or f'y = Identity(h{steps})'} }}", stored)


CELL = "x{n} = Gather(x, t{n}) a{n} = MatMul(h{t}, W) b{n} = Add(a{n}, x{n}) h{n} = Tanh(b{n})"


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 300))]
)
def test_a_random_unrolled_cell_gives_what_onnx_runtime_gives(seed):
    case = Unrolled(seed)
    model = checked(case.model, case.feeds, "cpu" if seed % 6 == 5 else "reference")
    # The last result of a reversed loop is that of its first step.
    if not (case.write == "last" and -1 in case.directions):
        assert sum(n >= case.steps - 5 for n in rolled(model)) >= len(case.directions), case


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        *({"read": x, "axis": n % 2, "directions": (-1,) if n % 3 else (1,)} for n, x in enumerate(READS)),
        *({"write": x, "axis": n, "is_free": bool(n)} for x in WRITES if x != "list" for n in (0, 1)),
        *({"weights": x} for x in WEIGHTS),
        *({"first": x} for x in FIRST_STATES),
        *({"work": [x], "is_free": True} for x in WORK),
        {"layers": 2},
        {"directions": (1, -1)},
        {"write": "read-back", "odd_steps": [-1]},
        {"first": "none", "work": ["mask"]},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_twice_the_steps_take_no_more_ops(options):
    cases = [Unrolled(**PLAIN | options | {"steps": steps}) for steps in (12, 24)]
    short, long = (checked(x.model, x.feeds) for x in cases)
    assert len(rolled(long)) == cases[0].layers * len(cases[0].directions)
    # A first step that reads nothing back does its own store.
    assert kernel_kinds(long).count("scatter") <= (options.get("write") == "read-back")
    if options.get("read") != "inputs":
        assert kernel_kinds(long) == kernel_kinds(short)


@pytest.mark.sampled
@pytest.mark.parametrize("form", ["nodes", "stores", "batch-first", *FORMS[:3], *FORMS[-2:]])
def test_each_layer_of_an_unrolled_lstm_is_one_fused_kernel(form, native_device):
    problem = UnrolledProblem(form, 16, 2, 16)
    model = checked(onnx.load_from_string(problem.unrolled()), problem.feeds(), native_device)
    assert min(rolled(model)) >= 15 and len(rolled(model)) == 1 + (form == "two-layers")
    assert all(x.fused for x in model.explain().recurrences)


def test_every_engine_takes_a_rolled_loop(any_device):
    case = Unrolled(**PLAIN | {"work": ["mask"], "write": "scatter-elements", "first": "none"})
    assert rolled(checked(case.model, case.feeds, any_device))


def test_a_long_loop_is_specialised_into_as_few_nodes_as_a_short_one():
    sizes = [
        sum(1 for _ in check_declared(import_model(UnrolledProblem("cell", n, 2, 4).unrolled())).walk())
        for n in (10, 100)
    ]
    assert sizes[0] == sizes[1] < 80


def test_one_variant_serves_every_batch(compilations):
    problem = UnrolledProblem("free-batch", 10, 2, 4)
    model, peer = (
        recurro.compile(problem.unrolled(), device="reference"),
        onnxruntime_runner(problem.unrolled()),
    )
    for batch in (2, 5, 1):
        assert_outputs_match(model.run(feeds := {"x": floats(10, batch, 4)}), peer(feeds))
    assert compilations() == 1


def test_the_debugging_output_and_the_report_show_the_loop(monkeypatch, capsys):
    monkeypatch.setenv("RECURRO_DEBUG", "2")
    proto = chain(30, CELL, "float[30,2,4] x, float[2,4] h0", W=floats(4, 4))
    report = checked(proto, {"x": floats(30, 2, 4), "h0": floats(2, 4)}).explain()
    printed = capsys.readouterr().err
    assert "recurro: reroll: 120 nodes in 30 steps" in printed and max(map(len, printed.splitlines())) < 300
    assert "rolled from 30 steps" in report.text()
    assert all(x.kernels for x in report.nodes if x.op in ("MatMul", "Tanh"))


def test_a_stream_a_pool_and_a_plan_take_a_frame_of_unrolled_steps(tmp_path):
    end = f"y = Concat<axis=0>({', '.join(f'h{n + 1}' for n in range(10))}) last = Identity(h10)"
    proto = chain(
        10, CELL, "float[10,1,4] x, float[1,4] h0", "float[10,4] y, float[1,4] last", end, W=floats(4, 4)
    )
    peer, frames, state, want = onnxruntime_runner(proto.SerializeToString()), floats(3, 10, 1, 4), 0, []
    for frame in frames:
        y, state = peer({"x": frame, "h0": np.zeros((1, 4), np.float32) + state}).values()
        want.append(y)
    recurro.compile(proto, threads=1).save(tmp_path / "plan")
    model = recurro.load(tmp_path / "plan")
    pushed = model.stream({"last": "h0"}).push_many({"x": frames})["y"]
    np.testing.assert_allclose(pushed, want, atol=1e-5)
    pool = model.pool(2, {"last": "h0"})
    ids = [pool.open(), pool.open()]
    for frame, y in zip(frames, want, strict=True):
        np.testing.assert_allclose(pool.push(ids, {"x": np.stack([frame, frame])})["y"], [y, y], atol=1e-5)


def test_a_loop_written_with_the_graph_api_is_rolled():
    x, w, h = floats(10, 20, 4), floats(4, 4), floats(20, 4)
    g = recurro.Graph()
    state, weights = g.tensor(1, h.shape), g.tensor(2, w.shape)
    for entry in g.split(g.tensor(3, (200, 4)), outputs=10):
        state = g.tanh(g.add(g.matmul(state, weights), entry))
    g.output(state, 4)
    built, got = g.build(device="reference"), np.empty_like(h)
    built.execute({1: h, 2: w, 3: x.reshape(200, 4), 4: got})
    for entry in x:
        h = np.tanh(h @ w + entry)
    np.testing.assert_allclose(got, h, atol=1e-5)
    assert rolled(built) == [10]


def test_noise_in_each_step_is_what_the_steps_apart_draw(monkeypatch):
    step = "r{n} = RandomNormalLike<seed=3.0>(h{t}) a{n} = MatMul(h{t}, W) h{n} = Add(a{n}, r{n})"
    proto, feeds = chain(10, step, "float[2,4] h0", W=floats(4, 4)), {"h0": floats(2, 4)}
    got = (model := recurro.compile(proto, device="reference")).run(feeds)
    monkeypatch.setattr("recurro.passes.reroll.choice.LEAST_STEPS", 11)
    assert_outputs_match(got, (apart := recurro.compile(proto, device="reference")).run(feeds))
    assert rolled(model) and not rolled(apart)


@pytest.mark.parametrize("is_fed", [False, True])
def test_layers_with_weights_of_their_own_stay_apart(is_fed):
    weights = {f"W{n + 1}": floats(4, 4) for n in range(10)}
    inputs = "float[2,4] h0" + "".join(f", float[4,4] {name}" for name in weights) * is_fed
    step = "w{n} = Transpose(W{n}) a{n} = MatMul(h{t}, w{n}) h{n} = Tanh(a{n})"
    proto = chain(10, step, inputs, **{} if is_fed else weights)
    assert not rolled(checked(proto, {"h0": floats(2, 4), **(weights if is_fed else {})}))


def test_weights_that_differ_only_at_their_ends_are_not_taken_for_copies():
    weights = {f"W{n + 1}": w.copy() for w in [floats(16, 16)] for n in range(10)}
    weights["W6"][-1, -1] += 1
    checked(
        chain(10, "a{n} = MatMul(h{t}, W{n}) h{n} = Tanh(a{n})", "float[2,16] h0", **weights),
        {"h0": floats(2, 16)},
    )


@pytest.mark.parametrize(
    ("steps", "step", "is_rolled"),
    [
        (7, CELL, False),
        (20, "x{n} = Gather(x, t{n}) h{n} = Add(h{t}, x{n})", False),
        (40, "x{n} = Gather(x, t{n}) h{n} = Add(h{t}, x{n})", True),
    ],
)
def test_a_short_loop_stays_unrolled(steps, step, is_rolled):
    proto = chain(steps, step, "float[40,2,4] x, float[2,4] h0", W=floats(4, 4))
    assert bool(rolled(checked(proto, {"x": floats(40, 2, 4), "h0": floats(2, 4)}))) == is_rolled


def test_a_state_that_grows_stays_unrolled_and_the_log_says_why(caplog):
    caplog.set_level(logging.INFO, "recurro")
    step = "a{n} = MatMul(h{t}, W) m{n} = ReduceMean<axes=[0]>(a{n}) h{n} = Concat<axis=0>(h{t}, m{n})"
    assert not rolled(checked(chain(12, step, "float[2,4] h0", W=floats(4, 4)), {"h0": floats(2, 4)}))
    assert "stay unrolled: a state of float32[2, 4] becomes float32[3, 4]" in caplog.text


def test_a_size_that_the_steps_compute_is_still_known_at_compile_time(compilations):
    step = CELL + " s{n} = Shape(h{n}) k{n} = Add(k{t}, s{n})"
    end = "y = ConstantOfShape(k10) z = Identity(h10)"
    proto = chain(
        10, step, "float[10,2,4] x, float[2,4] h0", "float[] y, float[] z", end, W=floats(4, 4), k0=[1, 2]
    )
    checked(proto, {"x": floats(10, 2, 4), "h0": floats(2, 4)})
    assert compilations() == 1


def test_a_fault_in_a_late_step_names_its_own_node():
    proto = chain(12, CELL, "float[11,2,4] x, float[2,4] h0", W=floats(4, 4))
    with pytest.raises(recurro.InputError, match="11"):
        recurro.compile(proto, device="reference").run({"x": floats(11, 2, 4), "h0": floats(2, 4)})
    with pytest.raises(recurro.ModelError, match="MatMul node that gives 'a1'"):
        recurro.compile(chain(12, CELL, "float[12,2,4] x, float[2,4] h0", W=floats(5, 4)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize("dynamo", [False, True])
def test_what_torch_exports_is_rolled(dynamo, is_free, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")

    class Looping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lower, self.upper = torch.nn.LSTMCell(4, 6), torch.nn.GRU(6, 6)

        def forward(self, x):
            below, above, out = None, None, x.new_zeros(x.shape[0], 12, 6)
            for t, entry in enumerate(x.unbind(1)):
                below = self.lower(entry, below)
                y, above = self.upper(below[0][None], above)
                out[:, t] = y[0]
            return out

    free = {"dynamic_shapes": ({0: "B"},)} if dynamo else {"dynamic_axes": {"x": {0: "B"}}}
    x, path = floats(3, 12, 4), tmp_path / "model.onnx"
    options = {"input_names": ["x"], "dynamo": dynamo} | (free if is_free else {})
    torch.onnx.export(Looping().eval(), (torch.from_numpy(x),), path, **options)
    steps = rolled(checked(onnx.load(path), {"x": x}, "cpu"))
    assert len(steps) == 2 and min(steps) >= 10


def test_a_deep_network_is_not_searched(monkeypatch):
    monkeypatch.setattr("recurro.passes.reroll.choice.find_repeats", lambda *_: pytest.fail("it searched"))
    step = "a{n} = MatMul(h{t}, W{n}) b{n} = Tanh(a{n}) h{n} = Add(b{n}, h{t})"
    checked(
        chain(20, step, "float[2,4] h0", **{f"W{n + 1}": floats(4, 4) for n in range(20)}),
        {"h0": floats(2, 4)},
    )
