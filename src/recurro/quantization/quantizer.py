"""Holds `recurro.quantize`, which checks its arguments, runs the job and measures what it gained."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import onnx

from recurro.api.arrays import require_flag
from recurro.errors import InputError, RecurroError, taking_memory
from recurro.frontends.onnx import import_model
from recurro.frontends.onnx.files import load, serialized
from recurro.passes.specialise import check_declared
from recurro.quantization import DEFAULT_MAX_ERROR
from recurro.quantization.calibration import calibration_of
from recurro.quantization.job import QuantizeJob
from recurro.quantization.preparing import prepared
from recurro.quantization.report import Report
from recurro.quantization.running import model_of
from recurro.quantization.speed import speed_of

Feeds = Mapping[str, Any]


@taking_memory
def quantize(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    calibration: Iterable[Feeds | Iterable[Feeds]] | None = None,
    *,
    precision: str = "int8",
    max_error: float = DEFAULT_MAX_ERROR,
    weights_only: bool = False,
    state: Mapping[str, str] | None = None,
    context: Mapping[str, int] | None = None,
    threads: int | None = None,
    verbose: bool = True,
) -> onnx.ModelProto:
    """Quantizes a model, and returns standard ONNX with int8 weights and uint8 activations.

    `calibration` holds feeds, or lists of feeds that are one recording each. The state of a stream model is
    carried from feed to feed; `state` and `context` are those of `Model.stream`. The layers that cost most
    accuracy stay in float, so that on these feeds no output's relative RMS error is above `max_error`.
    With no `calibration`, or with `weights_only`, activations stay in float. `verbose` prints the report,
    for which it also times the model before and after.
    """
    require_flag("verbose", verbose)
    result, report = quantized(
        model, calibration, precision, max_error, weights_only, state, context, threads, measured=verbose
    )
    if verbose:
        print(report)
    return result


def quantized(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    feeds: Any,
    precision: str,
    max_error: float,
    weights_only: bool,
    state: Mapping[str, str] | None,
    context: Mapping[str, int] | None,
    threads: int | None,
    measured: bool,
) -> tuple[onnx.ModelProto, Report]:
    """What `quantize` returns, and its report, which has sizes and speeds only if it is `measured`."""
    if precision != "int8":
        raise InputError(
            f"precision: expected 'int8', got {precision!r:.80}; fp16 and bf16 are chosen when compiling"
        )
    if isinstance(max_error, bool) or not isinstance(max_error, Real) or not max_error >= 0:
        raise InputError(f"max_error: expected a number from 0 up, got {max_error!r:.80}")
    require_flag("weights_only", weights_only)
    if feeds is None and (state is not None or context is not None):
        raise InputError("state and context say how to play the calibration feeds, but there are none")
    original = load(model)
    check_declared(source := import_model(original))
    judge = model_of(source, threads=threads)
    calibration = None if feeds is None else calibration_of(judge, feeds, state, context)
    # Warnings of the fallback would be given again for each model that is tried.
    with warnings.catch_warnings(action="ignore"):
        job = QuantizeJob(prepared(original), float(max_error), threads)
        result, report = (
            job.without_data() if calibration is None else job.calibrated(judge, calibration, weights_only)
        )
        if not measured:
            return result, report
        report = replace(report, bytes_before=_size(original), bytes=_size(result))
        try:
            if report.layers:
                after = model_of(import_model(result), threads=threads)
                report = replace(report, speed=speed_of(judge, after, calibration))
        except RecurroError as error:
            report = replace(report, not_timed=str(error))
    return result, report


def _size(model: onnx.ModelProto) -> int | None:
    return len(data) if (data := serialized(model)) else None
