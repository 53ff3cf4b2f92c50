// Copies several arrays to their slots in scratch memory, or back, in one launch. staging.py describes the whole.
#pragma once
#include <types.cuh>

template <class T>
INLINE void copy_as(i64 to, i64 from, u32 bytes, u32 first, u32 threads) {
  const u32 count = bytes / sizeof(T);
  for (u32 n = first; n < count; n += threads) ((T*)to)[n] = ((const T*)from)[n];
  if (const u32 n = count * sizeof(T) + first; n < bytes) ((u8*)to)[n] = ((const u8*)from)[n];
}

// Each array has a `share` of the blocks, unless its address is 0. The upper half of its slot is its start in the
// scratch memory, and the lower half its bytes. The first `inputs` arrays are copied in, and the others leave their
// addresses just before their slots. With `inputs` of -1, all are copied out to the addresses that they have left.
template <int COUNT>
INLINE void copy_each(int inputs, u32 share, i64 scratch, const i64 (&slots)[COUNT], const i64 (&arrays)[COUNT]) {
  const int number = blockIdx.x / share;
  i64 slot = slots[0], array = arrays[0];
#pragma unroll
  for (int n = 1; n < COUNT; n++)
    if (number == n) slot = slots[n], array = arrays[n];
  const u32 first = blockIdx.x % share * blockDim.x + threadIdx.x, threads = share * blockDim.x;
  const i64 place = scratch + (slot >> 32);
  const bool is_outward = inputs < 0;
  if (is_outward) array = ((const i64*)place)[-1];
  else if (number >= inputs) {
    if (first == 0) ((i64*)place)[-1] = array;
    return;
  }
  if (array == 0) return;
  const i64 to = is_outward ? array : place, from = is_outward ? place : array;
  if (array % sizeof(Word) == 0) copy_as<Word>(to, from, slot, first, threads);
  else if (array % sizeof(u32) == 0) copy_as<u32>(to, from, slot, first, threads);
  else copy_as<u8>(to, from, slot, first, threads);
}
