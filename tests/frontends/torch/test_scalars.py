"""A call with tensors for its Python numbers gives the dtype, values and gradients that the numbers do."""

import pytest

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402
from torch.overrides import TorchFunctionMode  # noqa: E402

from recurro.frontends.torch.scalars import NumberTensor, call_with_scalars, takes_scalar  # noqa: E402

CALLS = {
    "arithmetic": lambda x, n: [x + n, n + x, x - n, n - x, x * n, n * x, x / n, n / x, torch.mul(n, x)],
    "in place": lambda x, n: [x.clone().mul_(n), x.clone().add_(x, alpha=n), x.clone().__isub__(n)],
    "alpha": lambda x, n: [torch.add(x, x, alpha=n), x.sub(other=n, alpha=n)],
    "comparisons": lambda x, n: [x > n, x <= n, torch.ne(x, n), x == n],
    "powers": lambda x, n: [x.abs() ** n, n**x, torch.pow(n, x), x.abs().pow(exponent=n)],
    "remainders": lambda x, n: [x % n, x.fmod(n), torch.div(x, n, rounding_mode="floor")],
    "choices": lambda x, n: [torch.where(x > 0, x, n), torch.where(x > 0, n, 2), x.masked_fill(x > 0, n)],
    "bounds": lambda x, n: [x.clamp(-1, n), x.clamp(min=n), x.clamp_max(n), x.clone().clamp_(-n, n)],
    "blends": lambda x, n: [x.lerp(-x, n), x.addcmul(x, x, value=n), x.addcdiv(x, x + 9, value=n)],
    "activations": lambda x, n: [F.leaky_relu(x, n), F.elu(x, n), F.softplus(x, n), F.elu(x + 0, n, True)],
    "fills": lambda x, n: [
        torch.full_like(x, n),
        x.new_full((2,), n),
        torch.full((2,), n),
        x.clone().fill_(n),
    ],
    "literals": lambda x, n: [torch.tensor(n), torch.as_tensor(n, dtype=x.dtype), x.new_tensor(n)],
    "no dropout": lambda x, n: [F.dropout(x, n, training=False), torch.dropout(x, n, False)],
}


class Standing(TorchFunctionMode):
    """Puts a tensor in the place of each use of one number."""

    def __init__(self, number):
        self.number, self.count = number, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def swapped(place, x):
            if type(x) is not type(self.number) or abs(x) != self.number:
                return x
            assert takes_scalar(function, place, x, list(kwargs or ()))
            self.count += 1
            return NumberTensor(torch.tensor(x, dtype=torch.float64), type(x))

        args, named = (
            [swapped(*x) for x in enumerate(args)],
            {k: swapped(k, x) for k, x in (kwargs or {}).items()},
        )
        has_scalars = any(isinstance(x, NumberTensor) for x in (*args, *named.values()))
        return call_with_scalars(function, args, named) if has_scalars else function(*args, **named)


def compare(call, x, number):
    with Standing(number) as mode:
        got = call(x, number)
    assert mode.count >= len(got)
    for a, b in zip(got, call(x, number), strict=True):
        torch.testing.assert_close(a, b, equal_nan=True)
        if b.requires_grad:
            torch.testing.assert_close(
                *(torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (a, b)), equal_nan=True
            )


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_floats_give_what_torch_does(name, dtype):
    for values in ([-2, -0.75, 0, 0.75, 1.5], 1.5):
        compare(CALLS[name], torch.tensor(values, dtype=dtype, requires_grad=True), 0.75)


@pytest.mark.parametrize("name", ["arithmetic", "comparisons"])
@pytest.mark.parametrize("number", [3, 0.1])
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.float64, torch.complex64])
def test_other_dtypes_are_promoted_as_by_a_number(name, number, dtype):
    for values in ([1, 3, 7], 7):
        compare(CALLS["arithmetic" if dtype.is_complex else name], torch.tensor(values, dtype=dtype), number)


def test_no_tensor_stands_for_a_size_or_for_what_torch_refuses():
    assert not takes_scalar(torch.Tensor.view, 1, 3) and not takes_scalar(torch.full, 1, 3)
    assert not takes_scalar(F.dropout, "p", 1.5) and not takes_scalar(torch.add, 1, 0.5, ["out"])
    assert not takes_scalar(torch.ops.aten.add, 1, 0.5)
