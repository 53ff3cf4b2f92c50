"""Chooses which labels of a state are its keys, and which its values. The others count independent items."""

from collections.abc import Sequence

from recurro.passes.linear.analysis.expressions import Formula, Obstacle, StateItself
from recurro.passes.linear.analysis.labels import Labels, size_of
from recurro.passes.linear.analysis.terms import Monomial

#: The most channels on one side of a state. Further value channels become items.
MAX_CHANNELS = 1024
EACH_ELEMENT = "it has a gate for each element, so its chunks would not be matrix products"
FULL_MATRIX = "the state is multiplied by a full matrix"
NO_OUTER_PRODUCT = "what a step adds to the state is no outer product of two vectors"


def summed_side(term: Monomial, labels: Labels) -> Labels:
    """Those of the state's `labels` over which a term sums it."""
    pairs = zip(term.state.labels, labels, strict=True) if term.state else ()
    return tuple(own for found, own in pairs if found in term.summed)


def sides_of(
    labels: Labels,
    rows: Labels,
    gates: Sequence[Monomial],
    added: Sequence[Monomial],
    reads: Sequence[Monomial],
) -> tuple[Labels, Labels]:
    """The keys are what the feedback sums over, or else the first read. No key varies along the values.

    Of such labels, those with gates of their own are items instead, if that leaves any. So are the `rows`.
    """
    summed = list(dict.fromkeys(summed_side(x, labels) for x in (*added, *reads) if x.state))
    if not summed:
        raise Obstacle("no product with a vector reads the state")
    keys = summed[0]
    own = (term for term in (*gates, *added, *reads) if summed_side(term, labels) in ((), keys))
    of_keys = [
        x
        for term in own
        for group in term.groups()
        for x in _factors([group])
        if group.state or x.meets(keys)
    ]
    taken = {*keys, *rows, *(label for x in of_keys for label in x.varies)}
    free = tuple(x for x in labels if x not in taken and isinstance(x.size, int))
    scales = _factors([*gates, *(x for x in added if x.state)])
    values = tuple(x for x in free if not any(scale.meets((x,)) for scale in scales)) or free[-1:]
    while values[1:] and not _fits(values):
        values = values[1:]
    values = summed[1] if summed[1:] else values
    if not (_fits(keys) and _fits(values)):
        raise Obstacle(f"a side of the state is not a fixed size of at most {MAX_CHANNELS:,}")
    if not values or not set(values) <= set(free) or summed[2:] or not set(keys).isdisjoint(rows):
        raise Obstacle(_why_no_matrix(labels, keys, gates, added))
    return keys, values


def _why_no_matrix(labels: Labels, keys: Labels, gates: Sequence[Monomial], added: Sequence[Monomial]) -> str:
    fed = [group for term in added for group in term.groups() if group.state]
    if any(x.meets(keys) for x in _factors(fed)):
        return FULL_MATRIX
    others = tuple(x for x in labels if x not in keys)[-1:]
    if any(x.meets(keys) and x.meets(others) for x in _factors(gates)):
        return EACH_ELEMENT
    return "a product sums the state over several axes, such as its heads" if keys[1:] else NO_OUTER_PRODUCT


def _factors(terms: Sequence[Monomial]) -> list[Formula]:
    return [x for term in terms for x in term.factors if not isinstance(x, StateItself)]


def _fits(side: Labels) -> bool:
    return isinstance(size := size_of(side), int) and size <= MAX_CHANNELS
