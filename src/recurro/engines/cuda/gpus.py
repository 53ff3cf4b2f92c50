"""The constants of the cost models, as one record for each kind of GPU.

To add a GPU, run `benchmarks/fit_gpu.py` on it, and paste the record that it prints into `_FITTED`.
"""

from dataclasses import dataclass

from recurro.runtime.cuda.commands import GpuTarget


@dataclass(frozen=True)
class GpuCosts:
    """How long things take on one kind of GPU. The defaults were measured on an H100.

    A float is a number of clock cycles unless its comment gives another unit, and is fitted to timings of
    recurrences. An int is a capacity or a threshold, which the fit leaves alone. A quarter is one of the four
    warp schedulers of a processor, with its share of the arithmetic units.
    """

    # The products of a step.
    #: For how long a warp's `mma`, multiply-add or shuffle holds its quarter.
    mma: float = 5.4
    fma: float = 1.2
    shuffle: float = 6.7
    #: For how long a warp's load of 16 bytes a thread holds the shared memory: of the state, and of weights.
    state_load: float = 1.2
    weight_load: float = 4.8
    #: The fraction of the shorter of the arithmetic and the loads that the longer does not hide, and the same
    #: where each quarter has only one warp.
    unhidden_fraction: float = 0.27
    unhidden_alone_fraction: float = 0.63
    #: As `state_load`, where multiply-adds read the state.
    lane_load: float = 2.9
    #: Each multiply-add of a step that is fetched from beyond the cache of instructions.
    fetch: float = 2.0
    #: The wait for each round of shuffles that adds up the sums of a unit's lanes.
    shuffle_latency: float = 5.1
    #: The wait to add up the sums of warps that split the depth: once, and for each warp and cell.
    parts_latency: float = 130.0
    part_latency: float = 13.0
    #: The wait for each four rounds of weights that come from L2.
    l2_latency: float = 160.0
    #: The fraction of a product that the exchange hides, if the product need not wait for it.
    early_fraction: float = 0.13

    # The float32 products of a step that are split for tensor cores.
    #: As `mma` and `state_load`.
    split_mma: float = 11.0
    split_load: float = 4.2
    #: The wait to scale a pass's sums back and check them, and a warp's work for each.
    split_latency: float = 46.0
    split_sum: float = 11.5
    #: The wait to split a tile of the state, and a warp's work for each word of a thread.
    splitting_latency: float = 300.0
    splitting_word: float = 32.0
    #: As `courier_turn` and `courier_line`, where couriers split the state too.
    split_courier_turn: float = 220.0
    split_courier_line: float = 15.0
    #: The fraction of the time to collect a mailbox that is saved where it is split at once.
    collected_fraction: float = 0.21

    # Wide tiles, and the products of groups of warps.
    #: As `mma`, in a wide tile.
    wide_mma: float = 5.9
    #: What each of its cells adds to a warp's work, and the same where no other warp fills its waits.
    wide_cell: float = 8.9
    lone_wide_cell: float = 34.0
    #: For how long a `wgmma` holds the tensor cores: at least, and for each row of a tile.
    group_mma: float = 14.0
    group_row: float = 0.89
    #: For how long it holds the shared memory if its weights are there: for them, and for each row.
    group_weight_load: float = 19.0
    group_state_load: float = 0.5
    #: The wait for a product's sums.
    group_latency: float = 12.0
    #: The fraction of the shorter of the products and the rest of a turn that is hidden if groups take turns.
    staggered_fraction: float = 1.0

    # The input, where the kernel multiplies it.
    #: The copy of a tile and the wait for it.
    feed: float = 170.0
    #: How much of a cluster's latency that work and the product can fill.
    cluster_feed_fraction: float = 0.5
    #: What each 16 bytes add where a grid's blocks all ask L2 for them, times the root of their number.
    grid_feed_word: float = 0.18

    # The pointwise work of a step.
    #: The wait in each pass of a stage.
    stage_latency: float = 58.0
    #: A warp's work in each pass, for each of its cells, and for each operation of a cell.
    pointwise: float = 7.5
    cell: float = 9.3
    operation: float = 1.7
    #: What sums that are integers add: to the wait of a lone tile, and to the work of a cell.
    byte_latency: float = 34.0
    byte_cell: float = 24.0
    #: Each load or store of a warp after its third, and each row that it touches.
    access: float = 3.0
    access_row: float = 1.0
    #: A warp's reduction along one row, in a stage that every block computes for itself.
    row_fold: float = 400.0
    #: The wait in each pass of a row stage.
    row_latency: float = 400.0
    #: Each shuffle at either end of a reduction's exchange, and each warp's total that a thread reads.
    total_latency: float = 25.0
    total: float = 4.0
    #: Each register that a warp lacks.
    spill: float = 32.0

    # The exchange of the state.
    #: A barrier within a block: once, and for each warp.
    block_latency: float = 120.0
    warp_latency: float = 4.4
    #: An exchange within a cluster: once, and for each block.
    cluster_latency: float = 210.0
    cluster_member_latency: float = 7.2
    #: The stores and the start of the wait, which are not hidden when a cluster's tiles take turns.
    turn_latency: float = 50.0
    #: Each message that a block of a cluster receives: a chunk of 16-bit values, or one wider value.
    chunk_message: float = 0.84
    scalar_message: float = 0.36
    #: In place of that where products are exact: each packet, which has neighbouring values from one warp,
    #: and each value in it. Then each store of a thread after its first, or each warp that gathers.
    packet: float = 1.0
    packet_value: float = 0.13
    packet_store: float = 9.4
    gather: float = 12.0
    #: Each 16-bit value that a warp sends after its first, and each message of those that a block receives.
    piece: float = 64.0
    piece_message: float = 0.5
    #: An exchange through L2: once, and for each block.
    grid_latency: float = 460.0
    grid_member_latency: float = 1.4
    #: The wait to collect a mailbox, what is left of it if the mail was fetched ahead, and each 128 bytes.
    collect_latency: float = 420.0
    looked_latency: float = 120.0
    collect_line: float = 5.0

    #: What couriers add to a tile's turn, and their own time for a tile: once, and for each 128 bytes.
    courier_turn: float = 375.0
    courier_collect: float = 86.0
    courier_line: float = 8.3

    # What differs with factors of 16 or 8 bits.
    #: The bytes of mail that one processor gets in a cycle when all want some.
    mail_rate: float = 23.0
    #: A processor's time for each load or store of a cell.
    cell_access: float = 0.32
    #: As `weight_load`, the fraction of a step's only barrier that is felt, and what collecting mail adds
    #: where tiles take turns.
    narrow_weight_load: float = 5.1
    narrow_block_fraction: float = 0.28
    narrow_collect: float = 270.0
    #: What a cluster's exchange takes longer for tiles of two rows.
    pair_latency: float = 70.0

    # Scattered products, whose blocks send each other shares of their sums.
    #: Each share that a warp sends or adds.
    share: float = 0.4
    #: Each byte of shares that a block of a cluster receives.
    share_byte: float = 0.053
    #: Each 128 bytes of shares that a block posts, empties and collects through L2.
    share_line: float = 12.0
    #: Each warp that split the product, and waits while the first does the pointwise work.
    idle_part: float = 60.0
    #: The fraction of the time to send the shares that the product hides, in a cluster.
    shares_hidden_fraction: float = 0.94

    # Register scans.
    #: The wait for a batch of loads from memory, and each instruction of a warp that runs alone.
    memory_latency: float = 900.0
    lone_warp_factor: float = 1.5
    #: How many times the work a scan is when blocks take chunks of its steps, and what each chunk adds.
    chunked_factor: float = 1.6
    chunk_summary: float = 10.0

    # Whole kernels.
    #: From the end of one kernel in a graph to the work of the next.
    launch: float = 3500.0
    #: What a projection costs however small it is, counted in launches, and the bytes that are moved for each
    #: element of an input that is copied for the persistent kernel.
    projection_launches: float = 2.0
    copy_bytes: float = 5.0
    #: How many times those launches, and how many times its estimate, a projection of bytes takes.
    byte_launches_factor: float = 3.0
    byte_product_factor: float = 1.3
    #: What a persistent kernel does before its first step, apart from loading its weights.
    start: float = 4000.0
    #: The bytes that one processor gets in a cycle, from L1, from L2 and from memory.
    l1_rate: float = 100.0
    l2_rate: float = 32.0
    memory_rate: float = 12.0
    #: One processor's multiply-adds in a cycle of a large product: without tensor cores, in tf32, and in
    #: 16 or 8 bits.
    plain_rate: float = 108.0
    tf32_rate: float = 650.0
    narrow_rate: float = 1300.0
    #: Where each step has kernels of its own: a product's overhead, counted in launches; how many times
    #: slower than its rate so small a product is, without tensor cores and on them; and the bytes that are
    #: moved for each unit and row.
    product_launches: float = 3.5
    small_product_factor: float = 1.6
    small_product_on_cores_factor: float = 1.5
    cell_bytes: float = 40.0
    #: The same overhead of a kernel that splits its float32 factors, its rate, and its bytes in a cycle.
    split_launches: float = 3.0
    split_rate: float = 225.0
    split_memory_rate: float = 8.0
    #: The rate of a float32 product that is large enough to be split ahead of it, with that splitting.
    bulk_split_rate: float = 330.0

    # Capacities and thresholds.
    #: The bytes of weights that stay in L2 from step to step.
    l2_bytes: int = 32 << 20
    #: A thread's registers for addresses, counters and temporaries, for mailboxes, and in a row stage.
    base_registers: int = 40
    mailbox_registers: int = 8
    row_registers: int = 48
    #: Those that a step of one stage does without, with multiply-adds for one or two rows, or if couriers
    #: split its state.
    lean_registers: int = 12
    #: The instructions of a step that stay in a processor's cache.
    cached_instructions: int = 1600
    #: The registers that a thread may lack before the compiler spills.
    slack_registers: int = 20
    #: The cycles for which a chunk waits, when a projection has taken the processors that the last one left.
    handover: int = 20_000
    #: The cycles that each chunk costs beyond its kernels' launches, since it waits for another lane.
    chunk: int = 7000
    #: The cycles by which a look into a mailbox is put off. One that comes too early costs a whole trip to
    #: L2, and slows the posts.
    mailbox_pause: int = 200
    #: The same for couriers, and for factors of 16 or 8 bits, less a cycle for so many bytes of their mail.
    courier_pause: int = 280
    narrow_pause: int = 170
    asked_bytes: int = 100
    #: Up to this many results of a product, a warp for each keeps more of the GPU busy than tiles would.
    few_results: int = 16384
    #: Below this many multiply-adds a generated kernel, with its epilogue fused, is as quick as cuBLASLt. The
    #: second is for products that need no kernel but the library's.
    large_product: int = 1 << 24
    large_plain_product: int = 1 << 21
    #: A float32 product is split, and not left to cuBLASLt, from this many multiply-adds and weights on.
    split_product: int = 1 << 26
    split_weights: int = 1 << 15
    #: The rows that it needs, and those that it needs if its weights have to be packed for it alone.
    split_rows: int = 16
    packed_split_rows: int = 256
    #: Below this many multiply-adds it never pays to pack one factor for a bulk product. Two need twice that.
    bulk_product: int = 1 << 28
    #: From this many columns on, copying an operand costs less than cuBLASLt saves.
    wide_product: int = 256
    wide_product_on_tensor_cores: int = 32
    #: A product on tensor cores whose three sizes are all at least this is padded to aligned rows.
    padded_product: int = 128
    #: A product of few results that is deeper than this is split along its depth: in tf32, and otherwise.
    long_depth: int = 4096
    long_plain_depth: int = 768
    #: The threads that keep one processor's memory busy, and the bytes that each should load at once.
    busy_threads: int = 2048
    bytes_per_thread: int = 32
    #: A map of up to this many elements may share a launch with others.
    small_map: int = 1 << 21
    #: On fewer elements than this, a second launch costs a reduction more than it saves.
    long_fold: int = 1 << 18


#: By compute capability.
_FITTED = {90: GpuCosts()}


def costs_of(target: GpuTarget) -> GpuCosts:
    """The record of the GPU's own kind, or the defaults if none has been fitted."""
    return _FITTED.get(target.capability) or GpuCosts()
