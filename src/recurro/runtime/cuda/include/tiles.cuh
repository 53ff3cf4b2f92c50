// The inner loop of a contraction, for a block of SIDE by SIDE threads.
#pragma once
#include <scalar.cuh>

constexpr int SIDE = 16;

// A slice of the product, SIDE deep. A thread sums ROWS rows by COLUMNS columns.
template <class T, int ROWS, int COLUMNS>
struct alignas(16) Tile {
  // The padding spreads the threads that store one row's elements over the banks.
  T operand[SIDE][SIDE * ROWS + 4];
  T weights[SIDE][SIDE][COLUMNS];

  INLINE void add_to(T (&sums)[ROWS][COLUMNS], int across, int down) const {
#pragma unroll
    for (int k = 0; k < SIDE; k++)
#pragma unroll
      for (int row = 0; row < ROWS; row++)
#pragma unroll
        for (int column = 0; column < COLUMNS; column++)
          sums[row][column] += operand[k][down * ROWS + row] * weights[k][across][column];
  }
};
