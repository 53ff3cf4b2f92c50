"""Writes LLVM IR as text. This is the only place where instructions are spelled.

An instruction without side effects is written once, in the outermost scope that has all its operands. So
callers compute what they need where they need it, and the invariant parts land outside their loops.

Values have Python's operators. A Python number takes the type of the other operand, and a scalar is spread
over the other operand's lanes. Integer arithmetic wraps.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeAlias

from recurro.engines.cpu.llvm.types import FLAG, INDEX, POINTER, Type, type_of
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dtype import DType

Operand: TypeAlias = "LlvmValue | float"
#: An int64 that may be known already.
Index: TypeAlias = "LlvmValue | int"
Ordering: TypeAlias = Literal["monotonic", "acquire", "release", "seq_cst"]

#: `Writer.zeros` points to this many zero bytes.
ZERO_BYTES = 256

_NAME, _GLOBAL = re.compile(r"%v\d+"), re.compile(r"@(\w+)")
#: For floats, signed integers and unsigned integers.
_OPCODES = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}


class _Scope:
    """A scope is a function's body, a loop's, or one side of a condition.

    It joins its parent's lines when it ends.
    """

    __slots__ = ("block", "certain", "code", "depth", "lines", "open")

    def __init__(self, code: Writer, block: str, parent: _Scope | None = None, always: bool = False) -> None:
        #: Weak, since the writer holds its scopes and values.
        self.code: Writer = weakref.proxy(code)
        self.block, self.open = block, True
        self.lines = [f"{block}:"]
        self.depth: int = parent.depth + 1 if parent else 0
        #: The outermost scope that never runs without this one, or None if that is this one.
        self.certain: _Scope | None = (parent.certain or parent) if parent and always else None


class LlvmValue:
    """A value is the result of an instruction, or a constant, whose `number` is then set."""

    __slots__ = ("lanes", "name", "narrow", "number", "scope", "sum", "type", "typed")

    def __init__(self, type: Type, name: str, scope: _Scope, number: float | None = None) -> None:
        self.type, self.name, self.scope, self.number = type, name, scope, number
        self.lanes = type.lanes
        self.typed = f"{type.text} {name}"
        #: Set on an index that is another plus a constant, so that the constant can move into addresses.
        self.sum: tuple[LlvmValue, int] | None = None
        #: Set on a float32 that was widened from bfloat16, to those bits, which then need no rounding again.
        self.narrow: LlvmValue | None = None

    @property
    def code(self) -> Writer:
        return self.scope.code

    @property
    def dtype(self) -> DType:
        assert self.type.dtype is not None
        return self.type.dtype

    def __add__(self, other: Operand) -> LlvmValue:
        if self.type is not INDEX or not isinstance(other, int):
            return self.code.binary("+", self, other)
        base, addend = self.sum or (self, 0)
        if addend + other == 0:
            return base
        result = self.code.binary("+", base, addend + other)
        result.sum = (base, addend + other)
        return result

    def __sub__(self, other: Operand) -> LlvmValue:
        known = self.type is INDEX and isinstance(other, int)
        return self + -other if known else self.code.binary("-", self, other)

    def __mul__(self, other: Operand) -> LlvmValue:
        return self if other == 1 else self.code.binary("*", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> LlvmValue:
        return self.code.binary("-", other, self)

    def __truediv__(self, other: Operand) -> LlvmValue:
        """Integers round toward zero, and their divisor must not be zero."""
        return self.code.binary("/", self, other)

    def __rtruediv__(self, other: Operand) -> LlvmValue:
        return self.code.binary("/", other, self)

    def __neg__(self) -> LlvmValue:
        return self.code.pure(self.type, f"fneg {self.typed}", self) if self.type.is_float else 0 - self

    def __abs__(self) -> LlvmValue:
        return self.code.intrinsic("fabs", self) if self.type.is_float else self.code.maximum(self, -self)

    def __and__(self, other: Operand) -> LlvmValue:
        return self.code.binary("&", self, other)

    def __or__(self, other: Operand) -> LlvmValue:
        return self.code.binary("|", self, other)

    def __xor__(self, other: Operand) -> LlvmValue:
        return self.code.binary("^", self, other)

    def __invert__(self) -> LlvmValue:
        return self ^ -1

    def __lshift__(self, other: Operand) -> LlvmValue:
        return self.code.binary("<<", self, other)

    def __rshift__(self, other: Operand) -> LlvmValue:
        return self.code.binary(">>", self, other)

    def __lt__(self, other: Operand) -> LlvmValue:
        return self.code.binary("<", self, other)

    def __le__(self, other: Operand) -> LlvmValue:
        return self.code.binary("<=", self, other)

    def __gt__(self, other: Operand) -> LlvmValue:
        return self.code.binary("<", other, self)

    def __ge__(self, other: Operand) -> LlvmValue:
        return self.code.binary("<=", other, self)

    def equals(self, other: Operand) -> LlvmValue:
        return self.code.binary("==", self, other)

    def differs(self, other: Operand) -> LlvmValue:
        """True also where either is NaN."""
        return self.code.binary("!=", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when the code runs")


@dataclass
class OpenLoop:
    """An open loop is one whose body is being written.

    The body reads `values` and sets them for the next pass; after the loop they are the last ones. In a
    `repeat`, the body also sets `again`.
    """

    values: list[LlvmValue]
    index: Index = 0
    again: LlvmValue | None = None


class Module:
    """A module is some functions for one target, with the declarations that they need.

    Its text is taken whole, or in pieces that are assembled apart and linked.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, None] = {}
        self._definitions: list[str] = []
        self._names: dict[str, str] = {}
        #: The number of definitions in the pieces so far, and how later pieces declare their functions.
        self._taken = 0
        self._earlier: dict[str, str] = {}
        #: The lines of the functions that are in no piece yet.
        self.waiting_lines = 0

    def define(self, name: str, code: Writer, exported: bool = False) -> str:
        """Adds a function and returns its name, which is an earlier function's if that has the same text."""
        text = code.text()
        if not exported and text in self._names:
            return self._names[text]
        self._names[text] = name
        self.waiting_lines += text.count("\n")
        result = code.result.text if code.result else "void"
        self._definitions.append(f"define {'' if exported else 'internal '}{result} @{name}{text}")
        return name

    def define_data(self, name: str, data: bytes) -> str:
        """Adds read-only bytes that start at a multiple of 64, and returns their name."""
        escaped = "\\" + data.hex("\\") if data else ""
        self._definitions.append(f'@{name} = private constant [{len(data)} x i8] c"{escaped}", align 64')
        return name

    def text(self) -> str:
        return self._text_of(self._definitions)

    def next_piece(self) -> str:
        """The text of a module with the functions since the last piece. Later pieces may call them."""
        own = [x.replace("define internal ", "define hidden ", 1) for x in self._definitions[self._taken :]]
        named = dict.fromkeys(name for definition in own for name in _GLOBAL.findall(definition))
        declared = [self._earlier[name] for name in named if name in self._earlier]
        for head in (x[len("define") : x.index(" {\n")] for x in own):
            self._earlier[_GLOBAL.findall(head)[0]] = f"declare{head}"
        self._taken, self.waiting_lines = len(self._definitions), 0
        return self._text_of([*own, *declared])

    def _text_of(self, parts: Sequence[str]) -> str:
        # Without this, LLVM splits 512-bit vectors on the processors that it thinks are slowed by them.
        width = f'"prefer-vector-width"="{8 * self.target.vector_bytes}"'
        return "\n".join([*parts, *self.declarations, f"attributes #0 = {{ nounwind {width} }}", ""])


class Writer:
    """A writer writes one function of a module, an instruction at a time."""

    def __init__(self, module: Module, result: Type | None = None) -> None:
        self.module, self.target, self.result = module, module.target, result
        #: Whether rounding to bfloat16 may flush denormals to zero.
        self.may_flush = False
        self._root = self._scope = _Scope(self, "start")
        self._parameters: list[LlvmValue] = []
        self._known: dict[str, LlvmValue] = {}
        self._constants: dict[tuple[Type, str], LlvmValue] = {}
        self._first_lanes: dict[str, int] = {}
        self._count = 0
        #: The values of functions of dims that `indexes.py` has written, by what they were written from.
        self.indexes: dict[Hashable, Index] = {}

    def parameter(self, type: Type) -> LlvmValue:
        """Adds a parameter, at any time."""
        self._parameters.append(LlvmValue(type, f"%p{len(self._parameters)}", self._root))
        return self._parameters[-1]

    def text(self) -> str:
        parameters = ", ".join(parameter.typed for parameter in self._parameters)
        end = "unreachable" if self.result else "ret void"
        return "\n".join([f"({parameters}) #0 {{", *self._root.lines, end, "}\n"])

    # Constants and arithmetic.

    def constant(self, number: float, dtype: DType | None = DType.I64, lanes: int = 1) -> LlvmValue:
        type = type_of(dtype, lanes)
        key = (type, repr(number))
        if key not in self._constants:
            text = type.literal(number)
            name = text if lanes == 1 else f"splat ({type.element} {text})"
            self._constants[key] = LlvmValue(type, name, self._root, number)
        return self._constants[key]

    def flag(self, truth: bool) -> LlvmValue:
        return self.constant(truth, DType.BOOL)

    def sequence(self, numbers: Sequence[float], dtype: DType = DType.I64) -> LlvmValue:
        """A constant vector."""
        if len(set(numbers)) == 1:
            return self.constant(numbers[0], dtype, len(numbers))
        type = type_of(dtype, len(numbers))
        return LlvmValue(
            type, f"<{', '.join(f'{type.element} {type.literal(n)}' for n in numbers)}>", self._root
        )

    def value(self, index: Index) -> LlvmValue:
        return index if isinstance(index, LlvmValue) else self.constant(index)

    def binary(self, operator: str, left: Operand, right: Operand) -> LlvmValue:
        a, b = self._matched(left, right)
        opcode = _OPCODES[operator][a.type.family]
        type = type_of(DType.BOOL, a.type.lanes) if "cmp" in opcode else a.type
        may_fault = operator == "/" and not type.is_float and b.number is None
        return self.pure(type, f"{opcode} {a.typed}, {b.name}", a, b, may_fault=may_fault)

    def fma(self, a: Operand, b: Operand, c: Operand) -> LlvmValue:
        """a * b + c, rounded once where the target can."""
        x, y, z = self._matched(a, b, c)
        return self.intrinsic("fmuladd", x, y, z) if x.type.is_float else x * y + z

    def select(self, condition: LlvmValue, yes: Operand, no: Operand) -> LlvmValue:
        a, b = self._matched(yes, no)
        if condition.number is not None:
            return self.splat(a if condition.number else b, max(a.lanes, condition.lanes))
        # LLVM would make a branch of a scalar condition on vectors.
        condition, a, b = (self.splat(x, max(a.lanes, condition.lanes)) for x in (condition, a, b))
        return self.pure(a.type, f"select {condition.typed}, {a.typed}, {b.typed}", condition, a, b)

    def minimum(self, left: Operand, right: Operand) -> LlvmValue:
        """The lesser of two values. If either is NaN, the result is `right`."""
        a, b = self._matched(left, right)
        return self.select(a < b, a, b)

    def maximum(self, left: Operand, right: Operand) -> LlvmValue:
        """The greater of two values. If either is NaN, the result is `right`."""
        a, b = self._matched(left, right)
        return self.select(a > b, a, b)

    def intrinsic(self, name: str, *operands: Operand) -> LlvmValue:
        """One of LLVM's functions whose operands and result have one type, such as sqrt."""
        values = self._matched(*operands)
        type = values[0].type
        return self.pure(type, self._call_text(type, f"llvm.{name}.{type.suffix}", values), *values)

    def instruction(self, name: str, result: Type, *operands: LlvmValue) -> LlvmValue:
        """One of LLVM's functions without side effects, by its whole name."""
        return self.pure(result, self._call_text(result, name, operands), *operands)

    def settled(self, x: LlvmValue) -> LlvmValue:
        """`x`, computed here. LLVM would regroup a chain of integer additions, and run out of registers."""
        register = self.target.isa.register_constraint
        return self._effect(x.type, f'call {x.type.text} asm sideeffect "", "={register},0"({x.typed})')

    def cast(self, x: LlvmValue, dtype: DType) -> LlvmValue:
        """The same number in another type. A float that does not fit an integer gives any integer."""
        old, new = x.type, type_of(dtype, x.lanes)
        if old.element == new.element:
            return self.reinterpret(x, dtype)
        if old.is_float and new.is_float:
            opcode = "fpext" if new.bits > old.bits else "fptrunc"
        elif old.is_float:
            raw = self.pure(new, f"{'fptosi' if new.family == 1 else 'fptoui'} {x.typed} to {new.text}", x)
            return self.pure(new, f"freeze {raw.typed}", raw)
        elif new.is_float:
            opcode = "sitofp" if old.family == 1 else "uitofp"
        else:
            opcode = "trunc" if new.bits < old.bits else "sext" if old.family == 1 else "zext"
        return self.pure(new, f"{opcode} {x.typed} to {new.text}", x)

    def reinterpret(self, x: LlvmValue, dtype: DType) -> LlvmValue:
        """The same bits in another type of their width, or a pointer's address."""
        new = type_of(dtype, x.lanes)
        if new.element == x.type.element:
            return x if new is x.type else LlvmValue(new, x.name, x.scope)
        return self.pure(new, f"{'bitcast' if x.type.dtype else 'ptrtoint'} {x.typed} to {new.text}", x)

    def regroup(self, x: LlvmValue, dtype: DType) -> LlvmValue:
        """The same bits, cut into lanes of another width."""
        new = type_of(dtype, x.lanes * x.dtype.itemsize // dtype.itemsize)
        is_same = new.element == x.type.element
        return (
            self.reinterpret(x, dtype) if is_same else self.pure(new, f"bitcast {x.typed} to {new.text}", x)
        )

    # Lanes.

    def splat(self, x: LlvmValue, lanes: int) -> LlvmValue:
        if x.type.lanes == lanes:
            return x
        assert x.type.lanes == 1
        if x.number is not None:
            return self.constant(x.number, x.type.dtype, lanes)
        type = type_of(x.type.dtype, lanes)
        first = self.pure(type, f"insertelement {type.text} poison, {x.typed}, i64 0", x)
        return self.pure(
            type, f"shufflevector {first.typed}, {type.text} poison, <{lanes} x i32> zeroinitializer", first
        )

    def lane(self, x: LlvmValue, number: Index) -> LlvmValue:
        if x.lanes == 1:
            return x
        n = self.value(number)
        return self.pure(type_of(x.type.dtype, 1), f"extractelement {x.typed}, {n.typed}", x, n)

    def vector(self, scalars: Sequence[LlvmValue]) -> LlvmValue:
        if len(scalars) == 1:
            return scalars[0]
        type = type_of(scalars[0].type.dtype, len(scalars))
        result = LlvmValue(type, "poison", self._root)
        for n, x in enumerate(scalars):
            result = self.pure(type, f"insertelement {result.typed}, {x.typed}, i64 {n}", result, x)
        return result

    def shuffle(self, a: LlvmValue, b: LlvmValue, picks: Sequence[int]) -> LlvmValue:
        """The picked lanes of `a` followed by `b`, which have one type."""
        if a.lanes == 1 or len(picks) == 1:
            return self.vector([self.lane((a, b)[n // a.lanes], n % a.lanes) for n in picks])
        order = f"<{len(picks)} x i32> <{', '.join(f'i32 {n}' for n in picks)}>"
        return self.pure(
            type_of(a.type.dtype, len(picks)), f"shufflevector {a.typed}, {b.typed}, {order}", a, b
        )

    def any(self, mask: LlvmValue) -> LlvmValue:
        if mask.lanes == 1:
            return mask
        return self.pure(
            FLAG, self._call_text(FLAG, f"llvm.vector.reduce.or.{mask.type.suffix}", [mask]), mask
        )

    def first_lanes(self, count: Index, lanes: int) -> LlvmValue:
        """A mask of the first `count` lanes. The count is from 0 to `lanes`, or else fits 32 bits."""
        if isinstance(count, int):
            mask = self.sequence([n < count for n in range(lanes)], DType.BOOL)
            self._first_lanes[mask.name] = count
            return mask
        return self.sequence(range(lanes), DType.I32) < self.cast(count, DType.I32)

    @contextmanager
    def interleaved(self) -> Iterator[None]:
        """Orders the arithmetic written inside by its depth, so that independent chains advance together.
        Nothing inside may store."""
        scope, block, start = self._scope, self._scope.block, len(self._scope.lines)
        yield
        if scope.block == block:
            depths: dict[str, int] = {}

            def depth(line: str) -> int:
                name, *used = _NAME.findall(line)
                depths[name] = 1 + max([depths.get(other, 0) for other in used], default=0)
                return depths[name]

            scope.lines[start:] = sorted(scope.lines[start:], key=depth)

    # Memory. Addresses need only the alignment of an element.

    def at(self, pointer: LlvmValue, offset: Index, dtype: DType = DType.U8) -> LlvmValue:
        """`pointer` moved by `offset` elements. A vector of offsets gives a vector of pointers."""
        if isinstance(offset, int) and offset == 0:
            return pointer
        index = self.value(offset)
        if index.sum is not None:
            return self.at(self.at(pointer, index.sum[0], dtype), index.sum[1], dtype)
        text = f"getelementptr i{8 * dtype.itemsize}, {pointer.typed}, {index.typed}"
        return self.pure(type_of(None, max(pointer.lanes, index.lanes)), text, pointer, index)

    def load(
        self,
        pointer: LlvmValue,
        dtype: DType | None,
        lanes: int = 1,
        mask: LlvmValue | None = None,
        fixed: bool = False,
        aligned: bool = True,
    ) -> LlvmValue:
        """Loads consecutive elements, or with a vector of pointers one from each.

        Lanes outside `mask` are zero. `fixed` says that nothing changes the memory while the function runs,
        so the load may be shared and moved out of loops. Unless `aligned`, the address may be any byte's.
        """
        type = type_of(dtype, max(lanes, pointer.lanes))
        if mask is not None and (mask.lanes == 1 or pointer.lanes > 1):
            pointer, mask = self.select(mask, pointer, self.zeros()), None
        operands = [pointer]
        if mask is None and pointer.lanes == 1:
            text = f"load {type.text}, {pointer.typed}, align {type.bits // 8 if aligned else 1}"
        else:
            every = self.constant(1, DType.BOOL, type.lanes)
            operands += [every if mask is None else mask, self.constant(0, dtype, type.lanes)]
            text = self._masked_text(type, "load" if pointer.lanes == 1 else "gather", type, operands, 0)
        return self.pure(type, text, *operands, may_fault=True) if fixed else self._effect(type, text)

    def member(self, record: LlvmValue, offset: int, dtype: DType | None = None) -> LlvmValue:
        """Loads what a record holds now at a byte offset: by default, a pointer."""
        return self.load(self.at(record, offset), dtype)

    def field(self, record: LlvmValue, offset: int, dtype: DType | None = DType.I64) -> LlvmValue:
        """Loads a member that never changes. That is done once, where `record` becomes known."""
        pointer, type = self.at(record, offset), type_of(dtype, 1)
        return self.pure(type, f"load {type.text}, {pointer.typed}", pointer)

    def store(self, x: LlvmValue, pointer: LlvmValue, mask: LlvmValue | None = None) -> None:
        """Stores consecutive elements, or with a vector of pointers one to each."""
        if mask is not None and mask.number is None and mask.name in self._first_lanes and pointer.lanes == 1:
            # A masked store is slow on AMD's processors, and no load can be forwarded from it.
            self.store(self.shuffle(x, x, range(self._first_lanes[mask.name])), pointer)
        elif mask is None and pointer.lanes == 1:
            self._scope.lines.append(f"store {x.typed}, {pointer.typed}, align {x.type.bits // 8}")
        else:
            operands = [x, pointer, self.constant(1, DType.BOOL, x.lanes) if mask is None else mask]
            name = "store" if pointer.lanes == 1 else "scatter"
            self._scope.lines.append(self._masked_text(None, name, x.type, operands, 1))

    def stack(self, dtype: DType, count: Index, alignment: int = 64) -> LlvmValue:
        """Memory that lasts until the function returns. With a known count, it is taken only once."""
        text = f"alloca i{8 * dtype.itemsize}, {self.value(count).typed}, align {alignment}"
        if isinstance(count, LlvmValue):
            return self._effect(POINTER, text)
        result = LlvmValue(POINTER, self._fresh("%v"), self._root)
        self._root.lines.insert(1, f"{result.name} = {text}")
        return result

    def zeros(self) -> LlvmValue:
        self.module.declarations[
            f"@zeros = private constant [{ZERO_BYTES} x i8] zeroinitializer, align 64"
        ] = None
        return self.address_of("zeros")

    def load_atomic(self, pointer: LlvmValue, ordering: Ordering = "acquire") -> LlvmValue:
        """Atomically loads an int64, which is the type of every atomic operation here."""
        return self._effect(INDEX, f"load atomic i64, {pointer.typed} {ordering}, align 8")

    def store_atomic(self, x: Index, pointer: LlvmValue, ordering: Ordering = "release") -> None:
        self._scope.lines.append(f"store atomic {self.value(x).typed}, {pointer.typed} {ordering}, align 8")

    def update_atomic(self, operation: Literal["add", "xchg"], pointer: LlvmValue, x: Index) -> LlvmValue:
        """Atomically adds or exchanges `x`, and returns the value that was there before."""
        return self._effect(INDEX, f"atomicrmw {operation} {pointer.typed}, {self.value(x).typed} seq_cst")

    def swap_if(self, pointer: LlvmValue, expected: Index, x: Index) -> LlvmValue:
        """Atomically stores `x` if `expected` is there, and says whether it was."""
        pair, operands = self._fresh("%v"), f"{self.value(expected).typed}, {self.value(x).typed}"
        self._scope.lines.append(f"{pair} = cmpxchg {pointer.typed}, {operands} seq_cst seq_cst")
        return self._effect(FLAG, f"extractvalue {{i64, i1}} {pair}, 1")

    # Calls.

    def address_of(self, name: str, outside: bool = False) -> LlvmValue:
        """The address of a function that the module defines, or of data from `outside` it."""
        if outside:
            self.module.declarations[f"@{name} = external global i8"] = None
        return LlvmValue(POINTER, f"@{name}", self._root)

    def call(self, callee: LlvmValue | str, result: Type, *arguments: Index) -> LlvmValue:
        """Calls a pointer, or by name a function from outside the module."""
        return self._effect(result, self._call_text(result, callee, [self.value(x) for x in arguments]))

    def call_void(self, callee: LlvmValue | str, *arguments: Index) -> None:
        self._scope.lines.append(self._call_text(None, callee, [self.value(x) for x in arguments]))

    def prefetch(self, pointer: LlvmValue) -> None:
        """Asks for a line of data to be brought into the second-level cache. Any address will do."""
        self.call_void("llvm.prefetch.p0", pointer, *(self.constant(n, DType.I32) for n in (0, 2, 1)))

    # Control flow.

    @contextmanager
    def loop(
        self,
        start: Index,
        stop: Index,
        step: int = 1,
        carried: Sequence[LlvmValue] = (),
        nonempty: bool = False,
    ) -> Iterator[OpenLoop]:
        """Runs the body for each index in range(start, stop, step). The step is positive.

        `nonempty` promises at least one pass, which saves a test.
        """
        if isinstance(start, int) and isinstance(stop, int):
            if start < stop <= start + step:
                yield OpenLoop(list(carried), start)
                return
            nonempty = start < stop
        first = self.value(start)
        passes = OpenLoop(list(carried))
        guard = self.flag(True) if nonempty else first < stop
        with self.when(guard, carried) as guarded:
            with self.repeat([first, *carried]) as inner:
                index, *passes.values = inner.values
                passes.index = index
                yield passes
                following = self._effect(INDEX, f"add nsw {index.typed}, {step}")
                if self.target.vector_bytes == 64:
                    # This hides the counter from LLVM's strength reduction, which takes a third of its time
                    # to save one scalar instruction in a pass. That matters only beside narrow vectors.
                    hiding = f'call i64 asm "", "=r,0"({following.typed}) memory(none)'
                    following = self._effect(INDEX, hiding)
                inner.values, inner.again = [following, *passes.values], following < stop
            guarded[:] = inner.values[1:]
        passes.values = guarded

    @contextmanager
    def repeat(self, carried: Sequence[LlvmValue] = ()) -> Iterator[OpenLoop]:
        """Runs the body once, and then for as long as it sets `again` true."""
        outer, head, end = self._scope, self._fresh("loop"), self._fresh("end")
        body = self._scope = _Scope(self, head, outer, always=True)
        phis = [LlvmValue(x.type, self._fresh("%v"), body) for x in carried]
        passes = OpenLoop(list(phis))
        yield passes
        assert passes.again is not None
        last = [self.splat(x, phi.lanes) for x, phi in zip(passes.values, phis, strict=True)]
        body.lines[1:1] = [
            f"{phi.name} = phi {phi.type.text} [{a.name}, %{outer.block}], [{b.name}, %{body.block}]"
            for phi, a, b in zip(phis, carried, last, strict=True)
        ]
        body.lines.append(f"br {passes.again.typed}, label %{head}, label %{end}")
        self._join(outer, f"br label %{head}", [body], end)
        passes.values = [LlvmValue(x.type, x.name, outer) for x in last]

    @contextmanager
    def when(self, condition: LlvmValue, carried: Sequence[LlvmValue] = ()) -> Iterator[list[LlvmValue]]:
        """Runs the body if `condition` holds. It may change the list, which starts as `carried`."""
        values = list(carried)
        if condition.number == 1:
            yield values
            return
        outer, head, end = self._scope, self._fresh("then"), self._fresh("end")
        before, body = outer.block, _Scope(self, head, outer)
        self._scope = body
        yield values
        changed = [self.splat(x, old.lanes) for x, old in zip(values, carried, strict=True)]
        body.lines.append(f"br label %{end}")
        self._join(outer, f"br {condition.typed}, label %{head}, label %{end}", [body], end)
        values[:] = [self._phi(a, body.block, b, before) for a, b in zip(changed, carried, strict=True)]

    def either(
        self,
        condition: LlvmValue,
        then: Callable[[], Sequence[LlvmValue] | None],
        otherwise: Callable[[], Sequence[LlvmValue] | None],
    ) -> list[LlvmValue]:
        """Writes both sides, and returns the values of the one that runs. Their types must agree."""
        outer, heads, end = self._scope, [self._fresh("then"), self._fresh("else")], self._fresh("end")
        sides, results = [_Scope(self, head, outer) for head in heads], []
        for side, write in zip(sides, (then, otherwise), strict=True):
            self._scope = side
            results.append(write() or ())
            side.lines.append(f"br label %{end}")
            side.open = False
        self._join(outer, f"br {condition.typed}, label %{heads[0]}, label %{heads[1]}", sides, end)
        return [self._phi(a, sides[0].block, b, sides[1].block) for a, b in zip(*results, strict=True)]

    def leave(self, result: LlvmValue | None = None) -> None:
        """Returns from the function."""
        self._scope.block = self._fresh("unreached")
        self._scope.lines += [
            "ret void" if result is None else f"ret {result.typed}",
            f"{self._scope.block}:",
        ]

    # Placing instructions.

    def pure(self, type: Type, text: str, *operands: LlvmValue, may_fault: bool = False) -> LlvmValue:
        """Writes an instruction without side effects, unless an equal one is at hand.

        It goes in the outermost scope that it can. One that `may_fault` never runs unless this place does.
        """
        known = self._known.get(text)
        if known is not None and known.scope.open:
            return known if known.type is type else LlvmValue(type, known.name, known.scope)
        scope = (self._scope.certain or self._scope) if may_fault else self._root
        for operand in operands:
            if operand.scope.depth > scope.depth:
                scope = operand.scope
        assert scope.open, "a value is used outside the loop or branch that made it"
        self._count += 1
        result = self._known[text] = LlvmValue(type, f"%v{self._count}", scope)
        scope.lines.append(f"{result.name} = {text}")
        return result

    def _effect(self, type: Type, text: str) -> LlvmValue:
        result = LlvmValue(type, self._fresh("%v"), self._scope)
        self._scope.lines.append(f"{result.name} = {text}")
        return result

    def _phi(self, a: LlvmValue, a_block: str, b: LlvmValue, b_block: str) -> LlvmValue:
        return self._effect(a.type, f"phi {a.type.text} [{a.name}, %{a_block}], [{b.name}, %{b_block}]")

    def _join(self, outer: _Scope, branch: str, inner: Sequence[_Scope], end: str) -> None:
        outer.lines.append(branch)
        for scope in inner:
            outer.lines += scope.lines
            scope.open = False
        outer.lines.append(f"{end}:")
        self._scope, outer.block = outer, end

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def _matched(self, *operands: Operand) -> list[LlvmValue]:
        widest = None
        for x in operands:
            if isinstance(x, LlvmValue) and (widest is None or x.type.lanes > widest.lanes):
                widest = x.type
        dtype, lanes = (widest or INDEX).dtype, (widest or INDEX).lanes
        return [
            self.splat(x, lanes) if isinstance(x, LlvmValue) else self.constant(x, dtype, lanes)
            for x in operands
        ]

    def _call_text(self, result: Type | None, callee: LlvmValue | str, arguments: Sequence[LlvmValue]) -> str:
        returns = result.text if result else "void"
        if isinstance(callee, str):
            types = ", ".join([x.type.text for x in arguments])
            self.module.declarations[f"declare {returns} @{callee}({types})"] = None
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        return f"call {returns} {name}({', '.join([x.typed for x in arguments])})"

    def _masked_text(
        self, result: Type | None, name: str, data: Type, operands: list[LlvmValue], pointer: int
    ) -> str:
        callee = f"llvm.masked.{name}.{data.suffix}.{operands[pointer].type.suffix}"
        return self._call_text(result, callee, operands)
