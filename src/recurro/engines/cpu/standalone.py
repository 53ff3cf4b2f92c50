"""Writes an object that steps a model without Python: the kernels, the weights, and an entry for C.

A step computes every output in its scratch, and copies them out once it has succeeded. So an output may be
the same buffer as an input, and a failure changes nothing. A large state is updated where it lies, if the
kernels allow that and nothing can fail from then on.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from recurro.engines.cpu.llvm.assembler import assemble
from recurro.engines.cpu.llvm.types import POINTER, WORD
from recurro.engines.cpu.llvm.writer import LlvmValue, Module, Writer
from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.program.in_place import in_place_pairs
from recurro.engines.cpu.program.program import ProgramEmitter
from recurro.engines.cpu.program.steps import unpolled_context
from recurro.errors import UnsupportedError
from recurro.ir.dims import Dim, evaluate, product
from recurro.ir.dtype import DType
from recurro.ir.signature import Port, Signature
from recurro.lower.kernels import Program
from recurro.runtime.alignment import aligned_offsets
from recurro.runtime.elf import ObjectFile
from recurro.runtime.weights import WeightStore

#: Of the state and the scratch.
ALIGNMENT = 64
#: Code reaches its weights by 32-bit offsets.
MAX_WEIGHT_BYTES = 1 << 30


@dataclass(frozen=True)
class Standalone:
    """A standalone model is an object file, with the sizes of the memory that its caller provides.

    `state_offsets` says where each state lies, by its input's position.
    """

    code: bytes
    state_offsets: Mapping[int, int]
    state_bytes: int
    scratch_bytes: int
    weight_bytes: int

    @property
    def rom_bytes(self) -> int:
        return sum(section.size for section in ObjectFile(self.code).loaded.values())


def write_standalone(
    program: Program,
    signature: Signature,
    target: Target,
    name: str,
    parameters: Sequence[int],
    states: Mapping[int, int],
) -> Standalone:
    """Writes an object that exports NAME_reset and NAME_step.

    The step takes the inputs at `parameters`, and then the outputs that are not states. `states` maps an
    output's position to its input's. The code has the other inputs as constants.
    """
    emitter = ProgramEmitter(program, signature, target, WeightStore(), 1)
    module = emitter.module()
    distinct = {id(array): array for array in emitter.constants.values()}
    weight_bytes = sum(array.nbytes for array in distinct.values())
    if weight_bytes > MAX_WEIGHT_BYTES:
        raise UnsupportedError(
            f"an object holds at most {MAX_WEIGHT_BYTES:,} bytes of weights, not {weight_bytes:,}"
        )
    weights = {
        key: module.define_data(f"weights{n}", x.tobytes()) for n, (key, x) in enumerate(distinct.items())
    }
    sizes = [_bytes(port) for port in signature.outputs]
    *state_starts, state_bytes = _laid_out(sizes[output] for output in states)
    offsets = dict(zip(states.values(), state_starts, strict=True))
    tables = (8 * len(emitter.constants), 8 * (len(signature.inputs) + len(sizes)))
    pairs = in_place_pairs(emitter.program, signature, target).pairs
    copied = {n: size for n, size in enumerate(sizes) if (n, states.get(n)) not in pairs}
    parts = [sum(emitter.arena.bins), *tables, *copied.values()]
    _, weights_start, io_start, *starts, scratch_bytes = _laid_out(parts)

    code = Writer(module, WORD)
    state, scratch = code.parameter(POINTER), code.parameter(POINTER)
    inputs = {position: code.parameter(POINTER) for position in parameters}
    inputs |= {position: code.at(state, offset) for position, offset in offsets.items()}
    homes = [inputs[states[n]] if n in states else code.parameter(POINTER) for n in range(len(sizes))]
    staged = {n: code.at(scratch, start) for n, start in zip(copied, starts, strict=True)}
    results = [staged.get(n, home) for n, home in enumerate(homes)]
    # Tables made at run time spare the object any data that the dynamic linker would have to write.
    table, io, null = code.at(scratch, weights_start), code.at(scratch, io_start), code.constant(0, None)
    _store_all((code.address_of(weights[id(x)]) for x in emitter.constants.values()), table)
    _store_all([*(inputs.get(n, null) for n in range(len(signature.inputs))), *results], io)
    context = unpolled_context(code, "poll")
    status = code.call(code.address_of("run"), WORD, context.pointer, table, scratch, io, null)
    with code.when(status.equals(0)):
        for n, size in copied.items():
            _copy(staged[n], homes[n], size)
    code.leave(status)
    module.define(f"{name}_step", code, exported=True)
    module.define(f"{name}_reset", _reset(module, state_bytes), exported=True)

    assembled = assemble(module.text(), target)
    if undefined := ObjectFile(assembled).undefined:
        raise UnsupportedError(f"on {target.cpu} this model would need a library, for {undefined}")
    return Standalone(assembled, offsets, state_bytes, scratch_bytes, weight_bytes)


def _bytes(port: Port) -> int:
    return evaluate(product(port.shape), {}) * port.dtype.itemsize


def _laid_out(sizes: Iterable[Dim]) -> list[int]:
    """The aligned offset of each of `sizes`, then their total, which is never 0: C has no empty arrays."""
    *starts, end = aligned_offsets((evaluate(n, {}) for n in sizes), ALIGNMENT)
    return [*starts, max(end, ALIGNMENT)]


def _store_all(pointers: Iterable[LlvmValue], table: LlvmValue) -> None:
    for n, pointer in enumerate(pointers):
        table.code.store(pointer, table.code.at(table, 8 * n))


def _copy(source: LlvmValue, destination: LlvmValue, size: int) -> None:
    code, whole = source.code, size - size % ALIGNMENT
    if whole:
        with code.loop(0, whole, ALIGNMENT) as each:
            block = code.load(code.at(source, each.index), DType.U8, ALIGNMENT)
            code.store(block, code.at(destination, each.index))
    while whole < size:
        count = 1 << (size - whole).bit_length() - 1
        code.store(code.load(code.at(source, whole), DType.U8, count), code.at(destination, whole))
        whole += count


def _reset(module: Module, size: int) -> Writer:
    code = Writer(module)
    state = code.parameter(POINTER)
    with code.loop(0, size, ALIGNMENT) as each:
        code.store(code.constant(0, DType.U8, ALIGNMENT), code.at(state, each.index))
    return code
