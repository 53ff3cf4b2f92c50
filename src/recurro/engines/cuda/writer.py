"""Spells CUDA C++: blocks, loops, variables, literals and index arithmetic."""

import contextlib
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from recurro.engines.cuda.jobs import Generated
from recurro.ir.dims import Atom, Dim, DimFunction, Expr, Symbol, bounds, terms_of
from recurro.ir.dtype import DType
from recurro.lower.offsets import points
from recurro.lower.scalar import Buffer, Scalar, extent
from recurro.runtime.cuda.commands import Geometry

#: An index below this is an i32, with room to be rounded up to a whole block.
_NARROW = 1 << 30


def type_name(dtype: DType) -> str:
    return dtype.name.lower()


def index_type(*dims: Dim) -> str:
    """The type in which every partial sum of each of `dims` fits."""
    reaches = (sum(max(map(abs, bounds(Expr((term,))))) for term in terms_of(dim)) for dim in dims)
    return "i32" if max(reaches) < _NARROW else "i64"


def literal(value: float, dtype: DType) -> str:
    name = type_name(dtype)
    if not dtype.is_float:
        number = int(value)
        return f"{name}({number})" if abs(number) < _NARROW else f"{name}({number % 2**64}ull)"
    with np.errstate(over="ignore"):
        rounded = np.asarray(value, dtype.numpy)
    if math.isfinite(rounded):
        return f"{name}({float(rounded)!r})"
    return f"bit_cast<{name}>(u{8 * dtype.itemsize}({rounded.view(f'u{dtype.itemsize}'):#x}ull))"


@dataclass
class _Scope:
    symbols: dict[Symbol, str] = field(default_factory=dict)
    values: dict[Scalar, str] = field(default_factory=dict)


class CudaWriter:
    """The body of one kernel. Buffers and unbound symbols become its parameters as they are mentioned."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._scopes = [_Scope()]
        self._numbers = itertools.count()
        self._buffers: dict[Buffer, str] = {}
        self._stored: set[Buffer] = set()
        self._sizes: dict[Symbol, str] = {}
        #: The caller's arrays that the text takes to be aligned.
        self.aligned: dict[Buffer, None] = {}

    def line(self, text: str) -> None:
        self._lines.append("  " * len(self._scopes) + text)

    def name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"

    def let(self, ctype: str, text: str, stem: str = "v") -> str:
        name = self.name(stem)
        self.line(f"const {ctype} {name} = {text};")
        return name

    def within(self, number: str, size: Dim, run: int = 1) -> str:
        """The number, or if it is past `size`, the start of the last run that is not."""
        return self.let("auto", f"least<{index_type(size)}>({number}, {self.index((size - 1) // run * run)})")

    def array(self, ctype: str, stem: str, *shape: int, zeroed: bool = False) -> str:
        name = self.name(stem)
        self.line(f"{ctype} {name}{''.join(f'[{size}]' for size in shape)}{' = {}' * zeroed};")
        return name

    def values(self, ctype: str, stem: str, texts: Sequence[str]) -> str:
        name = self.name(stem)
        self.line(f"{ctype} {name}[] = {{{', '.join(texts)}}};")
        return name

    @contextlib.contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._scopes.append(_Scope())
        yield
        self._scopes.pop()
        self.line("}")

    def when(self, *conditions: str) -> contextlib.AbstractContextManager[None]:
        return self.block(f"if ({' && '.join(conditions)})" if conditions else "")

    @contextlib.contextmanager
    def loop(
        self, stem: str, count: Dim, start: str = "0", step: int | str = 1, unroll: int | Literal["all"] = 1
    ) -> Iterator[str]:
        name = self.name(stem)
        self.line("#pragma unroll" if unroll == "all" else f"#pragma unroll {unroll}")
        header = f"for ({index_type(count)} {name} = {start}; {name} < {self.index(count)}; {name} += {step})"
        with self.block(header):
            yield name

    def pointer(self, buffer: Buffer, stored: bool = False) -> str:
        if stored:
            self._stored.add(buffer)
        return self._buffers.setdefault(buffer, f"buffer{len(self._buffers)}")

    def offset(self, buffer: Buffer, dim: Dim) -> str:
        """The text of an offset into that buffer."""
        return self.index(dim)

    def is_aligned(self, buffer: Buffer, run: int) -> str:
        """The condition that a buffer suits wide accesses. The engine's own buffers always do."""
        if run == 1 or buffer.role not in ("input", "output"):
            return "true"
        self.aligned[buffer] = None
        return "CALLERS_ALIGNED"

    def bind(self, symbol: Symbol, text: str) -> None:
        """Gives `symbol` a value, which must be within its bounds, until this block ends."""
        assert symbol not in self._scopes[-1].symbols
        self._scopes[-1].symbols[symbol] = self.let(index_type(symbol.dim), text, "i")

    def bind_flat(self, axes: Sequence[Symbol], flat: str) -> None:
        """Binds the axes to their point number `flat`, counted in row-major order."""
        ctype = index_type(points(axes))
        if ctype == "i64" and len(axes) > 2 and index_type(inner := points(axes[1:])) == "i32":
            # As a rule only the first is unbounded, and the others can do with narrow divisions.
            outer = self.let(ctype, f"quotient<{ctype}>({flat}, {self.index(inner)})")
            self.bind(axes[0], outer)
            self.bind_flat(axes[1:], self.let("i32", f"{flat} - {outer} * {self.index(inner)}"))
            return
        for axis in reversed(axes[1:]):
            size = self.index(extent(axis))
            outer = self.let(ctype, f"quotient<{ctype}>({flat}, {size})")
            self.bind(axis, f"{flat} - {outer} * {size}")
            flat = outer
        if axes:
            self.bind(axes[0], flat)

    def remember(self, scalar: Scalar, text: str) -> None:
        self._scopes[-1].values[scalar] = text

    def recall(self, scalar: Scalar) -> str | None:
        """What it was remembered as, unless one of its symbols has been bound again since."""
        for scope in reversed(self._scopes):
            if scalar in scope.values:
                return scope.values[scalar]
            if not scalar.symbols.isdisjoint(scope.symbols):
                break
        return None

    def index(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return str(dim) if dim >= 0 else f"({dim})"
        wide = index_type(dim) == "i64"
        terms = []
        for monomial, coefficient in dim.terms:
            factors = [*map(self._atom, monomial), *[str(coefficient)] * (coefficient != 1 or not monomial)]
            terms.append(" * ".join([f"i64({factors[0]})" if wide else factors[0], *factors[1:]]))
        return terms[0] if terms[0].isidentifier() and len(terms) == 1 else f"({' + '.join(terms)})"

    def finish(
        self, kind: str, headers: Sequence[str], geometry: Geometry, blocks: Dim, note: str, resident: int = 1
    ) -> Generated:
        """The kernel is named after its text, so that equal kernels are compiled once.

        Its registers leave room for `resident` blocks on a processor. An early kernel's pointers are not
        restricted, or the compiler might move their loads ahead of its wait.
        """
        parameters = ["Fault* fault"]
        for buffer, name in self._buffers.items():
            qualifier = "const " * (buffer not in self._stored)
            restricted = "" if geometry.early else "__restrict__ "
            parameters.append(f"{qualifier}{type_name(buffer.dtype)}* {restricted}{name}")
        parameters += (f"i64 {name}" for name in self._sizes.values())
        text = "({}) {{\n{}\n}}\n".format(", ".join(parameters), "\n".join(self._lines))
        name = f"{kind}_{hashlib.sha256(f'{geometry}{resident}{text}'.encode()).hexdigest()[:16]}"
        includes = "".join(f"#include <{header}.cuh>\n" for header in headers)
        limits = f"__launch_bounds__({geometry.threads}, {resident})"
        source = f'{includes}extern "C" __global__ void {limits}\n{name}{text}'
        buffers, stored = tuple(self._buffers), tuple(b for b in self._buffers if b in self._stored)
        return Generated(
            name, source, geometry, blocks, buffers, stored, tuple(self.aligned), tuple(self._sizes), note
        )

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            bound = (scope.symbols[atom] for scope in reversed(self._scopes) if atom in scope.symbols)
            return next(bound, None) or self._sizes.setdefault(atom, f"size{len(self._sizes)}")
        assert isinstance(atom, DimFunction)
        divide = "quotient" if bounds(atom.left)[0] >= 0 else "floor_quotient"
        function = {"div": divide, "min": "least", "max": "greatest"}[atom.function]
        ctype = index_type(atom.left, atom.right)
        return f"{function}<{ctype}>({self.index(atom.left)}, {self.index(atom.right)})"
