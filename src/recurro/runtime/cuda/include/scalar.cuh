// The scalar functions, conversions, index arithmetic and reductions.
#pragma once
#include <faults.cuh>
#include <ptx.cuh>

INLINE f32 widen(bf16 x) { return bit_cast<f32>(u32(x.bits) << 16); }
template <class T> INLINE T widen(T x) { return x; }

template <class To, class From>
INLINE To convert(From x) {
  if constexpr (same<To, f16> && same<From, f64>) return to_f16(x);
  else if constexpr (same<To, f16>) return to_f16(f32(x));
  else if constexpr (same<To, bf16>) return to_bf16(f32(x));
  else return To(x);
}

template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T greatest(T a, T b) { return a > b ? a : b; }

// Signed overflow is undefined in C++, so integers are added and multiplied as unsigned ones.
template <class T> INLINE auto wrapping(T x) {
  if constexpr (Real<T>) return x;
  else if constexpr (sizeof(T) == 8) return u64(x);
  else return u32(x);
}

// For indices. The divisor is positive, and for `quotient` the dividend is not negative.
template <class T> INLINE T quotient(T a, T b) { return wrapping(a) / wrapping(b); }
template <class T> INLINE T floor_quotient(T a, T b) { return a / b - (a % b < 0); }

namespace op {

template <class T> INLINE T add_(T a, T b) { return wrapping(a) + wrapping(b); }
template <class T> INLINE T sub_(T a, T b) { return wrapping(a) - wrapping(b); }
template <class T> INLINE T mul_(T a, T b) { return wrapping(a) * wrapping(b); }
// These round, as NumPy does, where a plain product might be fused into the sum that follows it.
INLINE f32 mul_(f32 a, f32 b) { return __fmul_rn(a, b); }
INLINE f64 mul_(f64 a, f64 b) { return __dmul_rn(a, b); }
template <class T> INLINE T neg_(T x) { return -wrapping(x); }

template <class T> INLINE T div_(T a, T b) {
  if constexpr (Real<T>) return a / b;
  else return b == 0 ? 0 : b < 0 && b == T(-1) ? neg_(a) : a / b;
}
template <class T> INLINE T rem_(T a, T b) {
  if constexpr (Real<T>) return fmod(a, b);
  else return b == 0 || (b < 0 && b == T(-1)) ? 0 : a % b;
}
template <class T> INLINE T abs_(T x) {
  if constexpr (Real<T>) return fabs(x);
  else return x < 0 ? neg_(x) : x;
}
template <class T> INLINE T min_(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T max_(T a, T b) { return a > b || a != a ? a : b; }

template <Real T> INLINE T pow_(T a, T b) { return pow(a, b); }
template <Real T> INLINE T floor_(T x) { return floor(x); }
template <Real T> INLINE T ceil_(T x) { return ceil(x); }
template <Real T> INLINE T round_(T x) { return rint(x); }
template <Real T> INLINE T sqrt_(T x) { return sqrt(x); }
template <Real T> INLINE T exp_(T x) { return exp(x); }
template <Real T> INLINE T expm1_(T x) { return expm1(x); }
template <Real T> INLINE T log_(T x) { return log(x); }
template <Real T> INLINE T log1p_(T x) { return log1p(x); }
template <Real T> INLINE T tanh_(T x) { return tanh(x); }
template <Real T> INLINE T sigmoid_(T x) { return 1 / (1 + exp(-x)); }
template <Real T> INLINE T erf_(T x) { return erf(x); }
template <Real T> INLINE T erfc_(T x) { return erfc(x); }
template <Real T> INLINE T sin_(T x) { return sin(x); }
template <Real T> INLINE T cos_(T x) { return cos(x); }
template <Real T> INLINE T atan_(T x) { return atan(x); }

template <class T> INLINE bool eq_(T a, T b) { return a == b; }
template <class T> INLINE bool lt_(T a, T b) { return a < b; }
template <class T> INLINE bool le_(T a, T b) { return a <= b; }
template <class T> INLINE T and_(T a, T b) { return a & b; }
template <class T> INLINE T or_(T a, T b) { return a | b; }
template <class T> INLINE T xor_(T a, T b) { return a ^ b; }
template <class T> INLINE T not_(T x) { return ~x; }
INLINE bool not_(bool x) { return !x; }
template <class T> INLINE T shl_(T a, T b) { return u64(b) < 8 * sizeof(T) ? T(wrapping(a) << b) : T(0); }
template <class T> INLINE T shr_(T a, T b) { return u64(b) < 8 * sizeof(T) ? T(a >> b) : T(a < 0 ? -1 : 0); }
template <class T> INLINE T select_(bool condition, T a, T b) { return condition ? a : b; }

}  // namespace op

// round_(div_(x, scale)) + point, kept within the limits, with no branch and no slow instruction. The remainder makes the
// product with the reciprocal an exact quotient, and adding 1.5 * 2^23 rounds that into the last bits. NaN gives 0.
template <class T>
INLINE T quantized(f32 x, f32 scale, f32 point, f32 low, f32 high) {
  const f32 within = fminf(fmaxf(x, (low - point) * scale), (high - point) * scale), near = op::mul_(within, 1 / scale);
  const f32 exact = fmaf(fmaf(-near, scale, within), 1 / scale, near);
  return low != 0 && x != x ? T(0) : T(bit_cast<i32>(exact + 12582912.0f) + i32(point));
}

// In a recurrence each step waits for its gates, so these trade the last bit or two for a shorter path.
namespace quick {
template <class T> INLINE T mul_(T a, T b) { return wrapping(a) * wrapping(b); }
INLINE f32 exp_(f32 x) { return approximate_exp2(x * 1.44269504f); }
INLINE f64 exp_(f64 x) { return op::exp_(x); }
INLINE f32 sigmoid_(f32 x) { return approximate_reciprocal(1 + exp_(-x)); }
INLINE f64 sigmoid_(f64 x) { return op::sigmoid_(x); }
// As exact as the library's, which clamps its result and copies the sign after the reciprocal.
INLINE f32 tanh_(f32 x) {
  const f32 one = bit_cast<f32>(bit_cast<u32>(x) & 0x80000000 | 0x3F800000), square = x * x;
  const f32 series = fmaf(fmaf(fmaf(0.0156126255f, square, -0.052211802f), square, 0.13313116f), square, -0.33332598f);
  const f32 near = pinned(fmaf(fmaf(series, square, 0), x, x));
  const f32 rest = pinned(approximate_reciprocal(1 + approximate_exp2(fabs(x) * 2.88539008f)));
  return fabs(x) >= 0.6f ? fmaf(rest, -2 * one, one) : near;
}
INLINE f64 tanh_(f64 x) { return op::tanh_(x); }
}  // namespace quick

// As exact as the 16-bit state that they feed.
namespace rough {
INLINE f32 exp_(f32 x) { return approximate_exp2(x * 1.44269504f); }
INLINE f64 exp_(f64 x) { return op::exp_(x); }
INLINE f32 tanh_(f32 x) { return approximate_tanh(x); }
INLINE f32 sigmoid_(f32 x) { return fmaf(approximate_tanh(0.5f * x), 0.5f, 0.5f); }
INLINE f64 tanh_(f64 x) { return op::tanh_(x); }
INLINE f64 sigmoid_(f64 x) { return op::sigmoid_(x); }
}  // namespace rough

template <class T> INLINE T from_partner(T x, int mask) { return T(__shfl_xor_sync(ALL_LANES, +x, mask)); }

// Combines the values of THREADS neighbours: a part of a warp, a warp or a whole block. All get the same bits.
// Only lanes that are a multiple of APART apart are combined.
template <int THREADS, int APART = 1, class T, class Combine>
INLINE T combine_across(T x, Combine combine) {
#pragma unroll
  for (int mask = APART; mask < least(THREADS, 32); mask *= 2) {
    const T other = from_partner(x, mask);
    x = threadIdx.x & mask ? combine(other, x) : combine(x, other);
  }
  if constexpr (THREADS > 32) {
    T* const of_warp = (T*)shared_memory();
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
    __syncthreads();
    x = of_warp[0];
    for (int warp = 1; warp < THREADS / 32; warp++) x = combine(x, of_warp[warp]);
  }
  return x;
}

// Goes on where `combine_across` leaves a warp: `cells` has each thread's value, and those that are APART are combined.
template <int THREADS, int APART, class T, class Combine>
INLINE T combine_warps(const T* cells, Combine combine) {
  cells += threadIdx.x / THREADS * THREADS + threadIdx.x % APART;
  T x = cells[0];
#pragma unroll
  for (int other = APART; other < THREADS; other += APART) x = combine(x, cells[other]);
  return x;
}

// The least or greatest of a block's values that are a multiple of 8 threads apart. Each `use` has THREADS bytes of room.
template <int THREADS, class Combine>
INLINE f32 combine_lines(f32 x, int use, Combine combine) {
  f32* const of_warps = (f32*)(shared_memory() + use * THREADS) + threadIdx.x % 8;
  of_warps[threadIdx.x / 32 * 8] = combine_across<32, 8>(x, combine);
  __syncthreads();
  for (int warp = threadIdx.x % 32 / 8; warp < THREADS / 32; warp += 4) x = combine(x, of_warps[8 * warp]);
  return combine_across<32, 8>(x, combine);
}
