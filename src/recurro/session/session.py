"""A model behind ONNX Runtime's calling convention."""

import contextlib
import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recurro.api.arrays import check_names, require_dict
from recurro.api.model import Model, with_own_draws
from recurro.compiler.options import Options
from recurro.errors import InputError, RecurroError, out_of_memory
from recurro.ir.source import TensorInfo
from recurro.session.descriptions import ModelMetadata, NodeArg, node_arg
from recurro.session.options import SessionOptions, not_offered, threading_of, warn_of_unwritten_files
from recurro.session.providers import CPU, CUDA, Providers, device_for, listed
from recurro.session.sharing import shared_model

LOG = logging.getLogger("recurro")
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
_TUNING = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_BUFFERS = "session.model.run takes GPU arrays, and buffers to fill as out="


class InferenceSession:
    """A replacement for `onnxruntime.InferenceSession`, with the same arguments.

    Sessions of one file share their code and weights. The attribute `model` is the `Model` that the session
    runs, and gives access to `explain` and `stream`.
    """

    #: Whether a node that no engine takes may run through `onnx.reference`.
    _fallback = True
    #: Whether the model's bytes stay in memory.
    _keeps_contents = False

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **tuning: Any,
    ) -> None:
        if unknown := sorted(tuning.keys() - _TUNING):
            warnings.warn(f"InferenceSession ignores {unknown}, as ONNX Runtime does", stacklevel=2)
        self._options = SessionOptions() if sess_options is None else sess_options
        self._threading = threading_of(self._options)
        self._open(path_or_bytes, device_for(listed(providers, provider_options)))
        warn_of_unwritten_files(self._options)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Runs the model, and returns the outputs that are named, or all of them if none is."""
        if run_options is not None and run_options.terminate:
            raise InputError("run_options: terminate is set")
        try:
            outputs = self._core.short_way(input_feed) or self._run(self._as_arrays(input_feed))
        except MemoryError as error:
            raise out_of_memory(error) from None
        try:
            return [outputs[name] for name in output_names or self._output_names]
        except (KeyError, TypeError):
            if isinstance(output_names, list | tuple):
                check_names("output_names", output_names, "outputs", self._output_names)
            raise InputError(f"output_names: expected a list or None, got {output_names!r:.80}") from None

    def get_inputs(self) -> list[NodeArg]:
        return list(map(node_arg, self._core.declared.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(node_arg, self._core.declared.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        stored = self._core.source.defaults if self._core.declared.defaults else {}
        return [node_arg(TensorInfo(name, x.dtype, x.shape)) for name, x in stored.items()]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(dict(self._core.declared.metadata), **self._shared.summary.header)

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        kind, _, index = self._device.partition(":")
        return {CUDA: {"device_id": index}, CPU: {}} if kind == "cuda" else {CPU: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        self._open(self._file, device_for(listed(providers, provider_options)))

    def disable_fallback(self) -> None:
        """Does nothing, because a session never changes its provider after a failure."""

    enable_fallback = disable_fallback

    io_binding = not_offered("io_binding", _BUFFERS)
    run_with_iobinding = not_offered("run_with_iobinding", _BUFFERS)
    run_with_ort_values = not_offered("run_with_ort_values", _BUFFERS)
    run_async = not_offered("run_async", "run releases the GIL, so a thread pool does the same")
    end_profiling = not_offered("end_profiling", "`recurro bench --profile` times each kernel")

    def _open(self, model: Any, device: str) -> None:
        file = Path(os.fsdecode(model)).absolute() if isinstance(model, str | os.PathLike) else model
        threads, spinning = self._threading
        options = Options(device, threads, None, {}, (), self._fallback, spinning=spinning)
        self._shared = shared_model(file, options, with_contents=self._keeps_contents)
        # A program may put something else in `model`, so the session works on the core.
        self.model: Model = with_own_draws(self._shared.model)
        self._file, self._device, self._core = file, device, self.model.core
        self._output_names = [info.name for info in self._core.declared.outputs]
        self._takes_any_ranks = True

    def _run(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """ONNX Runtime takes an array of one element for a scalar, and its dims may reach the outputs."""
        scalars = {
            info.name: x.reshape(())
            for info in self._core.declared.inputs
            if info.shape == ()
            and isinstance(x := arrays.get(info.name), np.ndarray)
            and x.ndim
            and x.size == 1
        }
        if scalars and self._takes_any_ranks:
            with contextlib.suppress(RecurroError):
                # A session has one sequence of random numbers.
                return self._shared.with_any_ranks.with_keys(self._core.keys).run(arrays)
        outputs = self._core.run({**arrays, **scalars})
        if scalars:  # An op wants a true scalar, as ONNX says it may.
            self._takes_any_ranks = False
        return outputs

    def _as_arrays(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        """ONNX Runtime also takes nested lists, and its own `OrtValue`."""
        require_dict("input_feed", feeds)
        arrays = {name: x.numpy() if type(x).__name__ == "OrtValue" else x for name, x in feeds.items()}
        for info in self._core.declared.inputs:
            if isinstance(arrays.get(info.name), list) and not info.sequence:
                try:
                    arrays[info.name] = np.array(arrays[info.name], info.dtype)
                except (ValueError, TypeError, OverflowError) as error:
                    raise InputError(
                        f"input {info.name!r} is not an array of {info.dtype}: {error}"
                    ) from None
        return arrays


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the logger `recurro`, from 0 for everything to 4 for fatal errors."""
    if severity not in range(len(_LEVELS)):
        raise InputError(f"severity: expected 0 to {len(_LEVELS) - 1}, got {severity!r:.80}")
    LOG.setLevel(_LEVELS[severity])
