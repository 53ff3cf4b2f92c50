"""Compares a layer after `replace` with torch's own, over random options and forms of a call."""

import copy
import random
import warnings
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import recurro.torch

#: Of the largest element of a tensor, or of 1, by the coarsest dtype of the call.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
HALVES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Case:
    kind: str
    options: dict
    dtype: torch.dtype
    autocast: torch.dtype | None
    #: That of x and of the states, which under autocast need not be the weights'.
    data_dtype: torch.dtype
    training: bool
    form: str
    steps: int
    batch: int
    has_state: bool
    layout: str
    frozen: tuple[str, ...]
    #: The positions of the results that the loss uses.
    used: tuple[int, ...]


def random_case(seed, device):
    rng = random.Random(seed)
    kind = rng.choice(["LSTM", "LSTM", "GRU", "GRU", "RNN"])
    options = {name: rng.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    options |= {"input_size": rng.choice([1, 3, 17]), "hidden_size": rng.choice([2, 5, 16, 35])}
    options |= {"num_layers": rng.choice([1, 1, 2, 3]), "dropout": rng.choice([0, 0.4])}
    dtype = rng.choice([torch.float32] * 5 + [torch.float64] * 2 + list(HALVES))
    autocast = rng.choice(HALVES) if dtype == torch.float32 and rng.random() < 0.5 else None
    if kind == "LSTM" and rng.random() < 0.4:
        options["proj_size"] = rng.randrange(1, options["hidden_size"])
    # In 16 bits, rounding moves sums across the kink of a ReLU, and its gradient with them.
    if kind == "RNN" and not autocast and dtype not in HALVES:
        options["nonlinearity"] = rng.choice(["tanh", "relu"])
    results = range(3 if kind == "LSTM" else 2)
    return Case(
        kind,
        options,
        dtype,
        autocast,
        data_dtype=autocast if autocast and rng.random() < 0.3 else dtype,
        # cuDNN draws its dropout from a generator of its own.
        training=rng.random() < 0.6 and (device == "cpu" or not options["dropout"]),
        form=rng.choice(["batched"] * 4 + ["unbatched", "sorted", "unsorted", "by hand"]),
        steps=rng.choice([1, 2, 7]),
        batch=rng.choice([1, 3, 9]),
        has_state=rng.random() < 0.5,
        layout=rng.choice(["dense", "dense", "transposed", "gapped", "negated"]),
        frozen=tuple(name for name in ("x", "state", "weight_hh", "bias") if rng.random() < 0.25),
        used=tuple(n for n in results if rng.random() < 0.7) or (0,),
    )


def trial(device, seed):
    case = random_case(seed, device)
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        theirs = getattr(nn, case.kind)(**case.options).to(device, case.dtype).train(case.training)
        ours = recurro.torch.replace(copy.deepcopy(theirs))
        try:
            expected = outcome(theirs, case, seed)
        except RuntimeError as error:
            if "could not create a primitive" not in str(error):
                raise
            return "skipped as oneDNN has no such layer for this processor"
        try:
            got = outcome(ours, case, seed)
        except recurro.RecurroError as error:
            return f"FAULT refused what torch runs, {error}: {case}"
    found = (difference(name, got.get(name), y, case) for name, y in expected.items())
    return next((f"FAULT {words}: {case}" for words in found if words), None)


def outcome(layer, case, seed):
    """The results and the gradients by name, and the next draw of torch's generator."""
    torch.manual_seed(seed)
    x, states, leaves = arguments(layer, case)
    leaves |= dict(layer.named_parameters())
    for name, leaf in leaves.items():
        leaf.requires_grad_(not name.startswith(case.frozen))
    device = layer.weight_ih_l0.device.type
    with torch.autocast(device, case.autocast, enabled=case.autocast is not None):
        y, last = layer(x, tuple(states) if states[1:] else states[0] if states else None)
    results = [y.data if isinstance(y, PackedSequence) else y, *(last if case.kind == "LSTM" else [last])]
    found = dict(zip("yhc", results, strict=False)) | {"the next draw": torch.rand(())}
    if device == "cpu" or case.training:  # cuDNN has no backward pass in evaluation mode.
        used = [results[n] for n in case.used]
        wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        seeds = [laid_out(torch.randn(y.shape).to(y), case.layout) for y in used]
        gradients = torch.autograd.grad(used, list(wanted.values()), seeds, allow_unused=True)
        found |= {f"the gradient of {name}": x for name, x in zip(wanted, gradients, strict=True)}
    return found


def arguments(layer, case):
    """x, the states, and the leaves among them by name."""

    def drawn(*shape):
        return laid_out(torch.randn(shape).to(layer.weight_ih_l0.device, case.data_dtype), case.layout)

    rows = () if case.form == "unbatched" else (case.batch,)
    x = data = drawn(*((*rows, case.steps) if layer.batch_first else (case.steps, *rows)), layer.input_size)
    if case.form not in ("batched", "unbatched"):
        lengths = torch.randint(1, case.steps + 1, rows)
        lengths = lengths.sort(descending=True).values if case.form == "sorted" else lengths
        x = pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=case.form == "sorted")
        data = drawn(*x.data.shape)
        x = PackedSequence(data, x[1], None if case.form == "by hand" else x[2], x[3])
    sizes = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + (case.kind == "LSTM")]
    states = [drawn(layer.num_layers * (1 + layer.bidirectional), *rows, n) for n in sizes if case.has_state]
    return x, states, {"x": data} | {f"state {n}": state for n, state in enumerate(states)}


def laid_out(x, layout):
    """The same values in other memory. cuDNN takes only dense states, so on a GPU it is x itself."""
    if layout == "dense" or x.is_cuda:
        return x
    if layout == "transposed":
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    return torch._neg_view(-x) if layout == "negated" else torch.stack([x, x], -1)[..., 0]


def difference(name, got, expected, case):
    """In words, or None. Zeros stand for a gradient that torch leaves out, but not the other way round."""
    if expected is None:
        return f"{name} is not zero" if got is not None and got.any() else None
    if got is None:
        return f"{name} is missing"
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{name} is {got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}"
    strides = zip(got.shape, got.stride(), expected.stride(), strict=True)
    if name in "yhc" and any(size > 1 and a != b for size, a, b in strides):
        return f"{name} has the strides {got.stride()}, not {expected.stride()}"
    error, scale = (got.double() - expected.double()).abs().max(), expected.abs().max().clamp(min=1)
    allowed = TOLERANCES[case.autocast or case.dtype] * scale
    return None if error <= allowed else f"{name} differs by {error:.3g}"
