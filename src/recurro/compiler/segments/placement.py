"""The placement file, in which a user sends nodes to engines."""

import glob
import json
import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from recurro.compiler.options import ENGINES, Rule
from recurro.errors import InputError
from recurro.ir.graph import IRGraph, Node
from recurro.ops.composite import display_op, is_listed

MAX_FILE_BYTES = 1 << 26


def label(node: Node) -> str:
    """A node's name in reports and placement files. One without a name goes by its first output's."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def read_rules(placement: str | os.PathLike[str] | Mapping[str, Any]) -> tuple[Rule, ...]:
    document = _read_json(Path(placement)) if isinstance(placement, str | os.PathLike) else placement
    if not (
        isinstance(document, Mapping) and set(document) == {"nodes"} and isinstance(document["nodes"], list)
    ):
        example = '{"nodes": [{"op": "LSTM", "name": "encoder/*", "engine": "cpu"}]}'
        raise InputError(f"placement: expected a path or a dict such as {example}, got {document!r:.200}")
    return tuple(map(_rule, document["nodes"]))


def write_rules(nodes: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The placement that keeps a report's nodes where they are."""
    rules = dict.fromkeys(
        (glob.escape(n["name"]), n["op"], n["engine"]) for n in nodes if n["engine"] in ENGINES
    )
    return {"nodes": [{"name": name, "op": op, "engine": engine} for name, op, engine in rules]}


def chosen_engines(graph: IRGraph, rules: Iterable[Rule]) -> dict[Node, str]:
    """The engine of each node that a rule matches. The first rule wins; an idle one is refused."""
    named: dict[str, list[Node]] = {}
    for node in filter(is_listed, graph.walk()):
        named.setdefault(label(node), []).append(node)
    escaped = {glob.escape(name): name for name in named}
    chosen: dict[Node, str] = {}
    for rule in rules:
        pattern = "*" if rule.name is None else rule.name
        names = [escaped[pattern]] if pattern in escaped else [n for n in named if fnmatchcase(n, pattern)]
        nodes = [node for name in names for node in named[name] if rule.op in (None, display_op(node))]
        if not nodes:
            raise InputError(f"placement: no node has op {rule.op or '*'!r} and a name like {pattern!r}")
        for node in nodes:
            chosen.setdefault(node, rule.engine)
    return chosen


def _read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
            raise InputError(f"placement: {path} is not a file of at most {MAX_FILE_BYTES:,} bytes")
        return json.loads(path.read_bytes())
    except UnicodeDecodeError:
        raise InputError(f"placement: {path} is not Unicode text: save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"placement: cannot read {path} as JSON: {error}") from None


def _rule(entry: Any) -> Rule:
    if not (
        isinstance(entry, Mapping)
        and {"engine"} < set(entry) <= {"engine", "op", "name"}
        and all(isinstance(value, str) for value in entry.values())
    ):
        raise InputError(
            f"placement: expected a rule with an engine, and an op or a name, got {entry!r:.200}"
        )
    if entry["engine"] not in ENGINES:
        raise InputError(f"placement: expected one of the engines {list(ENGINES)}, got {entry['engine']!r}")
    return Rule(**entry)
