"""Writes the products of a step, with the templates of products.cuh."""

from collections.abc import Iterator, Sequence

from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.recurrence.emit.cells import Pass
from recurro.engines.cuda.recurrence.emit.replicas import Replicas
from recurro.engines.cuda.recurrence.emit.weights import pack_weights, split_weights
from recurro.engines.cuda.recurrence.schedule.layout import batches, summed
from recurro.engines.cuda.recurrence.schedule.schedule import GROUP_THREADS
from recurro.engines.cuda.recurrence.schedule.slots import width_of
from recurro.engines.cuda.writer import CudaWriter, type_name
from recurro.ir.dtype import DType
from recurro.lower.kernels import Product, Stage, sums_of
from recurro.lower.scalar import Read


class ProductWriter:
    """Writes the loading of a step's weights, and its products.

    The text uses the emitter's variables `shared`, `rank`, `part` and `worker`.
    """

    def __init__(self, code: CudaWriter, replicas: Replicas) -> None:
        self._code, self._replicas = code, replicas
        self._slots, self._schedule, self._layout = replicas.slots, replicas.schedule, replicas.layout
        self._weights: dict[Product, str] = {}
        self._places: dict[Product, str] = {}
        self._states: dict[Product, str] = {}
        #: For split products: the function that splits the state once it has come, and its replica.
        self._splitting: dict[Product, tuple[str, str]] = {}
        #: For products done before the wait: an array for each gate, with its sum in each cell.
        self._early: dict[Product, list[str]] = {}

    def declare(self) -> None:
        for product in self._slots.operands:
            place = f"{self._template(product)}::place({self._first_round(product)})"
            place = place if self._schedule.is_grouped else f"kept({place})"
            self._places[product] = self._code.let("u32", place, "place")
        if self._schedule.is_grouped:
            groups = self._schedule.threads // GROUP_THREADS if self._schedule.is_staggered else 1
            self._code.line(f"const Turns<{groups}> turns;")
        if self._slots.shares:
            schedule, rows = self._schedule, self._schedule.rows // self._schedule.cells
            holder = f"(worker / {schedule.lanes} * {rows} + worker % {rows}) * {4 * schedule.cells}"
            self._code.line(f"const u32 own_share = kept({holder});")

    def load_weights(self, context: CudaContext) -> list[Job]:
        """Writes the loads of the weights. Returns the jobs that pack those which are not constant."""
        code, schedule, group = self._code, self._schedule, self._slots.kernel.group
        jobs: list[Job] = []
        for (product, operand), residence in zip(
            self._slots.operands.items(), schedule.residence, strict=True
        ):
            packed, packing = pack_weights(self._slots, product, schedule, context)
            jobs += packing
            passes, gates = batches(self._slots, schedule, product)
            counts = (gates, passes, schedule.rounds(operand))
            sizes = ", ".join(map(str, (self._template(product), *counts, *residence, schedule.threads)))
            block = f"(i64({code.index(group.dim)}) * {schedule.blocks} + rank)"
            kind, buffers = "GroupWeights" if schedule.is_grouped else "Weights", [packed]
            if schedule.is_split:
                *split, splitting = split_weights(packed, gates, counts[-1], schedule, context)
                kind, buffers, jobs = "SplitWeights", [packed, *split], jobs + splitting
            blocks = width_of(group) * schedule.blocks
            starts = ", ".join(f"{code.pointer(x)} + {block} * {x.size // blocks}" for x in buffers)
            self._weights[product] = name = code.name("weights")
            code.line(f"const {kind}<{sizes}> {name}({starts}, shared + {self._layout.weights[product]});")
        return jobs

    def before_wait(self, stage: Stage, tile: str, step: str) -> None:
        """Writes what fills a stage's wait: finding the states, and multiplying those that have come."""
        for product in stage.products:
            assert isinstance(product.operand, Read)
            operand = self._slots.operands[product]
            version = self._replicas.version_read(product.operand.slot, step)
            start = self._replicas.start(operand, tile, version)
            self._locate(product, start, tile, step)
            if self._schedule.is_early(self._slots, stage, product):
                self._split_state(product)
                dtype = self._schedule.cores.accumulated_as if self._schedule.cores else operand.dtype
                ctype, pin = type_name(dtype), "pinned" * (dtype.is_float or dtype is DType.I32)
                sums = ([f"{pin}({text})" for text in gate] for gate in self._product(product, "0"))
                self._early[product] = [self._code.values(ctype, "early", texts) for texts in sums]

    def after_wait(self, stage: Stage, mail: Sequence[str]) -> None:
        """Writes what the whole block does once for all of a stage's passes. `mail` is the team's."""
        for product in stage.products:
            self._split_state(product, mail)

    def shares(self, stage: Stage) -> Iterator[tuple[str, int, str]]:
        """Multiplies scattered products. Yields which of its part's sections, a gate, and their share."""
        code, schedule, earlier = self._code, self._schedule, 0
        for product in stage.products:
            (passes, sums), gates = batches(self._slots, schedule, product), len(product.weights)
            with code.loop("batch", passes, unroll="all") as batch:
                for n, texts in enumerate(self._product(product, batch)):
                    share = code.let(f"Vector<f32, {schedule.cells}>", f"{{{', '.join(texts)}}}", "share")
                    yield f"({batch} * {sums // gates} + {n // gates})", earlier + n % gates, share
            earlier += gates

    def added_shares(self, stage: Stage, tile: str, step: str) -> dict[int, str]:
        """As `multiply`, for a stage whose products were scattered."""
        code, schedule, sender = self._code, self._schedule, self._slots.scattered_by[stage]
        replica, sums = self._slots.shares[sender], dict[int, str]()
        start = self._replicas.start(replica, tile, f"{step} + 1")
        stride = width_of(replica.slot) * schedule.units
        for gate, number in enumerate(number for product in sender.products for number in product.weights):
            sizes = f"{schedule.sections}, {schedule.cells}, {stride * schedule.rows // schedule.cells}"
            first = f"shared + {start} + {self._replicas.share(replica, '0', str(gate))}"
            added = code.let("auto", f"add_shares<{sizes}>({first})", "sum") + ".at"
            if number in sums:
                both = [f"{sums[number]}[{cell}] + {added}[{cell}]" for cell in range(schedule.cells)]
                added = code.values("f32", "sum", both)
            sums[number] = added
        return sums

    def multiply(self, stage: Stage, at: Pass) -> dict[int, str]:
        """Writes a stage's products. Returns for each sum a pointer to what they add to it in each cell."""
        code, schedule, numbers = self._code, self._schedule, summed(stage)
        terms: dict[int, list[list[str]]] = {number: [] for number in numbers}
        late = self._products([x for x in stage.products if x not in self._early], at.number)
        for product in stage.products:
            early = [[f"{x}[{cell}]" for cell in range(schedule.cells)] for x in self._early.get(product, ())]
            gates = early or late[product]
            for number, texts in zip(product.weights, gates, strict=True):
                terms[number].append(texts)

        def in_cells(number: int) -> list[str]:
            return [" + ".join(texts) for texts in zip(*terms[number], strict=True)]

        ctypes = {total.number: type_name(total.dtype) for total in sums_of(stage.scalars)}
        if schedule.parts == 1 or not numbers:
            return {number: code.values(ctypes[number], "sum", in_cells(number)) for number in numbers}
        texts = [text for number in numbers for text in in_cells(number)]
        sums = code.values(ctypes[numbers[0]], "sums", texts)
        place = f"({at.tile} * {schedule.passes(width_of(stage.unit))} + {at.number})"
        room = f"shared + {self._layout.partials[stage]} + {place} * {self._layout.partial_bytes[stage]}"
        code.line(f"add_parts<{schedule.parts}, {schedule.workers}>({sums}, {room}, part, worker);")
        return {number: f"({sums} + {n * schedule.cells})" for n, number in enumerate(numbers)}

    def _first_round(self, product: Product) -> str:
        operand = self._slots.operands[product]
        return f"part * {0 if operand.kind == 'section' else self._schedule.rounds(operand)}"

    def _locate(self, product: Product, start: str, tile: str, step: str) -> None:
        """Writes where a thread finds a product's state, whose tile begins at `start`."""
        schedule, place = self._schedule, self._places[product]
        arguments = f"shared, {start} + {place}"
        if schedule.is_split:
            split = self._replicas.split_tile(product, tile, step)
            arguments = f"{split}, {place}, shared + {start}, {self._first_round(product)}"
        located = f"{self._template(product)}::locate({arguments})"
        self._states[product] = state = self._code.let("auto", located, "state")
        if schedule.is_split and not schedule.has_couriers:
            self._splitting[product] = f"{state}.tile.fill<{schedule.threads}>", f"shared + {start}"

    def _split_state(self, product: Product, mail: Sequence[str] = ()) -> None:
        if product in self._splitting:
            fill, replica = self._splitting.pop(product)
            self._code.line(f"{fill}({', '.join([replica, 'thread', *mail])});")
            self._code.line("__syncthreads();")

    def _product(self, product: Product, pass_: str) -> list[list[str]]:
        """Writes one pass of a product, and returns the text of each gate's sum in each cell."""
        return self._products([product], pass_)[product]

    def _products(self, products: list[Product], pass_: str) -> dict[Product, list[list[str]]]:
        """The same for several. Groups of warps start them all before they wait for any."""
        code, schedule = self._code, self._schedule
        names, cells = {x: code.name("product") for x in products}, range(schedule.cells)
        for product, name in names.items():
            code.line(f"{self._template(product)} {name}{{{self._states[product]}}};")
        if schedule.is_grouped and products:
            if schedule.feeds or not schedule.sends_in_bulk:
                code.line("publish_to_groups();")
            code.line("turns.take(), begin_group_products();")
        for product, name in names.items():
            code.line(f"{self._weights[product]}.multiply({name}, {pass_});")
        if schedule.is_grouped and products:
            code.line(f"end_products(turns, {', '.join(names.values())});")
        return {
            x: [[f"{name}.sum({gate}, {cell})" for cell in cells] for gate in range(self._sums(x))]
            for x, name in names.items()
        }

    def _sums(self, product: Product) -> int:
        return batches(self._slots, self._schedule, product)[1]

    def _template(self, product: Product) -> str:
        schedule, operand, gates = self._schedule, self._slots.operands[product], self._sums(product)
        if schedule.is_split:
            return f"SplitProduct<{gates}, {schedule.rows}, {schedule.pitch(operand) // 4}>"
        first = f"{type_name(operand.dtype)}, {gates}"
        chains = schedule.chains(gates, operand)
        if not schedule.cores:
            pitch = schedule.pitch(operand)
            return f"LaneProduct<{first}, {schedule.rows}, {schedule.lanes}, {pitch}, {chains}>"
        if schedule.is_grouped:
            return f"GroupProduct<{first}, {schedule.rows}, {schedule.word_pitch(operand)}>"
        if schedule.cells > 1:
            return f"PairedProduct<{first}, {schedule.rows}, {schedule.word_pitch(operand)}, {chains}>"
        return f"FoldedProduct<{first}, {schedule.rows}, {chains}>"
