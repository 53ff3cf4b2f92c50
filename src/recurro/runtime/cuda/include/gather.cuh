// Copies a strided array to a row-major one.
#pragma once
#include <types.cuh>

// The layout is the shape, then the strides in bytes.
template <int RANK, class T>
INLINE void gather(T* to, const char* from, i64 count, const i64 (&layout)[2 * RANK]) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= count) return;
  i64 rest = index;
#pragma unroll
  for (int axis = RANK - 1; axis >= 0; axis--) {
    from += rest % layout[axis] * layout[RANK + axis];
    rest /= layout[axis];
  }
  to[index] = *(const T*)from;
}
