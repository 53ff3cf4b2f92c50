"""Writes the products of a step, with the templates of products.cuh."""

from recurro.engines.cuda.context import Context
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.recurrence.cells import Pass
from recurro.engines.cuda.recurrence.images import Images
from recurro.engines.cuda.recurrence.layout import summed
from recurro.engines.cuda.recurrence.slots import width_of
from recurro.engines.cuda.recurrence.weights import pack_weights
from recurro.engines.cuda.writer import Code, type_name
from recurro.lower.kernels import Product, Stage, sums_of
from recurro.lower.scalar import Read


class Multiplier:
    """The text uses the emitter's variables `memory`, `shared`, `rank` and `part`."""

    def __init__(self, code: Code, images: Images) -> None:
        self._code, self._images = code, images
        self._slots, self._schedule, self._layout = images.slots, images.schedule, images.layout
        self._weights: dict[Product, str] = {}
        self._states: dict[Product, str] = {}

    def load_weights(self, context: Context) -> list[Job]:
        """Returns the jobs that pack those which are not constant."""
        code, schedule, group = self._code, self._schedule, self._slots.kernel.group
        products = [(stage, product) for stage in self._slots.kernel.stages for product in stage.products]
        jobs: list[Job] = []
        for (stage, product), residence in zip(products, schedule.residence, strict=True):
            operand = self._slots.operands[product]
            packed, packing = pack_weights(group, stage, product, operand, schedule, context)
            jobs += packing
            words, passes = schedule.words(len(product.weights)), schedule.passes(width_of(stage.unit))
            sizes = ", ".join(
                map(str, (words, passes, schedule.rounds(operand), *residence, schedule.threads))
            )
            block = f"(i64({code.index(group.dim)}) * {schedule.blocks} + rank)"
            start = f"{code.pointer(packed)} + {block} * {packed.size // (width_of(group) * schedule.blocks)}"
            self._weights[product] = name = code.name("weights")
            code.line(f"const Weights<{sizes}> {name}({start}, shared + {self._layout.weights[product]});")
        return jobs

    def locate_states(self, stage: Stage, tile: str, step: str) -> None:
        """This comes before the wait for them, when the thread has nothing else to do."""
        for product in stage.products:
            assert isinstance(product.operand, Read)
            operand, version = (
                self._slots.operands[product],
                self._images.version_read(product.operand.slot, step),
            )
            start = self._images.start(operand, tile, version)
            first_round = f"part * {self._schedule.rounds(operand)}"
            located = f"{self._template(product)}::locate(memory, {start}, {first_round})"
            self._states[product] = self._code.let("auto", located, "state")

    def multiply(self, stage: Stage, at: Pass) -> dict[int, str]:
        """For each sum, a pointer to what the products add to it in each cell."""
        code, schedule, numbers = self._code, self._schedule, summed(stage)
        terms: dict[int, list[tuple[str, int]]] = {number: [] for number in numbers}
        for product in stage.products:
            name = code.name("product")
            code.line(f"{self._template(product)} {name}{{{self._states[product]}}};")
            code.line(f"{self._weights[product]}.multiply({name}, {at.number});")
            for gate, number in enumerate(product.weights):
                terms[number].append((name, gate))

        def in_cells(number: int) -> list[str]:
            cells = range(schedule.cells)
            return [
                " + ".join(f"{name}.sum({gate}, {cell})" for name, gate in terms[number]) for cell in cells
            ]

        if schedule.parts == 1 or not numbers:
            ctypes = {total.number: type_name(total.dtype) for total in sums_of(stage.scalars)}
            return {number: code.values(ctypes[number], "sum", in_cells(number)) for number in numbers}
        sums = code.values("f32", "sums", [text for number in numbers for text in in_cells(number)])
        place = f"({at.tile} * {schedule.passes(width_of(stage.unit))} + {at.number})"
        room = f"shared + {self._layout.partials[stage]} + {place} * {self._layout.partial_bytes[stage]}"
        code.line(f"add_parts<{schedule.parts}, {schedule.workers}>({sums}, {room}, part);")
        return {number: f"({sums} + {n * schedule.cells})" for n, number in enumerate(numbers)}

    def _template(self, product: Product) -> str:
        schedule, operand = self._schedule, self._slots.operands[product]
        first = f"{type_name(operand.dtype)}, {len(product.weights)}"
        if not schedule.half:
            return f"LaneProduct<{first}, {schedule.rows}, {schedule.lanes}, {schedule.pitch(operand)}>"
        return f"PairedProduct<{first}>" if schedule.cells > 1 else f"FoldedProduct<{first}, {schedule.rows}>"
