// The products of a step: a few rows of state, in shared memory, times weights that stay on the chip.
//
// LANES neighbouring lanes serve one unit, and each ends with every gate's sum for the rows
// lane % LANES % ROWS + LANES * cell. A product takes its weights WORDS at a time, which make one round
// along the state. `locate` says where a thread starts to read the image at `memory + start`.
#pragma once
#include <scalar.cuh>

// Plain multiply-adds. The lanes of a unit take turns along the state, whose rows are PITCH elements apart.
template <class T, int GATES, int ROWS, int LANES, int PITCH>
struct LaneProduct {
  static constexpr int RUN = 16 / sizeof(T), WORDS = GATES;
  const Vector<T, RUN>* state;
  T sums[GATES][ROWS] = {};

  static INLINE auto locate(const char* memory, u32 start, int round) {
    return (const Vector<T, RUN>*)(memory + pinned(start + (round * LANES + threadIdx.x % LANES) * 16));
  }

  INLINE void add(int round, const Word (&weights)[WORDS]) {
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      const Vector<T, RUN> x = state[row * (PITCH / RUN) + round * LANES];
#pragma unroll
      for (int k = 0; k < RUN; k++)
#pragma unroll
        for (int gate = 0; gate < GATES; gate++) sums[gate][row] += bit_cast<Vector<T, RUN>>(weights[gate]).at[k] * x.at[k];
    }
  }

  // Partners swap half of their rows for as long as they have more than one, which halves the shuffles each time.
  INLINE void finish() {
#pragma unroll
    for (int mask = 1; mask < LANES; mask *= 2)
#pragma unroll
      for (int gate = 0; gate < GATES; gate++) {
        T(&sum)[ROWS] = sums[gate];
        if (mask >= ROWS) sum[0] += from_partner(sum[0], mask);
        const bool odd = threadIdx.x & mask;
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++)
          if (i < ROWS / mask / 2)
            sum[i] = (odd ? sum[2 * i + 1] : sum[2 * i]) + from_partner(odd ? sum[2 * i] : sum[2 * i + 1], mask);
      }
  }

  INLINE T sum(int gate, int cell) const { return sums[gate][cell]; }
};

// On tensor cores the weights are the 16 by 16 operand and a warp serves 8 units, so LANES is 4.
// A round is 32 deep. The state lies as [unit / 8][row][unit % 8].

// For up to 4 rows. Even columns take one half of the depth and odd columns the other, and so do the upper and
// lower 8 rows of the weights. Two of the four quarters are then wanted, and a gate is their sum.
template <Half T, int GATES, int ROWS>
struct FoldedProduct {
  static constexpr int WORDS = GATES;
  u32 state;
  f32 sums[GATES][4] = {};

  static INLINE u32 locate(const char* memory, u32 start, int round) {
    const u32 matrix = threadIdx.x / 8 % 2, column = threadIdx.x % 8;
    const u32 chunk = 4 * round + 2 * matrix + column % 2;
    return pinned(shared_address(memory) + start + (chunk * ROWS + column / 2 % ROWS) * 16);
  }

  INLINE void add(int round, const Word (&weights)[WORDS]) {
    Vector<u32, 2> x;
    load_matrices(x, state + round * 4 * ROWS * 16);
#pragma unroll
    for (int gate = 0; gate < GATES; gate++) mma<T>(sums[gate], weights[gate], x.at[0], x.at[1]);
  }

  INLINE void finish() {}
  INLINE f32 sum(int gate, int) const { return sums[gate][0] + sums[gate][3]; }
};

// For 8 rows. The upper and lower 8 rows of the weights are two gates.
template <Half T, int GATES>
struct PairedProduct {
  static constexpr int PAIRS = (GATES + 1) / 2, WORDS = 2 * PAIRS;
  u32 state;
  f32 sums[2][PAIRS][4] = {};

  static INLINE u32 locate(const char* memory, u32 start, int round) {
    const u32 chunk = 4 * round + threadIdx.x / 8 % 4, column = threadIdx.x % 8;
    return pinned(shared_address(memory) + start + (chunk * 8 + column / 2 + column % 2 * 4) * 16);
  }

  INLINE void add(int round, const Word (&weights)[WORDS]) {
    Word x;
    load_matrices(x, state + round * 4 * 8 * 16);
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int pair = 0; pair < PAIRS; pair++)
        mma<T>(sums[half][pair], weights[half * PAIRS + pair], x.at[2 * half], x.at[2 * half + 1]);
  }

  INLINE void finish() {}
  INLINE f32 sum(int gate, int cell) const {
    return sums[0][gate / 2][gate % 2 * 2 + cell] + sums[1][gate / 2][gate % 2 * 2 + cell];
  }
};

// One thread's weights, packed as [pass][round][word][thread]. The first rounds of each pass are kept in
// registers and the next in shared memory. The rest come from L2 at every step.
template <int WORDS, int PASSES, int ROUNDS, int IN_REGISTERS, int IN_SHARED, int THREADS>
struct Weights {
  Word held[IN_REGISTERS ? PASSES : 1][IN_REGISTERS ? IN_REGISTERS : 1][WORDS];
  const Word* packed;
  Word* shared;

  INLINE Weights(const void* of_block, char* room)
      : packed((const Word*)of_block + threadIdx.x), shared((Word*)room + threadIdx.x) {
    if constexpr (IN_REGISTERS > 0) {
#pragma unroll
      for (int i = 0; i < PASSES * IN_REGISTERS * WORDS; i++) {
        const int pass = i / WORDS / IN_REGISTERS, round = i / WORDS % IN_REGISTERS;
        fetch(held[pass][round][i % WORDS], packed + ((pass * ROUNDS + round) * WORDS + i % WORDS) * THREADS);
      }
    }
    if constexpr (IN_SHARED > 0)
      for (int pass = 0; pass < PASSES; pass++)
#pragma unroll 8
        for (int i = 0; i < IN_SHARED * WORDS; i++)
          shared[(pass * IN_SHARED * WORDS + i) * THREADS] = packed[((pass * ROUNDS + IN_REGISTERS) * WORDS + i) * THREADS];
  }

  template <class Product>
  INLINE void multiply(Product& product, int pass) const {
    if constexpr (IN_REGISTERS > 0) {
#pragma unroll
      for (int round = 0; round < IN_REGISTERS; round++) product.add(round, held[pass][round]);
    }
    const auto add_from = [&](const Word* from, int round) {
      Word weights[WORDS];
#pragma unroll
      for (int word = 0; word < WORDS; word++) weights[word] = from[word * THREADS];
      product.add(round, weights);
    };
#pragma unroll 4
    for (int i = 0; i < IN_SHARED; i++) add_from(shared + (pass * IN_SHARED + i) * WORDS * THREADS, IN_REGISTERS + i);
#pragma unroll 4
    for (int round = IN_REGISTERS + IN_SHARED; round < ROUNDS; round++)
      add_from(packed + (i64(pass) * ROUNDS + round) * WORDS * THREADS, round);
    product.finish();
  }
};

// Adds the sums of PARTS warps that split the depth of the same units, and leaves them in the first.
// A block has WORKERS threads for each part.
template <int PARTS, int WORKERS, int COUNT>
INLINE void add_parts(f32 (&sums)[COUNT], char* room, int part) {
  const int worker = threadIdx.x % WORKERS;
  f32* const partial = (f32*)room + worker;
  if (part > 0) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) partial[((part - 1) * COUNT + i) * WORKERS] = sums[i];
  }
  meet(1 + worker / 32, PARTS * 32);
  if (part == 0) {
#pragma unroll
    for (int i = 0; i < (PARTS - 1) * COUNT; i++) sums[i % COUNT] += partial[i * WORKERS];
  }
}
