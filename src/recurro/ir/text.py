"""Prints a typed graph as text. The syntax is Python's, but the text is never executed.

    def main(v0: float32[s0, 4]):
        v1: float32[4, s0] = transpose(v0, order=(1, 0), sources={3})
        return v1

A region is a nested function, passed before the operands. A node with several results declares them first.
A symbol whose bounds are not the usual ones is declared at the top, as `s0 = symbol(0, 9)`.
The tests parse this form, in `tests/support/ir_parser.py`.
"""

from collections.abc import Collection, Iterator
from itertools import count
from typing import Any

import numpy as np

from recurro.ir.dims import Expr, Symbol, symbols_of
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph, Node, Value


def to_text(graph: IRGraph, *, max_elements: int | None = None) -> str:
    """With `max_elements`, longer constants and lists of sources get a `...`, and the text does not parse."""
    printer = _Printer(max_elements)
    lines = list(printer.graph("main", graph))
    unusual = (symbol for symbol in printer.symbols if symbol != Symbol(symbol.name))
    return "\n".join([*(f"{s} = symbol({s.low}, {s.high})" for s in unusual), *lines]) + "\n"


class _Printer:
    def __init__(self, max_elements: int | None) -> None:
        self.symbols: dict[Symbol, None] = {}
        self._max_elements = max_elements
        self._names: dict[Value, str] = {}
        self._regions = count()

    def graph(self, name: str, graph: IRGraph) -> Iterator[str]:
        yield f"def {name}({', '.join(map(self._declare, graph.inputs))}):"
        for node in graph.nodes:
            yield from (f"    {line}" for line in self._node(node))
        yield f"    return {', '.join(self._names[value] for value in graph.outputs)}".rstrip()

    def _node(self, node: Node) -> Iterator[str]:
        arguments = []
        for region in node.regions:
            arguments.append(f"region{next(self._regions)}")
            yield from self.graph(arguments[-1], region)
        arguments += (self._names[value] for value in node.operands)
        arguments += (f"{key}={self._literal(value)}" for key, value in node.attributes.items())
        if node.sources:
            arguments.append(f"sources={{{self._numbers(node.sources)}}}")
        op = f"{node.op}_" if node.regions and node.op != "scan" else node.op  # `if` and `while` are Python's
        declared, call = list(map(self._declare, node.outputs)), f"{op}({', '.join(arguments)})"
        if len(declared) == 1:
            yield f"{declared[0]} = {call}"
        else:
            yield from declared
            yield f"[{', '.join(self._names[value] for value in node.outputs)}] = {call}"

    def _numbers(self, numbers: Collection[int]) -> str:
        shown = sorted(numbers)[: self._max_elements]
        return ", ".join([*map(str, shown), *["..."] * (len(shown) < len(numbers))])

    def _declare(self, value: Value) -> str:
        name = self._names.setdefault(value, f"v{len(self._names)}")
        return f"{name}: {self._type(value.dtype, value.shape)}"

    def _type(self, dtype: DType, shape: tuple[Any, ...]) -> str:
        return f"{dtype}[{', '.join(map(self._literal, shape))}]" if shape else str(dtype)

    def _literal(self, value: Any) -> str:
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, tuple):
            return f"({', '.join(map(self._literal, value))}{',' * (len(value) == 1)})"
        if isinstance(value, Expr):
            for symbol in sorted(value.symbols, key=repr):
                self.symbols.update(dict.fromkeys([*symbols_of(symbol.high), symbol]))
        return repr(value) if isinstance(value, str) else str(value)

    def _array(self, array: Array) -> str:
        """One element stands for all, where the array only repeats it."""
        dtype = DType.of(array.dtype)
        stored = array[(0,) * array.ndim] if array.size and not any(array.strides) else array
        if self._max_elements is not None and stored.size > self._max_elements:
            return f"{self._type(dtype, array.shape)}(...)"
        elements = np.ravel(stored).astype(dtype.computed_as.numpy)
        return f"{self._type(dtype, array.shape)}({', '.join(map(str, elements))})"
