// The register-blocked matrix product that does nearly all of the kernels' arithmetic.
#pragma once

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

// c [rows, columns] = or += a [rows, depth] * b [depth, columns]. `columns` is a multiple of kLanes.
void multiply(Factor a, Matrix<const float> b, Matrix<float> c, int rows, int columns, int depth, Write write);
void multiply(Factor a, Matrix<const BFloat16> b, Matrix<float> c, int rows, int columns, int depth, Write write);

}  // namespace divid::cpu::DIVID_ISA
