"""Finds the logarithm of a gate in how the gate was made, without taking it."""

from recurro.ir.dtype import DType
from recurro.ir.graph import Value
from recurro.ops import primitives as p
from recurro.ops.array import cast, full, where
from recurro.ops.builder import Tensor, pointwise


def logarithm_of(x: Tensor, dtype: DType) -> Tensor | None:
    """A tensor with the gradients that log |x| has, but other values. None if those need a division."""
    node = x.value.producer
    if not x.dtype.is_float or (node is not None and node.op == p.Constant.name):
        return full(x.builder, x.shape, 0, dtype)
    if node is None:
        return None
    op, operands = p.primitive_of(node), [Tensor(x.builder, value, x.scope) for value in node.operands]
    if op == p.Pointwise("exp"):
        return cast(operands[0], dtype)
    if op == p.Pointwise("sigmoid"):
        return cast(operands[0], dtype) * pointwise("detach", 1 - cast(x, dtype))
    match op, [logarithm_of(operand, dtype) for operand in operands]:
        case p.Pointwise("select"), [_, Tensor() as a, Tensor() as b]:
            return where(operands[0], a, b)
        case p.Pointwise("mul"), [Tensor() as a, Tensor() as b]:
            return a + b
        case p.Pointwise("neg") | p.Cast(), [a]:
            return a
        case p.Reshape() | p.Transpose() | p.Broadcast(), [Tensor() as a]:
            return x.builder.emit(op, a)
    return None


def may_be_negative(gate: Value) -> bool:
    """For a gate that has a `logarithm_of`."""
    if (node := gate.producer) is None or gate.dtype is DType.BOOL:
        return gate.dtype is not DType.BOOL
    op = p.primitive_of(node)
    if isinstance(op, p.Constant):
        return bool((op.value < 0).any())
    if not gate.dtype.is_float:
        return True
    is_positive = op in (p.Pointwise("exp"), p.Pointwise("sigmoid"))
    return not is_positive and (op == p.Pointwise("neg") or any(map(may_be_negative, node.operands)))
