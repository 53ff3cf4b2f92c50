"""Lists the private parts of torch that tracing needs, since torch has no public hook for them.

A torch that lacks one is refused by that name. Going on without it could give a wrong result.
"""

import pkgutil
from typing import Any

import torch

from recurro.errors import UnsupportedError

_NEEDED = {
    "torch": """_C._is_fwd_grad_enabled _C._is_any_autocast_enabled _C._set_grad_enabled _C._DisableFuncTorch
        _C.DisableTorchFunction _C._EnableTorchFunction _C._disabled_torch_function_impl
        _C._push_on_torch_dispatch_stack _C._pop_torch_dispatch_stack _C._functorch.maybe_current_level
        _C._get_graph_executor_optimize _C._set_graph_executor_optimize Tensor._make_wrapper_subclass
        _C._is_alias_of nn.Module._call_impl""",
    "torch._decomp": "decomposition_table",
    "torch._dispatch.python": "enable_python_dispatcher",
    "torch._dynamo.comptime": "comptime",
    "torch._dynamo.guards": """install_guard _get_closure_vars
        GuardBuilder.add_python_lambda_leaf_guard_to_root""",
    "torch._dynamo.source": "ConstantSource",
    "torch._dynamo.variables.base": "AttributeMutationExisting ValueMutationExisting",
    "torch._higher_order_ops.scan": "scan",
    "torch._subclasses.fake_tensor": "FakeTensorMode",
    "torch.nn.utils.parametrize": "_cache",
    "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes",
    "torch.utils._pytree": "tree_map_only",
}


def found(name: str) -> Any:
    """The object that "module:attribute" names."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise UnsupportedError(
            f"recurro.torch needs {name.replace(':', '.')}, which torch {torch.__version__} lacks"
        ) from None


for _module, _names in _NEEDED.items():
    for _name in _names.split():
        found(f"{_module}:{_name}")
