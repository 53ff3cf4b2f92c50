// The parts of a kernel in which a block takes the small matrices of one item: copies, folds and the squares of products.
#pragma once
#include <runs.cuh>

INLINE i32 narrowed(i64 x) { return least<i64>(greatest<i64>(x, -(1 << 28)), 1 << 28); }

// Where an element lies in a panel of so many 16-bit columns: each line of 128 bytes has its words in another order.
template <int PANEL> INLINE i32 swizzled(i32 offset) { return offset ^ (offset >> 3 & PANEL - 8); }

// As `described`, for a matrix of so many ROWS that is cut into such panels, from so many words of 16 bytes on.
template <int PANEL, int ROWS>
INLINE u64 described_panels(const void* matrix, u32 words) {
  constexpr u32 SWIZZLE = PANEL == 64 ? 1 : PANEL == 32 ? 2 : 3;
  const u32 start = shared_address(shared_memory()) % (1 << 18) / 16 + u32((const char*)matrix - shared_memory()) / 16;
  return bit_cast<u64>(Vector<u32, 2>{start + words + (PANEL * ROWS / 8 % (1 << 14) << 16), SWIZZLE << 30 | PANEL});
}

template <class T> INLINE u32 to_pair(f32 first, f32 second) {
  if constexpr (same<T, f16>) return to_f16_pair(first, second);
  else return to_bf16_pair(first, second);
}

// Converts neighbours and stores them, to memory of any kind.
template <int COUNT, class T, class Value>
INLINE void put(T* to, const Value* values, bool is_aligned) {
  if constexpr (COUNT == 1) *to = convert<T>(*values);
  else if (!is_aligned)
#pragma unroll
    for (int i = 0; i < COUNT; i++) to[i] = convert<T>(values[i]);
  else if constexpr (Half<T> && same<Value, f32>) {
    Vector<u32, COUNT / 2> pairs;
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++) pairs.at[i] = to_pair<T>(values[2 * i], values[2 * i + 1]);
    *(decltype(pairs)*)to = pairs;
  } else {
    Vector<T, COUNT> run;
#pragma unroll
    for (int i = 0; i < COUNT; i++) run.at[i] = convert<T>(values[i]);
    *(decltype(run)*)to = run;
  }
}

// Neighbours on their way from one memory to another.
template <class T, int COUNT>
struct Piece {
  using Bits = typename Raw<sizeof(T) * COUNT>::Type;
  using Elements = Vector<T, COUNT>;
  Bits bits;

  INLINE void load_one(int i, const T* from) {
    Elements elements = bit_cast<Elements>(bits);
    elements.at[i] = *from;
    bits = bit_cast<Bits>(elements);
  }
  INLINE void store_one(int i, T* to) const { *to = bit_cast<Elements>(bits).at[i]; }
  INLINE void load(const T* from, bool is_aligned) {
    if (is_aligned) bits = *(const Bits*)from;
    else
#pragma unroll
      for (int i = 0; i < COUNT; i++) load_one(i, from + i);
  }
  INLINE void store(T* to, bool is_aligned) const {
    if (is_aligned) *(Bits*)to = bits;
    else
#pragma unroll
      for (int i = 0; i < COUNT; i++) store_one(i, to + i);
  }
};

// Starts to copy 16 bytes to shared memory. Those that do not exist are zeros.
template <class T>
INLINE void fetch_word(T* to, const T* from, bool exists, bool is_aligned) {
  if (is_aligned) return copy_async_or_zero(shared_address(to), from, exists);
  Piece<T, 16 / sizeof(T)> piece = {};
  if (exists) piece.load(from, false);
  piece.store(to, true);
}

INLINE u32 fetched(const u32* from) {
  Vector<u32, 1> word;
  fetch(word, from);
  return word.at[0];
}

// Combines each value with those of the lanes whose numbers differ only in the bits LANES.
template <int LANES, class T, int COUNT, class Combine>
INLINE void fold_lanes(T (&values)[COUNT], Combine combine) {
#pragma unroll
  for (int mask = 1; mask < 32; mask *= 2)
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (LANES & mask) values[i] = combine(values[i], from_partner(values[i], mask));
}

// Keeps the compiler from touching sums while a group's tensor cores have them.
template <int COUNT> INLINE void settle(f32 (&sums)[COUNT][4]) {
#pragma unroll
  for (int i = 0; i < 4 * COUNT; i++) sums[i / 4][i % 4] = pinned(sums[i / 4][i % 4]);
}

// A thread's part of 16 lines by 16 of depth of a factor: two neighbours along the depth in each quarter. A left factor has
// the quarters of its first half of the depth first, and a right one those of its first 8 lines.
template <class T, bool SPLIT>
struct Square {
  Word pairs;

  INLINE void load(const T* row) { load_matrices(pairs, shared_address(row)); }
  INLINE void load_transposed(const T* row) { load_transposed_matrices(pairs, shared_address(row)); }
  INLINE void take(const T* values) { pairs = *(const Word*)values; }
  INLINE void take(const f32* values) { put<8>((T*)&pairs, values, true); }
  // Makes zeros of all but so much of the depth.
  INLINE void keep(i32 depth, bool is_left) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const i32 left = depth - 8 * (is_left ? i / 2 : i % 2) - 2 * i32(threadIdx.x % 4);
      pairs.at[i] &= left > 1 ? ~0u : left == 1 ? 0xFFFF : 0;
    }
  }
};

// Tensor cores take only the upper bits of a float32. If it is SPLIT, they take the rest in a second product. Both factors
// have their quarters as a left one does.
template <bool SPLIT>
struct Square<f32, SPLIT> {
  u32 high[8], low[8];

  template <class T> INLINE void take(const T* values) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const f32 x = widen(values[i]);
      high[i] = to_tf32(bit_cast<u32>(x));
      if constexpr (SPLIT) low[i] = bit_cast<u32>(x - bit_cast<f32>(high[i]));
    }
  }
};

// Adds to the left and the right half of a square of sums.
template <Half T>
INLINE void multiply(f32 (*sums)[4], const Square<T, false>& a, const Square<T, false>& b) {
  mma<T>(sums[0], a.pairs, b.pairs.at[0], b.pairs.at[1]);
  mma<T>(sums[1], a.pairs, b.pairs.at[2], b.pairs.at[3]);
}

// A thread's two neighbours stand for the depths n and n + 4 of an instruction, in both factors alike.
INLINE void multiply(f32 (*sums)[4], const u32* a, const u32* b) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const u32 *left = a + i / 2 * 4, *right = b + 2 * i;
    mma<f32>(sums[i % 2], Word{left[0], left[2], left[1], left[3]}, right[0], right[1]);
  }
}
template <bool LEFT_SPLIT, bool RIGHT_SPLIT>
INLINE void multiply(f32 (*sums)[4], const Square<f32, LEFT_SPLIT>& a, const Square<f32, RIGHT_SPLIT>& b) {
  if constexpr (LEFT_SPLIT) multiply(sums, a.low, b.high);
  if constexpr (RIGHT_SPLIT) multiply(sums, a.high, b.low);
  multiply(sums, a.high, b.high);
}
