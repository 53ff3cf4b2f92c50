"""Makes a call of torch with tensors that stand for Python numbers, so that a trace serves any values.

The result has the dtype that the numbers would have given it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional


class NumberTensor(NamedTuple):
    """A Python number of this `kind`, int or float, whose value is in a tensor without axes."""

    tensor: torch.Tensor
    kind: type


class _Form(NamedTuple):
    """How to call a function with tensors for the parameters that are `free`, among those it has in `order`.

    Without a `formula`, the function itself takes them. A formula gives what the function returns or writes.
    """

    order: tuple[str, ...]
    free: frozenset[str]
    formula: Callable[..., Any] | None
    takes_ints: bool


_FORMS: dict[str, _Form] = {}
#: The parameters of these are shapes or data, whose dtype no other operand decides.
_FACTORIES = frozenset(
    ["full", "full_like", "new_full", "tensor", "as_tensor", "new_tensor", "scalar_tensor"]
)


def _form(names: str, order: str, formula: Callable[..., Any] | None = None, ints: bool = False) -> None:
    """A star marks each parameter that is free."""
    free = frozenset(x[1:] for x in order.split() if x.startswith("*"))
    _FORMS.update(
        dict.fromkeys(names.split(), _Form(tuple(order.replace("*", "").split()), free, formula, ints))
    )


def _scaled(combine: Callable[..., Any]) -> Callable[..., Any]:
    return lambda input, other, alpha=None: combine(input, other if alpha is None else alpha * other)


def _clamp(input: torch.Tensor, min: Any = None, max: Any = None) -> torch.Tensor:
    """torch takes two tensors or two numbers."""
    dtype = next(x for x in (min, max) if isinstance(x, torch.Tensor)).dtype
    return input.clamp(*(x if x is None else torch.as_tensor(x, dtype=dtype) for x in (min, max)))


def _dropout(input: torch.Tensor, p: torch.Tensor, training: bool = True, train: bool = True) -> torch.Tensor:
    if not (training and train):
        return input.clone()
    return input * torch.where(torch.rand_like(input, dtype=torch.float32) < 1 - p, 1 / (1 - p), 0)


def _softplus(input: torch.Tensor, beta: Any = 1.0, threshold: float = 20.0) -> torch.Tensor:
    return torch.where(
        input * beta > threshold, input, functional.softplus(input * beta, 1.0, threshold) / beta
    )


def _filled(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda fill_value, **named: make(**named).fill_(fill_value)


def _literal(data: torch.Tensor, dtype: torch.dtype | None = None, **_: Any) -> torch.Tensor:
    return data.to(dtype or torch.get_default_dtype(), copy=True)


_form("add", "*input *other *alpha", _scaled(torch.add), ints=True)
_form("sub subtract", "*input *other *alpha", _scaled(torch.sub), ints=True)
_form("rsub", "input *other", lambda input, other: other - input, ints=True)
_form("rdiv rtruediv", "input *other", lambda input, other: input.reciprocal() * other, ints=True)
_form("rpow", "input *other", lambda input, other: other**input)
_form(
    "radd iadd isub mul multiply rmul imul div divide true_divide truediv itruediv idiv",
    "*input *other",
    ints=True,
)
_form("lt le gt ge eq ne less less_equal greater greater_equal not_equal", "input *other", ints=True)
_form("remainder fmod mod floor_divide floordiv", "input *other")
_form("pow ipow", "*input *exponent")
_form("lerp", "input end *weight", lambda input, end, weight: input.lerp(end, weight.to(input.dtype)))
_form("where", "condition *input *other")
_form("masked_fill", "input mask *value")
_form("fill", "input *value")
_form("gumbel_softmax", "logits *tau")
_form("clamp clip", "input *min *max", _clamp)
_form("clamp_min", "input *min")
_form("clamp_max", "input *max")
_form(
    "addcmul",
    "input tensor1 tensor2 *value",
    lambda input, tensor1, tensor2, value: input + value * tensor1 * tensor2,
)
_form(
    "addcdiv",
    "input tensor1 tensor2 *value",
    lambda input, tensor1, tensor2, value: input + value * tensor1 / tensor2,
)
_form("dropout", "input *p training", _dropout)
_form(
    "leaky_relu",
    "input *negative_slope",
    lambda input, negative_slope: functional.prelu(input, negative_slope.to(input.dtype)),
)
_form(
    "elu", "input *alpha", lambda input, alpha: torch.where(input > 0, input, alpha * functional.elu(input))
)
_form("softplus", "input *beta threshold", _softplus)
_form("full", "size *fill_value", _filled(torch.zeros))
_form("full_like", "input *fill_value", _filled(torch.zeros_like))
_form("new_full", "input size *fill_value", _filled(lambda input, **named: input.new_zeros(**named)))
_form("tensor as_tensor scalar_tensor", "*data dtype", _literal)
_form(
    "new_tensor",
    "input *data dtype",
    lambda input, data, dtype=None, **_: _literal(data, dtype or input.dtype),
)


@functools.lru_cache(1024)
def _form_of(function: Any) -> _Form | None:
    """Only torch's own Python functions and methods have one. An op of that name has other parameters."""
    name = getattr(function, "__name__", "")
    is_torchs = any(getattr(space, name, None) is function for space in (torch, torch.Tensor, functional))
    is_torchs = is_torchs or getattr(torch.Tensor, f"__{name}__", None) is function
    return _FORMS.get(name.strip("_")) if is_torchs else None


def takes_scalar(function: Any, place: int | str, number: Any, keywords: Sequence[str] = ()) -> bool:
    """Whether a tensor may stand for this number, at a position or a keyword of a call with `keywords`."""
    if (form := _form_of(function)) is None or not {"out", "requires_grad"}.isdisjoint(keywords):
        return False
    name = place if isinstance(place, str) else form.order[place] if place < len(form.order) else ""
    is_number = type(number) is float or (type(number) is int and form.takes_ints)
    # torch itself is to refuse a probability that is none, and float64 holds no larger integer.
    return (
        name in form.free
        and is_number
        and (0 <= number <= 1 if name == "p" else type(number) is float or abs(number) <= 2**53)
    )


def call_with_scalars(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """As `function(*args, **kwargs)`, where `takes_scalar` allows each `NumberTensor` among the arguments."""
    form, name, given = _form_of(function), function.__name__, [*args, *kwargs.values()]
    assert form is not None
    common = torch.float64 if name in _FACTORIES else _common_dtype(given)
    computed = torch.promote_types(common, torch.float32) if common.is_floating_point else common
    tensors = [x.tensor.to(computed) if isinstance(x, NumberTensor) else x for x in given]
    args, kwargs = tensors[: len(args)], dict(zip(kwargs, tensors[len(args) :], strict=True))
    writes = name.endswith("_") and not name.endswith("__")
    if form.formula is None:
        result = function(*args, **kwargs)
    else:
        named = dict(zip(form.order, args, strict=False)) | kwargs
        writes = named.pop("inplace", False) or writes
        if writes:
            return named["input"].copy_(form.formula(**named | {"input": named["input"].clone()}))
        result = form.formula(**named)
    # A number widens no tensor, but one that stands for it would widen another without axes.
    return result.to(common) if result.dtype is computed and not writes and name not in _FACTORIES else result


def _common_dtype(operands: Sequence[Any]) -> torch.dtype:
    """By torch's rules. Tensors with axes come first, then the others, then numbers, and a later group counts
    only if it is of a higher kind."""
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    kinds = {x.kind if isinstance(x, NumberTensor) else type(x) for x in operands}
    groups = [[x.dtype for x in tensors if bool(x.ndim) is has_axes] for has_axes in (True, False)]
    groups.append([torch.get_default_dtype() if float in kinds else torch.int64])
    dtypes = [functools.reduce(torch.promote_types, group) for group in groups if group]
    return max(dtypes, key=lambda x: (x.is_complex, x.is_floating_point, x is not torch.bool))
