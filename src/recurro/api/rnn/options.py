"""Checks the options of an `RNN`, and brings each into one form."""

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

from recurro.api.arrays import require_flag
from recurro.errors import InputError, ModelError
from recurro.frontends.layers import REVERSE, LayerConfig
from recurro.ir.dtype import DType
from recurro.ops.descriptors import dtype_of

MAX_UNITS, MAX_LAYERS = 1 << 20, 1024
_FLOATS = ("float32", "float16", "bfloat16", "float64")
#: The options that only some cells have.
_CELLS_WITH: Mapping[str, Collection[str]] = {
    "activation": ("rnn",),
    "linear_before_reset": ("gru", "augru"),
    "peepholes": ("lstm",),
    "projection_size": ("lstm",),
}


def checked_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Equal configurations come out equal."""
    options = dict(given)
    cell = _choice(given, "cell", ("rnn", "lstm", "gru", "augru"))
    _choice(given, "direction", REVERSE)
    if _choice(given, "stacking", ("merged", "towers")) == "towers" and len(REVERSE[given["direction"]]) == 1:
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
        named = {"activation": "tanh" if given["activation"] is None else given["activation"]}
        options["activation"] = _choice(named, "activation", ("tanh", "relu", "sigmoid"))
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
    return options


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
    )


def checked_size(name: str, given: Any, least: int, most: int) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or not least <= int(given) <= most:
        raise InputError(f"{name}: expected an int from {least} to {most:,}, got {given!r:.80}")
    return int(given)


def _choice(options: Mapping[str, Any], name: str, allowed: Collection[str]) -> Any:
    if not isinstance(options[name], str) or options[name] not in allowed:
        raise InputError(f"{name}: expected one of {list(allowed)}, got {options[name]!r:.80}")
    return options[name]


def _dtype(name: str, given: Any, allowed: Collection[str]) -> DType:
    try:
        dtype = dtype_of(given, name)
    except ModelError as error:
        raise InputError(str(error)) from None
    return DType(_choice({name: dtype.value}, name, allowed))


def _scales(given: Any, count: int) -> tuple[float, ...]:
    is_listed = isinstance(given, tuple | list) and len(given) == count
    if not (is_listed and all(isinstance(x, Real) and math.isfinite(x) for x in given)):
        raise InputError(
            f"test_scales: expected {count} finite numbers, one for each activation, got {given!r:.80}"
        )
    return tuple(map(float, given))
