// The register-blocked matrix product that does nearly all of the kernels' arithmetic.
#pragma once

#include <algorithm>

#include "cpu/simd/vector.h"

namespace divid::cpu::DIVID_ISA {

// Rows of adjacent elements, `stride` elements apart.
template <class T>
struct Matrix {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
  operator Matrix<const T>() const { return {data, stride}; }
};

// The left factor is broadcast one element at a time, so it is read in place whichever way it lies.
struct Factor {
  const float* data;
  int64_t row_stride, depth_stride;
};

inline Factor plain(Matrix<const float> a) { return {a.data, a.stride, 1}; }
inline Factor transposed(Matrix<const float> a) { return {a.data, 1, a.stride}; }

// The widest strip of columns that stays in registers.
constexpr int kStrip = 3 * kLanes;

enum class Write { kSet, kAdd };

// Each sum starts from zero and meets `c` at the end, so rounding grows with the tiles and not with the keys.
template <int kRows, int kVectors, class T, class EachStep>
DIVID_INLINE void multiply_block(Factor a, Matrix<const T> b, Matrix<float> c, int depth, Write write,
                                 EachStep& each_step) {
  Vec sums[kRows][kVectors] = {};
#pragma GCC unroll 2
  for (int64_t step = 0; step < depth; ++step) {
    each_step();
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

// Whole blocks, and then one lower block for the rows that are left. Not inlined, so that it has every register.
template <int kVectors, int kRows = block_rows(kVectors), class T, class EachStep>
__attribute__((noinline)) void multiply_strip(Factor a, Matrix<const T> b, Matrix<float> c, int rows, int depth,
                                              Write write, EachStep& each_step) {
  EachStep in_registers = each_step;
  for (; rows >= kRows; rows -= kRows, a.data += kRows * a.row_stride, c = c.from(kRows)) {
    multiply_block<kRows, kVectors>(a, b, c, depth, write, in_registers);
  }
  each_step = in_registers;
  if constexpr (kRows > 1) {
    if (rows) multiply_strip<kVectors, kRows - 1>(a, b, c, rows, depth, write, each_step);
  }
}

// A block needs about eight sums to hide the latency of a multiply-add, so four vectors go as two and two.
constexpr int strip_vectors(int rows, int columns_left) {
  const bool fits_narrow_block = block_rows(3) < rows && rows <= block_rows(2);
  return std::min(columns_left / kLanes, columns_left == 4 * kLanes || fits_narrow_block ? 2 : 3);
}

// How many times `multiply` walks through its depth.
constexpr int multiply_blocks(int rows, int columns) {
  if (columns == 0) return 0;
  const int vectors = strip_vectors(rows, columns);
  return ceil_div(rows, block_rows(vectors)) + multiply_blocks(rows, columns - vectors * kLanes);
}

// c [rows, columns] = or += a [rows, depth] * b [depth, columns]. `columns` is a multiple of kLanes.
// `each_step` runs inside the innermost loop.
template <class T, class EachStep>
void multiply(Factor a, Matrix<const T> b, Matrix<float> c, int rows, int columns, int depth, Write write,
              EachStep& each_step) {
  for (int column = 0, vectors; column < columns; column += vectors * kLanes) {
    vectors = strip_vectors(rows, columns - column);
    if (vectors == 3) multiply_strip<3>(a, b.from(0, column), c.from(0, column), rows, depth, write, each_step);
    if (vectors == 2) multiply_strip<2>(a, b.from(0, column), c.from(0, column), rows, depth, write, each_step);
    if (vectors == 1) multiply_strip<1>(a, b.from(0, column), c.from(0, column), rows, depth, write, each_step);
  }
}

// The usual case, compiled once.
void multiply(Factor a, Matrix<const float> b, Matrix<float> c, int rows, int columns, int depth, Write write);

}  // namespace divid::cpu::DIVID_ISA
