"""Writes the reference page of ONNX's ops, with the way that each takes on each engine."""

from collections.abc import Iterable, Mapping

import onnx.defs

from recurro.frontends.onnx.functions import has_body
from recurro.frontends.onnx.net import ALLOWED
from recurro.frontends.onnx.versions import NEWEST_OPSET, Draft, upgrade
from recurro.ops.composite import Composite
from tools.generate.names import NOTICE

HEADER = f"""\
<!-- {NOTICE} -->

# Ops per engine

The ops of ONNX up to opset {NEWEST_OPSET}, and of ONNX Runtime, that recurro runs.
Any other is refused by name.
The `cpu` and `cuda` engines share one lowering, so they take the same ops. `reference` runs the same
primitives in NumPy. [Operators](operators.md) has the dtypes and the limits, and
`recurro explain --unsupported` answers for one model.

| way | meaning |
| --- | --- |
| builder | it expands into primitives, which become fused kernels |
| builder, sized | the same; but a size that depends on the data is read on the host, between segments |
| function body | ONNX's definition of it is expanded and compiled |
| safety net | no engine takes it: it runs on the host, through `onnx.reference` |

| op | on `cpu`, `cuda` and `reference` | attributes that the builder takes |
| --- | --- | --- |
"""
FOOTER = """
These ops with builders also run in the safety net, for strings, 8-bit floats and narrower numbers, or by a
placement: {}.
"""


def engines_page(specs: Mapping[str, Composite]) -> str:
    built = {spec.onnx: spec for spec in specs.values() if spec.onnx and not spec.before}
    rows = {name: _built(spec) for name, spec in built.items()}
    for name, schema in _standard_ops().items():
        upgrade(draft := Draft(name, [], {}), NEWEST_OPSET)
        if draft.op != name:
            rows[name] = f"as {draft.op} |"
        elif has_body(schema):
            rows.setdefault(name, "function body |")
    for name in ALLOWED:
        rows.setdefault(name, "safety net |")
    ordered = sorted(rows, key=lambda name: ("." in name, name.lower()))
    both = FOOTER.format(", ".join(name for name in ordered if name in ALLOWED and name in built))
    return HEADER + "".join(f"| {name} | {rows[name]} |\n" for name in ordered) + both


def _standard_ops() -> dict[str, onnx.defs.OpSchema]:
    """The newest form of each."""
    schemas = sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version)
    return {f"{x.domain}.{x.name}".lstrip("."): x for x in schemas if x.since_version <= NEWEST_OPSET}


def _built(spec: Composite) -> str:
    way = "builder" + ", sized" * bool(spec.sized_by)
    return f"{way} | {_listed([*spec.attributes, *spec.regions])}".rstrip()


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
