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
template <int kRows, int kVectors, class T, class Ahead>
DIVID_INLINE void multiply_block(Factor a, Matrix<const T> b, Matrix<float> c, int depth, Write write, Ahead& ahead) {
  ahead.each_block();
  Vec sums[kRows][kVectors] = {};
#pragma GCC unroll 2
  for (int64_t step = 0; step < depth; ++step) {
    ahead.each_step();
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
template <int kVectors, int kRows = block_rows(kVectors), class T, class Ahead>
__attribute__((noinline)) void multiply_strip(Factor a, Matrix<const T> b, Matrix<float> c, int rows, int depth,
                                              Write write, Ahead& ahead) {
  Ahead in_registers = ahead;
  for (; rows >= kRows; rows -= kRows, a.data += kRows * a.row_stride, c = c.from(kRows)) {
    multiply_block<kRows, kVectors>(a, b, c, depth, write, in_registers);
  }
  ahead = in_registers;
  if constexpr (kRows > 1) {
    if (rows) multiply_strip<kVectors, kRows - 1>(a, b, c, rows, depth, write, ahead);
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
// Meanwhile `ahead` fetches what is needed next, so that memory and arithmetic overlap.
template <class T, class Ahead>
void multiply(Factor a, Matrix<const T> b, Matrix<float> c, int rows, int columns, int depth, Write write,
              Ahead& ahead) {
  for (int column = 0, vectors; column < columns; column += vectors * kLanes) {
    vectors = strip_vectors(rows, columns - column);
    if (vectors == 3) multiply_strip<3>(a, b.from(0, column), c.from(0, column), rows, depth, write, ahead);
    if (vectors == 2) multiply_strip<2>(a, b.from(0, column), c.from(0, column), rows, depth, write, ahead);
    if (vectors == 1) multiply_strip<1>(a, b.from(0, column), c.from(0, column), rows, depth, write, ahead);
  }
}

// Fetches one of some rows for each block of a product.
class RowsAhead {
 public:
  template <class T>
  RowsAhead(Matrix<T> matrix, int64_t start, int64_t stop, int columns)
      : address_(reinterpret_cast<uintptr_t>(matrix.data) + start * matrix.stride * sizeof(T)),
        stride_(matrix.stride * sizeof(T)),
        rows_(stop - start),
        bytes_(columns * sizeof(T)) {}

  DIVID_INLINE void each_step() {}

  DIVID_INLINE void each_block() {
    if (rows_ <= 0) return;
    for (int byte = 0; byte < bytes_; byte += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(address_ + byte), 0, 2);
    address_ += stride_;
    --rows_;
  }

 private:
  uintptr_t address_, stride_;
  int rows_, bytes_;
};

// The usual case is compiled once.
void multiply(Factor a, Matrix<const float> b, Matrix<float> c, int rows, int columns, int depth, Write write,
              RowsAhead& ahead);

}  // namespace divid::cpu::DIVID_ISA
