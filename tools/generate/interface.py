"""Writes the reference page of the public names, from their source, so that no extra need be installed."""

import ast
from collections.abc import Iterator
from pathlib import Path

from tools.generate.names import NOTICE

Definition = ast.FunctionDef | ast.ClassDef
#: The public modules, and the classes that users meet only as results.
_MODULES = ("recurro", "recurro.torch", "recurro.dask")
_RESULTS = {"BuiltGraph": "recurro.api.graph.built", "Explanation": "recurro.compiler.segments.report"}
#: A function or a method makes these.
_NOT_CONSTRUCTED = {"Model", "Stream", "Pool", *_RESULTS}
HEADER = f"""\
<!-- {NOTICE} -->

# API reference

This page gives the signature and the docstring of each public name. [The Python interface](api.md) explains
how they fit together. The methods of `Graph` that add an op are on [a page of their own](graph-ops.md).
"""


def interface_page(root: Path) -> str:
    """`root` is the folder that holds the package."""
    named = {f"{module}.{name}": (module, name) for module in _MODULES for name in _exported(root, module)}
    named |= {name: (module, name) for name, module in _RESULTS.items()}
    sections = (_section(title, _definition(root, *place)) for title, place in named.items())
    return "\n".join([HEADER, *sections])


def _parsed(root: Path, module: str) -> ast.Module:
    path = root.joinpath(*module.split("."))
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes())


def _exported(root: Path, module: str) -> list[str]:
    assignments = (x for x in _parsed(root, module).body if isinstance(x, ast.Assign))
    names = next(x.value for x in assignments if ast.unparse(x.targets[0]) == "__all__")
    return sorted(ast.literal_eval(names), key=str.lower)


def _definition(root: Path, module: str, name: str) -> Definition:
    for node in ast.walk(_parsed(root, module)):
        if isinstance(node, Definition) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
            return _definition(root, str(node.module), name)
    raise LookupError(f"{module} defines no function or class {name}")


def _section(title: str, node: Definition) -> str:
    parts = [f"## `{title}`"]
    if isinstance(node, ast.FunctionDef):
        parts += [f"`{_signature(node.name, node)}`", ast.get_docstring(node) or ""]
    else:
        bases = [ast.unparse(base) for base in node.bases if ast.unparse(base).endswith(("Error", "Module"))]
        parts += [*(f"Derives from `{base}`." for base in bases), ast.get_docstring(node) or ""]
        parts.append("\n".join(_members(node)))
    return "\n\n".join(filter(None, parts)) + "\n"


def _members(owner: ast.ClassDef) -> Iterator[str]:
    constructor = None if owner.name in _NOT_CONSTRUCTED else "__init__"
    for node in owner.body:
        match node:
            case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]) if not name.startswith("_"):
                yield f"- `{ast.unparse(node) if isinstance(node, ast.AnnAssign) else name}`"
            case ast.FunctionDef(name) if not name.startswith("_") or name == constructor:
                decorators = " ".join(map(ast.unparse, node.decorator_list))
                if ".setter" in decorators or "overload" in decorators:
                    continue
                called = _signature(owner.name if name == "__init__" else name, node)
                shown = f"{name}: {ast.unparse(node.returns or node)}" if "property" in decorators else called
                yield f"- `{shown}`<br>{' '.join((ast.get_docstring(node) or '').split())}".removesuffix(
                    "<br>"
                )


def _signature(name: str, node: ast.FunctionDef) -> str:
    arguments = ast.unparse(node.args).removeprefix("self").removeprefix("cls").removeprefix(", ")
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    return f"{name}({arguments}){returns}"
