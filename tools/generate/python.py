"""Writes each op's method of `Graph`."""

import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path

from recurro.ops.composite import Composite
from tools.generate.names import NOTICE
from tools.generate.specs import annotation, default, results, summary, with_methods

_IMPORTS = """
from collections.abc import Sequence
from typing import Literal

from numpy.typing import DTypeLike

from recurro.api.graph.recording import NodeRecorder, Operand
from recurro.ir.dtype import Array
from recurro.ops.descriptors import Descriptor
"""


def methods(specs: Mapping[str, Composite]) -> str:
    head = f'"""The method of `Graph` for each op.\n\n{NOTICE}\n"""\n{_IMPORTS}'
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
    given = ", ".join(f'"{name}": {name}' for name in spec.attributes)
    lines = [f"attributes = {{{given}}}"] * bool(given)
    listed = ", ".join("*" * x.variadic + x.name for x in operands)
    call = f'self._apply("{spec.name}", [{listed}], {"attributes" if given else {}}, name, compute_dtype'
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
