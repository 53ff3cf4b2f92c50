"""Writes the pointwise work of a bulk product, which each thread does on the sums in its registers."""

from dataclasses import replace

from recurro.engines.cuda.contraction.bulk.schedule import REGISTERS
from recurro.engines.cuda.contraction.bulk.tile_order import UNIT_GROUP, WIDTH
from recurro.engines.cuda.contraction.bulk.writer import BulkWriter
from recurro.engines.cuda.maps.runs import RunPlace, Runs, loads_along
from recurro.engines.cuda.writer import type_name
from recurro.lower.kernels import sums_of
from recurro.lower.offsets import flat, is_multiple
from recurro.lower.scalar import Load, Rewriter, extent, new_axis

#: The registers that a thread needs beside its sums and its loads.
_OTHER_REGISTERS = 56

#: For the numbers of some sums, the name of their registers.
Arrays = dict[tuple[int, ...], str]


class BulkEpilogue:
    """A thread's runs of units, in batches. Making one starts their loads, which the products then hide.

    The runs go by groups of units, then by their place among a thread's neighbours, and then by two rows.
    """

    def __init__(self, writer: BulkWriter) -> None:
        self._writer, self._code, shape, blocking = writer, writer.code, writer.shape, writer.blocking
        self._width = width = next(n for n in (WIDTH, 2, 1) if is_multiple(writer.units, n))
        self._run, element = new_axis("run", writer.units // width), new_axis("of_run", width)
        self._axis = element if width > 1 else self._run
        rewrite = Rewriter({writer.kernel.unit: flat((self._run, element))})
        self._stores = [store.rewritten(rewrite) for store in writer.kernel.stores]

        loads = loads_along((x.value for x in self._stores), self._axis)
        each = sum(-(-width * x.buffer.dtype.itemsize // 4) for x in loads)
        self._runs, free = blocking.own_units // (2 * width), REGISTERS - _OTHER_REGISTERS
        left = free - blocking.units // 2 * shape.sums
        fitting = (n for n in range(self._runs, 1, -1) if self._runs % n == 0 and n * each <= left)
        self._count = next(fitting, 1)
        self._batch = Runs(writer.scalars, self._stores, self._axis, width, self._count)
        self._is_early = self._count * each <= free - blocking.sum_registers(shape)
        if self._is_early:
            self._batch.load(self._locate)
        self._prefetch([x for x in loads if Load(x.buffer, x.offset - 1) not in loads])

    def store(self, arrays: Arrays) -> None:
        """One batch's code serves all, since the sums move up in their registers after each."""
        code, count, batches = self._code, self._count, self._runs // self._count
        totals = self._totals(arrays)
        if not self._is_early:
            self._batch.load(self._locate)
        with code.loop("b", batches) as b:

            def locate(n: str) -> RunPlace:
                sums = {number: f"{name}[{n}]" for number, name in totals.items()}
                return replace(self._locate(f"({b} * {count} + {n})"), sums=sums)

            self._batch.store(locate)
            if batches > 1:
                code.line(f"if ({b} == {batches - 1}) break;")
                self._batch.load(lambda n: self._locate(f"(({b} + 1) * {count} + {n})"))
                with code.loop("n", self._runs - count, unroll="all") as n:
                    for name in totals.values():
                        code.line(f"{name}[{n}] = {name}[{n} + {count}];")

    def _totals(self, arrays: Arrays) -> dict[int, str]:
        """For each sum, an array of its runs."""
        code, width, totals = self._code, self._width, {}
        for total in sums_of(x.value for x in self._stores):
            totals[total.number] = name = code.array(
                f"Run<{type_name(total.dtype)}, {width}>", "total", self._runs
            )
            with code.loop("n", self._runs, unroll="all") as n, code.loop("e", width, unroll="all") as e:
                unit = code.let("int", f"{n} / 2 * {width} + {e}")
                terms = [
                    f"{array}.at[0][({unit} / {WIDTH} * {len(gates)} + {gates.index(total.number)})"
                    f" * {WIDTH // 2} + {unit} % {WIDTH} / 2][{n} % 2 * 2 + {unit} % 2]"
                    for gates, array in arrays.items()
                    if total.number in gates
                ]
                code.line(f"{name}[{n}][{e}] = {' + '.join(terms) or 0};")
        return totals

    def _prefetch(self, loads: list[Load]) -> None:
        """Brings to L2 what the registers have no room for yet."""
        code, rows, first = self._code, self._writer.kernel.rows, self._count * self._is_early
        if loads := [x for x in loads if first < self._runs and not x.symbols.isdisjoint(rows)]:
            with code.loop("n", self._runs, str(first)) as n:
                code.bind(self._axis, self._locate(n).first)
                for load in loads:
                    code.line(f"prefetch({code.pointer(load.buffer)} + {code.index(load.offset)}, true);")

    def _locate(self, n: str) -> RunPlace:
        writer, code, width = self._writer, self._code, self._width
        blocking, own = writer.blocking, writer.blocking.own_units
        group, place = (code.let("int", f"{n} / 2 * {width} {sign} {WIDTH}") for sign in "/%")
        unit = f"int(blockIdx.x % {blocking.parts} * {own} + threadIdx.x % 4 * {WIDTH})"
        unit = code.let("int", f"{unit} + {group} * {UNIT_GROUP} + {place}")
        row = code.let("auto", f"first_row + int(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) + {n} % 2 * 8")
        run = code.let("auto", f"first_unit / {width} + int(u32({unit}) / {width})")
        is_even = own * blocking.parts == blocking.units
        inside = [f"{unit} < {blocking.units}"] * (not is_even)
        if not is_multiple(writer.rows, blocking.span[0]):
            inside.append(f"{row} < {code.index(writer.rows)}")
            row = code.within(row, writer.rows)
        if not (is_even and is_multiple(writer.units, blocking.span[1])):
            inside.append(f"{run} < {code.index(extent(self._run))}")
            run = code.within(run, extent(self._run))
        code.bind_flat(writer.kernel.rows, row)
        if width > 1:
            code.bind(self._run, run)
        for symbol, index in dict(x for store in self._stores for x in store.indices).items():
            code.bind(symbol, writer.scalars(index))
        return RunPlace("0" if width > 1 else run, inside)
