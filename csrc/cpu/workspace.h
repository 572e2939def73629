// Carves a call's buffers out of the one allocation that Python makes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "cpu/numbers.h"

namespace divid::cpu {

// With no memory it only counts, so the same code sizes a workspace and divides it.
class Workspace {
 public:
  explicit Workspace(void* memory = nullptr) : memory_(static_cast<float*>(memory)) {}

  // Room for the product of `sizes` floats, on a cache line.
  template <class... Sizes>
  float* take(Sizes... sizes) {
    if (used_ + (1.0 * ... * sizes) > 0x1p60) throw std::length_error("the tensors are too large for any memory");
    float* start = memory_ ? memory_ + used_ : nullptr;
    used_ += round_up((int64_t{1} * ... * sizes), 16);
    return start;
  }

  size_t bytes() const { return used_ * sizeof(float); }

 private:
  float* memory_;
  int64_t used_ = 0;
};

}  // namespace divid::cpu
