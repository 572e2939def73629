#include "cpu/simd/multiply.h"

#include <algorithm>

namespace divid::cpu::DIVID_ISA {
namespace {

// Each sum starts from zero and meets `c` at the end, so rounding grows with the tiles and not with the keys.
template <int kRows, int kVectors, class T>
DIVID_INLINE void multiply_block(Factor a, Matrix<const T> b, Matrix<float> c, int depth, Write write) {
  Vec sums[kRows][kVectors] = {};
  _Pragma("GCC unroll 2") for (int64_t step = 0; step < depth; ++step) {
    Vec right[kVectors];
    DIVID_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) right[vector] = load(b[step] + vector * kLanes);
    DIVID_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vec left = splat(a.data[row * a.row_stride + step * a.depth_stride]);
      DIVID_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) sums[row][vector] += left * right[vector];
    }
  }
  DIVID_UNROLL
  for (int row = 0; row < kRows; ++row) {
    DIVID_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      float* target = c[row] + vector * kLanes;
      store(target, write == Write::kAdd ? load(target) + sums[row][vector] : sums[row][vector]);
    }
  }
}

// The sums take three quarters of the registers, and the operands the rest.
constexpr int block_rows(int vectors) { return std::min(8, kRegisters * 3 / 4 / vectors); }

template <int kVectors, int kRows = block_rows(kVectors), class T>
__attribute__((noinline)) void multiply_strip(const Factor& a, Matrix<const T> b, Matrix<float> c, int first, int rows,
                                              int depth, Write write) {
  for (; first + kRows <= rows; first += kRows) {
    multiply_block<kRows, kVectors>({a.data + first * a.row_stride, a.row_stride, a.depth_stride}, b, c.from(first),
                                    depth, write);
  }
  if constexpr (kRows > 1) {
    if (first < rows) multiply_strip<kVectors, kRows - 1>(a, b, c, first, rows, depth, write);
  }
}

template <class T>
void multiply_strips(Factor a, Matrix<const T> b, Matrix<float> c, int rows, int columns, int depth, Write write) {
  // A block needs about eight sums to hide the latency of a multiply-add, so four vectors go as two and two.
  const bool fits_narrow_block = block_rows(3) < rows && rows <= block_rows(2);
  for (int column = 0; column < columns;) {
    const int left = (columns - column) / kLanes, vectors = std::min(left, left == 4 || fits_narrow_block ? 2 : 3);
    const auto strip = vectors == 3   ? multiply_strip<3, block_rows(3), T>
                       : vectors == 2 ? multiply_strip<2, block_rows(2), T>
                                      : multiply_strip<1, block_rows(1), T>;
    strip(a, b.from(0, column), c.from(0, column), 0, rows, depth, write);
    column += vectors * kLanes;
  }
}

}  // namespace

void multiply(Factor a, Matrix<const float> b, Matrix<float> c, int rows, int columns, int depth, Write write) {
  multiply_strips(a, b, c, rows, columns, depth, write);
}

void multiply(Factor a, Matrix<const BFloat16> b, Matrix<float> c, int rows, int columns, int depth, Write write) {
  multiply_strips(a, b, c, rows, columns, depth, write);
}

}  // namespace divid::cpu::DIVID_ISA
