"""LSTM, GRU and RNN that are torch.nn's in all but speed."""

# TorchScript takes a comment that starts with "type:" for a signature, so these cannot stand on their lines.
# mypy: disable-error-code="no-redef, empty-body, no-any-return"
# ruff: noqa: F811

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from recurro.frontends.torch import internals
from recurro.frontends.torch.recorder import is_exporting
from recurro.torch.standard.calls import call_layer
from recurro.torch.standard.likeness import Alike, let_compile_read, make_leaf
from recurro.torch.standard.scripting import Scriptable


class _Layer(Scriptable, metaclass=Alike):
    """What the three layers share. It comes before torch's class among their bases.

    TorchScript finds the overloads of a `forward` by the name of its class, so each class has its own.
    For a user's subclass it finds none, and goes by the annotations of `forward` itself.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer: Self = super().__new__(cls)
        make_leaf(layer)
        return layer

    def flatten_parameters(self) -> None:
        """Does nothing, since the parameters are read where they lie."""


def _forward(layer: _Layer, input: Any, hx: Any) -> Any:
    """Torch's own `forward` takes what is not compiled, and raises the error if the call is bad.

    This is no method, since a user's subclass may have one of any name.
    """
    results = None if is_exporting() else call_layer(layer, input, hx)
    return super(_Layer, layer).forward(input, hx) if results is None else results


class LSTM(_Layer, torch.nn.LSTM, of=torch.nn.LSTM):
    """A drop-in `torch.nn.LSTM` whose forward and backward passes recurro compiles."""

    @internals.overload
    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]: ...

    @internals.overload
    def forward(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]: ...

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if not torch.jit.is_scripting():
            return _forward(self, input, hx)
        h, c = None if hx is None else hx[0], None if hx is None else hx[1]
        if isinstance(input, PackedSequence):
            y, h, c = self._script_packed(input, h, c)
        else:
            y, h, c = self._script_tensor(input, h, c)
        return y, (h, c)


class GRU(_Layer, torch.nn.GRU, of=torch.nn.GRU):
    """A drop-in `torch.nn.GRU` whose forward and backward passes recurro compiles."""

    @internals.overload
    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]: ...

    @internals.overload
    def forward(self, input: PackedSequence, hx: Tensor | None = None) -> tuple[PackedSequence, Tensor]: ...

    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if not torch.jit.is_scripting():
            return _forward(self, input, hx)
        if isinstance(input, PackedSequence):
            return self._script_packed(input, hx, hx)[:2]
        return self._script_tensor(input, hx, hx)[:2]


class RNN(_Layer, torch.nn.RNN, of=torch.nn.RNN):
    """A drop-in `torch.nn.RNN` whose forward and backward passes recurro compiles."""

    @internals.overload
    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]: ...

    @internals.overload
    def forward(self, input: PackedSequence, hx: Tensor | None = None) -> tuple[PackedSequence, Tensor]: ...

    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if not torch.jit.is_scripting():
            return _forward(self, input, hx)
        if isinstance(input, PackedSequence):
            return self._script_packed(input, hx, hx)[:2]
        return self._script_tensor(input, hx, hx)[:2]


let_compile_read(_Layer)
#: By torch's class, the one that stands in for it.
OURS: dict[Any, type] = {torch.nn.LSTM: LSTM, torch.nn.GRU: GRU, torch.nn.RNN: RNN}
# A file that `torch.load` took with torch's class allowed must still load. Equal classes are one entry in its
# list, so ours go in by name.
torch.serialization.add_safe_globals([(kind, f"{__name__}.{kind.__name__}") for kind in OURS.values()])
