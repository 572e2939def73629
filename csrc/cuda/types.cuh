// The plain types and constants that all kernels share.
#pragma once

#include <cstdint>
#include <limits>

namespace divid::gpu {

// Every kernel runs on a one-dimensional grid of blocks of this size.
constexpr int kLanes = 32;
constexpr int kWarps = 4;
constexpr int kThreads = kLanes * kWarps;

// A kernel that only moves memory starts this many loads a thread before it waits for the first.
constexpr int kBatch = 4;

// The most that sm_86 and sm_89 give a block.
constexpr int kMaxSharedBytes = 99 * 1024;

constexpr int kMaxInt = std::numeric_limits<int>::max();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.4426950408889634f;

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

// Values that one instruction moves.
template <class T, int kSize>
struct alignas(sizeof(T) * kSize) Vector {
  T at[kSize];
};

using Chunk = Vector<uint32_t, 4>;

// One lane's share of a 16 x 16 matrix of 16-bit numbers: two numbers from each 8 x 8 quarter.
struct Fragment {
  uint32_t at[4];
};

}  // namespace divid::gpu
