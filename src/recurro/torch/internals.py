"""Finds the private parts of torch that running a layer needs, since torch has no public hook for them.

A torch that lacks one is refused by that name. Going on without it could give a wrong result.
"""

import torch

from recurro.frontends.torch.internals import found

count_dispatch_modes = found("torch:_C._len_torch_dispatch_stack")
has_function_mode = found("torch:_C._is_torch_function_mode_enabled")
has_transforms = found("torch:_C._are_functorch_transforms_active")
has_profiler = found("torch:autograd._profiler_enabled")
saved_tensor_hooks = found("torch:_C._autograd._top_saved_tensors_default_hooks")
below_autograd = found("torch:_C._AutoDispatchBelowAutograd")
is_transformed = found("torch:_C._functorch.is_functorch_wrapped_tensor")
is_functionalized = found("torch:_is_functional_tensor")
is_zero = found("torch:Tensor._is_zerotensor")
#: The classes of the tensors with which torch traces.
TRACED = (
    found("torch._subclasses.fake_tensor:FakeTensor"),
    found("torch._subclasses.functional_tensor:FunctionalTensor"),
)
#: These three belong to the older vmap, which `is_grads_batched` uses.
is_batched = found("torch:_C._functorch.is_legacy_batchedtensor")
add_batch_axis = found("torch:_add_batch_dim")
remove_batch_axis = found("torch:_remove_batch_dim")
#: Declares one signature of a method to TorchScript, which torch 2.16 no longer has.
overload = found("torch:jit._overload_method") if hasattr(torch.jit, "script") else lambda method: method
found("torch.autograd.forward_ad:_current_level")
found("torch:nn.RNNBase._update_flat_weights")


def is_in_forward_mode() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)
