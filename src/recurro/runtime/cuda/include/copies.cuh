// Copies several arrays to their slots in scratch memory, or back, in one launch.
#pragma once
#include <types.cuh>

template <class T>
INLINE void copy_as(i64 to, i64 from, u32 bytes, u32 first, u32 threads) {
  const u32 count = bytes / sizeof(T);
  for (u32 n = first; n < count; n += threads) ((T*)to)[n] = ((const T*)from)[n];
  if (const u32 n = count * sizeof(T) + first; n < bytes) ((u8*)to)[n] = ((const u8*)from)[n];
}

// Each array has a `share` of the blocks, unless its address is 0. The upper half of its slot is its start
// in the scratch memory, and the lower half its bytes.
template <int COUNT>
INLINE void copy_each(bool inward, u32 share, i64 scratch, const i64 (&slots)[COUNT], const i64 (&arrays)[COUNT]) {
  i64 slot = slots[0], array = arrays[0];
#pragma unroll
  for (int n = 1; n < COUNT; n++)
    if (blockIdx.x / share == n) slot = slots[n], array = arrays[n];
  if (array == 0) return;
  const i64 place = scratch + (slot >> 32), to = inward ? place : array, from = inward ? array : place;
  const u32 first = blockIdx.x % share * blockDim.x + threadIdx.x, threads = share * blockDim.x;
  if (array % sizeof(Word) == 0) copy_as<Word>(to, from, slot, first, threads);
  else if (array % sizeof(u32) == 0) copy_as<u32>(to, from, slot, first, threads);
  else copy_as<u8>(to, from, slot, first, threads);
}
