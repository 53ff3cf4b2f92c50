"""`replace`, which gives a model's recurrent layers recurro's classes and reports on each."""

import logging
import warnings
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch.nn.utils import parametrize

from recurro.errors import InputError
from recurro.printable import printable
from recurro.torch.layers import OURS
from recurro.torch.recurrent import Recurrent
from recurro.torch.standard.likeness import make_leaf
from recurro.torch.standard.obstacles import is_recurrent, obstacle, standard_base
from recurro.torch.standard.subclasses import spliced

LOG = logging.getLogger("recurro")
M = TypeVar("M", bound=torch.nn.Module)


def replace(module: M) -> M:
    """Makes recurro compile each of torch.nn's LSTM, GRU and RNN in `module`, and returns `module`.

    It also takes their subclasses, if those inherit torch's `forward` or call it through `super()`. Each
    layer stays the same object, and its class becomes a subclass of the one that it had. The logger `recurro`
    names the layers that were swapped, and a warning gives the reason for each recurrent layer that was left.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"module: expected a torch.nn.Module, got {type(module).__name__}")
    swapped = []
    for path, layer in _recurrent_layers(module):
        if isinstance(layer, tuple(OURS.values())):
            continue
        name = f"{path or 'the model'} ({getattr(layer, 'original_name', type(layer).__name__)})"
        if reason := obstacle(layer) or _swap(layer):
            warnings.warn(printable(f"recurro.torch.replace left {name} as it was: {reason}."), stacklevel=2)
        else:
            swapped.append(name)
    LOG.info("%s", printable(f"replace swapped {', '.join(swapped) or 'no layer'}"))
    return module


def _recurrent_layers(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Each once, without the cells that a `Recurrent` runs and the parts of a quantized layer."""
    inner: set[int] = set()
    for path, module in model.named_modules():
        is_standard = standard_base(module) is not None
        if isinstance(module, Recurrent):
            inner.update(map(id, module.modules()))
        elif is_standard or (id(module) not in inner and is_recurrent(module)):
            inner.update(map(id, () if is_standard else module.modules()))
            yield path, module


def _swap(layer: torch.nn.Module) -> str | None:
    """Gives the layer its new class, or else returns the reason why Python refuses that."""
    own, base = parametrize.type_before_parametrizations(layer), standard_base(layer)
    try:
        kind = OURS[own] if own is base else spliced(own, OURS[base])
        if parametrize.is_parametrized(layer):  # Its class holds the weights' properties. Copies share that.
            kind = type(kind)(type(layer).__name__, (kind,), dict(vars(type(layer))))
        layer.__class__ = kind
    except Exception as error:  # noqa: BLE001  A metaclass or an __init_subclass__ may raise anything.
        return f"its class takes no subclass of recurro's ({type(error).__name__}: {error})"
    make_leaf(layer)
    return None
