"""Differentiates a scan: a forward scan that also stacks what is saved, and a reverse scan that reads it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from recurro.errors import UnsupportedError
from recurro.ir.dims import product, provably_nonnegative
from recurro.ir.dtype import DType
from recurro.ir.graph import Node, Value
from recurro.ops import control
from recurro.ops import primitives as p
from recurro.ops.array import cast, full, narrow, reduce
from recurro.ops.builder import Builder, Tensor, reshape
from recurro.ops.images import images_of
from recurro.ops.primitives.views import VIEWS
from recurro.passes.batch import Batcher
from recurro.passes.batch_rules import Members
from recurro.passes.differentiate.bundles import bundles_of
from recurro.passes.differentiate.chunk_scans import chunk_scan_rule
from recurro.passes.differentiate.custom import custom_rule
from recurro.passes.differentiate.fission import fission, varying_values
from recurro.passes.differentiate.gradient import wide, zeros_for
from recurro.passes.differentiate.intervals import in_intervals, interval_of
from recurro.passes.differentiate.lengths import Rows, previous_states, unmasked
from recurro.passes.differentiate.saving import lost_values, saved_values
from recurro.passes.differentiate.tape import Joint, Pullback, joint
from recurro.passes.rules.combine import summed_product

#: A value whose rows do not lead cannot be stacked under lengths, so nearly any other is a better one to
#: save.
_MISPLACED_COST = 1 << 20
#: On a GPU, a copy of a stack of this many elements costs more than a second product does.
_LARGE_STACK = 1 << 24
#: Gates that are this wide, with this many elements in a step, do not stay on a GPU's chip. A carry of their
#: sums would pass through memory in every step.
_WIDE_GATES, _LARGE_STEP = 3072, 1 << 20


def scan_rule(
    node: Node,
    operands: Sequence[Tensor],
    active: Collection[int],
    *,
    recompute: bool,
    for_gpu: bool,
    again: bool = False,
) -> tuple[list[Tensor], Pullback]:
    """A `ScanRule`, once its options are bound. With `recompute`, only the states are saved.

    With `again`, both passes are built so that they can be differentiated. Chunks cannot.
    """
    if node.op == p.CustomGradient.name:
        return custom_rule(node, operands, active, again=again)
    if node.op == p.ChunkScan.name:
        assert not again
        within = partial(scan_rule, recompute=False, for_gpu=False)
        return chunk_scan_rule(node, operands, active, inner=within, for_gpu=for_gpu)
    op, builder = p.Scan(**node.attributes), operands[0].builder
    if op.steps == 0:
        results = builder.emit_many(op, operands, node.regions)
        return results, lambda seeds: [*seeds[: op.carries], *[None] * (len(operands) - op.carries)]
    inner = partial(scan_rule, recompute=recompute, for_gpu=for_gpu, again=again)
    if size := interval_of(op, node.regions[0], operands[: op.carries], for_gpu=for_gpu):
        return in_intervals(node, operands, active, size, inner)
    body = joint(node.regions[0], builder.guards, {*range(op.carries), *active}, inner, op.carries)
    derivative = _Derivative(op, body, operands, recompute, for_gpu, again)
    if derivative.keeps_rows_apart():
        return derivative.forward(), derivative.backward
    if op.is_packed or not op.masked:
        raise UnsupportedError("a scan whose body moves its directions from the first axis has no gradient")
    return unmasked(node, operands, active, inner)


class _Derivative:
    def __init__(
        self, op: p.Scan, body: Joint, operands: Sequence[Tensor], recompute: bool, for_gpu: bool, again: bool
    ) -> None:
        self._op, self._body, self._builder = op, body, operands[0].builder
        self._initial, self._sequences, self._invariants, self._lengths = op.split(operands)
        self._rows, self._for_gpu = Rows(op, body, self._lengths, again), for_gpu
        self._parts = fission(body, op, self._is_off_chip if for_gpu else lambda _: False)
        self._narrowed, self._images = _narrowed(body, varying_values(body, op)), images_of(body)
        #: The values that a yield holds, and the carries that it holds a step later, with its position.
        #: An image is saved again, in the layout that convolutions read.
        yields = ((n, y) for n, y in enumerate(body.outputs[op.carries :]) if y not in self._images)
        self._yielded = {x: n for n, y in yields for x in self._held_by(y)}
        following = zip(body.inputs[: op.carries], body.outputs, strict=False)
        self._delayed = {carry: self._yielded[new] for carry, new in following if new in self._yielded}
        lost = [*body.inputs[: op.carries], *([] if recompute else lost_values(body))]
        free = {*body.inputs[op.carries :], *self._yielded, *self._delayed}
        self._saved = saved_values(body, lost, free, self._cost)
        widths = [n for x in self._initial for n in x.shape[-1:] if isinstance(n, int) and for_gpu]
        self._bundles = bundles_of(self._saved, self._dtype, widths, self._images)
        self._stacks: list[Tensor] = []

    def _is_off_chip(self, value: Value) -> bool:
        guards, size = self._builder.guards, product(value.shape)
        is_large = guards.has_hint(size) and guards.hint(size) >= _LARGE_STEP
        return is_large and guards.hint(value.shape[-1]) >= _WIDE_GATES

    def keeps_rows_apart(self) -> bool:
        body, parts, rows = self._body, self._parts, self._rows
        each_step = [g for n, g in body.gradients.items() if n < self._op.carries + self._op.sequences]
        stacked = (*body.outputs, *self._saved, *each_step, *parts.stacked, *parts.accumulated)
        summed = (x for term in parts.summed_later if term not in parts.images for x in _factors(term))
        return all(map(rows.lead, stacked)) and not any(map(rows.have_met, summed))

    def forward(self) -> list[Tensor]:
        op, body = self._op, self._body

        def step(state: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            given = dict(zip(body.inputs, [*state, *current, *self._invariants], strict=True))
            results = body.build(self._builder, [*body.outputs, *self._saved], given)
            count = len(body.outputs)
            saved = {
                value: cast(x, self._dtype(value))
                for x, value in zip(results[count:], self._saved, strict=True)
            }
            packed = (bundle.packed([saved[x] for x in bundle.values]) for bundle in self._bundles)
            return results[: op.carries], [*results[op.carries : count], *packed]

        finals, self._stacks = control.scan(
            self._builder,
            step,
            self._initial,
            self._sequences,
            op.steps,
            reverse=op.reverse,
            lengths=self._lengths,
            longest=op.longest,
        )
        return [*finals, *self._stacks[: len(op.yields)]]

    def backward(self, seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        op, body, parts = self._op, self._body, self._parts
        results = [*self._initial, *self._stacks]
        given = {n: zeros_for(results[n]) if (g := seeds[n]) is None else g for n in body.seeds}
        stacks = self._forward_stacks()
        stacks |= {seed: cast(given[n], seed.dtype) for n, seed in body.seeds.items() if n >= op.carries}
        first, sums, stacked, each_step = self._reverse_scan(
            {n: g for n, g in given.items() if n < op.carries}, stacks
        )

        stacked |= {term: stacked[value] for term, value in parts.images.items()}
        later = _AllSteps(
            self._builder,
            op,
            body,
            self._rows,
            stacks | stacked,
            self._fixed(),
            [*self._saved, *self._yielded, *stacked],
        )
        for term in parts.summed_later:
            is_parted = self._spares_a_copy(term, stacks)
            sums[term] = self._summed_in_two(term, stacks | stacked) if is_parted else later.summed(term)
        found: dict[int, Tensor] = dict(first)
        for n, value in body.gradients.items():
            if n >= op.carries + op.sequences:
                (found[n],) = body.build(self._builder, [value], sums | self._fixed())
            elif n >= op.carries:
                found[n] = wide(each_step[n]) if n in each_step else later.stack(value)
        return [found.get(n) for n in range(len(body.inputs) + op.masked)]

    def _spares_a_copy(self, term: Value, stacks: Collection[Value]) -> bool:
        """Whether it is a product of large previous states, of which the reverse scan reads none."""
        op, body, guards = self._op, self._body, self._builder.guards

        def states_for(*values: Value) -> set[Value]:
            return {x for node in body.nodes_for(values, stacks) for x in node.operands if x in self._delayed}

        is_plain = self._lengths is None and len(op.reverse) == 1 and provably_nonnegative(op.steps - 2)
        is_product = term.producer is not None and term.producer.op == p.Matmul.name
        if not (self._for_gpu and is_plain and is_product):
            return False
        in_loop = (g for g in body.gradients.values() if g not in self._parts.late)
        spared = states_for(term) - states_for(*in_loop, *self._parts.stacked)
        return any(guards.hint(op.steps * product(x.shape)) >= _LARGE_STACK for x in spared)

    def _summed_in_two(self, term: Value, stacks: dict[Value, Tensor]) -> Tensor:
        """The first step began with the initial states, and each of the others with a step's yields."""
        op, inputs, (reverse,) = self._op, self._body.inputs, self._op.reverse
        others = op.steps - 1
        first = {value: narrow(x, 0, others * reverse, 1) for value, x in stacks.items()}
        rest = {value: narrow(x, 0, int(not reverse), others) for value, x in stacks.items()}
        for carry, n in self._delayed.items():
            first[carry] = cast(self._initial[inputs.index(carry)], self._stacks[n].dtype)
            rest[carry] = narrow(self._stacks[n], 0, int(reverse), others)
        one, other = (
            _AllSteps(
                self._builder, replace(op, steps=steps), self._body, self._rows, known, self._fixed(), ()
            ).summed(term)
            for steps, known in ((1, first), (others, rest))
        )
        return one + other

    def _reverse_scan(
        self, seeds: dict[int, Tensor], stacks: dict[Value, Tensor]
    ) -> tuple[dict[int, Tensor], dict[Value, Tensor], dict[Value, Tensor], dict[int, Tensor]]:
        """The first carries' gradients, the accumulated sums, the stacks for later, and those gradients of
        the sequences that need no more work."""
        op, body, parts, builder = self._op, self._body, self._parts, self._builder
        ours = {
            n: g for n, g in body.gradients.items() if n < op.carries + op.sequences and g not in parts.late
        }
        yielded = [n for n in ours if n >= op.carries]
        wanted = [*ours.values(), *parts.accumulated, *parts.stacked]

        def step(state: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            given = {v: cast(reshape(x, v.shape), v.dtype) for v, x in zip(stacks, current, strict=True)}
            given |= {body.seeds[n]: g for n, g in zip(seeds, state, strict=False)} | self._fixed()
            built = dict(zip(wanted, body.build(builder, wanted, given), strict=True))
            passed = [
                built[ours[n]] if n in ours else zeros_for(g) for n, g in zip(seeds, state, strict=False)
            ]
            sums = [total + built[x] for total, x in zip(state[len(seeds) :], parts.accumulated, strict=True)]
            rounded = [cast(built[ours[n]], body.inputs[n].dtype) for n in yielded]
            return [*passed, *sums], [*(built[x] for x in parts.stacked), *rounded]

        # Each row of a packed scan has sums of its own.
        rows = self._initial[0].shape[: op.is_packed] if op.carries else ()
        start = [
            *seeds.values(),
            *(full(builder, (*rows, *x.shape), 0, x.dtype.computed_as) for x in parts.accumulated),
        ]
        backwards = [not reverse for reverse in op.reverse]
        last, yields = control.scan(
            builder,
            step,
            start,
            list(stacks.values()),
            op.steps,
            reverse=backwards,
            lengths=self._lengths,
            longest=op.longest,
        )
        sums = [reduce("add", x, [0], keep=False) if rows else x for x in last[len(seeds) :]]
        return (
            dict(zip(seeds, last, strict=False)),
            dict(zip(parts.accumulated, sums, strict=True)),
            dict(zip(parts.stacked, yields, strict=False)),
            dict(zip(yielded, yields[len(parts.stacked) :], strict=True)),
        )

    def _forward_stacks(self) -> dict[Value, Tensor]:
        """What the backward pass has of each step's forward values, in the dtype that they are stored in."""
        op, inputs = self._op, self._body.inputs
        stacks = {value: self._stacks[n] for value, n in self._yielded.items()}
        stacks |= zip(inputs[op.carries :], self._sequences, strict=False)
        for bundle, stack in zip(self._bundles, self._stacks[len(op.yields) :], strict=True):
            stacks |= zip(bundle.values, bundle.unpacked(stack), strict=True)
        for carry, n in self._delayed.items():
            stacks[carry] = previous_states(
                op, self._initial[inputs.index(carry)], self._stacks[n], self._lengths
            )
        return stacks

    def _fixed(self) -> dict[Value, Tensor]:
        inputs = self._body.inputs[self._op.carries + self._op.sequences :]
        return dict(zip(inputs, self._invariants, strict=True))

    def _held_by(self, stacked: Value) -> list[Value]:
        """A yield stands for what it was cast from, unless it is the only thing rounded to 16 bits."""
        node = stacked.producer
        if node is None:
            return []
        if node.op == p.Cast.name and stacked.dtype.is_float:
            (source,) = node.operands
            is_exact = stacked.dtype.itemsize > source.dtype.itemsize and source.dtype.is_float
            # A GPU's elementwise scan takes as long as its bytes do, so there 16-bit inputs count too.
            rounded = {*self._narrowed.values(), *(x.dtype for x in self._sequences if self._for_gpu)}
            if source.producer and (is_exact or (source.dtype.is_float and stacked.dtype in rounded)):
                return [stacked, source]
        return [stacked]

    def _dtype(self, value: Value) -> DType:
        return self._narrowed.get(value, value.dtype)

    def _cost(self, value: Value) -> int:
        assert value.type is not None
        size = self._builder.guards.hint(value.type.size) * self._dtype(value).itemsize
        # Of equal cuts, a whole image is better than its slices, each of which would be copied.
        size += value in self._images
        # And a value is better than its transpose, which would be stored with strides.
        size += value.producer is not None and value.producer.op == p.Transpose.name
        return size if self._rows.lead(value) else size * _MISPLACED_COST


class _AllSteps:
    """Computes a body's values for all steps at once. The stacks in `clean` are zero past each row's
    length."""

    def __init__(
        self,
        builder: Builder,
        op: p.Scan,
        body: Joint,
        rows: Rows,
        stacks: dict[Value, Tensor],
        fixed: dict[Value, Tensor],
        clean: Collection[Value],
    ) -> None:
        self._op, self._body, self._rows, self._clean = op, body, rows, set(clean)
        #: A sum that has a stack of its own is taken from that, since its factors may have none.
        self._given = set(stacks)
        self._known = {
            v: Members(cast(reshape(x, (op.steps, *v.shape)), v.dtype), 0) for v, x in stacks.items()
        }
        self._known |= {value: Members(x) for value, x in fixed.items()}
        self._batcher = Batcher(builder, op.steps)

    def stack(self, value: Value) -> Tensor:
        """Whatever lay in the padding, it is zero there."""
        stack, source = self._members(value).along(0, self._op.steps), value
        while source not in self._clean and source.producer and source.producer.op in (*VIEWS, p.Cast.name):
            source = source.producer.operands[0]
        return stack if source in self._clean else self._rows.cleared(value, stack)

    def summed(self, value: Value) -> Tensor:
        factors, node = _factors(value), value.producer
        assert node is not None
        if factors == (value,) or value in self._given:
            return reduce("add", self.stack(value), [0], keep=False)
        if node.op == p.Matmul.name:
            return summed_product(self.stack(factors[0]), self.stack(factors[1]), [0])
        if node.op == p.ConvGradient.name:
            x, g = (reshape(self.stack(y), (self._op.steps * y.shape[0], *y.shape[1:])) for y in factors)
            return x.builder.emit(p.primitive_of(node), x, g)
        op, table = p.Scatter(**node.attributes), self._members(node.operands[0]).tensor
        updates, *indices = map(self.stack, factors)
        return table.builder.emit(op, table, Members(updates, 0).along(op.axis, self._op.steps), *indices)

    def _members(self, value: Value) -> Members:
        for node in self._body.nodes_for([value], self._known):
            known = {x: self._known[x] for x in node.operands}
            if self._rows.needs_filling(node) and any(x.axis is not None for x in known.values()):
                stacks = {x: y.along(0, self._op.steps) for x, y in known.items()}
                known = {x: Members(self._rows.cleared(node.outputs[0], y, 1), 0) for x, y in stacks.items()}
            self._batcher.nodes([node], known)
            self._known.update((y, known[y]) for y in node.outputs)
        return self._known[value]


def _factors(term: Value) -> tuple[Value, ...]:
    """What must be stacked to sum it over the steps. A product and a scatter into zeros take that sum
    along."""
    node = term.producer
    assert node is not None
    if node.op in (p.Matmul.name, p.ConvGradient.name):
        return node.operands
    if node.op == p.Scatter.name and node.attributes["combine"] == "add":
        table = node.operands[0]
        while table.producer and table.producer.op in VIEWS:
            table = table.producer.operands[0]
        if table.producer and table.producer.op == p.Constant.name:
            return node.operands[1:]
    return (term,)


def _narrowed(body: Joint, varying: set[Value]) -> dict[Value, DType]:
    """The sums of products with a 16-bit factor, which are saved in that dtype. Gates are saved before their
    activations: a sigmoid that had been rounded to 1 would pass no gradient."""
    found: dict[Value, DType] = {}
    for node in body.nodes:
        result, dtypes = node.outputs[0], None
        if node.op in (p.Matmul.name, p.Conv.name):
            dtypes = [x.dtype for x in node.operands if x.dtype is not x.dtype.computed_as]
        elif node.op in VIEWS or p.primitive_of(node) in (p.Pointwise("add"), p.Pointwise("sub")):
            changing = [x for x in node.operands if x in varying]
            dtypes = [found[x] for x in changing] if all(x in found for x in changing) else None
        if dtypes and result in body.forward:
            found[result] = dtypes[0]
    return found
