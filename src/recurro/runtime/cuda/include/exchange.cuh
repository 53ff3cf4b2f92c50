// How the blocks of a recurrence pass each other the state.
#pragma once
#include <runs.cuh>

// The assembler would sooner compute a value again than keep it, even in the middle of a step's critical path.
// It cannot do so with the result of a shuffle.
INLINE u32 kept(u32 x) { return __shfl_xor_sync(ALL_LANES, x, 0); }
INLINE i32 kept(i32 x) { return kept(u32(x)); }
INLINE f32 kept(f32 x) { return bit_cast<f32>(kept(bit_cast<u32>(x))); }

template <class T> INLINE void put(char* to, T x) { *(T*)to = x; }

template <int THREADS>
INLINE void clear(char* memory, int bytes) {
  for (int i = threadIdx.x; i < bytes / 16; i += THREADS) ((Word*)memory)[i] = Word{};
}

// Gives each lane the warp's 8 units of a row. Lane 4u + q brings unit u of the rows q, q + 4 and so on.
template <int ROWS, int BYTES>
struct Gatherer {
  u32 brought, taken;

  INLINE Gatherer(u32 room, u32 row) {
    const u32 rows = room + threadIdx.x / 32 * ROWS * 16;
    brought = kept(rows + threadIdx.x % 4 % ROWS * 16 + threadIdx.x % 32 / 4 * BYTES);
    taken = kept(rows + row * 16);
  }

  template <class T, int CELLS>
  INLINE auto gather(char* shared, const T (&cells)[CELLS]) const {
    __syncwarp();
#pragma unroll
    for (int cell = 0; cell < CELLS; cell++) *(T*)(shared + brought + cell * 4 * 16) = cells[cell];
    __syncwarp();
    return *(const Vector<u32, 2 * BYTES>*)(shared + taken);
  }
};

// Bounds a thread's waits. Once one has run out the others fail at once, so the kernel soon ends.
struct Patience {
  Fault* fault;
  int tries = 1 << 22;

  template <class Condition>
  INLINE void wait_until(Condition holds) {
    if (holds()) return;
#pragma unroll 1
    for (int left = tries; left > 0; left--)
      if (holds()) return;
    tries = 0;
  }
  INLINE ~Patience() {
    if (tries == 0) report(fault, TIMED_OUT, 0, 0, 0);
  }
};

// Each exchange in a cluster has two barriers, for even and for odd steps.
INLINE u32 barrier_of(const char* pair, u32 step) { return shared_address(pair) + step % 2 * 8; }

INLINE void wait_for_cluster(Patience& patience, const char* pair, u32 step) {
  patience.wait_until([&] { return barrier_try_wait(barrier_of(pair, step), step / 2 % 2); });
}

// Where a block has couriers, each exchange has one barrier for them to wait at, and one for the other warps.
INLINE void start_pair(const char* pair, u32 first_warps, u32 second_warps) {
  barrier_init(shared_address(pair), first_warps), barrier_init(shared_address(pair) + 8, second_warps);
}
INLINE void drop_pair(const char* pair) { barrier_drop(shared_address(pair)), barrier_drop(shared_address(pair) + 8); }
INLINE void signal(const char* pair, u32 which) {
  __syncwarp();
  barrier_arrive(shared_address(pair) + which * 8, threadIdx.x % 32 == 0);
}
// Returns whether it had to wait.
INLINE bool wait_for_signal(Patience& patience, const char* pair, u32 which, u32 step) {
  const u32 barrier = shared_address(pair) + which * 8;
  const bool is_early = !barrier_has_passed(barrier, step % 2);
  if (is_early) patience.wait_until([&] { return barrier_try_wait(barrier, step % 2); });
  return is_early;
}

template <class T>
INLINE void send_to_block(char* to, T message, u32 barrier, int rank, bool condition) {
  const auto words = bit_cast<Vector<u32, sizeof(T) / 4>>(message);
  store_async(condition, in_block(shared_address(to), rank), words, in_block(barrier, rank));
}

// SHARERS lanes hold the same message, and each sends it to some of the blocks.
template <int BLOCKS, int SHARERS, class T>
INLINE void send_to_cluster(char* to, T message, u32 barrier, int sharer) {
#pragma unroll
  for (int first = 0; first < BLOCKS; first += SHARERS) {
    const int rank = first + sharer;
    send_to_block(to, message, barrier, rank, first + SHARERS <= BLOCKS || rank < BLOCKS);
  }
}

// Sends a warp's 8 units of all the rows of a tile to each block, in the order in which groups of warps take them. The
// lanes bring what they would bring a `Gatherer`.
template <int BLOCKS, class T, int CELLS>
INLINE void send_in_bulk(char* to, char* outbox, const T (&cells)[CELLS], u32 barrier) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int cell = 0; cell < CELLS; cell++) ((T*)outbox)[(cell / 2 * 8 + lane % 4 * 2 + cell % 2) * 8 + lane / 4] = cells[cell];
  publish_to_groups();
  __syncwarp();
  const u32 rank = (lane + blockIdx.x) % BLOCKS;
  if (lane < BLOCKS) copy_bulk_between(in_block(shared_address(to), rank), shared_address(outbox), CELLS * 64, in_block(barrier, rank));
}

// The fold of the COUNT totals of a row, which lie ROWS apart. The lanes that serve the row share the work.
template <int COUNT, int ROWS, int LANES, class T, class Combine>
INLINE T fold_totals(const T* totals, T nothing, Combine combine) {
  T x = nothing;
#pragma unroll 16
  for (int first = 0; first < COUNT; first += 32 / LANES) {
    const int n = first + threadIdx.x % 32 / LANES;
    x = combine(x, first + 32 / LANES <= COUNT || n < COUNT ? totals[n * ROWS] : nothing);
  }
  return combine_across<32, LANES>(x, combine);
}

// Combines the values of the LANES threads that are SPAN apart, and leaves them in the first. The whole block comes.
template <int SPAN, int LANES, class T, int COUNT, class Combine>
INLINE void combine_columns(T (&values)[COUNT], char* room, Combine combine) {
  if constexpr (LANES > 1) {
    Vector<T, COUNT>* const own = (Vector<T, COUNT>*)room + threadIdx.x;
    Vector<T, COUNT> together;
#pragma unroll
    for (int i = 0; i < COUNT; i++) together.at[i] = values[i];
    __syncthreads();
    *own = together;
    __syncthreads();
    if (threadIdx.x < SPAN)
#pragma unroll 8
      for (int n = 1; n < LANES; n++) {
        const Vector<T, COUNT> other = own[n * SPAN];
#pragma unroll
        for (int i = 0; i < COUNT; i++) values[i] = combine(values[i], other.at[i]);
      }
  }
}

// Blocks that are not a cluster meet in L2. An empty mailbox is all ones, so the data is its own flag and needs
// no fence. All ones is a NaN that conversion to 16 bits never makes.
constexpr u32 EMPTY = ~0u;

INLINE void post(char* to, Word message) { store_relaxed(to, message); }
template <class Floats>
INLINE void post(char* to, Floats message) {
  auto words = bit_cast<Vector<u32, sizeof(Floats) / 4>>(message);
  for (u32& word : words.at) word = least(word, EMPTY - 1);
  store_relaxed(to, words);
}

template <class T>
INLINE void unpost(char* to, T) {
  Vector<u32, sizeof(T) / 4> words;
  for (u32& word : words.at) word = EMPTY;
  store_relaxed(to, words);
}

INLINE bool is_full(Word w) { return greatest(greatest(w.at[0], w.at[1]), greatest(w.at[2], w.at[3])) != EMPTY; }

// Starts to copy a mailbox, full or not.
template <int THREADS, int BYTES>
INLINE void look_ahead(char* to, const char* mailbox, int thread) {
#pragma unroll
  for (int first = 0; first < BYTES; first += THREADS * 16)
    if (const int at = first + thread * 16; at < BYTES) copy_async(shared_address(to + at), mailbox + at);
  commit_copies();
}

// Waits for some words of a mailbox, and copies those that are the thread's own. The lanes of a warp take every branch
// here together. If each left the wait by itself, NVRTC 13.0 might not join them again before the block's barrier.
template <int COUNT, class Place, class IsOwn>
INLINE void collect_words(Patience& patience, Word (&words)[COUNT], char* to, const char* mailbox, Place place, IsOwn is_own) {
#pragma unroll
  for (Word& word : words) word = {EMPTY};
  patience.wait_until([&] {
    bool full = true;
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (!is_full(words[i])) words[i] = load_relaxed((const Word*)mailbox + place(i));
#pragma unroll
    for (int i = 0; i < COUNT; i++) full &= is_full(words[i]);
    return bool(__all_sync(ALL_LANES, full));
  });
#pragma unroll
  for (int i = 0; i < COUNT; i++)
    if (is_own(i)) ((Word*)to)[place(i)] = words[i];
}

// A thread has up to MOST loads under way.
template <int THREADS, int BYTES, bool HAS_LOOKED, int MOST = 4>
INLINE void collect(Patience& patience, char* to, const char* mailbox, int thread) {
  if constexpr (HAS_LOOKED) {
    bool has_come = true;
    wait_for_copies();
#pragma unroll
    for (int first = 0; first < BYTES; first += THREADS * 16)
      if (const int at = first + thread * 16; at < BYTES) has_come &= is_full(*(const Word*)(to + at));
    if (__all_sync(ALL_LANES, has_come)) return;
  }
  constexpr int WORDS = BYTES / 16, BATCH = WORDS > MOST * THREADS ? MOST : (WORDS + THREADS - 1) / THREADS;
#pragma unroll 1
  for (int first = thread; first - thread % 32 < WORDS; first += BATCH * THREADS) {
    // Most words are there whichever the thread and the batch, and so need no register for their address.
    constexpr int LAST = (WORDS - 1) / (BATCH * THREADS) * BATCH * THREADS;
    const auto is_own = [&](int i) { return LAST + (i + 1) * THREADS <= WORDS || first + i * THREADS < WORDS; };
    const auto place = [&](int i) { return is_own(i) ? first + i * THREADS : least(first, WORDS - 1); };
    Word words[BATCH];
    collect_words(patience, words, to, mailbox, place, is_own);
  }
}
