"""Decides which engine gets a node: by the rules of a user's placement file, and to save transfers."""

import glob
import json
import os
from collections.abc import Container, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from recurro.compiler.options import ENGINES, Rule
from recurro.compiler.variants.partition import HOST, fixed_values
from recurro.errors import InputError
from recurro.ir.graph import IRGraph, Node
from recurro.ops.composite import DEFINED, display_op, is_listed

MAX_FILE_BYTES = 1 << 26
#: Ops whose arithmetic may outweigh a transfer of their operands. Those with regions count too.
_HEAVY = frozenset(
    {"matmul", "gemm", "einsum", "conv", "conv_transpose", "dft", "stft", "rnn", "lstm", "gru", DEFINED}
    | {"matmul_integer", "conv_integer", "quantized_matmul", "quantized_conv"}
    | {"fused_gemm", "fused_conv", "fused_matmul", "matmul_n_bits", "packed_attention"}
)


def label(node: Node) -> str:
    """A node's name in reports and placement files. One without a name goes by its first output's."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def read_rules(placement: str | os.PathLike[str] | Mapping[str, Any]) -> tuple[Rule, ...]:
    document = _read_json(Path(placement)) if isinstance(placement, str | os.PathLike) else placement
    nodes = document.get("nodes") if isinstance(document, Mapping) and len(document) == 1 else None
    if not isinstance(nodes, list):
        example = '{"nodes": [{"op": "LSTM", "name": "encoder/*", "engine": "cpu"}]}'
        raise InputError(f"placement: expected a path or a dict such as {example}, got {document!r:.200}")
    return tuple(map(_rule, nodes))


def write_rules(nodes: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Makes the placement that keeps a report's nodes where they are."""
    rules = dict.fromkeys(
        (glob.escape(n["name"]), n["op"], n["engine"]) for n in nodes if n["engine"] in ENGINES
    )
    return {"nodes": [{"name": name, "op": op, "engine": engine} for name, op, engine in rules]}


def chosen_engines(graph: IRGraph, rules: Sequence[Rule]) -> dict[Node, str]:
    """Gives each node the engine of the first rule that matches it. A rule that matches none is refused."""
    if not rules:
        return {}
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


def eliminate_transfers(
    graph: IRGraph, default: str, places: Mapping[Node, str], pinned: Container[Node]
) -> dict[Node, str]:
    """Finds the light work whose data would cross between the host and the GPU, only to go straight back.

    It gives a new engine for each connected group of light nodes whose neighbours all lie on the other side.
    The graph's own inputs and outputs count as lying on the side of the `default` engine.
    """
    fixed, users, outputs = fixed_values(graph.nodes), graph.users(), set(graph.outputs)
    producers = {value: node for node in graph.nodes for value in node.outputs}

    def is_free(node: Node) -> bool:
        return not (node in places or node in pinned or node.regions or node.op in _HEAVY)

    def is_across(node: Node | None) -> bool:
        place = default if node is None else places.get(node, default)
        return place != HOST and (place == "cuda") != (default == "cuda")

    def neighbours(node: Node) -> list[Node | None]:
        before = [producers.get(value) for value in node.operands if value not in fixed]
        after = [user for value in node.outputs for user in users[value]]
        return [*before, *after, *(None for value in node.outputs if value in outputs)]

    moved: dict[Node, str] = {}
    seen = set(fixed.values())
    for start in filter(is_free, graph.nodes):
        if start in seen:
            continue
        group, enclosed = [start], True
        seen.add(start)
        for node in group:
            for neighbour in neighbours(node):
                if neighbour is None or not is_free(neighbour):
                    enclosed &= is_across(neighbour)
                elif neighbour not in seen:
                    seen.add(neighbour)
                    group.append(neighbour)
        if enclosed:
            moved |= dict.fromkeys(group, "cpu" if default == "cuda" else "cuda")
    return moved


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
