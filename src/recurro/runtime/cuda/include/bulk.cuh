// The ring of stages and the inner loops of a bulk product. engines/cuda/contraction/bulk/emit.py describes the kernel.
#pragma once
#include <exchange.cuh>
#include <groups.cuh>
#include <implicit.cuh>

// A tile's place among those of a stack of matrices. The blocks that run together take a band of a few tiles down, so
// that they need little of either factor.
struct TilePlace {
  u32 matrix, down, across;
  INLINE TilePlace(u32 number, u32 downs, u32 acrosses) {
    constexpr u32 BAND = 8;
    matrix = number / (downs * acrosses), number %= downs * acrosses;
    const u32 first = number / (BAND * acrosses) * BAND, height = least(BAND, downs - first);
    number -= first * acrosses;
    down = first + number % height, across = number / height;
  }
};

// Up to `count` lines of a factor in tile order, from the line `first` and from a stage on. The factor has `all` lines.
struct Lines {
  const char* start;
  i64 stride;
  u32 bytes;
  INLINE Lines(const void* factor, i64 all, i64 first, int count, int stage)
      : start((const char*)factor + 128 * (stage * all + first)), stride(128 * all),
        bytes(128 * greatest<i64>(least<i64>(count, all - first), 0)) {}
};

// If the two blocks of a pair have a side in common, each copies half of it to both.
enum class Side { none, operand, weights };

// Shared memory begins with the barriers.
constexpr u32 BARRIER_BYTES = 384;

// SLOTS stages in shared memory, each of ROWS lines of the operand and up to COLUMNS lines of weights. One thread for
// each factor fills them in turn, and each group of warps multiplies 64 rows. A slot has a barrier for being full, and
// one for being free.
template <int SLOTS, int ROWS, int COLUMNS, Side COMMON>
struct Ring {
  static constexpr u32 BYTES = 128 * (ROWS + COLUMNS), BLOCKS = COMMON == Side::none ? 1 : 2;
  Patience patience;
  const u32 room = shared_address(shared_memory()) + BARRIER_BYTES;
  u32 slot = 0, parity = 0;

  INLINE u32 full(u32 n) const { return room - BARRIER_BYTES + 16 * n; }
  INLINE u32 free(u32 n) const { return full(n) + 8; }
  INLINE void init() const {
    if (threadIdx.x < 2 * SLOTS) barrier_init(full(0) + 8 * threadIdx.x, threadIdx.x % 2 ? ROWS / 16 * BLOCKS : 2);
  }
  INLINE void wait(u32 barrier, u32 phase) { patience.wait_until([&] { return barrier_try_wait(barrier, phase); }); }
  INLINE void advance() {
    if (++slot == SLOTS) slot = 0, parity ^= 1;
  }

  template <Side SIDE>
  INLINE void fill(Lines lines, int stages, bool backwards) {
    const u32 own = SIDE == COMMON ? lines.bytes / 2 : lines.bytes, skipped = SIDE == COMMON ? blockIdx.x % 2 * own : 0;
    const char* from = lines.start + skipped;
    if (backwards) from += (stages - 1) * lines.stride, lines.stride = -lines.stride;
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++, from += lines.stride, advance()) {
      const u32 to = room + slot * BYTES + (SIDE == Side::weights) * 128 * ROWS + skipped;
      wait(free(slot), parity ^ 1);
      barrier_expect(full(slot), lines.bytes);
      if constexpr (SIDE == COMMON) copy_bulk_to(3, to, from, own, full(slot));
      else if (own) copy_bulk(to, from, own, full(slot));
    }
  }
  // A block of a pair must not end while the other may still free its slots.
  INLINE void drain() {
#pragma unroll 1
    for (int n = 0; n < SLOTS; n++, advance()) wait(free(slot), parity ^ 1);
  }

  // Calls `add` for each stage, with functions that describe its factors from 2k bytes of depth on. It may leave one
  // batch of products under way.
  template <class Add>
  INLINE void take(int stages, Add add) {
    const u32 lane = pinned(threadIdx.x % 32), group = threadIdx.x / 128;
    const u32 first = pinned(BLOCKS > 1 ? in_block(free(0), lane % 2) : free(0));
    const auto release = [&](u32 n, bool is_due) { barrier_arrive(first + 16 * n, is_due && lane < BLOCKS); };
    u32 last = 0;
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++) {
      // After a shuffle, the assembler knows that all lanes have the same value.
      const u32 a = __shfl_sync(ALL_LANES, u32(described(room + 128 * 64 * group)) + slot * (BYTES / 16), 0);
      const u32 b = __shfl_sync(ALL_LANES, u32(described(room + 128 * ROWS)) + slot * (BYTES / 16), 0);
      wait(full(slot), parity);
      begin_group_products();
      add([&](int k) { return described(0) >> 32 << 32 | (a + k); }, [&](int k) { return described(0) >> 32 << 32 | (b + k); });
      release(last, stage > 0);
      last = slot;
      advance();
    }
    wait_for_group_products();
    release(last, stages > 0);
  }

  template <class T, int ACROSS>
  INLINE void multiply(Sums<T, 1, ACROSS>& sums, int stages) {
    sums.pin();
    take(stages, [&](auto a, auto b) {
#pragma unroll
      for (int k = 0; k < 64; k += 16) shared_group_mma<T, 8 * ACROSS>(sums.at[0], a(k), b(k));
      commit_group_products();
      wait_for_group_products<1>();
    });
    sums.pin();
  }

  // A line has 32 high parts, and then their low parts. Tensor cores round towards zero, so the products of high parts
  // are summed for one stage alone, and added up while the small `corrections` are under way.
  template <int ACROSS>
  INLINE void multiply_split(Sums<f32, 1, ACROSS>& sums, Sums<f32, 1, ACROSS>& corrections, int stages) {
    Sums<f32, 1, ACROSS> part;
    corrections.pin();
    take(stages, [&](auto a, auto b) {
#pragma unroll
      for (int k = 0; k < 32; k += 16) shared_group_mma<f16, 8 * ACROSS>(part.at[0], a(k), b(k), k > 0);
      commit_group_products();
#pragma unroll
      for (int k = 0; k < 64; k += 16) shared_group_mma<f16, 8 * ACROSS>(corrections.at[0], a(k), b(k ^ 32));
      commit_group_products();
      wait_for_group_products<1>();
      part.pin();
      sums.add(part);
    });
    corrections.pin();
  }
};

// The scales of a warp's lines of two split factors, as `row_scale` of splitting.py makes them. Lines past the end get 0.
// A BOUNDED operand has none, since it is a state that is expected to be about 1. Its rows all count as having -1.
template <int ACROSS, bool BOUNDED>
struct Scales {
  static constexpr int EACH = (ACROSS + 3) / 4;
  f32 rows[2], columns[EACH];
  int lines;

  INLINE Scales(const f32* of_rows, i64 rows_left, const f32* of_columns, i64 columns_left) {
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane / 4;
#pragma unroll
    for (int m = 0; m < 2; m++) rows[m] = row + 8 * m >= rows_left ? 0 : BOUNDED ? -1 : of_rows[row + 8 * m];
    lines = least<i64>(columns_left, 8 * ACROSS);
#pragma unroll
    for (int n = 0; n < EACH; n++) columns[n] = lane + 32 * n < lines ? of_columns[lane + 32 * n] : 0;
  }
  template <class Visit>
  INLINE void each(Visit visit) const {
#pragma unroll
    for (int n = 0; n < 2 * ACROSS; n++) {
      const f32 column = __shfl_sync(ALL_LANES, columns[n / 8], n / 2 % 4 * 8 + threadIdx.x % 4 * 2 + n % 2);
#pragma unroll
      for (int m = 0; m < 2; m++) visit(n / 2, 2 * m + n % 2, rows[m], column);
    }
  }

  // Makes `sums` the products of the factors, and tells whether one may differ from float32's. Below 2^48 no sum
  // overflows. A tiny element of a line with a negative scale is off by up to 2^-36, and its partner is below 2^15. That
  // does no harm to a sum of large terms, which the sum of either kind of product can prove it to be.
  INLINE bool finish(Sums<f32, 1, ACROSS>& sums, const Sums<f32, 1, ACROSS>& corrections, f32 depth) {
    bool is_doubtful = false, loses_bits = false;
    const auto prepare = [&](f32& scale) { is_doubtful |= !(fabs(scale) < 0x1p48f), loses_bits |= scale < 0, scale *= 0x1p-14f; };
#pragma unroll
    for (f32& row : rows) prepare(row);
#pragma unroll
    for (f32& column : columns) prepare(column);
    if (!__all_sync(ALL_LANES, !loses_bits)) {
      bool is_small[2] = {}, has_terms[2] = {}, has_whole_column = false;
      each([&, enough = 16 * sqrt(depth)](int n, int i, f32 row, f32 column) {
        const f32 size = fabs(sums.at[0][n][i]) + fabs(corrections.at[0][n][i]);
        is_small[i / 2] |= (size < enough) & (least(row, column) < 0) & (row != 0) & (column != 0);
        has_terms[i / 2] |= (size != 0) & (column != 0), has_whole_column |= column > 0;
        is_doubtful |= BOUNDED & !(size < 0x1p127f) & (row != 0) & (8 * n < lines);
      });
      // A bounded row of zeros shows only in its sums.
#pragma unroll
      for (int m = 0; m < 2; m++) is_doubtful |= is_small[m] & (!BOUNDED | has_terms[m] | !has_whole_column);
    }
    // In this order nothing underflows unless the result does.
    each([&](int n, int i, f32 row, f32 column) {
      const f32 sum = fmaf(corrections.at[0][n][i], 1.0f / 2048, sums.at[0][n][i]);
      sums.at[0][n][i] = sum * fmaxf(fabs(row), fabs(column)) * fminf(fabs(row), fabs(column));
    });
    return is_doubtful;
  }
};

// Lines of 16 float32, from which a group makes doubtful sums again with multiply-adds.
struct PlainTile {
  static constexpr int DEPTH = 16, PITCH = DEPTH + 4;
  f32* start;
  INLINE f32& at(u32 line, u32 k) const { return start[line * PITCH + k]; }
  INLINE Run<f32, 4> along_depth(u32 line, int chunk) const {
    Run<f32, 4> run;
    run.load(&at(line, 4 * chunk), true);
    return run;
  }
};

// Each of the PARTS blocks of a cluster has summed a part of the depth, and gets the whole sums of some of the columns.
// They meet in the `room` of the rings, once all have done with those. A block's share of one array of sums is some
// COLUMNS, from its FIRST on.
template <int PARTS, int THREADS>
struct Meeting {
  u32 room;
  INLINE u32 emptied() const { return room - 16; }
  INLINE u32 sent() const { return room - 8; }
  INLINE u32 place(int column, u32 part) const { return room + 16 * ((column / 8 * PARTS + part) * THREADS + threadIdx.x); }

  INLINE void init(u32 columns) const {
    if (threadIdx.x != THREADS) return;
    barrier_init(emptied(), PARTS * THREADS / 32), barrier_init(sent());
    barrier_expect(sent(), 2 * PARTS * THREADS * columns);
  }
  INLINE void wait_for_room(auto& ring) const {
    barrier_arrive(in_block(emptied(), threadIdx.x % 32 % PARTS), threadIdx.x % 32 < PARTS);
    ring.wait(emptied(), 0);
  }
  template <int FIRST, int COLUMNS, class T, int ACROSS>
  INLINE void send(const Sums<T, 1, ACROSS>& sums) const {
#pragma unroll
    for (int n = 0; n < ACROSS; n++) {
      const u32 to = place(FIRST + 8 * n % COLUMNS, blockIdx.x % PARTS), owner = 8 * n / COLUMNS;
      Word word;
#pragma unroll
      for (int i = 0; i < 4; i++) word.at[i] = bit_cast<u32>(sums.at[0][n][i]);
      store_async(true, in_block(to, owner), word, in_block(sent(), owner));
    }
  }
  INLINE void wait_for_parts(auto& ring) const { ring.wait(sent(), 0); }
  template <int FIRST, class T, int ACROSS>
  INLINE void add(Sums<T, 1, ACROSS>& sums) const {
#pragma unroll
    for (int n = 0; n < PARTS * ACROSS; n++) {
      const auto part = *(const Vector<typename Sums<T, 1, ACROSS>::Sum, 4>*)at_shared(place(FIRST + n / PARTS * 8, n % PARTS));
#pragma unroll
      for (int i = 0; i < 4; i++) sums.at[0][n / PARTS][i] += part.at[i];
    }
  }
};
