// What the lanes of a warp do together. All 32 must make each call. Results never depend on timing.
#pragma once

#include "numbers.cuh"

namespace divid::gpu {

DIVID_DEVICE unsigned lane_index() { return thread_index() % kLanes; }
DIVID_DEVICE unsigned warp_index() { return thread_index() / kLanes; }

// Combines the lanes whose indices differ only in the bits from `first` up to `stop`, both powers of two.
template <class T, class Combine>
DIVID_DEVICE T reduce_lanes(T value, int first, int stop, Combine combine) {
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) {
    if (first <= bit && bit < stop) value = combine(value, shuffle_xor(value, bit));
  }
  return value;
}

DIVID_DEVICE float sum_lanes(float value, int first = 1, int stop = kLanes) {
  return reduce_lanes(value, first, stop, [](float a, float b) { return a + b; });
}

DIVID_DEVICE float max_lanes(float value, int first = 1, int stop = kLanes) {
  return reduce_lanes(value, first, stop, [](float a, float b) { return fmaxf(a, b); });
}

DIVID_DEVICE Range hull_lanes(Range range) {
  return {reduce_lanes(range.start, 1, kLanes, [](int a, int b) { return lesser(a, b); }),
          reduce_lanes(range.stop, 1, kLanes, [](int a, int b) { return greater(a, b); })};
}

// Tests 32 candidates at a time. The whole warp then visits each one that passed, in rising order.
template <class Test, class Visit>
DIVID_DEVICE void for_each_match(Range candidates, Test test, Visit visit) {
#pragma unroll 1
  for (int first = candidates.start; first < candidates.stop; first += kLanes) {
    const int own = first + lane_index();
#pragma unroll 1
    for (uint32_t matches = ballot(own < candidates.stop && test(own)); matches != 0; matches &= matches - 1) {
      visit(first + lowest_set_bit(matches));
    }
  }
}

}  // namespace divid::gpu
