"""Whatever a cell's Python reads or changes, Recurrent gives what the loop gives, or refuses the cell."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import os
import pickle
import random
import sys
import time
import types
import warnings

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import recurro  # noqa: E402
from recurro.frontends.torch.rehearsal import Rehearsal  # noqa: E402
from recurro.torch import Recurrent  # noqa: E402
from support.torch_cells import assert_all_close, check_cell, doubles, loop, with_gradients  # noqa: E402

Box = types.SimpleNamespace
MODES = ["eager", "compiled"]


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def rehearsals(monkeypatch):
    """Tells how many steps have been rehearsed since it was last asked."""
    runs, run = [], Rehearsal.run
    monkeypatch.setattr(Rehearsal, "run", lambda *arguments: runs.append(None) or run(*arguments))
    return lambda: (len(runs), runs.clear())[0]


def in_mode(mode, layer, fullgraph=True):
    return torch.compile(layer, backend="eager", fullgraph=fullgraph) if mode == "compiled" else layer


def in_modes(cases, *compiled):
    """All the cases in eager mode, and some of them compiled too."""
    return [(name, "eager") for name in cases] + [(name, "compiled") for name in compiled]


def leaky(leak):
    """A cell that asks `leak()` for its factor."""

    def cell(x, h):
        h = leak() * h + x
        return h, h

    return cell


def given(steps=4, batch=2):
    return doubles(steps, batch, 4), doubles(batch, 4)


def assert_is_the_loop(layer, cell, x, h):
    with torch.no_grad():
        assert_all_close(layer(x, h), loop(cell, x, h))


def is_fused(layer):
    return bool(layer.explain().kernels)


class Settings:
    """Holds one number, which each of `ROUTES` reaches in its own way."""

    def __init__(self, monkeypatch):
        class Base:
            class Inner:
                pass

        class Forwarding:
            def __getattr__(_, name):
                return self.queue[0]

        self.base, self.child, self.forwarding = Base, type("Child", (Base,), {}), Forwarding()
        self.module, self.queue, self.array = (
            types.ModuleType("settings"),
            collections.deque([0]),
            np.zeros(1),
        )
        self.deep, self.monkeypatch = Box(a=[{"b": Box(c=[Box(d={"e": Box()})])}]), monkeypatch
        self.set(0.5)

    def set(self, value):
        self.base.leak = self.base.Inner.leak = self.module.leak = self.queue[0] = self.array[0] = value
        self.deep.a[0]["b"].c[0].d["e"].leak = value
        self.monkeypatch.setenv("LEAK", str(value))
        self.function, self.tensor = lambda: value, torch.tensor(value, dtype=torch.float64)

    @property
    def computed(self):
        return self.queue[-1]


ROUTES = {
    "an inherited attribute": lambda s: s.child.leak,
    "a nested class": lambda s: s.base.Inner.leak,
    "a module": lambda s: s.module.leak,
    "a deque": lambda s: s.queue[0],
    "deep nesting": lambda s: s.deep.a[0]["b"].c[0].d["e"].leak,
    "a property": lambda s: s.computed,
    "__getattr__": lambda s: s.forwarding.anything,
    "the environment": lambda s: float(os.environ["LEAK"]),
    "an element of an array": lambda s: s.array[0],
    "a whole array": lambda s: torch.tensor(s.array),
    "an array's memory": lambda s: torch.from_numpy(s.array),
    "a rebound function": lambda s: s.function(),
    "a rebound tensor": lambda s: s.tensor,
}


@pytest.mark.parametrize(
    ("route", "mode"), in_modes(ROUTES, "the environment", "a whole array", "a rebound tensor")
)
def test_a_changed_value_is_seen_however_the_cell_reaches_it(route, mode, monkeypatch, rehearsals):
    settings = Settings(monkeypatch)
    cell, (x, h) = leaky(functools.partial(ROUTES[route], settings)), given()
    layer = in_mode(mode, Recurrent(cell))
    for value in (0.5, 0.25, 0.5):
        settings.set(value)
        assert_is_the_loop(layer, cell, x, h)
    rehearsals()
    assert_is_the_loop(layer, cell, x, h)
    assert rehearsals() <= 1 or "array" in route
    assert mode == "compiled" or is_fused(layer)


class Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4).double()

    def forward(self, x, h):
        h = self.linear(x + h).tanh()
        return h, h


def negated(module, arguments, y):
    return -y if isinstance(module, nn.Linear) else None


HOOKS = {
    "after": lambda cell: cell.linear.register_forward_hook(negated),
    "before": lambda cell: cell.linear.register_forward_pre_hook(lambda _, given: 2 * given[0]),
    "global": lambda _: nn.modules.module.register_module_forward_hook(negated),
}


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_counts_from_when_it_is_added_until_it_is_removed(hook, mode):
    cell, (x, h) = Linear(), given()
    layer = in_mode(mode, Recurrent(cell).forward)
    assert_is_the_loop(layer, cell, x, h)
    with HOOKS[hook](cell):
        assert_is_the_loop(layer, cell, x, h)
    assert_is_the_loop(layer, cell, x, h)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook", "backward_hook"])
def test_a_backward_hook_that_is_added_later_is_refused(kind, mode):
    cell, (x, h) = Linear(), given()
    layer = in_mode(mode, Recurrent(cell), fullgraph=False)
    layer(x, h)
    getattr(cell.linear, f"register_{kind}")(lambda *_: None)
    with pytest.raises(recurro.UnsupportedError, match="autograd"):
        layer(x, h)
    assert_is_the_loop(layer, cell, x, h)


@contextlib.contextmanager
def doubles_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "no_grad": (torch.no_grad, torch.is_grad_enabled),
    "inference_mode": (torch.inference_mode, torch.is_inference_mode_enabled),
    "autocast": (lambda: torch.autocast("cpu"), lambda: torch.is_autocast_enabled("cpu")),
    "the default dtype": (doubles_by_default, lambda: torch.ones(1).dtype is torch.float64),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", SETTINGS)
def test_a_cell_sees_the_settings_of_each_call(name, mode):
    setting, asked = SETTINGS[name]
    cell, (x, h) = leaky(lambda: 0.5 if asked() else 0.25), given()
    layer = in_mode(mode, Recurrent(cell), fullgraph=name != "inference_mode")
    for context in (contextlib.nullcontext, setting, contextlib.nullcontext):
        with context():
            assert_all_close(layer(x, h), loop(cell, x, h))


def test_settings_that_compiled_code_enters_itself_compile_once():
    cell, (x, h) = leaky(lambda: 0.5 if torch.is_grad_enabled() else 0.25), given()
    layer = Recurrent(cell)
    both = in_mode("compiled", lambda: (layer(x, h)[0], torch.no_grad()(layer.forward)(x, h)[0]))
    both()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_all_close(both(), [loop(cell, x, h)[0], torch.no_grad()(loop)(cell, x, h)[0]])


def test_a_cell_is_told_truly_which_tensors_require_gradients():
    def cell(x, h):
        h = (2 if x.exp().requires_grad else 3) * x + h
        return h, h

    layer, (x, h) = Recurrent(cell), given()
    for each in (x, x.detach()):
        check_cell(cell, each, h, layer=layer)
    assert not is_fused(check_cell(lambda x, h: (x * (2 if h.requires_grad else 3), x + h), x, h.detach()))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_generator_draws_at_every_step_as_in_the_loop(make, mode):
    chance, (x, h) = Box(value=0), given(9)
    cell, other = (
        leaky(lambda draw=draw: 0 if chance.value and draw() < chance.value else 0.5)
        for draw in (make(0).random, make(0).random)
    )
    layer = in_mode(mode, Recurrent(cell), fullgraph=False)
    for chance.value in (0, 0.5, 0.5):
        assert_is_the_loop(layer, other, x, h)


def counters():
    """Each gives 0, 1, 2 and so on, and keeps its count in another way."""

    @dataclasses.dataclass(slots=True)
    class Slotted:
        count: int = -1

    def stored(holder):
        holder.count += 1
        return holder.count

    def item(holder):
        holder[0] += 1
        return holder[0]

    def enclosed():
        nonlocal count
        count += 1
        return count

    def looping(iterator):
        for value in iterator:
            return value
        return None

    count, log, module, array = -1, [], nn.Module(), np.full(1, -1)
    tensor, missing = torch.ones(1), collections.defaultdict(int)
    module.count = tensor.count = -1
    return {
        "itertools.count": itertools.count().__next__,
        "iterators in a list": functools.partial(lambda all: max(map(next, all)), [itertools.count()]),
        "a partial": functools.partial(next, itertools.count()),
        "a generator": functools.partial(looping, (n for n in range(999))),
        "an attribute": functools.partial(stored, Box(count=-1)),
        "a slot": functools.partial(stored, Slotted()),
        "a class": functools.partial(stored, type("Counter", (), {"count": -1})),
        "a module": functools.partial(stored, module),
        "a dict": functools.partial(item, {0: -1}),
        "an array": lambda: np.add(array, 1, out=array)[0],
        "a tensor's attribute": functools.partial(stored, tensor),
        "a missing key": lambda: missing[len(missing)] + len(missing) - 1,
        "a closure": enclosed,
        "a list": lambda: log.append(None) or len(log) - 1,
    }


@pytest.mark.parametrize(
    ("name", "mode"), in_modes(counters(), "a generator", "a slot", "a class", "an array", "a list")
)
def test_a_count_goes_on_as_in_the_loop(name, mode):
    x, h = given(10)
    cell, other = (
        leaky(lambda count=count: 1 / (1 + count())) for count in (counters()[name], counters()[name])
    )
    layer = in_mode(mode, Recurrent(cell), False)
    for _ in range(3):
        assert_is_the_loop(layer, other, x, h)


def test_a_plain_loop_is_logged_once_and_explained_and_ends_with_its_cause(caplog, rehearsals):
    cell, (x, h), log = Linear(), given(), []
    layer = check_cell(cell, x, h)
    with cell.linear.register_forward_hook(lambda *_: log.append(None)):
        layer(x, h), rehearsals(), layer(x, h)
    assert len(log) == 2 * len(x) and rehearsals() == 1
    assert ["log.append" in x.getMessage() for x in caplog.records if x.name == "recurro"] == [True]
    assert "plain loop" in layer.explain().nodes[0].reasons[0]
    assert "not fused: cell because it runs as a plain loop" in str(layer.explain())
    assert is_fused(check_cell(cell, x, h, layer=layer))


def test_a_cell_with_effects_has_them_once_for_each_step():
    count, (x, h) = itertools.count(), given(7)
    layer = Recurrent(leaky(lambda: 0.5 + 0 * next(count)))
    layer(x, h), layer(x[:1], h), layer(x[:, :1], h[:1])
    assert next(count) == 15


def test_a_clock_is_asked_at_every_step():
    y, _ = Recurrent(lambda x, h: (torch.tensor(time.perf_counter_ns()), h))(*given(9))
    assert (y.diff() > 0).all()


@dataclasses.dataclass
class Gates:
    keep: torch.Tensor


class Busy(nn.Module):
    """It changes only objects of its own making."""

    def __init__(self):
        super().__init__()
        self.layers, self.names = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), {"squash": "tanh"}

    def forward(self, x, h):
        outputs, parts = [], {}
        assert x.dim() == 2 and x.dtype == next(self.parameters()).dtype, f"got {x.shape}"
        for n, layer in enumerate(self.layers):
            parts[f"y{n}"] = getattr(torch, self.names.get("squash"))(layer(x))
            outputs.append(self.layers[n](h).view(x.size(0), -1) / math.sqrt(len(x[0])))
        outputs += [y * np.sqrt(2) for y in parts.values()]
        with torch.no_grad():
            gates = Gates(keep=(x > 0).to(x.device, x.dtype))
        h = sum(y * gates.keep for y in outputs) + torch.zeros(x.shape[0], 1, device=x.device)
        h[:, 0] = max(abs(-1), 0)
        return h, h


def test_a_cell_that_changes_only_its_own_objects_is_rehearsed_once_for_any_batch(rehearsals):
    cell = Busy().double()
    layer = check_cell(cell, *given(9, 2))
    for batch in (2, 3, 5):
        rehearsals()
        check_cell(cell, *given(9, batch), layer=layer)
        assert rehearsals() == 1
    assert len(layer._traces.entries) == 1


class Keeping(Linear):
    """It keeps tensors in several places, of which it reads none."""

    def __init__(self, logs):
        super().__init__()
        self.memories, self.log, self.last = {"v": 0.0}, [], None
        if logs:
            self.linear.register_forward_hook(self.note)

    def note(self, module, given, y):
        self.log.append(y)

    def forward(self, x, h):
        y, h = super().forward(x, h)
        self.memories["v"], self.last = h, (x, h.square().mean())
        return y, h

    def kept(self):
        return [self.memories["v"], *self.last, *self.log]


@pytest.mark.parametrize("logs", [False, True])
@pytest.mark.parametrize("mode", ["eager", "reversed", "compiled", "whole"])
def test_the_tensors_that_a_cell_keeps_are_those_of_its_loop(mode, logs, rehearsals):
    cell, (x, h), reverse = Keeping(logs), given(6), mode == "reversed"
    other, layer = copy.deepcopy(cell), Recurrent(cell, reverse=reverse)
    if mode in ("compiled", "whole"):
        layer = in_mode("compiled", layer, fullgraph=mode == "whole")
    for _ in range(2):
        rehearsals()
        got, expected = (layer(x, h), cell.kept()), (loop(other, x, h, reverse=reverse), other.kept())
        assert {type(y) for y in got[1]} == {torch.Tensor}
        assert_all_close(*(with_gradients(*each) for each in [(got, [x, h]), (expected, [x, h])]))
        cell.log.clear(), other.log.clear()
    assert logs or rehearsals() <= 2


def test_a_cell_that_has_kept_tensors_is_copied_and_pickled():
    Recurrent(cell := Keeping(logs=True))(*given())
    for other in (copy.deepcopy(cell), pickle.loads(pickle.dumps(cell))):
        assert_all_close(other.kept(), cell.kept(), 0)


def test_a_hook_that_is_added_to_compiled_code_hears_of_each_step_once():
    cell, (x, h), log = Linear(), given(), []
    layer = in_mode("compiled", Recurrent(cell), fullgraph=False)
    layer(x, h)
    cell.linear.register_forward_hook(lambda module, given, y: log.append(y.tanh()))
    assert_all_close([layer(x, h)[0]], [torch.stack(log)])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("failure", [lambda h: h.item(), lambda h: h @ h, lambda h: 1 / 0])
def test_a_failed_trace_leaves_nothing_behind(failure, mode):
    log, (x, h) = [], given()
    layer = in_mode(mode, Recurrent(lambda x, h: log.append(x + h) or failure(h)), fullgraph=False)
    with pytest.raises((recurro.UnsupportedError, RuntimeError, ZeroDivisionError)):
        layer(x, h)
    assert not log


@pytest.mark.parametrize("mode", MODES)
def test_a_cache_that_the_first_step_fills_holds_a_real_tensor(mode):
    @functools.cache
    def ramp(size):
        return torch.arange(size) / size

    cell = leaky(lambda: ramp(4))
    layer, (x, h) = in_mode(mode, Recurrent(cell), fullgraph=False), given()
    for _ in range(2):
        assert_is_the_loop(layer, cell, x, h)
        assert ramp(4).tolist() == [0, 0.25, 0.5, 0.75]


def test_a_state_that_the_cell_keeps_in_a_dict_is_that_of_its_loop():
    memory, (x, h) = {"v": 0.0}, given()

    def cell(x, h):
        memory["v"] = 0.9 * memory["v"] + x
        return memory["v"], h

    Recurrent(cell)(x[:2], h)
    assert_all_close([memory["v"]], [0.9 * x[0] + x[1]])


def test_a_weight_that_a_hook_computes_is_traced(rehearsals):
    cell = Linear()
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(cell.linear)
    layer, (x, h) = check_cell(cell, *given()), given(9)
    rehearsals()
    layer(x, h)
    assert rehearsals() <= 3 and is_fused(layer)
    assert_all_close([cell.linear.weight], [torch._weight_norm(cell.linear.weight_v, cell.linear.weight_g)])


def test_a_scripted_function_and_a_layer_may_be_parts_of_a_cell():
    with warnings.catch_warnings(action="ignore"):
        gate = torch.jit.CompilationUnit(
            "def gate(a, b):\n    return a.sigmoid() * b.view(len(a), -1)\n"
        ).gate
    inner = Recurrent(Linear(), reverse=True)

    def cell(x, h):
        h = inner(torch.stack([x, gate(x, h)]), h)[1]
        return h, h

    layer = Recurrent(cell)
    for _ in range(3):
        check_cell(cell, *given(), layer=layer)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_count_in_torchscript_is_seen():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.count = 0

        def forward(self, x, h):
            self.count += 1
            return x if self.count < 9 else -x, h

    with warnings.catch_warnings(action="ignore"):
        layer, (x, h) = Recurrent(torch.jit.script(Counting())), given(6)
    assert layer(x, h)[0].equal(x)
    assert layer(x, h)[0].equal(torch.cat([x[:2], -x[2:]]))


def test_compiled_code_may_set_what_the_cell_reads():
    class Masked(Linear):
        mask, leak = None, 1

        def forward(self, x, h):
            return super().forward(x, self.leak * self.mask * h)

    cell, (x, h) = Masked(), given()
    layer, cell.mask = Recurrent(cell), torch.ones_like(h)

    def masked(run, mask, leak=None):
        cell.mask = mask * 2
        if leak is not None:
            cell.leak = leak
        return run(x, h)

    for mask in doubles(2, 2, 4).detach():
        got = in_mode("compiled", masked)(layer, mask)
        assert_all_close(got, masked(functools.partial(loop, cell), mask))
    for leak, fullgraph in [(2, False), (3, False), (4, True)]:
        torch.compiler.reset()
        got = in_mode("compiled", masked, fullgraph)(layer, mask, leak)
        assert_all_close(got, masked(functools.partial(loop, cell), mask, leak))


def test_the_first_call_may_come_under_a_transform():
    cell, (x, h) = Linear(), given()
    got, expected = (
        torch.func.grad(lambda x, run=run: run(x, h)[0].sum())(x)
        for run in (Recurrent(cell), functools.partial(loop, cell))
    )
    assert_all_close([got], [expected])


def test_compiled_code_may_fill_a_buffer_of_the_module_whose_method_is_the_cell():
    class Net(Linear):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", None)
            self.layer, self.log = Recurrent(self.step), []

        def step(self, x, h):
            return super().forward(x, h if self.mask is None else self.mask * h)

        def forward(self, x, h, mask):
            self.mask = mask
            self.log.append(None)
            return self.layer(x, h)

    net, (x, h) = Net(), given()
    for mask, fullgraph in zip(doubles(2, 2, 4).detach(), (False, True), strict=True):
        torch.compiler.reset()
        assert_all_close(in_mode("compiled", net, fullgraph)(x, h, mask), loop(net.step, x, h))


def test_counting_flops_does_not_stop_a_cell():
    with FlopCounterMode(display=False) as counter:
        Recurrent(Linear())(*given())[0].sum().backward()
    assert counter.get_total_flops()


def test_the_trace_function_of_a_debugger_is_put_back():
    def watcher(*_):
        return None

    layer, outer = Recurrent(Linear()), sys.gettrace()
    layer(*given())
    sys.settrace(watcher)
    try:
        layer(*given())
        assert sys.gettrace() is watcher
    finally:
        sys.settrace(outer)


def test_a_write_to_a_container_in_static_reaches_the_caller():
    def cell(x, h, memory):
        memory["steps"] += 1
        return x * (memory["steps"] < 3), h

    memory, (x, h) = {"steps": 0}, given()
    assert Recurrent(cell)(x, h, static=memory)[0].equal(torch.cat([x[:2], 0 * x[2:]]))
    assert memory == {"steps": 4}


def test_a_cell_may_call_a_function_that_torch_compiles():
    squash = torch.compile(lambda x: x.tanh(), backend="eager")
    cell, (x, h) = lambda x, h: (squash(x + h),) * 2, given()
    layer = Recurrent(cell)
    for _ in range(2):
        check_cell(cell, x, h, layer=layer)


@pytest.mark.parametrize(
    "export", [recurro.torch.export, lambda layer, args, _: torch.export.export(layer, args)]
)
def test_an_export_leaves_the_cell_as_it_was(export, tmp_path):
    cell = Keeping(logs=True)
    ramp = functools.cache(lambda: torch.arange(4))
    cell.register_forward_pre_hook(lambda _, given: (given[0] * ramp(), given[1]))
    export(Recurrent(cell), given(), tmp_path / "cell.onnx")
    assert (cell.memories, cell.log, cell.last) == ({"v": 0.0}, [], None)
    assert ramp().tolist() == [0, 1, 2, 3]


def test_an_export_refuses_a_cell_whose_later_steps_might_differ(tmp_path):
    memory = {"v": 0.0}

    def remembering(x, h):
        memory["v"] = 0.9 * memory["v"] + x
        return memory["v"], h

    for count in [*counters().values(), np.random.default_rng(0).random, None]:
        cell = leaky(lambda count=count: 0.5 if count() < 1 else 0.25) if count else remembering
        with pytest.raises(recurro.UnsupportedError, match=r"keep what changes in the state|it is random"):
            recurro.torch.export(Recurrent(cell), given(), tmp_path / "cell.onnx")
    assert memory == {"v": 0.0}
