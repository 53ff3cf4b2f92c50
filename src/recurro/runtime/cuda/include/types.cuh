// The element types, named as generated code names them.
#pragma once

#define INLINE __forceinline__

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// Storage formats: arithmetic on them is done in f32.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

// What one instruction can load or store.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector { T at[N]; };
using Word = Vector<u32, 4>;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> concept Half = same<T, f16> || same<T, bf16>;
template <class T> concept Real = same<T, f32> || same<T, f64>;

template <class To, class From> INLINE To bit_cast(From from) { return __builtin_bit_cast(To, from); }

// Describes a factor in shared memory to a group's tensor cores. Each 16 bytes of depth of eight rows lie together. From
// there it is `deeper` bytes to their next 16, and `lower` to the next eight rows. Adding 1 moves it by 16 bytes.
INLINE u64 described(u32 address, u32 deeper = 128, u32 lower = 1024) {
  return u64(lower / 16) << 32 | (deeper / 16 << 16 | address % (1 << 18) / 16);
}

constexpr u32 ALL_LANES = ~0u;
