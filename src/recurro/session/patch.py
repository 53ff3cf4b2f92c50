"""Hands recurro the sessions of programs that import onnxruntime themselves."""

import contextlib
import fnmatch
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from recurro.errors import InputError, ModelError, UnsupportedError
from recurro.printable import printable
from recurro.session import descriptions, options, providers
from recurro.session.session import LOG, InferenceSession, set_default_logger_severity

_NAME = "onnxruntime"
#: What closing it undoes is the patch that is in force.
_in_force = contextlib.ExitStack()
#: What recurro refuses with these, ONNX Runtime may take.
_REFUSALS = (InputError, ModelError, UnsupportedError)


def patch_onnxruntime(only: Sequence[str] | None = None) -> contextlib.ExitStack:
    """From now on, `onnxruntime.InferenceSession` opens recurro's sessions.

    `only` holds shell patterns for a model's file name. A model that matches none, or that no engine takes
    whole, stays ONNX Runtime's, with one log line. A second patch replaces the first. The result's `close()`
    undoes the patch, as does the end of a `with` block.
    """
    global _in_force
    if only is not None and not (isinstance(only, list | tuple) and all(isinstance(x, str) for x in only)):
        raise InputError(f"only: expected a list of patterns such as ['silero*'], got {only!r:.80}")
    _in_force.close()
    _in_force = patch = contextlib.ExitStack()
    if importlib.util.find_spec(_NAME) is None:
        sys.modules[_NAME] = _stand_in()
        patch.callback(sys.modules.pop, _NAME, None)
        return patch
    peer = importlib.import_module(_NAME)
    classes = {
        "InferenceSession": _dispatcher(peer.InferenceSession, only and tuple(only)),
        "SessionOptions": _watched(peer.SessionOptions),
    }
    for name, patched in classes.items():
        original = getattr(peer, name)
        _rebind(name, original, patched)
        patch.callback(_rebind, name, patched, original)
    return patch


class PatchedSession(InferenceSession):
    """At a call that recurro refuses, ONNX Runtime takes over, or else raises the error that is expected."""

    _fallback = False

    def __init__(self, open_peer: Callable[[], Any], *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._peer, self._is_handed_over = functools.cache(open_peer), False

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        if self._is_handed_over:
            return list(self._peer().run(output_names, input_feed, run_options))
        try:
            return InferenceSession.run(self, output_names, input_feed, run_options)
        except _REFUSALS as error:
            outputs = list(self._peer().run(output_names, input_feed, run_options))
            self._is_handed_over = True
            _log_staying(self._file, str(error))
            return outputs


def _dispatcher(original: Any, only: Sequence[str] | None) -> type:
    """A class that programs can call, test with `isinstance` and derive from, as they do the original."""

    class Either(type):
        def __instancecheck__(cls, instance: object) -> bool:
            is_session = cls is Dispatcher and isinstance(instance, original | PatchedSession)
            return is_session or super().__instancecheck__(instance)

        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            if cls is Dispatcher:
                return opened(*arguments, **keywords)
            session = super().__call__(*arguments, **keywords)
            _log_staying(getattr(session, "_model_path", None), f"{cls.__name__} derives from its session")
            return session

    class Dispatcher(original, metaclass=Either):  # type: ignore[misc]
        pass

    def opened(path_or_bytes: Any, sess_options: Any = None, *arguments: Any, **keywords: Any) -> Any:
        open_peer = functools.partial(original, path_or_bytes, sess_options, *arguments, **keywords)
        reason = _reason_to_stay(path_or_bytes, sess_options, only)
        if reason is None:
            try:
                return PatchedSession(open_peer, path_or_bytes, sess_options, *arguments, **keywords)
            except _REFUSALS as error:
                reason = str(error)
        _log_staying(path_or_bytes, reason)
        return open_peer()

    return Dispatcher


def _watched(original: Any) -> type:
    """ONNX Runtime's options do not tell which of their methods were called. These do."""

    def noted(name: str) -> Callable[..., Any]:
        def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
            self.changed_by = name
            return getattr(original, name)(self, *arguments, **keywords)

        return call

    methods = {name: noted(name) for name in options.CHANGING_METHODS if hasattr(original, name)}
    return type(original)(original.__name__, (original,), methods)  # type: ignore[no-any-return]


def _reason_to_stay(model: Any, sess_options: Any, only: Sequence[str] | None) -> str | None:
    name = _file_name(model)
    if only is not None and not (name and any(fnmatch.fnmatch(name, pattern) for pattern in only)):
        return f"its file name matches none of {list(only)}"
    writing = (option for option in options.WRITING_OPTIONS if getattr(sess_options, option, None))
    used = getattr(sess_options, "changed_by", None) or next(writing, None)
    return used and f"its options use {used}"


def _log_staying(model: Any, reason: str) -> None:
    LOG.warning("%s", printable(f"recurro leaves {_file_name(model) or 'a model'} to ONNX Runtime: {reason}"))


def _file_name(model: Any) -> str | None:
    return Path(os.fsdecode(model)).name if isinstance(model, str | os.PathLike) else None


def _rebind(name: str, old: object, new: object) -> None:
    """Also in modules that have run `from onnxruntime import InferenceSession`, but for its own."""
    for module_name, module in list(sys.modules.items()):
        is_inside = module_name.startswith(f"{_NAME}.")
        if type(module) is ModuleType and not is_inside and vars(module).get(name) is old:
            setattr(module, name, new)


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
