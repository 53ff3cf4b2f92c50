"""A cell is not rehearsed while all that it can read stays the same, and any change is seen at once."""

import collections
import dataclasses
import enum
import functools
import gc
import operator
import sys
import types
import weakref

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from recurro.frontends.torch.survey import Survey  # noqa: E402
from recurro.torch import Recurrent  # noqa: E402
from support.torch_cells import assert_all_close, check_cell, doubles, loop  # noqa: E402

LEAK = 0.5
Speed = enum.Enum("Speed", "SLOW FAST")
Pair = collections.namedtuple("Pair", "first second")


class Slotted:
    __slots__ = __match_args__ = ("leak",)


class Table(dict):
    __getattr__ = dict.__getitem__


class Width:
    def __index__(self):
        return self.value


def enclosing(value):
    return lambda default=0.5, *, keyword=0.5: min(value, default, keyword)


class Asking(nn.Module):
    """Its factor is what `ask` gives. Each change makes that 0.25 in place of 0.5."""

    inherited = 0.5

    def __init__(self, ask):
        super().__init__()
        self.ask, self.leak, self.speed, self.function = ask, 0.5, Speed.SLOW, enclosing(0.5)
        self.slotted, self.table, self.flags, self.pair = Slotted(), Table(a=0.5), set(), Pair([0.5], 0)
        self.ordered, self.part = collections.OrderedDict(a=0.5, b=0.25), nn.Sequential(nn.Identity())
        self.one, self.other, self.module = torch.ones(2), torch.ones(2), types.ModuleType("settings")
        self.slotted.leak, self.module.__file__ = 0.5, __file__

    def half(self):
        return 0.5

    def forward(self, x, h):
        h = self.ask(self) * h + x
        return h, h


def quarter(*_):
    return 0.25


def imported(_):
    import string

    return string.__dict__.get("LEAK", 0.5)


def matched(cell):
    match cell.slotted:
        case Slotted(value):
            return value


def setting(path, value=0.25):
    *owners, name = path.split(".")
    return lambda cell, patch: patch.setattr(functools.reduce(getattr, owners, cell), name, value, False)


def of_class(name, value):
    return lambda _, patch: patch.setattr(Asking, name, value, False)


def of_this_module(name, value):
    return lambda _, patch: patch.setattr(sys.modules[__name__], name, value, False)


#: What the cell asks, and the change. A test sees each of these.
TESTED = {
    "an attribute": (lambda c: c.leak, setting("leak")),
    "a class's attribute": (lambda c: c.inherited, of_class("inherited", 0.25)),
    "an attribute that hides it": (lambda c: c.inherited, setting("inherited")),
    "a method": (lambda c: c.half(), of_class("half", quarter)),
    "a new special method": (lambda c: 0.5 if c else 0.25, of_class("__len__", lambda _: 0)),
    "a global": (lambda _: LEAK, of_this_module("LEAK", 0.25)),
    "a global that hides a builtin": (lambda _: abs(0.5), of_this_module("abs", quarter)),
    "a closure": (
        lambda c: c.function(),
        lambda c, _: setattr(c.function.__closure__[0], "cell_contents", 0.25),
    ),
    "a default": (lambda c: c.function(), setting("function.__defaults__", (0.25,))),
    "a keyword": (lambda c: c.function(), lambda c, _: c.function.__kwdefaults__.update(keyword=0.25)),
    "a function's code": (
        lambda c: c.half(),
        lambda _, p: p.setattr(Asking.half, "__code__", quarter.__code__),
    ),
    "a function's new attribute": (lambda c: getattr(c.function, "leak", 0.5), setting("function.leak")),
    "the mode": (lambda c: 0.5 if c.training else 0.25, lambda c, _: c.eval()),
    "a slot": (lambda c: c.slotted.leak, setting("slotted.leak")),
    "a pattern": (matched, setting("slotted.leak")),
    "an enum": (lambda c: 0.5 if c.speed is Speed.SLOW else 0.25, setting("speed", Speed.FAST)),
    "a set": (lambda c: 0.25 if "on" in c.flags else 0.5, lambda c, _: c.flags.add("on")),
    "a list in a tuple": (lambda c: c.pair.first[-1], lambda c, _: c.pair.first.append(0.25)),
    "an order": (lambda c: [*c.ordered.values()][0], lambda c, _: c.ordered.move_to_end("a")),  # noqa: RUF015
    "a submodule": (lambda c: 0.5 / len(c.part), lambda c, _: c.part.append(nn.Identity())),
    "a hook": (lambda c: c.part(0.5), lambda c, _: c.part[0].register_forward_hook(quarter)),
    "a module's new attribute": (lambda c: getattr(c.module, "leak", 0.5), setting("module.leak")),
    "a tensor's shape": (lambda c: 1 / len(c.one), lambda c, _: c.one.resize_(4)),
    "a tensor's identity": (
        lambda c: 0.25 if c.one is c.other else 0.5,
        lambda c, _: setattr(c, "one", c.other),
    ),
    "a tensor's new attribute": (lambda c: getattr(c.one, "leak", 0.5), setting("one.leak")),
    "a method of Tensor": (
        lambda c: c.one.dim() / 2,
        lambda _, patch: patch.setattr(torch.Tensor, "dim", lambda _: 0.5),
    ),
}
#: These may need a rehearsal.
OTHERS = {
    "a computed name": (lambda c: getattr(c, "LEAK".lower()), setting("leak")),
    "a format": (lambda c: float("{0.leak}".format(c)), setting("leak")),  # noqa: UP030, UP032
    "a getter": (operator.attrgetter("leak"), setting("leak")),
    "a dict's subclass": (lambda c: c.table.a, lambda c, _: c.table.update(a=0.25)),
    "an import": (imported, lambda _, patch: patch.setattr("string.LEAK", 0.25, raising=False)),
    "autograd": (lambda c: 0.25 if c.one.requires_grad else 0.5, lambda c, _: c.one.requires_grad_()),
    "a version": (lambda c: 0.25 if c.one._version else 0.5, lambda c, _: c.one.add_(1)),
    "a setting of torch's": (
        lambda _: 0.5 if torch.backends.cudnn.enabled else 0.25,
        lambda _, patch: patch.setattr(torch.backends.cudnn, "enabled", False),
    ),
}


def unrehearsed(monkeypatch, call):
    with monkeypatch.context() as patch:
        patch.delattr(Survey, "run")
        return call()


@pytest.mark.parametrize("name", TESTED | OTHERS)
@torch.no_grad()
def test_a_change_is_seen_at_the_next_call(name, monkeypatch):
    ask, change = (TESTED | OTHERS)[name]
    cell, x, h = Asking(ask), doubles(4, 2, 4), doubles(2, 4)
    layer = Recurrent(cell)
    before = layer(x, h)
    assert_all_close(unrehearsed(monkeypatch, lambda: layer(x, h)) if name in TESTED else layer(x, h), before)
    change(cell, monkeypatch)
    assert ask(cell) == 0.25
    assert_all_close(layer(x, h), loop(cell, x, h))


@torch.no_grad()
def test_a_change_in_an_operand_that_only_torch_reads_is_seen():
    def cell(x, h):
        return x.narrow(1, 0, width), h

    width, layer, x, h = Width(), Recurrent(cell), doubles(4, 2, 4), doubles(2, 4)
    for width.value in (1, 1, 2):
        assert_all_close(layer(x, h), loop(cell, x, h))


@torch.no_grad()
def test_a_change_behind_a_weak_reference_is_seen():
    @dataclasses.dataclass
    class Unhashable:
        leak: float = 0.5

    settings, x, h = Unhashable(), doubles(4, 2, 4), doubles(2, 4)
    reference = weakref.ref(settings)
    layer = Recurrent(Asking(lambda _: reference().leak))
    for settings.leak in (0.5, 0.25):
        assert_all_close(layer(x, h), loop(layer.cell, x, h))


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (nn.functional, "relu"),
        (torch, "relu"),
        (torch.Tensor, "softmax"),
        (torch.Tensor, "tanh"),
        (torch.Tensor, "__rsub__"),
    ],
)
@torch.no_grad()
def test_a_wrapper_around_a_function_of_torchs_runs_once_until_it_is_removed(
    owner, name, is_early, monkeypatch
):
    def cell(x, h):
        return 1 - nn.functional.softmax(nn.functional.relu(x + h), -1).tanh(), x

    layer, x, h, original = Recurrent(cell), doubles(4, 2, 4), doubles(2, 4), getattr(owner, name)
    if not is_early:
        layer(x, h)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: 2 * original(*args, **kwargs))
    assert_all_close(layer(x, h), loop(cell, x, h))
    monkeypatch.undo()
    assert_all_close(layer(x, h), loop(cell, x, h))


@torch.no_grad()
def test_a_change_in_static_is_seen_and_a_new_length_needs_no_rehearsal(monkeypatch):
    def cell(x, h, settings, sign):
        return (settings.leak * h + x if sign is not True else x,) * 2

    layer, x, h, settings = Recurrent(cell), doubles(9, 2, 4), doubles(2, 4), types.SimpleNamespace()
    for settings.leak, sign in [(0.5, 1), (0.25, 1), (0.25, True)]:
        assert_all_close(layer(x, h, static=(settings, sign)), loop(cell, x, h, static=(settings, sign)))
    got = unrehearsed(monkeypatch, lambda: layer(x[::2], h, static=(settings, True)))
    assert_all_close(got, [x[::2], x[-1]])


def test_a_replaced_weight_needs_no_rehearsal_and_the_old_one_is_freed(monkeypatch):
    class Scaled(nn.Module):
        def forward(self, x, state):
            return self.weight * state[0], (x, state[0] + state[1])

    cell, x, h = Scaled(), doubles(2, 2, 4), doubles(2, 4)
    cell.weight = nn.Parameter(doubles(4))
    layer, old = check_cell(cell, x, (h, h)), weakref.ref(cell.weight)
    cell.weight = nn.Parameter(doubles(4))
    unrehearsed(monkeypatch, lambda: check_cell(cell, x, (h, h), layer=layer))
    gc.collect(1)
    assert old() is None
