"""Compares a compiled layer with torch's autograd over the same cell in a Python loop."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

from recurro.torch import Recurrent


def loop(cell, x, state, lengths=None, static=(), reverse=False):
    """Time first, and the batch first in every state."""

    def chosen(running, new, old):
        return torch.where(running.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    steps, batch = tree_leaves(x)[0].shape[:2]
    state, ys = cell.initial_state(batch) if state is None else state, [None] * steps
    for t in reversed(range(steps)) if reverse else range(steps):
        ys[t], following = cell(tree_map(lambda x, t=t: x[t], x), state, *static)
        if lengths is not None:
            running = t < lengths
            ys[t] = tree_map(lambda y, running=running: chosen(running, y, torch.zeros_like(y)), ys[t])
            following = tree_map(lambda *pair, running=running: chosen(running, *pair), following, state)
        state = following
    return tree_map(lambda *ys: torch.stack(ys), *ys), state


def with_gradients(results, inputs):
    """The results, then the gradients of a sum of them that is weighted in the same way every time."""
    results, generator = tree_leaves(results), torch.Generator().manual_seed(0)
    inputs = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor) and x.requires_grad]
    reals = list(map(_as_reals, results))
    weights = [torch.randn(y.shape, generator=generator).to(y.device) for y in reals]
    loss = sum((y * w).sum() for y, w in zip(reals, weights, strict=True) if y.is_floating_point())
    if not inputs or not getattr(loss, "requires_grad", False):
        return [*results, *map(torch.zeros_like, inputs)]
    return [*results, *torch.autograd.grad(loss, inputs, allow_unused=True, materialize_grads=True)]


def _as_reals(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def assert_all_close(got, expected, tolerance=1e-9):
    """Each within `tolerance` of its largest element, or of 1."""
    assert len(got) == len(expected)
    for n, (a, b) in enumerate(zip(map(_as_reals, got), map(_as_reals, expected), strict=True)):
        scale = max(b.detach().double().nan_to_num(0, 0, 0).abs().max().item(), 1) if b.numel() else 1
        torch.testing.assert_close(
            a.to(b), b, rtol=0, atol=tolerance * scale, msg=lambda text, n=n: f"tensor {n}: {text}"
        )


def check_cell(cell, x, state=None, lengths=None, static=(), reverse=False, layer=None, tolerance=1e-9):
    layer = layer or Recurrent(cell, reverse=reverse)
    inputs = [x, state, static, list(layer.parameters())]
    got = with_gradients(layer(x, state, lengths, static), inputs)
    expected = with_gradients(loop(cell, x, state, lengths, static, reverse), inputs)
    assert [y.dtype for y in got] == [y.dtype for y in expected]
    assert_all_close(got, expected, tolerance)
    return layer


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def is_fused(layer):
    """Whether the latest call had recurrences, and each was one kernel."""
    recurrences = layer.explain().recurrences
    return bool(recurrences) and all(x.fused for x in recurrences)
