// The products of a group of four warps whose second factor, or both, are in shared memory. Like ptx.cuh, this is spelled in PTX.
#pragma once
#include <ptx.cuh>

// The operands of so many columns of sums. They follow three others.
#define PLACES_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define PLACES_32 PLACES_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define PLACES_48 PLACES_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define PLACES_64 PLACES_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define PLACES_96 PLACES_64 ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50"
#define PLACES_128 PLACES_96 ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define PLACES_192 PLACES_128 ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82" \
                              ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define PLACES_256 PLACES_192 ", %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114" \
                              ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130"
#define SUMS_8(kind, n) kind(sums[n][0]), kind(sums[n][1]), kind(sums[n][2]), kind(sums[n][3])
#define SUMS_16(kind, n) SUMS_8(kind, n), SUMS_8(kind, n + 1)
#define SUMS_32(kind, n) SUMS_16(kind, n), SUMS_16(kind, n + 2)
#define SUMS_48(kind, n) SUMS_32(kind, n), SUMS_16(kind, n + 4)
#define SUMS_64(kind, n) SUMS_32(kind, n), SUMS_32(kind, n + 4)
#define SUMS_96(kind, n) SUMS_64(kind, n), SUMS_32(kind, n + 8)
#define SUMS_128(kind, n) SUMS_64(kind, n), SUMS_64(kind, n + 8)
#define SUMS_192(kind, n) SUMS_128(kind, n), SUMS_64(kind, n + 16)
#define SUMS_256(kind, n) SUMS_128(kind, n), SUMS_128(kind, n + 16)

// Two constants follow the sums, which say whether each factor is turned.
#define MMA(N, kind, types, rest)                                                                           \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" #N types " {" PLACES_##N \
               "}, %0, %1, p" rest ";}" : "+l"(a), "+l"(b), "+r"(keeps), SUMS_##N(kind, 0) : "n"(A_TURNED), "n"(B_TURNED))
#define WIDEST(N, turns)                                                                                \
  if constexpr (COLUMNS >= N) {                                                                         \
    if constexpr (same<T, f16>) MMA(N, "+f", "k16.f32.f16.f16", ", 1, 1, " turns);                      \
    if constexpr (same<T, bf16>) MMA(N, "+f", "k16.f32.bf16.bf16", ", 1, 1, " turns);                   \
    if constexpr (same<T, f32>) MMA(N, "+f", "k8.f32.tf32.tf32", ", 1, 1");                             \
    if constexpr (same<T, i8>) MMA(N, "+r", "k32.s32.s8.s8", "");                                       \
    shared_group_mma<T, COLUMNS - N, B_TURNED, A_TURNED>(sums + N / 8, a, b + N / 8 * (b >> 32), adds); \
  } else

// Adds the product of 64 rows by a multiple of 16 COLUMNS, 32 bytes deep, to sums that lie as those of `mma` do. Unless it
// `adds`, it sets them. `a` and `b` are `described`. A swizzled 16-bit factor may be turned, if one instruction takes it:
// its 16 bytes are then of eight rows at one depth.
template <class T, int COLUMNS, int B_TURNED = 0, int A_TURNED = 0, class Sum>
INLINE void shared_group_mma(Sum (*sums)[4], u64 a, u64 b, bool adds = true) {
  u32 keeps = adds;
  WIDEST(256, "%131, %132") WIDEST(192, "%99, %100") WIDEST(128, "%67, %68") WIDEST(96, "%51, %52") WIDEST(64, "%35, %36")
  WIDEST(48, "%27, %28") WIDEST(32, "%19, %20") WIDEST(16, "%11, %12") static_assert(COLUMNS == 0);
}
#undef WIDEST
#undef MMA

// The first operand is spare. After the sums come `a`, and whether `b` is turned.
#define MMA(N, a_places, kind, types, rest)                                                                          \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" #N types " {" PLACES_##N     \
               "}, {" a_places "}, %1, p" rest ";}" : "=r"(spare), "+l"(b), "+r"(keeps), SUMS_##N(kind, 0)           \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "n"(B_TURNED))
#define WIDEST(N, a_places, turn)                                                                \
  if constexpr (COLUMNS >= N) {                                                                  \
    if constexpr (same<T, f16>) MMA(N, a_places, "+f", "k16.f32.f16.f16", ", 1, 1, " turn);      \
    if constexpr (same<T, bf16>) MMA(N, a_places, "+f", "k16.f32.bf16.bf16", ", 1, 1, " turn);   \
    if constexpr (same<T, i8>) MMA(N, a_places, "+r", "k32.s32.s8.s8", "");                      \
    shared_group_mma<T, COLUMNS - N, B_TURNED>(sums + N / 8, a, b + N / 8 * (b >> 32), adds);    \
  } else

// The same where `a` is in registers, as for `mma`.
template <class T, int COLUMNS, int B_TURNED = 0, class Sum>
INLINE void shared_group_mma(Sum (*sums)[4], Word a, u64 b, bool adds = true) {
  u32 spare, keeps = adds;
  WIDEST(128, "%67, %68, %69, %70", "%71") WIDEST(64, "%35, %36, %37, %38", "%39") WIDEST(32, "%19, %20, %21, %22", "%23")
  WIDEST(16, "%11, %12, %13, %14", "%15") static_assert(COLUMNS == 0);
}
#undef WIDEST
#undef MMA
