"""Parses the text form of a graph, so that a test of a pass is a before and an after in plain text."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from recurro.errors import ModelError
from recurro.ir.dims import FUNCTIONS, Symbol
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Node, TensorType, Value

_DTYPES = {dtype.value: dtype for dtype in DType}
_ARITHMETIC: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def from_text(text: str) -> IRGraph:
    try:
        *declarations, main = ast.parse(text).body
        parser = _Parser()
        for declaration in declarations:
            parser.declare(declaration)
        return parser.graph(main)
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ModelError(f"not the text of a graph: {error}") from None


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
