"""The constants of the CPU engine's cost models, as one record for each microarchitecture.

`benchmarks/fit_cpu.py` measures the machine that it runs on, and prints an entry for the table below.
"""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Microarchitecture:
    """A microarchitecture is a design of core, known here by how long its work takes.

    The defaults serve every processor that has no entry of its own, and all code for other machines.
    """

    # The core.

    #: Vector multiply-adds that start in one cycle, and the cycles until the result of one can be used.
    fmas_per_cycle: int = 2
    fma_latency: int = 4
    #: Vector loads from L1 in one cycle.
    loads_per_cycle: int = 2
    #: Instructions of pointwise work in one cycle.
    instructions_per_cycle: float = 2
    #: The most lanes at which a product of one row widens float16 weights fastest, or 0 for a whole vector.
    float16_lanes: int = 0
    #: Whether the instruction that multiplies pairs of bfloat16, where there is one, is quicker than the two
    #: multiply-adds that it stands for.
    has_quick_bfloat16: bool = False

    # The caches.

    #: Bytes a cycle that one core reads from L2, and from beyond it.
    l2_rate: float = 32
    l3_rate: float = 14
    #: The share of L2 that data can fill and still be read at `l2_rate`.
    l2_usable: float = 0.9
    #: Whether L3 is nearly as quick as L2, so that weights lose little by spilling into it.
    has_quick_l3: bool = False

    # The register tiles of a contraction. A step adds one element of each row's operand to the sums.

    #: Cycles to start and finish a tile, and to start each of its products.
    tile_cycles: float = 12
    product_cycles: float = 4
    #: Bytes a cycle at which a tile reads weights that are not in L1, on top of a quarter of a vector.
    fetch_rate: float = 16
    #: A step takes the longest of its arithmetic, loads and fetching, plus this share of the other two.
    contention: float = 0.15
    #: Cycles that a step loses for each sum that it lacks to hide the latency of a multiply-add.
    stall_cycles: float = 0.1
    #: With vectors of 64 bytes, loads cost time long before they reach their limit. A step pays these cycles
    #: for each load, less `wide_loads_per_fma` loads for each multiply-add.
    wide_load_cycles: float = 0.25
    wide_loads_per_fma: float = 0.4

    # The matrix unit.

    #: Cycles of one product of two registers, with its share of the loads, and of storing a register.
    matrix_product_cycles: int = 23
    matrix_store_cycles: int = 20
    #: Cycles that are lost whenever vector arithmetic follows the unit's products. It runs at half speed for
    #: a while, so interleaving the two gains nothing.
    matrix_switch_cycles: int = 550

    # The vectors of a map, in instructions.

    #: For each lane of an access whose offsets are irregular, and of one whose stride is long.
    gathered_lane: int = 4
    strided_lane: int = 2
    #: For each vector that is loaded and shuffled to make one with a short stride.
    shuffled_load: int = 3
    #: For a vector that goes through a transposition, or is interleaved with others.
    transposed_vector: int = 5
    #: For combining the lanes of a vector, each time that their number halves.
    halving: int = 3

    # Threads.

    #: Cycles of a barrier. It is counted as between dies, since threads cannot choose where they run.
    barrier_cycles: int = 5000
    #: Cycles that each thread adds to a barrier, and those of reading 64 bytes that another core wrote.
    member_cycles: int = 30
    line_cycles: int = 8
    #: Cycles of work that pay for one more thread, for waking a worker, and for a region of OpenMP's.
    cycles_per_thread: int = 30_000
    cycles_per_waking: int = 75_000
    cycles_per_region: int = 30_000
    #: Cycles of work from which workers are woken, and a task waits for them.
    patient_cycles: int = 300_000
    #: The share of a recurrence's time that each thread must save to be used.
    least_saving: float = 0.01
    #: The factor by which short chunks and waiting slow the stacked layers that have a thread each.
    wavefront_slowdown: float = 1.2

    @property
    def fmas_in_flight(self) -> int:
        """How many independent sums keep the core busy."""
        return self.fmas_per_cycle * self.fma_latency

    def meeting_cycles(self, members: int, elements: int) -> int:
        """The time in which threads pass a barrier, and read so many float32 elements from each other."""
        waiting = self.barrier_cycles + self.member_cycles * members
        return 0 if members == 1 else waiting + self.line_cycles * elements // 16


#: Each key is the start of LLVM's names for some processors, and the longest that matches is taken.
MICROARCHITECTURES: Mapping[str, Microarchitecture] = {
    "": Microarchitecture(),
    "znver": Microarchitecture(has_quick_l3=True, has_quick_bfloat16=True),
    "znver4": Microarchitecture(has_quick_l3=True, has_quick_bfloat16=True, float16_lanes=8),
    # These are not measured. LLVM's models of the cores start as many `bfdot`s in a cycle as multiply-adds.
    "neoverse-v": Microarchitecture(has_quick_bfloat16=True),
    "neoverse-n2": Microarchitecture(has_quick_bfloat16=True),
}


def microarchitecture_of(cpu: str) -> Microarchitecture:
    return MICROARCHITECTURES[max(filter(cpu.startswith, MICROARCHITECTURES), key=len)]
