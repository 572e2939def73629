// Frames are few and large, so the kernels that move them cut each into slices, one a block.
#pragma once

#include <algorithm>

#include "launch.cuh"

namespace divid::gpu {

struct Slices {
  int64_t words, length;  // of a frame and of a slice
  int count;

  // Enough slices that the last few blocks hardly matter, but none shorter than one batch of loads.
  Slices(int64_t frames, int64_t frame_words, int multiprocessors) : words(frame_words) {
    constexpr int kStep = kBatch * kThreads, kBlocksEach = 32;
    const int64_t steps = std::max<int64_t>(ceil_div(words, kStep), 1);
    const int64_t wanted = ceil_div(int64_t{kBlocksEach} * multiprocessors, std::max<int64_t>(frames, 1));
    length = ceil_div(steps, wanted) * kStep;
    count = ceil_div(steps * kStep, length);
  }

  DIVID_DEVICE int64_t start(int slice) const { return slice * length; }
  DIVID_DEVICE int64_t stop(int slice) const { return lesser(start(slice) + length, words); }
};

inline bool holds_whole_chunks(const void* source, const void* target, int64_t bytes, int64_t stride_bytes) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(source) | reinterpret_cast<uintptr_t>(target);
  return (bits | bytes | stride_bytes) % sizeof(Chunk) == 0;
}

}  // namespace divid::gpu
