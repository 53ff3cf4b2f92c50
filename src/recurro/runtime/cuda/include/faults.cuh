// How a kernel tells the host of a fault. It goes on afterwards, within its buffers.
#pragma once
#include <types.cuh>

// The cause is a check's number plus one, or TIMED_OUT. It is written last.
struct Fault { u64 claimed; i64 cause, value, low, high; };
constexpr i64 TIMED_OUT = -1;

INLINE void report(Fault* fault, i64 cause, i64 value, i64 low, i64 high) {
  volatile Fault* record = fault;
  if (record->claimed || atomicCAS(&fault->claimed, 0ull, 1ull)) return;
  record->value = value, record->low = low, record->high = high;
  __threadfence_system();
  record->cause = cause;
}

INLINE i64 checked(Fault* fault, int check, i64 value, i64 low, i64 high) {
  if (low <= value && value <= high) return value;
  report(fault, check + 1, value, low, high);
  return value < low || high < low ? low : high;
}
