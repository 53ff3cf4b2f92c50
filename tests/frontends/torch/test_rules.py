"""Each op that a cell may use gives torch's values and gradients, at kinks and ties too."""

import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402

from recurro.compiler.options import Options  # noqa: E402
from recurro.compiler.store.code_store import CodeStore  # noqa: E402
from recurro.compiler.training.passes import Differentiation  # noqa: E402
from recurro.compiler.training.trainable import Trainable  # noqa: E402
from recurro.frontends.derivatives import Derivation, derived_source  # noqa: E402
from recurro.frontends.torch.module import trace_module  # noqa: E402
from support.torch_cells import assert_all_close, check_cell, with_gradients  # noqa: E402

INDEX = torch.tensor([2, 0, 2, 5])


def written(change):
    def function(a, b):
        a = a * 1
        change(a, b)
        return a

    return function


def unrecorded(a, b):
    c = a * b
    with torch.no_grad():
        scale = a.abs().amax(-1, keepdim=True) + 1
        c.clamp_(-0.5, 0.5)
    return c / scale


def view_sees_write(a, b):
    a = a * 1
    left, right = a[:, :3], a.t()[2:]
    a.mul_(b)
    left.add_(1)
    return right


def heads(x):
    return x.view(-1, 1, 2, 3)


def image(a, b):
    return a[:, None, :, None] + b[None, :2, None, :]


CASES = {
    "arithmetic": lambda a, b: (2 - a + b * a / 3, a.add(b, alpha=2), a.sub(b, alpha=3), 1 / (a * a + 1), -a),
    "fused": lambda a, b: (a.addcmul(a, b, value=2), a.addcdiv(a, b * b + 1), a.lerp(b, a), a.lerp(b, 0.3)),
    "powers": lambda a, b: (a**2, a**3, a**7, 2**a, (a * a + 1) ** b, (a * a + 1).rsqrt(), a.square(), a**0),
    "logs": lambda a, b: [
        f(a * a + 1) for f in (torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt)
    ],
    "exponentials": lambda a, b: [f(a) for f in (torch.exp, torch.exp2, torch.expm1, torch.erf, torch.erfc)],
    "angles": lambda a, b: (
        a.sin(),
        a.cos(),
        a.tan(),
        a.atan(),
        (a / 9).asin(),
        (a / 9).acos(),
        a.atan2(b + 0.01),
    ),
    "hyperbolic": lambda a, b: (
        a.sinh(),
        a.cosh(),
        a.tanh(),
        a.asinh(),
        (a * a + 2).acosh(),
        (a / 9).atanh(),
    ),
    "kinks": lambda a, b: (
        a.abs(),
        a.relu(),
        F.relu6(6 * a),
        F.leaky_relu(a),
        F.hardtanh(a),
        F.threshold(a, 0, 2),
    ),
    "ties": lambda a, b: (a.maximum(b), a.minimum(b), a.max(b), a.fmax(b), a.amax(-1), a.amin(0), a.max()),
    "clamps": lambda a, b: (a.clamp(0, 1), a.clamp(min=0), a.clamp_max(1), a.clamp(b, b + 1), a.clamp_min(b)),
    "smooth": lambda a, b: [f(a) for f in (F.gelu, F.silu, F.mish, F.elu, F.selu, F.celu, F.softsign, F.glu)],
    "saturating": lambda a, b: [f(a * 500) for f in (F.softplus, F.logsigmoid, F.elu, torch.sigmoid, F.mish)],
    "far out": lambda a, b: [f(a * 900) for f in (F.celu, F.selu, F.silu, F.gelu, torch.tanh)],
    "settings": lambda a, b: (
        F.gelu(a, approximate="tanh"),
        F.softplus(a, 2, 1),
        F.celu(a, 2),
        F.prelu(a, b[0]),
    ),
    "hard": lambda a, b: (F.hardswish(a), F.hardshrink(a), F.softshrink(a), F.tanhshrink(a), a.sign() * b),
    "rounding": lambda a, b: [
        b * f(a * 3) for f in (torch.floor, torch.ceil, torch.round, torch.trunc, torch.frac)
    ],
    "remainders": lambda a, b: (
        a % 0.7,
        a.fmod(0.7),
        a.detach() // 0.7,
        a.div(0.7, rounding_mode="trunc"),
        a % -0.7,
    ),
    "integers": lambda a, b: (
        INDEX // -2,
        INDEX % 4,
        INDEX / 2,
        INDEX & 3,
        INDEX << 1,
        (a > 0).long() * INDEX[0],
    ),
    "logic": lambda a, b: (
        (a > b) & (a != 0) | ~(b <= 1),
        (a == b) ^ (a >= 1),
        a.logical_not(),
        a.isnan(),
        a.isinf(),
    ),
    "masks": lambda a, b: (
        a.where(a > b, b),
        torch.where(a < 0, 1.0, b),
        a.masked_fill(b > 0, -2),
        a * (b > 0),
    ),
    "special": lambda a, b: (
        a.logaddexp(b),
        a.sigmoid().logit(),
        a.nan_to_num(),
        a.xlogy(b * b + 1),
        a.hypot(b + 9),
    ),
    "sums": lambda a, b: (
        a.sum(),
        a.sum(0),
        a.mean(-1, True),
        a.mean(0),
        a.prod(1),
        (a > 0).sum(1),
        a.cumsum(1),
    ),
    "truths": lambda a, b: (
        (a > 0).any(1),
        (a > -1).all(1),
        (a > 0).any(),
        a.argmax(1),
        a.argmin(),
        a.count_nonzero(1),
    ),
    "extremes": lambda a, b: (
        *a.max(1),
        *a.min(0, True),
        b.topk(2).values[1:],
        b.sort(descending=True).values[1:],
    ),
    "spread": lambda a, b: (
        a.var(1),
        a.std(1),
        a.var(0, False),
        *torch.var_mean(a),
        *torch.std_mean(a, 1, True),
    ),
    "norms": lambda a, b: (
        a.norm(dim=1),
        a.norm(1),
        F.normalize(a + 0, eps=1e-3),
        a.norm(3, 1),
        b.norm(math.inf, 0),
    ),
    "similarity": lambda a, b: (
        F.cosine_similarity(a + 2, b + 3),
        F.pairwise_distance(a, b),
        F.mse_loss(a, b),
    ),
    "softmaxes": lambda a, b: (
        a.softmax(-1),
        a.log_softmax(0),
        a.log_softmax(1),
        a.logsumexp(1),
        F.softmin(a, 1),
    ),
    "layer norms": lambda a, b: (
        F.layer_norm(a, (6,), b[1], b[2]),
        F.layer_norm(a, (6,)),
        F.rms_norm(a, (6,), b[1], 1e-3),
    ),
    "other norms": lambda a, b: (
        F.group_norm(a, 2, b[1], b[2]),
        F.batch_norm(a, b[1].detach(), b[2].detach().exp(), b[1], b[2]),
        F.batch_norm(a, None, None, training=True),
        F.instance_norm(a.view(-1, 2, 3)),
    ),
    "products": lambda a, b: (a @ b.t(), a @ b[1], a[1] @ b[1], F.linear(a, b, b[:, 0]), a[1].outer(b[2])),
    "batched": lambda a, b: (
        heads(a) @ heads(b).mT,
        torch.baddbmm(a[..., None], a[..., None], b[:, :1, None], beta=2),
    ),
    "einsum": lambda a, b: (
        torch.einsum("bhi,hij->bhj", a.view(-1, 2, 3), b[:3].view(2, 3, 3)),
        torch.einsum("bi,bj->bij", a, b),
    ),
    "bilinear": lambda a, b: F.bilinear(a[:, :2], a[:, 2:5], b[:2].view(2, 2, 3), b[1, :2]),
    "attention": lambda a, b: (
        F.scaled_dot_product_attention(heads(a), heads(b), heads(a), is_causal=True),
        F.scaled_dot_product_attention(a[:, None], b[None], b[None], (b[:, 0] > 0)[None, None]),
    ),
    "convolutions": lambda a, b: (
        F.conv1d(a.view(-1, 2, 3), b[:2].view(2, 2, 3), b[1, :2], padding=1),
        F.conv2d(heads(a), b[:3].view(2, 1, 3, 3), padding="same"),
        F.conv_transpose1d(a.view(-1, 2, 3), b[:2].view(2, 2, 3), stride=2),
    ),
    "pools": lambda a, b: (
        F.avg_pool1d(a, 2),
        F.max_pool1d(b[1:], 3),
        F.adaptive_avg_pool1d(a, 1),
        F.avg_pool2d(heads(a), 2, 1, 1),
    ),
    "windows": lambda a, b: (
        F.max_pool2d(image(b[3:], b[2:]), (2, 3), (3, 2), (1, 0), (2, 1), ceil_mode=True),
        F.avg_pool2d(image(a, b), 4, (3, 1), 1, ceil_mode=True),
        F.max_pool3d(image(b[3:], b[2:])[:, None], (1, 2, 2)),
        F.local_response_norm(image(a, b), 3),
    ),
    "adaptive pools": lambda a, b: (
        F.adaptive_avg_pool2d(image(a, b), (4, 7)),
        F.adaptive_max_pool2d(image(a, b), (4, 5)),
    ),
    "resizing": lambda a, b: (
        F.interpolate(image(a, b), (9, 4)),
        F.interpolate(image(a, b), scale_factor=2.0, mode="bilinear"),
    ),
    "sampling": lambda a, b: [
        F.grid_sample(image(a, b)[..., :5], a.view(-1, 1, 3, 2) / 1.7 + 0.01, "bilinear", *settings)
        for settings in (("zeros", False), ("border", True))
    ],
    "messages": lambda a, b: [
        a.scatter_reduce(1, INDEX.expand(len(a), 4), a[:, 2:] * b[1, :4], how, include_self=includes)
        for how, includes in (("amax", True), ("amin", False), ("mean", True), ("mean", False))
    ],
    "pieces": lambda a, b: (
        *a.chunk(4, 1),
        *a.split([1, 5], -1),
        *a.unbind(1),
        a[:, -1],
        a[1:, ::2],
        a.narrow(1, 1, 2),
    ),
    "shapes": lambda a, b: (
        heads(a).permute(3, 0, 2, 1).flatten(1),
        heads(a).squeeze(1).movedim(0, 2),
        a[:, None].expand(-1, 2, -1),
    ),
    "joins": lambda a, b: (
        torch.cat([a, b.float()], 1),
        torch.stack([a, b], -1),
        a.repeat(2, 1, 2),
        a.repeat_interleave(2, 1),
    ),
    "shifts": lambda a, b: (
        a.roll(1, 1),
        a.roll(-2),
        a.flip(0, 1),
        a.diff(),
        a.unfold(1, 3, 2),
        a.diagonal(1),
        a.diagonal(-1),
    ),
    "pads": lambda a, b: (
        F.pad(a, (1, -1), value=2),
        *(F.pad(a, (2, 1), mode) for mode in ("reflect", "replicate", "circular")),
    ),
    "matrices": lambda a, b: (
        a.tril(),
        a.triu(1),
        a.diag_embed(),
        a @ torch.eye(6, dtype=a.dtype),
        a[1].diag(),
    ),
    "new tensors": lambda a, b: (
        a
        + torch.zeros_like(a)
        + a.new_ones(6)
        + torch.full((1,), 2.5)
        + torch.arange(1, 13, 2)
        + torch.tensor(0.25),
        a * torch.linspace(0, 5, 6) * a.size(0) / math.sqrt(a.size(1)) + torch.arange(a.size(0))[:, None],
    ),
    "casts": lambda a, b: (
        a.float().double(),
        a.long(),
        a.bool(),
        a.type_as(INDEX) * b,
        a.to(b.device),
        a.contiguous(),
    ),
    "gathers": lambda a, b: (
        a[:, INDEX],
        a.index_select(1, INDEX),
        a.gather(1, INDEX[:, None]),
        heads(a)[INDEX % 4, :, :, INDEX % 3],
    ),
    "embeddings": lambda a, b: (
        F.embedding(INDEX, a.t()),
        F.embedding(INDEX, a.t(), 2),
        F.one_hot(INDEX, 6) * b,
    ),
    "scatters": lambda a, b: (
        a.scatter(1, INDEX[:, None], b[:, :1]),
        a.scatter(1, INDEX[:, None], 3),
        a.scatter_add(1, INDEX[None], b[1:2, :4]),
        a.index_add(1, INDEX, b[:, :4]),
    ),
    "written slices": written(
        lambda a, b: (
            a[:, 1:3].mul_(b[:, :2].detach()),
            a.__setitem__((..., -1), 2),
            a[:, ::2].add_(b[:, :3]),
        )
    ),
    "written places": written(
        lambda a, b: (a.__setitem__(b > 0, 7), a.__setitem__((..., INDEX[1:]), b[:, :3]))
    ),
    "written views": written(
        lambda a, b: (a.t()[0].zero_(), a.view(-1)[3:5].copy_(b[1, :2]), a.unsqueeze_(1), a.tanh_())
    ),
    "a view sees a write": view_sees_write,
    "stopped gradients": lambda a, b: (
        a.detach() * b,
        a + (a.round() - a).detach(),
        a.data * a,
        unrecorded(a, b),
    ),
    "dropout at rest": lambda a, b: (F.dropout(a, 0.5, training=False), F.dropout(a, 0.0)),
}


class Applied(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, a, b):
        return self.function(a, b)


def operands():
    """The first row of each is zero, and some other elements are equal, or at a bound."""
    a, b = torch.randn(2, 4, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    a[0], b[0], a[1, :2], b[1, 0], a[2, 0] = 0, 0, 1, 1, -1
    return a.clone().requires_grad_(), b.clone().requires_grad_()


def evaluated(trainable, kind, arrays, seeded=None):
    job = trainable.job(kind, tuple(x.shape for x in arrays[:2]), None, seeded)
    return job.executable.run(arrays, job.sizes, [None] * len(job.outputs), None)


def traced(module, inputs):
    """Runs the trace of a module on the reference engine, under autograd."""
    source = trace_module(module, inputs).source
    trainable = Trainable(source, Differentiation((0, 1)), CodeStore(Options("reference")))

    class Compiled(torch.autograd.Function):
        @staticmethod
        def forward(context, *tensors):
            context.values = [x.numpy(force=True) for x in tensors]
            context.values += evaluated(trainable, "forward", context.values)
            return tuple(torch.tensor(np.array(y)) for y in context.values[2 : 2 + len(source.outputs)])

        @staticmethod
        def backward(context, *seeds):
            seeded = tuple(n for n, info in enumerate(source.outputs) if info.dtype.kind == "f")
            values = [*context.values, *(seeds[n].numpy() for n in seeded)]
            return tuple(torch.tensor(np.array(x)) for x in evaluated(trainable, "backward", values, seeded))

    return Compiled.apply(*inputs)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_torchs(name):
    inputs, module = operands(), Applied(CASES[name])
    got, expected = with_gradients(traced(module, inputs), inputs), with_gradients(module(*inputs), inputs)
    assert [y.dtype for y in got] == [y.dtype for y in expected]
    assert_all_close(got, expected, 1e-6 if name in ("casts", "joins") else 1e-9)


KINKS = {
    "clamp": lambda a, b: (a.clamp(0, 1), a.clamp(min=0), a.clamp(max=1), a.clamp(1, 1), a.clamp(1, 0)),
    "one bound": lambda a, b: (a.clamp_min(0), a.clamp_max(1), a.clamp_min(b), a.clamp_max(b), a.clamp(b)),
    "two bounds": lambda a, b: (
        a.clamp(-b, b),
        a.clamp(b, b * b),
        (a * 1).clamp_(b - 1, b),
        a.clamp(None, b),
    ),
    "extremes": lambda a, b: (a.fmax(b), a.fmin(b), a.maximum(b), a.minimum(b), torch.stack([a, b]).amax(0)),
    "bends": lambda a, b: [
        f(a) for f in (F.hardtanh, F.relu6, F.hardswish, F.leaky_relu, F.selu, F.relu, torch.abs)
    ],
    "steps": lambda a, b: (F.hardsigmoid(a), F.threshold(a, 1, 5), F.softshrink(a, 1), F.hardshrink(a, 1)),
    "zeros": lambda a, b: (a.sinc(), a.atan2(b), torch.stack([a, b]).norm(dim=0), F.prelu(a, b[:1])),
}
EDGES = {
    "tails": lambda a, b: (a.erfc(), F.softplus(a), F.logsigmoid(a), a.expm1(), a.log1p(), a.sign()),
    "roots": lambda a, b: (a**0.5, a**-0.5, a.hypot(b)),
    "logs": lambda a, b: (a.logaddexp(b), a.xlogy(b), torch.special.xlog1py(a, b)),
    "others": lambda a, b: (a.atan2(b), a.clamp_min(b), a.clamp(max=b), a.lerp(b, 1.0), a // (0 * b)),
}


def all_pairs(values, dtype):
    values = torch.tensor(values, dtype=dtype)
    return [x.clone().requires_grad_() for x in torch.cartesian_prod(values, values).T]


@pytest.mark.parametrize("name", KINKS)
def test_gradients_at_kinks_are_those_of_the_installed_torch(name):
    inputs, module = all_pairs([-3, -1, 0, 1, 3, 6], torch.float64), Applied(KINKS[name])
    got, expected = (with_gradients(y, inputs) for y in (traced(module, inputs), module(*inputs)))
    assert_all_close(got, expected, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_second_derivatives_are_torchs(name):
    if name == "sampling" and torch.__version__ < "2.13":
        pytest.skip("this torch may have no second derivative of grid_sample")
    inputs, module = operands(), Applied(CASES[name])
    if name in ("smooth", "saturating", "far out", "settings", "spread", "norms"):  # They have none at 0.
        inputs = [(x + torch.linspace(0.01, 0.02, 6)).detach().requires_grad_() for x in inputs]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        results = torch.utils._pytree.tree_leaves(module(*inputs))
    seeded = tuple(n for n, y in enumerate(results) if y.requires_grad)
    seeds = [torch.randn_like(results[n]).requires_grad_() for n in seeded]
    first = torch.autograd.grad(
        [results[n] for n in seeded], inputs, seeds, create_graph=True, materialize_grads=True
    )
    vectors = list(map(torch.randn_like, first))
    loss = sum((g * v).sum() for g, v in zip(first, vectors, strict=True))
    expected = torch.autograd.grad(loss, [*inputs, *seeds], materialize_grads=True)

    source = derived_source(trace_module(module, inputs).source, Derivation((0, 1), seeded, forward=False))
    source = derived_source(source, Derivation(tuple(range(len(expected))), (0, 1), forward=False))
    arrays = [x.numpy(force=True) for x in (*inputs, *seeds, *vectors)]
    trainable = Trainable(source, Differentiation(()), CodeStore(Options("reference")))
    job = trainable.job("inference", tuple(x.shape for x in arrays))
    got = job.executable.run(arrays, job.sizes, [None] * len(expected), None)
    got = [torch.tensor(np.array(x)) for x in got]
    # Far out, some of torch's formulas overflow. Ours must still give a number.
    expected = [x.where(~x.isnan(), own) for x, own in zip(expected, got, strict=True)]
    assert_all_close(got, expected, 1e-6 if name in ("casts", "joins") else 1e-9)


@pytest.mark.parametrize("name", EDGES)
def test_tails_and_edges_are_torchs(name):
    sizes = [0.0, 1e-30, 1e-8, 1, 6, 50, 1e25, math.inf]
    inputs = all_pairs([*sizes, *(-x for x in sizes), math.nan], torch.float32)
    module = Applied(EDGES[name])
    torch.testing.assert_close(traced(module, inputs), module(*inputs), rtol=2e-5, atol=1e-37, equal_nan=True)


def test_the_first_of_equal_elements_gets_the_gradient_of_a_pool():
    x = torch.randint(2, (3, 2, 8), generator=torch.Generator().manual_seed(0)).double().requires_grad_()
    check_cell(lambda x, state: (F.max_pool1d(x, 3, 2, 1), state), x, ())


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled
def test_onnx_runtime_computes_the_same_from_the_export(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from recurro.torch import export

    a, b = (x.detach().float() for x in operands())
    module = Applied(CASES[name])
    export(module, (a, b), tmp_path / "ops.onnx")
    got = onnxruntime.InferenceSession(tmp_path / "ops.onnx").run(None, {"a": a.numpy(), "b": b.numpy()})
    assert_all_close(list(map(torch.tensor, got)), torch.utils._pytree.tree_leaves(module(a, b)), 1e-5)
