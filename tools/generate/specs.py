"""Reads from an op's spec what its method and its reference entry share."""

import inspect
import json
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from recurro.ir.dtype import DType
from recurro.ops.composite import AttributeSpec, Composite
from tools.generate.flatc import SchemaError

#: Every method has these parameters, and `Graph` has these members of its own.
_PARAMETERS = {"self", "name", "compute_dtype", "outputs"}
_MEMBERS = {
    *("name", "io_dtype", "intermediate_dtype", "compute_dtype", "tensors", "nodes", "has_ragged_tensors"),
    *(
        "tensor",
        "constant",
        "output",
        "scan",
        "call",
        "validate",
        "to_bytes",
        "from_bytes",
        "schedules",
        "build",
    ),
}


def with_methods(specs: Mapping[str, Composite]) -> list[Composite]:
    """In the order of their names in the Graph API."""
    chosen = sorted((spec for spec in specs.values() if spec.method), key=lambda spec: spec.title)
    titles = [spec.title for spec in chosen]
    for spec in chosen:
        if spec.regions or spec.title in _MEMBERS or titles.count(spec.title) > 1:
            raise SchemaError(
                f"{spec.name} cannot be the method {spec.title}: give it another, or method=None"
            )
        for name in _PARAMETERS & {*spec.attributes, *(operand.name for operand in spec.operands)}:
            raise SchemaError(f"{spec.name} cannot have a parameter called {name}")
    return chosen


def annotation(attribute: AttributeSpec) -> str:
    return _hint(attribute.type) + " | None" * attribute.optional


def default(attribute: AttributeSpec) -> str:
    """As it follows a parameter's annotation."""
    return "" if attribute.required else f" = {literal(attribute.default)}"


def literal(value: Any) -> str:
    return json.dumps(str(value)) if isinstance(value, str | DType) else repr(value)


def summary(spec: Composite) -> str:
    """What it computes, as one paragraph."""
    text = " ".join((inspect.getdoc(spec.build) or "").split())
    return " ".join(filter(None, [spec.onnx and f"As ONNX's {spec.onnx}.", text]))


def results(spec: Composite) -> tuple[str, ...] | None:
    """The names of what its method returns, or None if the caller says how many."""
    assert spec.method is not None
    return (spec.method.results or ("y",)) if isinstance(spec.method.results, tuple) else None


def _hint(hint: Any) -> str:
    if get_origin(hint) is tuple:
        return f"Sequence[{_hint(get_args(hint)[0])}]"
    if get_origin(hint) is Literal:
        return f"Literal[{', '.join(map(literal, get_args(hint)))}]"
    return "DTypeLike" if hint is DType else hint.__name__ if hint in (bool, int, float, str) else "Array"
