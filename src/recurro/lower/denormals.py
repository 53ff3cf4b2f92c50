"""Finds the values of a program that must not be flushed to zero when they are denormal.

Flushing changes a value by less than the smallest normal number. That is lost in rounding, unless the value
reaches a logarithm, a root, a power, a divisor, a comparison or a huge factor. So the search goes back from
those, and stops where a bias or an epsilon has been added.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from recurro.ir.dtype import DType
from recurro.ir.signature import Signature
from recurro.lower.kernels import Branch, Contraction, Kernel, Loop, Product, Program, Recurrence, all_steps
from recurro.lower.scalar import (
    Apply,
    Buffer,
    Convert,
    Fold,
    Load,
    Number,
    Read,
    Scalar,
    Slot,
    Sum,
    extent,
    walk,
)
from recurro.ops.primitives.pointwise import widened

#: The operands at whose zero a function, or its derivative, has a pole.
_POLES = {"div": (1,), "rem": (0, 1), "log": (0,), "sqrt": (0,), "pow": (0,)}
#: These can make a denormal from normal numbers.
_SHRINKING = frozenset({"mul", "div", "pow", "exp", "sigmoid", "erfc"})
#: These give the same result for a denormal as for zero, or else are never near zero.
_OPAQUE = frozenset({"exp", "sigmoid", "erfc", "cos", "log", "round", "floor", "ceil"})
#: A constant factor above this would magnify the loss too much.
_HUGE = 2.0**50


class Computed(NamedTuple):
    kernel: Kernel
    scalar: Scalar


Place: TypeAlias = Buffer | Slot | Computed


def smallest_normal(dtype: DType) -> float:
    return float(np.finfo(dtype.computed_as.numpy).tiny)


class Denormals:
    """`kept` has the places whose denormals matter, and `readers` the functions that they matter to.

    A pole would turn a flushed value into NaN or an infinity, so all that leads to one is kept. Lesser cases
    are followed only outside recurrences, where keeping them would slow every step of a decayed state.
    """

    def __init__(self, program: Program, signature: Signature) -> None:
        self.kept: set[Place] = set()
        self.readers: set[Computed] = set()
        self.kernels = [x for x in all_steps(program.steps) if not isinstance(x, Loop | Branch)]
        items = (x for x in all_steps(program.steps) if isinstance(x, Loop) and x.kind == "items")
        self._chunked = set(all_steps(items))
        #: The answers of `can_arise` so far, without which a long chain of poles would take quadratic time.
        self._sometimes, self._never = set[Place](), set[Place]()
        self._sizes = functools.cache(_sizes)
        scalars = {kernel: walk(kernel.scalars) for kernel in self.kernels}
        for kernel, nodes in scalars.items():
            for x in nodes:
                if isinstance(x, Apply) and x.function in _POLES:
                    self._watch(kernel, x, [x.operands[n] for n in _POLES[x.function]], lambda _: True)
        self._keep_carries()
        for kernel in filter(self._runs_once, scalars):
            for x, operands in self._lesser_cases(kernel, scalars[kernel]):
                self._watch(kernel, x, operands, self._runs_once)
        self._keep_outputs(program, signature)

    def can_arise(self, place: Place) -> bool:
        """Whether it may be denormal, or be computed from a value that is."""
        passed = []
        for source in self._behind([place], lambda _: True, self._never):
            if source in self._sometimes or self._is_origin(source):
                self._sometimes.add(place)
                return True
            passed.append(source)
        self._never.update(passed)
        return False

    def keeps(self, function: str, kind: type[Kernel]) -> bool:
        """Whether a result of this function is kept in some kernel of that kind."""
        computed = (x for x in self.kept if isinstance(x, Computed) and isinstance(x.kernel, kind))
        return any(isinstance(x.scalar, Apply) and x.scalar.function == function for x in computed)

    def _runs_once(self, kernel: Kernel) -> bool:
        """Whether it is no part of a recurrence, in steps or in chunks."""
        return extent(kernel.time) == 1 if isinstance(kernel, Recurrence) else kernel not in self._chunked

    def _watch(
        self, kernel: Kernel, x: Scalar, operands: Iterable[Scalar], enters: Callable[[Kernel], bool]
    ) -> None:
        if found := [place for y in operands if self.can_arise(place := Computed(kernel, y))]:
            self.readers.add(Computed(kernel, x))
            self._keep(found, enters)

    def _keep(self, places: Iterable[Place], enters: Callable[[Kernel], bool]) -> None:
        self.kept.update([*self._behind(places, enters, self.kept)])

    def _keep_carries(self) -> None:
        """Those that start from an input that is kept, since the next call may be given their last values."""
        for kernel in (x for x in self.kernels if isinstance(x, Recurrence)):
            for carry in kernel.carries:
                sources = self._behind([Computed(kernel, carry.initial)], lambda _: True)
                if any(isinstance(x, Buffer) and x.role == "input" and x in self.kept for x in sources):
                    self._keep([carry.current], lambda _: True)

    def _lesser_cases(
        self, kernel: Kernel, nodes: Sequence[Scalar]
    ) -> Iterator[tuple[Scalar, Sequence[Scalar]]]:
        """The results that jump at zero, and those that magnify a denormal, each with what to keep."""
        # An activation chooses between two results that meet at zero.
        smooth = {
            x.operands[0]
            for x in nodes
            if isinstance(x, Apply) and x.function == "select" and all(map(_may_vanish, x.operands[1:]))
        }
        for x in nodes:
            match x:
                case Apply("eq" | "lt" | "le", (a, b)) if x not in smooth and a is not b:
                    if a.dtype.is_float and max(map(self._least, (a, b))) < smallest_normal(a.dtype):
                        yield x, (a, b)
                case Apply("floor" | "ceil", (a,)) | Convert(a, DType.BOOL):
                    yield x, [a]
                case Apply("div", (a, b)) if (
                    Computed(kernel, x) in self.readers or 0 < self._least(b) < 1 / _HUGE
                ):
                    yield x, [a]
                case Apply("mul", (a, b)) if x.dtype.is_float:
                    if any(self._is_extreme(Computed(kernel, y)) for y in (a, b)):
                        yield x, (a, b)

    def _is_extreme(self, factor: Computed) -> bool:
        """Whether it is a huge or a denormal constant, or the inverse of a value that may be tiny."""
        x = factor.scalar
        if (size := self._most(x)) > _HUGE or 0 < size < smallest_normal(x.dtype):
            return True
        values = self._writers[x.buffer] if isinstance(x, Load) else [factor]
        return any(isinstance(y, Computed) and y in self.readers and _is_inverse(y.scalar) for y in values)

    def _keep_outputs(self, program: Program, signature: Signature) -> None:
        """Those that another program reads, and those that may come back as an input that is kept."""
        inputs = list(zip(program.inputs, signature.inputs, strict=True))
        while True:
            states = {(port.dtype, port.shape) for x, port in inputs if x in self.kept}
            outputs = zip(program.outputs, signature.outputs, strict=True)
            wanted = {x for x, port in outputs if port.passed_on or (port.dtype, port.shape) in states}
            if not (wanted := {x for x in wanted - self.kept if self.can_arise(x)}):
                return
            self._keep(wanted, self._runs_once)

    def _behind(
        self, places: Iterable[Place], enters: Callable[[Kernel], bool], known: Container[Place] = ()
    ) -> Iterator[Place]:
        """The places, and all whose smallness passes on to them, short of the `known` ones."""
        pending, seen = list(places), set[Place]()
        while pending:
            place = pending.pop()
            is_closed = isinstance(place, Computed) and not enters(place.kernel)
            if not (is_closed or place in seen or place in known):
                seen.add(place)
                yield place
                pending += self._sources(place)

    def _sources(self, place: Place) -> Sequence[Place]:
        if not isinstance(place, Computed):
            return self._writers[place] if _has_denormals(place.dtype) else ()
        kernel, x = place
        if not x.dtype.is_float or self._is_offset(x):
            return ()
        parts: Sequence[Scalar] = x.children
        match x:
            case Load(source) | Read(source):
                return [source]
            case Apply(function) if function in _OPAQUE:
                return ()
            case Apply("mul", (a, b)) if a is b:  # The square of a denormal is zero in any case.
                return ()
            case Convert(_, dtype) if not _has_denormals(dtype):
                return ()
            case Apply("div", operands):
                parts = operands[:1]
            case Sum(number, start):
                terms = (term for term in _products(kernel, x) if number in term.weights)
                parts = [start, *(y for term in terms for y in (term.operand, term.weights[number]))]
        return [Computed(kernel, y) for y in parts]

    def _is_origin(self, place: Place) -> bool:
        if isinstance(place, Slot):
            return False
        if isinstance(place, Buffer):
            if not _has_denormals(place.dtype) or place.data is None:
                return _has_denormals(place.dtype) and place.role == "input"
            return self._sizes(place).least_nonzero < smallest_normal(place.dtype)
        match x := place.scalar:
            case _ if not x.dtype.is_float:
                return False
            case Number(value):
                return 0 < abs(value) < smallest_normal(x.dtype)
            case Apply(function) | Fold(function):
                return function in _SHRINKING
            case Convert(operand, dtype):
                return operand.dtype is DType.F64 and dtype in (DType.F32, DType.BF16)
        return isinstance(x, Sum) and not self._is_offset(x)

    def _is_offset(self, x: Scalar) -> bool:
        """Whether a constant keeps `x` the same for a denormal operand as for zero."""
        # With this margin, even a long sum of denormals is lost beside it.
        enough = 4 * smallest_normal(x.dtype) / float(np.finfo(x.dtype.numpy).eps)
        match x:
            case Apply("add" | "sub") | Sum():
                return any(self._least(y) >= enough for y in x.children)
            case Apply("max" | "min" as function, operands):
                sign = 1 if function == "max" else -1
                return any(isinstance(y, Number) and sign * y.value >= enough for y in operands)
        return False

    def _least(self, x: Scalar) -> float:
        return self._sizes_of(x).least

    def _most(self, x: Scalar) -> float:
        return self._sizes_of(x).most

    def _sizes_of(self, x: Scalar) -> "_Sizes":
        """The magnitudes of a float constant. Those of anything else are given as 0."""
        if isinstance(x, Load) and x.buffer.data is not None and x.dtype.is_float:
            return self._sizes(x.buffer)
        size = abs(x.value) if isinstance(x, Number) else 0
        return _Sizes(size, size, size)

    @functools.cached_property
    def _writers(self) -> dict[Buffer | Slot, list[Place]]:
        found = defaultdict[Buffer | Slot, list[Place]](list)
        for kernel in self.kernels:
            for store in kernel.stores:
                found[store.buffer].append(Computed(kernel, store.value))
            if isinstance(kernel, Recurrence):
                for write in (write for stage in kernel.stages for write in stage.writes):
                    found[write.slot].append(Computed(kernel, write.value))
                for carry in kernel.carries:
                    found[carry.current] += (Computed(kernel, carry.initial), carry.following)
        return found


class _Sizes(NamedTuple):
    least: float
    least_nonzero: float
    most: float


def _sizes(constant: Buffer) -> _Sizes:
    assert constant.data is not None
    sizes = np.abs(widened(constant.data))
    least, nonzero = (float(sizes.min(initial=np.inf, where=chosen)) for chosen in (True, sizes > 0))
    return _Sizes(least, nonzero, float(sizes.max(initial=0)))


def _products(kernel: Kernel, total: Sum) -> Sequence[Product]:
    """Those that may add to it. Each stage of a recurrence numbers its own sums."""
    if isinstance(kernel, Recurrence):
        return [term for stage in kernel.stages if total in walk(stage.scalars) for term in stage.products]
    assert isinstance(kernel, Contraction)
    return kernel.products


def _has_denormals(dtype: DType) -> bool:
    """Those of float16 are normal in the float32 that holds them."""
    return dtype.is_float and dtype is not DType.F16


def _is_inverse(x: Scalar) -> bool:
    return isinstance(x, Apply) and x.function == "div" and isinstance(x.operands[0], Number)


def _may_vanish(x: Scalar) -> bool:
    return not isinstance(x, Number) or x.value == 0
