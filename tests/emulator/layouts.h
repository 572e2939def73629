// Which element of a matrix each lane holds, after the PTX manual. cute_layouts.cpp holds these against NVIDIA's CuTe.
#pragma once

namespace divid::emulator {

struct Place {
  int row, column;
};

// mma.m16n8k16. `i` counts a lane's elements; a register holds two of A or B.
constexpr Place place_in_a(int lane, int i) { return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8}; }
constexpr Place place_in_b(int lane, int i) { return {lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4}; }
constexpr Place place_in_c(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }

// ldmatrix.x4. The row is the lane that gave its address.
constexpr Place place_in_matrices(int lane, int i, bool transposed) {
  const int across = lane / 4, along = lane % 4 * 2 + i % 2;
  return {i / 2 * 8 + (transposed ? along : across), transposed ? across : along};
}

}  // namespace divid::emulator
