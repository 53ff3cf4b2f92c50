"""Prints a program, for people who debug the lowering or an engine."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from recurro.ir.dims import Symbol
from recurro.lower.kernels import Branch, Contraction, Loop, Map, Product, Program, Step, Store, Write
from recurro.lower.scalar import Apply, Buffer, Load, Number, Read, Scalar, Slot, extent, walk


def describe(program: Program) -> str:
    return "\n".join(_Printer().steps(program.steps))


def _part(part: object, texts: dict[Scalar, str]) -> str:
    if isinstance(part, tuple):
        return f"[{', '.join(_part(x, texts) for x in part)}]"
    if isinstance(part, Symbol):
        return _axes([part])
    return texts[part] if isinstance(part, Scalar) else repr(part) if isinstance(part, str) else str(part)


def _axes(axes: Iterable[Symbol]) -> str:
    return f"({', '.join(f'{axis.name} < {extent(axis)}' for axis in axes)})"


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Buffer | Slot, str] = {}

    def steps(self, steps: Iterable[Step]) -> Iterator[str]:
        for step in steps:
            yield from self._step(step)

    def _step(self, step: Step) -> Iterator[str]:
        if isinstance(step, Map):
            yield f"{'ordered ' * step.ordered}map {_axes(step.axes)}"
            yield from _indented(self._body((), step.stores))
        elif isinstance(step, Contraction):
            yield f"contraction batch {_axes(step.batch)} rows {_axes(step.rows)} unit {_axes([step.unit])}"
            yield from _indented(self._body(step.products, step.stores))
        elif isinstance(step, Loop):
            use = f"with {step.measured} =" if step.measured else "while"
            condition = f" {use} {self._name(step.condition)}" if step.condition else ""
            yield f"loop {_axes([step.counter])}{condition}: {step.reason}"
            yield from _indented(self.steps(step.steps))
        elif isinstance(step, Branch):
            yield f"if {self._name(step.condition)}"
            yield from _indented(self.steps(step.then))
            yield "else"
            yield from _indented(self.steps(step.otherwise))
        else:
            yield f"recurrence {_axes([step.time, step.group, step.row])} reverse {list(step.reverse)}"
            if packing := step.packing:
                yield f"  packed {_axes([packing.entry])}"
            for carry in step.carries:
                slots = f"{self._name(carry.following)} to {self._name(carry.current)}"
                yield f"  carry {slots} {_axes([carry.unit])}"
                first = Write(carry.current, carry.unit.dim, carry.initial)
                yield from _indented(_indented(self._body((), [first, *carry.finals])))
            for stage in step.stages:
                yield f"  stage {_axes([stage.unit])}"
                yield from _indented(_indented(self._body(stage.products, [*stage.writes, *stage.stores])))

    def _body(self, products: Sequence[Product], results: Sequence[Store | Write]) -> Iterator[str]:
        roots = [
            *(x for term in products for x in term.scalars),
            *(x for result in results for x in result.scalars),
        ]
        order = walk(roots)
        uses = Counter([*roots, *(child for x in order for child in x.children)])
        texts: dict[Scalar, str] = {}
        for x in order:
            texts[x] = self._scalar(x, texts)
            if x.children and uses[x] > 1:
                yield f"v{len(texts)} = {texts[x]}"
                texts[x] = f"v{len(texts)}"
        for term in products:
            valid = f" where {list(term.valid)}" if term.valid else ""
            for number, weight in term.weights.items():
                added = f"{texts[term.operand]} * {texts[weight]}"
                yield f"sum {number} += {added} over {_axes(term.axes)}{valid}"
        for result in results:
            if isinstance(result, Write):
                yield f"{self._name(result.slot)}[{result.unit}] = {texts[result.value]}"
            else:
                yield from (f"{symbol} = {texts[index]}" for symbol, index in result.indices)
                yield f"{self._name(result.buffer)}[{result.offset}] = {texts[result.value]}"

    def _scalar(self, scalar: Scalar, texts: dict[Scalar, str]) -> str:
        match scalar:
            case Number(value):
                return str(value)
            case Load(place, index) | Read(place, index):
                return f"{self._name(place)}[{index}]"
            case Apply(function, operands):
                return f"{function}({', '.join(texts[x] for x in operands)})"
        return f"{type(scalar).__name__.lower()}({', '.join(_part(x, texts) for x in scalar.parts)})"

    def _name(self, place: Buffer | Slot) -> str:
        role = "slot" if isinstance(place, Slot) else place.role
        return self._names.setdefault(place, f"{role}{len(self._names)}")
