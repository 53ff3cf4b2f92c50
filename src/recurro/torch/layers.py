"""LSTM, GRU and RNN with torch.nn's arguments, parameters and results."""

from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from recurro.errors import InputError
from recurro.frontends.torch.recorder import is_exporting
from recurro.torch.eager import run
from recurro.torch.packing import Padded
from recurro.torch.sources import layer_key

M = TypeVar("M", bound=torch.nn.Module)


class _Layer(torch.nn.RNNBase):
    """Not one of torch's three classes, at any of which `torch.compile` breaks its graph."""

    def flatten_parameters(self) -> None:
        """The parameters are read where they lie."""

    def forward(self, input: Any, hx: Any = None) -> Any:
        if is_exporting():
            return self._as_torchs().forward(input, hx)
        is_pair, batch_axis = self.mode == "LSTM", 0 if self.batch_first else 1
        states = [] if hx is None else [hx[0], hx[1]] if is_pair else [hx]
        padded = None
        if isinstance(input, PackedSequence):
            padded = Padded(input, self.batch_first, states)
        x = input if padded is None else padded.data
        for name, given in [("input", x), *[("hx", state) for state in states]]:
            if not isinstance(given, torch.Tensor):
                raise TypeError(f"{self.mode}: expected {name} to be a tensor, got {type(given).__name__}")
        if x.ndim not in (2, 3):
            raise ValueError(f"{self.mode}: expected input to be 2D or 3D, got {x.ndim}D instead")
        is_batched = x.ndim == 3
        if any(state.ndim != x.ndim for state in states):
            ranks = [state.ndim for state in states]
            raise RuntimeError(f"For {x.ndim}-D input, hx should also be {x.ndim}-D, but got ranks {ranks}")
        if not is_batched:
            x, states = x.unsqueeze(batch_axis), [state.unsqueeze(1) for state in states]
        weights = self._weights()
        self._check(x, states, weights[0])
        y, *states = self._compiled(x, states, weights, None if padded is None else padded.lengths)
        if not is_batched:
            y, states = y.squeeze(batch_axis), [state.squeeze(1) for state in states]
        return y if padded is None else padded.packed(y), tuple(states) if is_pair else states[0]

    def __prepare_scriptable__(self) -> Any:
        """TorchScript runs without Python, so it gets torch's own layer."""
        return _as_class(self, _TORCHS[self.mode])

    def _as_torchs(self) -> Any:
        """The same layer in the class that exporters know."""
        twin = _as_class(self, _TORCHS[self.mode])
        vars(twin).update(_flat_weights=self._weights(), _update_flat_weights=lambda: None)
        return twin

    def _weights(self) -> list[torch.Tensor]:
        return [getattr(self, name) for name in self._flat_weights_names]

    def _state_shapes(self, x: torch.Tensor) -> list[tuple[int, int, int]]:
        count, batch = (
            self.num_layers * (2 if self.bidirectional else 1),
            x.shape[0 if self.batch_first else 1],
        )
        sizes = [self.proj_size or self.hidden_size, self.hidden_size]
        return [(count, batch, size) for size in sizes[: 2 if self.mode == "LSTM" else 1]]

    def _check(self, x: torch.Tensor, states: list[torch.Tensor], weight: torch.Tensor) -> None:
        """With the types and the words of torch's errors."""
        if x.shape[-1] != self.input_size:
            expected = f"Expected {self.input_size}, got {x.shape[-1]}"
            raise RuntimeError(f"input.size(-1) must be equal to input_size. {expected}")
        for n, (state, shape) in enumerate(zip(states, self._state_shapes(x), strict=False)):
            if state.shape != shape:
                name = f"hidden[{n}]" if self.mode == "LSTM" else "hidden"
                raise RuntimeError(f"Expected {name} size {shape}, got {list(state.shape)}")
        if x.dtype != weight.dtype and _autocast_dtype(weight) is None:
            raise ValueError(f"input must have the type {weight.dtype}, got type {x.dtype}")

    def _compiled(
        self, x: torch.Tensor, states: list[torch.Tensor], weights: list[torch.Tensor], lengths: Any
    ) -> list[torch.Tensor]:
        if (dtype := _autocast_dtype(weights[0])) is not None:
            x, states = x.to(dtype), [state.to(dtype) for state in states]
        inputs = [x, *states, *weights] if lengths is None else [x, *states, *weights, lengths]
        drops = self.training and self.dropout > 0 and self.num_layers > 1
        if drops:
            time = 1 if self.batch_first else 0
            width = (self.proj_size or self.hidden_size) * (2 if self.bidirectional else 1)
            ones = x.new_ones(x.shape[time], x.shape[1 - time], width)
            inputs += [torch.dropout(ones, self.dropout, True) for _ in range(self.num_layers - 1)]
        key = layer_key(self, x.dtype, weights[0].dtype, len(states) > 0, lengths is not None, drops)
        return list(run(key, inputs)[: 3 if self.mode == "LSTM" else 2])


class LSTM(_Layer):
    """`torch.nn.LSTM`, compiled."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = (num_layers, bias, batch_first, dropout, bidirectional, proj_size, device, dtype)
        super().__init__("LSTM", input_size, hidden_size, *options)


class GRU(_Layer):
    """`torch.nn.GRU`, compiled."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **others: Any,
    ) -> None:
        _refuse("GRU", others)
        options = (num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype)
        super().__init__("GRU", input_size, hidden_size, *options)


class RNN(_Layer):
    """`torch.nn.RNN`, compiled."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **others: Any,
    ) -> None:
        _refuse("RNN", others)
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"Unknown nonlinearity {nonlinearity!r}. Select from 'tanh' or 'relu'.")
        options = (num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype)
        super().__init__(f"RNN_{nonlinearity.upper()}", input_size, hidden_size, *options)
        self.nonlinearity = nonlinearity


_OURS = {torch.nn.LSTM: LSTM, torch.nn.GRU: GRU, torch.nn.RNN: RNN}
_TORCHS = {"LSTM": torch.nn.LSTM, "GRU": torch.nn.GRU, "RNN_TANH": torch.nn.RNN, "RNN_RELU": torch.nn.RNN}


def replace(module: M) -> M:
    """Swaps torch.nn's LSTM, GRU and RNN in `module` for ours, in place, and returns it.

    They keep their `Parameter` objects, hooks and parametrizations. Subclasses are left alone.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"module: expected a torch.nn.Module, got {type(module).__name__}")
    swapped = {x: _as_class(x, ours) for x in module.modules() if (ours := _our_class(x)) is not None}
    for parent in list(module.modules()):
        parent._modules.update({name: swapped[x] for name, x in parent._modules.items() if x in swapped})
    if module in swapped:
        module.__class__ = type(swapped[module])
    return module


def _our_class(layer: torch.nn.Module) -> type | None:
    ours = _OURS.get(parametrize.type_before_parametrizations(layer))
    if ours is None or not parametrize.is_parametrized(layer):
        return ours
    return type(type(layer).__name__, (ours,), dict(vars(type(layer))))


def _as_class(layer: torch.nn.Module, kind: type) -> Any:
    """An object of another class that shares all that `layer` holds."""
    other: Any = object.__new__(kind)
    vars(other).update(vars(layer))
    return other


def _refuse(name: str, others: dict[str, Any]) -> None:
    if "proj_size" in others:
        raise ValueError("proj_size argument is only supported for LSTM, not RNN or GRU")
    for key in others:
        raise TypeError(f"{name}() got an unexpected keyword argument {key!r}")


def _autocast_dtype(weight: torch.Tensor) -> torch.dtype | None:
    """Autocast leaves float64 alone."""
    kind = weight.device.type
    is_on = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and weight.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_on else None
