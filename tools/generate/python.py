"""Writes the ops' attribute classes, and their methods of `Graph`."""

import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path

from recurro.ops.composite import Composite
from recurro.ops.descriptors import SCAN
from tools.generate.names import NOTICE, attribute_class
from tools.generate.specs import annotation, default, results, summary, with_methods

_IMPORTS = """
from collections.abc import Sequence
{}from typing import Literal

from numpy.typing import DTypeLike

"""


def attribute_classes(specs: Mapping[str, Composite]) -> str:
    chosen = [spec for spec in (*with_methods(specs), specs[SCAN]) if spec.attributes]
    parts = [
        f'"""The attributes of each op of the Graph API that has any.\n\n{NOTICE}\n"""',
        _IMPORTS.format("from dataclasses import dataclass\n") + "from recurro.ir.dtype import Array\n",
    ]
    for spec in chosen:
        fields = "".join(f"    {x.name}: {annotation(x)}{default(x)}\n" for x in spec.attributes.values())
        parts.append(f"@dataclass(frozen=True, kw_only=True)\nclass {attribute_class(spec.name)}:\n{fields}")
    table = "".join(f'"{spec.name}": {attribute_class(spec.name)},' for spec in chosen)
    return "\n".join([*parts, f"ATTRIBUTE_CLASSES: dict[str, type] = {{{table}}}"])


def methods(specs: Mapping[str, Composite]) -> str:
    imports = (
        "from recurro.api.graph.recording import NodeRecorder, Operand\n"
        "from recurro.ir.dtype import Array\n"
        "from recurro.ops import attribute_classes as classes\n"
        "from recurro.ops.descriptors import Descriptor\n"
    )
    head = f'"""The method of `Graph` for each op.\n\n{NOTICE}\n"""\n{_IMPORTS.format("")}{imports}'
    return "\n".join([head, "class OpMethods(NodeRecorder):", *map(_method, with_methods(specs))])


def formatted(path: Path, text: str) -> str:
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(path)]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def _method(spec: Composite) -> str:
    operands, names = spec.given_operands, results(spec)
    parameters = [
        f"*{x.name}: Operand" if x.variadic else f"{x.name}: Operand" + " | None = None" * x.optional
        for x in operands
    ]
    parameters += ["*"] * (not any(x.variadic for x in operands))
    parameters += ["outputs: int"] * (names is None)
    parameters += (f"{x.name}: {annotation(x)}{default(x)}" for x in spec.attributes.values())
    parameters += ("name: str | None = None", "compute_dtype: DTypeLike | None = None")
    given = ", ".join(f"{name}={name}" for name in spec.attributes)
    lines = [f"attributes = classes.{attribute_class(spec.name)}({given})"] * bool(given)
    listed = ", ".join("*" * x.variadic + x.name for x in operands)
    call = f'self._apply("{spec.name}", [{listed}], {"attributes" if given else None}, name, compute_dtype'
    text = summary(spec)
    if names is None:
        returns = "tuple[Descriptor, ...]"
        lines.append(f"return {call}, outputs)")
    elif len(names) == 1:
        returns = "Descriptor"
        lines.append(f"return {call})[0]")
    else:
        returns, text = (
            f"tuple[{', '.join(['Descriptor'] * len(names))}]",
            f"{text} Gives ({', '.join(names)}).",
        )
        lines.append(f"results = {call}, {len(names)})")
        lines.append(f"return {', '.join(f'results[{n}]' for n in range(len(names)))}")
    escaped = text.strip().replace("\\", "\\\\").removesuffix('"') + '\\"' * text.endswith('"')
    body = "\n".join([*textwrap.wrap(f'"""{escaped}"""', 100) * bool(escaped), *lines])
    header = f"    def {spec.title}(self, {', '.join(parameters)}) -> {returns}:\n"
    return header + textwrap.indent(body, " " * 8) + "\n"
