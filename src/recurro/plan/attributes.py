"""Packs and unpacks an op and its attributes, as its spec describes them.

Every attribute is written out, so a file keeps its meaning when a default changes.
"""

from collections.abc import Mapping
from typing import Any

from recurro.errors import ModelError, PlanError
from recurro.ir.dtype import Array, DType
from recurro.ops import composites as _registers_the_builders  # noqa: F401
from recurro.ops.composite import COMPOSITES, AttributeSpec, Composite
from recurro.plan.container import Container, SectionWriter
from recurro.plan.tables import Record
from recurro.plan.tensors import pack_array, unpack_array


def pack_op(writer: SectionWriter, op: str, attributes: Mapping[str, Any]) -> Record:
    """The table `Op`."""
    fields = {}
    for name, spec in COMPOSITES[op].attributes.items():
        value = attributes.get(name, spec.default)
        if value is not None:
            is_array = spec.type == Array
            fields[name] = (
                pack_array(writer, value) if is_array else str(value) if spec.type is DType else value
            )
    return {op: fields}


def unpack_op(record: Record, container: Container) -> tuple[Composite, dict[str, Any]]:
    """Only the attributes that differ from today's defaults come back, as from a front end."""
    if len(record) != 1:
        raise PlanError(f"it is malformed: a node has {len(record)} ops")
    ((op, fields),) = record.items()
    composite = COMPOSITES[op]
    try:
        values = {
            name: _value(spec, fields.get(name), container) for name, spec in composite.attributes.items()
        }
    except ModelError as error:
        raise PlanError(f"it is malformed: in a {op} node, {error}") from None
    return composite, {name: x for name, x in values.items() if not composite.attributes[name].is_default(x)}


def _value(spec: AttributeSpec, stored: Any, container: Container) -> Any:
    if stored is None:
        if not spec.optional:
            raise ModelError(f"the attribute {spec.name} is missing")
        return None
    if spec.type is DType:
        stored = next((dtype for dtype in DType if dtype.value == stored), stored)
    return spec.convert(unpack_array(stored, container) if spec.type == Array else stored)
