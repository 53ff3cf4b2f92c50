"""Writes the reference page of the Graph API's ops."""

from collections.abc import Mapping

from recurro.ops.composite import Composite
from tools.generate.names import NOTICE
from tools.generate.specs import annotation, default, results, summary, with_methods

HEADER = f"""\
<!-- {NOTICE} -->

# The ops of the Graph API

Each op on this page is a method of [`recurro.Graph`](graph-api.md), which adds a node and returns its result.
Pass the operands by position and the attributes by keyword, as in `g.arg_max(x, axis=1)`. An operand in
brackets may be left out, or be `None`. Every method also takes `name=` and `compute_dtype=`.

| method | attributes | computes |
| --- | --- | --- |
"""


def reference_page(specs: Mapping[str, Composite]) -> str:
    return HEADER + "".join(map(_row, with_methods(specs)))


def _row(spec: Composite) -> str:
    assert spec.method is not None
    operands = (
        f"*{x.name}" if x.variadic else f"[{x.name}]" if x.optional else x.name for x in spec.given_operands
    )
    attributes = [f"`{x.name}: {annotation(x)}{default(x)}`" for x in spec.attributes.values()]
    names, notes = results(spec), [summary(spec)]
    if names is None:
        attributes.insert(0, "`outputs: int`")
        notes.append("Gives a tuple of `outputs` tensors.")
    elif len(names) > 1:
        notes.append(f"Gives `({', '.join(names)})`.")
    notes += ["The graph's default dtypes do not apply."] * spec.method.own_dtype
    notes += [f"Strides follow `{spec.method.strides_like}`."] * bool(spec.method.strides_like)
    cells = (f"`{spec.title}({', '.join(operands)})`", "<br>".join(attributes), " ".join(notes).strip())
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"
