// Loads and stores runs of neighbouring elements with wide instructions.
#pragma once
#include <scalar.cuh>

template <int BYTES> struct Raw { using Type = Vector<u32, BYTES / 4>; };
template <> struct Raw<2> { using Type = u16; };
template <> struct Raw<1> { using Type = u8; };

// The caller's arrays may start anywhere. For those that suit no wide access, the kernel is compiled again.
#ifndef CALLERS_ALIGNED
#define CALLERS_ALIGNED true
#endif

template <class T, int RUN>
INLINE void store_run(T* to, Vector<T, RUN> run, bool is_aligned) {
  if constexpr (RUN == 1) *to = run.at[0];
  else if (is_aligned) store_whole(to, bit_cast<typename Raw<sizeof(run)>::Type>(run));
  else
#pragma unroll
    for (int i = 0; i < RUN; i++) to[i] = run.at[i];
}

// COUNT elements, which move in equal pieces of up to 16 bytes.
template <class T, int COUNT>
struct Run {
  static constexpr int WIDTH = sizeof(T) * (COUNT & -COUNT) < 16 ? COUNT & -COUNT : 16 / sizeof(T);
  using Piece = Vector<T, WIDTH>;
  using Bits = typename Raw<sizeof(Piece)>::Type;
  Piece pieces[COUNT / WIDTH];

  INLINE T& operator[](int i) { return pieces[i / WIDTH].at[i % WIDTH]; }

  INLINE void load(const T* from, bool is_aligned) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (!is_aligned) (*this)[i] = from[i];
      else if (i % WIDTH == 0) pieces[i / WIDTH] = bit_cast<Piece>(*(const Bits*)(from + i));
  }
  // To global memory.
  INLINE void store(T* to, bool is_aligned) const {
#pragma unroll
    for (int i = 0; i < COUNT / WIDTH; i++) store_run(to + i * WIDTH, pieces[i], is_aligned);
  }
};

// COUNT neighbouring elements of a sequence, loaded RUN at a time. They stay as they came until they are used,
// since to unpack them sooner would be to wait for them.
template <class T, int COUNT, int RUN>
struct Fetched {
  static constexpr int BYTES = sizeof(T) * RUN;
  using Run = Vector<u32, (BYTES + 3) / 4>;
  using Elements = Vector<T, sizeof(Run) / sizeof(T)>;
  Run runs[COUNT / RUN];

  INLINE void load(const T* from, bool is_aligned) {
#pragma unroll
    for (int i = 0; i < COUNT / RUN; i++) {
      if (!is_aligned) runs[i] = misaligned(from + i * RUN);
      else if constexpr (BYTES < 4) fetch_narrow<BYTES>(runs[i], from + i * RUN);
      else fetch(runs[i], from + i * RUN);
    }
  }
  INLINE auto operator[](int i) const { return widen(bit_cast<Elements>(runs[i / RUN]).at[i % RUN]); }

  // Gives `nothing`, which is zero, once the elements have come.
  INLINE u32 arrival(u32 nothing) const { return runs[0].at[0] & nothing; }

  static INLINE Run misaligned(const T* from) {
    Elements run = {};
#pragma unroll
    for (int i = 0; i < RUN; i++) run.at[i] = from[i];
    return bit_cast<Run>(run);
  }
};
