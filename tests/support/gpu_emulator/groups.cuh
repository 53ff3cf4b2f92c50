// Stands in for the engine's groups.cuh.
#pragma once
#include <ptx.cuh>

template <class T, int COLUMNS, int B_TURNED = 0, int A_TURNED = 0, class Sum, class First>
void shared_group_mma(Sum (*sums)[4], First a, u64 b, bool adds = true) {
  constexpr int CHUNK = 16 / sizeof(T);
  const auto load = [](Sum* to, u64 factor, int line, bool is_turned) {
    const u32 mode = factor >> 62, leading = u16(factor >> 16), stride = u16(factor >> 32);
    const u32 words = mode ? 16 >> mode : 1;  // Those of a row of a swizzled panel.
    for (int k = 0; k < 2 * CHUNK; k++) {
      const u32 word = is_turned ? line / 8 / words * leading + line / 8 % words + k / 8 * stride + k % 8 * words
                                 : line / 8 * stride + line % 8 * words + k / CHUNK * (mode ? 1 : leading);
      const u32 plain = u16(factor) + word, swizzled = plain ^ (plain / 8 & words - 1);
      to[k] = widen(((const T*)(shared_memory() + 16 * swizzled))[is_turned ? line % 8 : k % CHUNK]);
      if constexpr (same<T, f32>) to[k] = bit_cast<f32>(bit_cast<u32>(to[k]) & ~0x1FFF);
    }
  };
  const int lane = threadIdx.x % 32;
  Sum rows[2][2 * CHUNK], column[2 * CHUNK];
  if constexpr (same<First, Word>) {
    const auto of = share(bit_cast<Vector<T, CHUNK>>(a));
    constexpr int N = CHUNK / 4;
    for (int m = 0; m < 2; m++)
      for (int k = 0; k < 2 * CHUNK; k++) rows[m][k] = widen(of(lane / 4 * 4 + k / N % 4).at[(k / CHUNK * 2 + m) * N + k % N]);
  } else
    for (int m = 0; m < 2; m++) load(rows[m], a, threadIdx.x % 128 / 32 * 16 + 8 * m + lane / 4, A_TURNED);
  for (int n = 0; n < COLUMNS / 4; n++) {
    load(column, b, n / 2 * 8 + lane % 4 * 2 + n % 2, B_TURNED);
    for (int m = 0; m < 2; m++) {
      Sum& sum = sums[n / 2][2 * m + n % 2];
      f64 exact = adds ? sum : 0;
      for (int k = 0; k < 2 * CHUNK; k++) exact += f64(rows[m][k]) * column[k];
      sum = exact;
      // Tensor cores round towards zero.
      if constexpr (same<Sum, f32>)
        if (fabs(sum) > fabs(exact)) sum = bit_cast<f32>(bit_cast<u32>(sum) - 1);
    }
  }
  __syncwarp();
}
