"""The class `RNN`, which trains and runs standard recurrent layers on the caller's arrays."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from recurro.api.arrays import require_flag
from recurro.api.rnn.memory import CallMemory
from recurro.api.rnn.options import NO_INT8_TRAINING, checked_options, checked_size, layer_config
from recurro.api.rnn.packed import PackedWeights
from recurro.api.rnn.passes import LayerPasses
from recurro.compiler.devices import check_device
from recurro.compiler.segments.report import Explanation, explain_passes
from recurro.compiler.training.passes import PassKind
from recurro.errors import InputError, UnsupportedError
from recurro.ir.dims import MAX_SIZE
from recurro.ir.source import TensorInfo

#: The code of this many configurations is kept.
_CACHED = 64
_KINDS: Sequence[PassKind] = ("inference", "forward", "backward")


@dataclasses.dataclass(frozen=True)
class RNN:
    """The configuration of a stack of recurrent layers. Equal ones share their compiled kernels.

    x is [T, B, input_size], and a state is [layers * directions, B, size]. An LSTM's state is a pair (h, c),
    and an AUGRU's x is a pair (x, attention).
    """

    cell: str
    input_size: int
    hidden_size: int
    layers: int = 1
    direction: str = "l2r"
    dtype: DTypeLike = "float32"
    device: str = "cpu"
    _: dataclasses.KW_ONLY
    stacking: str = "merged"
    activation: str | None = None
    linear_before_reset: bool | None = None
    peepholes: bool = False
    projection_size: int = 0
    bias: bool = True
    bias_dtype: DTypeLike | None = None
    cell_dtype: DTypeLike | None = None
    gradient_dtype: DTypeLike | None = None
    recompute_gates: bool = False
    deterministic: bool = False
    test_scales: Sequence[float] | None = None
    threads: int | None = None
    int8: str | None = None
    data_scale: float | None = None
    data_shift: int | None = None
    weight_scales: str | float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        check_device(self.device, self.threads)
        vars(self).update(checked_options(vars(self)))

    @property
    def weight_specs(self) -> tuple[TensorInfo, ...]:
        """The `name`, `shape` and `dtype` of each plain weight, in torch.nn's order."""
        return layer_config(vars(self) | {"int8": None}).weights

    def pack(self, weights: Mapping[str, Any], *, stream: Any = None) -> PackedWeights:
        """Copies the weights into the form that the kernels read. Pack again after changing a weight."""
        passes = _passes(self)
        return PackedWeights(passes.config, weights, CallMemory(passes.gpu, stream))

    def workspace_size(self, steps: int, batch: int) -> int:
        """The size in bytes of the workspace, in which `forward` keeps what `backward` needs."""
        self._check_training("workspace_size")
        sizes = _sizes(steps, batch)
        return max(_passes(self).layout(*sizes, masked).size for masked in (False, True))

    def scratch_size(self, steps: int, batch: int, *, lengths: bool = False) -> int:
        """The bytes of temporary memory that one pass needs on row-major arrays. This compiles the passes."""
        require_flag("lengths", lengths)
        return max(
            _passes(self).job(kind, *_sizes(steps, batch), lengths).scratch_size for kind in self._kinds
        )

    def forward(
        self,
        packed: PackedWeights,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        workspace: Any = None,
        *,
        out: Any = None,
        scratch: Any = None,
        stream: Any = None,
    ) -> tuple[Any, Any]:
        """Runs the layers, and returns (y, final). A `workspace` receives what `backward` needs."""
        if workspace is not None:
            self._check_training("workspace")
        passes = _passes(self)
        is_plain = workspace is None and out is None and scratch is None and stream is None
        if is_plain and (results := passes.try_forward(packed, x, state, lengths)):
            return results
        return passes.forward(
            CallMemory(passes.gpu, stream), packed, x, state, lengths, workspace, out, scratch
        )

    def backward(
        self,
        packed: PackedWeights,
        x: Any,
        state: Any,
        y: Any,
        dy: Any,
        dfinal: Any = None,
        workspace: Any = None,
        *,
        grads: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        out: Any = None,
        scratch: Any = None,
        stream: Any = None,
    ) -> tuple[Any, Any, dict[str, Any]]:
        """Computes the gradients of an earlier `forward`, and returns (dx, dstate, grads).

        If `grads` is given, it adds to those arrays, or with `overwrite` replaces their contents.
        """
        self._check_training("backward")
        require_flag("overwrite", overwrite)
        passes, forward = _passes(self), (x, state, y, workspace)
        memory = CallMemory(passes.gpu, stream)
        return passes.backward(memory, packed, forward, (dy, dfinal), out, grads, overwrite, scratch)

    def explain(self, steps: int, batch: int, *, lengths: bool = False) -> Explanation:
        """Reports the kernels of each pass, and how they are scheduled. This compiles the passes."""
        require_flag("lengths", lengths)
        passes = _passes(self)
        kernels = ((kind, passes.job(kind, *_sizes(steps, batch), lengths).kernels) for kind in self._kinds)
        return explain_passes(passes.graph, self.device.partition(":")[0], kernels)

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @staticmethod
    def from_json(text: str | bytes) -> "RNN":
        try:
            return RNN(**json.loads(text))
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"expected the JSON of an RNN's options: {error}") from None

    @property
    def _kinds(self) -> Sequence[PassKind]:
        return _KINDS[:1] if self.int8 else _KINDS

    def _check_training(self, what: str) -> None:
        if self.int8:
            raise UnsupportedError(f"{what}: {NO_INT8_TRAINING}")


@functools.lru_cache(_CACHED)
def _passes(rnn: RNN) -> LayerPasses:
    # A workspace does not depend on the threads that filled it.
    digest = hashlib.sha256(dataclasses.replace(rnn, threads=None).to_json().encode()).digest()
    layer, wide = int.from_bytes(digest[:4]) >> 1, rnn.gradient_dtype != rnn.dtype
    return LayerPasses(layer_config(vars(rnn)), layer, rnn.device, rnn.threads, rnn.recompute_gates, wide)


def _sizes(steps: int, batch: int) -> tuple[int, int]:
    return checked_size("T", steps, 0, MAX_SIZE), checked_size("B", batch, 0, MAX_SIZE)
