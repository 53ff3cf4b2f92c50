// Copies the rows of a recurrence's input to shared memory, where they lie as [word][row].
#pragma once
#include <exchange.cuh>

// A tile has ROWS rows of WORDS words, which lie PITCH words apart. There is room for COPIES steps of TILES tiles. Each
// has a barrier, whose phase ends when its words have come.
// The block's last warps copy, since its first do the pointwise work.
template <int THREADS, int ROWS, int PITCH, int WORDS, int TILES, int COPIES>
struct Feeder {
  // RUN neighbouring threads take neighbouring words, and a band of threads takes so many of every row.
  static constexpr int RUN = ROWS < 8 ? 32 / ROWS : THREADS >= 8 * ROWS ? 8 : THREADS >= 4 * ROWS ? 4 : 32 / ROWS;
  static constexpr int BAND = RUN * ROWS, WANTED = (WORDS + RUN - 1) / RUN;
  static constexpr int TURNS = (WANTED + THREADS / BAND - 1) / (THREADS / BAND), BANDS = (WANTED + TURNS - 1) / TURNS;
  static constexpr int STRIDE = BANDS * RUN;
  u32 barriers, row, word;
  bool takes_part;

  INLINE Feeder(u32 first_barrier, u32 thread) : barriers(first_barrier) {
    const u32 own = thread - (THREADS - BANDS * BAND);
    row = own / RUN % ROWS, word = own % (BANDS * BAND) / BAND * RUN + own % RUN;
    takes_part = BANDS * BAND == THREADS || own < BANDS * BAND;
    if (thread < TILES * COPIES) barrier_init(barriers + thread * 8, BANDS * BAND);
  }
  INLINE void finish(u32 thread) const {
    if (thread < TILES * COPIES) barrier_drop(barriers + thread * 8);
  }

  INLINE u32 barrier(int tile, u32 step) const { return barriers + (step % COPIES * TILES + tile) * 8; }
  INLINE bool has(int turn) const { return (turn + 1) * STRIDE <= WORDS || word + turn * STRIDE < WORDS; }

  // `to` and `from` are the places of the thread's first word.
  template <class T>
  INLINE void copy(bool condition, char* to, const T* from, bool is_aligned, int tile, u32 step) const {
    condition &= takes_part;
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      char* const target = to + turn * STRIDE * PITCH * 16;
      const T* const source = from + turn * STRIDE * (16 / sizeof(T));
      if (is_aligned) copy_async_if(condition & has(turn), shared_address(target), source);
      else if (condition && has(turn)) put(target, Fetched<T, 16 / sizeof(T), 16 / sizeof(T)>::misaligned(source));
    }
    if (is_aligned) arrive_after_copies(barrier(tile, step), condition);
    else barrier_arrive(barrier(tile, step), condition);
  }

  // The blocks of a team have the same input, and each brings some of it into L2.
  template <class T>
  INLINE void bring(bool condition, const T* from, u32 rank) const {
    prefetch(from + rank % TURNS * STRIDE * (16 / sizeof(T)), condition && takes_part && has(rank % TURNS));
  }

  INLINE void wait(Patience& patience, int tile, u32 step) const {
    patience.wait_until([&] { return barrier_try_wait(barrier(tile, step), step / COPIES % 2); });
  }
};
