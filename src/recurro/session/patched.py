"""The session that a program gets under the patch: one of ONNX Runtime's, whose `run` is recurro's.

Its other methods are ONNX Runtime's own. They work on a native session, which is opened when one needs it.
"""

import copy
import fnmatch
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from recurro.api.model import with_own_draws
from recurro.errors import RecurroError, UnsupportedError
from recurro.printable import printable
from recurro.runtime.interrupts import Lock
from recurro.session import peer
from recurro.session.options import SessionOptions, threading_of
from recurro.session.providers import device_for, listed
from recurro.session.session import LOG, InferenceSession

#: The attributes of ONNX Runtime's sessions that do not depend on the model, so that a stub's will do.
_FROM_STUB = (
    "_enable_fallback",
    "_fallback_providers",
    "_provider_options",
    "_providers",
    "_read_config_from_model",
    "_sess_options",
    "_sess_options_initial",
)


def patched_init(original: Any, only: Sequence[str] | None) -> Callable[..., None]:
    """Makes an `__init__` for ONNX Runtime's class, which turns each session that it can into recurro's."""
    own_init = original.__init__

    def open_peer(*arguments: Any, **keywords: Any) -> Any:
        session = original.__new__(original)
        own_init(session, *arguments, **keywords)
        return session

    @functools.wraps(own_init)
    def init(self: Any, path_or_bytes: Any, *arguments: Any, **keywords: Any) -> None:
        try:
            if type(self) not in (original, patched):
                raise UnsupportedError(f"{type(self).__name__} derives from its session")
            _check_name(path_or_bytes, only)
            taken: Any = object.__new__(patched)
            PatchedSession._take(taken, open_peer, path_or_bytes, *arguments, **keywords)
        except Exception as error:  # noqa: BLE001 - Whatever stops recurro, ONNX Runtime may succeed.
            reason = _reason(error)
        else:
            return _become(self, taken)
        if type(self) is patched:
            _become(self, open_peer(path_or_bytes, *arguments, **keywords))
            vars(self).update(_is_handed_over=True, _peer_class=original)  # For a `run` that was kept.
        else:
            own_init(self, path_or_bytes, *arguments, **keywords)
        return _log_staying(path_or_bytes, reason)

    members = {name: _logged(original, name) for name in dir(original) if name.startswith("run_")}
    members |= {
        "__module__": __name__,
        "__init__": init,
        "_peer_class": original,
        "_peer_run": staticmethod(original.run),
    }
    patched = type(original.__name__, (PatchedSession, original, InferenceSession), members)
    return init


class PatchedSession:
    """The mix-in that gives one of ONNX Runtime's sessions recurro's `run`.

    It comes before ONNX Runtime's class among a session's bases, and recurro's class comes after.
    """

    _fallback, _keeps_contents = False, True

    def _take(
        self: Any,
        open_peer: Callable[..., Any],
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **keywords: Any,
    ) -> None:
        peer.check_options(sess_options)
        asked = listed(providers, provider_options)
        device = device_for(asked, peer.refuse_if_available)
        self._threading = threading_of(SessionOptions() if sess_options is None else sess_options)
        self._open(path_or_bytes, device)
        shared = self._shared
        contents, summary = shared.contents, shared.summary
        stub = peer.probe(
            lambda: open_peer(summary.stub, sess_options, providers, provider_options, **keywords),
            device,
            summary,
        )
        if shared.model.core.runner.is_random:
            self.model = with_own_draws(shared.model, peer.entropy(open_peer))
            self._core = self.model.core
        is_path = not isinstance(path_or_bytes, bytes)
        origin = {
            "_model_path": os.fspath(path_or_bytes) if is_path else None,
            "_model_bytes": None if is_path else path_or_bytes,
        }
        attributes = {name: getattr(stub, name) for name in _FROM_STUB} | origin
        # The program may delete or change the file, and so the peer opens what recurro read. External data
        # can only be read from its files, so then the peer cannot wait.
        reopen = functools.partial(
            open_peer,
            path_or_bytes if summary.locations else contents,
            stub._sess.session_options,  # It is a new copy each time.
            [(name, dict(asked.get(name, {}))) for name in stub.get_providers()],
            **keywords,
        )
        self._peer = _Peer(reopen, origin | {"_sess_options_initial": sess_options})
        if summary.locations:
            self._peer()
        ports = peer.ports_of(shared, stub, self._peer if summary.locations else reopen)
        self._inputs_meta, self._outputs_meta, self._overridable_initializers = ports
        vars(self).update(attributes, _model_meta=InferenceSession.get_modelmeta(self))
        self._on_peer = vars(stub).keys() - vars(self).keys()
        self._is_handed_over, self._logged = False, set[str]()
        self._heeds_run_options = bool(self._overridable_initializers) or summary.has_loop

    def run(self: Any, output_names: Any, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        """Whatever stops recurro, ONNX Runtime takes over, or else raises the error that is expected."""
        # A program that has put its own `run` on ONNX Runtime's class, as a mock does, expects it called.
        if self._is_handed_over or self._peer_class.run is not self._peer_run:
            return self._peer_class.run(self, output_names, input_feed, run_options)
        if run_options is not None and self._heeds_run_options:
            self._log_once("run options may stop its loops or replace its weights", "calls with run options")
            return self._peer_class.run(self, output_names, input_feed, run_options)
        try:
            outputs = InferenceSession.run(self, output_names, input_feed, run_options)
            if run_options is None or not run_options.terminate:
                return outputs
            reason = None
        except Exception as error:  # noqa: BLE001
            reason = _reason(error)
        outputs = self._peer_class.run(self, output_names, input_feed, run_options)
        if reason is not None:
            self._is_handed_over = True
            _log_staying(self._model_path, reason)
        return outputs

    def set_providers(self: Any, providers: Any = None, provider_options: Any = None) -> None:
        """Opens the model again, as ONNX Runtime does, and chooses anew between the two runtimes."""
        model, may_fall_back = self._model_path or self._model_bytes, self._enable_fallback
        self.__init__(model, self._sess_options_initial, providers, provider_options, enable_fallback=False)
        self._enable_fallback = may_fall_back

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_on_peer", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._peer(), name)

    def __delattr__(self, name: str) -> None:
        """Programs delete `_sess` to free a session's memory."""
        if name in self._on_peer:
            self._on_peer.remove(name)
            vars(self).setdefault(name)
        super().__delattr__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._peer(),)

    def _log_once(self, reason: str, calls: str) -> None:
        if calls not in self._logged:
            self._logged.add(calls)
            _log_staying(self._model_path, reason, f"the {calls} of ")


class _Peer:
    """Calling it gives ONNX Runtime's own session of the model, which is opened the first time."""

    def __init__(self, open_session: Callable[[], Any], attributes: Mapping[str, Any]) -> None:
        self._open, self._attributes = open_session, attributes
        self._session, self._lock = None, Lock()

    def __call__(self) -> Any:
        with self._lock:
            if self._session is None:
                vars(session := self._open()).update(self._attributes)
                self._session = session
            return self._session


def _logged(original: Any, name: str) -> Any:
    """Wraps one of ONNX Runtime's other ways to run a model, so that the log tells who runs it."""

    @functools.wraps(method := getattr(original, name))
    def call(self: PatchedSession, *arguments: Any, **keywords: Any) -> Any:
        self._log_once("recurro serves only run", f"{name} calls")
        return method(self, *arguments, **keywords)

    return call


def _become(session: Any, other: Any) -> None:
    """Gives a session the class and the state of another. What the program has put on it stays."""
    for name in vars(session).get("_own", ()):
        vars(session).pop(name, None)
    vars(session).update(vars(other), _own=tuple(vars(other)))
    session.__class__ = type(other)


def _check_name(model: Any, only: Sequence[str] | None) -> None:
    name = _file_name(model)
    if only is not None and not (name and any(fnmatch.fnmatch(name, pattern) for pattern in only)):
        raise UnsupportedError(f"its file name matches none of {list(only)}")


def _reason(error: Exception) -> str:
    """It was the patch that passed `fallback=False`, so the advice on that is left out."""
    return str(error).partition(". fallback=False")[0] if isinstance(error, RecurroError) else repr(error)


def _log_staying(model: Any, reason: str, part: str = "") -> None:
    what = f"{part}{_file_name(model) or 'a model'}"
    LOG.warning("%s", printable(f"recurro leaves {what} to ONNX Runtime: {reason}"))


def _file_name(model: Any) -> str | None:
    return Path(os.fsdecode(model)).name if isinstance(model, str | os.PathLike) else None
