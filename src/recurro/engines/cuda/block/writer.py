"""Spells what a block's tasks have in common: their buffers, the bits of a thread's number, and its turns."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from recurro.engines.cuda.block.layouts import CORE
from recurro.engines.cuda.block.spread import BITS, GROUP_BITS, LANE_BITS
from recurro.engines.cuda.block.steps import most, most_points, padded_flat
from recurro.engines.cuda.maps.runs import WIDEST, RunArrays, is_run, loads_along
from recurro.engines.cuda.writer import CudaWriter, index_type, type_name
from recurro.ir.dims import Atom, Dim, Expr, Monomial, Symbol, bounds, substitute, symbols_of, terms_of, total
from recurro.lower.kernels import Loop, Store
from recurro.lower.scalar import Buffer, Scalar, extent, moving, new_axis


class BlockWriter(CudaWriter):
    """The block's `own` buffers are no parameters. Those that have `panels` of some width are swizzled."""

    def __init__(self, own: Iterable[Buffer], panels: Mapping[Buffer, int]) -> None:
        super().__init__()
        self.own, self._panels = {buffer: f"tile{n}" for n, buffer in enumerate(own)}, panels
        self._fields: dict[Symbol, str] = {}
        #: What stands for the number of the item, once that has been taken apart.
        self._item: dict[Symbol, Dim] = {}
        # All lanes get the same from a shuffle, so the compiler keeps it in a uniform register.
        self.line(f"const u32 group = __shfl_sync(ALL_LANES, threadIdx.x >> {GROUP_BITS}, 0);")

    def pointer(self, buffer: Buffer, stored: bool = False) -> str:
        return self.own.get(buffer) or super().pointer(buffer, stored)

    def offset(self, buffer: Buffer, dim: Dim) -> str:
        """Multiples of a swizzle's period stay outside it, so that they can be part of an instruction.

        If it can, it swizzles the thread's part alone, once, and each turn's part at compile time.
        """
        if (panel := self._panels.get(buffer)) is None:
            return self.index(dim)
        fine = _sum_of(term for term in terms_of(dim) if term[1] % (CORE * panel))
        own = _sum_of(term for term in terms_of(fine) if term[0] and term[0][0] in BITS)
        parts = (own, fine - own) if _share_no_bit(fine) else (fine,)
        swizzled = " ^ ".join(f"swizzled<{panel}>({self.index(part)})" for part in parts)
        return f"{self.index(dim - fine)} + ({swizzled})"

    def address(self, buffer: Buffer, offset: Dim, stored: bool = False) -> str:
        return f"{self.pointer(buffer, stored)} + {self.offset(buffer, offset)}"

    def index(self, dim: Dim) -> str:
        """Neighbouring bits that count as one number are taken together."""
        dim = substitute(dim, self._item)
        weights = {x[0]: weight for x, weight in terms_of(dim) if len(x) == 1 and x[0] in BITS}
        fields: list[Dim] = []
        for first, bit in enumerate(BITS):
            if (weight := weights.pop(bit, None)) is not None:
                count = 1
                while first + count < len(BITS) and weights.get(BITS[first + count]) == weight << count:
                    del weights[BITS[first + count]]
                    count += 1
                taken = total(x.dim * (weight << n) for n, x in enumerate(BITS[first : first + count]))
                source = (
                    f"group >> {first - GROUP_BITS}" if first >= GROUP_BITS else f"threadIdx.x >> {first}"
                )
                name = new_axis(f"i32({source} & {(1 << count) - 1})", 1 << count)
                self._fields[name] = name.name
                fields += [name.dim * weight, -taken]
        return super().index(total([dim, *fields]))

    def _atom(self, atom: Atom) -> str:
        if atom in BITS:
            return self.index(atom.dim)
        return (isinstance(atom, Symbol) and self._fields.get(atom)) or super()._atom(atom)

    def point(self, buffer: Buffer, address: str) -> None:
        """Makes a buffer's name stand for the memory there, until this block ends."""
        ctype = type_name(buffer.dtype)
        self.line(f"{ctype}* const {self.own[buffer]} = ({ctype}*)({address});")

    def bind_digits(self, item: Symbol, divisors: Sequence[Dim], number: str) -> None:
        """Divides the number of an item once and for all, by `divisors` of which each divides the next."""
        rest, strides, value = self.let("u32", number), [1, *divisors], total(())
        for n, stride in enumerate(strides):
            size = strides[n + 1] // stride if n < len(divisors) else 1 << 31
            digit = new_axis(f"digit{n}", size)
            outer = self.let("u32", f"pinned({rest} / u32({self.index(size)}))") if n < len(divisors) else "0"
            self.bind(digit, f"{rest} - {outer} * u32({self.index(size)})")
            rest, value = outer, value + digit.dim * stride
        self._item = {item: value}

    @contextlib.contextmanager
    def in_pass(self, loop: Loop, number: str, *, if_any: bool = False) -> Iterator[None]:
        count = extent(loop.counter)
        with self.when(*[f"{index_type(count)}({number}) < {self.index(count)}"] * if_any):
            self.bind(loop.counter, number)
            for symbol, size in loop.sizes:
                self.bind(symbol, self.index(size))
            yield

    def guarded(self, guards: Iterable[Dim], *conditions: str) -> contextlib.AbstractContextManager[None]:
        return self.when(*conditions, *map(self.holds, guards))

    def holds(self, guard: Dim) -> str:
        """What is wide in a guard is the same for a whole task, and is cut down to 32 bits once."""
        guard = substitute(guard, self._item)
        narrow = _sum_of(term for term in terms_of(guard) if _is_narrow(term))
        if narrow == guard:
            return f"{self.index(guard)} >= 0"
        return f"narrowed({self.index(guard - narrow)}) + {self.index(narrow)} >= 0"

    @contextlib.contextmanager
    def over(self, axes: Iterable[Symbol], *, unrolled: bool = True, down: bool = False) -> Iterator[None]:
        with contextlib.ExitStack() as loops:
            for axis in moving(*axes):
                count = loops.enter_context(self.loop("n", extent(axis), unroll="all" if unrolled else 1))
                self.bind(axis, f"{self.index(axis.high)} - {count}" if down else count)
            yield

    @contextlib.contextmanager
    def points(
        self, turns: Sequence[Symbol], guards: Sequence[Dim], values: Iterable[Scalar], down: bool = False
    ) -> Iterator[None]:
        """Runs over the turns where the guards hold. Neighbours that `values` load come together."""
        *outer, last = turns
        own = [guard for guard in guards if last in symbols_of(guard)]
        width = most(extent(last))
        loads = [x for x in loads_along(values, last) if not own and is_run(x.offset, last, width)]
        with self.over(outer, down=down), self.guarded(guard for guard in guards if guard not in own):
            runs = RunArrays(self, loads, last, width)
            runs.move("0", "0")
            with self.over([last], down=down), self.guarded(own):
                if loads:
                    runs.remember("0", self.index(last.dim))
                yield

    def results(self, stores: Iterable[Store], turns: Sequence[Symbol]) -> list[str]:
        """An array for each store, with an element for each turn."""
        return [self.array(type_name(x.value.dtype), "result", most_points(turns)) for x in stores]

    def element(self, array: str, turns: Sequence[Symbol]) -> str:
        return f"{array}[{self.index(padded_flat(turns))}]"

    def put(self, store: Store, array: str, turns: Sequence[Symbol], guards: Sequence[Dim]) -> None:
        """Stores the results of all the turns."""
        *outer, last = turns or [new_axis("once", 1)]
        width = most(extent(last))
        is_whole = width * store.buffer.dtype.itemsize <= WIDEST and is_run(store.offset, last, width)
        is_whole = is_whole and not any(last in symbols_of(x) for x in guards)
        with self.over(outer), self.block() if is_whole else self.over([last]):
            if is_whole:
                self.bind(last, "0")
            count = width if is_whole else 1
            place = self.address(store.buffer, store.offset, stored=True)
            aligned = self.is_aligned(store.buffer, count)
            with self.guarded(guards):
                self.line(f"put<{count}>({place}, &{self.element(array, turns)}, {aligned});")


def is_uniform(guard: Dim, turns: Sequence[Symbol]) -> bool:
    """Whether a guard holds for all the turns of a whole warp, or for none."""
    return symbols_of(guard).isdisjoint([*turns, *BITS[:LANE_BITS]])


def _is_narrow(term: tuple[Monomial, int]) -> bool:
    return max(map(abs, bounds(Expr((term,))))) < 1 << 20


def _sum_of(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    return total(Expr((term,)) if term[0] else term[1] for term in terms)


def _share_no_bit(dim: Dim) -> bool:
    """Whether no two of its terms can have the same bit set."""
    taken = 0
    for monomial, weight in terms_of(dim):
        low, high = bounds(Expr(((monomial, 1),)))
        bits = ((1 << high.bit_length()) - 1) * weight
        if low < 0 or weight < 0 or (monomial and weight.bit_count() != 1) or taken & bits:
            return False
        taken |= bits
    return True
