// How the blocks of a recurrence fetch their inputs and pass each other the state.
#pragma once
#include <scalar.cuh>

template <int BYTES> struct Raw { using Type = Vector<u32, BYTES / 4>; };
template <> struct Raw<1> { using Type = u8; };
template <> struct Raw<2> { using Type = u16; };

// COUNT neighbouring elements of a sequence, loaded RUN at a time. They stay as they came until they are used,
// since to unpack them sooner would be to wait for them.
template <class T, int COUNT, int RUN>
struct Fetched {
  typename Raw<sizeof(T) * RUN>::Type runs[COUNT / RUN];

  INLINE void load(const T* from) {
#pragma unroll
    for (int i = 0; i < COUNT / RUN; i++) fetch(runs[i], from + i * RUN);
  }
  INLINE auto operator[](int i) const { return widen(bit_cast<Vector<T, RUN>>(runs[i / RUN]).at[i % RUN]); }
};

// The assembler would sooner compute a value again than keep it, even in the middle of a step's critical path.
// It cannot do so with the result of a shuffle.
INLINE u32 kept(u32 x) { return __shfl_xor_sync(ALL_LANES, x, 0); }

template <int THREADS>
INLINE void clear(char* memory, int bytes) {
  for (int i = threadIdx.x; i < bytes / 16; i += THREADS) ((Word*)memory)[i] = Word{};
}

// Gives each lane the warp's 8 units of the row lane % ROWS. Lane 4u + q brings unit u of the rows q and q + 4.
template <int ROWS>
struct Gatherer {
  u32 brought, taken;

  INLINE Gatherer(u32 room) {
    const u32 rows = room + threadIdx.x / 32 * ROWS * 16;
    brought = kept(rows + threadIdx.x % 4 % ROWS * 16 + threadIdx.x % 32 / 4 * 2);
    taken = kept(rows + threadIdx.x % ROWS * 16);
  }

  template <Half T, int CELLS>
  INLINE Word gather(char* shared, const f32 (&cells)[CELLS]) const {
    __syncwarp();
#pragma unroll
    for (int cell = 0; cell < CELLS; cell++) *(T*)(shared + brought + cell * 4 * 16) = convert<T>(cells[cell]);
    __syncwarp();
    return *(const Word*)(shared + taken);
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

// SHARERS lanes hold the same message, and each sends it to some of the blocks.
template <int BLOCKS, int SHARERS, class T>
INLINE void send_to_cluster(char* to, T message, u32 barrier, int sharer) {
#pragma unroll
  for (int first = 0; first < BLOCKS; first += SHARERS) {
    const int rank = first + sharer;
    const auto words = bit_cast<Vector<u32, sizeof(T) / 4>>(message);
    const bool exists = first + SHARERS <= BLOCKS || rank < BLOCKS;
    store_async(exists, in_block(shared_address(to), rank), words, in_block(barrier, rank));
  }
}

// Blocks that are not a cluster meet in L2. Each step has a mailbox of its own, which starts as all ones, so the
// data is its own flag and needs no fence. All ones is a NaN that conversion to 16 bits never makes.
constexpr u32 EMPTY = ~0u;

INLINE void post(char* to, Word message) { store_relaxed(to, message); }
INLINE void post(char* to, f32 message) { store_relaxed(to, least(bit_cast<u32>(message), EMPTY - 1)); }

INLINE bool is_full(Word w) { return greatest(greatest(w.at[0], w.at[1]), greatest(w.at[2], w.at[3])) != EMPTY; }

template <int THREADS, int BYTES>
INLINE void collect(Patience& patience, char* to, const char* mailbox, int thread) {
  constexpr int WORDS = BYTES / 16, BATCH = WORDS > 4 * THREADS ? 4 : (WORDS + THREADS - 1) / THREADS;
#pragma unroll 1
  for (int first = thread; first < WORDS; first += BATCH * THREADS) {
    const auto index = [&](int i) { return least(first + i * THREADS, WORDS - 1); };
    Word words[BATCH];
    patience.wait_until([&] {
      bool full = true;
#pragma unroll
      for (int i = 0; i < BATCH; i++) words[i] = load_relaxed((const Word*)mailbox + index(i));
#pragma unroll
      for (int i = 0; i < BATCH; i++) full &= is_full(words[i]);
      return full;
    });
#pragma unroll
    for (int i = 0; i < BATCH; i++) ((Word*)to)[index(i)] = words[i];
  }
}
