// The products of a step whose tiles are wide, by groups of four warps. The weights, and the sums that a thread ends
// with, are those of a `PairedProduct`.
#pragma once
#include <groups.cuh>
#include <products.cuh>

// A value that the compiler knows to be the same in a whole warp, as the place of a factor must be.
INLINE u32 own_group() { return __shfl_sync(ALL_LANES, threadIdx.x / 128, 0); }

template <class T, int GATES, int ROWS, int PITCH>
struct GroupProduct : PairedProduct<T, GATES, ROWS, PITCH, 1> {
  using Paired = PairedProduct<T, GATES, ROWS, PITCH, 1>;
  static constexpr int PAIRS = (GATES + 1) / 2;

  static INLINE u32 locate(const char*, u32 offset) { return shared_address(shared_memory()) + offset; }
  static INLINE u32 place(int round) { return 4 * round * PITCH * 16; }

  // `weights(n)` is the round's word n, or its description in shared memory.
  template <class Source>
  INLINE void add(int round, Source weights) {
    const u64 state = described(this->state, PITCH * 16, 128);
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int pair = 0; pair < PAIRS; pair++) {
        const int set = Paired::set_of(half, pair);
        const u64 deeper = state + (4 * round + 2 * half) * PITCH;
        shared_group_mma<T, ROWS>(this->sums[0][set][pair], weights(Paired::word_of(half, pair)), deeper, round || half > set);
      }
  }

  // Keeps the compiler from using the sums any sooner.
  INLINE void pin() {
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; i++)
#pragma unroll
      for (int n = 0; n < ROWS / 2; n++)
        if (auto& sum = this->sums[0][i % 2][i / 2][n / 4][n % 4]; Paired::set_of(i % 2, i / 2) == i % 2) sum = pinned(sum);
  }
};

// As `Weights`, for one pass that is all on the chip. In shared memory each of a word's four registers is a matrix of 8
// rows by 16 bytes, and they lie as [warp][lower rows][deeper].
template <class Product, int GATES, int PASSES, int ROUNDS, int IN_REGISTERS, int IN_SHARED, int THREADS>
struct GroupWeights {
  static_assert(PASSES == 1 && IN_REGISTERS + IN_SHARED == ROUNDS);
  Weights<Product, GATES, 1, ROUNDS, IN_REGISTERS, 0, THREADS> near;
  u32 shared;

  INLINE GroupWeights(const void* of_block, char* room)
      : near(of_block, room), shared(__shfl_sync(ALL_LANES, shared_address(room), 0) + own_group() * 128 * 16) {
    u32* const own = (u32*)room + threadIdx.x / 32 * 128 + threadIdx.x % 32;
#pragma unroll 8
    for (int i = 0; i < IN_SHARED * GATES; i++) {
      const Word word = near.packed[(IN_REGISTERS * GATES + i) * THREADS];
#pragma unroll
      for (int n = 0; n < 4; n++) own[i * THREADS * 4 + n % 2 * 64 + n / 2 * 32] = word.at[n];
    }
  }

  INLINE void multiply(Product& product, int) const {
    const u64 first = described(shared, 128, 256);
#pragma unroll
    for (int round = 0; round < ROUNDS; round++)
      if (round < IN_REGISTERS) product.add(round, [&](int n) { return near.held[0][round][n]; });
      else product.add(round, [&](int n) { return first + ((round - IN_REGISTERS) * GATES + n) * THREADS; });
  }
};

// A block's groups use the tensor cores one after another. Left alone they would all multiply at the same time, and
// then all leave the tensor cores idle. Group n waits at barrier n + 1.
template <int GROUPS>
struct Turns {
  const u32 group = GROUPS > 1 ? own_group() : 0;

  INLINE Turns() {
    if (group == GROUPS - 1) pass();
  }
  INLINE void take() const {
    if constexpr (GROUPS > 1) meet(1 + group, 256);
  }
  INLINE void pass() const {
    if constexpr (GROUPS > 1) arrive(1 + (group + 1) % GROUPS, 256);
  }
};

template <class Order, class... Products>
INLINE void end_products(const Order& turns, Products&... products) {
  commit_group_products();
  turns.pass();
  wait_for_group_products();
  (products.pin(), ...);
}
