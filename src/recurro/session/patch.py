"""Hands recurro the sessions of programs that import onnxruntime themselves."""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType

from recurro.errors import InputError
from recurro.session import descriptions, options, providers
from recurro.session.patched import patched_init
from recurro.session.session import InferenceSession, set_default_logger_severity

_NAME = "onnxruntime"
#: What closing it undoes is the patch that is in force.
_in_force = contextlib.ExitStack()


def patch_onnxruntime(only: Sequence[str] | None = None) -> contextlib.ExitStack:
    """Makes recurro run the sessions that `onnxruntime.InferenceSession` opens from now on.

    `only` holds shell patterns for a model's file name. A model that matches none, or that recurro cannot
    compile whole, stays with ONNX Runtime, and one log line says so. A second patch replaces the first. The
    result's `close()` undoes the patch, as does the end of a `with` block.
    """
    global _in_force
    if only is not None and not (isinstance(only, list | tuple) and all(isinstance(x, str) for x in only)):
        raise InputError(f"only: expected a list of patterns such as ['silero*'], got {only!r:.80}")
    _in_force.close()
    _in_force = patch = contextlib.ExitStack()
    if sys.modules.get(_NAME) is None and importlib.util.find_spec(_NAME) is None:
        sys.modules[_NAME] = _stand_in()
        patch.callback(sys.modules.pop, _NAME, None)
        return patch
    # The class stays the same object, so every name for it, and every test of a type, is as it was.
    original = importlib.import_module(_NAME).InferenceSession
    patch.callback(setattr, original, "__init__", original.__init__)
    original.__init__ = patched_init(original, only and tuple(only))
    return patch


def _stand_in() -> ModuleType:
    """What `import onnxruntime` gives where it is not installed."""
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(_NAME, None))
    members = (
        InferenceSession,
        set_default_logger_severity,
        descriptions.ModelMetadata,
        descriptions.NodeArg,
        options.ExecutionMode,
        options.ExecutionOrder,
        options.GraphOptimizationLevel,
        options.RunOptions,
        options.SessionOptions,
        providers.get_available_providers,
        providers.get_device,
    )
    vars(module).update({member.__name__: member for member in members})
    return module
