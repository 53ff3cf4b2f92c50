// The float32 products of a step on tensor cores, with the accuracy of multiply-adds.
//
// Each row of the weights and of the state is scaled by a power of two, so that its largest element lies in
// [2^14, 2^15). Each element is then split in two float16: a high part, and a low part that is 2^11 times the rest.
// Elements far below the largest lose bits. A sum in which that could show is done again with multiply-adds, and so is
// one that meets an infinity. The threads, the replica and the packed weights are those of a `LaneProduct` of 4 lanes.
#pragma once
#include <exchange.cuh>
#include <products.cuh>

constexpr f32 LOW_SCALE = 0x1p11f;
// Tensor cores round towards zero. So they only ever add up the high parts' products of this many rounds.
constexpr int GROUP = 2;

using Floats = Vector<f32, 4>;

INLINE f32 largest_of(Floats x) { return fmaxf(fmaxf(fabs(x.at[0]), fabs(x.at[1])), fmaxf(fabs(x.at[2]), fabs(x.at[3]))); }

// The scale of a row. `binade` is the power of two at or below its largest element: 0 for a row of zeros, and otherwise
// at least 2^-112, so that its factor is a float.
struct Scale {
  static constexpr u32 LEAST = 15 << 23;
  f32 binade;

  static INLINE Scale of(f32 largest) {
    return {largest == 0 ? 0 : bit_cast<f32>(greatest(bit_cast<u32>(largest) & 0x7F800000, LEAST))};
  }
  INLINE f32 factor() const { return bit_cast<f32>((268u << 23) - greatest(bit_cast<u32>(binade), LEAST)); }

  // Whether an element may have bits below the last of a low part, which is worth 2^-49 binades.
  INLINE bool loses_bits(Floats x) const {
    const f32 limit = binade > 0x1p-100f ? binade * 0x1p-26f : 0;
    bool loses = false;
#pragma unroll
    for (const f32 element : x.at) loses |= element != 0 && fabs(element) < limit;
    return loses;
  }

  // The high parts, and then the low parts.
  INLINE Word split(Floats x) const {
    Word parts;
#pragma unroll
    for (int pair = 0; pair < 2; pair++) {
      const f32 first = x.at[2 * pair] * factor(), second = x.at[2 * pair + 1] * factor();
      const auto high = bit_cast<Vector<f16, 2>>(parts.at[pair] = to_f16_pair(first, second));
      parts.at[2 + pair] = to_f16_pair((first - widen(high.at[0])) * LOW_SCALE, (second - widen(high.at[1])) * LOW_SCALE);
    }
    return parts;
  }
};

// A block's split copy of a tile of the state, whose rows are WORDS words long. A line holds a row and then its scale.
// Its length puts the two lines that a quarter of a warp reads in different banks.
template <int ROWS, int WORDS>
struct SplitTile {
  static constexpr int LINE = (WORDS + 4) / 8 * 8 + 4;
  Word* lines;

  // A thread's cells are neighbouring columns of `mma`, and so neighbouring lines.
  static INLINE int line_of(int row) { return ROWS == 8 ? row % 4 * 2 + row / 4 : row; }
  INLINE Scale& scale(int line) const { return *(Scale*)(lines + line * LINE + WORDS); }

  // THREADS threads come, and a warp takes each row.
  template <int THREADS>
  INLINE void fill(const char* replica, u32 thread) const {
    fill_with<THREADS>(thread, [&](auto& words, auto place) { load(words, replica, place); });
  }

  // The same, for a replica that is still in a mailbox if it `is_mailed`. That spares the state a trip through it.
  template <int THREADS>
  INLINE void fill(char* replica, u32 thread, Patience& patience, const char* mailbox, bool is_mailed) const {
    fill_with<THREADS>(thread, [&](auto& words, auto place) {
      if (is_mailed) collect_words(patience, words, replica, mailbox, place, [](int) { return true; });
      else load(words, replica, place);
    });
  }

  template <int COUNT, class Place>
  static INLINE void load(Word (&words)[COUNT], const char* replica, Place place) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) words[i] = ((const Word*)replica)[place(i)];
  }

  template <int THREADS, class Source>
  INLINE void fill_with(u32 thread, Source source) const {
    constexpr int WARPS = THREADS / 32, TURNS = (ROWS + WARPS - 1) / WARPS, EACH = (WORDS + 31) / 32;
    constexpr int BATCH = TURNS * EACH <= 8 ? TURNS : 1;
    const u32 warp = thread / 32, lane = thread % 32;
    if (WARPS <= ROWS || warp < ROWS)
#pragma unroll 1
      for (int first = 0; first < TURNS; first += BATCH) {
        const auto row_of = [&](int turn) { return least<u32>(warp + (first + turn) * WARPS, ROWS - 1); };
        const auto index = [&](int i) { return 32 * i + 32 <= WORDS ? 32 * i + lane : least<u32>(32 * i + lane, WORDS - 1); };
        Word words[BATCH * EACH];
        source(words, [&](int i) { return row_of(i / EACH) * WORDS + index(i % EACH); });
        const auto held = [&](int turn, int i) { return bit_cast<Floats>(words[turn * EACH + i]); };
        Scale scales[BATCH];
#pragma unroll
        for (int turn = 0; turn < BATCH; turn++) {
          f32 largest = 0;
#pragma unroll
          for (int i = 0; i < EACH; i++) largest = fmaxf(largest, largest_of(held(turn, i)));
          scales[turn] = Scale::of(bit_cast<f32>(__reduce_max_sync(ALL_LANES, bit_cast<u32>(largest))));
        }
#pragma unroll
        for (int turn = 0; turn < BATCH; turn++) {
          const int line = line_of(row_of(turn));
          scale(line) = scales[turn];
#pragma unroll
          for (int i = 0; i < EACH; i++) lines[line * LINE + index(i)] = scales[turn].split(held(turn, i));
        }
      }
  }
};

// One pass of a product. A word of the weights has 4 elements of a gate, and a word of the state the same 4 of a row.
//
// The upper and lower 8 rows of `mma` are the same part of two gates, or the two parts of a gate without a partner. With
// 4 rows, its even and odd columns are the state's two parts. With 8, those take turns, and the product of two
// gates' low parts with the state's is left out.
template <int GATES, int ROWS, int WORDS>
struct SplitProduct {
  using Tile = SplitTile<ROWS, WORDS>;
  using Plain = LaneProduct<f32, 1, ROWS, 4, 4 * WORDS, 1>;
  static constexpr int CELLS = ROWS == 8 ? 2 : 1, PAIRS = GATES / 2;
  using Column = Vector<u32, 2 * CELLS>;

  struct State {
    Tile tile;
    // Where the thread starts to read in the tile, and where its warp does in the replica.
    const Column* column;
    const Floats* replica;
  } state;
  // Those of the thread's rows.
  f32 binades[CELLS];
  // The products of high parts, which end as the results, and the products with a low part. Of those, tensor cores keep
  // the ones of the pairs' low parts, and of their high parts if they come alone. They are too small for rounding to show.
  f32 sums[GATES][CELLS], lows[GATES][CELLS], of_lows[PAIRS + 1][4] = {}, of_highs[PAIRS + 1][4] = {};

  static INLINE u32 place(int round) {
    const u32 column = threadIdx.x % 32 / 4, line = ROWS == 8 ? column : column / 2;
    return (line * Tile::LINE + 4 * round + threadIdx.x % 4) * 16 + (ROWS == 8 ? 0 : column % 2 * 8);
  }
  static INLINE State locate(Tile tile, u32 place, const char* replica, int round) {
    return {tile, (const Column*)((char*)tile.lines + place), (const Floats*)replica + 4 * round};
  }

  INLINE void start() {
#pragma unroll
    for (int cell = 0; cell < CELLS; cell++) binades[cell] = state.tile.scale(Tile::line_of(row_of(cell))).binade;
  }

  // Adds a group of rounds. `weight` gives the word of a round and a gate.
  template <class Source>
  INLINE void add(int first, int count, Source weight) {
    f32 paired[PAIRS + 1][4] = {}, single[CELLS][4] = {};
#pragma unroll
    for (int round = first; round < first + count; round++) {
      const Column x = state.column[round * (64 / sizeof(Column))];
#pragma unroll
      for (int pair = 0; pair < PAIRS; pair++) {
        const Word high = weight(round, 2 * pair), low = weight(round, 2 * pair + 1);
        mma<f16>(paired[pair], high, x.at[0], x.at[1]);
        if constexpr (ROWS == 8) mma<f16>(of_highs[pair], high, x.at[2], x.at[3]);
        mma<f16>(of_lows[pair], low, x.at[0], x.at[1]);
      }
      if constexpr (GATES % 2) {
        const Word both = weight(round, GATES - 1);
#pragma unroll
        for (int part = 0; part < CELLS; part++) mma<f16>(single[part], both, x.at[2 * part], x.at[2 * part + 1]);
      }
    }
    const auto add_to = [&](f32& sum, f32 term) { sum = first ? sum + term : term; };
#pragma unroll
    for (int i = 0; i < GATES * CELLS; i++) {
      const int gate = i / CELLS, cell = i % CELLS, own = gate % 2 * 2 + cell;
      if (gate < 2 * PAIRS) {
        add_to(sums[gate][cell], paired[gate / 2][own]);
        if constexpr (ROWS < 8) add_to(lows[gate][cell], paired[gate / 2][own | 1]);
      } else {
        const f32* const of_low_state = ROWS == 8 ? single[CELLS - 1] + cell : single[0] + 1;
        add_to(sums[gate][cell], single[0][cell]);
        add_to(lows[gate][cell], fmaf(of_low_state[2], 1 / LOW_SCALE, of_low_state[0]) + single[0][2 + cell]);
      }
    }
  }

  INLINE f32 low_sum(int gate, int cell) const {
    const int pair = gate / 2, own = gate % 2 * 2 + cell;
    if (pair == PAIRS) return lows[gate][cell];
    if (ROWS == 8) return of_highs[pair][own] + of_lows[pair][own];
    return fmaf(of_lows[pair][own | 1], 1 / LOW_SCALE, of_lows[pair][own]) + lows[gate][cell];
  }

  // What a sum is multiplied by to undo both scales, apart from 2^-28.
  INLINE f32 binade(f32 of_weights, int cell) const { return fabs(of_weights) * binades[cell]; }

  // Completes the sums, and gives each a margin. That is negative if the sum is so small that lost bits could show,
  // since each of its DEPTH terms may be off by 2^-21. The low parts' sum tells of the terms' size where those cancel.
  template <int DEPTH>
  INLINE void finish(const f32 (&scales)[GATES], f32 (&margins)[GATES * CELLS]) {
#pragma unroll
    for (int i = 0; i < GATES * CELLS; i++) {
      const int gate = i / CELLS, cell = i % CELLS;
      const f32 high = sums[gate][cell], low = low_sum(gate, cell), both = binade(scales[gate], cell);
      sums[gate][cell] = fmaf(low, 1 / LOW_SCALE, high) * 0x1p-28f * both;
      margins[i] = fmaf(fmaf(fabs(high) + fabs(low), 0x1p-28f, 8 * DEPTH * -0x1p-28f), both, 0);
    }
  }

  static INLINE int row_of(int cell) { return threadIdx.x % 4 + 4 * cell; }

  // A bit for each row that loses bits in this warp's ROUNDS.
  template <int ROUNDS>
  INLINE u32 lossy_rows() const {
    const u32 lane = kept(threadIdx.x) % 32;
    u32 rows = 0;
#pragma unroll 1
    for (int row = 0; row < ROWS; row++) {
      const Scale scale = state.tile.scale(Tile::line_of(row));
      bool loses = false;
      for (int i = lane; i < 4 * ROUNDS; i += 32) loses |= scale.loses_bits(state.replica[row * WORDS + i]);
      rows |= u32(!__all_sync(ALL_LANES, !loses)) << row;
    }
    return rows;
  }

  INLINE f32 sum(int gate, int cell) const { return sums[gate][cell]; }
};

// One thread's split weights. The rounds in shared memory are spread among those in registers, so that their loads
// overlap the arithmetic. Only the sums that are done again read the packed weights in a step.
template <class Product, int GATES, int PASSES, int ROUNDS, int IN_REGISTERS, int IN_SHARED, int THREADS>
struct SplitWeights {
  static_assert(IN_REGISTERS + IN_SHARED == ROUNDS);
  static constexpr int CELLS = Product::CELLS;
  Word held[IN_REGISTERS ? PASSES : 1][IN_REGISTERS ? IN_REGISTERS : 1][GATES];
  // The binade of each gate's row. It is negative if the row loses bits.
  f32 scales[PASSES][GATES];
  const Word* packed;
  Word* shared;

  static INLINE int place(int pass, int round, int gate) { return ((pass * ROUNDS + round) * GATES + gate) * THREADS; }
  static INLINE int shared_before(int round) { return round * IN_SHARED / ROUNDS; }
  static INLINE bool is_shared(int round) { return shared_before(round + 1) > shared_before(round); }
  INLINE Word* in_shared(int pass, int round, int gate) const {
    return shared + ((pass * IN_SHARED + shared_before(round)) * GATES + gate) * THREADS;
  }

  INLINE SplitWeights(const void* plain, const void* parts, const f32* of_rows, char* room)
      : packed((const Word*)plain), shared((Word*)room + threadIdx.x) {
#pragma unroll
    for (int i = 0; i < PASSES * ROUNDS * GATES; i++) {
      const int pass = i / GATES / ROUNDS, round = i / GATES % ROUNDS, gate = i % GATES;
      const Word* const word = (const Word*)parts + threadIdx.x + place(pass, round, gate);
      if (is_shared(round)) copy_async(shared_address(in_shared(pass, round, gate)), word);
      else fetch(held[pass][round - shared_before(round)][gate], word);
    }
#pragma unroll
    for (int i = 0; i < PASSES * GATES; i++) scales[i / GATES][i % GATES] = kept(of_rows[(i * THREADS + threadIdx.x) / 4]);
    commit_copies();
    wait_for_copies();
  }

  INLINE void multiply(Product& product, int pass) const {
    const auto weight = [&](int round, int gate) {
      return is_shared(round) ? *in_shared(pass, round, gate) : held[pass][round - shared_before(round)][gate];
    };
    product.start();
#pragma unroll
    for (int first = 0; first < ROUNDS; first += GROUP) {
      product.add(first, least(GROUP, ROUNDS - first), weight);
      __syncwarp();  // Or the assembler would load too far ahead, keep what one pass loaded for the next, and spill.
    }
    f32 margins[GATES * CELLS];
    product.template finish<16 * ROUNDS>(scales[pass], margins);
    u32 worst = 0;  // As bits, a margin that is negative or not finite is larger than any other.
#pragma unroll
    for (const f32 margin : margins) worst = greatest(worst, bit_cast<u32>(margin));
    if (__builtin_expect(__all_sync(ALL_LANES, worst < 0x7F800000), true)) return;

    u32 huge = 0, small = 0;
#pragma unroll
    for (int i = 0; i < GATES * CELLS; i++) {
      huge |= u32(!(product.binade(scales[pass][i / CELLS], i % CELLS) <= 0x1p127f)) << i;
      small |= bit_cast<u32>(margins[i]) >> 31 << i;
    }
    const u32 lossy = __all_sync(ALL_LANES, !small) ? 0 : product.template lossy_rows<ROUNDS>();
#pragma unroll
    for (int i = 0; i < GATES * CELLS; i++)
      if (scales[pass][i / CELLS] >= 0 && !(lossy >> Product::row_of(i % CELLS) & 1)) small &= ~(1 << i);
    multiply_again(product, pass, huge | small);
  }

  // Replaces the sums whose bits are set, and no others, so that no row's result depends on another row.
  INLINE void multiply_again(Product& product, int pass, u32 doubtful) const {
    const u32 thread = kept(threadIdx.x);  // Or its addresses would take registers in every step.
    const Word* const own = packed + thread;
#pragma unroll 1
    for (int gate = 0; gate < GATES; gate++) {
      const u32 wanted = doubtful & ((1 << CELLS) - 1) << gate * CELLS;
      if (__all_sync(ALL_LANES, !wanted)) continue;
      const auto load = [&](int round) { return own[place(pass, least(round, ROUNDS - 1), gate)]; };
      typename Product::Plain plain{product.state.replica + thread % 4};
      Word now[1] = {load(0)}, next = load(1);
      // Unrolled, this would take the registers of values that every step needs.
#pragma unroll 1
      for (int round = 0; round < ROUNDS; round++) {
        typename Product::Plain terms{plain.state};
        terms.add(round, 0, now);
        now[0] = next, next = load(round + 2);
        for (int row = 0; f32& sum : plain.sums[0][0]) sum += terms.sums[0][0][row++];
      }
      plain.finish();
#pragma unroll
      for (int i = 0; i < GATES * CELLS; i++)
        if (wanted >> i & 1) product.sums[i / CELLS][i % CELLS] = plain.sum(0, i % CELLS);
    }
  }
};
