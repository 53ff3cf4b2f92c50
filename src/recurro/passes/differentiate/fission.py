"""Parts the backward pass of a scan's body into what must be done step by step, and what can wait.

Only the way from one step's state gradient to the next is a cycle. The products off it are done afterwards,
for all steps at once, unless they read a matrix state. An invariant's gradient is a sum over the steps, which
is taken as early as linear ops allow: in the depth of a product, or in a carry of the reverse scan. A term
that is spread out from smaller gradients, as that of an attention's memory is, would make a large carry. It
is computed again later.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from recurro.ir.dims import product
from recurro.ir.graph import Node, Value
from recurro.ops import primitives as p
from recurro.ops.folding import is_zero
from recurro.ops.primitives.views import VIEWS
from recurro.passes.differentiate.tape import Joint

_ELEMENTWISE = frozenset(op.name for op in (p.Reshape, p.Transpose, p.Pointwise, p.Cast))
_WAITING = frozenset(op.name for op in (p.Matmul, p.Conv, p.ConvGradient, p.Scatter))
_FEW_VECTORS = range(1, 5)


@dataclass(frozen=True)
class Fission:
    """The invariants' gradients are linear in `accumulated` and `summed_later`, taken as sums over the
    steps."""

    #: The gradients that are computed after the reverse scan, and those of it that they are computed from.
    late: frozenset[Value]
    stacked: tuple[Value, ...]
    accumulated: tuple[Value, ...]
    summed_later: tuple[Value, ...]
    #: The terms that are summed from another stack, each with the stacked value: itself, or itself rounded.
    images: Mapping[Value, Value]


def fission(joint: Joint, op: p.Scan, is_large: Callable[[Value], bool]) -> Fission:
    """A gradient that `is_large` is not summed in a carry, if a product needs its stack anyway."""
    adjoint, varying = joint.following(joint.seeds.values()), varying_values(joint, op)
    moving = op.carries + op.sequences
    of_carries = [g for n, g in joint.gradients.items() if n < op.carries]
    cycle = {value for node in joint.nodes_for(of_carries) for value in node.outputs}
    late = joint.following(
        value
        for node in joint.nodes
        if node.op in _WAITING and not _reads_a_matrix(node, joint.inputs[: op.carries], varying)
        for value in node.outputs
        if value in adjoint and value not in cycle
    )

    awaited = [x for node in joint.nodes if late.intersection(node.outputs) for x in node.operands]
    in_loop = cycle.union(*(node.outputs for node in joint.nodes_for(x for x in awaited if x not in late)))

    # An image is too large for a carry. A bias's gradient is summed from the stack that the weights need.
    factors = [node.operands[1] for node in joint.nodes if node.op == p.ConvGradient.name]
    factors += filter(is_large, awaited)
    images = {_unrounded(x): x for x in _behind_views(factors) if x in adjoint and x not in late}
    images = {x: y for x, y in images.items() if x.producer is not None}

    pending = dict.fromkeys(g for n, g in joint.gradients.items() if n >= moving)
    for node in reversed(joint.nodes):
        is_term = node.outputs[0] in pending and node.outputs[0] not in images
        if is_term and _is_linear(node, adjoint, varying, in_loop=node.outputs[0] in in_loop):
            del pending[node.outputs[0]]
            pending.update((x, None) for x in node.operands if x in adjoint)
    terms = [value for value in pending if not is_zero(value)]

    of_sequences = [g for n, g in joint.gradients.items() if op.carries <= n < moving]
    waiting = joint.nodes_for([x for x in (*terms, *of_sequences) if x in late], adjoint - late)
    put_off = {*late, *images}
    spread = {x: found for x in terms if x not in put_off and (found := _spread_from(x, adjoint))}
    put_off.update(spread)
    needed = (x for node in waiting for x in node.operands if x in adjoint and x not in late)
    read = _behind_views([*needed, *(x for found in spread.values() for x in found)])
    return Fission(
        frozenset(late),
        tuple(
            x for x in dict.fromkeys(read) if x not in joint.seeds.values() or _is_carry_seed(joint, op, x)
        ),
        tuple(x for x in terms if x not in put_off),
        tuple(x for x in terms if x in put_off),
        {x: images[x] for x in terms if x in images},
    )


def varying_values(joint: Joint, op: p.Scan) -> set[Value]:
    """Those that may differ from step to step."""
    return joint.following([*joint.inputs[: op.carries + op.sequences], *joint.seeds.values()])


def _reads_a_matrix(node: Node, carries: Sequence[Value], varying: set[Value]) -> bool:
    """Whether it multiplies a few vectors by a matrix state or its gradient, which a step has at hand."""
    if node.op != p.Matmul.name:
        return False
    a, b = node.operands
    states = {(product(x.shape[:-2]), product(x.shape[-2:])) for x in carries if len(x.shape) > 2}
    return any(
        x in varying and (product(x.shape[:-2]), product(x.shape[-2:])) in states and vectors in _FEW_VECTORS
        for x, vectors in ((a, b.shape[-1]), (b, a.shape[-2]))
    )


def _is_carry_seed(joint: Joint, op: p.Scan, value: Value) -> bool:
    return any(seed is value for n, seed in joint.seeds.items() if n < op.carries)


def _is_linear(node: Node, adjoint: set[Value], varying: set[Value], *, in_loop: bool) -> bool:
    """Whether its sum over the steps is the same op on the sums of its `adjoint` operands.

    A custom gradient may add a term that no seed reaches, and that term counts in every step.
    """
    adds_gradients = all(x in adjoint or is_zero(x) for x in node.operands)
    match p.primitive_of(node):
        case p.Concat():
            return adds_gradients
        case p.Pad(value=0) | p.Reduce("add") | p.Pointwise("add" | "sub" | "neg"):
            return adds_gradients and not in_loop
        case p.Pointwise("mul"):
            return not in_loop and node.outputs[0] in adjoint and not varying.issuperset(node.operands)
    return adds_gradients and node.op in VIEWS


def _unrounded(value: Value) -> Value:
    node = value.producer
    return node.operands[0] if node is not None and node.op == p.Cast.name else value


def _spread_from(term: Value, adjoint: Collection[Value]) -> list[Value]:
    """The smaller gradients from which pointwise work gives `term`, or none if it needs one of its size."""
    found, pending = list[Value](), [term]
    for value in pending:
        if (node := value.producer) is None:
            return []
        gradients = [x for x in node.operands if x in adjoint]
        if node.op == p.Broadcast.name or (node.op == p.Matmul.name and node.operands[0].shape[-1] == 1):
            found += gradients
        elif node.op in _ELEMENTWISE:
            pending += (x for x in gradients if x not in pending)
        else:
            return []
    return found


def _behind_views(values: Iterable[Value]) -> Iterable[Value]:
    for value in values:
        while value.producer is not None and value.producer.op in VIEWS:
            value = value.producer.operands[0]
        yield value
