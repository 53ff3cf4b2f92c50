// Every instruction that is spelled in PTX. Addresses in shared memory are 32-bit offsets.
#pragma once
#include <types.cuh>

INLINE f32 widen(f16 x) {
  f32 y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
INLINE u32 to_f16_pair(f32 first, f32 second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
// The conversion of a pair is several times quicker than that of one value.
INLINE f16 to_f16(f32 x) { return {u16(to_f16_pair(x, x))}; }
INLINE f16 to_f16(f64 x) {
  f16 y;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y.bits) : "d"(x));
  return y;
}
INLINE u32 to_bf16_pair(f32 first, f32 second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
INLINE bf16 to_bf16(f32 x) { return {u16(to_bf16_pair(x, x))}; }

// Makes the compiler compute a value here and keep it. Left alone, it computes addresses just before their use.
INLINE u32 pinned(u32 x) {
  asm volatile("" : "+r"(x));
  return x;
}

template <class T> INLINE const T* pinned(const T* x) {
  asm volatile("" : "+l"(x));
  return x;
}
INLINE f32 pinned(f32 x) {
  asm volatile("" : "+f"(x));
  return x;
}
INLINE i32 pinned(i32 x) { return pinned(u32(x)); }
INLINE f64 pinned(f64 x) {
  asm volatile("" : "+d"(x));
  return x;
}

// The compiler would shift the word first, and so take three instructions for one.
INLINE bool has_bit(u32 word, int number) {
  asm("and.b32 %0, %0, %1;" : "+r"(word) : "r"(1u << number));
  return word;
}

// Tensor cores would cut off the last 13 bits of a float, where this rounds them. Rounding ties to even needs sm_90,
// where it is one instruction.
INLINE u32 to_tf32(u32 bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bit_cast<f32>(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bit_cast<f32>(bits)));
#endif
  return bits;
}

INLINE f32 approximate_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE f32 approximate_reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// Good to 11 bits.
INLINE f32 approximate_tanh(f32 x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE char* shared_memory() {
  extern __shared__ Word words[];
  return (char*)words;
}
INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
INLINE char* at_shared(u32 address) { return (char*)__cvta_shared_to_generic(address); }

// A condition as a predicate, where the compiler would branch. One warp alone pays dearly for a branch.
#define WHEN(condition, instruction) "{.reg .pred p; setp.ne.u32 p, " condition ", 0; @p " instruction ";}"

// Loads that the compiler leaves where they are written, far ahead of their use. A narrow one has a register to
// itself, since to pack it beside another would be to wait for it.
template <int BYTES>
INLINE void fetch_narrow(Vector<u32, 1>& x, const void* from) {
  if constexpr (BYTES == 1) asm volatile("ld.global.nc.u8 %0, [%1];" : "=r"(x.at[0]) : "l"(from));
  else asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(x.at[0]) : "l"(from));
}
INLINE void fetch(Vector<u32, 1>& x, const void* from) {
  asm volatile("ld.global.nc.b32 %0, [%1];" : "=r"(x.at[0]) : "l"(from));
}
INLINE void fetch(Vector<u32, 2>& x, const void* from) {
  asm volatile("ld.global.nc.v2.b32 {%0, %1}, [%2];" : "=r"(x.at[0]), "=r"(x.at[1]) : "l"(from));
}
INLINE void fetch(Word& x, const void* from) {
  asm volatile("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3]) : "l"(from));
}
// Stores that the compiler does not take apart.
INLINE void store_whole(void* to, u16 x) { asm volatile("st.global.b16 [%0], %1;" ::"l"(to), "h"(x)); }
INLINE void store_whole(void* to, Vector<u32, 1> x) { asm volatile("st.global.b32 [%0], %1;" ::"l"(to), "r"(x.at[0])); }
INLINE void store_whole(void* to, Vector<u32, 2> x) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(x.at[0]), "r"(x.at[1]));
}
INLINE void store_whole(void* to, Word x) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"l"(to), "r"(x.at[0]), "r"(x.at[1]), "r"(x.at[2]), "r"(x.at[3]));
}
INLINE void store_shared(u32 to, Word x) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"r"(to), "r"(x.at[0]), "r"(x.at[1]), "r"(x.at[2]), "r"(x.at[3]) : "memory");
}

INLINE void prefetch(const void* from, bool condition) {
  asm volatile(WHEN("%1", "prefetch.global.L2 [%0]") ::"l"(from), "r"(u32(condition)));
}

// Brings an element into L1, by copying its word to a spare one. A prefetch goes no further than L2.
INLINE void bring_near(const void* from, char* spare) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(spare)), "l"(u64(from) & ~3ull));
}

INLINE void pause(u32 cycles) {
  for (const u32 start = clock(); u32(clock()) - start < cycles;) {}
}

// Stores and loads that meet in L2 while the blocks run.
INLINE void store_relaxed(void* to, Vector<u32, 1> x) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(x.at[0]) : "memory");
}
INLINE void store_relaxed(void* to, Vector<u32, 2> x) {
  asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(x.at[0]), "r"(x.at[1]) : "memory");
}
INLINE void store_relaxed(void* to, Word x) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"l"(to), "r"(x.at[0]), "r"(x.at[1]), "r"(x.at[2]), "r"(x.at[3]) : "memory");
}
INLINE Word load_relaxed(const Word* from) {
  Word x;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3]) : "l"(from) : "memory");
  return x;
}

INLINE void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Copies 16 bytes from L2 to shared memory, while the thread goes on.
INLINE void copy_async(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
INLINE void copy_async_if(bool condition, u32 to, const void* from) {
  asm volatile(WHEN("%2", "cp.async.cg.shared.global [%0], [%1], 16") ::"r"(to), "l"(from), "r"(u32(condition)) : "memory");
}
// Reads only the first `bytes`, and fills the rest with zeros.
INLINE void copy_async(u32 to, const void* from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
// Fills the 16 bytes with zeros unless they exist.
INLINE void copy_async_or_zero(u32 to, const void* from, bool exists) {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}"
               ::"r"(to), "l"(from), "r"(u32(exists)) : "memory");
}
// The wait is also for the loads that the thread started before it committed the copies.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// The last LEFT groups that were committed may still be under way.
template <int LEFT = 0> INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory"); }

// Waits for `threads` of the block's threads. Barrier 0 is __syncthreads.
INLINE void meet(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }
// The same, and tells whether the condition holds in any of them.
INLINE bool meet_and_vote(int barrier, int threads, bool condition) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any) : "r"(barrier), "r"(threads), "r"(u32(condition)) : "memory");
  return any;
}
// Counts as one of them, and goes on.
INLINE void arrive(int barrier, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

// Lanes 8m to 8m + 7 give the rows of matrix m, of 16 bytes each.
INLINE void load_matrices(Vector<u32, 2>& x, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(x.at[0]), "=r"(x.at[1]) : "r"(row) : "memory");
}
INLINE void load_matrices(Word& x, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3]) : "r"(row) : "memory");
}

INLINE void load_transposed_matrices(Word& x, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3]) : "r"(row) : "memory");
}

// sums[16][8] += a[16][K] @ b[K][8], each spread over the warp, where K elements are 32 bytes. f32 means tf32.
template <class T>
INLINE void mma(f32 (&sums)[4], Word a, u32 b0, u32 b1) {
#define MMA(k, type)                                                                               \
  asm("mma.sync.aligned.m16n8" k ".row.col.f32." type "." type ".f32 "                             \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                            \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                 \
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))
  if constexpr (same<T, f16>) MMA("k16", "f16");
  else if constexpr (same<T, bf16>) MMA("k16", "bf16");
  else MMA("k8", "tf32");
#undef MMA
}
template <class T>
INLINE void mma(i32 (&sums)[4], Word a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
}

// The products of a group of four warps, which only sm_90 has. They read shared memory by a way of their own, which
// sees a thread's stores and copies once it has published them.
INLINE void publish_to_groups() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void begin_group_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_group_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// The last LEFT batches that were committed may still be under way.
template <int LEFT = 0> INLINE void wait_for_group_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
}
// A group keeps only so many registers for each thread, so that another can take more.
template <int COUNT> INLINE void keep_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// As `mma` for each 8 of COLUMNS, which are 32 or 64. `b` lies in a `Tile` of implicit.cuh, and is the address that its
// first element would have without the swizzle, in units of 16 bytes.
template <class T, int COLUMNS, bool TRANSPOSED>
INLINE void group_mma(f32 (*sums)[4], Word a, u32 b) {
  // Swizzled in 128 bytes, with 1024 from each eight lines to the next.
  const u64 descriptor = 1ull << 62 | 64ull << 32 | (b + (64 << 16));
#define SUMS(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define FACTORS "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(descriptor)
#define SIXTEEN "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define MMA(k, type, rest)                                                                                        \
  if constexpr (COLUMNS == 32)                                                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32" k ".f32." type "." type " {" SIXTEEN "}, "                 \
                 "{%16, %17, %18, %19}, %20, 1, 1, 1" rest ";" : SUMS(0), SUMS(1), SUMS(2), SUMS(3) : FACTORS);   \
  else                                                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64" k ".f32." type "." type " {" SIXTEEN ", %16, %17, %18, "   \
                 "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, "  \
                 "1, 1, 1" rest ";"                                                                               \
                 : SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), SUMS(5), SUMS(6), SUMS(7) : FACTORS)
  if constexpr (same<T, f32>) { MMA("k8", "tf32", ""); }
  else if constexpr (same<T, f16> && TRANSPOSED) { MMA("k16", "f16", ", 1"); }
  else if constexpr (same<T, f16>) { MMA("k16", "f16", ", 0"); }
  else if constexpr (TRANSPOSED) { MMA("k16", "bf16", ", 1"); }
  else { MMA("k16", "bf16", ", 0"); }
#undef MMA
#undef SIXTEEN
#undef FACTORS
#undef SUMS
}

// The rest needs clusters.

INLINE void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// This is quicker, since it makes sure of no store but those of `barrier_init`.
INLINE void meet_cluster_after_init() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// A kernel that is launched early waits here until those before it have ended, and then lets the next one start.
INLINE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

// A phase of this barrier ends when so many threads have arrived, and the bytes that they expect have come.
INLINE void barrier_init(u32 barrier, u32 arrivals = 1) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
               ::"r"(barrier), "r"(arrivals) : "memory");
}
// The barrier may be that of another block.
INLINE void barrier_arrive(u32 barrier, bool condition = true) {
  asm volatile(WHEN("%1", "mbarrier.arrive.shared::cluster.b64 _, [%0]") ::"r"(barrier), "r"(u32(condition)) : "memory");
}
// Arrives once all the thread's calls of `copy_async` so far have ended.
INLINE void arrive_after_copies(u32 barrier, bool condition) {
  asm volatile(WHEN("%1", "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0]") ::"r"(barrier), "r"(u32(condition)) : "memory");
}
// It must come before the memory has another use, or another `barrier_init`.
INLINE void barrier_drop(u32 barrier) { asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(barrier) : "memory"); }
INLINE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
INLINE bool barrier_try_wait(u32 barrier, u32 parity) {
  u32 done;
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  return done;
}

// The same, with no wait at all.
INLINE bool barrier_has_passed(u32 barrier, u32 parity) {
  u32 done;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  return done;
}

INLINE u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Starts to copy a multiple of 16 bytes to shared memory, and counts them on the barrier.
#define COPY_BULK "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
INLINE void copy_bulk(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile(COPY_BULK " [%0], [%1], %2, [%3];" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}
// The same in each block of the cluster that has a bit in `ranks`.
INLINE void copy_bulk_to(u16 ranks, u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile(COPY_BULK ".multicast::cluster [%0], [%1], %2, [%3], %4;"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"(ranks) : "memory");
}
#undef COPY_BULK
// The same from the block's shared memory to that of another.
INLINE void copy_bulk_between(u32 to, u32 from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "r"(from), "r"(bytes), "r"(barrier) : "memory");
}

// Stores to the shared memory of a block of the cluster, and counts the bytes on that block's barrier.
#define STORE_ASYNC(rest) WHEN("%0", "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes" rest ", [%2]")
INLINE void store_async(bool condition, u32 to, Vector<u32, 1> x, u32 barrier) {
  asm volatile(STORE_ASYNC(".b32 [%1], %3") ::"r"(u32(condition)), "r"(to), "r"(barrier), "r"(x.at[0]) : "memory");
}
INLINE void store_async(bool condition, u32 to, Vector<u32, 2> x, u32 barrier) {
  asm volatile(STORE_ASYNC(".v2.b32 [%1], {%3, %4}")
               ::"r"(u32(condition)), "r"(to), "r"(barrier), "r"(x.at[0]), "r"(x.at[1]) : "memory");
}
INLINE void store_async(bool condition, u32 to, Word x, u32 barrier) {
  asm volatile(STORE_ASYNC(".v4.b32 [%1], {%3, %4, %5, %6}") ::"r"(u32(condition)), "r"(to), "r"(barrier),
               "r"(x.at[0]), "r"(x.at[1]), "r"(x.at[2]), "r"(x.at[3]) : "memory");
}
#undef STORE_ASYNC
#undef WHEN
