"""Writes the reference page of ONNX's ops, with the way that each takes on each engine."""

from collections.abc import Iterable, Mapping

import onnx.defs

from recurro.frontends.onnx.fallback_ops import ALLOWED
from recurro.frontends.onnx.functions import has_body
from recurro.frontends.onnx.versions import NEWEST_OPSET, Draft, upgrade
from recurro.ops.composite import Composite
from tools.generate.names import NOTICE

HEADER = f"""\
<!-- {NOTICE} -->

# Ops per engine

This page lists every op that recurro runs: those of ONNX up to opset {NEWEST_OPSET}, and some of
ONNX Runtime's own. An op that is not listed is refused with an error that names it. The `cpu`, `cuda` and
`reference` engines all take the same ops. [Operators](operators.md) has the dtypes and the limits. To check
one model, run `recurro explain model.onnx --unsupported`.

| way | meaning |
| --- | --- |
| builder | recurro expands the op into primitive ops, which are fused into kernels. |
| builder, sized | The same, but a size that depends on the data starts a new [segment](api.md#segments). |
| function body | ONNX defines the op in terms of others, and recurro compiles that definition. |
| as another op | The op is an older form of that one, and is converted to it. |
| fallback | The op is not compiled. It runs on the host, in [the fallback](api.md#the-fallback). |

| op | on `cpu`, `cuda` and `reference` | attributes that the builder takes |
| --- | --- | --- |
"""
FOOTER = """
Some ops that have a builder can also run in the fallback. They do so for strings, 8-bit floats and narrower
numbers, or when a placement sends them there. They are: {}.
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
        rows.setdefault(name, "fallback |")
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
