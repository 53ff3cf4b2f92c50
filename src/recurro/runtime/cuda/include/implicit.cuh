// The tiles and the inner loops of an implicit product. engines/cuda/implicit/emit.py describes the whole kernel.
#pragma once
#include <runs.cuh>

// Tensor cores cut off the last 13 bits of a float32. After this factor that is as good as rounding: the errors have
// no bias, and a value that fits keeps its bits. `TF32_NUDGE` in Python has the same value.
constexpr f32 TF32_NUDGE = 1.000352f;

// A split product takes each float32 as a high part, which tensor cores hold whole, and the low part that is left. It
// sums high * high, high * low and low * high. Each of those has one factor that is scaled by this, so that the low
// part of a tiny value keeps its bits.
constexpr f32 SPLIT_SCALE = 8192;

// The low part of a weight, whose high part is what tensor cores make of it.
INLINE u32 low_part(u32 bits) {
  return bit_cast<u32>((bit_cast<f32>(bits) - bit_cast<f32>(bits & ~0x1FFFu)) * (SPLIT_SCALE * TF32_NUDGE));
}

// An operand's high part is rounded. So its low part has either sign, and the product that is left out has no bias.
struct Parts {
  Word high, scaled, low;
  Parts() = default;
  INLINE Parts(Word x) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const f32 rounded = bit_cast<f32>(high.at[i] = (x.at[i] + 0x1000) & ~0x1FFFu);
      scaled.at[i] = bit_cast<u32>(rounded * SPLIT_SCALE);
      low.at[i] = bit_cast<u32>((bit_cast<f32>(x.at[i]) - rounded) * (SPLIT_SCALE * TF32_NUDGE));
    }
  }
};

// Writes the low parts of the chunks of a tile that this thread has filled to the same places in another.
template <int LINES, int THREADS>
INLINE void store_low_parts(u32 to, u32 tile) {
  constexpr int STEP = THREADS / 8, COUNT = (LINES + STEP - 1) / STEP;
  const u32 line = threadIdx.x / 8, place = 128 * line + 16 * (threadIdx.x % 8 ^ line % 8);
  Word chunks[COUNT];
#pragma unroll
  for (int n = 0; n < COUNT; n++)
    if (LINES % STEP == 0 || n * STEP + line < LINES) chunks[n] = *(const Word*)at_shared(tile + place + 128 * STEP * n);
#pragma unroll
  for (int n = 0; n < COUNT; n++) {
#pragma unroll
    for (u32& bits : chunks[n].at) bits = low_part(bits);
    if (LINES % STEP == 0 || n * STEP + line < LINES) store_shared(to + place + 128 * STEP * n, chunks[n]);
  }
}

// The swizzle of a tile repeats after 1024 bytes, and starts at a multiple of that.
INLINE u32 aligned_shared_memory() { return (shared_address(shared_memory()) + 1023) & ~1023u; }

// One factor's part of a stage in shared memory, as lines of 128 bytes. A line is the depth of one row. If TRANSPOSED,
// it is neighbouring rows at one depth, and each DEPTH lines hold DEPTH rows. The 16-byte chunks of a line are
// swizzled, so that those which a warp reads together lie in different banks.
template <class T, bool TRANSPOSED>
struct Tile {
  static constexpr int DEPTH = 128 / sizeof(T), CHUNK = 16 / sizeof(T);
  static constexpr bool IS_TRANSPOSED = TRANSPOSED;
  u32 start;

  INLINE u32 chunk_at(u32 line, u32 chunk) const {
    return start + 128 * line + 16 * (chunk ^ (TRANSPOSED && sizeof(T) == 4 ? line % 4 * 2 : line % 8));
  }
  INLINE u32 element_at(u32 row, u32 k) const {
    const u32 line = TRANSPOSED ? row / DEPTH * DEPTH + k : row, place = TRANSPOSED ? row % DEPTH : k;
    return chunk_at(line, place / CHUNK) + place % CHUNK * sizeof(T);
  }

  template <bool NUDGED = false>
  INLINE void put(u32 line, u32 chunk, Run<T, CHUNK> run) const {
    if constexpr (NUDGED)
#pragma unroll
      for (int i = 0; i < CHUNK; i++) run[i] *= TF32_NUDGE;
    store_shared(chunk_at(line, chunk), bit_cast<Word>(run));
  }
  // Fills a chunk with `count` neighbouring elements, and then zeros. Unless that is none, all CHUNK can be read.
  template <bool ALIGNED, class Source>
  INLINE void copy(u32 line, u32 chunk, const Source* from, u32 count) const {
    if constexpr (ALIGNED && same<Source, T>) return copy_async(chunk_at(line, chunk), from, count * sizeof(T));
    Run<Source, CHUNK> loaded = {};
    Run<T, CHUNK> run;
    if (count) loaded.load(from, ALIGNED);
#pragma unroll
    for (int i = 0; i < CHUNK; i++) run[i] = convert<T>(i < count ? widen(loaded[i]) : 0);
    put(line, chunk, run);
  }

  // The 16 rows from `row` on, in the depth of one `mma`, as that takes its first factor.
  INLINE Word fragment(u32 row, int slice) const {
    const u32 lane = threadIdx.x % 32;
    Word x;
    if constexpr (!TRANSPOSED) load_matrices(x, chunk_at(row + lane % 16, 2 * slice + lane / 16));
    else if constexpr (Half<T>) load_transposed_matrices(x, element_at(row + (lane & 8), 16 * slice + lane / 16 * 8 + lane % 8));
    else
#pragma unroll
      for (int i = 0; i < 4; i++)
        x.at[i] = *(const u32*)at_shared(element_at(row + i % 2 * 8 + lane / 4, 8 * slice + i / 2 * 4 + lane % 4));
    return x;
  }
  INLINE Word rounded_fragment(u32 row, int slice) const {
    Word x = fragment(row, slice);
    if constexpr (same<T, f32>)
#pragma unroll
      for (u32& bits : x.at) bits = bit_cast<u32>(bit_cast<f32>(bits) * TF32_NUDGE);
    return x;
  }
  INLINE Run<T, CHUNK> along_depth(u32 row, int chunk) const {
    Run<T, CHUNK> run;
    if constexpr (!TRANSPOSED) run.load((const T*)at_shared(chunk_at(row, chunk)), true);
    else
#pragma unroll
      for (int i = 0; i < CHUNK; i++) run[i] = *(const T*)at_shared(element_at(row, chunk * CHUNK + i));
    return run;
  }
};

// A warp's sums: DOWN by ACROSS fragments of 16 rows by 8 columns. A product adds to COUNT of the columns of fragments,
// from FIRST on. It takes the rows of `a` from `row` on and those of `b` from `column` on, SLICES times 32 bytes deep.
template <class T, int DOWN, int ACROSS>
struct Sums {
  using Sum = decltype(+widen(T()));
  Sum at[DOWN][ACROSS][4] = {};

  // With multiply-adds.
  template <int FIRST, int COUNT, int SLICES, class A, class B>
  INLINE void add_by_threads(A a, u32 row, B b, u32 column) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll 2
    for (int chunk = 0; chunk < 2 * SLICES; chunk++) {
      Run<f32, 4> left[2 * DOWN];
#pragma unroll
      for (int m = 0; m < 2 * DOWN; m++) left[m] = a.along_depth(row + 8 * m + lane / 4, chunk);
#pragma unroll
      for (int n = 0; n < 2 * COUNT; n++) {
        Run<f32, 4> right = b.along_depth(column + n / 2 * 8 + lane % 4 * 2 + n % 2, chunk);
#pragma unroll
        for (int k = 0; k < 4; k++)
#pragma unroll
          for (int m = 0; m < 2 * DOWN; m++) at[m / 2][FIRST + n / 2][m % 2 * 2 + n % 2] += left[m][k] * right[k];
      }
    }
  }

  template <int FIRST, int COUNT, int SLICES, class A, class B>
  INLINE void add_by_warps(A a, u32 row, B b, u32 column) {
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
      Word left[DOWN];
#pragma unroll
      for (int m = 0; m < DOWN; m++) left[m] = a.rounded_fragment(row + 16 * m, slice);
#pragma unroll
      for (int n = 0; n < COUNT; n += 2) {
        const Word right = b.fragment(column + 8 * n, slice);
#pragma unroll
        for (int half = 0; half < least(2, COUNT - n); half++)
#pragma unroll
          for (int m = 0; m < DOWN; m++) mma<T>(at[m][FIRST + n + half], left[m], right.at[half], right.at[half + 2]);
      }
    }
  }

  // As `add_by_groups`, where `low` has the low parts of `b`. Tensor cores round their sums towards zero. So these are
  // the sums of one stage alone, which `add_split_stage` adds to the rest, and the small terms come first.
  template <int SLICES, class A, class B>
  INLINE void start_split_by_groups(A a, u32 row, B b, u32 column, u32 low) {
    constexpr int WIDE = ACROSS % 8 ? 4 : 8;
    Parts left[SLICES][DOWN];
#pragma unroll
    for (int i = 0; i < SLICES * DOWN; i++) {
      Parts& x = left[i / DOWN][i % DOWN] = a.fragment(row + 16 * (i % DOWN), i / DOWN);
#pragma unroll
      for (int k = 0; k < 4; k++)
        x.high.at[k] = pinned(x.high.at[k]), x.scaled.at[k] = pinned(x.scaled.at[k]), x.low.at[k] = pinned(x.low.at[k]);
    }
    pin();
    begin_group_products();
#pragma unroll
    for (int term = 0; term < 3; term++)
#pragma unroll
      for (int slice = 0; slice < SLICES; slice++)
#pragma unroll
        for (int n = 0; n < ACROSS; n += WIDE)
#pragma unroll
          for (int m = 0; m < DOWN; m++) {
            const Parts& x = left[slice][m];
            const u32 start = (term == 1 ? low : b.start) % (1 << 18) / 16, place = 8 * (column + 8 * n) + 2 * slice;
            group_mma<T, 8 * WIDE, false>(at[m] + n, term == 0 ? x.low : term == 1 ? x.high : x.scaled, start + place);
          }
    commit_group_products();
  }
  template <int FIRST, int COUNT>
  INLINE void add_split_stage(Sums<T, DOWN, COUNT>& part) {
    part.wait_for_groups();
#pragma unroll
    for (int i = 0; i < DOWN * COUNT * 4; i++)
      at[i / 4 / COUNT][FIRST + i / 4 % COUNT][i % 4] += part.at[i / 4 / COUNT][i / 4 % COUNT][i % 4] * (1 / SPLIT_SCALE);
  }
  INLINE void add(const Sums& other) {
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS * 4; i++) at[i / 4 / ACROSS][i / 4 % ACROSS][i % 4] += other.at[i / 4 / ACROSS][i / 4 % ACROSS][i % 4];
  }
  INLINE bool is_finite() const {
    f32 zero = 0;
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS * 4; i++) zero += at[i / 4 / ACROSS][i / 4 % ACROSS][i % 4] * 0.0f;
    return zero == 0;
  }

  // Only starts the products. The sums must not be touched until `wait_for_groups`.
  template <int FIRST, int COUNT, int SLICES, class A, class B>
  INLINE void add_by_groups(A a, u32 row, B b, u32 column) {
    constexpr int WIDE = COUNT % 8 ? 4 : 8;
    Word left[SLICES][DOWN];
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++)
#pragma unroll
      for (int m = 0; m < DOWN; m++) left[slice][m] = a.rounded_fragment(row + 16 * m, slice);
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++)
#pragma unroll
      for (int m = 0; m < DOWN; m++)
#pragma unroll
        for (u32& bits : left[slice][m].at) bits = pinned(bits);
    pin();
    begin_group_products();
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++)
#pragma unroll
      for (int n = 0; n < COUNT; n += WIDE) {
        const u32 first = column + 8 * n;
        const u32 place = B::IS_TRANSPOSED ? 128 * (first / 64 * 64 + 16 * slice) + first % 64 * 2 : 128 * first + 32 * slice;
#pragma unroll
        for (int m = 0; m < DOWN; m++) group_mma<T, 8 * WIDE, B::IS_TRANSPOSED>(at[m] + FIRST + n, left[slice][m], b.start % (1 << 18) / 16 + place / 16);
      }
    commit_group_products();
  }
  INLINE void wait_for_groups() {
    wait_for_group_products();
    pin();
  }
  INLINE void pin() {
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS * 4; i++) {
      Sum& sum = at[i / 4 / ACROSS][i / 4 % ACROSS][i % 4];
      sum = pinned(sum);
    }
  }

  // Writes them to a matrix whose rows are PITCH apart. Each UNITS columns are a gate, which begin GATE_PITCH apart.
  template <int PITCH, int UNITS, int GATE_PITCH>
  INLINE void store(f32* corner) const {
    f32* const own = corner + threadIdx.x % 32 / 4 * PITCH + threadIdx.x % 4 * 2;
#pragma unroll
    for (int m = 0; m < 2 * DOWN; m++)
#pragma unroll
      for (int n = 0; n < ACROSS; n++) {
        f32* const pair = own + 8 * m * PITCH + 8 * n / UNITS * GATE_PITCH + 8 * n % UNITS;
        *(Vector<f32, 2>*)pair = {at[m / 2][n][m % 2 * 2], at[m / 2][n][m % 2 * 2 + 1]};
      }
  }
};
