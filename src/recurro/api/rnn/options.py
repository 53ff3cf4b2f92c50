"""Checks the options of an `RNN`, and brings each into one form."""

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from recurro.api.arrays import require_flag
from recurro.engines.cpu.machine.target import host_target
from recurro.errors import InputError, ModelError
from recurro.frontends.layers import REVERSE, Int8, LayerConfig
from recurro.ir.dtype import DType
from recurro.ops.descriptors import dtype_of
from recurro.ops.scaled import MAX_BYTE_DEPTH

MAX_UNITS, MAX_LAYERS = 1 << 20, 1024
NO_INT8_TRAINING = "an int8 layer cannot be trained: train in floats, and pack the result"
#: The types of the initial h, x, the final h and y.
_INT8 = ("u8u8u8f32", "f32u8f32f32", "u8u8u8u8", "f32u8f32u8")
_FLOATS = ("float32", "float16", "bfloat16", "float64")
#: The options that only some cells have.
_CELLS_WITH: Mapping[str, Collection[str]] = {
    "activation": ("rnn",),
    "linear_before_reset": ("gru", "augru"),
    "peepholes": ("lstm",),
    "projection_size": ("lstm",),
}


def checked_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the options and fills in their defaults, so that equal configurations compare equal."""
    options = dict(given)
    cell = _choice("cell", given["cell"], ("rnn", "lstm", "gru", "augru"))
    _choice("direction", given["direction"], REVERSE)
    if (
        _choice("stacking", given["stacking"], ("merged", "towers")) == "towers"
        and len(REVERSE[given["direction"]]) == 1
    ):
        raise InputError(f"stacking: towers need two directions, got direction {given['direction']!r}")
    for name in ("input_size", "hidden_size"):
        options[name] = checked_size(name, given[name], 1, MAX_UNITS)
    options["layers"] = checked_size("layers", given["layers"], 1, MAX_LAYERS)
    options["projection_size"] = checked_size("projection_size", given["projection_size"], 0, MAX_UNITS)
    for name in ("peepholes", "bias", "recompute_gates", "deterministic"):
        require_flag(name, given[name])
    for name, cells in _CELLS_WITH.items():
        if cell not in cells and (given[name] or (name == "linear_before_reset" and given[name] is not None)):
            raise InputError(f"{name}: it applies to the cell {' or '.join(cells)}, not to {cell}")
    if cell == "rnn":
        options["activation"] = _choice(
            "activation", _or(given["activation"], "tanh"), ("tanh", "relu", "sigmoid")
        )
    if cell in _CELLS_WITH["linear_before_reset"]:
        if given["linear_before_reset"] is None:
            options["linear_before_reset"] = cell == "gru"
        require_flag("linear_before_reset", options["linear_before_reset"])

    data = _dtype("dtype", given["dtype"], _FLOATS)
    options["dtype"] = data.value
    for name in ("bias_dtype", "cell_dtype", "gradient_dtype"):
        allowed = dict.fromkeys((data.value, data.computed_as.value))
        options[name] = data.value if given[name] is None else _dtype(name, given[name], allowed).value
    if given["test_scales"] is not None:
        options["test_scales"] = _scales(given["test_scales"], len(LayerConfig(cell, 1, 1).activations))
    return options | _int8_options(options)


def layer_config(options: Mapping[str, Any]) -> LayerConfig:
    shared = ("cell", "input_size", "hidden_size", "layers", "direction", "stacking", "peepholes", "bias")
    return LayerConfig(
        **{name: options[name] for name in (*shared, "projection_size")},
        activation=options["activation"] or "tanh",
        linear_before_reset=bool(options["linear_before_reset"]),
        test_scales=options["test_scales"] or (),
        dtype=DType(options["dtype"]),
        bias_dtype=DType(options["bias_dtype"]),
        cell_dtype=DType(options["cell_dtype"]),
        int8=_int8(options),
    )


def _int8_options(given: Mapping[str, Any]) -> dict[str, Any]:
    if given["int8"] is None:
        for name in ("data_scale", "data_shift", "weight_scales"):
            if given[name] is not None:
                raise InputError(f"{name}: it applies only with int8=, which is one of {list(_INT8)}")
        return {}
    _choice("int8", given["int8"], _INT8)
    if given["cell"] not in ("lstm", "gru"):
        raise InputError(f"int8: it applies to the cell lstm or gru, not to {given['cell']}")
    if given["dtype"] != "float32":
        raise InputError(f"dtype: expected float32 beside int8, got {given['dtype']}")
    if given["recompute_gates"]:
        raise InputError(f"recompute_gates: {NO_INT8_TRAINING}")
    config = LayerConfig(given["cell"], 1, given["hidden_size"])
    width = max(given["input_size"], given["hidden_size"] * (1 + (given["direction"] == "bi_concat")))
    if max(width, given["projection_size"] * 2) > MAX_BYTE_DEPTH:
        raise InputError(f"int8: sums of more than {MAX_BYTE_DEPTH:,} products of bytes may not fit 32 bits")
    return {
        "data_scale": _scale("data_scale", given["data_scale"]),
        "data_shift": checked_size("data_shift", _or(given["data_shift"], 128), 0, 255),
        "weight_scales": _weight_scales(
            _or(given["weight_scales"], "channel"), config.shapes(0)["bias_ih"][0]
        ),
    }


def _or(given: Any, default: Any) -> Any:
    return default if given is None else given


def _scale(name: str, given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, Real) or not 1e-15 <= float(given) <= 1e15:
        raise InputError(f"{name}: expected a number from 1e-15 to 1e15, got {given!r:.80}")
    return float(np.float32(float(given)))


def _weight_scales(given: Any, count: int) -> str | tuple[float, ...]:
    if isinstance(given, str):
        return str(_choice("weight_scales", given, ("channel", "tensor")))
    scales = np.asarray(given, object).ravel()
    if len(scales) not in (1, count):
        raise InputError(
            f"weight_scales: expected 1 scale, or {count}, one for each gate and channel; got {len(scales)}"
        )
    return tuple(_scale("weight_scales", x) for x in scales)


def _int8(options: Mapping[str, Any]) -> Int8 | None:
    if (form := options["int8"]) is None:
        return None
    signed = options["device"] != "cpu" or host_target().integers.bytes is DType.I8
    scale, shift, scales = (options[name] for name in ("data_scale", "data_shift", "weight_scales"))
    return Int8(scale, shift, scales, signed, form.startswith("u8"), form.endswith("u8"))


def checked_size(name: str, given: Any, least: int, most: int) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or not least <= int(given) <= most:
        raise InputError(f"{name}: expected an int from {least} to {most:,}, got {given!r:.80}")
    return int(given)


def _choice(name: str, given: Any, allowed: Collection[str]) -> Any:
    if not isinstance(given, str) or given not in allowed:
        raise InputError(f"{name}: expected one of {list(allowed)}, got {given!r:.80}")
    return given


def _dtype(name: str, given: Any, allowed: Collection[str]) -> DType:
    try:
        dtype = dtype_of(given, name)
    except ModelError:
        raise InputError(f"{name}: expected one of {list(allowed)}, got {given!r:.80}") from None
    return DType(_choice(name, dtype.value, allowed))


def _scales(given: Any, count: int) -> tuple[float, ...]:
    given = given.tolist() if isinstance(given, np.ndarray) else given
    is_listed = isinstance(given, tuple | list) and len(given) == count
    if not (is_listed and all(isinstance(x, Real) and math.isfinite(x) for x in given)):
        raise InputError(
            f"test_scales: expected {count} finite numbers, one for each activation, got {given!r:.80}"
        )
    return tuple(map(float, given))
