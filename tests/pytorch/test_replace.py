"""`replace` changes a model's speed and nothing else."""

import abc
import copy
import io
import pickle

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations, parametrize, prune  # noqa: E402
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import recurro.torch  # noqa: E402
from recurro.torch import replace  # noqa: E402
from support.stress import replaced_layers  # noqa: E402
from support.torch_cells import assert_all_close, with_gradients  # noqa: E402

KINDS = ["LSTM", "GRU", "RNN"]
scripts = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(is deprecated|not supported with oneDNN|assigned during export|quantiz)"
)


class Net(nn.Module):
    def __init__(self, kind="GRU", **options):
        super().__init__()
        self.rnn = getattr(nn, kind)(4, 6, **options)

    def forward(self, x):
        return self.rnn(x)[0]


def sequence():
    return torch.randn(5, 3, 4, requires_grad=True)


def is_compiled(call):
    with torch.profiler.profile() as profile:
        call()
    return any(event.name == "recurro::forward" for event in profile.events())


def assert_same(story, kind="GRU", **options):
    """`story(net, x)` gives the same tensors with a replaced layer as with torch's."""
    told = []
    for prepare in (replace, lambda net: net):
        torch.manual_seed(0)
        results = story(prepare(Net(kind, **options)), sequence())
        told.append([y for y in tree_leaves(results) if y is not None])
    assert [(type(y), y.dtype) for y in told[0]] == [(type(y), y.dtype) for y in told[1]]
    assert_all_close(*told, 1e-5)


def trained(net, x):
    return with_gradients(net(x), [x, list(net.parameters())])


@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_random_options_give_torchs_values_gradients_dtypes_and_strides(seed, native_device):
    assert replaced_layers.trial(native_device, seed) is None


@pytest.mark.parametrize("kind", KINDS)
def test_the_layer_stays_the_same_object_and_passes_for_torchs(kind):
    net, theirs = Net(kind), getattr(nn, kind)
    layer, text = net.rnn, repr(net)
    assert replace(replace(net)) is net and net.rnn is layer and repr(net) == text
    for ours in (layer, getattr(recurro.torch, kind)(4, 6)):
        assert type(ours) is getattr(recurro.torch, kind) and isinstance(ours, theirs)
        assert type(ours) == theirs and theirs == type(ours) and type(ours) in {theirs}  # noqa: E721
        assert type(ours) != nn.Linear and type(ours) != nn.RNNBase  # noqa: E721
    assert not isinstance(theirs(4, 6), type(layer))


def test_a_subclass_of_ours_is_a_class_of_its_own_and_may_be_abstract():
    class Own(recurro.torch.GRU, abc.ABC):
        pass

    assert len({Own, recurro.torch.GRU}) == 2 and Own != nn.GRU and isinstance(Own(4, 6), nn.GRU)


def test_a_hook_that_holds_the_layer_weakly_still_finds_it():
    net, seen = Net(), []
    net.rnn.register_load_state_dict_pre_hook(lambda layer, *_: seen.append(layer))
    replace(net).load_state_dict(net.state_dict())
    assert len(seen) == 1 and seen[0] is net.rnn


def test_dynamic_quantization_takes_the_layer():
    def story(net, x):
        quantized = torch.ao.quantization.quantize_dynamic(net, {nn.GRU})
        assert type(quantized.rnn) is torch.ao.nn.quantized.dynamic.GRU
        return quantized(x)

    assert_same(story)


def _dropped(layer):
    raw = layer._parameters.pop("weight_hh_l0")
    layer.raw = raw
    layer.register_forward_pre_hook(lambda *_: setattr(layer, "weight_hh_l0", torch.dropout(raw, 0.5, True)))


CHANGES = {
    "old weight norm": lambda layer: nn.utils.weight_norm(layer, "weight_hh_l0"),
    "weight norm": lambda layer: parametrizations.weight_norm(layer, "weight_hh_l0"),
    "spectral norm, which iterates at each read": lambda x: parametrizations.spectral_norm(x, "weight_hh_l0"),
    "a random parametrization": lambda x: parametrize.register_parametrization(x, "bias_hh_l0", nn.Dropout()),
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight_ih_l0", 0.5),
    "weight drop": _dropped,
    "flat weights": lambda layer: setattr(layer, "_flat_weights", [2 * w for w in layer._flat_weights]),
    "a parameter": lambda layer: layer._parameters.update(bias_ih_l0=nn.Parameter(torch.ones(18))),
    "assigned state": lambda layer: layer.load_state_dict(nn.GRU(4, 6).state_dict(), assign=True),
    "another dtype and back": lambda layer: layer.half().float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_layer_computes_from_the_weights_that_torchs_would(change):
    def story(net, x):
        CHANGES[change](net.rnn)
        return net(x), trained(net, x)

    assert_same(story)


def test_an_export_leaves_the_weights_of_a_pruned_layer_as_they_were(tmp_path):
    net = replace(Net())
    prune.l1_unstructured(net.rnn, "weight_ih_l0", 0.5)
    expected = net(x := sequence())
    recurro.torch.export(net, (x,), tmp_path / "net.onnx")
    assert torch.equal(net.rnn.forward(x)[0], expected)


def test_swapped_weights_serve_one_call_and_a_replica_has_its_own():
    def story(net, x):
        doubled = {name: 2 * w for name, w in net.named_parameters()}
        replica = net.rnn._replicate_for_data_parallel()
        for name, w in net.rnn.named_parameters():
            setattr(replica, name, 3 * w)
        return torch.func.functional_call(net, doubled, x), replica(x), net(x)

    assert_same(story)


def test_a_copy_of_a_parametrized_layer_is_left_alone_and_removal_keeps_the_speed():
    layer = parametrizations.weight_norm(nn.GRU(4, 6), "weight_hh_l0")
    other, x = copy.deepcopy(layer), sequence()
    assert_all_close(replace(layer)(x), other(x), 1e-5)
    assert isinstance(layer, recurro.torch.GRU) and not isinstance(other, recurro.torch.GRU)
    parametrize.remove_parametrizations(layer, "weight_hh_l0")
    assert type(layer) is recurro.torch.GRU and is_compiled(lambda: layer(x))


def test_a_layer_that_the_first_release_pickled_is_a_leaf_too():
    state = Net().rnn.__getstate__()
    net, x = Net(), sequence()
    net.rnn = recurro.torch.GRU.__new__(recurro.torch.GRU)
    net.rnn.__setstate__(state)
    assert_all_close([torch.fx.symbolic_trace(pickle.loads(pickle.dumps(net)))(x)], [net(x)], 0)


def test_fx_keeps_the_layer_as_one_node_and_runs_its_hooks_once():
    net, x = replace(Net()), sequence()
    net.rnn.register_forward_pre_hook(lambda _, arguments: 2 * arguments[0])
    traced = torch.fx.symbolic_trace(net)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["rnn"]
    assert traced.rnn is net.rnn and torch.equal(traced(x), net(x))


class EveryForm(Net):
    def forward(self, x):
        y, state = self.rnn(x)
        packed = pack_padded_sequence(x, torch.tensor([2, 3, 1, 3, 1]), True, enforce_sorted=False)
        z, last = self.rnn(packed, state)
        return y, self.rnn(x, state), z.data, last, self.rnn(packed)[1], self.rnn(x[0], self.rnn(x[1])[1])


@scripts
@pytest.mark.parametrize(
    ("kind", "options"),
    [("LSTM", {"proj_size": 2}), ("GRU", {"num_layers": 2}), ("RNN", {}), ("RNN", {"nonlinearity": "relu"})],
)
def test_scripting_gives_torchs_layer_and_leaves_the_model_as_it_was(kind, options):
    theirs, x = EveryForm(kind, batch_first=True, bidirectional=True, **options), sequence()
    net, file = replace(copy.deepcopy(theirs)), io.BytesIO()
    layer = net.rnn
    torch.jit.save(torch.jit.script(net), file)
    assert net.rnn is layer and type(layer) is getattr(recurro.torch, kind)
    got = torch.jit.load(io.BytesIO(file.getvalue()))(x)
    assert_all_close(tree_leaves(got), tree_leaves(theirs(x)), 1e-6)


class OwnLSTM(recurro.torch.LSTM):
    pass


@scripts
def test_a_subclass_of_ours_is_scripted_too():
    layer, x = OwnLSTM(4, 6), sequence()
    assert_all_close(tree_leaves(torch.jit.script(layer)(x)), tree_leaves(layer(x)), 1e-5)


@scripts
def test_scripting_sees_the_weight_that_a_parametrization_left():
    def story(net, x):
        parametrizations.weight_norm(net.rnn, "weight_hh_l0")
        net(x).sum().backward()
        torch.optim.SGD(net.parameters(), 0.1).step()
        parametrize.remove_parametrizations(net.rnn, "weight_hh_l0")
        return net(x), torch.jit.script(net)(x)

    assert_same(story)


def test_compile_traces_our_layer_whole_and_still_leaves_torchs_alone():
    class Asking(Net):
        def forward(self, x):
            is_gru = isinstance(self.rnn, nn.GRU) and type(self.rnn) == nn.GRU  # noqa: E721
            return self.rnn(x)[0].relu_() if is_gru else x

    torch.compiler.reset()
    theirs, x = Asking(batch_first=True), sequence()
    parametrizations.weight_norm(theirs.rnn, "weight_hh_l0")
    ours = torch.compile(replace(copy.deepcopy(theirs)), fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_all_close(trained(ours, x), trained(theirs, x), 1e-5)
        for net in (ours, theirs):
            net.rnn.parametrizations.weight_hh_l0.original0.data.mul_(2)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN, GRU, or LSTM"):
        torch.compile(Net(), fullgraph=True, backend="eager")(x)


def test_batched_gradients_are_torchs():
    def story(net, x):
        y, h = net.rnn(x)
        seeds, leaves = torch.randn(2, *h.shape), [x, *net.parameters()]
        each = torch.autograd.grad(h, leaves, seeds, is_grads_batched=True, retain_graph=True)
        mixed = torch._vmap_internals._vmap(
            lambda seed: torch.autograd.grad([y, h], x, [torch.ones_like(y), seed], retain_graph=True)
        )
        nested = torch._vmap_internals._vmap(mixed)(torch.randn(2, 3, *h.shape))
        return each, nested, torch.autograd.functional.jacobian(net, x, vectorize=True)

    assert_same(story)


@pytest.mark.parametrize("watcher", [torch.profiler.profile, lambda: FlopCounterMode(display=False)])
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_may_be_watched_in_one_pass(watcher, watched):
    def story(net, x):
        with watcher() if watched == "forward" else torch.enable_grad():
            y = checkpoint(lambda x: net(x).mul_(2).sin(), x, use_reentrant=False)
        with watcher() if watched == "backward" else torch.enable_grad():
            y.sum().backward()
        return x.grad, [w.grad for w in net.parameters()]

    assert_same(story)


def test_a_selective_checkpoint_may_keep_the_layers_results():
    def story(net, x):
        contexts = lambda: create_selective_checkpoint_contexts([torch.ops.recurro.forward.default])  # noqa: E731
        return with_gradients(checkpoint(net, x, use_reentrant=False, context_fn=contexts), x)

    assert_same(story, batch_first=True)


def test_flops_are_counted_as_torchs():
    def story(net, x):
        state = torch.randn(1, 3, 6, requires_grad=True)
        with FlopCounterMode(display=False) as forward:
            y = net.rnn(x, state)[0]
        with FlopCounterMode(display=False) as backward:
            y.sum().backward()
        return torch.tensor([forward.get_total_flops(), backward.get_total_flops()])

    assert_same(story)


@pytest.mark.parametrize("batch_first", [False, True])
def test_y_may_be_written_before_the_backward_pass(batch_first):
    def story(net, x):
        y = net(x).relu_()
        y.data.mul_(3)
        return with_gradients(y, [x, list(net.parameters())]), y.detach_()

    assert_same(story, batch_first=batch_first)


def test_negated_views_count_with_their_sign():
    def story(net, x):
        def negated(y):
            return torch._neg_view(y.detach().clone())

        weights = {name: negated(w).requires_grad_() for name, w in net.rnn.named_parameters()}
        x, state = negated(x).requires_grad_(), negated(torch.randn(1, 3, 6)).requires_grad_()
        results = torch.func.functional_call(net.rnn, weights, (x, state))
        leaves, seeds = [x, state, *weights.values()], list(map(negated, results))
        plain = torch.autograd.grad(results, leaves, seeds, retain_graph=True)
        with torch.profiler.profile():
            return results, plain, torch.autograd.grad(results, leaves, seeds)

    assert_same(story)


@pytest.mark.parametrize(
    "orders", [(None, [2, 0, 1]), ([2, 0, 1], None), ([1, 0, 2], [2, 0, 1])], ids=["back", "forth", "both"]
)
def test_the_orders_of_a_hand_made_packed_sequence_are_used_as_torch_uses_them(orders):
    def story(net, x):
        packed = PackedSequence(x[:2].flatten(0, 1), *(y and torch.tensor(y) for y in ([3, 2, 1], *orders)))
        return net.rnn(packed, torch.randn(1, 3, 6))

    assert_same(story)


def test_a_cell_returns_the_rows_of_a_hand_made_packed_sequence_in_the_callers_order():
    layer, cell = nn.GRU(4, 6), nn.GRUCell(4, 6)
    cell.load_state_dict({name.removesuffix("_l0"): w for name, w in layer.state_dict().items()})
    x = PackedSequence(torch.randn(6, 4), torch.tensor([3, 2, 1]), None, torch.tensor([2, 0, 1]))
    (y, state), (expected, h) = recurro.torch.Recurrent(cell)(x), layer(x)
    assert_all_close([y.data, *state], [expected.data, h[0]], 1e-5)


class Tagged(torch.Tensor):
    pass


class Boxed(torch.Tensor):
    """A tensor that knows torch's own ops alone, as a sharded or a quantized one does."""

    def __new__(cls, inner):
        box = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        box.inner = inner
        return box

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        assert op.namespace == "aten"
        return op(*tree_map_only(cls, lambda x: x.inner, args), **kwargs or {})


def test_tensor_subclasses_give_torchs_values_and_classes():
    def story(net, x):
        with torch.no_grad():
            boxed = net.rnn(x, Boxed(torch.ones(1, 3, 6)))
        return boxed, trained(net, x.as_subclass(Tagged))

    assert_same(story)


def test_a_sparse_weight_and_a_functionalized_call_are_left_to_torch():
    def story(net, x):
        functionalized = torch.func.functionalize(net)(x.detach())
        net.rnn.weight_ih_l0 = nn.Parameter(net.rnn.weight_ih_l0.detach().to_sparse())
        return functionalized, net(x)

    assert_same(story)


def test_complex_numbers_are_left_to_torch():
    theirs, x = nn.RNN(4, 6, dtype=torch.complex64), torch.randn(5, 3, 4, dtype=torch.complex64).conj()
    assert torch.equal(replace(copy.deepcopy(theirs))(x)[0], theirs(x)[0])


@pytest.mark.parametrize("kind", ["GRU", "RNN"])
def test_autocast_gives_torchs_dtypes_eagerly_and_compiled(kind):
    torch.compiler.reset()
    theirs, x = getattr(nn, kind)(4, 6), sequence()
    theirs.weight_ih_l0.data = theirs.weight_ih_l0.data.bfloat16()
    ours = replace(copy.deepcopy(theirs))
    with torch.autocast("cpu"):
        compiled, got, expected = torch.compile(ours, fullgraph=True, backend="eager")(x), ours(x), theirs(x)
    assert [y.dtype for y in compiled] == [y.dtype for y in got] == [y.dtype for y in expected]
    assert_all_close(got, expected, 0.05)


def test_autocast_does_not_round_a_state_that_torch_keeps_in_float32():
    layer, state = replace(nn.GRU(4, 6)), torch.randn(1, 3, 6)
    layer.bias_hh_l0.data[6:12] = 40  # The update gate keeps the state.
    with torch.autocast("cpu"):
        assert_all_close([layer(sequence(), state)[1]], [state], 1e-6)
