"""Has torch compute a cell's parametrized weights once a call, if every step would get the same."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import parametrize

from recurro.frontends.torch.effects.routes import Interrupted
from recurro.frontends.torch.effects.watcher import Effects
from recurro.frontends.torch.nests import tensors_in
from recurro.frontends.torch.recorder import DispatchMode


def parametrized_weights(module: Any) -> list[tuple[torch.nn.Module, str]]:
    parts = module.modules() if isinstance(module, torch.nn.Module) else ()
    return [(x, name) for x in parts if "parametrizations" in x._modules for name in x.parametrizations]


@contextlib.contextmanager
def parametrized(module: Any) -> Iterator[None]:
    """Meanwhile a trace takes the weights as it takes parameters.

    Raises `Interrupted`, with nothing changed, if one is random or has a state.
    """
    weights = parametrized_weights(module)
    with parametrize.cached() if weights else contextlib.nullcontext():
        for part, name in weights:
            _compute(part, name)
        yield


def _compute(part: Any, name: str) -> None:
    chain, what = part.parametrizations[name], f"the parametrization of {name!r}"
    is_torchs = all(type(x).__module__.startswith("torch.") for x in chain.modules())
    effects = None if is_torchs else Effects(tentative=True)
    torch._C._push_on_torch_dispatch_stack(_Steady(chain, what))
    try:
        with effects or contextlib.nullcontext():
            getattr(part, name)
        if effects is not None:
            effects.let_go()
            if (effect := effects.verdict().effect) is not None:
                raise Interrupted(effect)
    except Interrupted:
        if effects is not None:
            effects.undo()
        raise
    finally:
        torch._C._pop_torch_dispatch_stack(None)


class _Steady(DispatchMode):
    """Interrupts before an op that is random, or that writes to a tensor of the `chain`'s."""

    def __init__(self, chain: torch.nn.Module, what: str) -> None:
        self._chain, self._what = chain, what

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Interrupted(f"{self._what}, which is random")
        if op._schema.is_mutable:
            given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
            targets = [
                given.get(x.name) for x in op._schema.arguments if x.alias_info and x.alias_info.is_write
            ]
            own = [*self._chain.parameters(), *self._chain.buffers()]
            if any(torch._C._is_alias_of(x, y) for x in tensors_in(targets) for y in own):
                raise Interrupted(f"{self._what}, which has a state")
        return op(*args, **kwargs)
