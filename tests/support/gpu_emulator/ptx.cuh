// Stands in for the engine's ptx.cuh, and for what NVRTC has built in, when kernels are compiled for the host.
#pragma once
#define __forceinline__ inline
#define __global__
#define __launch_bounds__(...)
#define __builtin_assume(holds) if (!(holds)) __builtin_trap()
#define memcpy __builtin_memcpy
#include <threads.h>
#include <types.cuh>

#define threadIdx (this_thread()->index)
#define blockIdx (this_thread()->block_index)
#define blockDim (this_thread()->block_size)
#define gridDim (this_thread()->grid_size)

#define UNARY(name)                                     \
  inline f32 name(f32 x) { return __builtin_##name##f(x); } \
  extern "C" f64 name(f64) noexcept;
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p)
UNARY(tanh) UNARY(erf) UNARY(erfc) UNARY(sin) UNARY(cos) UNARY(atan)
#define pow(a, b) __builtin_pow(a, b)
#define fmod(a, b) __builtin_fmod(a, b)
#define fmaf __builtin_fmaf
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
inline f32 __fmul_rn(f32 a, f32 b) { return a * b; }
inline f64 __dmul_rn(f64 a, f64 b) { return a * b; }
inline u64 atomicCAS(u64* at, u64 expected, u64 value) { return __sync_val_compare_and_swap(at, expected, value); }
inline u32 __byte_perm(u32 low, u32 high, u32 picks) {
  u32 result = 0;
  for (int n = 0; n < 4; n++) result |= u32(u8((u64(high) << 32 | low) >> 8 * (picks >> 4 * n & 7))) << 8 * n;
  return result;
}
inline void __threadfence_system() {}

inline f32 widen(f16 x) { return bit_cast<_Float16>(x); }
inline f16 to_f16(f64 x) { return x != x ? f16{0x7FFF} : bit_cast<f16>(_Float16(x)); }
inline u32 to_f16_pair(f32 first, f32 second) { return to_f16(first).bits | u32(to_f16(second).bits) << 16; }
inline bf16 to_bf16(f32 x) {
  const u32 bits = bit_cast<u32>(x);
  return {u16(x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}
inline u32 to_bf16_pair(f32 first, f32 second) { return to_bf16(first).bits | u32(to_bf16(second).bits) << 16; }
template <class T> T pinned(T x) { return x; }
inline bool has_bit(u32 word, int number) { return word >> number & 1; }
inline u32 to_tf32(u32 bits) { return bits << 1 >= 0xFF000000 ? bits : (bits + 0x1000) & ~0x1FFF; }
inline f32 approximate_exp2(f32 x) { return __builtin_exp2f(x); }
inline f32 approximate_reciprocal(f32 x) { return 1 / x; }
inline f32 approximate_tanh(f32 x) { return tanh(x); }

// An address in shared memory has the block's rank in its top byte, as on the GPU.
inline char* shared_memory() { return this_thread()->block->shared; }
inline u32 shared_address(const void* pointer) {
  return u32(this_thread()->block - this_thread()->cluster) << 24 | u32((const char*)pointer - shared_memory());
}
inline u32 in_block(u32 address, u32 rank) { return rank << 24 | (address & 0xFFFFFF); }
template <class T> T& at_address(u32 address) {
  if (address >> 24 >= this_thread()->cluster_size || address % alignof(T)) __builtin_trap();
  return *(T*)(this_thread()->cluster[address >> 24].shared + (address & 0xFFFFFF));
}
inline char* at_shared(u32 address) { return &at_address<char>(address); }

template <class T> void fetch(T& x, const void* from) {
  if (u64(from) % sizeof(T)) __builtin_trap();
  memcpy(&x, from, sizeof(T));
}
template <int BYTES> void fetch_narrow(Vector<u32, 1>& x, const void* from) { memcpy(&(x = {}), from, BYTES); }
template <class T> void store_whole(void* to, T x) {
  if (u64(to) % sizeof(T)) __builtin_trap();
  memcpy(to, &x, sizeof(T));
}
inline void store_shared(u32 to, Word x) { at_address<Word>(to) = x; }
inline void fence() {}
inline void copy_async(u32 to, const void* from) { fetch(at_address<Word>(to), from); }
inline void copy_async_if(bool condition, u32 to, const void* from) {
  if (condition) copy_async(to, from);
}
inline void commit_copies() {}
inline void copy_async(u32 to, const void* from, u32 bytes) {
  if (bytes && u64(from) % 16) __builtin_trap();
  memcpy(&(at_address<Word>(to) = {}), from, bytes);
}
inline void copy_async_or_zero(u32 to, const void* from, bool exists) { copy_async(to, from, 16 * exists); }
template <int LEFT = 0> void wait_for_copies() {}
inline void prefetch(const void*, bool) {}
inline void bring_near(const void* from, char* spare) { *spare = *(const char*)from; }
inline void pause(u32) {}
template <class T> void store_relaxed(void* to, T x) { store_whole(to, x); }
inline Word load_relaxed(const Word* from) { return yield(), *from; }

inline void meet(int barrier, int threads) { arrive_and_wait(&this_thread()->block->barriers[barrier], threads); }
inline void arrive(int barrier, int threads) {
  Barrier& at = this_thread()->block->barriers[barrier];
  if (++at.waiting == threads) at.waiting = 0, at.phase++;
}
inline void __syncthreads() { meet(0, blockDim.x); }
inline bool meet_and_vote(int barrier, int threads, bool condition) {
  bool& any = this_thread()->block->votes[barrier];
  any = false;
  meet(barrier, threads);
  any |= condition;
  meet(barrier, threads);
  condition = any;
  meet(barrier, threads);
  return condition;
}
inline int __syncthreads_and(int holds) { return !meet_and_vote(0, blockDim.x, !holds); }
inline void meet_cluster() { meet_all(); }
inline void meet_cluster_after_init() { meet_all(); }

// Every lane brings a value, and can then look at any lane's.
template <class T> auto share(T value) {
  Thread& thread = *this_thread();
  auto* const values = thread.warp->values[thread.turn++ % 2];
  memcpy(values[thread.index.x % 32], &value, sizeof(T));
  arrive_and_wait(&thread.warp->barrier, 32);
  return [values](int lane) {
    T other;
    memcpy(&other, values[lane], sizeof(T));
    return other;
  };
}
inline void __syncwarp() { share(0); }
inline int __all_sync(u32, int holds) {
  const auto of = share(holds);
  for (int lane = 0; lane < 32; lane++) holds = holds && of(lane);
  return holds;
}
inline u32 __reduce_max_sync(u32, u32 x) {
  const auto of = share(x);
  for (int lane = 0; lane < 32; lane++) x = of(lane) > x ? of(lane) : x;
  return x;
}
template <class T> T __shfl_sync(u32, T x, int lane) { return share(x)(lane); }
template <class T> T __shfl_xor_sync(u32, T x, int mask) { return share(x)(threadIdx.x % 32 ^ mask); }

template <int COUNT> void load_matrices(Vector<u32, COUNT>& x, u32 row) {
  const auto rows = share(at_address<Word>(row));
  const int lane = threadIdx.x % 32;
  for (int m = 0; m < COUNT; m++) x.at[m] = rows(8 * m + lane / 4).at[lane % 4];
}

inline void load_transposed_matrices(Word& x, u32 row) {
  const auto rows = share(at_address<Vector<u16, 8>>(row));
  const int lane = threadIdx.x % 32;
  for (int m = 0; m < 4; m++) x.at[m] = rows(8 * m + lane % 4 * 2).at[lane / 4] | u32(rows(8 * m + lane % 4 * 2 + 1).at[lane / 4]) << 16;
}

inline f32 widen(bf16 x);
inline f32 widen(f32 x) { return x; }
inline i32 widen(i8 x) { return x; }
template <class T, class Sum> void mma(Sum (&sums)[4], Word a, u32 b0, u32 b1) {
  constexpr int N = 4 / sizeof(T);
  struct Fragments { T a[4][N], b[2][N]; };
  struct Registers { u32 at[6]; };
  if constexpr (same<T, f32>)
    for (int n = 0; n < 6; n++) (n < 4 ? a.at[n] : n == 4 ? b0 : b1) &= ~0x1FFF;
  const auto of = share(bit_cast<Fragments>(Registers{a.at[0], a.at[1], a.at[2], a.at[3], b0, b1}));
  const int lane = threadIdx.x % 32;
  for (int n = 0; n < 4; n++) {
    f64 sum = sums[n];
    for (int q = 0; q < 4; q++) {
      const Fragments row = of(lane / 4 * 4 + q), column = of((lane % 4 * 2 + n % 2) * 4 + q);
      for (int k = 0; k < 2 * N; k++) sum += f64(widen(row.a[k / N * 2 + n / 2][k % N])) * widen(column.b[k / N][k % N]);
    }
    // Tensor cores round towards zero.
    if constexpr (same<Sum, f32>) sums[n] = bit_cast<f64>(bit_cast<u64>(sum) >> 29 << 29);
    else sums[n] = i64(sum);
  }
}

inline void publish_to_groups() {}
inline void begin_group_products() {}
inline void commit_group_products() {}
template <int LEFT = 0> void wait_for_group_products() {}
template <int COUNT> void keep_registers() {}
template <int COUNT> void take_registers() {}
template <class T, int COLUMNS, bool TRANSPOSED> void group_mma(f32 (*sums)[4], Word a, u32 b) {
  constexpr int N = 4 / sizeof(T);
  const int lane = threadIdx.x % 32;
  const auto of = share(bit_cast<Vector<T, 4 * N>>(a));
  const auto exact = [](T x) { return bit_cast<f32>(bit_cast<u32>(widen(x)) & ~0x1FFF); };
  for (int n = 0; n < COLUMNS / 2; n++)
    for (int k = 0; k < 8 * N; k++) {
      const int column = n / 4 * 8 + lane % 4 * 2 + n % 2;
      const u32 plain = 16 * b + (TRANSPOSED ? 128 * k + sizeof(T) * column : 128 * column + sizeof(T) * k);
      const T left = of(lane / 4 * 4 + k / N % 4).at[(k / N / 4 * 2 + n % 4 / 2) * N + k % N];
      sums[n / 4][n % 4] += exact(left) * exact(at_address<T>(plain ^ (plain >> 3 & 0x70)));
    }
}

inline void wait_for_earlier_kernels() {}

struct ByteCount {
  i32 missing;
  u32 arrivals : 12, arrived : 12, phase : 8;
  void add(i32 bytes) {
    if ((missing += bytes) == 0 && arrived == arrivals) arrived = 0, phase++;
  }
};
inline void barrier_init(u32 barrier, u32 arrivals = 1) { at_address<ByteCount>(barrier) = {0, arrivals}; }
inline void barrier_expect(u32 barrier, u32 bytes) {
  ByteCount& count = at_address<ByteCount>(barrier);
  if (count.arrived++ == count.arrivals) __builtin_trap();
  count.add(bytes);
}
inline void barrier_arrive(u32 barrier, bool condition = true) {
  if (condition) barrier_expect(barrier, 0);
}
inline void arrive_after_copies(u32 barrier, bool condition) { barrier_arrive(barrier, condition); }
inline void barrier_drop(u32) {}
inline void copy_bulk(u32 to, const void* from, u32 bytes, u32 barrier) {
  if (!bytes || (u64(from) | bytes) % 16) __builtin_trap();
  memcpy(&at_address<Word>(to), from, bytes);
  at_address<ByteCount>(barrier).add(-i32(bytes));
}
inline void copy_bulk_between(u32 to, u32 from, u32 bytes, u32 barrier) { copy_bulk(to, at_shared(from), bytes, barrier); }
inline void copy_bulk_to(u16 ranks, u32 to, const void* from, u32 bytes, u32 barrier) {
  for (u32 rank = 0; ranks >> rank; rank++)
    if (ranks >> rank & 1) copy_bulk(in_block(to, rank), from, bytes, in_block(barrier, rank));
}
inline bool barrier_try_wait(u32 barrier, u32 parity) { return yield(), at_address<ByteCount>(barrier).phase % 2 != parity; }
inline bool barrier_has_passed(u32 barrier, u32 parity) { return barrier_try_wait(barrier, parity); }
template <class T> void store_async(bool condition, u32 to, T x, u32 barrier) {
  if (!condition) return;
  at_address<T>(to) = x;
  at_address<ByteCount>(barrier).add(-i32(sizeof(T)));
}

template <class... Parameters> void call(void (*kernel)(Parameters...), const i64* values) {
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
  };
  Call{kernel, bit_cast<Parameters>(*values++)...};  // Braces evaluate in order.
}
