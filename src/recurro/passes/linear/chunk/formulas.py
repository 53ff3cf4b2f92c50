"""A chunk of steps of a linear matrix state, as matrix products.

The state S has a row for each key channel, and a column for each value channel. One step is

    S' = (a b^T) * S + sum over the updates of k u^T,    u = v + sum over its feedback of c * (S^T w)

Every vector here has a row for each step of the chunk. Within a chunk, the state is the one that it began
with plus the updates so far, each decayed. So a read is one product with that state, and one with the
updates. The u of a step reads those of earlier steps, which makes a triangular system.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.ops.array import cast, move_axis, narrow, reduce, stack, transpose, unsqueeze
from recurro.ops.builder import Builder, Tensor, broadcast_to, reshape
from recurro.passes.linear.chunk.channel_decays import ChannelDecay, LogChannelDecay
from recurro.passes.linear.chunk.decays import Decay, NoDecay, Products, spans, sum_of
from recurro.passes.linear.chunk.head_decays import LogHeadDecay, MultipliedHeadDecay
from recurro.passes.linear.chunk.logarithms import logarithm_of, may_be_negative


class Feedback(NamedTuple):
    """The vector w [size, K], and the factor c [size, 1 or V] of what it reads, if there is one."""

    vector: Tensor
    scale: Tensor | None


class Update(NamedTuple):
    """The key k [size, K], and what u is made of. Without feedback there is a value v [size, V]."""

    key: Tensor
    value: Tensor | None
    feedback: Sequence[Feedback] = ()


class ChunkOfSteps:
    """The steps of one chunk, from the `state` [K, V] that it begins with.

    A gate has the state's dtype. That of the keys may have one column for all of them. The factors of
    products are rounded to `dtype`.
    """

    def __init__(
        self,
        state: Tensor,
        key_gates: Tensor | None,
        value_gates: Tensor | None,
        updates: Sequence[Update],
        dtype: DType,
    ) -> None:
        self._state, self._products = state, Products(dtype)
        self._size = size = state.guards.fix(updates[0].key.shape[0])
        self._keys_decay, self._values_decay = (
            _decay_of(state.builder, gates, size, self._products) for gates in (key_gates, value_gates)
        )
        #: The k and u of each update.
        self._written = [(x.key, x.value) for x in updates if not x.feedback and x.value is not None]
        if looped := [x for x in updates if x.feedback]:
            self._written += zip((x.key for x in looped), self._solved(looped), strict=True)

    def read(self, vector: Tensor, *, after: bool) -> Tensor:
        """[..., size, V]: S^T x for vectors [..., size, K], before each step or after it."""
        return self._read(self._state, self._keys_decay, self._values_decay, self._written, vector, after)

    def read_rows(self, vector: Tensor, *, after: bool) -> Tensor:
        """[..., size, K]: S x for vectors [..., size, V]."""
        turned, state = [(u, k) for k, u in self._written], transpose(self._state, (1, 0))
        return self._read(state, self._values_decay, self._keys_decay, turned, vector, after)

    def following(self) -> Tensor:
        """The state at the end of the chunk."""
        keys, values = self._keys_decay, self._values_decay
        total = keys.total()
        kept = _times(self._state, total if total is None else transpose(total, (1, 0)), values.total())
        terms = [kept]
        for k, u in self._written:
            if isinstance(keys, ChannelDecay):
                k = keys.until_end(k)
            else:
                u = _times(u, keys.to_end())
            u = values.until_end(u) if isinstance(values, ChannelDecay) else u
            terms.append(self._products(transpose(cast(k, self._products.dtype), (1, 0)), u))
        return sum_of(terms)

    def _read(
        self,
        state: Tensor,
        summed: Decay,
        kept: Decay,
        written: Iterable[tuple[Tensor, Tensor]],
        x: Tensor,
        after: bool,
    ) -> Tensor:
        """`summed` is the decay along the state's rows, and `kept` that along its columns."""
        if isinstance(summed, ChannelDecay):
            first = self._products(summed.since_start(x, after), state)
        elif self._products.dtype is state.dtype:
            # The gates' gradient then needs no product with the state.
            first = self._products(_times(x, summed.from_start(after)), state)
        else:
            first = _times(self._products(x, state), summed.from_start(after))
        later = (kept.mixed(summed.pairs(x, k, after), u, after) for k, u in written)
        return sum_of([_times(first, kept.from_start(after)), *later])

    def _solved(self, looped: Sequence[Update]) -> list[Tensor]:
        """The u of the updates with feedback. Those of one step are neighbours in the system."""
        size, count, columns = self._size, len(looped), self._state.shape[1]
        known = []
        for update in looped:
            reads = (_times(self.read(x.vector, after=False), x.scale) for x in update.feedback)
            known.append(sum_of([*reads, *([] if update.value is None else [self._wide(update.value)])]))
        blocks = [[self._coupling(update, other.key) for other in looped] for update in looped]
        lead = max((x.shape[0] for row in blocks for x in row), key=lambda n: n != 1)
        rows = [stack([broadcast_to(x, (lead, size, size)) for x in row], -1) for row in blocks]
        system = reshape(stack(rows, 2), (lead, size * count, size * count))
        inverse = system.builder.emit(p.Inverse(), system)
        right = reshape(stack(known, 1), (size * count, columns))
        if lead == 1:
            solution = self._products(reshape(inverse, inverse.shape[1:]), right)
        else:
            each = reduce("add", inverse * unsqueeze(transpose(right, (1, 0)), 1), [-1], keep=False)
            solution = transpose(each, (1, 0))
        solution = reshape(solution, (size, count, columns))
        return [reshape(narrow(solution, 1, n, 1), (size, columns)) for n in range(count)]

    def _coupling(self, update: Update, key: Tensor) -> Tensor:
        """[1 or V, size, size]: how much u[i] of an update has of u[j] of the one with this key.

        A gate or a factor along the values gives each column a system of its own.
        """
        terms = []
        for vector, scale in update.feedback:
            by_column = None if scale is None else unsqueeze(transpose(scale, (1, 0)), 2)
            terms.append(_times(unsqueeze(self._keys_decay.pairs(vector, key, False), 0), by_column))
        if isinstance(values := self._values_decay, ChannelDecay):
            return sum_of(terms) * move_axis(spans(values.gates, self._size)[1][False], 1, 0)
        return sum_of(terms)

    def _wide(self, x: Tensor) -> Tensor:
        return cast(x, self._state.dtype)


def _decay_of(builder: Builder, gates: Tensor | None, size: int, products: Products) -> Decay:
    if gates is None:
        return NoDecay(builder, size, products)
    logs = logarithm_of(gates, gates.dtype)
    if gates.shape[-1] == 1:
        if logs is None or products.dtype is not DType.BF16 or may_be_negative(gates.value):
            return MultipliedHeadDecay(gates, size, products)
        return LogHeadDecay(gates, logs, size, products)
    return (
        ChannelDecay(gates, size, products) if logs is None else LogChannelDecay(gates, logs, size, products)
    )


def _times(x: Tensor, *factors: Tensor | None) -> Tensor:
    """A factor of None is one."""
    for factor in factors:
        if factor is not None:
            x = cast(x, x.dtype.computed_as) * cast(factor, x.dtype.computed_as)
    return x
