"""Cells with complex numbers give the values and the gradients of their loops."""

import math

import pytest

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence  # noqa: E402

import recurro  # noqa: E402
from recurro.torch import Recurrent  # noqa: E402
from support.engine_cells import check_on_gpu, on_gpus  # noqa: E402
from support.torch_cells import assert_all_close, check_cell, doubles, is_fused, loop, with_gradients  # noqa: E402

INDEX, MASK = torch.tensor([2, 0, 2]), torch.tensor([True, False, False, True])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def complexes(*shape):
    return torch.randn(shape, dtype=torch.complex128, requires_grad=True)


def written(a, b, r):
    z = a * 1
    parts, mirror = torch.view_as_real(z), z.conj()
    z[:, :2] = b[:, 2:]
    z.real.mul_(r)
    z.imag[0] = 1
    z += 2j
    parts[1, 1, 0] = 3
    mirror[2].add_(1j)
    return z, parts * 1, mirror * 1, mirror.imag * 1


def unrecorded(a, b, r):
    z = a * b
    with torch.no_grad():
        unit = b / b.abs()
        z.mul_(1j)
    return z * unit + a.detach()


OPS = {
    "arithmetic": lambda a, b, r: (
        a * b - r,
        1j - a,
        a / b,
        r / b,
        a / r,
        -a,
        a.add(b, alpha=2j),
        r * (1 + 2j),
    ),
    "fused": lambda a, b, r: (a.addcmul(a, b, value=1j), a.addcdiv(r, b), a.lerp(b, 0.3), b.reciprocal()),
    "parts": lambda a, b, r: (a.real, a.imag, a.conj() * b, a.conj().imag * 1, a.conj_physical(), r.conj()),
    "polar": lambda a, b, r: (a.abs(), a.angle(), a.sgn(), torch.polar(r.abs(), b.real), r.angle()),
    "exponentials": lambda a, b, r: (a.exp(), b.log(), a.expm1(), (1j * r).exp(), b.sqrt(), b.rsqrt()),
    "powers": lambda a, b, r: (a**2, b**-3, a**0, b**1.5, b**a, 2**a, b**r, r.abs() ** 1j, a.square()),
    "waves": lambda a, b, r: (a.sin(), a.cos(), a.tan(), a.sinh(), a.cosh(), a.tanh(), a.sigmoid()),
    "products": lambda a, b, r: (a @ b.mH, a @ b[0], torch.vdot(a[1], b[0]), F.linear(a, b, b[:, 0])),
    "einsum": lambda a, b, r: (torch.einsum("bi,bj->bij", a, b), a[:, None] @ b[..., None]),
    "convolution": lambda a, b, r: F.conv1d(a[:, None], b[:2, None, :3], b[2, :2], padding=1),
    "views": lambda a, b, r: (
        a.T,
        a.view(-1, 2)[:, 1],
        a[:, ::2],
        *a.chunk(2, 1),
        a[..., None].expand(3, 4, 2),
    ),
    "as reals": lambda a, b, r: (torch.view_as_real(a), torch.view_as_complex((r * 2).view(-1, 2, 2))),
    "joins": lambda a, b, r: (
        torch.cat([a, r]),
        torch.stack([a, b], -1),
        a.flip(1),
        a.roll(1, 1),
        F.pad(a, (1, 2)),
    ),
    "sums": lambda a, b, r: (a.sum(1), a.mean(), a.cumsum(1), b.norm(dim=1), torch.linalg.vector_norm(b, 1)),
    "choices": lambda a, b, r: (
        a.where(r > 0, 1j),
        r.detach().where(MASK, b),
        a.masked_fill(MASK, 2j),
        a == b,
        a != 0,
    ),
    "indices": lambda a, b, r: (a[:, INDEX], a.gather(1, INDEX[:, None]), a.index_add(1, INDEX, b[:, :3])),
    "casts": lambda a, b, r: (r.cdouble() * a, a.detach().cfloat(), a.bool(), torch.complex(r, r[0])),
    "factories": lambda a, b, r: (a + torch.ones_like(a), a.new_full((4,), 1j) * r, r * torch.tensor([1j])),
    "writes": written,
    "no gradients": unrecorded,
}
QUICK = ("arithmetic", "polar", "writes")


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in OPS])
def test_values_and_gradients_are_torchs(name):
    a = complexes(2, 3, 4)
    a.data[0, 0, :2] = torch.tensor([0, -1])
    check_cell(lambda x, state: (OPS[name](*x), state), (a, complexes(2, 3, 4), doubles(2, 3, 4)), ())


class LinearRecurrentUnit(nn.Module):
    """As in Orvieto and others, "Resurrecting recurrent neural networks for long sequences" (2023)."""

    def __init__(self, width, size):
        super().__init__()
        self.nu, self.theta, self.gamma = (nn.Parameter(x) for x in torch.rand(3, size).log())
        self.b = nn.Parameter(torch.randn(2, size, width) / width**0.5)
        self.c = nn.Parameter(torch.randn(width, size, dtype=torch.complex64) / size**0.5)
        self.d = nn.Parameter(torch.randn(width))

    def initial_state(self, batch):
        return self.c.new_zeros(batch, len(self.nu))

    def forward(self, u, h):
        decay = torch.exp(-self.nu.exp() + 1j * self.theta.exp())
        b = (self.b[0] + 1j * self.b[1]) * self.gamma.exp().unsqueeze(-1)
        h = decay * h + u.to(b.dtype) @ b.T
        return (h @ self.c.T).real + self.d * u, h


def test_the_lru_is_fused_and_has_the_gradients_of_its_loop(native_device):
    cell, x = LinearRecurrentUnit(3, 8).to(native_device), torch.randn(9, 2, 3, device=native_device)
    assert is_fused(check_cell(cell, x.requires_grad_(), tolerance=1e-5))


@on_gpus
def test_the_lru_is_fused_by_the_cuda_engine(any_device):
    layer = Recurrent(LinearRecurrentUnit(3, 8))
    layer(torch.randn(9, 2, 3, requires_grad=True))
    check_on_gpu(layer)


def rotating(x, h, decay):
    h = decay * h + x
    return (h, h.abs()), h


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_inputs_states_static_and_outputs_may_be_complex(reverse):
    x, h, decay = complexes(6, 3, 4), complexes(3, 4), complexes(4)
    layer = check_cell(rotating, x, h, torch.tensor([6, 2, 0]), (decay,), reverse)
    for _ in range(3):  # A later call takes a shorter way.
        check_cell(rotating, x.conj(), h, torch.tensor([1, 6, 3]), (decay.conj(),), reverse, layer)


def test_a_real_first_state_may_turn_complex():
    check_cell(rotating, doubles(6, 3, 4), doubles(3, 4), static=(complexes(),))


@pytest.mark.slow
def test_packed_rows_may_have_a_complex_state():
    x, h, decay, lengths = doubles(6, 3, 4), complexes(3, 4), complexes(4), torch.tensor([2, 6, 3])
    ys, last = Recurrent(rotating)(pack_padded_sequence(x, lengths, enforce_sorted=False), h, static=decay)
    reals = [y._replace(data=torch.view_as_real(y.data)) if y.data.is_complex() else y for y in ys]
    got = with_gradients(([pad_packed_sequence(y)[0] for y in reals], last), [x, h, decay])
    assert_all_close(got, with_gradients(loop(rotating, x, h, lengths, (decay,)), [x, h, decay]))


@pytest.mark.slow
def test_complex_parameters_get_their_gradients_under_torch_compile():
    cell, x = nn.RNNCell(3, 4, dtype=torch.complex128), complexes(5, 2, 3)
    step = lambda x, h: (y := cell(x, h), y)  # noqa: E731
    inputs, h = [x, list(cell.parameters())], torch.zeros(2, 4, dtype=torch.complex128)
    compiled = torch.compile(Recurrent(step), backend="aot_eager", fullgraph=True)
    assert_all_close(with_gradients(compiled(x, h), inputs), with_gradients(loop(step, x, h), inputs))


@pytest.mark.slow
def test_huge_and_tiny_numbers_do_not_overflow():
    z = torch.polar(torch.tensor([1e-30, 1e30, 1e-25, 1e25]), torch.tensor([1, 2, -3, math.pi / 2])).expand(
        2, 1, 4
    )
    cell = lambda z, state: ((z.abs(), z / z.conj(), z.log(), z.sgn()), state)  # noqa: E731
    torch.testing.assert_close(Recurrent(cell)(z, ())[0], loop(cell, z, ())[0], rtol=1e-5, atol=0)


def test_an_op_without_a_complex_rule_is_refused_by_name():
    with pytest.raises(recurro.UnsupportedError, match=r"cannot trace .*prod.*on complex numbers"):
        Recurrent(lambda x, h: (x.prod(-1), h))(complexes(5, 2, 3), ())
