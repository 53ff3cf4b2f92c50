"""Finds the private parts of torch that running a layer needs, since torch has no public hook for them.

A torch that lacks one is refused by that name. Going on without it could give a wrong result.
"""

import pkgutil
from typing import Any

import torch

from recurro.errors import UnsupportedError


def _found(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise UnsupportedError(
            f"recurro.torch needs {name.replace(':', '.')}, which torch {torch.__version__} lacks"
        ) from None


count_dispatch_modes = _found("torch:_C._len_torch_dispatch_stack")
has_function_mode = _found("torch:_C._is_torch_function_mode_enabled")
has_transforms = _found("torch:_C._are_functorch_transforms_active")
has_profiler = _found("torch:autograd._profiler_enabled")
saved_tensor_hooks = _found("torch:_C._autograd._top_saved_tensors_default_hooks")
below_autograd = _found("torch:_C._AutoDispatchBelowAutograd")
is_transformed = _found("torch:_C._functorch.is_functorch_wrapped_tensor")
is_functionalized = _found("torch:_is_functional_tensor")
is_zero = _found("torch:Tensor._is_zerotensor")
#: The classes of the tensors with which torch traces.
TRACED = (
    _found("torch._subclasses.fake_tensor:FakeTensor"),
    _found("torch._subclasses.functional_tensor:FunctionalTensor"),
)
#: These three belong to the older vmap, which `is_grads_batched` uses.
is_batched = _found("torch:_C._functorch.is_legacy_batchedtensor")
add_batch_axis = _found("torch:_add_batch_dim")
remove_batch_axis = _found("torch:_remove_batch_dim")
#: Declares one signature of a method to TorchScript, which torch 2.16 no longer has.
overload = _found("torch:jit._overload_method") if hasattr(torch.jit, "script") else lambda method: method
_found("torch.autograd.forward_ad:_current_level")
_found("torch:nn.RNNBase._update_flat_weights")


def is_in_forward_mode() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)
