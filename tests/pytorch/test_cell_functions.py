"""A `torch.autograd.Function` in a cell runs in the kernels, with its own backward."""

import threading

import pytest

torch = pytest.importorskip("torch")

from torch.autograd import Function  # noqa: E402
from torch.autograd.function import once_differentiable  # noqa: E402

import recurro  # noqa: E402
from recurro.torch import Recurrent  # noqa: E402
from support.torch_cells import assert_all_close, check_cell, doubles, is_fused, loop  # noqa: E402


class Spike(Function):
    slope = 2.0

    @staticmethod
    def forward(context, v, width=1.0):
        context.save_for_backward(v)
        context.width = width
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(context, gradient):
        (v,) = context.saved_tensors
        return gradient.clone() / (context.width + (Spike.slope * v).pow_(2)), None


class Scaled(Function):
    """Its gradient for `scale` is wider than that, and it is written in the newer style."""

    @staticmethod
    def forward(x, scale, name="scale"):
        return x * scale

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs[:2])

    @staticmethod
    @once_differentiable
    def backward(context, gradient):
        x, scale = context.saved_tensors
        return 3 * gradient * scale, gradient * x if context.needs_input_grad[1] else None, None


class Clipped(Function):
    forward = staticmethod(lambda context, x: x)
    backward = staticmethod(lambda context, gradient: gradient.clamp(-0.3, 0.3) + 0.01)


class Several(Function):
    @staticmethod
    def forward(context, a, b):
        mask, total, wide = (a > b).to(a.dtype), (a + b).tanh(), a - b
        context.mark_non_differentiable(mask)
        context.save_for_backward(total)
        return total, mask, a > 0, wide, "label"

    @staticmethod
    def backward(context, total, mask, positive, wide, label):
        assert label is None
        return total * context.saved_tensors[0] + mask + positive, wide


class Nested(Function):
    @staticmethod
    def forward(context, x):
        return Spike.apply(x) + x

    @staticmethod
    def backward(context, gradient):
        return Nested.apply(gradient).sin()


class Masked(Function):
    @staticmethod
    def forward(context, x):
        if x.requires_grad:
            context.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        gradient[context.saved_tensors[0].abs() > 1] = 0
        return gradient


class Dirty(Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.round_()

    backward = staticmethod(lambda context, gradient: 2 * gradient)


class Tanh(Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(y := x.tanh())
        return y

    backward = staticmethod(lambda context, gradient: gradient * (1 - context.saved_tensors[0] ** 2))


spike = Spike.apply


def several(x, h, w):
    total, mask, positive, _, label = Several.apply(x, h @ w)
    return total + mask * positive * len(label)


def dirty(x, h, w):
    Dirty.apply(total := x + h @ w)
    return total / 3


def stopped(x, h, w):
    with torch.no_grad():
        reset = spike(h)
    return (x + h @ w).tanh() - reset


UPDATES = {
    "bound earlier": lambda x, h, w: spike(x + h @ w, 0.5) - h / 2,
    "newer style": lambda x, h, w: Scaled.apply(x + h, w[0]).tanh(),
    "not linear": lambda x, h, w: Clipped.apply(x + h @ w).tanh(),
    "several results": several,
    "nested": lambda x, h, w: Nested.apply(x + h @ w) / 3,
    "asks for requires_grad": lambda x, h, w: Masked.apply(x + h @ w) + h / 2,
    "dirty": dirty,
    "without gradients": stopped,
    "saves its result": lambda x, h, w: Tanh.apply(x + h @ w),
    "on a weight": lambda x, h, w: (x + h @ spike(w)).tanh(),
}


def cell_of(update):
    return lambda x, h, w: (h := update(x, h, w), h)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (n > 1)) for n, x in enumerate(UPDATES)]
)
def test_the_gradients_are_those_of_the_functions_own_backward(name):
    layer = check_cell(cell_of(UPDATES[name]), doubles(5, 3, 4), doubles(3, 4), static=(doubles(4, 4),))
    assert is_fused(layer)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bound earlier", "not linear"])
def test_rows_of_other_lengths_get_the_same_gradients_in_reverse(name):
    cell, lengths, (x, h, w) = (
        cell_of(UPDATES[name]),
        [5, 2, 3],
        (doubles(5, 3, 4), doubles(3, 4), doubles(4, 4)),
    )
    got = Recurrent(cell, reverse=True)(x, h, lengths, w)[0].sum()
    rows = [loop(cell, x[:n, [row]], h[[row]], None, (w,), True)[0].sum() for row, n in enumerate(lengths)]
    assert_all_close(torch.autograd.grad(got, (x, h, w)), torch.autograd.grad(sum(rows), (x, h, w)))


def test_a_value_that_only_the_backward_reads_is_followed(monkeypatch):
    cell, given = cell_of(UPDATES["bound earlier"]), (doubles(5, 3, 4), doubles(3, 4), None, (doubles(4, 4),))
    layer = Recurrent(cell)
    for _ in range(3):
        check_cell(cell, *given, layer=layer)
    assert layer._traces.repeats.known
    monkeypatch.setattr(Spike, "slope", 5.0)
    check_cell(cell, *given, layer=layer)
    monkeypatch.setattr(Spike, "backward", staticmethod(lambda context, gradient: (-gradient, None)))
    check_cell(cell, *given, layer=layer)


def test_a_backward_with_side_effects_has_them_in_a_plain_loop():
    norms = []

    class Logged(Clipped):
        backward = staticmethod(lambda context, gradient: norms.append(gradient.norm()) or gradient)

    y, _ = Recurrent(lambda x, h: (h := Logged.apply(x + h), h))(doubles(5, 3, 4), doubles(3, 4))
    assert not norms
    y.sum().backward()
    assert_all_close(norms, [torch.tensor(n * 12**0.5, dtype=torch.float64) for n in range(1, 6)])


def test_a_function_without_a_backward_fails_only_where_torchs_does():
    class Sign(Function):
        forward = staticmethod(lambda context, x: x.sign())

    layer, given = Recurrent(lambda x, h: (Sign.apply(x + h), h)), (doubles(5, 3, 4), doubles(3, 4))
    with torch.no_grad():
        assert layer(*given)[0].equal(sum(given).sign())
    assert layer._traces.obstacle is None
    with pytest.raises(NotImplementedError, match="backward"):
        layer(*given)[0].sum().backward()


@pytest.mark.parametrize(
    ("backward", "words"),
    [(lambda context, x: (x, x), "must return 1 gradients, not 2"), (lambda context, x: x.T, r"\[4, 3\]")],
)
def test_a_backward_with_wrong_results_is_refused(backward, words):
    wrong = type("Wrong", (Clipped,), {"backward": staticmethod(backward)})
    with pytest.raises(recurro.ModelError, match=words):
        Recurrent(lambda x, h: (wrong.apply(x), h))(doubles(5, 3, 4), doubles(3, 4))


def test_the_functions_of_other_threads_are_left_to_torch():
    from recurro.frontends.torch.applying import ForwardOnly, intercepted

    results, x = [], doubles(3)
    with intercepted(ForwardOnly()):
        (thread := threading.Thread(target=lambda: results.append(spike(x)))).start()
        thread.join()
        assert spike(x).grad_fn is None
    assert {type(y.grad_fn).__name__ for y in (*results, spike(x))} == {"SpikeBackward"}


@pytest.mark.slow
def test_a_function_runs_under_torch_func_and_torch_compile():
    cell, (x, h, w) = cell_of(UPDATES["newer style"]), (doubles(5, 3, 4), doubles(3, 4), doubles(4, 4))
    layer, expected = Recurrent(cell), torch.autograd.grad(loop(cell, x, h, None, (w,))[0].sum(), x)
    assert_all_close([torch.func.grad(lambda x: layer(x, h, static=w)[0].sum())(x)], expected)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    assert_all_close(torch.autograd.grad(compiled(x, h, static=w)[0].sum(), x), expected)
    assert is_fused(layer)


@pytest.mark.slow
def test_an_export_holds_the_forward_pass(tmp_path):
    class Net(torch.nn.Module):
        layer = Recurrent(lambda x, h: (spike(x + h), x + h))

        def forward(self, x):
            return self.layer(x, torch.zeros_like(x[0]))[0]

    x = torch.randn(5, 3, 4)
    recurro.torch.export(Net(), (x,), tmp_path / "net.onnx")
    y = recurro.compile(tmp_path / "net.onnx").run({"x": x.numpy()})["y"]
    assert (y == (x.cumsum(0) > 0).numpy()).all()


@pytest.mark.slow
def test_a_second_derivative_passes_through_a_saved_result():
    cell, (x, h, w) = (
        cell_of(lambda x, h, w: Tanh.apply(x + h @ w)),
        (doubles(5, 3, 4), doubles(3, 4), doubles(4, 4)),
    )

    def penalty(y):
        return torch.autograd.grad(torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum(), w)

    assert_all_close(penalty(Recurrent(cell)(x, h, static=w)[0]), penalty(loop(cell, x, h, None, (w,))[0]))
