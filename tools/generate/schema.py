"""Writes the ops' FlatBuffers tables, and the layouts that the reader and the writer follow.

The schema as it was last written is the record of what saved files may hold. Its ids are kept, what is new
takes the next ones, and a change of a spec that would alter the meaning of an old file is refused.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

from recurro.ir.dtype import Array, DType
from recurro.ops.composite import AttributeSpec, Composite
from tools.generate.flatc import Field, SchemaError, Table
from tools.generate.names import NOTICE

HEADER = f"""\
// {NOTICE}

include "common.fbs";

namespace recurro;

// The names of an op's operands and subgraphs, in the order in which a node holds them.
attribute "operands";
attribute "regions";
// An attribute that may be None, and is then left out. Every other is always written.
attribute "optional";
// The values that an attribute may take, in JSON.
attribute "one_of";
// In JSON, the value that an attribute has in files from before it was added.
attribute "absent";
"""
TYPES = {bool: "bool", int: "long", float: "double", str: "string", DType: "string", Array: "Array"}


def ops_schema(specs: Mapping[str, Composite], before: Mapping[str, Table]) -> str:
    known = [field.name for field in before["Op"].fields]
    for name in set(known) - specs.keys():
        raise SchemaError(f"saved files may hold the op {name}, so it must stay")
    names = [*known, *sorted(specs.keys() - set(known))]
    tables = [_table(specs[name], before.get(specs[name].attribute_class.__name__)) for name in names]
    fields = [
        f"  {name}: {specs[name].attribute_class.__name__} (id: {n});\n" for n, name in enumerate(names)
    ]
    choice = "/// Exactly one field is present. A union could not hold more than 255 ops.\n"
    return "\n".join([HEADER, *tables, "", f"{choice}table Op {{\n{''.join(fields)}}}\n"])


def layouts(tables: Mapping[str, Table]) -> str:
    lines = [
        '"""The fields of each table of the schemas, in the order of their ids: name, type and default.\n',
        f"A default of ... marks a field that is required.\n\n{NOTICE}\n" + '"""\n',
        "from typing import Any\n",
        "LAYOUTS: dict[str, tuple[tuple[str, str, Any], ...]] = {",
    ]
    for name, table in tables.items():
        fields = tuple((field.name, field.type, _default(field)) for field in table.fields)
        lines.append(f"    {name!r}: {fields!r},".replace("Ellipsis)", "...)"))
    return "\n".join([*lines, "}\n"])


def _default(field: Field) -> Any:
    return json.loads(field.notes["absent"]) if "absent" in field.notes else field.default


def _table(spec: Composite, before: Table | None) -> str:
    operands = [x.name + ("*" if x.variadic else "?" if x.optional else "") for x in spec.operands]
    old = {field.name: field for field in before.fields} if before else {}
    for fault in _breaks(spec, operands, before) if before else ():
        raise SchemaError(f"this change of {spec.name} would break saved files: {fault}")
    lines = []
    for number, name in enumerate(dict.fromkeys([*old, *spec.attributes])):
        attribute, notes = spec.attributes[name], [f"id: {number}"]
        if attribute.optional:
            notes.append("optional")
        if options := _options(attribute):
            notes.append(f"one_of: {json.dumps(json.dumps(options))}")
        if name in old and "absent" in old[name].notes:
            notes.append(f"absent: {json.dumps(old[name].notes['absent'])}")
        elif before and name not in old and not attribute.optional:
            notes.append(f"absent: {json.dumps(json.dumps(attribute.default, default=str))}")
        type = _type(attribute.type)
        null = " = null" if type in ("bool", "long", "double") else ""
        lines.append(f"\n  {name}: {type}{null} ({', '.join(notes)});")
    regions = f', regions: "{" ".join(spec.regions)}"' if spec.regions else ""
    body = "".join(lines) + "\n" * bool(lines)
    return f'table {spec.attribute_class.__name__} (operands: "{" ".join(operands)}"{regions}) {{{body}}}'


def _breaks(spec: Composite, operands: list[str], before: Table) -> Iterator[str]:
    earlier = before.notes["operands"].split()
    kept = len(operands) >= len(earlier) and all(
        now in (then, f"{then}?") for then, now in zip(earlier, operands, strict=False)
    )
    if not kept or not all(name[-1] in "?*" for name in operands[len(earlier) :]):
        yield f"its operands were ({', '.join(earlier)}), and only optional ones may follow those"
    if tuple(before.notes.get("regions", "").split()) != spec.regions:
        yield "its subgraphs must keep their names and order"
    for field in before.fields:
        attribute = spec.attributes.get(field.name)
        if attribute is None or _type(attribute.type) != field.type:
            yield f"it must keep the attribute {field.name}, of type {field.type}"
        elif "optional" in field.notes and not attribute.optional:
            yield f"{field.name} must still take None"
        elif "absent" in field.notes and attribute.optional:
            yield f"{field.name} cannot come to take None, which would be read as {field.notes['absent']}"
        elif (options := _options(attribute)) and not (
            "one_of" in field.notes and set(json.loads(field.notes["one_of"])) <= set(options)
        ):
            yield f"{field.name} must still take every value that it took"
    for name in spec.attributes.keys() - {field.name for field in before.fields}:
        attribute = spec.attributes[name]
        if attribute.required or (attribute.optional and attribute.default is not None):
            yield f"the new attribute {name} needs a default that keeps the old meaning (None, if optional)"


def _type(hint: Any) -> str:
    if get_origin(hint) is tuple:
        return f"[{_type(get_args(hint)[0])}]"
    return TYPES[type(get_args(hint)[0]) if get_origin(hint) is Literal else hint]


def _options(attribute: AttributeSpec) -> tuple[Any, ...]:
    return get_args(attribute.type) if get_origin(attribute.type) is Literal else ()
