"""Decides whether a carry is a linear matrix state, and finds its form.

The next state is multiplied out into terms. One that holds the state as it is has a gate. One without the
state must be an outer product. One that sums over the state is feedback.
"""

from collections.abc import Collection, Iterator, Sequence

from recurro.ir.dims import product
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Value
from recurro.ops import primitives as p
from recurro.passes.linear.analysis.expressions import (
    Formula,
    Obstacle,
    StateItself,
    Summed,
    is_spread,
    product_of,
    rewritten,
)
from recurro.passes.linear.analysis.form import LinearCarry, StepResult
from recurro.passes.linear.analysis.labels import Label, Labels, align, atoms, fresh, size_of
from recurro.passes.linear.analysis.reading import MAX_RANK, Reader, Surroundings
from recurro.passes.linear.analysis.sides import EACH_ELEMENT, sides_of, summed_side
from recurro.passes.linear.analysis.sorting import MOVED, Sorter
from recurro.passes.linear.analysis.terms import Monomial, terms_of
from recurro.passes.linear.analysis.uses import dependents, results_of

_LINEAR = ("add", "sub", "neg", "mul", "div", "select")


def linear_carry(op: p.Scan, body: IRGraph, position: int, around: Surroundings, rows: int) -> LinearCarry:
    """Describes one carry, or raises an `Obstacle`. Its first `rows` axes have lengths of their own."""
    carry, following = body.inputs[position], body.outputs[position]
    dependent, later = dependents(body, op.carries, position)
    if not carry.dtype.is_float or not (following in dependent or following in later):
        raise Obstacle("no state of floats depends on its own past")
    _require_linear_ops(body, following, dependent)
    by_row = fresh(carry.shape[:rows])
    labels = by_row + fresh(carry.shape[rows:])
    step = Reader(carry, dependent, later, around).formula(following, labels)
    # Without an outer product or feedback, no two elements of the state are related.
    is_related = any(
        x.summed or (not x.state and is_spread(product_of(x.factors, carry.dtype))) for x in terms_of(step)
    )
    if (small := results_of(body, position, dependent, later)) is None:
        raise Obstacle(
            "the whole state of each step is yielded, or goes into another state"
            if is_related
            else EACH_ELEMENT
        )
    reader, wanted = Reader(carry, dependent, later, around, following), [(x, fresh(x.shape)) for x in small]
    results = [StepResult(x, own, reader.formula(x, own)) for x, own in wanted]
    _align_states([step, *(x.formula for x in results)], labels)

    labels, by_row, terms = atoms(labels), atoms(by_row), terms_of(step)
    gates = [x for x in terms if x.state and not summed_side(x, labels)]
    if any(x.state and x.state.labels != labels for x in gates):
        raise Obstacle(MOVED)
    added = [y for x in terms if x not in gates for y in _of_rank_one(x, labels)]
    results = [_with_labels(x, labels) for x in results]
    reads = [term for x in results for site in _sites(x.formula) for term in terms_of(site) if term.state]
    keys, values = sides_of(labels, by_row, gates, added, reads)

    sorter = Sorter(labels, keys, values, carry.dtype.computed_as)
    results = [
        x._replace(formula=rewritten(x.formula, lambda y: sorter.in_reads(y) if _is_site(y) else None))
        for x in results
    ]
    rounds, time = _rounds_state(dependent, following), atoms([around.time])
    found = LinearCarry(
        labels,
        keys,
        values,
        *sorter.gates(gates),
        sorter.updates(added),
        tuple(results),
        time,
        by_row,
        rounds,
    )
    _check_leaves(found, body)
    return found


def _require_linear_ops(body: IRGraph, following: Value, dependent: Collection[Value]) -> None:
    """Most cells end here, before any formula is made."""
    for node in body.nodes_for([following]):
        if (
            node.op == p.Pointwise.name
            and node.outputs[0] in dependent
            and (name := node.attributes["function"]) not in _LINEAR
        ):
            raise Obstacle(f"it is not linear: the state passes through {name}")


def _align_states(formulas: Sequence[Formula], labels: Labels) -> None:
    states = [x for root in formulas for x in root.nodes() if isinstance(x, StateItself)]
    while any([x.size for x in atoms(y.labels)] != [x.size for x in atoms(labels)] for y in states):
        if not all(align(x.labels, labels) for x in states):
            raise Obstacle("the state is cut into heads in two ways that do not match")


def _of_rank_one(term: Monomial, labels: Labels) -> Iterator[Monomial]:
    """Takes apart a short sum of outer products. Dot products, and the sum over the state, stay whole."""
    own = term.state.labels if term.state else ()
    for group in term.groups():
        free = {label for x in group.factors for label in x.varies if label in labels}
        is_whole = free <= set(own) if group.state else all(free <= set(x.varies) for x in group.factors)
        extra = tuple(x for x in group.summed if x not in own)
        if not is_whole and extra and isinstance(size := size_of(extra), int) and size <= MAX_RANK:
            for each in term.unrolled(extra):
                yield from _of_rank_one(each, labels)
            return
    yield term


def _with_labels(result: StepResult, labels: Labels) -> StepResult:
    """Gives a result the state's `labels` in place of those that run along the state."""
    formula, pairs = result.formula.relabelled({}), set[tuple[Label, Label]]()
    for site in _sites(formula):
        for state in filter(None, (term.state for term in terms_of(site))):
            pairs.update(x for x in zip(state.labels, labels, strict=True) if x[0] in site.varies)
    if not pairs:
        raise Obstacle("a product reads the state with a vector of zeros")
    if len(pairs) != len(own := dict(pairs)) or len(pairs) != len(set(own.values())):
        raise Obstacle("one value reads the state along different axes")
    return StepResult(
        result.value, tuple(own.get(x, x) for x in atoms(result.labels)), formula.relabelled(own)
    )


def _is_site(x: Formula) -> bool:
    return x.has_state and isinstance(x, Summed | StateItself)


def _sites(x: Formula) -> Iterator[Formula]:
    """The outermost sums over the state."""
    yield from [x] if _is_site(x) else (site for operand in x.operands for site in _sites(operand))


def _rounds_state(dependent: Collection[Value], following: Value) -> bool:
    casts = (x for x in dependent if x.dtype is DType.BF16 and x.producer and x.producer.op == p.Cast.name)
    return any(product(x.shape) == product(following.shape) and x is not following for x in casts)


def _check_leaves(carry: LinearCarry, body: IRGraph) -> None:
    """Each leaf becomes a sequence, and so does its gradient."""
    inner, whole = set(body.values()), size_of((*carry.keys, *carry.values))
    for leaf in carry.leaves:
        size = size_of(carry.own_labels(leaf))
        if len(leaf.varies) < sum(x.fixed is None for x in leaf.labels):
            raise Obstacle("a gate or a vector is the diagonal of a full matrix")
        if not isinstance(size, int):
            raise Obstacle("the number of vectors that read the state is not fixed")
        if (
            isinstance(whole, int)
            and size >= whole
            and leaf.value not in inner
            and not leaf.meets(carry.time)
        ):
            raise Obstacle("the state is read together with a matrix of weights")
