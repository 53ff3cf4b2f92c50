"""The driver of rewrite rules. It builds a graph again, and offers each new node to the rules for its op.

What a rule emits is offered in turn. Constants fold, equal nodes are shared, and invariants leave loops.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Node, TensorType
from recurro.ir.guards import Guards
from recurro.ops import control
from recurro.ops import primitives as p
from recurro.ops.builder import Builder, Scope, Tensor, reshape
from recurro.ops.folding import known_value
from recurro.ops.measuring import measured_symbols
from recurro.ops.primitives.sources import without_repeats

P = TypeVar("P", bound=p.Primitive)
#: Takes the op and its operands. Gives an equal tensor, or None if it does not apply.
Rule: TypeAlias = Callable[..., Tensor | None]
R = TypeVar("R", bound=Rule)
#: The same for a scan, whose body comes before its operands.
ScanRule: TypeAlias = Callable[[p.Scan, IRGraph, Sequence[Tensor]], list[Tensor] | None]

#: Rules that rules set off go this deep, and no deeper.
MAX_DEPTH = 24
#: Constants of up to this many elements are shared by value, and larger ones by their memory.
MAX_COMPARED = 256


class Rules:
    """Rules by op, tried in the order in which they were added, and perhaps one `for_scans`.

    Unless it `keeps_gradients`, a custom gradient gives way to its results.
    """

    def __init__(self, for_scans: ScanRule | None = None, *, keeps_gradients: bool = True) -> None:
        self.for_scans, self.keeps_gradients = for_scans, keeps_gradients
        self.by_op: dict[type[p.Primitive], list[Rule]] = {}

    def on(self, *ops: type[p.Primitive]) -> Callable[[R], R]:
        def add(rule: R) -> R:
            for op in ops:
                self.by_op.setdefault(op, []).append(rule)
            return rule

        return add

    def builder(self, guards: Guards) -> Builder:
        """One that offers each new node to the rules, and shares equal nodes."""
        return _Rewriter(guards, self)

    def apply(self, graph: IRGraph, guards: Guards) -> IRGraph:
        builder = _Rewriter(guards, self)
        inputs = [builder.input(TensorType(x.dtype, x.shape), x.name) for x in graph.inputs]
        return builder.finish(builder.rebuild(graph, inputs))


def made_by(x: Tensor, kind: type[P], *, sole: bool = False) -> tuple[P, Sequence[Tensor]] | None:
    """The op and operands that gave `x`, if the op is of this kind. What a rule then emits does its work too.

    With `sole`, only if nothing else uses `x`.
    """
    builder = x.builder
    assert isinstance(builder, _Rewriter)
    op, operands = builder.origins.get(x, (None, ()))
    if not isinstance(op, kind) or (sole and builder.uses[x] > 1):
        return None
    assert x.value.producer is not None
    builder.sources |= x.value.producer.sources
    return op, operands


def emit(op: p.Primitive, *operands: Tensor) -> Tensor:
    return operands[0].builder.emit(op, *operands)


class _Rewriter(Builder):
    def __init__(self, guards: Guards, rules: Rules) -> None:
        super().__init__(guards)
        self.origins: dict[Tensor, tuple[p.Primitive, Sequence[Tensor]]] = {}
        #: How often the old graph used the values that a tensor stands for.
        self.uses: Counter[Tensor] = Counter()
        self._rules, self._for_scans = rules, rules.for_scans
        self._shared: dict[Hashable, Tensor] = {}
        self._depth = 0
        #: How many scans of several steps are open.
        self._scans = 0

    def rebuild(self, graph: IRGraph, inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = dict(zip(graph.inputs, inputs, strict=True))
        uses = Counter(graph.outputs)
        uses.update(value for node in graph.nodes for value in set(node.operands))
        outer = self.sources
        for node in graph.nodes:
            self.sources = node.sources
            operands = [tensors[value] for value in node.operands]
            for value, tensor in zip(node.outputs, self._rebuild_node(node, operands), strict=True):
                tensors[value] = tensor
                self.uses[tensor] += uses[value] - (tensor in operands)
        self.sources = outer
        return [tensors[value] for value in graph.outputs]

    def constant(self, value: Any, dtype: DType | None = None) -> Tensor:
        tensor = super().constant(value, dtype)
        array = tensor.known
        if array is None:
            return tensor
        stored = without_repeats(array)
        if array.dtype == object:
            content: Hashable = tuple(array.flat)
        else:
            content = stored.tobytes() if stored.size <= MAX_COMPARED else (array.ctypes.data, array.strides)
        return self._shared.setdefault((tensor.type, stored.shape, content), tensor)

    def emit_many(
        self, op: p.Primitive, operands: Sequence[Tensor], regions: Sequence[IRGraph] = ()
    ) -> list[Tensor]:
        if regions:
            results = self._try_scan_rule(op, regions[0], operands) if isinstance(op, p.Scan) else None
            return results or super().emit_many(op, operands, regions)
        key = (repr(op), *operands)  # The text tells 0.0 from -0.0.
        if (found := self._shared.get(key)) is not None and self._is_open(found.scope):
            assert found.value.producer is not None
            found.value.producer.sources |= self.sources
            return [found]
        if (rewritten := self._try_rules(op, operands)) is not None:
            return [rewritten]
        (result,) = super().emit_many(op, operands)
        if result.scope is not None:
            self._shared[key], self.origins[result] = result, (op, operands)
        return [result]

    def _try_rules(self, op: p.Primitive, operands: Sequence[Tensor]) -> Tensor | None:
        sources, result = self.sources, None
        self._depth += 1
        for rule in self._rules.by_op.get(type(op), ()) if self._depth <= MAX_DEPTH else ():
            result = rule(op, *operands)
            self.sources = sources
            if result is not None:
                break
        self._depth -= 1
        return result

    def _try_scan_rule(self, op: p.Scan, body: IRGraph, operands: Sequence[Tensor]) -> list[Tensor] | None:
        """The scans that the rule emits are not offered to it."""
        rule, self._for_scans = self._for_scans, None
        results = rule(op, body, operands) if rule else None
        self._for_scans = rule
        return results

    def _is_open(self, scope: Scope | None) -> bool:
        current: Scope | None = self._scope
        while current is not None and current is not scope:
            current = current.parent
        return current is scope

    def _rebuild_node(self, node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
        match op := p.primitive_of(node):
            case p.Constant() | p.Dims():
                return [self.constant(known_value(node.outputs[0]), node.outputs[0].dtype)]
            case p.Scan(is_single_step=True) if self._scans or measured_symbols(self):
                # One step is no recurrence, and joins the scan, or the loop over measured rows, around it.
                return op.single_step(partial(self.rebuild, node.regions[0]), operands, reshape)
            case p.Scan():
                return self._rebuild_scan(op, node.regions[0], operands)
            case p.CustomGradient(count) if not self._rules.keeps_gradients:
                return list(operands[:count])
            case p.ChunkScan() | p.CustomGradient():
                return self.emit_many(op, operands, [self._rules.apply(node.regions[0], self.guards)])
            case p.While(count):
                body, invariants = node.regions[0], operands[count:]
                return control.while_loop(
                    lambda state: self.rebuild(body, [*state, *invariants]), operands[:count]
                )
            case p.Sized(symbol):
                self.bind(symbol, operands[0])
                return self.unbind(self.rebuild(node.regions[0], operands[1:]))
            case p.If():
                (then, otherwise), rest = node.regions, operands[1:]
                if (known := operands[0].known) is not None:
                    return self.rebuild(then if known else otherwise, rest)
                return control.branch(
                    operands[0], lambda: self.rebuild(then, rest), lambda: self.rebuild(otherwise, rest)
                )
        return self.emit_many(op, operands)

    def _rebuild_scan(self, op: p.Scan, body: IRGraph, operands: Sequence[Tensor]) -> list[Tensor]:
        """A carry that the body passes on unchanged becomes an invariant, unless each row has its own."""
        carries, sequences, invariants, lengths = op.split(operands)
        moving = [n for n in range(op.carries) if op.is_packed or body.outputs[n] is not body.inputs[n]]

        def with_moving(values: Sequence[Tensor]) -> list[Tensor]:
            changed = dict(zip(moving, values, strict=True))
            return [changed.get(n, carry) for n, carry in enumerate(carries)]

        def step(state: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            self._scans += not op.is_single_step
            results = self.rebuild(body, [*with_moving(state), *current, *invariants])
            self._scans -= not op.is_single_step
            return [results[n] for n in moving], results[op.carries :]

        start = [carries[n] for n in moving]
        last, stacks = control.scan(
            self, step, start, sequences, op.steps, reverse=op.reverse, lengths=lengths, longest=op.longest
        )
        return [*with_moving(last), *stacks]
