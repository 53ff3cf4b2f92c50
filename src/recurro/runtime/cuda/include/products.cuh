// The products of a step: a few rows of state, in shared memory, times weights that stay on the chip.
//
// LANES neighbouring lanes serve one unit, and each ends with every gate's sum for the rows
// lane % LANES % ROWS + LANES * cell. A product takes one word of weights for each gate at a time, which make
// one round along the state. Rounds take turns among CHAINS sets of sums, so that none waits for the last.
// `place` is where in a replica a thread starts to read, and `locate` makes that the product's `state`.
#pragma once
#include <scalar.cuh>

template <int COUNT, int FIRST = 0, class Term>
INLINE auto add_up(Term term) {
  if constexpr (COUNT == 1) return term(FIRST);
  else return add_up<COUNT / 2, FIRST>(term) + add_up<COUNT - COUNT / 2, FIRST + COUNT / 2>(term);
}

// Plain multiply-adds. The lanes of a unit take turns along the state, whose rows are PITCH elements apart.
template <class T, int GATES, int ROWS, int LANES, int PITCH, int CHAINS>
struct LaneProduct {
  static constexpr int RUN = 16 / sizeof(T);
  const Vector<T, RUN>* state;
  T sums[CHAINS][GATES][ROWS] = {};

  static INLINE u32 place(int round) { return (round * LANES + threadIdx.x % LANES) * 16; }
  static INLINE auto locate(const char* memory, u32 offset) { return (const Vector<T, RUN>*)(memory + pinned(offset)); }
  static INLINE Word prepared(Word weights) { return weights; }

  INLINE void add(int round, int chain, const Word (&weights)[GATES]) {
    // With a cast for each multiply-add, NVRTC can take minutes.
    Vector<T, RUN> w[GATES];
#pragma unroll
    for (int gate = 0; gate < GATES; gate++) w[gate] = bit_cast<Vector<T, RUN>>(weights[gate]);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      const Vector<T, RUN> x = state[row * (PITCH / RUN) + round * LANES];
#pragma unroll
      for (int k = 0; k < RUN; k++)
#pragma unroll
        for (int gate = 0; gate < GATES; gate++) sums[chain % CHAINS][gate][row] += w[gate].at[k] * x.at[k];
    }
  }

  // Partners swap half of their rows for as long as they have more than one, which halves the shuffles each time.
  INLINE void finish() {
#pragma unroll
    for (int i = 0; i < GATES * ROWS; i++)
      sums[0][i / ROWS][i % ROWS] = add_up<CHAINS>([&](int chain) { return sums[chain][i / ROWS][i % ROWS]; });
#pragma unroll
    for (int mask = 1; mask < LANES; mask *= 2)
#pragma unroll
      for (int gate = 0; gate < GATES; gate++) {
        T(&sum)[ROWS] = sums[0][gate];
        if (mask >= ROWS) sum[0] += from_partner(sum[0], mask);
        const bool odd = threadIdx.x & mask;
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++)
          if (i < ROWS / mask / 2)
            sum[i] = (odd ? sum[2 * i + 1] : sum[2 * i]) + from_partner(odd ? sum[2 * i] : sum[2 * i + 1], mask);
      }
  }

  INLINE T sum(int gate, int cell) const { return sums[0][gate][cell]; }
};

// On tensor cores the weights are the operand of 16 rows and a warp serves 8 units, so LANES is 4.
// A round is 4 words deep. The state lies as [word][row].

// T is the type in which the state lies. u16 stands for bytes that have 16 bits each.
template <class T> constexpr int WIDENING = same<T, u16> ? 2 : 1;
template <class T> struct Summed { using Factor = T; using Type = f32; };
template <> struct Summed<i8> { using Factor = i8; using Type = i32; };
template <> struct Summed<u16> : Summed<i8> {};

template <class T, int N>
INLINE Vector<u32, N> as_factors(Vector<u32, N> x) {
#pragma unroll
  for (int i = 0; i < N; i++) x.at[i] = same<T, f32> ? to_tf32(x.at[i]) : x.at[i];
  return x;
}

// The state's part in a round. Where bytes have 16 bits each, it is twice as many words deep.
template <class T, int N, int PITCH>
INLINE Vector<u32, N> load_state(u32 state, int round) {
  constexpr int ROUND = 4 * PITCH * 16;
  Vector<u32, N> x, next;
  load_matrices(x, state + round * WIDENING<T> * ROUND);
  if constexpr (same<T, u16>) {
    load_matrices(next, state + (2 * round + 1) * ROUND);
#pragma unroll
    for (int i = 0; i < N; i++) x.at[i] = __byte_perm(x.at[i], next.at[i], 0x6420);
  }
  return as_factors<T>(x);
}

// For up to 4 rows. Even columns take one half of the depth and odd columns the other, and so do the upper and
// lower 8 rows of the weights. Two of the four quarters are then wanted, and a gate is their sum.
template <class T, int GATES, int ROWS, int CHAINS>
struct FoldedProduct {
  u32 state;
  typename Summed<T>::Type sums[CHAINS][GATES][4] = {};

  static INLINE u32 locate(const char* memory, u32 offset) { return pinned(shared_address(memory) + offset); }
  static INLINE u32 place(int round) {
    const u32 matrix = threadIdx.x / 8 % 2, column = threadIdx.x % 8;
    const u32 word = 4 * WIDENING<T> * round + 2 * matrix + column % 2;
    return (word * ROWS + column / 2 % ROWS) * 16;
  }
  static INLINE Word prepared(Word weights) { return as_factors<T>(weights); }

  INLINE void add(int round, int chain, const Word (&weights)[GATES]) {
    const auto x = load_state<T, 2, ROWS>(state, round);
#pragma unroll
    for (int gate = 0; gate < GATES; gate++)
      mma<typename Summed<T>::Factor>(sums[chain % CHAINS][gate], weights[gate], x.at[0], x.at[1]);
  }

  INLINE void finish() {}
  INLINE auto sum(int gate, int) const {
    return add_up<CHAINS>([&](int chain) { return sums[chain][gate][0] + sums[chain][gate][3]; });
  }
};

// For bands of 8 rows. The upper and lower 8 rows of the weights are two gates, for one half of the round. For a gate
// without a partner they are the two halves. The words of a row of the state are PITCH words apart.
template <class T, int GATES, int ROWS, int PITCH, int CHAINS>
struct PairedProduct {
  static constexpr int PAIRS = GATES / 2, BANDS = ROWS / 8;
  u32 state;
  typename Summed<T>::Type sums[CHAINS][2][PAIRS + GATES % 2][BANDS][4] = {};

  static INLINE u32 locate(const char* memory, u32 offset) { return pinned(shared_address(memory) + offset); }
  static INLINE u32 place(int round) {
    const u32 word = 4 * WIDENING<T> * round + threadIdx.x / 8 % 4, column = threadIdx.x % 8;
    return (word * PITCH + column / 2 + column % 2 * 4) * 16;
  }
  static INLINE Word prepared(Word weights) { return as_factors<T>(weights); }
  // Which of a round's words has the pair's weights for that half, and which of the two sets of sums it adds to.
  static INLINE int word_of(int half, int pair) { return pair < PAIRS ? half * PAIRS + pair : GATES - 1; }
  static INLINE int set_of(int half, int pair) { return BANDS == 1 || pair == PAIRS ? half : 0; }

  INLINE void add(int round, int chain, const Word (&weights)[GATES]) {
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
      const Word x = load_state<T, 4, PITCH>(state + band * 8 * 16, round);
#pragma unroll
      for (int half = 0; half < 2; half++)
#pragma unroll
        for (int pair = 0; pair < PAIRS + GATES % 2; pair++) {
          auto& sum = sums[chain % CHAINS][set_of(half, pair)][pair][band];
          mma<typename Summed<T>::Factor>(sum, weights[word_of(half, pair)], x.at[2 * half], x.at[2 * half + 1]);
        }
    }
  }

  INLINE void finish() {}
  INLINE auto sum(int gate, int cell) const {
    const int pair = gate / 2, band = cell / 2, first = gate % 2 * 2 + cell % 2, second = pair < PAIRS ? first : 2 + cell % 2;
    return add_up<CHAINS>([&](int chain) {
      const auto sum = sums[chain][0][pair][band][first];
      return set_of(1, pair) ? sum + sums[chain][1][pair][band][second] : sum;
    });
  }
};

// One thread's weights, packed as [pass][round][gate][thread]. The first rounds of each pass are kept in
// registers and the next in shared memory. The rest come from L2 at every step.
template <class Product, int GATES, int PASSES, int ROUNDS, int IN_REGISTERS, int IN_SHARED, int THREADS>
struct Weights {
  Word held[IN_REGISTERS ? PASSES : 1][IN_REGISTERS ? IN_REGISTERS : 1][GATES];
  const Word* packed;
  Word* shared;

  INLINE Weights(const void* of_block, char* room)
      : packed((const Word*)of_block + threadIdx.x), shared((Word*)room + threadIdx.x) {
    if constexpr (IN_REGISTERS > 0) {
#pragma unroll
      for (int i = 0; i < PASSES * IN_REGISTERS * GATES; i++) {
        const int pass = i / GATES / IN_REGISTERS, round = i / GATES % IN_REGISTERS;
        Word& word = held[pass][round][i % GATES];
        fetch(word, packed + ((pass * ROUNDS + round) * GATES + i % GATES) * THREADS);
        word = Product::prepared(word);
      }
    }
    if constexpr (IN_SHARED > 0)
      for (int pass = 0; pass < PASSES; pass++)
#pragma unroll 8
        for (int i = 0; i < IN_SHARED * GATES; i++)
          shared[(pass * IN_SHARED * GATES + i) * THREADS] =
              Product::prepared(packed[((pass * ROUNDS + IN_REGISTERS) * GATES + i) * THREADS]);
  }

  INLINE void multiply(Product& product, int pass) const {
    // The assembler would keep all that plain loads gave one pass for the next, and spill it.
    if constexpr (PASSES > 1 && !same<decltype(product.state), u32>) __syncwarp();
    if constexpr (IN_REGISTERS > 0) {
#pragma unroll
      for (int round = 0; round < IN_REGISTERS; round++) product.add(round, round, held[pass][round]);
    }
    add_rounds<IN_REGISTERS, IN_SHARED>(product, [&](int i) { return shared[(pass * IN_SHARED * GATES + i) * THREADS]; });
    constexpr int NEAR = IN_REGISTERS + IN_SHARED;
    const Word* const far = packed + (i64(pass) * ROUNDS + NEAR) * GATES * THREADS;
    add_rounds<NEAR, ROUNDS - NEAR>(product, [&](int i) { return Product::prepared(far[i * THREADS]); });
    product.finish();
  }

  // Four rounds at a time, so that each one's chain is known to the compiler.
  template <int FIRST, int COUNT, class Source>
  static INLINE void add_rounds(Product& product, Source word) {
    const auto add = [&](int round, int chain) {
      Word weights[GATES];
#pragma unroll
      for (int gate = 0; gate < GATES; gate++) weights[gate] = word(round * GATES + gate);
      product.add(FIRST + round, FIRST + chain, weights);
    };
    constexpr int WHOLE = COUNT / 4 * 4;
#pragma unroll(COUNT < 12 ? 2 : 1)
    for (int round = 0; round < WHOLE; round += 4)
#pragma unroll
      for (int i = 0; i < 4; i++) add(round + i, i);
#pragma unroll
    for (int i = 0; i < COUNT % 4; i++) add(WHOLE + i, i);
  }
};

// Adds the shares that SECTIONS sections sent for a thread's cells, which lie STRIDE apart.
template <int SECTIONS, int CELLS, int STRIDE>
INLINE Vector<f32, CELLS> add_shares(const char* first) {
  Vector<f32, CELLS> shares[SECTIONS], sums;
#pragma unroll
  for (int n = 0; n < SECTIONS; n++) shares[n] = ((const Vector<f32, CELLS>*)first)[n * STRIDE];
#pragma unroll
  for (int cell = 0; cell < CELLS; cell++) sums.at[cell] = add_up<SECTIONS>([&](int n) { return shares[n].at[cell]; });
  return sums;
}

// Adds the sums of PARTS warps that split the depth of the same units, and leaves them in the first.
// A block has WORKERS threads for each part.
template <int PARTS, int WORKERS, class T, int COUNT>
INLINE void add_parts(T (&sums)[COUNT], char* room, u32 part, u32 worker) {
  constexpr int RUN = COUNT < 3 ? COUNT : 4, RUNS = (COUNT + RUN - 1) / RUN;
  Vector<T, RUN>* const partial = (Vector<T, RUN>*)room + worker;
  if (part > 0) {
    Vector<T, RUN> runs[RUNS] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++) runs[i / RUN].at[i % RUN] = sums[i];
#pragma unroll
    for (int i = 0; i < RUNS; i++) partial[((part - 1) * RUNS + i) * WORKERS] = runs[i];
  }
  meet(1 + worker / 32, PARTS * 32);
  if (part == 0) {
    Vector<T, RUN> runs[PARTS - 1][RUNS];
#pragma unroll
    for (int i = 0; i < (PARTS - 1) * RUNS; i++) runs[i / RUNS][i % RUNS] = partial[i * WORKERS];
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      sums[i] = add_up<PARTS>([&](int n) { return n ? runs[n - 1][i / RUN].at[i % RUN] : sums[i]; });
  }
}
