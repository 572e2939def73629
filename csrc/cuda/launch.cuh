// From run-time parameters to a running kernel: its template arguments, its workspace and its grid.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>

#include "../backend.h"
#include "numbers.cuh"

namespace divid::gpu {

// How many blocks of the tensor-core kernels fit an A100's multiprocessor, in registers and shared memory.
constexpr int kBlocksPerMultiprocessor = 2;

inline int64_t product(std::initializer_list<int64_t> factors) {
  int64_t result = 1;
  for (const int64_t factor : factors) {
    if (factor != 0 && result > std::numeric_limits<int64_t>::max() / factor) {
      throw std::runtime_error("the call is too large for the CUDA back end; pass fewer segments at a time");
    }
    result *= factor;
  }
  return result;
}

// Offsets are 64-bit, but kernels count rows and blocks in an int, and round them up to whole tiles.
inline int checked_index(const char* what, int64_t count) {
  constexpr int kMost = kMaxInt - 65535;
  if (count > kMost) {
    throw std::runtime_error(std::string(what) + " is " + std::to_string(count) + "; the CUDA back end takes at most " +
                             std::to_string(kMost));
  }
  return static_cast<int>(count);
}

// Grids have one dimension, since the other two end at 65,535.
template <class Arguments>
void start(const char* name, void (*kernel)(Arguments), int64_t blocks, size_t shared_bytes, const Launch& launch,
           const Arguments& arguments) {
  if (blocks == 0) return;
  launch_kernel(name, kernel, checked_index("the number of blocks", blocks), shared_bytes, launch.stream, arguments);
}

// Reads a block's index as coordinates, the fastest first.
class BlockCoordinates {
 public:
  DIVID_DEVICE BlockCoordinates() : rest_(block_index()) {}

  DIVID_DEVICE int take(unsigned extent) {
    const unsigned coordinate = rest_ % extent;
    rest_ /= extent;
    return coordinate;
  }

  DIVID_DEVICE int rest() const { return rest_; }

 private:
  unsigned rest_;
};

// Hands out parts of a workspace. Given none, it only measures.
class Workspace {
 public:
  explicit Workspace(void* memory = nullptr) : start_(reinterpret_cast<uintptr_t>(memory)) {}

  template <class T>
  T* take(std::initializer_list<int64_t> shape) {
    const uintptr_t address = start_ + bytes_;
    bytes_ += ceil_div(product({product(shape), sizeof(T)}), 128) * 128;
    return reinterpret_cast<T*>(address);
  }

  size_t bytes() const { return bytes_; }

 private:
  uintptr_t start_;
  size_t bytes_ = 0;
};

// Calls `Operator<T, kDim>::run(arguments...)` for the shape's dtype and head_dim.
template <template <class, int> class Operator, class... Arguments>
void dispatch(const AttentionShape& shape, const Arguments&... arguments) {
  const bool bf16 = shape.dtype == DType::kBFloat16, fp16 = shape.dtype == DType::kFloat16;
  if (bf16 && shape.head_dim == 64) return Operator<BFloat16, 64>::run(arguments...);
  if (bf16 && shape.head_dim == 128) return Operator<BFloat16, 128>::run(arguments...);
  if (fp16 && shape.head_dim == 64) return Operator<Float16, 64>::run(arguments...);
  if (fp16 && shape.head_dim == 128) return Operator<Float16, 128>::run(arguments...);
  throw std::runtime_error("the CUDA back end takes bfloat16 or float16, and head_dim 64 or 128");
}

}  // namespace divid::gpu
