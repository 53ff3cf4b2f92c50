"""The text form of a typed graph, printed and parsed. Its syntax is Python's, and it is never executed.

    def main(v0: float32[s0, 4]):
        v1: float32[4, s0] = transpose(v0, order=(1, 0), sources={3})
        return v1

A region is a nested function, passed before the operands. A node with several results declares them first.
A symbol whose bounds are not the usual ones is declared at the top, as `s0 = symbol(0, 9)`.
"""

import ast
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np

from recurro.errors import ModelError
from recurro.ir.dims import FUNCTIONS, Expr, Symbol, symbols_of
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph, Node, TensorType, Value

_DTYPES = {dtype.value: dtype for dtype in DType}
_ARITHMETIC: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def to_text(graph: IRGraph, *, max_elements: int | None = None, sources: bool = True) -> str:
    """A constant of more than `max_elements` is printed as `...`, and then the text does not parse."""
    printer = _Printer(max_elements, sources)
    lines = list(printer.graph("main", graph))
    unusual = (symbol for symbol in printer.symbols if symbol != Symbol(symbol.name))
    return "\n".join([*(f"{s} = symbol({s.low}, {s.high})" for s in unusual), *lines]) + "\n"


def from_text(text: str) -> IRGraph:
    try:
        *declarations, main = ast.parse(text).body
        parser = _Parser()
        for declaration in declarations:
            parser.declare(declaration)
        return parser.graph(main)
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ModelError(f"not the text of a graph: {error}") from None


class _Printer:
    def __init__(self, max_elements: int | None, sources: bool) -> None:
        self.symbols: dict[Symbol, None] = {}
        self._max_elements, self._sources = max_elements, sources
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
        if self._sources and node.sources:
            arguments.append(f"sources={{{', '.join(map(str, sorted(node.sources)))}}}")
        op = f"{node.op}_" if node.regions and node.op != "scan" else node.op  # `if` and `while` are Python's
        declared, call = list(map(self._declare, node.outputs)), f"{op}({', '.join(arguments)})"
        if len(declared) == 1:
            yield f"{declared[0]} = {call}"
        else:
            yield from declared
            yield f"[{', '.join(self._names[value] for value in node.outputs)}] = {call}"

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


class _Parser:
    def __init__(self) -> None:
        self._names: dict[str, Any] = {**_DTYPES, "inf": math.inf, "nan": math.nan}

    def declare(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("symbol"), [low, high])):
                self._names[name] = Symbol(name, self._literal(low), self._literal(high)).dim
            case _:
                raise _unexpected("a symbol", statement)

    def graph(self, function: ast.stmt) -> IRGraph:
        if not (isinstance(function, ast.FunctionDef) and isinstance(end := function.body[-1], ast.Return)):
            raise _unexpected("a function that ends in a return", function)
        inputs = {arg.arg: Value(self._type(arg.annotation or arg)) for arg in function.args.args}
        scope: dict[str, Value | IRGraph] = dict(inputs)
        nodes = []
        for statement in function.body[:-1]:
            match statement:
                case ast.FunctionDef(name):
                    scope[name] = self.graph(statement)
                case ast.AnnAssign(ast.Name(name) as target, annotation, call):
                    scope[name] = Value(self._type(annotation))
                    nodes += [] if call is None else [self._node([target], call, scope)]
                case ast.Assign([ast.List(targets) | ast.Tuple(targets)], call):
                    nodes.append(self._node(targets, call, scope))
                case _:
                    raise _unexpected("a node", statement)
        returned = end.value.elts if isinstance(end.value, ast.Tuple) else [end.value] if end.value else []
        return IRGraph(tuple(inputs.values()), tuple(nodes), _values(returned, scope))

    def _node(self, targets: list[ast.expr], call: ast.expr, scope: Mapping[str, Value | IRGraph]) -> Node:
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise _unexpected("an op", call)
        named = (scope.get(arg.id) for arg in call.args if isinstance(arg, ast.Name))
        regions = tuple(region for region in named if isinstance(region, IRGraph))
        attributes = {str(keyword.arg): self._literal(keyword.value) for keyword in call.keywords}
        sources = frozenset(attributes.pop("sources", ()))
        operands, outputs = _values(call.args[len(regions) :], scope), _values(targets, scope)
        return Node(call.func.id.removesuffix("_"), operands, outputs, attributes, regions, sources=sources)

    def _type(self, tree: ast.expr | ast.arg) -> TensorType:
        match tree:
            case ast.Name(name) if name in _DTYPES:
                return TensorType(_DTYPES[name], ())
            case ast.Subscript(ast.Name(name), dims) if name in _DTYPES:
                shape = self._literal(dims)
                return TensorType(_DTYPES[name], shape if isinstance(shape, tuple) else (shape,))
        raise _unexpected("a type", tree)

    def _literal(self, tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(int() | float() | str() as value):
                return value
            case ast.Name(name):
                return self._names.setdefault(name, Symbol(name).dim)
            case ast.Tuple(elements) | ast.Set(elements):
                return tuple(map(self._literal, elements))
            case ast.UnaryOp(ast.USub(), operand):
                return -self._literal(operand)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _ARITHMETIC[type(op)](self._literal(left), self._literal(right))
            case ast.Call(ast.Name(name), [left, right]) if name in FUNCTIONS:
                return FUNCTIONS[name](self._literal(left), self._literal(right))
            case ast.Call(annotation, elements):
                declared: Any = self._type(annotation)
                array = np.array(list(map(self._literal, elements)), declared.dtype.numpy)
                if len(elements) == 1:
                    return np.broadcast_to(array.reshape(()), declared.shape)
                return array.reshape(declared.shape)
        raise _unexpected("a literal", tree)


def _values(names: list[ast.expr], scope: Mapping[str, Value | IRGraph]) -> tuple[Value, ...]:
    values = []
    for name in names:
        if not (isinstance(name, ast.Name) and isinstance(value := scope.get(name.id), Value)):
            raise _unexpected("a value of this graph", name)
        values.append(value)
    return tuple(values)


def _unexpected(expected: str, tree: ast.expr | ast.stmt | ast.arg) -> SyntaxError:
    return SyntaxError(f"line {tree.lineno}: expected {expected}, got {ast.unparse(tree)!r:.80}")
