"""The list of the private parts of torch that recurro uses, since torch has no public hook for them.

Importing this module checks them all, and refuses by name a torch that lacks one. Going on without it could
give a wrong result.
"""

import pkgutil

import torch

from recurro.errors import UnsupportedError

#: By module, the paths of attributes in it.
NEEDED = {
    "torch": """_add_batch_dim _remove_batch_dim _assert_async _VF _is_functional_tensor
        amp._enter_autocast amp._exit_autocast _is_all_true Tensor._is_all_true
        Tensor._make_wrapper_subclass Tensor._is_zerotensor Tensor._version nn.Module._call_impl
        nn.RNNBase._update_flat_weights autograd._profiler_enabled autograd.forward_ad._current_level""",
    "torch._C": """_is_fwd_grad_enabled _is_any_autocast_enabled _set_grad_enabled _is_alias_of _has_storage
        DisableTorchFunction _EnableTorchFunction _disabled_torch_function_impl
        _is_torch_function_mode_enabled _push_on_torch_dispatch_stack _pop_torch_dispatch_stack
        _len_torch_dispatch_stack _get_graph_executor_optimize _set_graph_executor_optimize
        TensorBase _VariableFunctions _nn _special _get_tracing_state
        _AutoDispatchBelowAutograd _DisableFuncTorch _are_functorch_transforms_active
        _autograd._top_saved_tensors_default_hooks _get_cudnn_enabled _get_fp32_precision_getter
        _functions.DelayedError""",
    "torch._C._dynamo": """eval_frame.get_eval_frame_callback guards._empty_strided_cpu
        guards._empty_strided_cuda""",
    "torch._C._functorch": "maybe_current_level is_functorch_wrapped_tensor is_legacy_batchedtensor",
    "torch._decomp": "decomposition_table decompositions.one_layer_lstm",
    "torch._dispatch.python": "enable_python_dispatcher",
    "torch._dynamo": "config.patch config.allow_rnn exc.unimplemented",
    "torch._dynamo.backends.distributed": "DDPOptimizer.compile_fn",
    "torch._dynamo.backends.registry": "_BACKENDS",
    "torch._dynamo.comptime": "comptime",
    "torch._dynamo.guards": """install_guard _get_closure_vars
        GuardBuilder.add_python_lambda_leaf_guard_to_root""",
    "torch._dynamo.source": "AttrSource ConstantSource",
    "torch._dynamo.symbolic_convert": """tls compare_op_handlers InstructionTranslatorBase.maybe_has_backedge
        InstructionTranslatorBase.raise_loop_graph_break""",
    "torch._dynamo.variables": "ConstantVariable UserFunctionVariable.call_function builtin.BuiltinVariable",
    "torch._dynamo.variables.base": "AttributeMutationExisting ValueMutationExisting",
    "torch._dynamo.variables.builder": "VariableBuilder.wrap_module",
    "torch._functorch.autograd_function": "custom_function_call",
    "torch._dynamo.variables.misc": """AutogradFunctionVariable.call_apply
        AutogradFunctionVariable.var_getattr""",
    "torch._higher_order_ops.associative_scan": "associative_scan",
    "torch._higher_order_ops.scan": "scan",
    "torch._ops": "OpOverload OpOverloadPacket",
    "torch._subclasses.fake_tensor": "FakeTensor FakeTensorMode",
    "torch._subclasses.functional_tensor": "FunctionalTensor",
    "torch.autograd.function": "_SingleLevelFunction",
    "torch.fx.experimental._config": "patch",
    "torch.nn.modules.module": "_global_buffer_registration_hooks",
    "torch.nn.utils.parametrize": "_cache",
    "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes",
    "torch.utils._pytree": "tree_leaves tree_flatten tree_unflatten tree_map_only",
    # torch 2.16 no longer has TorchScript.
    "torch.jit": "_overload_method" if hasattr(torch.jit, "script") else "",
}

for _name in (f"{module}:{name}" for module, names in NEEDED.items() for name in names.split()):
    try:
        pkgutil.resolve_name(_name)
    except (ImportError, AttributeError):
        raise UnsupportedError(
            f"recurro.torch needs {_name.replace(':', '.')}, which torch {torch.__version__} lacks"
        ) from None

#: The classes of the tensors with which torch traces.
TRACED = (torch._subclasses.fake_tensor.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor)
#: Declares one signature of a method to TorchScript.
overload = torch.jit._overload_method if hasattr(torch.jit, "script") else lambda method: method


def is_in_forward_mode() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
