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
