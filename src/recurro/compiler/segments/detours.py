"""Finds the light work that would cross between the host and the GPU, only to go straight back."""

from collections.abc import Container, Mapping

from recurro.compiler.variants.partition import HOST, fixed_values
from recurro.ir.graph import IRGraph, Node
from recurro.ops.composite import DEFINED

#: Ops whose arithmetic may outweigh a transfer of their operands. Those with regions count too.
HEAVY = frozenset(
    {"matmul", "gemm", "einsum", "conv", "conv_transpose", "dft", "stft", "rnn", "lstm", "gru", DEFINED}
    | {"matmul_integer", "conv_integer", "quantized_matmul", "quantized_conv"}
    | {"fused_gemm", "fused_conv", "fused_matmul", "matmul_n_bits", "packed_attention"}
)


def detours(
    graph: IRGraph, default: str, places: Mapping[Node, str], pinned: Container[Node]
) -> dict[Node, str]:
    """A new engine for each connected group of light nodes whose neighbours all lie on the other side.

    The graph's own inputs and outputs count as lying on the side of the `default` engine.
    """
    fixed, users, outputs = fixed_values(graph.nodes), graph.users(), set(graph.outputs)
    producers = {value: node for node in graph.nodes for value in node.outputs}

    def is_free(node: Node) -> bool:
        return not (node in places or node in pinned or node.regions or node.op in HEAVY)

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
