"""`replace` takes subclasses of torch's layers, and says what it swapped and what it left."""

import abc
import copy
import functools
import io
import logging
import pickle
import warnings

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations, parametrize  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

import recurro.torch  # noqa: E402
from recurro.torch import layers, replace  # noqa: E402
from support.torch_cells import assert_all_close, with_gradients  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:recurro.torch.replace", "ignore:.*(is deprecated|quantiz)")


class Inheriting(nn.GRU):
    def __init__(self, inputs, hidden):
        super(type(self), self).__init__(inputs, hidden)

    def _forward(self):
        return "its own"


class Scaling(nn.GRU):
    def forward(self, x, hx=None, scale=2.0):
        y, h = super().forward(x, hx)
        return scale * y, h


class Mixin(abc.ABC, nn.RNNBase):
    @abc.abstractmethod
    def offset(self): ...

    def forward(self, x, hx=None):
        y, h = super().forward(x, hx=hx)
        return y + self.offset(), h


class MixinFirst(Mixin, nn.GRU):
    def offset(self):
        return 1.0


class MixinFirstLSTM(Mixin, nn.LSTM):
    def offset(self):
        return 1.0


def _passing(method):
    return lambda self, *arguments: method(self, *arguments)


class Indirect(Scaling):
    @torch.enable_grad()
    @_passing
    def forward(self, x):
        return self._forward(x.flip(0))

    def _forward(self, x):
        return super(Indirect, self).forward(x, scale=3.0)  # noqa: UP008


class Meta(type):
    pass


class WithMetaclass(nn.RNN, metaclass=Meta):
    pass


@pytest.fixture
def calls(monkeypatch):
    """Whether recurro's kernels took each call of a layer."""
    taken, call_layer = [], layers.call_layer

    def spy(*arguments):
        taken.append((results := call_layer(*arguments)) is not None)
        return results

    monkeypatch.setattr(layers, "call_layer", spy)
    return taken


def trained(layer, x):
    return tree_leaves(with_gradients(tree_leaves(layer(x)), [x, list(layer.parameters())]))


def sequence():
    return torch.randn(5, 3, 4, requires_grad=True)


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "kind", [Inheriting, Scaling, MixinFirst, Indirect, slow(MixinFirstLSTM), slow(WithMetaclass)]
)
def test_a_subclass_runs_on_the_kernels_and_stays_itself(kind, calls):
    layer, other, x = kind(4, 6), kind(4, 6), sequence()
    other.load_state_dict(layer.state_dict())
    assert replace(replace(layer)) is layer and type(other) is kind
    assert isinstance(layer, kind) and type(layer) == kind and repr(layer) == repr(other)  # noqa: E721
    assert list(layer.state_dict()) == list(other.state_dict())
    assert_all_close(trained(layer, x), trained(other, x), 1e-5)
    assert calls == [True]


def test_a_subclass_keeps_a_method_of_any_name():
    assert replace(Inheriting(4, 6))._forward() == "its own"


def _loaded_with_weights_only(layer):
    torch.save(layer, file := io.BytesIO())
    with torch.serialization.safe_globals([MixinFirst]):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "the oldest pickle": lambda layer: pickle.loads(pickle.dumps(layer, 0)),
    "weights only": _loaded_with_weights_only,
    "a replica": lambda layer: layer._replicate_for_data_parallel(),
}


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_of_a_subclass_runs_on_the_kernels_too(way, calls):
    layer, x = MixinFirst(4, 6), sequence()
    expected, copied = layer(x), COPIES[way](replace(layer))
    if way == "a replica":
        for name, weight in layer.named_parameters():
            setattr(copied, name, weight)
    assert type(copied) is type(layer)
    assert_all_close(copied(x), expected, 1e-5)
    assert calls == [True]


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
def test_a_subclass_is_parametrized_before_or_after(is_first, calls):
    theirs, x = Scaling(4, 6), sequence()
    layer = copy.deepcopy(theirs) if is_first else replace(copy.deepcopy(theirs))
    for each in (theirs, layer):
        parametrizations.weight_norm(each, "weight_hh_l0")
    assert_all_close(trained(copy.deepcopy(replace(layer)), x), trained(theirs, x), 1e-5)
    parametrize.remove_parametrizations(layer, "weight_hh_l0")
    assert_all_close(copy.deepcopy(layer)(x), theirs(x), 1e-5)
    assert calls == [True, True]


@pytest.mark.parametrize("kind", [MixinFirst, Scaling, slow(Inheriting), slow(Indirect)])
def test_compile_traces_a_subclass_whole(kind):
    torch.compiler.reset()
    theirs, x = kind(4, 6), sequence()
    ours = torch.compile(replace(copy.deepcopy(theirs)), fullgraph=True, backend="eager")
    assert_all_close(trained(ours, x), trained(theirs, x), 1e-5)


def test_the_log_names_the_layers_that_were_swapped(caplog):
    model = nn.ModuleDict({"a": nn.LSTM(2, 2), "b": nn.Sequential(Scaling(2, 2), nn.Linear(2, 2))})
    with caplog.at_level(logging.INFO, "recurro"):
        replace(replace(model))
    assert caplog.messages == ["replace swapped a (LSTM), b.0 (Scaling)", "replace swapped no layer"]


def test_a_cell_that_recurrent_runs_gives_no_warning():
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        replace(nn.Sequential(recurro.torch.Recurrent(nn.GRUCell(2, 2))))
    assert not said


class OwnLoop(nn.GRU):
    def forward(self, x):
        return torch.stack([x_t @ self.weight_ih_l0.T for x_t in x])


class OverOwnLoop(OwnLoop):
    def forward(self, x):
        return super().forward(x)


class ByName(nn.GRU):
    def forward(self, x):
        return nn.GRU.forward(self, x)


class Late(nn.GRU):
    def forward(self, x):
        return super(self.__class__, self).forward(x)


class Permuting(nn.GRU):
    def permute_hidden(self, hx, permutation):
        return -hx


class Final(nn.GRU):
    def __init_subclass__(cls):
        raise TypeError("it is final")


def _wrapped():
    layer = nn.GRU(2, 2)
    layer.forward = functools.partial(layer.forward)
    return layer


def _scripted(layer):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(layer)


LEFT = {
    "cell": (lambda: nn.GRUCell(2, 2), r'\(GRUCell\).*its caller.*backend="recurro"'),
    "own loop": (lambda: OwnLoop(2, 2), "does not call torch's"),
    "over an own loop": (lambda: OverOwnLoop(2, 2), "does not call torch's"),
    "by name": (lambda: ByName(2, 2), r"does not call torch's through super\(\)"),
    "late class": (lambda: Late(2, 2), "never ends in a subclass"),
    "helper": (lambda: Permuting(2, 2), "overrides permute_hidden"),
    "final": (lambda: Final(2, 2), "it is final"),
    "bare base": (lambda: nn.RNNBase("GRU", 2, 2), "derives from none"),
    "forward on the object": (_wrapped, "set on the object"),
    "scripted": (lambda: _scripted(nn.GRU(2, 2)), r"\(GRU\).*scripted"),
    "quantized": (lambda: torch.ao.nn.quantized.dynamic.GRU(2, 2), "quantized"),
    "quantizable": (lambda: torch.ao.nn.quantizable.LSTM(2, 2), "quantized"),
}


@pytest.mark.parametrize("case", LEFT)
def test_a_layer_that_is_left_gives_one_warning_with_the_reason(case):
    make, reason = LEFT[case]
    model = nn.ModuleDict({"left": make(), "taken": nn.GRU(2, 2)})
    kind = type(model["left"])
    with pytest.warns(UserWarning, match=f"replace left left .*{reason}") as said:
        replace(model)
    assert [warning.filename for warning in said] == [__file__]
    assert type(model["left"]) is kind and type(model["taken"]) is recurro.torch.GRU
